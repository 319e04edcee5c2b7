"""`attribute` on hybrids, and on other blocks that are not one attention layer and one MLP."""

from functools import cache

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import TL_VERSION, WIDTH, build_tiny_transformer, wrap_in_bridge
from tl_cyclic.errors import DecompositionError
from tl_cyclic.models import find_attention_hooks

pytestmark = pytest.mark.skipif(TL_VERSION < (4,), reason="needs the hooks of TransformerLens 4")

TASK = tc.Task.from_cycle(
    tc.Cycle(list("abcde")), "{start}+{offset}:", offsets=[1, 2], spelling="digits", space=False
)
HEADS = "H0 H1 H2 H3"
# The components of layers 0 and 1, and the config options.
FAMILIES = {
    "falcon_h1": (
        [f"MIXER {HEADS} MLP"] * 2,
        {"attention_out_multiplier": 0.5, "ssm_out_multiplier": 2.0},
    ),
    "gemma4_edge": ([f"{HEADS} MLP PLE"] * 2, {}),
    "gemma4_moe": ([f"{HEADS} MLP"] * 2, {"attention_k_eq_v": True}),
    "gpt_neo": ([f"{HEADS} MLP"] * 2, {"attention_types": [[["global", "local"], 2]]}),
    "granite4_hybrid": (["MIXER MLP", f"{HEADS} MLP"], {}),
    "granite4_moe": ([f"{HEADS} MLP"] * 2, {}),
    "lfm2": (["MIXER MLP", f"{HEADS} MLP"], {}),
    "llama4_text": ([f"{HEADS} MLP"] * 2, {}),
    "mamba": (["MIXER"] * 2, {}),
    "ministral3": ([f"{HEADS} MLP"] * 2, {}),
    "nemotron_h": (["MIXER", "ATTN"], {}),
    "olmo_hybrid": (["MIXER MLP", f"{HEADS} MLP"], {}),
    "opt": ([f"{HEADS} MLP"] * 2, {"ffn_dim": 48, "word_embed_proj_dim": WIDTH}),
    "qwen3_5_text": (["MIXER MLP", f"{HEADS} MLP"], {}),
    "qwen3_next": (["MIXER MLP", f"{HEADS} MLP"], {}),
}
ATTENTION_FAMILIES = sorted(FAMILIES.keys() - {"mamba", "nemotron_h"})


def build_transformer(family):
    module = build_tiny_transformer(family, **FAMILIES[family][1]).eval()
    scalars = (buffer for name, buffer in module.named_buffers() if name.endswith("layer_scalar"))
    for layer, scalar in enumerate(scalars):
        scalar.fill_(0.5 + 0.4 * layer)
    return module


@cache
def build_model_and_probe(family):
    model = wrap_in_bridge(build_transformer(family)).eval()
    activations = tc.record(model, TASK, 3)[3]
    return model, tc.RidgeProbe(alphas=[1.0]).fit(activations, activations[:, :2].numpy())


@torch.no_grad()
def compute_reference_readout(family, task=TASK, hooks=None):
    """Return the readout of transformers' own last block, with `hooks` by module name."""
    model, probe = build_model_and_probe(family)
    module = build_transformer(family)
    blocks = next(child for child in module.modules() if isinstance(child, torch.nn.ModuleList))
    for name, hook in (hooks or {}).items():
        blocks.get_submodule(name).register_forward_hook(hook)
    outputs = []
    blocks[3].register_forward_hook(lambda block, inputs, output: outputs.append(output))
    module(model.to_tokens(task.prompts))
    hidden = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    return hidden[:, -1].numpy() @ probe.coef_.T


def get_part(result, component):
    return result.parts[:, result.shares.index.get_loc(component)]


def assert_arrays_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_attribute_components_sum_to_the_readout_of_transformers(family):
    model, probe = build_model_and_probe(family)
    with model.hooks(tc.edit_hooks(model, torch.clone, layer=0)):
        result = tc.attribute(model, TASK, probe)
    assert_arrays_close(result.parts.sum(axis=1), compute_reference_readout(family))
    assert "hooks" not in result.shares
    for layer, suffixes in enumerate(FAMILIES[family][0]):
        names = result.table["component"][result.table["layer"] == layer]
        assert names.tolist() == [f"L{layer}{suffix}" for suffix in suffixes.split()]


@pytest.mark.parametrize("family", ATTENTION_FAMILIES)
def test_attribute_traces_a_head_to_the_tokens_that_it_attends_to(family):
    model, probe = build_model_and_probe(family)
    # Under a hook, any difference between the tokens' sum and the head's part has its own row.
    with model.hooks(tc.edit_hooks(model, torch.clone, layer=0)):
        tokens = tc.attribute(model, TASK, probe, trace=["L1H3", "L3H0"]).tokens
    assert set(tokens["token"]) - {"first"} == {"start", "offset", "-3", "-1"}
    assert tokens.groupby("component")["share"].sum().tolist() == pytest.approx([1, 1], abs=1e-3)


