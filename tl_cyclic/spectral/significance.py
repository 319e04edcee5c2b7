"""The thresholds of the period test, its null distribution, and the correction for layers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Real

import numpy as np
from jaxtyping import Float
from scipy.special import betainc, ndtri, owens_t

from tl_cyclic.errors import InvalidValueError

from .residual_covariance import PerPlane

NullErrors = Float[np.ndarray, " permutation"]

MIN_ERROR_REDUCTION = 0.2
MIN_P_VALUE = 1e-6  # the null is fitted to hundreds of permutations, so its tail is unreliable


@dataclass(frozen=True, kw_only=True)
class DetectionConfig:
    """The thresholds with which `sweep` detects a period.

    A frequency's *depth* is the log ratio of its reference error, which is the highest held-out
    error at the frequencies just below it, to its own error at its worst phase.

    Attributes:
        significance_level: The largest p-value, corrected for all frequencies and layers.
        min_error_reduction: The smallest fraction by which the error must be below the reference,
            and the smallest held-out R².
        magnitude_margin: The scale of the depth that is attributed to the ripple of a magnitude
            code. It is multiplied by `sqrt(r2 / lobes)`, where `r2` is the R² of the reference
            relative to the null, and `lobes` is the frequency in main lobe widths.
        reference_width: The range of the reference frequencies, in main lobe widths.
        min_lobes: The lowest frequency that is tested, in main lobe widths.
        min_unique_fraction: The fraction of a plane's variance that must be outside the span of
            the trend and the other peaks. With less, it is a side lobe or an alias.

    Example:
        >>> from tl_cyclic.spectral import DetectionConfig
        >>> DetectionConfig(significance_level=0.001).magnitude_margin
        1.4
    """

    significance_level: float = 0.01
    min_error_reduction: float = MIN_ERROR_REDUCTION
    magnitude_margin: float = 1.4
    reference_width: float = 3.0
    min_lobes: float = 1.25
    min_unique_fraction: float = 0.2

    def __post_init__(self) -> None:
        fractions = ("significance_level", "min_error_reduction", "min_unique_fraction")
        for field in fields(self):
            value = getattr(self, field.name)
            low = MIN_P_VALUE if field.name == "significance_level" else 0
            high = 1 if field.name in fractions else np.inf
            if not (isinstance(value, Real) and low < float(value) < high):
                raise InvalidValueError(
                    f"{field.name} must be above {low:g} and below {high:g}, got {value!r}."
                )


def compute_tail_probabilities(
    depths: PerPlane, ranks: PerPlane, null_errors: NullErrors
) -> PerPlane:
    """Compute the probability that a permuted plane's error is `depths` below the null's mean.

    The error of a random plane under a random projection has a beta distribution, which is fitted
    to `null_errors` by its moments. A plane of rank 1 has half the degrees of freedom.
    """
    mean = null_errors.mean().clip(1e-12, 1 - 1e-6)
    concentrations = max(mean * (1 - mean) / (null_errors.var() + 1e-30) - 1, 1e-3) * ranks / 2
    concentrations = concentrations.clip(max=1e6 / mean)
    errors = (mean * np.exp(-depths.clip(min=-30))).clip(max=1)
    return betainc(concentrations * mean, concentrations * (1 - mean), errors)


def correct_p_values(p_values: np.ndarray, test_count: float) -> np.ndarray:
    """Apply the Šidák correction for `test_count` independent tests."""
    return -np.expm1(test_count * np.log1p(-np.minimum(p_values, 1 - 1e-16)))


def count_effective_layers(null_errors: Sequence[NullErrors], tail_probability: float) -> float:
    """Count the independent tests that correlated layers amount to, at one test's threshold.

    By Hunter's bound, a layer adds only the probability that it exceeds the threshold while the
    previous layer does not. For normal statistics, that is twice Owen's T function. All layers
    share their permutations, which gives the correlations.
    """
    count = 1.0
    for first, second in pairwise(errors - errors.mean() for errors in null_errors):
        correlation = first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-300)
        correlation = np.clip(correlation, 0, 1)
        slope = np.sqrt((1 - correlation) / (1 + correlation))
        count += 2 * owens_t(ndtri(tail_probability), slope) / tail_probability
    return float(count)
