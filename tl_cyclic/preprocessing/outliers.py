"""Detect outlying rows, any one of which would dominate a least-squared_distances fit."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from jaxtyping import Bool, Float, Int
from sklearn.utils import gen_batches

from .validation import Array, to_numpy

type RowIndices = Int[np.ndarray, " index"]

TARGET_OUTLIER = "a value far from the rest"
MASSIVE_ACTIVATION = "a massive activation"

_MASSIVE_DISTANCE_RATIO = 6  # relative to the 90th percentile of the distances from the center
_MIN_DISTINCT_DISTANCES = 10
_OUTLIER_GAP_RATIO = 2  # relative to the range of the trimmed values
_TRIM_FRACTION = 0.05  # of the distinct values, at each end
_CHUNK_ELEMENTS = 2**17
_MAX_LISTED_ROWS = 8


def find_massive_activations(
    X: Float[Array, "row width"], *labels: np.ndarray
) -> Bool[np.ndarray, " row"]:
    """Return a mask of the rows with a massive activation, such as a prompt's first token.

    Args:
        X: The rows, of any real dtype. Distances are computed in float64, in chunks.
        labels: Arrays of row labels. Outlying rows are not massive if they are a sparse feature
            of one label: all of its rows, two or more, peak in a mostly zero column.
    """
    xp = array_namespace(X)
    is_massive = np.zeros(len(X), dtype=bool)
    for _ in range(3):  # the center moves when outliers are excluded
        center = _compute_center(X, ~is_massive)
        chunks = _iterate_deviations(X, center)
        squared_distances = to_numpy(xp.concat([xp.vecdot(chunk, chunk) for chunk in chunks]))
        # In sparse features most rows are equal, and the other rows carry all the signal.
        distinct_distances_squared = np.unique(squared_distances)
        threshold = _MASSIVE_DISTANCE_RATIO**2 * np.quantile(
            distinct_distances_squared, 0.9, method="lower"
        )
        is_outlier = (squared_distances > threshold) & (
            len(distinct_distances_squared) >= _MIN_DISTINCT_DISTANCES
        )
        if (is_outlier == is_massive).all():
            break
        is_massive = is_outlier
    if labels and is_massive.any():
        is_sparse = is_massive & _has_sparse_peak(X, center)
        for label in labels:
            _, codes, counts = np.unique(label, return_inverse=True, return_counts=True)
            is_feature = (np.bincount(codes, is_sparse) == counts) & (counts > 1)
            is_massive &= ~is_feature[codes]
    return is_massive


def _split_rows(X: Float[Array, "row width"]) -> Iterator[slice]:
    return gen_batches(len(X), max(_CHUNK_ELEMENTS // max(X.shape[1], 1), 1))


def _compute_center(
    X: Float[Array, "row width"], is_included: Bool[np.ndarray, " row"]
) -> Float[Array, " width"]:
    xp = array_namespace(X)
    total = 0
    for rows in _split_rows(X):
        chunk = X[rows] if is_included[rows].all() else X[rows][is_included[rows]]
        total += chunk.sum(0, dtype=xp.float64)
    return total / int(is_included.sum())


def _iterate_deviations(
    X: Float[Array, "row width"], center: Float[Array, " width"]
) -> Iterator[Float[Array, "chunk width"]]:
    xp = array_namespace(X)
    for rows in _split_rows(X):
        chunk = xp.astype(X[rows], xp.float64)
        chunk -= center
        yield chunk


def _has_sparse_peak(
    X: Float[Array, "row width"], center: Float[Array, " width"]
) -> Bool[np.ndarray, " row"]:
    """Return whether each row's largest deviation from `center` is in a mostly zero column."""
    zero_counts = to_numpy(sum((X[rows] == 0).sum(0) for rows in _split_rows(X)))
    peak_columns = [to_numpy(abs(chunk).argmax(1)) for chunk in _iterate_deviations(X, center)]
    return zero_counts[np.concatenate(peak_columns)] > len(X) / 2


def tabulate_set_aside(
    massive_by_layer: Mapping[int, RowIndices], target_outliers: RowIndices | tuple[()] = ()
) -> pd.DataFrame:
    """Build a result's `set_aside` table. `target_outliers` are excluded at every layer."""
    records = [
        (layer, row, reason)
        for layer, massive in massive_by_layer.items()
        for reason, rows in {TARGET_OUTLIER: target_outliers, MASSIVE_ACTIVATION: massive}.items()
        for row in rows
    ]
    return pd.DataFrame(records, columns=["layer", "row", "why"])


def describe_set_aside(set_aside: pd.DataFrame, layer: int) -> list[str]:
    """Return a sentence for each reason that a `set_aside` table has at `layer`."""
    sentences = []
    for reason, rows in set_aside[set_aside["layer"] == layer].groupby("why")["row"]:
        listing = ", ".join(map(str, rows.iloc[:_MAX_LISTED_ROWS]))
        if len(rows) > _MAX_LISTED_ROWS:
            listing += f" and {len(rows) - _MAX_LISTED_ROWS:,} more"
        noun = "row" if len(rows) == 1 else "rows"
        sentences.append(f"Set aside for {reason}: {noun} {listing}.")
    return sentences


def find_target_outliers(values: Float[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
    """Return a mask of the few values beyond a wide gap, which would inflate the range."""
    distinct_values = np.unique(values)
    trim_count = max(int(_TRIM_FRACTION * len(distinct_values)), 1)
    if len(distinct_values) < 2 * trim_count + 6:
        return np.zeros(len(values), dtype=bool)
    trimmed_range = np.ptp(distinct_values[trim_count:-trim_count])
    is_wide_gap = np.diff(distinct_values) > _OUTLIER_GAP_RATIO * trimmed_range
    cluster_ids = np.r_[0, is_wide_gap.cumsum()]
    median_cluster_id = cluster_ids[len(distinct_values) // 2]
    return ~np.isin(values, distinct_values[cluster_ids == median_cluster_id])
