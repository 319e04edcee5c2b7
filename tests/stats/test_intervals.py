"""Intervals, compared with scipy, with explicit jackknifes and with simulated coverage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.stats import estimate_mean, estimate_proportion, estimate_ratio

TRIAL_COUNT = 300


def assert_coverage(estimates, expected, min_coverage):
    """Fail if the intervals cover `expected` significantly less often than `min_coverage`."""
    covered_count = sum(low <= expected <= high for _, low, high in estimates)
    assert covered_count >= stats.binom.ppf(1e-3, len(estimates), min_coverage)


def draw_groups(rng, group_count, size_spread):
    """Return each row's group, with log-normal group sizes."""
    sizes = np.maximum(1, np.round(20 * rng.lognormal(0, size_spread, group_count)))
    return np.arange(group_count).repeat(sizes.astype(int))


def draw_normal_rows(rng, group_count, size_spread, correlation):
    groups = draw_groups(rng, group_count, size_spread)
    offsets = np.sqrt(correlation) * rng.normal(size=group_count)
    return offsets[groups] + np.sqrt(1 - correlation) * rng.normal(size=len(groups)), groups


def draw_binary_rows(rng, group_count, size_spread, correlation, rate):
    groups = draw_groups(rng, group_count, size_spread)
    concentration = 1 / correlation - 1
    rates = rng.beta(concentration * rate, concentration * (1 - rate), group_count)
    return rng.random(len(groups)) < rates[groups], groups


def compute_t_interval(values):
    return values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()


@pytest.mark.parametrize("row_count", [2, 3, 50])
def test_estimate_mean_matches_t_interval(row_count):
    values = np.random.default_rng(0).normal(size=(row_count, 4))
    assert_allclose(estimate_mean(values[:, 0]), compute_t_interval(values[:, 0]))
    groups = [f"group {index}" for index in range(row_count) for _ in range(4)]
    assert_allclose(estimate_mean(values.ravel(), groups), compute_t_interval(values.mean(axis=1)))


def test_estimate_mean_omits_nan_in_each_column():
    values = np.random.default_rng(0).normal(size=(30, 3))
    values[3:, 1] = np.nan
    values[1:, 2] = np.nan
    estimates = np.array(estimate_mean(values))
    assert_allclose(estimates[:, 0], compute_t_interval(values[:, 0]))
    assert_allclose(estimates[:, 1], compute_t_interval(values[:3, 1]))
    assert_allclose(estimates[:, 2], [values[0, 2], np.nan, np.nan])


def test_estimate_mean_keeps_infinity():
    assert estimate_mean([1, np.inf, 2]).statistic == np.inf


def test_estimate_ratio_matches_explicit_jackknife():
    numerators = np.array([1.0, 4, 2, 9, 3, 5, 0])
    denominators = np.array([1.0, 1, 2, 20, 3, 3, 0])
    groups = np.array([0, 0, 1, 2, 3, 4, 5])
    ratio = 24 / 30
    replicates = np.array(
        [numerators[groups != g].sum() / denominators[groups != g].sum() for g in range(5)]
    )
    effective_count = 30**2 / (2**2 + 2**2 + 20**2 + 3**2 + 3**2)
    error = np.sqrt(4 / 5 * np.square(replicates - ratio).sum())
    expected = stats.t.interval(0.95, effective_count, ratio, error)
    assert_allclose(estimate_ratio(numerators, denominators, groups), [ratio, *expected])


@pytest.mark.parametrize("count", [0, 4, 17, 36, 40])
def test_estimate_proportion_matches_wilson_interval(count):
    successes = np.arange(40) < count
    expected = [count / 40, *stats.binomtest(count, 40).proportion_ci(method="wilson")]
    assert_allclose(estimate_proportion(successes), expected, atol=1e-12)
    assert_allclose(estimate_proportion([*successes, np.nan], range(41)), expected, atol=1e-12)


def test_estimate_proportion_uses_poisson_bound_for_one_success_or_failure():
    successes = np.arange(100) == 0
    assert estimate_proportion(successes).low == pytest.approx(-np.log(0.95) / 100)
    assert estimate_proportion(~successes).high == pytest.approx(1 + np.log(0.95) / 100)


@pytest.mark.parametrize("row_count", [10, 35, 200])
def test_estimate_proportion_has_exact_coverage_near_nominal(row_count):
    counts = np.arange(row_count + 1)
    _, low, high = np.transpose([estimate_proportion(np.arange(row_count) < k) for k in counts])
    rates = np.geomspace(1e-4, 0.5, 500)[:, None]
    coverage = (stats.binom.pmf(counts, row_count, rates) * (low <= rates) * (rates <= high)).sum(1)
    assert coverage.min() > 0.91  # the unmodified Wilson interval falls to 0.84


def test_estimate_proportion_counts_groups_when_successes_are_rare():
    groups = np.arange(10).repeat(50)
    no_success, one_success = (estimate_proportion(np.arange(500) < k, groups) for k in (0, 1))
    assert no_success.high == pytest.approx(stats.binomtest(0, 10).proportion_ci(0.95, "wilson")[1])
    assert one_success.high > 0.8 * no_success.high


@pytest.mark.parametrize("estimate", [estimate_mean, estimate_proportion])
@pytest.mark.filterwarnings("error")
def test_estimate_has_no_bounds_under_two_groups(estimate):
    assert_allclose(estimate([0, 1, np.nan], ["a", "a", "b"]), [0.5, np.nan, np.nan])
    assert_allclose(estimate([1]), [1, np.nan, np.nan])
    assert np.isnan([*estimate([]), *estimate([], []), *estimate([np.nan] * 2)]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2],), "`successes` must be from 0 to 1; got 2"),
        (([[0, 1]],), "`successes` must have 1 dimension"),
        (([0, 1], [0]), r"`groups` must have one value for each of 2 rows; got shape \(1,\)"),
    ],
)
def test_estimate_proportion_rejects_invalid_input(arguments, message):
    with pytest.raises(InvalidValueError, match=message):
        estimate_proportion(*arguments)


@pytest.mark.parametrize("group_count", [3, 10, 200])
@pytest.mark.parametrize(("size_spread", "min_coverage"), [(0, 0.95), (1, 0.92)])
def test_estimate_mean_covers_true_mean(group_count, size_spread, min_coverage):
    rng = np.random.default_rng(0)
    samples = (draw_normal_rows(rng, group_count, size_spread, 0.5) for _ in range(TRIAL_COUNT))
    assert_coverage([estimate_mean(*sample) for sample in samples], 0, min_coverage)


@pytest.mark.parametrize("group_count", [3, 30, 200])
@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_estimate_proportion_covers_true_rate(group_count, rate):
    rng = np.random.default_rng(0)
    samples = (draw_binary_rows(rng, group_count, 1, 0.5, rate) for _ in range(TRIAL_COUNT))
    assert_coverage([estimate_proportion(*sample) for sample in samples], rate, 0.93)
