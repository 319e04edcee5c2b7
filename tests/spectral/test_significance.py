"""The period test beside a magnitude code, over many layers, and under other thresholds."""

import numpy as np
import pytest
from scipy.stats import beta, binom, multivariate_normal, norm

import tl_cyclic as tc
from benchmarks.calibration import MIN_R2, make_null_case, score_periodic_case
from tests.synthetic_data import compute_circle_features
from tl_cyclic.spectral import DetectionConfig
from tl_cyclic.spectral.significance import compute_tail_probabilities, count_effective_layers

TOTALS = np.mgrid[0:12, 1:24].sum(axis=0).ravel()


def embed_features(features, seed=0, width=64):
    rng = np.random.default_rng(seed)
    signal = features @ rng.normal(size=(features.shape[1], width))
    return signal + rng.normal(size=signal.shape)


def build_bumps(values, count):
    centers, spacing = np.linspace(values.min(), values.max(), count, retstep=True)
    return np.exp(-0.5 * ((values[:, None] - centers) / spacing) ** 2)


def test_sweep_detects_a_period_on_a_magnitude_code():
    magnitude = build_bumps(TOTALS, 10)
    spectrum = tc.sweep(embed_features(magnitude), TOTALS)
    assert (spectrum.present(), spectrum.r2.loc[0, 16] > 0.7) == ([], True)
    X = embed_features(np.hstack([magnitude, compute_circle_features(TOTALS, [10])]))
    assert tc.sweep(X, TOTALS).present() == [10]
    assert tc.sweep(X, TOTALS, thresholds=DetectionConfig(magnitude_margin=20)).present() == []


def test_sweep_detects_adjacent_low_harmonics():
    values = np.arange(590) % 59
    periods = [59 / 3, 59 / 2, 59]
    circles = [
        scale * compute_circle_features(values, [period])
        for period, scale in zip(periods, [0.5, 1, 0.5], strict=True)
    ]
    spectrum = tc.sweep(embed_features(np.hstack(circles)), values, cycle=59)
    assert spectrum.present() == periods[:2]


def test_sweep_reports_long_periods_as_inseparable_from_magnitude():
    values = np.arange(400) % 200
    spectrum = tc.sweep(embed_features(2 * build_bumps(values, 14)), values)
    assert spectrum.present() == []
    assert "50, 100, 200: they are readable but inseparable from magnitude" in spectrum.summary()


def test_sweep_rarely_detects_a_period_in_an_aperiodic_code():
    count = sum(bool(tc.sweep(*make_null_case(seed)).present()) for seed in range(16))
    assert count <= binom.ppf(0.99, 16, 0.01)


@pytest.mark.slow
def test_sweep_detects_most_decodable_periods():
    scores = [score_periodic_case(seed).query(f"r2 >= {MIN_R2}") for seed in range(40)]
    is_detected = np.concatenate([score["is_detected"] for score in scores])
    assert len(is_detected) > 40
    assert np.sum(~is_detected) <= binom.ppf(0.99, len(is_detected), 0.05)


def test_sweep_counts_identical_layers_as_one_test():
    rng = np.random.default_rng(0)
    layers = {i: embed_features(rng.normal(size=(35, 8))[TOTALS], i) for i in range(4)}
    circle = compute_circle_features(TOTALS, [4]) @ rng.normal(size=(2, 64))

    def compute_p_value(activations):
        return tc.sweep(activations, TOTALS, [4]).table["p_value"][0]

    # Strengthen the circle until its p-value is informative.
    while compute_p_value(layers[0]) > 0.9:
        layers[0] += 0.02 * circle
    single, repeated, independent = map(
        compute_p_value, [layers[0], dict.fromkeys(range(4), layers[0]), layers]
    )
    assert repeated == pytest.approx(single)
    assert np.log1p(-independent) / np.log1p(-single) == pytest.approx(4, abs=0.1)


def test_count_effective_layers_equals_the_bivariate_normal_union():
    covariance = [[1, 0.9], [0.9, 1]]
    draws = np.random.default_rng(0).multivariate_normal([0, 0], covariance, 100_000)
    threshold = norm.isf(0.01)
    union = 1 - multivariate_normal([0, 0], covariance).cdf([threshold, threshold])
    assert count_effective_layers(draws.T, 0.01) == pytest.approx(union / 0.01, rel=0.01)


def test_compute_tail_probabilities_equals_a_random_projection():
    # In 30 dimensions, 10 of which are decodable, a random plane's mean error is near Beta(20, 10).
    null_errors = beta(20, 10).rvs(100_000, random_state=0)
    probabilities = compute_tail_probabilities(np.log([2.0, 2.0]), np.array([2, 1]), null_errors)
    assert probabilities == pytest.approx(
        [beta(20, 10).cdf(1 / 3), beta(10, 5).cdf(1 / 3)], rel=0.1
    )


def test_sweep_keeps_one_of_two_peaks_with_the_same_period(monkeypatch):
    monkeypatch.setattr(
        "tl_cyclic.spectral.detection.round_periods", lambda peaks, *_: [5.0] * len(peaks)
    )
    X = embed_features(compute_circle_features(TOTALS, [3, 5]))
    assert tc.sweep(X, TOTALS).present() == [5]


def test_spectrum_best_layers_prefers_the_layer_that_computes_the_periods():
    circles = compute_circle_features(TOTALS, [2, 5, 10])
    residues = 4 * np.eye(10)[TOTALS % 10]
    features = [0 * circles, compute_circle_features(TOTALS, [2]), circles, circles, residues]
    spectrum = tc.sweep({i: embed_features(part, i) for i, part in enumerate(features)}, TOTALS)
    assert len(spectrum.present(4)) > len(spectrum.present(2))
    assert (spectrum.best_layers()[0], spectrum.best_layers()[-2:]) == (2, [1, 0])
    assert spectrum.first_layers() == {2: 1, 5: 2, 10: 2}
    assert spectrum.first_layers(0) == {}
    assert "First present: 2 at layer 1; 5, 10 at layer 2." in spectrum.summary()


@pytest.mark.parametrize(
    "options", [{"significance_level": 1}, {"magnitude_margin": -1}, {"min_lobes": "2"}], ids=str
)
def test_detection_config_rejects_invalid_thresholds(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be above"):
        DetectionConfig(**options)


def test_sweep_rejects_thresholds_without_a_test():
    with pytest.raises(ValueError, match="n_permutations=0"):
        tc.sweep(np.eye(10), range(10), thresholds=DetectionConfig(), n_permutations=0)
