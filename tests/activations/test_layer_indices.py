"""Negative and omitted layers in recordings and signals."""

import pytest
import torch
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.model_factories import assert_close, parametrize_models
from tl_cyclic.errors import InvalidValueError, MissingKeyError, ProvenanceError

PROMPTS = [f"a {number}" for number in range(10, 30)]
PAIRS = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)


def fit_probe(model, layer, site="resid_post"):
    rows = tc.record(model, PROMPTS, layer, site=site)[layer]
    return tc.FourierProbe([10], alphas=[1.0]).fit(rows, range(len(PROMPTS)))


def compute_table(model, signal):
    return tc.compare_pairs(model, PAIRS, signal).table


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_activations_count_negative_layer_from_end_of_model(model, tmp_path, is_on_disk):
    activations = tc.record(model, PROMPTS, [-2, 0], folder=tmp_path if is_on_disk else None)
    assert list(activations) == [2, 0]
    assert torch.equal(activations[-2], activations[2])
    assert torch.equal(activations[-4], activations[0])
    for layer in (-1, -5, 4):
        assert layer not in activations
        with pytest.raises(MissingKeyError, match="was not recorded"):
            activations[layer]


def test_activations_register_negative_layer_as_zero_based(model):
    assert [location.layer for location in fit_probe(model, -1).provenance_.locations] == [3]


def test_from_cache_resolves_negative_layers(model):
    _, cache = model.run_with_cache(PROMPTS)
    activations = tc.from_cache(cache, layers=[-1, -3])
    assert list(activations) == [3, 1]
    assert_close(activations[-1], tc.record(model, PROMPTS, 3)[3])


def test_neurons_resolve_negative_layer(model):
    table = compute_table(model, tc.Neurons(-1))
    assert table["unit"].str.startswith("L3N").all()
    assert_frame_equal(table, compute_table(model, tc.Neurons(3)))


@parametrize_models("mixtral")
def test_experts_resolve_negative_layer(model):
    table = compute_table(model, tc.Experts(-1))
    assert set(table["unit"]) == {"L3E0", "L3E1", "L3E2", "L3E3"}
    assert_frame_equal(table, compute_table(model, tc.Experts(3)))
    assert_frame_equal(
        compute_table(model, tc.Experts(sets={"set": [(-1, 0), (3, 1)]})),
        compute_table(model, tc.Experts(sets={"set": [(3, 0), (3, 1)]})),
    )


def test_radius_resolves_negative_layer(model):
    probe = fit_probe(model, 2)
    expected = compute_table(model, tc.lens.Radius(probe, 2, threshold=0.2))
    assert_frame_equal(compute_table(model, tc.lens.Radius(probe, -2, threshold=0.2)), expected)
    with pytest.raises(ProvenanceError, match="layer 2, not resid_post of layer 3"):
        tc.lens.Radius(probe, -1).taps(model)


@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_radius_infers_layer_and_site_from_probe(model, site):
    probe = fit_probe(model, 2, site)
    expected = compute_table(model, tc.lens.Radius(probe, 2, threshold=0.2, site=site))
    assert_frame_equal(compute_table(model, tc.lens.Radius(probe, threshold=0.2)), expected)
    with pytest.raises(ProvenanceError, match="not attn_out of layer 2"):
        tc.lens.Radius(probe, site="attn_out").taps(model)


def test_radius_requires_layer_without_provenance(model):
    with pytest.raises(InvalidValueError, match="`layer` is required"):
        tc.lens.Radius(fit_probe(model, 2).anywhere()).taps(model)
