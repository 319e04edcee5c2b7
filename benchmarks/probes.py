"""Benchmark the estimators and statistics on arrays against scikit-learn and SciPy."""

from collections.abc import Iterator

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.stats import bootstrap
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.metrics import pairwise_distances_argmin

import tl_cyclic as tc

from .harness import BenchmarkResult, compare_speed
from .kernel import ALPHAS, compute_phase_targets, make_planted_data
from .simulations import simulate_bursty_counts
from .workloads import BenchmarkConfig

PERIODS = (2, 5, 10)
SHAPES = [(276, 4096), (900, 4096), (10_000, 960)]


def _format_shape(X: np.ndarray) -> str:
    return f"{X.shape[0]:,} × {X.shape[1]}"


def _benchmark_fits(X: np.ndarray, values: np.ndarray, repeats: int) -> Iterator[BenchmarkResult]:
    """Time the probes against `RidgeCV`. Both need one Gram matrix and its eigendecomposition."""
    targets = [compute_phase_targets(values, period) for period in PERIODS]
    Y = np.hstack(targets)
    wide_matrix = X if len(X) <= X.shape[1] else X.T

    def decompose_gram() -> None:
        np.linalg.eigh(wide_matrix @ wide_matrix.T)

    options = {"repeats": repeats, "tolerance": 1e-8, "lower_bound": decompose_gram}
    yield from compare_speed(
        f"FourierProbe.fit, {_format_shape(X)}",
        lambda: tc.FourierProbe(PERIODS, ALPHAS).fit(X, values).coef_,
        {"RidgeCV": lambda: RidgeCV(ALPHAS, alpha_per_target=True).fit(X, Y).coef_},
        expected=np.vstack([RidgeCV(ALPHAS).fit(X, target).coef_ for target in targets]),
        **options,
    )
    yield from compare_speed(
        f"RidgeProbe.fit, {_format_shape(X)}",
        lambda: tc.RidgeProbe(ALPHAS).fit(X, Y).coef_,
        {"RidgeCV": lambda: RidgeCV(ALPHAS).fit(X, Y).coef_},
        **options,
    )


def _benchmark_helix(X: np.ndarray, values: np.ndarray, repeats: int) -> Iterator[BenchmarkResult]:
    """Time `helix` against a regression and a PCA of the same rank."""

    def fit_with_sklearn() -> list[float]:
        phases = [compute_phase_targets(values, period) for period in PERIODS]
        design = np.column_stack([values, *phases])
        fitted = LinearRegression().fit(design, X).predict(design)
        principal = PCA(design.shape[1], svd_solver="arpack").fit(X).explained_variance_ratio_
        return [fitted.var(axis=0).sum() / X.var(axis=0).sum(), principal.sum()]

    yield from compare_speed(
        f"helix, {_format_shape(X)}",
        lambda: tc.helix(X, values, PERIODS).table[["explained", "principal"]].iloc[-1],
        {"LinearRegression and PCA": fit_with_sklearn},
        repeats=repeats,
        tolerance=1e-6,
    )


def _benchmark_many_periods(
    X: np.ndarray, values: np.ndarray, repeats: int
) -> Iterator[BenchmarkResult]:
    """Time `helix` on a rank-deficient design against one least-squares solve."""
    periods = range(2, 1000)

    def solve_last_row() -> list[float]:
        phases = [compute_phase_targets(values, period) for period in periods]
        design = np.column_stack([values / values.std(), *phases])
        design = design - design.mean(axis=0)
        centered = X - X.mean(axis=0)
        fitted = design @ np.linalg.lstsq(design, centered, rcond=1e-9)[0]
        return [np.square(fitted).sum() / np.square(centered).sum()]

    yield from compare_speed(
        f"helix, {len(periods)} periods, {_format_shape(X)}",
        lambda: tc.helix(X, values, periods).table["explained"].iloc[-1:],
        {"lstsq, for the table's last row only": solve_last_row},
        repeats=repeats,
        tolerance=1e-6,
        target=None,
    )


def _benchmark_manifold(
    X: np.ndarray, values: np.ndarray, repeats: int
) -> Iterator[BenchmarkResult]:
    """Time the projection onto a `CyclicManifold` against a grid search on a spline."""
    labels = values % 10
    grid = np.linspace(0, 10, 2000, endpoint=False)

    def project_onto_grid() -> np.ndarray:
        centroids = [X[labels == label % 10].mean(axis=0) for label in range(11)]
        curve = CubicSpline(range(11), centroids, bc_type="periodic")(grid)
        return curve[pairwise_distances_argmin(X, curve)]

    def project_onto_manifold() -> np.ndarray:
        manifold = tc.CyclicManifold(10).fit(X, labels)
        return manifold.inverse_transform(manifold.transform(X))

    yield from compare_speed(
        f"CyclicManifold, fit and project, {_format_shape(X)}",
        project_onto_manifold,
        {"the nearest of 2,000 spline points": project_onto_grid},
        repeats=repeats,
        tolerance=0.01,
    )


def _benchmark_counts(unit_count: int, repeats: int) -> Iterator[BenchmarkResult]:
    """Time `compare_counts` against a percentile bootstrap, and compare the intervals' centers."""
    counts = simulate_bursty_counts(111, np.full(unit_count, 3), 0.05)
    original_firings, original_tokens, transformed_firings, transformed_tokens = counts
    pair_count = len(original_firings)

    def compute_rate_ratio(pair_indices: np.ndarray) -> np.ndarray:
        weights = np.bincount(pair_indices, minlength=pair_count).astype(float)
        original_rate = (weights @ original_firings) / (weights @ original_tokens)
        return original_rate / (weights @ transformed_firings) * (weights @ transformed_tokens)

    def run_bootstrap() -> np.ndarray:
        options = {"n_resamples": 999, "method": "percentile", "vectorized": False}
        result = bootstrap((np.arange(pair_count),), compute_rate_ratio, random_state=0, **options)
        return np.sqrt(np.prod(result.confidence_interval, axis=0))

    yield from compare_speed(
        f"compare_counts, {pair_count} pairs × {unit_count:,} units",
        lambda: tc.probes.compare_counts(*counts).table.eval("(low * high) ** 0.5"),
        {"scipy's bootstrap": run_bootstrap},
        repeats=repeats,
        tolerance=0.05,  # the `intervals` suite checks the widths
    )


def benchmark_estimators(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time each estimator on planted data."""
    for shape in config.select([(900, 4096)], SHAPES, check=[(276, 512), (600, 128)]):
        for run_benchmark in (_benchmark_fits, _benchmark_helix, _benchmark_manifold):
            yield from run_benchmark(*make_planted_data(*shape), config.repeats)
    width = 128 if config.is_check else 4096
    yield from _benchmark_many_periods(*make_planted_data(900, width), config.repeats)
    yield from _benchmark_counts(config.select(500, 5000), config.repeats)
