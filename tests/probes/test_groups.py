"""Penalties selected on folds of whole groups, against scikit-learn refitted for every fold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, ShuffleSplit, TimeSeriesSplit

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_fourier_data
from tl_cyclic.probes import DesignMatrix, TargetColumns, factorize_ridge
from tl_cyclic.probes.ridge import compute_split_errors

N_ROWS = 120
ALPHAS = np.geomspace(0.1, 1e4, 9)
ROWS = np.arange(N_ROWS)
GROUPS = ROWS % 24
FOLDS = list(GroupKFold(5).split(ROWS, groups=GROUPS))

shapes = pytest.mark.parametrize("width", [200, 70, 12], ids=["wide", "tall", "very tall"])
hard_data = pytest.mark.parametrize(
    ("distort", "tolerance"),
    [
        (lambda X: X, 1e-9),
        (lambda X: X[:, :5] @ X[:5], 1e-8),
        (lambda X: X + 1e5, 1e-8),
        (lambda X: X * np.r_[2000, np.ones(X.shape[1] - 1)], 1e-5),
        (lambda X: X * np.geomspace(1e-6, 100, X.shape[1]), 1e-7),
        (lambda X: X * (GROUPS[:, None] == np.arange(X.shape[1]) % 24), 1e-9),
    ],
    ids=["plain", "rank 5", "large mean", "one huge dimension", "graded", "dimensions by group"],
)


def compute_reference_errors(X, Y, splits, alphas=ALPHAS, weights=None):
    if weights is None:
        weights = np.ones(len(X))

    errors = np.zeros((len(alphas), Y.shape[1]))
    for train, test in splits:
        # One fit covers all penalties, with a copy of the targets for each.
        ridge = Ridge(np.repeat(alphas, Y.shape[1]), solver="svd")
        ridge.fit(X[train], np.tile(Y[train], len(alphas)), weights[train])
        residuals = np.tile(Y[test], len(alphas)) - ridge.predict(X[test])
        errors += (weights[test] @ np.square(residuals)).reshape(errors.shape)
    return errors


def compute_nested_r2(X, Y, groups, folds):
    predicted = np.empty_like(Y)
    for train, test in folds:
        inner = list(GroupKFold(5).split(train, groups=groups[train]))
        alpha = ALPHAS[compute_reference_errors(X[train], Y[train], inner).sum(axis=1).argmin()]
        predicted[test] = Ridge(alpha, solver="svd").fit(X[train], Y[train]).predict(X[test])
    return r2_score(Y, predicted)


def compute_actual_errors(X, Y, splits, alphas=ALPHAS, weights=None):
    fold = factorize_ridge(DesignMatrix(X, len(X), weights), ROWS, alphas)
    return compute_split_errors(
        fold, TargetColumns(Y, np.arange(2)), fold.project_targets(Y), alphas, splits
    )


def make_problem(width):
    X, values, _ = make_fourier_data(n_rows=N_ROWS, width=width, noise=3)
    return X, compute_circle_features(values, [5]), values


@shapes
@hard_data
def test_sweep_with_groups_equals_nested_cross_validation(width, distort, tolerance):
    X, Y, values = make_problem(width)
    options = {"cv": FOLDS, "groups": GROUPS, "alphas": ALPHAS, "n_permutations": 0}
    r2 = tc.sweep(distort(X), values, [3, 5], **options).r2.loc[0, 5]
    assert r2 == pytest.approx(compute_nested_r2(distort(X), Y, GROUPS, FOLDS), abs=tolerance)


@shapes
def test_sweep_treats_duplicate_rows_as_groups(width):
    X, Y, values = (array[ROWS // 2] for array in make_problem(width))
    folds = list(GroupKFold(5).split(ROWS, groups=ROWS // 2))
    r2 = tc.sweep(X, values, [5], cv=folds, alphas=ALPHAS, n_permutations=0).r2.loc[0, 5]
    assert r2 == pytest.approx(compute_nested_r2(X, Y, ROWS // 2, folds), abs=1e-9)


@shapes
@hard_data
@pytest.mark.parametrize("weights", [None, ROWS % 7 / 3], ids=["even", "weighted"])
def test_compute_split_errors_equals_refit_for_every_penalty(
    monkeypatch, width, distort, tolerance, weights
):
    monkeypatch.setattr("tl_cyclic.probes.factorization.CHUNK_ELEMENTS", 1000)
    X, Y, _ = make_problem(width)
    arguments = (distort(X), Y, FOLDS, ALPHAS, weights)
    assert_allclose(
        compute_actual_errors(*arguments), compute_reference_errors(*arguments), rtol=tolerance
    )


@shapes
@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(5), ShuffleSplit(3, test_size=10, train_size=90, random_state=0)]
)
def test_compute_split_errors_does_not_train_on_omitted_rows(width, cv):
    arguments = (*make_problem(width)[:2], list(cv.split(ROWS)))
    assert_allclose(
        compute_actual_errors(*arguments), compute_reference_errors(*arguments), rtol=1e-9
    )


def test_compute_split_errors_with_tiny_penalty_equals_minimum_norm_solution():
    X, Y, _ = make_problem(200)
    assert_allclose(
        compute_actual_errors(X, Y, FOLDS, np.array([1e-14])),
        compute_reference_errors(X, Y, FOLDS, [1e-9]),
        rtol=1e-6,
    )


def test_ridge_probe_rejects_a_fold_with_zero_training_weight():
    X, Y, _ = make_problem(200)
    with pytest.raises(ValueError, match="weight zero"):
        tc.RidgeProbe().fit(X, Y, sample_weight=GROUPS == 0, groups=GROUPS)


@pytest.mark.parametrize(
    ("width", "n_groups", "expected_count"),
    [(200, 24, 1), (70, 24, 1), (12, 24, 6), (200, 2, 3)],
    ids=["wide", "tall", "very tall", "two groups"],
)
def test_fourier_probe_factorizes_inner_folds_only_if_cheaper(
    monkeypatch, width, n_groups, expected_count
):
    X, _, values = make_problem(width)
    factorizations = []
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a: factorizations.append(a) or eigh(a))
    tc.FourierProbe().fit(X, values, groups=ROWS % n_groups)
    assert len(factorizations) == expected_count
