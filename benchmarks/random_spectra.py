"""The verdict on cases drawn at random: periods, values, decoys and outliers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import tl_cyclic as tc

from .harness import BenchmarkResult
from .workloads import BenchmarkConfig

LAYOUTS = ("range", "gaps", "skewed", "wrapped", "even")
DECOYS = ("none", "trend", "magnitude", "staircase", "steps", "lookup")
OUTLIERS = ("none", "none", "value", "row")
MIN_TURNS = 3  # over the range, for a period to be resolvable
MIN_SEPARATION = 2  # between two periods, in turns
TOLERANCE = 0.25  # of a turn over the range, for a period that is not an integer
FIRST_SEED = 1_000_000


@dataclass(frozen=True)
class Case:
    """Synthetic activations, with their values and planted periods."""

    X: np.ndarray
    values: np.ndarray
    periods: list[float]
    span: float
    kind: str


def _sample_values(layout: str, rng: np.random.Generator) -> np.ndarray:
    """Sample the value of each row. Every value with a positive weight occurs."""
    size = int(rng.integers(30, 250))
    n_rows = int(rng.integers(400, 1000))
    distinct = np.arange(size)
    weights = np.ones(size)
    if layout == "gaps":
        for _ in range(rng.integers(1, 4)):
            start = rng.integers(size // 10, size - size // 5)
            weights[start : start + rng.integers(2, size // 6)] = 0
    elif layout == "skewed":
        weights = np.exp(-rng.uniform(1, 3) * distinct / size)
    drawn = rng.choice(distinct, n_rows, p=weights / weights.sum())
    values = np.r_[distinct[weights > 0], drawn][:n_rows] * (2 if layout == "even" else 1)
    return values + (0 if layout == "wrapped" else rng.choice([0, 1, -40, 1900]))


def _sample_periods(layout: str, span: int, step: int, rng: np.random.Generator) -> list[float]:
    """Sample up to five resolvable periods."""
    periods: list[float] = []
    period_count = rng.integers(0, 6)
    max_turns = span / step / 2
    for _ in range(100):
        turns = rng.uniform(MIN_TURNS, max_turns)
        period = span / (round(turns) if layout == "wrapped" else turns)
        period = round(period) if layout != "wrapped" and rng.random() < 0.5 else period
        turns = span / period
        is_resolvable = MIN_TURNS <= turns <= max_turns - 1 or turns == max_turns
        if (
            len(periods) < period_count
            and is_resolvable
            and all(abs(turns - span / other) >= MIN_SEPARATION for other in periods)
        ):
            periods.append(period)
    return sorted(periods)


def _sample_decoy(kind: str, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample features of the values that are not periodic."""
    position = (values - values.min()) / np.ptp(values)
    n_steps = rng.integers(3, 9)
    steps = np.minimum((position * n_steps).astype(int), n_steps - 1)
    centers = np.linspace(0, 1, rng.integers(4, 12))
    return {
        "none": np.zeros((len(values), 1)),
        "trend": (position / position.std())[:, None],
        "magnitude": np.exp(-0.5 * ((position[:, None] - centers) / centers[1]) ** 2),
        "staircase": np.column_stack([steps / steps.std(), position / position.std()]),
        "steps": np.eye(n_steps)[steps],
        "lookup": rng.uniform(0.3, 1) * np.eye(np.ptp(values) + 1)[values - values.min()],
    }[kind]


def make_random_case(seed: int) -> Case:
    """Generate unit noise, plus each feature along a Gaussian direction scaled by 0.25 to 0.8."""
    rng = np.random.default_rng(seed)
    layout, decoy, outlier = (str(rng.choice(options)) for options in (LAYOUTS, DECOYS, OUTLIERS))
    values = _sample_values(layout, rng)
    step = 2 if layout == "even" else 1
    span = int(np.ptp(values)) + step
    width = int(rng.choice([64, 128, 256, 512]))
    periods = _sample_periods(layout, span, step, rng)
    features = [0.4 * _sample_decoy(decoy, values, rng)]
    for period in periods:
        angles = 2 * np.pi * values / period
        features.append(rng.uniform(0.25, 0.8) * np.column_stack([np.cos(angles), np.sin(angles)]))
    feature_matrix = np.hstack(features)
    X = feature_matrix @ rng.normal(size=(feature_matrix.shape[1], width)) + rng.normal(
        size=(len(values), width)
    )
    row = rng.integers(len(values))
    if outlier == "value":
        values[row] = values.max() + span * rng.integers(3, 100)
    elif outlier == "row":
        X[row] += rng.uniform(20, 500) * rng.normal(size=width)
    return Case(X, values, periods, span, f"{layout}, decoy {decoy}, outlier {outlier}")


def score_detection(case: Case, detected: list[float]) -> tuple[bool, bool]:
    """Return whether exactly the planted periods were detected, and whether a false one was.

    An integer period of up to 24 must match exactly, and any other within `TOLERANCE`.
    """
    distances = np.abs(np.subtract.outer(1 / np.array(detected), 1 / np.array(case.periods)))
    is_match = distances * case.span <= TOLERANCE
    is_exact = len(detected) == len(case.periods) and is_match.diagonal().all()
    has_integers = all(
        period in detected for period in case.periods if period % 1 == 0 and period <= 24
    )
    return bool(is_exact and has_integers), not is_match.any(axis=1).all()


def benchmark_random_cases(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Measure the rates of exact detections and of false positives."""
    n_cases = config.select(20, 500)
    cases = map(make_random_case, range(FIRST_SEED, FIRST_SEED + n_cases))
    outcomes = [score_detection(case, tc.sweep(case.X, case.values).present()) for case in cases]
    exact_count, false_positive_count = np.sum(outcomes, axis=0)
    yield BenchmarkResult(
        "cases whose periods are detected exactly",
        f"{exact_count} of {n_cases}",
        1 - exact_count / n_cases,
        config.select(0.1, 0.03),
    )
    yield BenchmarkResult(
        "cases with a false period",
        f"{false_positive_count} of {n_cases}",
        false_positive_count / n_cases,
        config.select(0.05, 0.01),
    )
