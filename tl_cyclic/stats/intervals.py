"""95% intervals of means, ratios and proportions, for rows that are correlated within groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy import sparse, special

from tl_cyclic.errors import InvalidValueError

CONFIDENCE = 0.95

_QUANTILE = (1 + CONFIDENCE) / 2
_Z = float(special.ndtri(_QUANTILE))
_PRIOR_VARIANCE = 0.1  # of one unobserved group whose rows are perfectly correlated
_MAX_POISSON_COUNT = 3  # up to this many successes or failures, Wilson's bound undercovers
_ROUNDING_TOLERANCE = 1e-4


class Estimate(NamedTuple):
    """A statistic with its interval. The bounds are NaN if there are under two groups."""

    statistic: float
    low: float
    high: float


def estimate_ratio(
    numerators: ArrayLike, denominators: ArrayLike, groups: ArrayLike | None = None
) -> Estimate:
    """Estimate the ratio of two sums over the rows, with a delete-one-group jackknife interval.

    Unlike a percentile bootstrap, it keeps its coverage with few groups, and needs no seed. The
    degrees of freedom of its t distribution are reduced if a few groups dominate the denominator.
    A group whose two sums are zero is not counted.

    Args:
        numerators, denominators: Arrays `[row, ...]`. Further axes give arrays of estimates.
        groups: The independent unit of each row, such as its document. By default, the row.
    """
    rows = np.broadcast_arrays(np.asarray(numerators, float), np.asarray(denominators, float))
    codes = _encode_groups(groups, len(rows[0]))
    top, bottom = (_sum_by_group(values, codes) for values in rows)
    count = ((top != 0) | (bottom != 0)).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = top.sum(axis=0) / bottom.sum(axis=0)
        replicates = (top.sum(axis=0) - top) / (bottom.sum(axis=0) - bottom)
        variance = (count - 1) / count * np.square(replicates - ratio).sum(axis=0)
        effective_count = _compute_effective_count(bottom)
        degrees_of_freedom = np.minimum(np.maximum(effective_count, 2), count - 1)
        margin = special.stdtrit(degrees_of_freedom, _QUANTILE) * np.sqrt(variance)
        return Estimate(ratio, ratio - margin, ratio + margin)


def estimate_mean(values: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Estimate the mean over the rows of `values`, omitting NaN, as in `estimate_ratio`.

    Without `groups`, this is Student's t interval.
    """
    array = np.asarray(values, dtype=float)
    is_known = ~np.isnan(array)
    return estimate_ratio(np.where(is_known, array, 0), is_known, groups)


def estimate_proportion(successes: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Estimate the mean of values from 0 to 1, omitting NaN, with a Wilson score interval.

    With `groups`, the sample size is reduced to the one that gives the jackknife's margin. Rare
    outcomes do not show how correlated a group's rows are, so near 0 and 1 the sample size
    approaches the effective number of groups. Up to three successes or failures get a Poisson
    bound, as in Brown, Cai and DasGupta's modified Wilson interval.
    """
    array = np.asarray(successes, dtype=float)
    codes = _encode_groups(groups, len(array))
    if array.ndim != 1:
        raise InvalidValueError(f"`successes` must have 1 dimension; got shape {array.shape}.")
    invalid_values = array[np.abs(array - 0.5) > 0.5 + _ROUNDING_TOLERANCE]
    if invalid_values.size:
        raise InvalidValueError(f"`successes` must be from 0 to 1; got {invalid_values[0]}.")
    is_known = ~np.isnan(array)
    array = array[is_known].clip(0, 1)
    codes = None if codes is None else codes[is_known]
    size: float = len(array)
    group_sizes = np.ones(len(array)) if codes is None else np.unique_counts(codes).counts
    group_count = len(group_sizes)
    mean = float(array.mean()) if size else np.nan
    if group_count < 2:
        return Estimate(mean, np.nan, np.nan)
    if group_count < size:
        variance = ((estimate_mean(array, codes).high - mean) / _Z) ** 2
        prior = _PRIOR_VARIANCE / group_count
        variance += prior / _compute_effective_count(group_sizes)
        size = min(size, (mean * (1 - mean) + prior) / variance)
    return Estimate(
        mean, _compute_lower_bound(mean, size), 1 - _compute_lower_bound(1 - mean, size)
    )


def _compute_lower_bound(mean: float, size: float) -> float:
    """Return the modified Wilson lower bound of a proportion `mean` of `size` trials."""
    count = mean * size
    if not count:
        return 0.0
    low = (count + _Z**2 / 2 - _Z * np.sqrt(count * (1 - mean) + _Z**2 / 4)) / (size + _Z**2)
    if count <= _MAX_POISSON_COUNT + _ROUNDING_TOLERANCE:
        low = min(low, special.gammaincinv(count, 1 - CONFIDENCE) / size)
    return float(np.clip(low, 0, mean))


def _compute_effective_count(weights: Float[np.ndarray, "group *rest"]) -> float:
    """Return Kish's effective number of groups, which is their count if `weights` are equal."""
    return np.abs(weights).sum(axis=0) ** 2 / np.square(weights).sum(axis=0)


def _encode_groups(groups: ArrayLike | None, row_count: int) -> Int[np.ndarray, " row"] | None:
    """Return the 0-based index of each row's group. Missing values form one group."""
    if groups is None:
        return None
    labels = np.asarray(groups)
    if labels.shape != (row_count,):
        raise InvalidValueError(
            f"`groups` must have one value for each of {row_count} rows; got shape {labels.shape}."
        )
    return pd.factorize(labels, use_na_sentinel=False)[0]


def _sum_by_group(
    values: Float[np.ndarray, "row *rest"], codes: Int[np.ndarray, " row"] | None
) -> Float[np.ndarray, "group *rest"]:
    if codes is None or not values.size:
        return values
    indicators = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    return (indicators @ values.reshape(len(codes), -1)).reshape(-1, *values.shape[1:])
