"""The metrics that nnsight's tutorial and Feucht et al. (2026) report for Llama-3.1-8B."""

from collections.abc import Iterable
from math import nan

REFERENCE_MODEL = "Llama-3.1-8B"
REFERENCE_LAYER = 18
REFERENCE_DEPTH = 32
SHORT_PERIODS = range(2, 13)
LONG_PERIODS = (2, 5, 10, 20, 50, 100)
STEERING_PERIODS = (2, 5, 10, 20, 50)  # the paper's, for months and hours
HELD_OUT_SUFFIX = ", offsets held out"

Metric = tuple[str, str, str, float, float, float]  # protocol, task, measure, value, low, high


def build_r2_metrics(
    protocol: str, task: str, periods: Iterable[float], scores: Iterable[float], suffix: str = ""
) -> list[Metric]:
    """Return one metric per period, named "R² at <period><suffix>"."""
    pairs = zip(periods, scores, strict=True)
    return [
        (protocol, task, f"R² at {period:g}{suffix}", score, nan, nan) for period, score in pairs
    ]


# The tutorial's values are from its text. The paper's accuracies are from its companion outputs.
PUBLISHED_METRICS: list[tuple] = [
    ("tutorial", "months", "top-1 accuracy", 0.985),
    ("tutorial", "weekdays", "top-1 accuracy", 0.929),
    ("tutorial", "sums to 34", "top-1 accuracy", 1.0),
    *build_r2_metrics(
        "tutorial",
        "months",
        SHORT_PERIODS,
        [0.94, -0.01, -0.01, 0.84, -0.02, -0.01, 0.07, 0.65, 0.91, 0.8, 0.61],
    ),
    *build_r2_metrics(
        "tutorial",
        "weekdays",
        SHORT_PERIODS,
        [0.87, -0.02, -0.01, 0.8, -0.01, -0.01, 0.14, 0.72, 0.87, 0.72, 0.52],
    ),
    *build_r2_metrics(
        "tutorial",
        "sums to 34",
        SHORT_PERIODS,
        [0.99, 0.02, 0, 0.96, 0.01, 0, 0.15, 0.72, 0.95, 0.83, 0.66],
    ),
    *build_r2_metrics(
        "tutorial", "sums to 200", LONG_PERIODS, [0.98, 0.96, 0.94, 0.43, 0.96, 0.97]
    ),
    *build_r2_metrics("tutorial", "months", (5, 10), [0.835, 0.905], HELD_OUT_SUFFIX),
    ("tutorial", "months", "unit_readout steering, ratio", 7.3),
    ("tutorial", "months", "unit_readout steering, rows", 7),
    ("paper", "months", "top-1 accuracy", 0.81),
    ("paper", "weekdays", "top-1 accuracy", 0.92),
    ("paper", "hours", "top-1 accuracy", 0.98),
    ("paper", "addition", "top-1 accuracy", 0.94),
]
