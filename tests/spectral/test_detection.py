"""The verdict of a sweep, on planted periods and on decoys."""

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold, cross_val_predict

import tl_cyclic as tc
from benchmarks.verdicts import DECOYS, GRIDS, PERIOD_SETS, is_detection_exact, make_planted_case
from tests.synthetic_data import compute_circle_features, make_fourier_data
from tl_cyclic.models import load_model


@pytest.mark.parametrize("case", [*PERIOD_SETS, *DECOYS], ids=str)
@pytest.mark.parametrize("grid", GRIDS)
def test_sweep_detects_exactly_the_planted_periods(grid, case):
    assert all(is_detection_exact(grid, case, seed) for seed in range(3 if grid == "months" else 1))


def test_sweep_attributes_a_side_lobe_to_leakage():
    spectrum = tc.sweep(*make_planted_case("months", (2, 5, 10), 0), cycle=12)
    row_12 = spectrum.table.set_index("period").loc[12]
    assert row_12["r2"] > 0.4
    assert row_12["baseline_r2"] == pytest.approx(row_12["r2"], abs=0.07)
    assert (row_12["present"], row_12["confused_with"]) == (False, 10)
    assert "too short to separate period 10 from 9, 11, 12" in repr(spectrum)
    assert "lookup-table" not in repr(spectrum)
    (marker,) = (line for line in spectrum.plot().lines if "cycle" in line.get_label())
    assert list(marker.get_xdata()) == [1 / 12]


@pytest.mark.parametrize("grid", GRIDS)
def test_sweep_reports_a_lookup_table(grid):
    notes = tc.sweep(*make_planted_case(grid, "lookup table", 0)).notes()
    assert "lookup-table encoding with no preferred period" in notes[-1]


def test_spectrum_best_layers_ranks_a_circle_above_a_lookup_table():
    circles, values = make_planted_case("months", (7,), 0)
    rng = np.random.default_rng(1)
    lookup = rng.normal(size=(35, 512))[values] + rng.normal(size=circles.shape)
    spectrum = tc.sweep({0: lookup, 1: circles + 3 * rng.normal(size=circles.shape)}, values)
    assert spectrum.r2.loc[0].min() > spectrum.r2.loc[1, 7]
    assert (spectrum.present(0), spectrum.present(1), spectrum.best_layers()) == ([], [7], [1, 0])


def test_sweep_splits_merged_periods_and_reports_confounding():
    spectrum = tc.sweep(*make_planted_case("months", (2, 5, 10, 12), 0))
    assert spectrum.present() == [2, 5, 10, 12]
    assert spectrum.table.set_index("period")["confused_with"][[10, 12]].tolist() == [12, 10]


@pytest.mark.parametrize("periods", [[7, 12], [11]], ids=str)
def test_sweep_rejects_a_side_lobe_of_an_unswept_period(periods):
    assert tc.sweep(*make_planted_case("months", (10,), 0), periods).present() == []


def test_sweep_selects_the_longest_alias():
    assert tc.sweep(*make_fourier_data((3,))[:2], [1.5, 3, 4]).present() == [3]


def test_sweep_cannot_tell_one_turn_from_magnitude():
    X, values = make_planted_case("months", (7,), 0)
    ring = tc.sweep(X, values % 7)
    assert (ring.finding(), "lookup-table" in repr(ring)) == ("cannot tell", False)
    magnitude = tc.sweep(*make_planted_case("months", "smooth magnitude", 0), cycle=34)
    assert (magnitude.present(), magnitude.finding()) == ([], "cannot tell")


def test_sweep_partial_r2_equals_cross_validation_on_residual_target():
    X, values, _ = make_fourier_data((10,))
    row = tc.sweep(X, values, [10, 10.2], cv=KFold(5), alphas=[50.0]).table.iloc[1]
    covariates = np.column_stack([values, compute_circle_features(values, [10])])
    target = compute_circle_features(values, [10.2])
    residual_target = target - LinearRegression().fit(covariates, target).predict(covariates)
    error = np.square(
        residual_target - cross_val_predict(Ridge(50.0), X, residual_target, cv=KFold(5))
    ).sum()
    assert row["partial_r2"] == pytest.approx(
        1 - error / np.square(residual_target).sum(), abs=1e-8
    )


def test_sweep_p_values_control_the_familywise_error_rate():
    min_p_values = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        values = rng.integers(0, 30, 150)
        layers = {
            i: i * rng.normal(size=(30, 12))[values] + rng.normal(size=(150, 12)) for i in range(3)
        }
        table = tc.sweep(layers, values, range(2, 13), n_permutations=99, seed=seed).table
        min_p_values.append(table["p_value"].min())
    # A test of exact level exceeds this count with probability below 1%, whatever the seeds.
    assert 0 < np.sum(np.array(min_p_values) <= 0.2) <= binom.ppf(0.99, len(min_p_values), 0.2)


def test_sweep_rejects_invalid_permutation_test():
    X, values, _ = make_fourier_data(n_rows=2000)
    with pytest.raises(ValueError, match="from 99"):
        tc.sweep(X, values, n_permutations=20)
    with pytest.raises(ValueError, match="n_permutations=0"):
        tc.sweep(X, np.linspace(0, 50, len(X)))
    with pytest.raises(ValueError, match="no verdict"):
        tc.sweep(X, values, n_permutations=0).present()


@pytest.mark.parametrize("n_rows", [25, 300], ids=["wide", "tall"])
def test_helix_equals_regression_and_pca(n_rows):
    X, values, _ = make_fourier_data(n_rows=n_rows, noise=1)
    helix = tc.helix(X, values, [2, 10])
    features = np.column_stack([values, compute_circle_features(values, [2, 10])])
    explained = LinearRegression().fit(features, X).predict(features).var(axis=0).sum()
    assert helix.table["dimensions"].tolist() == [1, 2, 4]
    assert helix.table.iloc[-1][["explained", "principal"]].tolist() == pytest.approx(
        [explained / X.var(axis=0).sum(), PCA(4).fit(X).explained_variance_ratio_.sum()]
    )
    assert [bar.get_height() for bar in helix.plot().patches] == helix.table["explained"].tolist()


@pytest.mark.pretrained
def test_sweep_detects_base_ten_in_gpt2_number_tokens():
    model = load_model("openai-community/gpt2")
    X = tc.record(model, [f" {n}" for n in range(360)], 0)[0]
    assert tc.sweep(X, range(360), range(2, 16)).present() == [2, 5, 10]
    assert {2, 2.5, 10 / 3, 5, 10, 25} <= set(tc.sweep(X[:200], range(200)).present())
    for options in ({}, {"periods": range(2, 25)}, {"cycle": 24}):
        assert 24 not in tc.sweep(X[:200], range(200), **options).present()


def test_sweep_lookup_r2_detects_a_table_of_four_values():
    values = np.arange(40) % 4
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4, 64))[values] + 0.01 * rng.normal(size=(40, 64))
    assert tc.sweep(X, values, [4]).table["lookup_r2"].item() > 0.99
