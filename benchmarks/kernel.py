"""The ridge kernel against the closed form and scikit-learn."""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import Ridge

import tl_cyclic as tc

from .harness import BenchmarkResult, compute_relative_error
from .workloads import BenchmarkConfig, get_middle_layer

ALPHAS = np.geomspace(1e1, 1e6, 12)
SHAPES = {"wide": (300, 1000), "square": (200, 200), "tall": (3000, 200)}


def solve_closed_form(X: np.ndarray, Y: np.ndarray, alpha: float) -> np.ndarray:
    """Solve least squares on `X` stacked above `√α·I`, which never forms a Gram matrix."""
    X = X.astype(np.float64)
    width = X.shape[1]
    stacked = np.vstack([X - X.mean(axis=0), np.sqrt(alpha) * np.eye(width)])
    targets = np.vstack([Y - Y.mean(axis=0), np.zeros((width, Y.shape[1]))])
    return np.linalg.lstsq(stacked, targets, rcond=None)[0].T


def compute_phase_targets(values: np.ndarray, period: int) -> np.ndarray:
    """Compute the cosine and sine of `values`. On integers, period 2 has no sine."""
    angles = 2 * np.pi * values / period
    return np.column_stack([np.cos(angles), np.sin(angles)][: 1 if period == 2 else 2])


def make_planted_data(n_rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate noisy activations that encode their values with periods 2, 5 and 10."""
    rng = np.random.default_rng(0)
    values = rng.integers(2, 200, n_rows)
    features = np.hstack([compute_phase_targets(values, period) for period in (2, 5, 10)])
    signal = 0.4 * features @ rng.normal(size=(features.shape[1], width))
    return signal + rng.normal(size=(n_rows, width)) + rng.normal(size=width), values


def _iter_problems(config: BenchmarkConfig) -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    """Yield the name, the activations, the values and the tolerance of each problem."""
    for name, shape in SHAPES.items():
        X, values = make_planted_data(*shape)
        size = f"{shape[0]} × {shape[1]}"
        yield f"{name}, {size}", X, values, 1e-8
        yield f"rank 20, {size}", X[:, :20] @ X[:20], values, 1e-8
        scales = np.r_[2000, np.ones(shape[1] - 1)]
        yield f"one dimension × 2,000, {size}", X * scales, values, 1e-5
        offsets = np.r_[600_000, np.zeros(shape[1] - 1)]
        yield f"float32, one mean of 600,000, {size}", (X + offsets).astype("f4"), values, 1e-8
    for n_prompts in config.select([400], [400, 1600], check=[100]):
        model = config.get_model()
        task = tc.tasks.addition(shots=2).sample(n_prompts)
        layer = get_middle_layer(model)
        X = tc.record(model, task, layer)[layer].numpy()
        yield f"activations, {n_prompts} × {X.shape[1]}", X, task.table["total"].to_numpy(), 1e-8


def _check_tiny_penalty() -> Iterator[BenchmarkResult]:
    """Check that a vanishing penalty on data of rank 20 gives the minimum-norm solution."""
    for shape in SHAPES.values():
        X, values = make_planted_data(*shape)
        X = X[:, :20] @ X[:20]
        Y = compute_phase_targets(values, 10)
        expected = (np.linalg.pinv(X - X.mean(axis=0), rcond=1e-8) @ Y).T
        error = compute_relative_error(tc.RidgeProbe(alphas=[1e-14]).fit(X, Y).coef_, expected)
        yield BenchmarkResult(
            f"rank 20, penalty 1e-14, {shape[0]} × {shape[1]}", "pseudo-inverse", error, 1e-8
        )


def benchmark_correctness(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Compare the coefficients of `RidgeProbe` with independent solutions."""
    yield from _check_tiny_penalty()
    for name, X, values, tolerance in _iter_problems(config):
        Y = np.hstack([compute_phase_targets(values, 5), compute_phase_targets(values, 10)])
        actual = tc.RidgeProbe(alphas=[1.0]).fit(X, Y).coef_
        references = {
            "closed form": solve_closed_form(X, Y, 1.0),
            "sklearn Ridge": Ridge(1.0, solver="svd").fit(X.astype(np.float64), Y).coef_,
        }
        for reference, expected in references.items():
            yield BenchmarkResult(
                name, reference, compute_relative_error(actual, expected), tolerance
            )
