"""The rates, intervals and verdicts of `compare_counts`."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import pearsonr

from benchmarks.simulations import simulate_bursty_counts
from tl_cyclic.stats import compare_counts


def test_compare_counts_reproduces_published_rates():
    table = compare_counts([[30_337, 8_931]], 221_576, [[29_042, 6]], 216_324).table
    assert table["rate_original"].round().tolist() == [136_915, 40_307]
    assert table["rate_transformed"].tolist() == pytest.approx([134_252, 27.7], abs=0.4)
    assert [round(table["ratio"][0], 2), round(table["ratio"][1])] == [1.02, 1_453]
    assert set(table["verdict"]) == {"unclear"}  # one pair cannot be resampled


def test_compare_counts_consistent_small_effect_is_independent():
    baseline = np.random.default_rng(0).integers(200, 400, 111)
    tokens = np.full(111, 2000)
    row = compare_counts((1.02 * baseline).round(), tokens, baseline, tokens).table.iloc[0]
    assert (row["up"], row["down"], row["tied"], row["verdict"]) == (111, 0, 0, "independent")
    assert row["low"] < 1.02 < row["high"] < 1.1


def test_compare_counts_zero_counts_give_one_sided_interval():
    nonzero = np.full(20, 5)
    zeros = np.zeros(20)
    tokens = np.full(20, 100)
    result = compare_counts(
        np.c_[nonzero, zeros, zeros], tokens, np.c_[zeros, nonzero, zeros], tokens
    )
    up, down, inactive = (row for _, row in result.table.iterrows())
    assert (up["ratio"], up["high"], down["ratio"], down["low"]) == (np.inf, np.inf, 0, 0)
    # The Clopper-Pearson bound for 20 successes in 20 trials.
    assert up["low"] == pytest.approx(1 / (0.025 ** (-1 / 20) - 1)) == 1 / down["high"]
    assert result.table["verdict"].tolist() == ["depends", "depends", "unclear"]
    assert np.isnan(inactive["ratio"])
    scatters = result.plot(Figure().subplots()).collections
    assert {scatter.get_label(): scatter.get_offsets().tolist() for scatter in scatters} == {
        "unclear (1)": [[0, 0]],
        "independent (0)": [],
        "more in the originals (1)": [[0, 50_000]],
        "more when transformed (1)": [[50_000, 0]],
    }


def test_comparison_verdicts_count_units_and_give_the_top_ratio():
    tokens = np.full(40, 100)
    original = np.tile([20, 50, 10, 0], (40, 1))
    transformed = np.tile([2, 2, 10, 0], (40, 1))
    result = compare_counts(original, tokens, transformed, tokens)
    verdicts = result.verdicts()
    assert verdicts["verdict"].tolist() == ["2 of 4", "none", "1 of 4"]
    assert_allclose(verdicts["statistic"], [25, np.nan, 0.25])
    assert verdicts["low"][0] == result.table["low"][1]
    one_pair = compare_counts(original[:1], tokens[:1], transformed[:1], tokens[:1])
    assert set(one_pair.verdicts()["verdict"]) == {"cannot tell"}


def test_compare_counts_single_burst_is_unclear():
    tokens = np.full(50, 1000)
    table = compare_counts(np.eye(50)[0] * 900, tokens, np.zeros(50), tokens).table
    assert table["verdict"][0] == "unclear"


@pytest.mark.parametrize("pair_count", [10, 111])
@pytest.mark.parametrize("ratio", [1, 3, 100])
@pytest.mark.parametrize("rate", [1e-3, 0.05])
def test_compare_counts_interval_coverage_with_overdispersion(pair_count, ratio, rate):
    table = compare_counts(*simulate_bursty_counts(pair_count, np.full(1000, ratio), rate)).table
    assert ((table["low"] <= ratio) & (ratio <= table["high"])).mean() >= 0.93


@pytest.mark.parametrize("null_ratio", [1, 1.5], ids=["no effect", "on the margin"])
def test_compare_counts_controls_false_discovery_rate(null_ratio):
    ratios = np.r_[np.full(5000, null_ratio), np.full(200, 20)]
    is_discovery = (
        compare_counts(*simulate_bursty_counts(111, ratios, 0.02)).table["verdict"] == "depends"
    )
    assert is_discovery[:5000].sum() <= 0.05 * is_discovery.sum()
    assert is_discovery[5000:].mean() > 0.9


def test_compare_counts_categories_and_correlation_match_reference():
    counts = simulate_bursty_counts(30, np.full(4, 2), 0.05)
    firings, tokens = counts[:2]
    density = np.linspace(0, 1, 30)
    result = compare_counts(*counts, categories=np.resize(["a", "$b$"], 30), density=density)
    expected = compare_counts(*(array[1::2] for array in counts)).table
    assert_allclose(
        result.by_category.query("category == '$b$'")[["ratio", "low"]], expected[["ratio", "low"]]
    )
    assert result.table["correlation"][2] == pytest.approx(
        pearsonr(firings[:, 2] / tokens, density)[0]
    )
    ax = result.plot_categories(Figure().subplots(), unit=3)
    assert ax.get_title() == "3"
    rates = result.by_category.query("unit == 3")[["rate_original", "rate_transformed"]]
    assert_allclose([bars.datavalues for bars in ax.containers], rates.T)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (([1, 2], [9, 9], [1], [9, 9]), "shapes"),
        (([1, 2], [9], [1, 2], [9]), "Expected firings"),
        (([0.5], [9], [1], [9]), "non-negative integers; got 0.5"),
        (([np.inf], [9], [1], [9]), "non-negative integers; got inf"),
        (([1, 1], [0, 9], [1, 1], [9, 9]), "firings must be 0 for a text with no tokens"),
        (([1], [0], [1], [9]), "positive sum; got 0 and 9"),
    ],
)
def test_compare_counts_rejects_invalid_counts(counts, message):
    with pytest.raises(ValueError, match=message):
        compare_counts(*counts)


def test_compare_counts_ignores_index_of_unit_names():
    names = pd.Series(["digit", "other"], index=[1, 0])
    table = compare_counts(*simulate_bursty_counts(111, np.array([20, 1]), 0.05), units=names).table
    assert table.set_index("unit")["ratio"]["digit"] > 10