def test_attribute_rejects_a_trace_whose_terms_do_not_sum_to_the_head(monkeypatch):
    model, probe = build_model_and_probe("qwen3_5_text")
    monkeypatch.setattr(
        "tl_cyclic.signals.head_attribution.find_attention_hooks",
        lambda model, layer: find_attention_hooks(model, layer)._replace(gate=None),
    )
    with pytest.raises(DecompositionError, match="head 0 of layer 1 is not a weighted sum"):
        tc.attribute(model, TASK, probe, trace="L1H0")
    monkeypatch.setattr("tl_cyclic.studies.attribution.result._MIN_ABLATION_EFFECT", -np.inf)
    result = tc.attribute(model, TASK, probe, confirm=8, among="heads")
    assert result.tokens is None
    assert result.list_untraced() == result.confirmed != []
    assert "No source token is identified" in result.findings()[-1]


@pytest.mark.parametrize("family", ["lfm2", "mamba", "nemotron_h"])
def test_attribute_rejects_a_trace_in_a_layer_without_heads(family):
    model, probe = build_model_and_probe(family)
    with pytest.raises(DecompositionError, match="got layer 0, which has none"):
        tc.attribute(model, TASK, probe, trace="L0H0")


def zero_output(module, inputs, output):
    return torch.zeros_like(output)


@pytest.mark.parametrize(
    ("family", "component", "module_names"),
    [
        ("gemma4_edge", "L3PLE", ["3.post_per_layer_input_norm"]),
        ("granite4_moe", "L3MLP", ["3.block_sparse_moe", "3.shared_mlp"]),
        ("nemotron_h", "L3MIXER", ["3.mixer"]),
    ],
)
def test_attribute_part_of_the_last_module_equals_its_zero_ablation(
    family, component, module_names
):
    model, probe = build_model_and_probe(family)
    ablated = compute_reference_readout(family, hooks=dict.fromkeys(module_names, zero_output))
    expected = compute_reference_readout(family) - ablated
    assert_arrays_close(get_part(tc.attribute(model, TASK, probe), component), expected)


def set_last_token_to_mean(module, inputs, output):
    hidden = output[0] if isinstance(output, tuple) else output
    hidden[:, -1] = hidden[:, -1].mean(dim=0)


@pytest.mark.parametrize(
    ("family", "component", "module_names"),
    [
        ("falcon_h1", "L1MIXER", ["1.mamba"]),
        ("granite4_moe", "L1MLP", ["1.block_sparse_moe", "1.shared_mlp"]),
        ("nemotron_h", "L1ATTN", ["1.mixer"]),
        ("qwen3_5_text", "L2MIXER", ["2.linear_attn"]),
    ],
)
def test_attribute_total_effect_matches_an_ablation_in_transformers(
    family, component, module_names, monkeypatch
):
    model, probe = build_model_and_probe(family)
    monkeypatch.setattr(tc.Attribution, "leading", lambda self, n: [component])
    (actual,) = tc.attribute(model, TASK, probe, confirm=1).effects["ablated"]
    test = TASK.split(0.3)[1]
    clean = compute_reference_readout(family, test)
    hooks = dict.fromkeys(module_names, set_last_token_to_mean)
    ablated = compute_reference_readout(family, test, hooks)
    clean -= clean.mean(axis=0)
    assert actual == pytest.approx(1 - np.vdot(ablated, clean) / np.vdot(clean, clean), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("site", ["resid_pre", "resid_mid", "attn_out", "mlp_out"])
@pytest.mark.parametrize("family", ["falcon_h1", "gemma4_edge", "olmo_hybrid"])
def test_attribute_components_sum_to_each_site(family, site):
    model, _ = build_model_and_probe(family)
    activations = tc.record(model, TASK, 2, site=site)[2]
    probe = tc.RidgeProbe(alphas=[1.0]).fit(activations, activations[:, :2].numpy())
    parts = tc.attribute(model, TASK, probe).parts
    assert_arrays_close(parts.sum(axis=1), activations.numpy() @ probe.coef_.T)


def test_attribution_plot_has_a_column_for_mixers():
    model, probe = build_model_and_probe("lfm2")
    result = tc.attribute(model, TASK, probe)
    ax = result.plot()
    assert [label.get_text() for label in ax.get_xticklabels()] == [*"0123", "MIXER", "MLP"]
    assert ax.images[0].get_array()[2, 4] == pytest.approx(result.shares["L2MIXER"])
