"""Move activations along the curve of a `CyclicManifold` or a `CurveProbe`.

A row has coordinates along the manifold's axes, and a residual orthogonal to them. Every method
computes a change of the coordinates, and the fraction of the residual to remove. A move goes from
the curve parameter `start`, by default that of the point nearest to the row after whitening,
toward `end`, and stops at `start + fraction·(end − start)`.
"""

from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import CurveProbe, CyclicManifold, wrap_steps
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.preprocessing import to_numpy

from .arguments import PerPromptScalar, as_rows, check_width
from .curve_gradients import Coordinates, Shift, compute_nearest_shift, evaluate_curve
from .intervention import PromptEdit, upcast_to_float32
from .spaces import ActivationMatrix

ManifoldMethod = Literal["spline", "chord", "linear", "project", "keep_offset", "rotate"]
MANIFOLD_METHODS: tuple[ManifoldMethod, ...] = get_args(ManifoldMethod)
CENTROID_METHODS = ("spline", "chord")
LINEAR_METHODS = ("chord", "linear")
_MIN_PLANE_RATIO = 0.05  # of the largest singular value; rotating a weaker plane amplifies noise

CurveParameters = Float[np.ndarray, " row"]


class ManifoldEdit(PromptEdit):
    """An edit that moves activations along a manifold's curve, toward another label.

    `to`, `by`, `fraction` and `start` each take one value, or one for each prompt. Refitting the
    manifold does not change the edit.

    Args:
        manifold: A fitted `CyclicManifold` or `CurveProbe`, or a pipeline of linear steps that ends
            in one.
        to: The target label. The move takes the shorter arc from the label nearest to the
            activation, and the forward arc if both are equal.
        by: The number of labels to advance from the activation's angle, as an alternative to `to`.
            A negative number moves backward. For a `CurveProbe` it is in the label's units.
        fraction: The fraction of the path to cover.
        method: "keep_offset" keeps the activation's offset from the curve, and so its other
            variables. "rotate" also rotates that offset. "project" puts the activation on the
            curve, which erases them. "linear" interpolates toward the target's centroid (its mean
            activation). "spline" and "chord" go from centroid to centroid, along the curve and in a
            straight line respectively; a `CurveProbe`'s centroids are its knots. The default is
            "keep_offset", but "project" in `steer_text`, which replaces the whole label.
        start: The label to start from. The default is the activation's angle.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> rows = tc.record(model, task, 9)[9]
        >>> ring = tc.CyclicManifold(labels=task.labels).fit(rows, task.answer_labels)
        >>> print(*ring.predict(tc.ManifoldEdit(ring, to="Friday")(rows[:2])))
        Friday Friday

    References:
        Wurgaft et al. 2026, on manifold steering (arXiv 2605.05115).
    """

    def __init__(
        self,
        manifold: CyclicManifold | CurveProbe,
        *,
        to: ArrayLike | None = None,
        by: ArrayLike | None = None,
        fraction: ArrayLike = 1.0,
        method: ManifoldMethod | None = None,
        start: ArrayLike | None = None,
    ) -> None:
        manifold = resolve_estimator(manifold, (CyclicManifold, CurveProbe))
        if (to is None) == (by is None):
            raise InvalidValueError(
                f"Pass exactly one of `to` (a label) and `by` (an offset), not to={to!r:.40} and "
                f"by={by!r:.40}."
            )
        if method not in (None, *MANIFOLD_METHODS):
            raise InvalidValueError(
                f"`method` must be one of {list(MANIFOLD_METHODS)}, not {method!r}."
            )
        if method == "rotate" and not manifold.curve_.closed:
            raise InvalidValueError(
                "method='rotate' requires a closed curve: an open one has nothing to rotate about. "
                "Use another `method`."
            )
        self.manifold = manifold
        self.requested_method = method
        self.method = method or "keep_offset"
        self._whitened_curve = manifold.whitened_curve_
        self.provenance = manifold.provenance_
        arguments = {"to": to, "by": by, "fraction": fraction, "start": start}
        self.to, self.by, self.fraction, self.start = (
            None if value is None else np.array(to_numpy(value)) for value in arguments.values()
        )
        self._arguments = {
            name: PerPromptScalar(
                name, manifold.get_curve_parameter(value) if name in ("to", "start") else value
            )
            for name, value in arguments.items()
            if value is not None
        }
        self.differs_by_prompt = any(argument.values.ndim for argument in self._arguments.values())
        if to is not None and not manifold.curve_.closed:
            targets = self._arguments["to"].values
            if np.any((targets < 0) | (targets > self._knot_count - 1)):
                raise InvalidValueError(f"to={to!r:.40} is past the end of the open curve.")

    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix:
        rows = as_rows(rows)
        manifold = self.manifold
        check_width(rows, len(manifold.mean_), "manifold")
        h = upcast_to_float32(rows).reshape(-1, rows.shape[-1])
        to_tensor = partial(torch.tensor, dtype=h.dtype, device=h.device)
        arguments = {
            name: argument.get_row_values(h, prompts) + np.zeros(len(h))
            for name, argument in self._arguments.items()
        }

        centered = h - to_tensor(manifold.mean_)
        axes = to_tensor(manifold.axes_)
        coordinates = centered @ axes.T
        whitened = centered @ to_tensor(manifold.filters_).T
        start, end = self._find_endpoints(whitened, arguments)
        start_shift = None
        if whitened.requires_grad and self.start is None and self.method not in CENTROID_METHODS:
            start_shift = compute_nearest_shift(self._whitened_curve, start, whitened)
        delta, removed_fraction = self._compute_move(
            coordinates, start, end, arguments["fraction"], start_shift
        )
        if isinstance(manifold, CyclicManifold) and manifold.components_ is not None:
            components = to_tensor(manifold.components_)
            centered = centered @ components.T @ components
        residual = centered - coordinates @ axes
        edited = h + delta @ axes - removed_fraction * residual
        return edited.to(rows.dtype).reshape(rows.shape)

    def with_start(self, label: object) -> ManifoldEdit:
        """Return a copy of the edit that has `label` as its `start`, for `steer_text`."""
        method = self.requested_method or "project"
        options = {"to": self.to, "by": self.by, "fraction": self.fraction, "method": method}
        return ManifoldEdit(self.manifold, start=np.asarray(label), **options)  # type: ignore[arg-type]

    def _find_endpoints(
        self, whitened: Coordinates, arguments: dict[str, CurveParameters]
    ) -> tuple[CurveParameters, CurveParameters]:
        """Return the curve parameters of the start and the end of each row's path."""
        manifold = self.manifold
        start = arguments.get("start")
        if start is None:
            start = self._whitened_curve.find_nearest_parameters(
                whitened.nan_to_num().numpy(force=True).astype(np.float64)
            )
            start = start.round() if self.method in CENTROID_METHODS else start
        if "by" in arguments:
            knot_spacing = manifold.knot_spacing_ if isinstance(manifold, CurveProbe) else 1
            return start, start + arguments["by"] / knot_spacing
        if not manifold.curve_.closed:
            return start, arguments["to"]
        # Measure from the nearest label, so that noise cannot set the direction of a half turn.
        label = start.round()
        return start, label + wrap_steps(arguments["to"] - label, self._knot_count)

    def _compute_move(
        self,
        coordinates: Coordinates,
        start: CurveParameters,
        end: CurveParameters,
        fraction: Float[np.ndarray, " row"],
        start_shift: Shift | None,
    ) -> tuple[Coordinates, Float[Tensor, "row 1"] | float]:
        """Return the change of the coordinates, and the fraction of the residual to remove."""
        curve = self.manifold.curve_
        step = fraction * (end - start)
        weight = coordinates.new_tensor(fraction)[:, None]
        step_shift: Tensor | float = 0.0
        if start_shift is not None:
            end_shift = start_shift if self.to is None else torch.zeros_like(start_shift)
            step_shift = weight * (end_shift - start_shift)
            start_point = evaluate_curve(curve, start, start_shift)
            end_point = evaluate_curve(curve, end, end_shift)
            stop_point = evaluate_curve(curve, start + step, start_shift + step_shift)
        else:
            points = curve([start, end, start + step])
            start_point, end_point, stop_point = coordinates.new_tensor(points)
        match self.method:
            case "spline" | "project":
                return stop_point - coordinates, 1
            case "chord":
                return start_point.lerp(end_point, weight) - coordinates, 1
            case "linear":
                return weight * (end_point - coordinates), weight
            case "keep_offset":
                return stop_point - start_point, 0
            case _:
                rotation = self._compute_rotation_delta(coordinates - start_point, step, step_shift)
                return stop_point - start_point + rotation, 0

    def _compute_rotation_delta(
        self, offset: Coordinates, step: CurveParameters, step_shift: Tensor | float
    ) -> Coordinates:
        """Return the change of `offset` when the plane of harmonic `m` rotates by `m·step`."""
        harmonics = self.manifold.harmonics_
        terms = np.fft.rfft(self.manifold.curve_.points, axis=0)[harmonics]
        terms[2 * harmonics == self._knot_count] /= 2  # the Nyquist term has no conjugate
        planes = np.vstack([terms.real, -terms.imag])  # the directions of cos mθ, then of sin mθ
        pseudoinverse = offset.new_tensor(np.linalg.pinv(planes, rcond=_MIN_PLANE_RATIO))
        x, y = (offset @ pseudoinverse).chunk(2, 1)
        angles = offset.new_tensor(2 * np.pi * step[:, None] * harmonics / self._knot_count)
        if isinstance(step_shift, Tensor):
            frequencies = offset.new_tensor(2 * np.pi * harmonics / self._knot_count)
            angles = angles + step_shift * frequencies
        cos_minus_one = angles.cos() - 1
        sin = angles.sin()
        delta = torch.hstack([x * cos_minus_one - y * sin, x * sin + y * cos_minus_one])
        return delta @ offset.new_tensor(planes)

    @property
    def _knot_count(self) -> int:
        return len(self.manifold.curve_.points)

    def check(self, n_prompts: int) -> None:
        """Raise an error unless each argument has one value, or one for each of `n_prompts`."""
        for argument in self._arguments.values():
            argument.check_prompt_count(n_prompts)

    def __repr__(self) -> str:
        return f"ManifoldEdit({', '.join(map(repr, self._arguments.values()))}, {self.method!r})"
