"""An interpolating cubic spline, parameterized so that point `i` has the parameter `i`."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from scipy.special import comb

Points = Float[np.ndarray, "point dimension"]

_POWERS = np.arange(7)  # the squared distance to a cubic segment has degree 6
_TO_BERNSTEIN = comb(_POWERS, _POWERS[:, None]) / comb(6, _POWERS[:, None])
_SEGMENTS_PER_CHUNK = 2**18
_TIE_TOLERANCE = 1e-14
_QUADRATURE_ORDER = 24


class Curve:
    """A cubic spline through `points`.

    Args:
        points: The knots, `[point, dimension]`.
        closed: Whether the spline is periodic. An open one ends at the first and last points.
    """

    def __init__(self, points: Points, closed: bool = True) -> None:
        self.points = points
        self.closed = closed

    @cached_property
    def spline(self) -> CubicSpline:
        """The SciPy spline. Call it with `(parameters, order)` for a derivative of that order.

        Unlike the curve, it extrapolates beyond the ends of an open curve.
        """
        knots = np.vstack([self.points, self.points[:1]]) if self.closed else self.points
        boundary_condition = "periodic" if self.closed else "natural"
        return CubicSpline(np.arange(len(knots)), knots, bc_type=boundary_condition)

    def __call__(self, parameters: ArrayLike) -> Float[np.ndarray, "*parameter dimension"]:
        """Evaluate the curve. An open curve is constant beyond its ends."""
        if not self.closed:
            parameters = np.clip(parameters, 0, len(self.points) - 1)
        return self.spline(parameters)

    def find_nearest_parameters(
        self, X: Float[np.ndarray, "row dimension"]
    ) -> Float[np.ndarray, " row"]:
        """Return the parameter of the exact nearest point on the curve to each row of `X`."""
        chunk_count = 1 + len(X) * len(self.points) // _SEGMENTS_PER_CHUNK
        parameters = [self._project_chunk(chunk) for chunk in np.array_split(X, chunk_count)]
        return np.concatenate(parameters) % len(self.points)

    def _project_chunk(self, X: Float[np.ndarray, "row dimension"]) -> Float[np.ndarray, " row"]:
        """Minimize each row's squared distance over all segments, and return the parameters."""
        # On each segment, the squared distance minus ‖x‖² is a polynomial of degree 6.
        cubics = self.spline.c[::-1]
        polynomials = np.zeros((len(X), cubics.shape[1], len(_POWERS)))
        for power, term in enumerate(cubics):
            polynomials[..., power : power + 4] += np.einsum("sd,psd->sp", term, cubics)
            polynomials[..., power] -= 2 * X @ term.T
        # The smallest Bernstein coefficient is a lower bound, which prunes most segments.
        bernstein = polynomials @ _TO_BERNSTEIN
        min_at_knots = bernstein[..., [0, -1]].min(axis=(1, 2))
        rows, segments = np.nonzero(bernstein.min(axis=2) <= min_at_knots[:, None])

        unpruned = polynomials[rows, segments]
        candidates = _find_critical_points(unpruned)
        values = np.einsum("cup,cp->cu", candidates[..., None] ** _POWERS, unpruned).ravel()
        parameters = (segments[:, None] + candidates).ravel()
        rows = rows.repeat(candidates.shape[1])
        row_starts = np.searchsorted(rows, np.arange(len(X)))
        # Where the curve overlaps itself, break ties by the smallest parameter, not by rounding.
        tolerances = _TIE_TOLERANCE * np.abs(polynomials).max(axis=(1, 2))
        thresholds = np.minimum.reduceat(values, row_starts) + tolerances
        minimizers = np.where(values <= thresholds[rows], parameters, np.inf)
        return np.minimum.reduceat(minimizers, row_starts)

    def compute_geodesic_distances(self) -> Float[np.ndarray, "point point"]:
        """Return the geodesic distances between the points: the length of the shorter arc."""
        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_ORDER)
        parameters = self.spline.x[:-1, None] + (nodes + 1) / 2
        segment_lengths = np.linalg.norm(self.spline(parameters, nu=1), axis=-1) @ weights / 2
        cumulative_lengths = np.r_[0, segment_lengths.cumsum()][: len(self.points)]
        arc_lengths = np.abs(cumulative_lengths - cumulative_lengths[:, None])
        if self.closed:
            return np.minimum(arc_lengths, segment_lengths.sum() - arc_lengths)
        return arc_lengths


def _find_critical_points(
    polynomials: Float[np.ndarray, "segment 7"],
) -> Float[np.ndarray, "segment 7"]:
    """Return the candidates for each minimum on [0, 1]: both ends, and the derivative's roots."""
    derivatives = polynomials[:, 1:] * _POWERS[1:]
    # A straight segment has no term of degree 5. A tiny one only adds roots far outside [0, 1].
    min_leading = 1e-12 * np.abs(derivatives).max(axis=1, keepdims=True) + 1e-300
    leading = np.maximum(derivatives[:, 5:], min_leading)
    companion_matrices = np.tile(np.eye(5, k=-1), (len(derivatives), 1, 1))
    companion_matrices[:, 0] = -derivatives[:, 4::-1] / leading
    roots = np.linalg.eigvals(companion_matrices).real.clip(0, 1)
    return np.hstack([np.broadcast_to([0, 1], (len(roots), 2)), roots])


def wrap_steps(steps: ArrayLike, period: int) -> Float[np.ndarray, "..."]:
    """Reduce `steps` modulo `period` to the interval (-period / 2, period / 2]."""
    return period / 2 - (period / 2 - np.asarray(steps)) % period


def count_labels_between(
    start: Int[np.ndarray, "..."], end: Int[np.ndarray, "..."], label_count: int, wraps: bool
) -> Int[np.ndarray, "..."]:
    """Return the signed number of steps from `start` to `end`, by the shorter arc if `wraps`."""
    steps = end - start
    return (wrap_steps(steps, label_count) if wraps else steps).astype(int)
