"""`CurveProbe` recovers known curves, and decodes as well as the Bayes decoder allows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import binom
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import tl_cyclic as tc
from tl_cyclic.errors import InvalidValueError, ProvenanceError
from tl_cyclic.geometry import ValueSums, assign_folds, cross_validate_ridge
from tl_cyclic.provenance import REGISTRY


def embed_labels(labels, width=12, period=None):
    """Return a curve over labels from 0 to 10 that spans the first three columns."""
    angles = 2 * np.pi * labels / (period or 20)
    third = np.cos(3 * angles)
    points = np.column_stack([2 * np.cos(angles), np.sin(angles if period else 4 * angles), third])
    return np.pad(points, ((0, 0), (0, width - 3)))


def sample_rows(row_count, width=12, period=None, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.uniform(0, 10, row_count)
    return embed_labels(labels, width, period) + noise * rng.normal(size=(row_count, width)), labels


@parametrize_with_checks([tc.CurveProbe(n_knots=8)])
def test_curve_probe_passes_estimator_checks(estimator, check):
    check(estimator)


def test_curve_probe_predict_matches_bayes_decoder_under_anisotropic_noise():
    rows, labels = sample_rows(5000)
    mixing = np.eye(12) + 4 * np.random.default_rng(1).normal(size=(12, 1)) * np.ones(12)
    probe = tc.CurveProbe(n_knots=24).fit(rows[:4000] @ mixing, labels[:4000])
    grid = np.linspace(0, 10, 200)
    squared_distances = np.square(rows[4000:, None] - embed_labels(grid)).sum(axis=2)
    expected = softmax(-squared_distances / 2, axis=1) @ grid
    assert r2_score(expected, probe.predict(rows[4000:] @ mixing)) > 0.98


@pytest.mark.parametrize("period", [None, 10])
def test_curve_probe_recovers_curve_and_distances(period):
    rows, labels = sample_rows(3000, period=period, noise=0.2)
    probe = tc.CurveProbe(period, n_knots=32).fit(rows, labels)
    grid = np.linspace(0.5, 9.5, 19)
    curve = embed_labels(grid, period=period)
    assert_allclose(probe.inverse_transform(grid), curve, atol=0.08)
    assert_allclose(probe.predict(curve), grid, atol=0.1)
    assert_allclose(np.linalg.norm(probe.components_[:3, :3], axis=1), 1, atol=0.01)
    assert_allclose(probe.reliabilities_[:3], 1, atol=0.05)
    assert_allclose(probe.compute_distances(curve + 2 * np.eye(12)[7]), 2, atol=0.06)
    # The whitened noise has unit variance along each axis that is normal to the curve.
    mean_square = np.square(probe.compute_distances(rows, whitened=True)).mean()
    assert mean_square == pytest.approx(len(probe.axes_) - 1, rel=0.15)
    assert len(probe.plot(rows, labels).collections[0].get_offsets()) == len(rows)


def test_curve_probe_score_is_circular():
    rows, labels = sample_rows(500, period=10, noise=0.5)
    probe = tc.CurveProbe(10, n_knots=16).fit(rows, labels - 20)
    error = 1 - np.cos((probe.predict(rows) - labels) * np.pi / 5).mean()
    variance = 1 - abs(np.exp(1j * labels * np.pi / 5).mean())
    assert 0.8 < probe.score(rows, labels + 30) == pytest.approx(1 - error / variance)


@pytest.mark.parametrize("rank", [0, 3])
def test_curve_probe_counts_reliable_dimensions_despite_group_effects(rank):
    """The label and the noise are both correlated within a group."""
    groups = np.arange(600) // 20
    error_count = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = (rng.uniform(0, 10, 30)[groups] + rng.uniform(0, 6, 600)) % 10
        rows = rng.normal(size=(600, 12)) + rng.normal(size=(30, 12))[groups] / 2
        rows += rank * embed_labels(labels)
        probe = tc.CurveProbe(n_knots=12).fit(rows, labels, groups)
        error_count += probe.n_reliable_dimensions_ != rank
    assert error_count <= binom.ppf(0.999, 20, 0.05)


def test_curve_probe_fits_few_wide_rows_and_saves_no_square_array(tmp_path):
    rows, labels = sample_rows(300, width=4096, noise=0.1)
    probe = tc.CurveProbe(n_knots=16).fit(rows[:100], labels[:100])
    assert probe.score(rows[100:], labels[100:]) > 0.95
    path = tmp_path / "probe.safetensors"
    tc.save(probe, path)
    assert path.stat().st_size < 2e6
    assert_allclose(tc.load(path).predict(rows), probe.predict(rows))


def test_curve_probe_decodes_noiseless_discrete_labels():
    labels = np.arange(70) % 10
    rows = embed_labels(labels, period=10).astype(np.float32)
    probe = tc.CurveProbe(10).fit(rows, labels, np.arange(70) // 10)
    assert probe.score(rows, labels) == pytest.approx(1)
    assert probe.n_reliable_dimensions_ == 3


def test_curve_probe_fit_sums_equals_fit_without_massive_rows():
    rows, labels = sample_rows(800)
    labels = labels.round()
    groups = np.arange(800) // 40
    massive_rows = rows.copy()
    massive_rows[:2, 5] = 500
    probe = tc.CurveProbe().fit(massive_rows, labels, groups)
    assert_array_equal(probe.set_aside_, [0, 1])
    folds = np.r_[0, 0, assign_folds(groups[2:])]
    sums = ValueSums(labels, 12, fold_count=6)
    for chunk in np.array_split(np.arange(2, 800), 7):
        sums.add(rows[chunk], labels[chunk], folds[chunk])
    sums.add(massive_rows[:2], labels[:2], [5, 5])
    streamed = tc.CurveProbe().fit_sums(sums, folds=range(5))
    assert_allclose(streamed.predict(rows), probe.predict(rows), atol=1e-6)


def test_cross_validate_ridge_matches_scikit_learn():
    rows, labels = sample_rows(700)
    folds = np.arange(700) % 5
    sums = ValueSums(labels, 12, max_values=8)
    sums.add(rows, labels, folds)
    score, shrinkage = cross_validate_ridge(sums)
    predictions = np.zeros(700)
    for is_test in folds == np.arange(5)[:, None]:
        train = rows[~is_test]
        ridge = Ridge(shrinkage * len(train) * train.var(axis=0).mean())
        predictions[is_test] = ridge.fit(train, labels[~is_test]).predict(rows[is_test])
    assert score == pytest.approx(r2_score(labels, predictions))


def test_curve_probe_holds_out_documents_and_rejects_other_layer(model):
    REGISTRY.clear()  # other tests record the same rows at the next layer's input
    documents = ["one two three", "four five six", "seven or eight", "nine and ten"]
    tokens = tc.label_tokens(model, documents, count=tc.tasks.count_line_characters)
    activations = tc.record(model, tokens, [0, 1])
    labels = tokens.table["count"]
    probe = tc.CurveProbe().fit(activations[0], labels)
    expected = tc.CurveProbe().fit(activations[0], labels, tokens.table["document"])
    assert_allclose(probe.predict(activations[0]), expected.predict(activations[0]))
    with pytest.raises(ProvenanceError, match="layer 0"):
        probe.predict(activations[1])


def test_curve_probe_rejects_invalid_input():
    rows, labels = sample_rows(50)
    for probe, arguments, message in [
        (tc.CurveProbe(-1), (rows, labels), "`period` must be a positive"),
        (tc.CurveProbe(n_knots=2), (rows, labels), "`n_knots` must be"),
        (tc.CurveProbe(), (rows, np.ones(50)), "constant"),
        (tc.CurveProbe(), (rows, labels, np.zeros(50)), "`groups` must have 2 or more"),
        (tc.CurveProbe(), (np.ones((50, 3)), labels), "same for every label"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            probe.fit(*arguments)
    with pytest.raises(InvalidValueError, match="the probe's period, 7, not None"):
        tc.CurveProbe(7).fit_sums(ValueSums(labels, 12))
    with pytest.raises(InvalidValueError, match="rows in 2 or more folds, not 0"):
        tc.CurveProbe().fit_sums(ValueSums(labels, 12))
