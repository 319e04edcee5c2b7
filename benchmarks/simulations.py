"""Benchmark the intervals and verdicts of `compare_counts` on counts with a known rate ratio."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from tl_cyclic.stats import compare_counts

from .harness import BenchmarkResult


def simulate_bursty_counts(
    pair_count: int, ratios: np.ndarray, rate: float, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Simulate the arguments of `compare_counts`, with a mean `rate` in the originals.

    A unit's rate has a gamma factor that both versions of a text share (its topic) and an
    independent one for each version. Firings occur in bursts of about five tokens.
    """
    rng = np.random.default_rng(seed)
    shape = (pair_count, len(ratios))
    tokens = rng.lognormal(6, 0.7, pair_count).astype(int) + 20
    tokens = np.stack([tokens, tokens * rng.uniform(0.8, 1, pair_count)]).astype(int)
    rate_factors = rng.gamma(0.7, 1 / 0.7, shape) * rng.gamma(3, 1 / 3, (2, *shape))
    divisors = np.stack([np.ones_like(ratios), ratios])[:, None]
    expected_firings = rate * rate_factors * tokens[..., None] / divisors
    bursts = rng.poisson(expected_firings / 5)
    firings = bursts + rng.negative_binomial(bursts.clip(min=1), 1 / 5) * (bursts > 0)
    return firings[0], tokens[0], firings[1], tokens[1]


def benchmark_intervals(config: object) -> Iterator[BenchmarkResult]:
    """Measure the intervals' non-coverage rate, and then the false discovery rate."""
    for pair_count, ratio, rate in product([10, 111], [1, 3, 100], [1e-3, 0.05]):
        table = compare_counts(
            *simulate_bursty_counts(pair_count, np.full(2000, ratio), rate)
        ).table
        coverage = ((table["low"] <= ratio) & (ratio <= table["high"])).mean()
        name = f"{pair_count} pairs, rate {rate}"
        yield BenchmarkResult(name, f"non-coverage of a true ratio of {ratio}", 1 - coverage, 0.07)
    for null_ratio in (1, 1.5):
        ratios = np.r_[np.full(5000, null_ratio), np.full(200, 20)]
        table = compare_counts(*simulate_bursty_counts(111, ratios, 0.02)).table
        is_discovery = table["verdict"] == "depends"
        yield BenchmarkResult(
            f"{is_discovery.sum()} discoveries among 200 non-null units",
            f"false discoveries among 5,000 at a ratio of {null_ratio}",
            is_discovery[:5000].sum() / is_discovery.sum(),
            0.05,
        )
