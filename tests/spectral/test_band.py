"""The search of the whole band: detected periods, power and excluded rows."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tl_cyclic as tc
from benchmarks.random_spectra import make_random_case, score_detection
from tests.synthetic_data import compute_circle_features


def make_circle_data(values, periods, scale=0.4, width=128, seed=0):
    rng = np.random.default_rng(seed)
    features = compute_circle_features(values, periods)
    signal = scale * features @ rng.normal(size=(features.shape[1], width))
    return signal + rng.normal(size=(len(values), width))


@pytest.mark.parametrize("seed", range(25))
def test_sweep_detects_random_cases_exactly(seed):
    case = make_random_case(seed)
    assert score_detection(case, tc.sweep(case.X, case.values).present()) == (True, False), (
        case.kind
    )


@pytest.mark.parametrize("cycle", [None, 113])
def test_sweep_resolves_adjacent_harmonics_of_wrapped_values(cycle):
    harmonics = [52, 42, 41, 35, 14]
    values = np.arange(1130) % 113
    periods = [113 / k for k in harmonics]
    spectrum = tc.sweep(make_circle_data(values, periods), values, cycle=cycle)
    assert spectrum.present() == periods
    assert ("113/41 (41 of 113" if cycle else "113/41 (") in repr(spectrum)
    assert "113/42 from 113/41" not in repr(spectrum)
    assert not cycle or spectrum.table.query("present")["harmonic"].tolist() == harmonics


@pytest.mark.parametrize("n_permutations", [0, 99])
def test_sweep_power_equals_fourier_transform_of_means(n_permutations):
    values = np.arange(480) % 24
    X = make_circle_data(values, [8, 24 / 5], width=16)
    means = pd.DataFrame(X).groupby(values).mean().to_numpy()
    power = np.square(np.abs(np.fft.fft(means, axis=0))).sum(axis=1)[1:]
    expected = (power + power[::-1])[:12] / power.sum() / np.r_[np.ones(11), 2]
    table = tc.sweep(X, values, cycle=24, n_permutations=n_permutations).table
    assert_allclose(table.dropna(subset="harmonic").sort_values("harmonic")["power"], expected)


def test_spectrum_ranks_by_power_and_counts_faint_periods():
    values = np.arange(900) % 90
    X = np.hstack(
        [
            make_circle_data(values, [7], width=32),
            30 * make_circle_data(values, [10 / 3], 2, width=32),
        ]
    )
    spectrum = tc.sweep(X, values)
    assert spectrum.strongest() == [10 / 3, 7]
    assert spectrum.finding().endswith("and 1 with under 1% of the power")
    assert spectrum._get_display_table()["period"][:2].tolist() == ["10/3", "7"]


def test_sweep_does_not_round_a_nearby_peak_to_a_requested_period():
    values = np.arange(800) % 200
    spectrum = tc.sweep(make_circle_data(values, [5, 25]), values, range(2, 25))
    assert spectrum.r2.loc[0, 24] > 0.5
    assert (spectrum.present(), spectrum.table["period"].max()) == ([5], 24)
    assert "peaks outside the periods given, at 25." in repr(spectrum)


def test_sweep_adds_a_row_for_every_peak_at_every_layer():
    values = np.arange(600) % 100
    spectrum = tc.sweep(
        {0: make_circle_data(values, [7.3]), 1: make_circle_data(values, [7.3, 40], seed=1)}, values
    )
    assert (len(spectrum.present(0)), spectrum.present(1)) == (1, [*spectrum.present(0), 40])
    assert spectrum.r2[40].round().tolist() == [0, 1]
    assert spectrum.present(0)[0] == pytest.approx(7.3, abs=0.04)


@pytest.mark.parametrize(
    ("values", "periods"),
    [
        (np.arange(600) % 10, [2, 5]),
        (2 * (np.arange(600) % 100), [10]),
        (np.arange(600) % 100 / 4, [0.5, 2.5]),
        (np.tile(np.r_[1900:1921, 2000:2021], 15), [10]),
        (np.random.default_rng(0).uniform(0, 50, 400), [3, 7.5]),
    ],
    ids=["ten values", "even", "quarters", "two blocks", "continuous"],
)
def test_sweep_handles_few_uneven_and_fractional_values(values, periods):
    X = make_circle_data(4 * values, [4 * period for period in periods])
    assert tc.sweep(X, values).present() == periods


def test_sweep_reports_a_lookup_on_residues():
    values = np.arange(800) % 80
    rng = np.random.default_rng(0)
    spectrum = tc.sweep(rng.normal(size=(8, 128))[values % 8] + rng.normal(size=(800, 128)), values)
    assert spectrum.present() == [2, 8 / 3, 4, 8]
    assert "a lookup on the value modulo 8, not a circle" in repr(spectrum)


def test_sweep_excludes_and_names_outliers():
    values = np.arange(300.0)
    X = make_circle_data(values, [2, 5, 10])
    clean = tc.FourierProbe().fit(X, values)
    X[7] *= 300
    values[20] = 10_000
    spectrum = tc.sweep(X, values)
    assert spectrum.present() == [2, 5, 10]
    massive_note, outlier_note = spectrum.notes()[:2]
    assert re.search(r"massive activation.*row 7\.", massive_note)
    assert re.search(r"value.*row 20\.", outlier_note)
    probe = tc.FourierProbe().fit(X, np.arange(300))
    assert probe.set_aside_.tolist() == [7]
    assert_allclose(probe.patterns_, clean.patterns_, atol=0.05)


def test_spectrum_finding_distinguishes_cannot_tell_from_none():
    few_values = np.arange(200) % 4
    assert tc.sweep(make_circle_data(few_values, [4]), few_values).finding() == "cannot tell"
    aliased = np.tile(np.r_[0:3, 60:63, 120:123], 60)
    spectrum = tc.sweep(make_circle_data(aliased, [10], scale=0.15), aliased)
    assert (spectrum.present(), "Cannot tell" in repr(spectrum)) == ([], True)
    years = np.tile(np.r_[1900:1921, 2000:2021], 15)
    assert tc.sweep(make_circle_data(years, [100], scale=1.2), years).finding() == "cannot tell"
    many_values = np.arange(600) % 60
    assert (
        tc.sweep(make_circle_data(many_values, [10], scale=0), many_values).finding()
        == "present: none"
    )
