"""`FourierEdit` and `Placebo` match their closed forms and the published algorithms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_fourier_data
from tl_cyclic.errors import ProvenanceError, TLCyclicWarning

PERIODS = (2, 5, 10)
X, VALUES, DIRECTIONS = make_fourier_data()
ROWS = torch.tensor(X[:20])
PLANES = {2: [0], 5: [1, 2], 10: [3, 4]}  # each period's readouts: cosine, then sine
METHODS = ["pattern", "readout", "unit_readout"]


@pytest.fixture
def probe():
    return tc.FourierProbe(PERIODS).fit(X, VALUES)


@pytest.mark.parametrize("strength", [1, 2.5])
def test_fourier_edit_pattern_sets_readouts_to_target(probe, strength):
    edited = tc.FourierEdit(probe, to=7, strength=strength)(ROWS)
    expected = strength * compute_circle_features([7] * len(ROWS), PERIODS)
    assert_allclose(probe.transform(edited), expected, atol=1e-9)


def test_fourier_edit_pattern_gives_counterfactual_activation():
    X, values, directions = make_fourier_data(noise=1e-3)
    edited = tc.FourierEdit(tc.FourierProbe().fit(X, values), to=3)(torch.tensor(X))
    target_features = compute_circle_features([3] * len(X), PERIODS)
    change = target_features - compute_circle_features(values, PERIODS)
    assert_allclose(edited, X + change @ directions, atol=0.01)


def test_fourier_edit_readout_equals_published_loop(probe):
    target = compute_circle_features([7], PERIODS)[0]
    expected = []
    for h in X[:20].copy():
        readouts = probe.coef_ @ h + probe.intercept_
        for features in PLANES.values():
            radius = np.linalg.norm(readouts[features])
            for feature in reversed(features):
                weights = probe.coef_[feature]
                readout = weights @ h + probe.intercept_[feature]
                h += (10 * radius * target[feature] - readout) * weights / (weights @ weights)
        expected.append(h)
    edit = tc.FourierEdit(probe, to=7, strength=10, method="readout")
    assert_allclose(edit(ROWS), expected, atol=1e-8)


def test_fourier_edit_unit_readout_equals_published_sum(probe):
    target = compute_circle_features([7], PERIODS)[0]
    expected = X[:20].copy()
    unit_weights = probe.coef_ / np.linalg.norm(probe.coef_, axis=1, keepdims=True)
    for h, readouts in zip(expected, (X[:20] - X.mean(axis=0)) @ unit_weights.T, strict=True):
        for features in PLANES.values():
            radius = np.linalg.norm(readouts[features])
            h += (10 * radius * target[features] - readouts[features]) @ unit_weights[features]
    edit = tc.FourierEdit(probe, to=7, strength=10, method="unit_readout")
    assert_allclose(edit(ROWS), expected, atol=1e-8)


@pytest.mark.parametrize("step", [3, -4, np.arange(20)], ids=["3", "-4", "per row"])
def test_fourier_edit_by_adds_to_row_value(probe, step):
    edited = tc.FourierEdit(probe, by=step)(ROWS)
    assert (probe.predict(edited) % 10 == (VALUES[:20] + step) % 10).all()


@pytest.mark.parametrize("method", METHODS)
def test_fourier_edit_by_full_period_is_identity(probe, method):
    assert_allclose(tc.FourierEdit(probe, by=10, method=method)(ROWS), ROWS, atol=1e-9)


def test_fourier_edit_uses_target_of_row_prompt(probe):
    edit = tc.FourierEdit(probe, to=[4, 9, 1])
    assert (probe.predict(edit(ROWS[:3])) % 10).tolist() == [4, 9, 1]
    assert (probe.predict(edit(ROWS[:4], np.array([2, 2, 0, 1]))) % 10).tolist() == [1, 1, 4, 9]


def test_fourier_edit_preserves_dtype_and_input_and_ignores_refit(probe):
    edit = tc.FourierEdit(probe, to=7)
    rows = ROWS.bfloat16()
    edited = edit(rows)
    assert edited.dtype == torch.bfloat16
    assert torch.equal(rows, ROWS.bfloat16())
    probe.fit(-X, VALUES)
    assert torch.equal(edit(rows), edited)


def test_placebo_matches_edit_norm_without_writing_target(probe):
    edit = tc.FourierEdit(probe, to=7)
    placebo = tc.Placebo(edit)
    delta = placebo(ROWS) - ROWS
    assert_allclose(delta.norm(dim=1), (edit(ROWS) - ROWS).norm(dim=1))
    assert torch.linalg.matrix_rank(delta) == len(ROWS)
    assert (probe.predict(placebo(ROWS)) % 10 == 7).mean() < 0.4
    assert_allclose(placebo(ROWS[[5, 2]], np.array([5, 2])), placebo(ROWS)[[5, 2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"to": 1, "by": 1}, "exactly one"),
        ({"to": 1, "method": "patern"}, "`method` must be one of"),
        ({"to": np.nan}, "finite"),
        ({"to": [1, 2]}, "2 numbers.*20 prompts"),
    ],
)
def test_fourier_edit_rejects_invalid_options(probe, options, message):
    with pytest.raises(ValueError, match=message):
        tc.FourierEdit(probe, **options)(ROWS)


def test_fourier_edit_drops_unreadable_period():
    rows, values, _ = make_fourier_data(n_rows=2000)
    with pytest.warns(TLCyclicWarning, match="leaves out periods 7"):
        edit = tc.FourierEdit(tc.FourierProbe((10, 7)).fit(rows, values), to=1)
    expected = tc.FourierEdit(tc.FourierProbe((10,)).fit(rows, values), to=1)(rows)
    assert edit.periods.tolist() == [10]
    assert (edit(rows) - expected).abs().max() < 0.05


def test_fourier_edit_rejects_unusable_probe(probe):
    with pytest.raises(ValueError, match="not fitted"):
        tc.FourierEdit(tc.FourierProbe(), to=1)
    with pytest.raises(ProvenanceError, match=r"width 32.*width 8"):
        tc.FourierEdit(probe, to=1)(ROWS[:, :8])
    with pytest.raises(ValueError, match="decodes none of the periods 2, 5, 10"):
        tc.FourierEdit(tc.FourierProbe().fit(X, VALUES % 3), to=1)
