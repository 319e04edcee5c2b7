"""Identify a probe's training rows from random projections, which tolerate rounding errors."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, device
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from .duplicates import find_duplicate_groups, get_unique_indices
from .validation import Array, to_numpy

_SKETCH_SIZE = 8
# Above float32 noise between two runs of a prompt, and below the distance between two prompts.
_RELATIVE_TOLERANCE = 1e-3
_MIN_DISTANCE_RATIO = 20  # of the second nearest point to the nearest


def project_rows(X: Float[Array, "row width"]) -> Float[np.ndarray, "row projection"]:
    """Project `X` on a few fixed random directions, in float64."""
    xp = array_namespace(X)
    directions = _sample_directions(X.shape[1])
    return to_numpy(xp.astype(X, xp.float64, copy=False) @ xp.asarray(directions, device=device(X)))


def _sample_directions(width: int) -> Float[np.ndarray, "width projection"]:
    return np.random.default_rng(0).standard_normal((width, _SKETCH_SIZE))


def select_sample_columns(width: int) -> Int[np.ndarray, " column"]:
    """Return the indices of a few evenly spaced columns."""
    return np.unique(np.linspace(0, width - 1, _SKETCH_SIZE).astype(int))


@dataclass(frozen=True, eq=False)
class RowSketch:
    """A sketch of some rows: the `points` that are their projections on `directions`."""

    directions: Float[np.ndarray, "width projection"]
    points: Float[np.ndarray, "row projection"]

    @classmethod
    def from_rows(cls, X: Float[Array, "row width"]) -> RowSketch:
        """Project `X` on the random directions, and on the axes of the sample columns."""
        width = X.shape[1]
        columns = select_sample_columns(width)
        axes = np.arange(width)[:, None] == columns
        column_sample = to_numpy(X[:, columns.tolist()])
        return cls(
            np.hstack([_sample_directions(width), axes]),
            np.hstack([project_rows(X), column_sample]),
        )

    def match(self, X: Float[np.ndarray, "row width"]) -> Bool[np.ndarray, " row"]:
        """Return a mask of the rows of `X` that project on one of the points."""
        return RowMatcher(self).find_points(X) >= 0

    def get_distinct_points(self) -> Float[np.ndarray, "point projection"]:
        """Return the points without the duplicates that differ only by rounding."""
        return self.points[get_unique_indices(find_duplicate_groups([self.points]))]

    def restrict_to_sample_columns(self) -> RowSketch | None:
        """Return a sketch of the sample columns alone, or None if they do not identify rows.

        They do not if a transform mixed the columns, or if the rows are sparse.
        """
        columns = select_sample_columns(len(self.directions))
        is_usable = ~np.delete(self.directions, columns, axis=0).any(axis=0)
        if is_usable.sum() < len(columns):
            return None
        points = self.get_distinct_points()[:, is_usable]
        restricted = RowSketch(self.directions[np.ix_(columns, is_usable)], points)
        return restricted if len(restricted.get_distinct_points()) == len(points) else None


class RowMatcher:
    """A nearest-neighbor index of the distinct points of a `RowSketch`."""

    def __init__(self, sketch: RowSketch) -> None:
        points = sketch.get_distinct_points()
        self.point_count = len(points)
        self._directions = sketch.directions
        self._tree = KDTree(points)
        self._max_distance = _RELATIVE_TOLERANCE * np.linalg.norm(points.std(axis=0))

    def find_points(self, X: Float[np.ndarray, "row width"]) -> Int[np.ndarray, " row"]:
        """Return the index of the point on which each row of `X` projects, or -1."""
        with np.errstate(invalid="ignore"):
            projected = X @ self._directions
        is_finite = np.isfinite(projected).all(axis=1)
        distances, indices = self._tree.query(
            np.where(is_finite[:, None], projected, 0),
            k=2,
            distance_upper_bound=_MIN_DISTANCE_RATIO * self._max_distance + 1e-100,
        )
        # The ratio test stays selective when distant clusters inflate `_max_distance`.
        limits = np.minimum(self._max_distance, distances[:, 1] / _MIN_DISTANCE_RATIO)
        return np.where(is_finite & (distances[:, 0] <= limits), indices[:, 0], -1)
