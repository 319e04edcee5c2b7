"""The scores of a sweep, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_fourier_data

wide_and_tall = pytest.mark.parametrize("width", [200, 12], ids=["wide", "tall"])


@wide_and_tall
@pytest.mark.parametrize("alphas", [[5.0], np.geomspace(0.01, 1e4, 9)], ids=["fixed", "nested"])
def test_sweep_equals_nested_cross_validation(width, alphas):
    X, values, _ = make_fourier_data(n_rows=100, width=width, noise=3)
    folds = KFold(4, shuffle=True, random_state=1)
    periods = (2, 3, 5, 7.5)
    expected = []
    for period in periods:
        Y = compute_circle_features(values, [period])
        expected.append(r2_score(Y, cross_val_predict(RidgeCV(alphas), X, Y, cv=folds)))
    table = tc.sweep(X, values, periods, cv=folds, alphas=alphas).table
    assert_allclose(table["r2"], expected, atol=1e-9)


@wide_and_tall
@pytest.mark.parametrize("train", [np.arange(20), np.arange(120) % 70], ids=["small", "repeats"])
def test_sweep_accepts_arbitrary_training_rows(width, train):
    X, values, _ = make_fourier_data(n_rows=100, width=width)
    Y = compute_circle_features(values, [5])
    test = np.arange(70, 100)
    expected = Ridge(2.0).fit(X[train], Y[train]).score(X[test], Y[test])
    table = tc.sweep(X, values, [5], cv=[(train, test)], alphas=[2.0]).table
    assert table["r2"].item() == pytest.approx(expected, abs=1e-9)


def test_sweep_detects_planted_periods_only_in_their_layer():
    X, values, _ = make_fourier_data()
    noise = np.random.default_rng(1).normal(size=X.shape)
    spectrum = tc.sweep({3: noise, 8: X, 9: np.ones_like(X)}, values, range(2, 13))
    decodable = spectrum.table.query("r2 > 0.2")
    assert decodable[["layer", "period"]].to_numpy().tolist() == [[8, 2], [8, 5], [8, 10]]
    assert spectrum.r2.loc[[3, 9]].abs().max(axis=None) < 0.05
    assert spectrum.best_layers()[0] == 8
    assert "layer 8" in repr(spectrum)
    assert_allclose(spectrum.plot().images[0].get_array(), spectrum.r2)
    lines = spectrum.plot(layer=8).lines
    curve = lines[0]
    (markers,) = (line for line in lines if line.get_label() == "present")
    assert_allclose(
        markers.get_xydata(), [[1 / period, spectrum.r2.loc[8, period]] for period in (2, 5, 10)]
    )
    assert_allclose(np.interp([0.1, 0.15], *curve.get_data()), [1, 0], atol=0.05)


def test_sweep_keeps_duplicate_rows_in_one_fold():
    X, values, _ = make_fourier_data(n_rows=60, width=100)
    X = np.tile(X, (3, 1))
    values = np.tile(values, 3)
    X[60:] += 1e-6 * np.random.default_rng(0).normal(
        size=(120, 100)
    )  # rounding error between batches
    assert tc.sweep(X, values, [7]).table["r2"].item() < 0.1
    for period, is_planted in [(7, False), (10, True)]:
        r2 = tc.sweep(X, values, [period], cv=KFold(5)).table["r2"].item()
        assert r2 > 0.8 if is_planted else r2 < 0.1


def test_sweep_limits_fold_count_to_group_count():
    X, values, _ = make_fourier_data()
    assert tc.sweep(X, values, groups=np.arange(len(X)) % 3).present() == [2, 5, 10]


def test_sweep_groups_prevent_lookup_table_leakage():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 40, 400)
    X = rng.normal(size=(40, 64))[values] + 0.01 * rng.normal(size=(400, 64))
    assert tc.sweep(X, values, [7]).table["r2"].item() > 0.95
    assert tc.sweep(X, values, [7], groups=values).table["r2"].item() < 0.1


@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_sweep_rejects_invalid_input():
    X, values, _ = make_fourier_data()
    with pytest.raises(ValueError, match="constant"):
        tc.sweep(X, np.ones(len(X)))
    with pytest.raises(ValueError, match="299 values need"):
        tc.sweep(X, values[1:])
    with pytest.raises(ValueError, match="splits a group"):
        tc.sweep(X, values, cv=KFold(3), groups=values)
    with pytest.raises(ValueError, match="layer 4 hold NaN"):
        tc.sweep({3: X, 4: X * np.nan}, values)
    with pytest.raises(ValueError, match="limit"):
        tc.sweep(X, values, range(2, 10_000))


def test_sweep_of_several_variables_equals_separate_sweeps(monkeypatch):
    X, values, _ = make_fourier_data()
    table = pd.DataFrame({"total": values, "other": np.arange(len(X)) % 50})
    separate_tables = [tc.sweep(X, table[name], [2, 2.5, 10, 150]).table for name in table]
    factorizations = []
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda a: factorizations.append(a) or eigh(a))
    together = tc.sweep(X, table, [2, 2.5, 10, 150])
    pd.testing.assert_frame_equal(together.table, pd.concat(separate_tables, ignore_index=True))
    assert len(factorizations) == 5
    assert (together.present(), together["other"].present()) == ([2, 10], [])


def test_sweep_trend_r2_and_r2_std_match_scikit_learn():
    X, values, _ = make_fourier_data(noise=3)
    X = np.column_stack([X, values / 50])
    folds = KFold(4)
    row = tc.sweep(X, values, [5], cv=folds, alphas=[90.0]).table.iloc[0]
    scores = cross_val_score(Ridge(90.0), X, compute_circle_features(values, [5]), cv=folds)
    trend = r2_score(values, cross_val_predict(Ridge(90.0), X, values, cv=folds))
    assert_allclose([row["r2_std"], row["trend_r2"]], [scores.std(), trend])


def test_sweep_of_ill_conditioned_rows_is_accurate_without_svd(monkeypatch):
    X, values, _ = make_fourier_data(n_rows=100, width=200, noise=2)
    X[:, 0] *= 3e4
    with monkeypatch.context() as patch:
        patch.delattr("tl_cyclic.probes.factorization._SVDFactorization")
        actual = tc.sweep(X, values, [2, 3, 5], n_permutations=0).table["r2"]
    monkeypatch.setattr("tl_cyclic.spectral.layer_sweep._MAX_SCORE_ERROR", 1e-16)  # forces the SVD
    expected = tc.sweep(X, values, [2, 3, 5], n_permutations=0).table["r2"]
    assert_allclose(actual, expected, atol=1e-5)
