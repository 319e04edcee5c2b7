"""Fused blocks: when they run, and that they equal the bridge's own forward pass."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AttentionInterface

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    PACKED_FAMILIES,
    assert_close,
    build_tiny_model,
    compute_reference_log_probs,
    parametrize_bridges,
)
from tl_cyclic.engine import parity_check
from tl_cyclic.models import get_adapter, list_modules, tree_attention

pytestmark = pytest.mark.filterwarnings("error::tl_cyclic.errors.PlainBatchesWarning")

PROMPTS = [[1, 2, 3, 4], [1, 2, 5], [6, 7]]
ALL_LAYERS = list(range(N_LAYERS))


@pytest.fixture
def fused_layers(monkeypatch):
    """Return a list that receives the layer of each call to fused attention."""
    layers = []

    def record_layer(module, query, key, value, attention_mask, **kwargs):
        layers.append(attention_mask.layer)
        attend = tree_attention.compute_fused_attention
        return attend(module, query, key, value, attention_mask, **kwargs)

    name = tree_attention.register_fused_attention()
    monkeypatch.setitem(AttentionInterface._global_mapping, name, record_layer)
    return layers


@torch.no_grad()
def assert_record_matches_bridge(model, prompts=PROMPTS, tolerance=1e-4):
    name = f"blocks.{N_LAYERS - 1}.hook_out"
    caches = (model.run_with_cache(torch.tensor([ids]), names_filter=name)[1] for ids in prompts)
    expected = torch.stack([cache[name][0, -1] for cache in caches])
    assert_close(tc.record(model, prompts, -1)[-1], expected.float(), tolerance)


@parametrize_bridges(*PACKED_FAMILIES)
def test_record_fuses_every_block_and_matches_the_bridge(model, fused_layers):
    assert_record_matches_bridge(model)
    assert fused_layers[-N_LAYERS:] == ([] if model.family == "gptj" else ALL_LAYERS)
    assert get_adapter(model).fuses_blocks


@parametrize_bridges("llama", "gpt2", "deepseek_v3", "gemma3_text")
@pytest.mark.parametrize("lengths", [[150], [150, 140, 100, 90, 3]])
def test_record_matches_the_bridge_with_causal_attention(model, lengths, monkeypatch):
    calls = []
    attend = tree_attention._attend_causally
    parity_check.verify_packing_limit(model, max(lengths))
    monkeypatch.setattr(
        tree_attention, "_attend_causally", lambda *args: calls.append(0) or attend(*args)
    )
    rng = np.random.default_rng(0)
    prompts = [[0, *rng.integers(250, size=length).tolist()] for length in lengths]
    assert_record_matches_bridge(model, prompts)
    assert calls


@pytest.mark.parametrize(
    ("site", "expected_layers"),
    [("heads", [0, 1, 3]), ("attn_out", [0, 1, 3]), ("neurons", ALL_LAYERS)],
)
@parametrize_bridges("llama", "gpt2")
def test_record_unfuses_only_a_block_with_a_hook_in_its_attention(
    model, site, expected_layers, fused_layers
):
    unedited = tc.record(model, PROMPTS, -1)[-1]
    with model.hooks(tc.edit_hooks(model, torch.neg, 2, site=site)):
        fused_layers.clear()
        assert_record_matches_bridge(model)
        assert fused_layers == expected_layers
        assert not torch.allclose(tc.record(model, PROMPTS, -1)[-1], unedited, atol=0.01)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "phi3", "gemma2"])
@torch.no_grad()
def test_record_follows_weights_that_change_between_calls(family, fused_layers):
    model = build_tiny_model(family)
    assert_record_matches_bridge(model)
    projection = model.blocks[1].attn.q.original_component
    projection.weight = nn.Parameter(-projection.weight)  # no longer a view of a joint projection
    model.blocks[2].ln1.original_component.weight.mul_(2)
    assert_record_matches_bridge(model)
    model.to(torch.float64)
    assert_record_matches_bridge(model)
    model.enable_compatibility_mode()
    assert_record_matches_bridge(model)
    projection = model.blocks[1].mlp.out.original_component
    projection.weight = nn.Parameter(-projection.weight)
    fused_layers.clear()
    assert_record_matches_bridge(model)
    assert fused_layers[-N_LAYERS:] == ALL_LAYERS


def test_record_runs_the_bridge_where_it_has_weights_of_its_own(fused_layers):
    model = build_tiny_model("gpt2")
    linear = nn.Linear(model.cfg.d_model, model.cfg.d_model)
    model.blocks[1].attn.o.set_original_component(linear)  # transformers' layer keeps its own
    assert parity_check.verify_packing(model)
    fused_layers.clear()
    assert_record_matches_bridge(model)
    assert fused_layers == [0, 2, 3]


def test_verify_packing_keeps_prefix_caching_if_only_fused_blocks_mismatch(monkeypatch):
    def attend_incorrectly(*args, **kwargs):
        return -tree_attention.compute_fused_attention(*args, **kwargs)[0], None

    name = tree_attention.register_fused_attention()
    monkeypatch.setitem(AttentionInterface._global_mapping, name, attend_incorrectly)
    model = build_tiny_model("llama")
    for _ in range(2):
        assert parity_check.verify_packing(model)
        assert_record_matches_bridge(model)


def test_record_does_not_modify_the_modules_or_the_config():
    def get_state():
        modules = list_modules(model)
        hook_counts = [len(module._forward_hooks) for module in modules]
        return [dict(module._modules) for module in modules], hook_counts, dict(vars(config))

    model = build_tiny_model("llama")
    config = model.original_model.config
    config.output_attentions = True
    before = get_state()
    tc.record(model, PROMPTS)
    assert get_state() == before


@parametrize_bridges("gpt2")
def test_record_ignores_the_batch_size_of_a_stopped_plain_pass(model):
    def interrupt(activation, hook):
        raise KeyboardInterrupt

    expected = tc.record(model, PROMPTS, 1)[1]
    with pytest.raises(KeyboardInterrupt):
        model.run_with_hooks(torch.ones(3, 2, dtype=int), fwd_hooks=[("embed.hook_out", interrupt)])
    assert_close(tc.record(model, PROMPTS, 1)[1], expected)


def scale_by_layer(model):
    model.cfg.scale_attn_by_inverse_layer_idx = True


def change_attention_scale(model):
    model.blocks[1].attn.original_component.scaling = 5.0


def swap_blocks(model):
    model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]


@parametrize_bridges("gpt2")
@pytest.mark.parametrize("change", [scale_by_layer, change_attention_scale, swap_blocks])
def test_intervene_follows_a_change_between_calls(model, change):
    model = build_tiny_model(model.family)
    tc.record(model, PROMPTS, 1)
    change(model)
    edits = [(torch.neg, 1, "resid_post", -1)]
    texts = ["one two", "one too"]
    expected = torch.cat([compute_reference_log_probs(model, text, edits) for text in texts])
    with pytest.warns(match="reordered") if change is swap_blocks else nullcontext():
        assert_close(tc.intervene(model, texts, torch.neg, layer=1)[0], expected, 1e-4)
