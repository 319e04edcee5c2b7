"""Incremental least squares on growing prefixes of a matrix's columns."""

from bisect import bisect_left

import numpy as np
from jaxtyping import Float, Int

# Both are relative to the largest singular value.
_RANK_TOLERANCE = 1e-9  # a weaker direction is not fitted
_ZERO_TOLERANCE = 1e-14  # a weaker direction is rounding error


def fit_nested_models(
    columns: Float[np.ndarray, "row column"],
    targets: Float[np.ndarray, "row target"],
    ends: Int[np.ndarray, " fit"],
) -> tuple[Int[np.ndarray, " fit"], Float[np.ndarray, " fit"]]:
    """Return the rank and explained sum of squares of `columns[:, :end]`, for sorted `ends`."""
    # Long periods are nearly collinear, so a few coordinates span thousands of their columns.
    basis, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    basis = basis[:, singular_values > _ZERO_TOLERANCE * singular_values[0]]
    coordinates = basis.T @ columns
    projections = basis.T @ targets
    products = projections @ projections.T

    def compute_explained(axes: Float[np.ndarray, "coordinate axis"]) -> Float[np.ndarray, " axis"]:
        return (axes * (products @ axes)).sum(axis=0)

    def is_dependent(end: int) -> bool:
        return end > len(coordinates) or np.linalg.cond(coordinates[:, :end]) >= 1 / _RANK_TOLERANCE

    # While the columns are independent, each adds one axis and leaves the others as they are.
    ranks = ends[: bisect_left(ends.tolist(), True, key=is_dependent)].tolist()
    start = max(ranks, default=0)
    prefix = coordinates[:, :start]
    explained = [*compute_explained(np.linalg.qr(prefix)[0]).cumsum()[ends[: len(ranks)] - 1]]
    # After that, Gram–Schmidt would mistake its rounding error for new axes.
    for end in ends[len(ranks) :]:
        joined = np.hstack([prefix, coordinates[:, start:end]])
        axes, singular_values, _ = np.linalg.svd(joined, full_matrices=False)
        prefix = axes * singular_values
        start = end
        ranks.append(np.sum(singular_values > _RANK_TOLERANCE * singular_values[0]))
        explained.append(compute_explained(axes[:, : ranks[-1]]).sum())
    return np.array(ranks), np.array(explained)
