"""Steer a value by rewriting its Fourier features.

Every method computes the readouts `y = hR + c` of an activation `h`, selects target readouts, and
returns `h + (strength·target − y)·M`. The methods differ in the read matrix `R`, the target's
radius and the write matrix `M`.
"""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InsufficientPeriodsError, InvalidValueError, TLCyclicWarning
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe, compute_phase_features, format_periods

from .arguments import DeviceConstants, PerPromptScalar, as_rows, check_width
from .intervention import PromptEdit, upcast_to_float32
from .spaces import ActivationMatrix

Directions = Float[np.ndarray, "feature width"]
Planes = Float[Tensor, "row period 2"]
FourierMethod = Literal["pattern", "readout", "unit_readout"]


@dataclass(frozen=True)
class _SteeringMaps:
    """The linear maps of one method, and whether its target keeps each row's radius."""

    read_directions: Directions
    mean_readouts: Float[np.ndarray, " feature"]  # the readouts of the mean activation
    write_directions: Directions
    keeps_radius: bool


def _build_pattern_maps(probe: FourierProbe) -> _SteeringMaps:
    """Write along the encoding directions, so that the readouts equal the target exactly."""
    response = probe.patterns_ @ probe.coef_.T
    write_directions = np.linalg.solve(response, probe.patterns_)
    mean_readouts = probe.coef_ @ probe.mean_ + probe.intercept_
    return _SteeringMaps(probe.coef_, mean_readouts, write_directions, keeps_radius=False)


def _build_readout_maps(probe: FourierProbe) -> _SteeringMaps:
    """Follow Feucht et al.: set each readout in turn along its weights, rereading each time."""
    order = np.lexsort((-np.arange(len(probe.coef_)), probe.features_.period_index))  # sine first
    weights = probe.coef_[order]
    write_directions = np.empty_like(probe.coef_)
    # Each step depends only on earlier steps, so the sequence is one triangular solve.
    write_directions[order] = np.linalg.solve(np.triu(weights @ weights.T), weights)
    mean_readouts = probe.coef_ @ probe.mean_ + probe.intercept_
    return _SteeringMaps(probe.coef_, mean_readouts, write_directions, keeps_radius=True)


def _build_unit_readout_maps(probe: FourierProbe) -> _SteeringMaps:
    """Follow the nnsight tutorial: read once along the unit weights, and sum the corrections."""
    unit_weights = probe.coef_ / np.linalg.norm(probe.coef_, axis=1, keepdims=True)
    return _SteeringMaps(unit_weights, np.zeros(len(unit_weights)), unit_weights, keeps_radius=True)


METHODS: dict[FourierMethod, Callable[[FourierProbe], _SteeringMaps]] = {
    "pattern": _build_pattern_maps,
    "readout": _build_readout_maps,
    "unit_readout": _build_unit_readout_maps,
}


def drop_unreadable_periods(probe: FourierProbe) -> FourierProbe:
    """Return `probe` without its unreadable periods, and warn if it has any.

    Setting a readout that barely responds to its pattern would need an edit of unbounded norm.
    """
    is_readable = probe.is_readable_
    if is_readable.all():
        return probe
    periods = probe.features_.periods
    hint = "Use `sweep` to find the periods that the activations encode."
    if not is_readable.any():
        raise InsufficientPeriodsError(
            f"The probe decodes none of the periods {format_periods(periods)}. {hint}"
        )
    warnings.warn(
        f"The edit leaves out periods {format_periods(periods[~is_readable])}: the probe cannot "
        f"decode them, or they alias its other periods on the training values. {hint}",
        TLCyclicWarning,
        stacklevel=3,
    )
    return restrict_probe(probe, is_readable)


def restrict_probe(probe: FourierProbe, period_mask: Bool[np.ndarray, " period"]) -> FourierProbe:
    """Return a copy of `probe` with only the periods in `period_mask`, without refitting it."""
    feature_mask = period_mask[probe.features_.period_index]
    reduced = copy(probe)
    reduced.is_readable_ = probe.is_readable_[period_mask]
    reduced.coef_ = probe.coef_[feature_mask]
    reduced.patterns_ = probe.patterns_[feature_mask]
    reduced.intercept_ = probe.intercept_[feature_mask]
    reduced.features_ = probe.features_.select_periods(period_mask)
    return reduced


