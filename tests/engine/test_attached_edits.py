"""With hooks from `edit_hooks` attached, runs keep prefix caching and match plain batches."""

import warnings

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.engine.test_equality import SHORT_PROMPTS, add_direction, flip_features
from tests.model_factories import WIDTH, assert_close, parametrize_models
from tests.models.test_spaces import make_random_weights, save_transcoder
from tl_cyclic.errors import PlainBatchesWarning

pytestmark = pytest.mark.usefixtures("small_token_budget", "reset_fallback_warnings")
PER_PROMPT_SWAP = tc.edits.Swap(
    None, torch.randn(len(SHORT_PROMPTS), WIDTH, generator=torch.Generator().manual_seed(0))
)
HOOK_FACTORIES = {
    "last token": lambda model: tc.edit_hooks(model, add_direction, 1),
    "every token": lambda model: tc.edit_hooks(
        model, flip_features, 1, site="mlp_out", position="all"
    ),
    "the embedding": lambda model: tc.edit_hooks(
        model, add_direction, 0, site="resid_pre", position=1
    ),
    "the last MLP": lambda model: tc.edit_hooks(
        model, flip_features, 3, site="neurons", position=-2
    ),
    "generated tokens": lambda model: tc.edit_hooks(model, add_direction, 2, generated=True),
    "per prompt": lambda model: tc.edit_hooks(
        model, PER_PROMPT_SWAP, 1, position=np.arange(len(SHORT_PROMPTS)) % 3
    ),
    "per prompt, all tokens": lambda model: tc.edit_hooks(
        model, tc.Placebo(add_direction), 0, position="all"
    ),
    "two edits": lambda model: (
        tc.edit_hooks(model, add_direction, 1) + tc.edit_hooks(model, flip_features, 1)
    ),
    "a recorder": lambda model: tc.Recorder(model).hooks,
}


def run_bulk_calls(model):
    """Return the activations, answer scores and generated tokens of the three bulk calls."""
    edits = [None, *(tc.Intervention(add_direction, layer, position=1) for layer in (1, 2))]
    edits.append(tc.Intervention(flip_features, 0, site="resid_pre"))
    generation = tc.steer_text(
        model, SHORT_PROMPTS, flip_features, gate=list("aeiouxyz"), layer=1, max_new_tokens=3
    )
    return (
        torch.stack(list(tc.record(model, SHORT_PROMPTS).values())),
        tc.intervene(model, SHORT_PROMPTS, edits, answers=["=", "=3\n", "3"]),
        generation.tokens,
    )


def assert_matches_plain_batches(model, hooks):
    """Compare packed results with those that a third-party no-op hook forces to be unpacked."""
    with model.hooks(hooks):
        with warnings.catch_warnings():
            warnings.simplefilter("error", PlainBatchesWarning)
            packed = run_bulk_calls(model)
        with (
            model.hooks([("blocks.0.hook_mlp_out", lambda activation, hook: None)]),
            pytest.warns(
                PlainBatchesWarning, match="a third-party hook or module"
            ) as caught_warnings,
        ):
            plain = run_bulk_calls(model)
    assert sum(warning.category is PlainBatchesWarning for warning in caught_warnings) == 1
    assert_close(packed[0], plain[0])
    assert_close(packed[1], plain[1])
    assert packed[2] == plain[2]
    return packed


@parametrize_models("llama", "gpt2")
@pytest.mark.parametrize("case", HOOK_FACTORIES)
def test_edit_hooks_keep_prefix_caching(model, case):
    recorded, scores, _ = assert_matches_plain_batches(model, HOOK_FACTORIES[case](model))
    is_unchanged = torch.allclose(recorded[3], tc.record(model, SHORT_PROMPTS, 3)[3], atol=1e-4)
    assert is_unchanged == (case in ("a recorder", "the last MLP"))
    assert scores.isfinite().all()


def test_edit_hooks_cross_layer_edit_writes_above_the_resume_layer(model, tmp_path):
    space = save_transcoder(tmp_path, 1, **make_random_weights())
    assert_matches_plain_batches(model, tc.edit_hooks(model, torch.neg, site=space, position="all"))


def test_edit_hooks_attached_at_another_hook_point_disable_prefix_caching(model):
    ((_, function),) = tc.edit_hooks(model, torch.zeros_like, 1)
    with model.hooks([("blocks.2.hook_resid_post", function)]), pytest.warns(PlainBatchesWarning):
        recorded = tc.record(model, SHORT_PROMPTS, [1, 2])
    assert recorded[1].any()
    assert not recorded[2].any()


@parametrize_models("bloom")
def test_record_warns_about_an_unpackable_architecture(model):
    with pytest.warns(PlainBatchesWarning, match="bloom, is not among|alibi positions"):
        tc.record(model, SHORT_PROMPTS, 1)
