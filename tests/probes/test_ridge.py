"""The kernel, through `RidgeProbe`, against the closed form and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, LeaveOneOut, cross_val_predict

import tl_cyclic as tc
from benchmarks.harness import compute_relative_error
from benchmarks.kernel import solve_closed_form
from tests.synthetic_data import make_fourier_data

wide_and_tall = pytest.mark.parametrize("shape", [(60, 150), (200, 30)], ids=["wide", "tall"])


def make_problem(shape, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape) + rng.normal(size=shape[1])
    return X, X @ rng.normal(size=(shape[1], 3)) + 3 * rng.normal(size=(shape[0], 3))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(3, 40), st.integers(1, 40), st.floats(-2, 4), st.integers(0, 99))
def test_ridge_probe_equals_closed_form_for_any_shape_and_penalty(n_rows, width, log_alpha, seed):
    X, Y = make_problem((n_rows, width), seed)
    probe = tc.RidgeProbe([10**log_alpha]).fit(X, Y)
    assert compute_relative_error(probe.coef_, solve_closed_form(X, Y, 10**log_alpha)) < 1e-8
    assert_allclose(probe.predict(X).mean(axis=0), Y.mean(axis=0), atol=1e-8)


def test_ridge_probe_equals_closed_form_with_one_large_float32_mean():
    X, Y = make_problem((200, 200))
    X[:, 0] += 600_000
    X = X.astype(np.float32)
    assert (
        compute_relative_error(tc.RidgeProbe([10]).fit(X, Y).coef_, solve_closed_form(X, Y, 10))
        < 1e-9
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(30, 90), (59, 60), (60, 60), (61, 60), (150, 30)], ids=str)
def test_ridge_probe_equals_closed_form_wherever_penalty_exceeds_rounding(shape, dtype):
    rng = np.random.default_rng(0)
    max_exponent = 3.5 if dtype == np.float16 else 6
    for _ in range(40):
        exact, Y = make_problem(shape, rng.integers(1000))
        if rng.random() < 0.3:
            exact = exact[:, :8] @ exact[:8] / 8
        exact[:, : rng.choice([1, 3])] *= 10 ** rng.uniform(-3, max_exponent)
        exact[:, -rng.choice([1, 3, shape[1]]) :] += 10 ** rng.uniform(0, max_exponent)
        X = exact.astype(dtype)
        rounding = np.linalg.norm(X - exact, ord=2) ** 2
        alpha = max(rounding, 1e-4) * 10 ** rng.uniform(0, 4)
        expected = solve_closed_form(X, Y, alpha)
        probe = tc.RidgeProbe([alpha]).fit(X, Y)
        assert compute_relative_error(probe.coef_, expected) < 1e-6


@pytest.mark.parametrize("shape", [(40, 90), (60, 60), (150, 30)], ids=str)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_ridge_probe_selects_alpha_on_ill_conditioned_rows(shape, is_grouped):
    X, Y = make_problem(shape)
    X[:, 0] *= 1e7
    weights = 1 + np.arange(len(X)) % 3
    groups = np.arange(len(X)) // 2 if is_grouped else None
    alphas = np.geomspace(1e-2, 1e4, 7)
    splitter = GroupKFold(5) if is_grouped else LeaveOneOut()
    errors = np.zeros(len(alphas))
    for train, test in splitter.split(X, groups=groups):
        repeated = np.repeat(train, weights[train])
        for index, alpha in enumerate(alphas):
            coef = solve_closed_form(X[repeated], Y[repeated], alpha)
            predicted = (X[test] - X[repeated].mean(0)) @ coef.T + Y[repeated].mean(0)
            errors[index] += weights[test] @ np.square(predicted - Y[test]).sum(1)
    probe = tc.RidgeProbe(alphas).fit(X, Y, sample_weight=weights, groups=groups)
    assert probe.alpha_ == alphas[errors.argmin()]
    expected = solve_closed_form(X.repeat(weights, 0), Y.repeat(weights, 0), probe.alpha_)
    assert compute_relative_error(probe.coef_, expected) < 1e-6


@wide_and_tall
@pytest.mark.parametrize(
    ("distort", "tolerance"),
    [
        (lambda X: X[:, :5] @ X[:5], 1e-8),
        (lambda X: X + 1e5, 1e-8),
        (lambda X: X.astype(np.float32), 1e-8),
        (lambda X: X * np.r_[2000, np.ones(X.shape[1] - 1)], 1e-5),
    ],
    ids=["rank 5", "large mean", "float32", "one huge dimension"],
)
def test_ridge_probe_equals_closed_form_on_ill_conditioned_data(shape, distort, tolerance):
    X, Y = make_problem(shape)
    coef = tc.RidgeProbe([1.0]).fit(distort(X), Y).coef_
    assert compute_relative_error(coef, solve_closed_form(distort(X), Y, 1.0)) < tolerance


@wide_and_tall
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one target", "three"])
def test_ridge_probe_attributes_match_ridge_cv(shape, columns):
    X, Y = make_problem(shape)
    alphas = np.geomspace(0.01, 1e4, 40)
    actual = tc.RidgeProbe(alphas).fit(X, Y[:, columns])
    expected = RidgeCV(alphas).fit(X, Y[:, columns])
    assert actual.alpha_ == pytest.approx(expected.alpha_)
    assert actual.coef_.shape == expected.coef_.shape
    assert_allclose(actual.coef_, expected.coef_, atol=1e-9)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-8)


@wide_and_tall
def test_ridge_probe_selects_alpha_on_group_folds(shape):
    X, Y = make_problem(shape)
    groups = np.arange(len(X)) // 4
    X = X[groups * 4]  # duplicates, which bias leave-one-out toward a small penalty
    Y = Y[groups * 4]
    alphas = np.geomspace(1e-3, 1e4, 15)
    errors = [
        np.square(Y - cross_val_predict(Ridge(alpha), X, Y, groups=groups, cv=GroupKFold(5))).sum()
        for alpha in alphas
    ]
    selected_alpha = tc.RidgeProbe(alphas).fit(X, Y, groups=groups).alpha_
    assert selected_alpha == alphas[np.argmin(errors)]
    ungrouped_alpha = RidgeCV(alphas).fit(X, Y).alpha_
    assert min(selected_alpha, tc.RidgeProbe(alphas).fit(X, Y).alpha_) > ungrouped_alpha


@wide_and_tall
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_ridge_probe_default_alphas_are_scale_invariant(shape, scale):
    X, Y = make_problem(shape)
    scaled = tc.RidgeProbe().fit(X * scale, Y).predict(X * scale)
    assert_allclose(scaled, tc.RidgeProbe().fit(X, Y).predict(X), atol=1e-6)


def test_ridge_probe_default_alphas_tolerate_an_outlier_dimension():
    X, Y = make_problem((400, 30))
    outlier = 2000 * np.random.default_rng(1).normal(size=(400, 1))
    plain, spiked = (
        tc.RidgeProbe().fit(data[:300], Y[:300]).score(data[300:], Y[300:])
        for data in (X, np.hstack([X, outlier]))
    )
    assert spiked > plain - 0.02


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, lambda X: torch.tensor(X, dtype=torch.bfloat16, requires_grad=True)],
    ids=["pandas", "torch"],
)
def test_ridge_probe_accepts_other_array_types_without_mutation(convert):
    X, Y = make_problem((50, 8))
    X = X.round()
    original = X.copy()
    assert_allclose(tc.RidgeProbe().fit(convert(X), Y).coef_, tc.RidgeProbe().fit(X, Y).coef_)
    assert (original == X).all()


def test_ridge_probe_rejects_invalid_input():
    X, Y = make_problem((50, 8))
    with pytest.raises(ValueError, match="positive"):
        tc.RidgeProbe([0.0]).fit(X, Y)
    with pytest.raises(ValueError, match="constant"):
        tc.RidgeProbe().fit(X, np.ones(50))
    with pytest.raises(ValueError, match="one group"):
        tc.RidgeProbe().fit(X, Y, groups=np.zeros(50))
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 7"):
        tc.RidgeProbe().fit(X, Y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("size", [(100, 50), (80, 80), (40, 200)], ids=["tall", "square", "wide"])
@pytest.mark.parametrize("alphas", [[1e-14], [1e-14, 1e-8, 1e-2, 100]], ids=["fixed", "selected"])
def test_ridge_probe_with_tiny_penalty_gives_minimum_norm_solution(size, dtype, alphas):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size[0], 10)) @ rng.normal(size=(10, size[1])) + 5
    y = X @ rng.normal(size=size[1]) + 0.01 * rng.normal(size=len(X))
    expected = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-8) @ y
    actual = tc.RidgeProbe(alphas).fit(X.astype(dtype), y).coef_
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("probe_class", [tc.RidgeProbe, tc.FourierProbe])
@pytest.mark.parametrize("cv", [None, 4])
def test_ridge_probe_and_fourier_probe_ignore_duplicate_rows(probe_class, cv):
    X, values, _ = make_fourier_data(n_rows=100, width=90, noise=4)
    rounded = X * (1 + 1e-7 * np.random.default_rng(0).normal(size=X.shape))
    duplicated = probe_class(cv=cv).fit(np.vstack([X, rounded]), np.tile(values, 2))
    assert_allclose(duplicated.coef_, probe_class(cv=cv).fit(X, values).coef_, atol=1e-6)