class FourierEdit(PromptEdit):
    """An edit that makes activations encode another value. Refitting the probe does not change it.

    Args:
        probe: A fitted `FourierProbe`, or a pipeline of linear steps that ends in one. Unreadable
            periods are omitted, and the edit's `periods` lists the others.
        to: The value to write: one, or one for each prompt.
        by: The offset to add to each row's value, as an alternative to `to`.
        strength: The factor that scales the radius of the written circles.
        method: "pattern" writes along the features' encoding directions. "readout" and
            "unit_readout" are the published methods, whose authors use strength 10.

    Example:
        >>> numbers = np.arange(200)
        >>> rng = np.random.default_rng(0)
        >>> circle = np.c_[np.cos(numbers * np.pi / 5), np.sin(numbers * np.pi / 5)]
        >>> rows = circle @ rng.normal(size=(2, 16)) + rng.normal(size=(200, 16)) / 100
        >>> probe = tc.FourierProbe([10]).fit(rows, numbers)
        >>> probe.predict(tc.FourierEdit(probe, to=7)(rows[:3])) % 10
        array([7., 7., 7.])

    References:
        Feucht et al. 2026, Arithmetic in the Wild, arXiv:2605.01148.
    """

    def __init__(
        self,
        probe: FourierProbe,
        *,
        to: ArrayLike | None = None,
        by: ArrayLike | None = None,
        strength: float = 1.0,
        method: FourierMethod = "pattern",
    ) -> None:
        probe = resolve_estimator(probe, FourierProbe)
        if (to is None) == (by is None):
            raise InvalidValueError(
                f"Pass exactly one of `to` (a value) and `by` (an offset), not to={to!r:.40} and "
                f"by={by!r:.40}."
            )
        if method not in METHODS:
            raise InvalidValueError(f"`method` must be one of {list(METHODS)}, not {method!r}.")
        if not np.isfinite(strength):
            raise InvalidValueError(f"`strength` must be a finite number, not {strength}.")
        self.probe = probe
        self.provenance = probe.provenance_
        self.strength = strength
        self.method = method
        self._argument = PerPromptScalar("by", by) if to is None else PerPromptScalar("to", to)
        self.to = None if to is None else self._argument.values
        self.by = None if by is None else self._argument.values
        self.differs_by_prompt = self._argument.values.ndim > 0

        probe = drop_unreadable_periods(probe)
        maps = METHODS[method](probe)
        self.periods = probe.features_.periods
        self._keeps_radius = maps.keeps_radius
        self._width = len(probe.mean_)
        # Pad each period to two columns, so that the readouts reshape to planes.
        padded_arrays = (
            probe.features_.split_planes(array).reshape(*array.shape[:-1], -1)
            for array in (maps.read_directions.T, maps.mean_readouts, maps.write_directions.T)
        )
        self._constants = DeviceConstants(probe.mean_, *padded_arrays)

    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix:
        rows = as_rows(rows)
        check_width(rows, self._width, "probe")
        h = upcast_to_float32(rows)
        values = self._argument.get_row_values(rows, prompts)
        phase = h.new_tensor(compute_phase_features(values, self.periods))

        mean, read_matrix, mean_readouts, write_matrix = self._constants.to(h)
        readouts = (h - mean) @ read_matrix + mean_readouts
        planes = rearrange(readouts, "... (period xy) -> ... period xy", xy=2)
        delta = self.strength * self._compute_target(planes, phase) - planes
        return (h + delta.flatten(-2) @ write_matrix.T).to(rows.dtype)

    def _compute_target(self, planes: Planes, phase: Planes) -> Planes:
        """Return the target readouts: `planes` rotated by `phase`, or the point at `phase`."""
        if self.to is None:
            x, y = planes.unbind(-1)
            cos, sin = phase.unbind(-1)
            return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
        return phase * planes.norm(dim=-1, keepdim=True) if self._keeps_radius else phase

    def check(self, n_prompts: int) -> None:
        """Raise an error unless `to` or `by` has one value, or one for each of `n_prompts`."""
        self._argument.check_prompt_count(n_prompts)

    def __repr__(self) -> str:
        return f"FourierEdit({self._argument}, strength={self.strength:g}, method={self.method!r})"
