"""The default cross-validation groups of rows that were recorded from a token table."""

from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from scipy.spatial import KDTree

from tl_cyclic.preprocessing import Array, select_sample_columns, to_numpy

from .registry import DOCUMENT_BLOCK_COUNT, REGISTRY, PromptKeys, RegistryEntry

MIN_GROUPS = 3  # an outer and an inner fold each hold out one
_EXTREME_COUNT = 48  # a random fifth of the rows lacks all of these with a probability of 2e-5
_TEST_ROW_COUNT = 8
_MAX_SEARCHED_ENTRIES = 64
_TOLERANCE = 0.01  # in standard deviations of a column

RowIndices = Int[np.ndarray, " row"]


def find_document_groups(X: Float[Array, "row width"]) -> RowIndices | None:
    """Return each row's group if `X` was recorded from token tables, and otherwise None.

    The rows may have been selected, reordered, and centered or scaled by column.
    """
    entries = REGISTRY.list_document_entries(X.shape[1])[:_MAX_SEARCHED_ENTRIES]
    if not entries or len(X) < MIN_GROUPS:
        return None
    keys = np.zeros((len(X), 2), dtype=np.uint64)
    for find_rows, entry in product([RegistryEntry.find_rows, _find_scaled_rows], entries):
        assert entry.prompts is not None
        indices = find_rows(entry, X)
        is_found = indices >= 0
        keys[is_found] = entry.prompts[indices[is_found]]
        if keys[:, 0].all():
            return group_by_document(keys)
    return None


def group_by_document(keys: PromptKeys) -> RowIndices:
    """Number the rows' documents or, if those are too few, the blocks within them."""
    codes = pd.factorize(keys[:, 1])[0]
    if codes.max() + 1 >= MIN_GROUPS:
        return codes
    return pd.factorize(DOCUMENT_BLOCK_COUNT * codes + keys[:, 0].astype(int))[0]


def _find_scaled_rows(entry: RegistryEntry, X: Float[Array, "row width"]) -> RowIndices:
    """Return the index of each row of `X` in `entry`, up to an affine map of each column, or -1.

    Two rows determine that map. The extreme rows of `X` in a column are among those of the entry,
    so each such pair is tried.
    """
    missing = np.full(len(X), -1)
    rows = to_numpy(X[:, select_sample_columns(entry.width).tolist()]).astype(np.float64)
    recorded = to_numpy(entry.column_sample).astype(np.float64)
    low = rows[rows[:, 0].argmin()]
    high = rows[rows[:, 0].argmax()]
    if (low == high).any() or not (np.isfinite(rows).all() and np.isfinite(recorded).all()):
        return missing
    recorded /= np.maximum(recorded.std(axis=0), np.finfo(float).tiny)
    fractions = (rows - low) / (high - low)
    extremes = recorded[np.unique(recorded[:, 0], return_index=True)[1]]
    origins = extremes[:_EXTREME_COUNT, None, None]
    spans = extremes[None, -_EXTREME_COUNT:, None] - origins
    tests = origins + spans * fractions[:: max(len(X) // _TEST_ROW_COUNT, 1)]
    tree = KDTree(recorded)
    errors = tree.query(tests, distance_upper_bound=_TOLERANCE)[0].max(axis=-1)
    errors[(spans * (high - low) <= 0).any(axis=(2, 3))] = np.inf  # a scale is positive
    first, second = np.unravel_index(errors.argmin(), errors.shape)
    if np.isinf(errors[first, second]):
        return missing
    distances, indices = tree.query(origins[first, 0] + spans[first, second] * fractions)
    return np.where(distances < _TOLERANCE, indices, -1)
