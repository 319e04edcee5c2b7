"""The probes conform to scikit-learn's estimator API."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score, cross_validate
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

import tl_cyclic as tc
from tests.synthetic_data import make_fourier_data

X, VALUES, _ = make_fourier_data(n_rows=120, noise=2)
GROUPS = np.arange(len(X)) // 6
ALPHAS = np.geomspace(0.01, 1e4, 25)
both_probes = pytest.mark.parametrize("estimator_class", [tc.RidgeProbe, tc.FourierProbe])


@parametrize_with_checks([tc.RidgeProbe(), tc.FourierProbe()])
def test_probe_passes_estimator_checks(estimator, check):
    check(estimator)


@both_probes
def test_probe_parallel_grid_search_equals_serial_and_pickles(estimator_class):
    grid = {"alphas": [[1.0], [1e6]]}
    serial, parallel = (
        GridSearchCV(estimator_class(), grid, n_jobs=n_jobs).fit(X, VALUES) for n_jobs in (1, 2)
    )
    assert_allclose(parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"])
    assert_allclose(pickle.loads(pickle.dumps(parallel)).transform(X), serial.transform(X))


def test_cyclic_manifold_requests_groups():
    """Guard against scikit-learn dropping the request if `fit`'s annotations name its class."""
    with sklearn.config_context(enable_metadata_routing=True):
        ring = tc.CyclicManifold().set_fit_request(groups=True)
    assert ring.get_metadata_routing().consumes("fit", ["groups"]) == {"groups"}


@both_probes
def test_probe_routes_groups_to_outer_and_inner_folds(estimator_class):
    folds = list(GroupKFold(4).split(X, groups=GROUPS))
    fold_probes = [
        estimator_class().fit(X[train], VALUES[train], groups=GROUPS[train]) for train, _ in folds
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        probe = estimator_class().set_fit_request(groups=True)
        routed = cross_validate(probe, X, VALUES, cv=GroupKFold(4), params={"groups": GROUPS})
    expected = [
        fitted.score(X[test], VALUES[test])
        for fitted, (_, test) in zip(fold_probes, folds, strict=True)
    ]
    assert_allclose(routed["test_score"], expected)
    assert np.isfinite(
        cross_val_score(estimator_class(), X, VALUES, groups=GROUPS, cv=GroupKFold(4))
    ).all()


@pytest.mark.parametrize("n_rows", [20, 120], ids=["wide", "tall"])
def test_ridge_probe_sample_weight_matches_ridge_cv(n_rows):
    weights = np.random.default_rng(0).uniform(0.1, 5, n_rows)
    data = (X[:n_rows, 1:], X[:n_rows, 0], weights)
    actual = tc.RidgeProbe(ALPHAS).fit(*data)
    expected = RidgeCV(ALPHAS).fit(*data)
    assert actual.alpha_ == expected.alpha_
    assert_allclose(actual.predict(X[:, 1:]), expected.predict(X[:, 1:]), atol=1e-8)


def test_fourier_probe_integer_weights_equal_repeated_rows():
    weights = np.arange(len(X)) % 3
    repeated = (X.repeat(weights, axis=0), VALUES.repeat(weights))
    weighted = tc.FourierProbe(alphas=[1.0]).fit(X, VALUES, weights)
    unweighted = tc.FourierProbe(alphas=[1.0]).fit(*repeated)
    assert_allclose(weighted.patterns_, unweighted.patterns_, atol=1e-9)
    assert weighted.score(X, VALUES, weights) == pytest.approx(unweighted.score(*repeated))


def test_ridge_probe_cv_selects_grid_search_penalty():
    options = {"cv": KFold(4), "scoring": "neg_mean_squared_error"}
    search = GridSearchCV(Ridge(), {"alpha": ALPHAS}, **options).fit(X[:, 1:], X[:, 0])
    probe = tc.RidgeProbe(ALPHAS, cv=KFold(4)).fit(X[:, 1:], X[:, 0])
    assert probe.alpha_ == search.best_params_["alpha"]


def test_probe_pandas_output_has_readout_names_and_index():
    frame = pd.DataFrame(X, index=1000 + np.arange(len(X)))
    probe = tc.FourierProbe((2, 2.5)).set_output(transform="pandas")
    readouts = probe.fit_transform(frame, VALUES)
    assert list(readouts) == ["cos_2", "cos_2.5", "sin_2.5"]
    assert readouts.index.equals(frame.index)
    targets = pd.DataFrame({"total": VALUES, "parity": VALUES % 2})
    ridge = tc.RidgeProbe().set_output(transform="pandas").fit(frame, targets)
    assert list(ridge.transform(frame)) == ["total", "parity"]


@both_probes
def test_probe_accepts_bfloat16_tensors_that_require_grad(estimator_class):
    tensor = torch.tensor(X).bfloat16().requires_grad_()
    values = torch.tensor(VALUES).bfloat16()
    array = tensor.detach().float().numpy()
    actual = estimator_class().fit(tensor, values)
    expected = estimator_class().fit(array, VALUES)
    assert_allclose(actual.transform(tensor), expected.transform(array))
    assert_allclose(actual.predict(tensor), expected.predict(array))
    assert actual.score(tensor, values) == pytest.approx(expected.score(array, VALUES))


def test_fourier_probe_predicts_unseen_integer_and_fractional_values():
    X, values, _ = make_fourier_data((10, 21), noise=0.05)
    is_held_out = values % 7 == 3
    probe = tc.FourierProbe((10, 21)).fit(X[~is_held_out], values[~is_held_out])
    is_in_range = is_held_out & (values > probe.values_[0]) & (values < probe.values_[-1])
    assert (probe.predict(X[is_in_range]) == values[is_in_range]).all()
    fractional_probe = tc.FourierProbe((10 / 3, 7)).fit(X[~is_held_out], values[~is_held_out] / 3)
    assert_allclose(fractional_probe.predict(X[is_in_range]), values[is_in_range] / 3, atol=0.03)


@pytest.mark.parametrize("estimator_class", [tc.RidgeProbe, tc.FourierProbe, tc.CyclicManifold])
@pytest.mark.parametrize("suffix", ["", "_pandas"])
def test_get_feature_names_out_passes_estimator_checks(estimator_class, suffix, monkeypatch):
    if (
        estimator_class is tc.CyclicManifold
    ):  # the checks generate two classes, and a ring needs three
        make_blobs = estimator_checks.make_blobs
        monkeypatch.setattr(
            estimator_checks,
            "make_blobs",
            lambda **options: (make_blobs(**options)[0], np.arange(30) % 3),
        )
    check = getattr(estimator_checks, f"check_transformer_get_feature_names_out{suffix}")
    check(estimator_class.__name__, estimator_class())
