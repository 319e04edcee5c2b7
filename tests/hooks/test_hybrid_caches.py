"""`edit_hooks` and `Recorder` with caches that have recurrent or shared layers."""

import pytest
import torch
from transformers import DynamicCache

import tl_cyclic as tc
from tests.model_factories import HYBRID_FAMILIES, TL_VERSION, assert_close, parametrize_bridges
from tl_cyclic.errors import HookError

pytestmark = pytest.mark.skipif(TL_VERSION < (4,), reason="needs the hooks of TransformerLens 4")

TOKEN_IDS = torch.tensor([[11, 22, 33, 44, 55, 66]])


def build_reference_hook(layer, columns, site="hook_resid_post"):
    def negate_columns(activation, hook):
        activation = activation.clone()
        activation[:, columns] *= -1
        return activation

    return f"blocks.{layer}.{site}", negate_columns


@torch.no_grad()
def run_decoding_loop(model, keyword="past_key_values"):
    """Return the logits of the last token, from a prefill and two steps with no mask."""
    inputs = {keyword: DynamicCache(config=model.original_model.config), "use_cache": True}
    for token_ids in TOKEN_IDS.split([4, 1, 1], dim=1):
        logits = model.original_model(token_ids, **inputs).logits
    return logits[:, -1]


@parametrize_bridges(*HYBRID_FAMILIES, "gemma4_edge")
@torch.no_grad()
def test_edit_hooks_locate_a_position_in_a_decoding_loop(model):
    for layer, position in enumerate([1, 0, 2]):
        with model.hooks(tc.edit_hooks(model, torch.neg, layer, position=position)):
            actual = run_decoding_loop(model)
        hooks = [build_reference_hook(layer, [position])]
        assert_close(actual, model.run_with_hooks(TOKEN_IDS, fwd_hooks=hooks)[:, -1], 1e-3)


@pytest.mark.parametrize("layer", [0, 2])
@torch.no_grad()
@parametrize_bridges("llama")
def test_edit_hooks_locate_a_position_before_the_layer_extends_its_cache(model, layer):
    site = "ln1.hook_out"
    with model.hooks(tc.edit_hooks(model, torch.neg, layer, site=site, position=3)):
        actual = run_decoding_loop(model)
    hooks = [build_reference_hook(layer, [3], site)]
    assert_close(actual, model.run_with_hooks(TOKEN_IDS, fwd_hooks=hooks)[:, -1], 1e-3)


@pytest.mark.slow
@parametrize_bridges(*HYBRID_FAMILIES, "gemma4_edge", "mamba")
@torch.no_grad()
def test_edit_hooks_and_recorder_in_generate_match_a_plain_pass(model):
    options = {"max_new_tokens": 3, "do_sample": False}
    for generate in (
        lambda: model.generate(TOKEN_IDS, verbose=False, stop_at_eos=False, **options),
        lambda: model.original_model.generate(TOKEN_IDS, min_new_tokens=3, **options),
    ):
        recorder = tc.Recorder(model, 3, generated=True)
        hooks = tc.edit_hooks(model, torch.neg, 2, position=1, generated=True)
        with model.hooks(hooks + recorder.hooks):
            token_ids = generate()
        with model.hooks([build_reference_hook(2, [1, 6, 7])]):
            expected = model.run_with_cache(token_ids[:, :-1])[1]["blocks.3.hook_out"]
        assert_close(recorder.activations[3], expected[:, 5:], 1e-3)


@parametrize_bridges("mamba")
def test_edit_hooks_reject_a_position_from_the_start_after_a_state_of_unknown_length(model):
    hooks = tc.edit_hooks(model, torch.neg, 1, position=0)
    with model.hooks(hooks), pytest.raises(HookError, match="position=0 cannot be located"):
        run_decoding_loop(model, "cache_params")
    with model.hooks(tc.edit_hooks(model, torch.neg, 1)):
        actual = run_decoding_loop(model, "cache_params")
    expected = model.run_with_hooks(TOKEN_IDS, fwd_hooks=[build_reference_hook(1, [3, 4, 5])])
    assert_close(actual, expected[:, -1].detach(), 1e-3)
