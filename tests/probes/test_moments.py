"""Ridge regression from sums equals scikit-learn's on the rows."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import FoldMoments, cross_validate_moments


def build_moments(X, Y, folds, dtype=np.float64):
    pairs = [(X[folds == fold], Y[folds == fold]) for fold in range(folds.max() + 1)]
    sums = [
        (len(x), x.sum(0), y.sum(0), x.astype(dtype).T @ x.astype(dtype), x.T @ y, (y**2).sum())
        for x, y in pairs
    ]
    counts, *arrays = map(np.array, zip(*sums, strict=True))
    return FoldMoments(counts, *(array.astype(float) for array in arrays))


@pytest.mark.parametrize(("fold_count", "width", "target_count"), [(3, 8, 1), (5, 90, 2)])
def test_cross_validate_moments_equals_nested_sklearn_ridge(fold_count, width, target_count):
    rng = np.random.default_rng(width)
    X = rng.normal(2, 1, (100, width))
    Y = X[:, :4] @ rng.normal(size=(4, target_count)) + rng.normal(5, 2, (100, target_count))
    folds = rng.integers(fold_count, size=100)
    grid = np.geomspace(0.1, 1000, 13)

    def compute_error(alpha, test_fold, *excluded_folds):
        train = ~np.isin(folds, [test_fold, *excluded_folds])
        test = folds == test_fold
        predictions = Ridge(alpha).fit(X[train], Y[train]).predict(X[test])
        return np.square(predictions.reshape(Y[test].shape) - Y[test]).sum()

    expected = []
    for fold in range(fold_count):
        neighbors = [(fold - 1) % fold_count, (fold + 1) % fold_count]
        validation_errors = [sum(compute_error(a, n, fold) for n in neighbors) for a in grid]
        expected.append(compute_error(grid[np.argmin(validation_errors)], fold))
    errors, totals = cross_validate_moments(build_moments(X, Y, folds), grid)
    np.testing.assert_allclose(errors, expected)
    assert totals.sum() == pytest.approx(np.square(Y - Y.mean(0)).sum())


@pytest.mark.parametrize("rank", [0, 5, 40, 120])
def test_cross_validate_moments_finds_no_signal_in_float32_rounding(rank):
    rng = np.random.default_rng(rank)
    X = rng.normal(size=(90, rank)) * np.geomspace(100, 1, rank) @ rng.normal(size=(rank, 120))
    moments = build_moments(X, rng.normal(size=(90, 1)), np.arange(90) % 5, np.float32)
    errors, totals = cross_validate_moments(moments)
    assert abs(1 - errors.sum() / totals.sum()) < 0.25


def test_cross_validate_moments_rejects_two_occupied_folds():
    moments = build_moments(np.eye(4), np.ones((4, 1)), np.array([0, 0, 2, 2]))
    with pytest.raises(InvalidValueError, match=r"3 or more folds.*\[2, 0, 2\]"):
        cross_validate_moments(moments)
