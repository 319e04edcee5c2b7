"""The sweep's verdict on planted data, whose periods are known."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import tl_cyclic as tc

from .harness import BenchmarkResult, compare_speed
from .kernel import compute_phase_targets, make_planted_data
from .workloads import BenchmarkConfig

WIDTH = 512
SCALE = 0.4
GRIDS = ("months", "sums to 200")
PERIOD_SETS = [(2, 5, 10), (7,), (12,), (3, 8)]
DECOYS = [
    "noise",
    "trend",
    "smooth magnitude",
    "lookup table",
    "operands on circles",
    "operands one by one",
]


def make_planted_case(
    grid: str, case: str | tuple[int, ...], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Generate unit noise, plus each of the case's features along a Gaussian direction."""
    rng = np.random.default_rng(seed)
    if grid == "months":
        start, offset = np.mgrid[0:12, 1:24].reshape(2, -1)
    else:
        start, offset = rng.integers(1, 101, (2, 900))
    total = start + offset

    def build_trend(values: np.ndarray) -> np.ndarray:
        return ((values - values.mean()) / values.std())[:, None]

    def build_helix(values: np.ndarray, periods: tuple[int, ...]) -> np.ndarray:
        return np.hstack(
            [build_trend(values), *(compute_phase_targets(values, period) for period in periods)]
        )

    def build_one_hot(values: np.ndarray) -> np.ndarray:
        return np.eye(values.max() + 1)[values]

    centers = np.linspace(0, total.max(), 18)
    decoys = {
        "noise": np.zeros((len(total), 1)),
        "trend": build_trend(total),
        "smooth magnitude": np.exp(-0.5 * ((total[:, None] - centers) / centers[1]) ** 2),
        "lookup table": build_one_hot(total),
        "operands on circles": np.hstack(
            [build_helix(start, (2, 5, 10)), build_helix(offset, (2, 5, 10))]
        ),
        "operands one by one": np.hstack([build_one_hot(start), build_one_hot(offset)]),
    }
    features = decoys[case] if isinstance(case, str) else build_helix(total, case)
    signal = SCALE * features @ rng.normal(size=(features.shape[1], WIDTH))
    return signal + rng.normal(size=signal.shape), total


def is_detection_exact(grid: str, case: str | tuple[int, ...], seed: int) -> bool:
    """Return whether a sweep detects exactly the planted periods."""
    detected = tc.sweep(*make_planted_case(grid, case, seed), seed=seed).present()
    return detected == ([] if isinstance(case, str) else list(case))


def benchmark_planted_cases(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Measure the fraction of seeds on which the detected and the planted periods differ."""
    n_seeds = config.select(2, 100, check=1)
    for grid in GRIDS:
        for case in [*PERIOD_SETS, *DECOYS]:
            failure_count = sum(not is_detection_exact(grid, case, seed) for seed in range(n_seeds))
            yield BenchmarkResult(
                f"{grid}: {case}",
                f"{n_seeds - failure_count}/{n_seeds} correct",
                failure_count / n_seeds,
                0.05,
            )


def benchmark_detection_cost(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time a sweep with and without the permutation test."""
    X, values = make_planted_data(900, 4096)

    def compute_r2(**options: int) -> np.ndarray:
        return tc.sweep(X, values, range(2, 151), **options).table["r2"].to_numpy()

    job = "sweep with its verdict, periods 2–150, 900 × 4096"
    baseline = partial(compute_r2, n_permutations=0)
    yield from compare_speed(
        job, compute_r2, {"without": baseline}, repeats=config.repeats, tolerance=1e-12, target=0.5
    )
