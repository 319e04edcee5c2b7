"""Confidence intervals, and the comparison of firing rates."""

from .comparison import (
    Comparison,
    DEFAULT_FDR,
    DEFAULT_MARGIN,
    check_criteria,
    compare_rates,
    compare_counts,
)
from .intervals import Estimate, estimate_mean, estimate_proportion, estimate_ratio
from .rates import (
    Counts,
    DEPENDS,
    INDEPENDENT,
    LESS,
    MORE,
    UNCLEAR,
    VERSIONS,
    classify_directions,
    divide_rates,
)
