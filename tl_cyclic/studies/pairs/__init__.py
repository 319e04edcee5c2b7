"""Compare the firing rates of units between the two versions of minimal pairs."""

lazy from .rates import firing_rates
lazy from .study import PairComparison, compare_pairs
