"""One variable of a sweep, with its regression targets."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from tl_cyclic.probes import PhaseFeatures, RowIndices, factorize_targets, select_varying_periods

from .band import Band

Periods = Float[np.ndarray, " period"]


class Variable:
    """A number for each row. Its targets are its phase features, and then the standardized number.

    Args:
        is_inlier: The rows to use. The others have an outlying value.
        required_periods: Periods that must vary over the values.
        optional_periods: Periods that are dropped if they do not vary.

    Attributes:
        value_indices: Each row's index into `distinct_values`.
        targets: The targets of each distinct value.
    """

    def __init__(
        self,
        name: str,
        values: Float[np.ndarray, " row"],
        is_inlier: Bool[np.ndarray, " row"],
        required_periods: Periods,
        optional_periods: Periods,
    ) -> None:
        inliers = values[is_inlier]
        distinct_values = np.unique(inliers)
        self.name = name
        self.is_inlier = is_inlier
        self.distinct_values = distinct_values
        self.value_indices = distinct_values.searchsorted(values).clip(max=len(distinct_values) - 1)
        self.band = Band.from_values(distinct_values, self.count_values(np.flatnonzero(is_inlier)))
        periods = np.r_[required_periods, select_varying_periods(distinct_values, optional_periods)]
        self.features = PhaseFeatures.from_values(
            distinct_values, periods if periods.size else [1 / self.band.max_frequency]
        )
        trend = (distinct_values - inliers.mean()) / inliers.std()
        self.targets = np.column_stack([self.features(distinct_values), trend])

    @cached_property
    def target_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns and the mixing matrix whose product is `targets`."""
        return factorize_targets(self.targets)

    def count_values(self, rows: RowIndices) -> Float[np.ndarray, " value"]:
        """Count the occurrences of each distinct value in `rows`."""
        counts = np.bincount(self.value_indices[rows], minlength=len(self.distinct_values))
        return counts.astype(float)

    def compute_variance(
        self, targets: Float[np.ndarray, "value target"], rows: RowIndices
    ) -> Float[np.ndarray, " target"]:
        """Compute the variance of each target over `rows`."""
        weights = self.count_values(rows) / len(rows)
        return weights @ np.square(targets - weights @ targets)
