"""Negative layers, and layers that are inferred from an edit's provenance."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import N_LAYERS, assert_close
from tl_cyclic.errors import InvalidValueError, ProvenanceError

PROMPTS = [f"{value}+1=" for value in range(10, 50)]
LAST_LAYER = N_LAYERS - 1


def fit_edit(model, layer, site):
    rows = tc.record(model, PROMPTS, layer, site=site)[layer]
    return tc.FourierEdit(tc.FourierProbe(periods=[2]).fit(rows, np.arange(10, 50)), to=1)


def test_record_and_recorder_key_negative_layers_from_zero(model):
    activations = tc.record(model, "abc", [-1, LAST_LAYER, -N_LAYERS])
    assert sorted(activations) == [0, LAST_LAYER]
    recorder = tc.Recorder(model, -1)
    model.run_with_hooks("abc", fwd_hooks=recorder.hooks)
    assert_close(recorder.activations[LAST_LAYER], activations[LAST_LAYER])


def test_intervene_and_edit_hooks_resolve_negative_layers(model):
    expected = tc.intervene(model, PROMPTS, torch.neg, layer=LAST_LAYER - 1)
    intervention = tc.Intervention(torch.neg, -2)
    assert torch.equal(tc.intervene(model, PROMPTS, torch.neg, layer=-2), expected)
    assert torch.equal(tc.intervene(model, PROMPTS, intervention, layer=LAST_LAYER - 1), expected)
    with model.hooks(tc.edit_hooks(model, intervention)):
        assert_close(tc.intervene(model, PROMPTS, None), expected)


def test_edit_hooks_checks_provenance_at_the_resolved_layer(model):
    edit = fit_edit(model, LAST_LAYER, "resid_post")
    assert tc.edit_hooks(model, edit, -1)
    with pytest.raises(ProvenanceError, match=f"layer {LAST_LAYER - 1}"):
        tc.edit_hooks(model, edit, -2)


def test_intervene_and_edit_hooks_infer_the_layer_and_site_from_provenance(model):
    edit = fit_edit(model, 1, "mlp_out")
    expected = tc.intervene(model, PROMPTS, edit, layer=1, site="mlp_out")
    assert torch.equal(tc.intervene(model, PROMPTS, edit), expected)
    with model.hooks(tc.edit_hooks(model, edit)):
        assert_close(tc.intervene(model, PROMPTS, None), expected)
    with pytest.raises(InvalidValueError, match="`layer` is required"):
        tc.edit_hooks(model, tc.FourierEdit(edit.probe.anywhere(), to=1))
