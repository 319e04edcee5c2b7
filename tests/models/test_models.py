"""Assumptions about model components, checked against transformers and plain forward passes."""

import pytest
import torch
from torch import nn

import tl_cyclic as tc
from tests.model_factories import (
    PACKED_FAMILIES,
    WIDTH,
    assert_close,
    build_tiny_model,
    build_tiny_transformer,
    compute_reference_activation,
    compute_reference_log_probs,
    is_bridge,
    parametrize_bridges,
    parametrize_models,
)
from tl_cyclic.models import get_mlp_output_weights
from tl_cyclic.models.weights import detect_weight_processing

PROMPTS = ["1+2=3\n4+4=", "1+2=3\n7+20=", "zebra"]


@parametrize_bridges(*PACKED_FAMILIES, "bloom")
@torch.no_grad()
def test_record_and_intervene_match_transformers(model):
    reference_model = build_tiny_transformer(model.family).eval()
    activations = tc.record(model, PROMPTS, 1)[1]
    log_probs = tc.intervene(model, PROMPTS, None)[0]
    for index, prompt in enumerate(PROMPTS):
        expected = reference_model(model.to_tokens(prompt), output_hidden_states=True)
        assert_close(activations[index], expected.hidden_states[2][0, -1])
        assert_close(log_probs[index], expected.logits[0, -1].log_softmax(-1))


@parametrize_models("gpt2", "llama", "gemma2", "granite", "olmo2", "phi3")
@torch.no_grad()
def test_get_mlp_output_weights_match_the_residual_contribution(model):
    def compute_residual(value):
        def set_neuron(activation, hook):
            return value * (torch.arange(activation.shape[-1]) == 7).expand_as(activation)

        with model.hooks(fwd_hooks=[("blocks.1.mlp.hook_post", set_neuron)]):
            return compute_reference_activation(model, "ab", 1)

    contribution = compute_residual(1e4) - compute_residual(-1e4)
    assert (
        torch.cosine_similarity(contribution, get_mlp_output_weights(model, 1)[7], dim=0) > 0.9999
    )


@parametrize_models("olmo2")
def test_record_rejects_mlp_norm_for_a_post_norm_model(model):
    with pytest.raises(ValueError, match="no mlp_norm"):
        tc.record(model, PROMPTS, 1, site="mlp_norm")


@parametrize_models("gpt2", "llama", "gemma2")
@pytest.mark.parametrize("fold_ln", [False, True])
def test_detect_weight_processing_detects_folded_norms(model, fold_ln):
    model = build_tiny_model(model.family)
    assert not detect_weight_processing(model).folded
    process = model.enable_compatibility_mode if is_bridge(model) else model.process_weights_
    process(fold_ln=fold_ln)
    assert detect_weight_processing(model).folded == fold_ln


@parametrize_bridges("deepseek_v2")
def test_record_reads_neurons_only_in_the_dense_layers_of_a_mixture(model):
    expected = torch.stack(
        [compute_reference_activation(model, text, 0, "neurons") for text in PROMPTS]
    )
    assert_close(tc.record(model, PROMPTS, 0, site="neurons")[0], expected)
    with pytest.raises(ValueError, match="mixture of experts"):
        tc.record(model, PROMPTS, 1, site="neurons")


class QuantizedLinear(nn.Linear):
    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        packed = (64 * linear.weight.detach()).round().to(torch.int8).reshape(-1, 1)
        self.weight = nn.Parameter(packed, requires_grad=False)

    def forward(self, inputs):
        return inputs @ self.weight.reshape(self.out_features, -1).to(inputs).T / 64


@parametrize_bridges("llama")
def test_record_reads_neurons_of_a_quantized_model(model):
    model = build_tiny_model(model.family)
    projection = model.blocks[1].mlp.out
    projection.set_original_component(QuantizedLinear(projection.original_component))
    expected = torch.stack(
        [compute_reference_activation(model, text, 1, "neurons") for text in PROMPTS]
    )
    assert_close(tc.record(model, PROMPTS, 1, site="neurons")[1], expected)


def shift_last_token(forward):
    """Wrap `forward` in code that indexes by position, which is invalid in a packed batch."""

    def patched_forward(*args, **kwargs):
        output = forward(*args, **kwargs).clone()
        output[:, -1] += 5
        return output

    return patched_forward


@pytest.mark.parametrize("patch_target", ["a module", "its class", "a function that it calls"])
def test_record_and_intervene_match_reference_with_a_patched_forward(
    model, monkeypatch, patch_target
):
    model = build_tiny_model(model.family)
    unpatched = tc.intervene(model, PROMPTS, None)[0]
    mlp = model.blocks[1].mlp
    if patch_target == "a module":
        monkeypatch.setitem(vars(mlp), "forward", shift_last_token(mlp.forward))
    elif patch_target == "its class":
        monkeypatch.setattr(type(mlp), "forward", shift_last_token(type(mlp).forward))
    else:
        monkeypatch.setattr(nn.functional, "silu", shift_last_token(nn.functional.silu))
        if not is_bridge(model):
            mlp.act_fn = nn.functional.silu
    expected = torch.cat([compute_reference_log_probs(model, text) for text in PROMPTS])
    assert (expected - unpatched).abs().max() > 0.05
    assert_close(tc.intervene(model, PROMPTS, None)[0], expected)
    assert_close(
        tc.record(model, PROMPTS, 2)[2][0], compute_reference_activation(model, PROMPTS[0], 2)
    )


@parametrize_bridges("llama")
@torch.no_grad()
def test_intervene_and_edit_hooks_support_a_spliced_sae(model, model_directory):
    sae_lens = pytest.importorskip("sae_lens")
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    model = SAETransformerBridge.boot_transformers(str(model_directory), device="cpu")
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=WIDTH, d_sae=64))
    sae.cfg.metadata.hook_name = "blocks.3.hook_resid_post"
    reconstruction = sae(tc.record(model, PROMPTS, 3)[3])
    with model.saes(saes=[sae]):
        # Use the canonical name: on TransformerLens 3, this class drops a hook on an alias.
        reference_hooks = [
            (
                "blocks.1.hook_out",
                lambda activation, hook: torch.cat(
                    [activation[:, :-1], -activation[:, -1:]], dim=1
                ),
            )
        ]
        expected = model.run_with_hooks(PROMPTS[0], fwd_hooks=reference_hooks)[0, -1].log_softmax(
            -1
        )
        assert (expected - compute_reference_log_probs(model, PROMPTS[0])[0]).abs().max() > 0.05
        assert_close(tc.intervene(model, PROMPTS, torch.neg, layer=1)[0, 0], expected)
        logits = model.run_with_hooks(PROMPTS[0], fwd_hooks=tc.edit_hooks(model, torch.neg, 1))
        assert_close(logits[0, -1].log_softmax(-1), expected)
        assert_close(tc.record(model, PROMPTS)[3], reconstruction)
