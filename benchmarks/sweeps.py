"""A nested sweep against three other ways to write one, and with groups against without."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, KFold

import tl_cyclic as tc

from .harness import BenchmarkResult, compare_speed
from .kernel import ALPHAS, compute_phase_targets, make_planted_data
from .workloads import BenchmarkConfig

FOLDS = KFold(5, shuffle=True, random_state=0)
# The row count, the width and the longest period.
CASES = [(276, 4096, 24), (900, 4096, 150), (2500, 4096, 150), (10_000, 960, 150)]
_MAX_GROUPED_SLOWDOWN = 1.5  # the time of a sweep with groups, relative to one without
_MAX_GRAM_ROWS = 5000  # above this the dual baselines take minutes, and are never the fastest


def predict_dual_ridge(
    X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, widths: list[int]
) -> np.ndarray:
    """Predict by dual ridge in NumPy. A period's cosine and sine share a penalty, as in `sweep`."""
    mean = X.mean(axis=0)
    centered = Y - Y.mean(axis=0)
    X = X - mean
    s, V = np.linalg.eigh(X @ X.T)
    projections = V.T @ centered
    squares = V * V
    errors = []
    for alpha in ALPHAS:
        shrinkage = s / (s + alpha)
        residuals = (centered - V @ (shrinkage[:, None] * projections)).T / (
            1 - squares @ shrinkage - 1 / len(X)
        )
        errors.append(np.add.reduceat(np.square(residuals).sum(axis=1), _get_block_starts(widths)))
    alphas = ALPHAS[np.argmin(errors, axis=0)].repeat(widths)
    return (X_test - mean) @ X.T @ (V @ (projections / (s[:, None] + alphas))) + Y.mean(axis=0)


def predict_ridge_cv(
    X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, widths: list[int]
) -> np.ndarray:
    """Predict by `RidgeCV`. It selects a penalty per column, so its R² differs slightly."""
    return RidgeCV(ALPHAS, alpha_per_target=True).fit(X, Y).predict(X_test)


def predict_kernel_ridge_cv(
    X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, widths: list[int]
) -> np.ndarray:
    """Predict by himalaya, which has no leave-one-out and selects penalties on five inner folds."""
    from himalaya.kernel_ridge import KernelRidgeCV

    return KernelRidgeCV(ALPHAS, fit_intercept=True, warn=False).fit(X, Y).predict(X_test)


def predict_refitted_ridge(
    X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, widths: list[int], groups: np.ndarray
) -> np.ndarray:
    """Predict with each period's penalty selected on five group folds, each factorized anew."""

    def predict(train: np.ndarray | slice, rows: np.ndarray) -> np.ndarray:
        mean = X[train].mean(axis=0)
        target_mean = Y[train].mean(axis=0)
        centered = X[train] - mean
        s, V = np.linalg.eigh(centered @ centered.T)
        solutions = V.T @ (Y[train] - target_mean) / (s[:, None] + ALPHAS[:, None, None])
        return (rows - mean) @ centered.T @ V @ solutions + target_mean

    inner = GroupKFold(5).split(X, groups=groups)
    errors = sum(np.square(predict(train, X[test]) - Y[test]).sum(axis=1) for train, test in inner)
    best = np.add.reduceat(errors, _get_block_starts(widths), axis=1).argmin(axis=0).repeat(widths)
    return predict(slice(None), X_test)[best, :, np.arange(len(best))].T


def cross_validate(
    ridge: Callable,
    X: np.ndarray,
    values: np.ndarray,
    periods: range,
    cv: KFold | GroupKFold = FOLDS,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Compute each period's held-out R², with `ridge` as the predictor in each fold."""
    blocks = [compute_phase_targets(values, period) for period in periods]
    Y = np.hstack(blocks)
    widths = [block.shape[1] for block in blocks]
    predicted = np.empty_like(Y)
    for train, test in cv.split(X, groups=groups):
        options = {} if groups is None else {"groups": groups[train]}
        predicted[test] = ridge(X[train], Y[train], X[test], widths, **options)
    scores = r2_score(Y, predicted, multioutput="raw_values")
    return np.add.reduceat(scores, _get_block_starts(widths)) / widths


def _get_block_starts(widths: list[int]) -> np.ndarray:
    return np.cumsum([0, *widths[:-1]])


def run_sweep(
    X: np.ndarray, values: np.ndarray, periods: range, device: str, **folds: Any
) -> np.ndarray:
    options = {"cv": FOLDS, "alphas": ALPHAS, "n_permutations": 0, "device": device} | folds
    return tc.sweep(X, values, periods, **options).table["r2"].to_numpy()


def run_eigendecompositions(gram: np.ndarray) -> None:
    for _ in range(FOLDS.n_splits):
        np.linalg.eigh(gram)


def benchmark_speed(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time a sweep against other ridge solvers."""
    for n_rows, width, max_period in config.select(CASES[:2], CASES, check=CASES[:1]):
        X, values = make_planted_data(n_rows, width)
        job = (X, values, range(2, max_period + 1))
        train = X[: n_rows * 4 // 5]
        baselines = {"RidgeCV": predict_ridge_cv}
        if n_rows <= _MAX_GRAM_ROWS:
            baselines["dual ridge"] = predict_dual_ridge
            if find_spec("himalaya"):
                baselines["himalaya"] = predict_kernel_ridge_cv
        gram = train @ train.T if len(train) <= width else train.T @ train
        yield from compare_speed(
            f"sweep, periods 2–{max_period}, {n_rows:,} × {width}",
            partial(run_sweep, *job, config.device),
            {name: partial(cross_validate, ridge, *job) for name, ridge in baselines.items()},
            repeats=config.repeats,
            tolerance={"dual ridge": 1e-8, "RidgeCV": 0.05, "himalaya": 0.05},
            target=None,
            lower_bound=partial(run_eigendecompositions, gram),
        )


def benchmark_grouped_speed(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time a grouped sweep against a plain one, and check it against a refit of every fold."""
    cv = GroupKFold(5, shuffle=True, random_state=0)
    periods = range(2, 25)
    for n_rows in config.select([900], [900, 2000], check=[240]):
        X, values = make_planted_data(n_rows, 4096)
        offsets = np.arange(n_rows) % 24
        pairs = np.arange(n_rows) // 2
        # The last item is the `groups` argument. The sweep detects duplicates itself.
        cases = {
            "24 groups": (X, values, offsets, offsets),
            "every row twice": (X[pairs], values[pairs], pairs, None),
        }
        for name, (rows, numbers, groups, groups_argument) in cases.items():
            folds = list(cv.split(rows, groups=groups))
            yield from compare_speed(
                f"sweep, {name}, {n_rows:,} × {X.shape[1]}",
                partial(
                    run_sweep,
                    rows,
                    numbers,
                    periods,
                    config.device,
                    cv=folds,
                    groups=groups_argument,
                ),
                {"no groups or copies": partial(run_sweep, X, values, periods, config.device)},
                expected=cross_validate(predict_refitted_ridge, rows, numbers, periods, cv, groups),
                repeats=config.repeats,
                tolerance=1e-8,
                target=1 / _MAX_GROUPED_SLOWDOWN,
            )
