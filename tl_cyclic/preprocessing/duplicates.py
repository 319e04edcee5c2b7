"""Group duplicate rows, so that they count as one observation."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

GroupIds = Int[np.ndarray, " row"]  # each row's group, numbered from 0 in order of appearance
Projections = Float[np.ndarray, "row projection"]

# The largest rounding error between duplicates, relative to row distances and to row magnitudes.
_DISTANCE_TOLERANCE = 1e-4
_MAGNITUDE_TOLERANCE = 3e-6


def find_duplicate_groups(
    views: Iterable[Projections], labels: np.ndarray | None = None
) -> GroupIds:
    """Assign one ID to rows that have equal labels and differ only by rounding in every view.

    Args:
        views: Projections of the rows, such as `project_rows` of each layer. They are consumed
            only while some rows remain in one group.
        labels: The labels, of shape `[row]` or `[row, column]`.
    """
    group_ids = None
    if labels is not None:
        group_ids = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    pending_views = iter(views)
    while group_ids is None or has_duplicates(group_ids):
        view = next(pending_views, None)
        if view is None:
            break
        if group_ids is None:
            group_ids = np.zeros(len(view), dtype=int)
        tolerance = _estimate_rounding_error(view)
        for points in view.T:
            order = np.lexsort((points, group_ids))
            is_boundary = (np.diff(points[order]) > tolerance) | (np.diff(group_ids[order]) > 0)
            group_ids[order] = np.r_[0, is_boundary.cumsum()]
        # Dense rows form a chain of small differences, whose endpoints are not duplicates.
        first_indices = get_unique_indices(group_ids)[group_ids]
        is_distant = (np.abs(view - view[first_indices]) > 2 * tolerance).any(axis=1)
        group_ids = pd.factorize(np.where(is_distant, -1 - np.arange(len(view)), group_ids))[0]
    return pd.factorize(group_ids)[0]


def _estimate_rounding_error(view: Projections) -> float:
    """Estimate it from a low quantile of row distances, which clusters and outliers leave small."""
    shuffled = np.random.default_rng(0).permutation(view)
    distances = np.abs(shuffled - np.roll(shuffled, 1, axis=0)).max(axis=1)
    magnitudes = np.abs(view).max(axis=1)
    return max(
        _DISTANCE_TOLERANCE * np.quantile(distances, 0.1),
        _MAGNITUDE_TOLERANCE * np.median(magnitudes),
    )


def has_duplicates(group_ids: GroupIds) -> bool:
    """Return whether any group has more than one row."""
    return bool(group_ids.max() + 1 < len(group_ids))


def get_unique_indices(group_ids: GroupIds) -> Int[np.ndarray, " group"]:
    """Return the index of each group's first row."""
    return np.unique(group_ids, return_index=True)[1]
