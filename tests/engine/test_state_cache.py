"""Prefix caching through transformers' own cache, against a plain forward pass of each prompt."""

from functools import cache

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    TL_VERSION,
    WIDTH,
    assert_close,
    build_tiny_model,
    compute_reference_answer_log_prob,
    compute_reference_log_probs,
    parametrize_bridges,
)
from tl_cyclic.engine import CachedPrefill, Job, state_cache
from tl_cyclic.models.architectures import HYBRID_ARCHITECTURES

pytestmark = [
    pytest.mark.skipif(TL_VERSION < (4,), reason="needs the bridges of TransformerLens 4"),
    # A fallback to plain batches would hide a wrong state.
    pytest.mark.filterwarnings("error::tl_cyclic.PlainBatchesWarning"),
]

QUICK_FAMILIES = ("qwen3_5_text", "granite4_hybrid")
parametrize_all_families = parametrize_bridges(
    *QUICK_FAMILIES,
    *(
        pytest.param(family, marks=pytest.mark.slow)
        for family in sorted((HYBRID_ARCHITECTURES | {"gemma4_edge"}) - set(QUICK_FAMILIES))
    ),
)
PREFIX = "1+2=3, 4+5=9, and 6+1=7, so "  # longer than the tiny models' window
FEW_SHOT = [f"{PREFIX}{word * 3} {end}" for word in ("apple", "lemon") for end in "wxyz"]
PROMPTS = [*FEW_SHOT, FEW_SHOT[0], f"{PREFIX}apple", f"{PREFIX}{'apple' * 3} x="]
UNRELATED = ["a", "zebra", "Quick, a fox!", "north by east"]
DIRECTION = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def add_direction(rows):
    return rows + DIRECTION * rows.norm(dim=-1, keepdim=True) / 8


@cache
@torch.no_grad()
def run_reference(model, prompt):
    return model.run_with_cache(model.to_tokens(prompt))[1]


@pytest.fixture
def pass_shapes(monkeypatch):
    """Return a list that receives the shape of the tokens of each forward pass."""
    shapes = []
    run_forward = state_cache._run_forward

    def record_shape(model, tokens, *args):
        shapes.append(tokens.shape)
        return run_forward(model, tokens, *args)

    monkeypatch.setattr(state_cache, "_run_forward", record_shape)
    return shapes


@parametrize_all_families
@pytest.mark.parametrize("prompts", [PROMPTS, UNRELATED], ids=["few-shot", "unrelated"])
def test_record_matches_reference(model, prompts):
    for layers, position in (([0], -1), ([1, N_LAYERS - 1], "all")):
        actual = tc.record(model, prompts, layers, position=position)
        for layer in layers:
            for rows, prompt in zip(actual[layer], prompts, strict=True):
                expected = run_reference(model, prompt)[f"blocks.{layer}.hook_resid_post"][0]
                rows = rows[: len(expected)] if position == "all" else rows
                assert_close(rows, expected if position == "all" else expected[-1])


@parametrize_all_families
@torch.no_grad()
def test_intervene_matches_reference(model):
    edit_lists = [
        [],
        [(add_direction, 0, "resid_post", -1)],
        [(torch.neg, 0, "resid_post", -1)],
        [(add_direction, 2, "resid_pre", -4), (torch.neg, 2, "resid_post", -1)],
        [(torch.neg, 2, "resid_pre", -4)],
        [(add_direction, 1, "resid_post", "all")],
        [(add_direction, 0, "resid_pre", 20)],
    ]
    interventions = [
        sum(
            tc.Intervention(edit, layer, site=site, position=index)
            for edit, layer, site, index in edits
        )
        or None
        for edits in edit_lists
    ]
    actual = tc.intervene(model, PROMPTS, interventions)
    for index in (3, -2):
        expected = [
            compute_reference_log_probs(model, PROMPTS[index], edits)[0] for edits in edit_lists
        ]
        assert_close(actual[:, index], torch.stack(expected))


@parametrize_bridges("qwen3_5_text")
@pytest.mark.parametrize("prompts", [FEW_SHOT[3:5], UNRELATED[:2]], ids=["few-shot", "unrelated"])
def test_intervene_scores_answers_of_several_tokens(model, prompts):
    answers = [" abc", " d"]
    actual = tc.intervene(model, prompts, add_direction, layer=1, answers=answers)[0]
    edits = [(add_direction, 1, "resid_post", -1)]
    expected = [
        [compute_reference_answer_log_prob(model, prompt, answer, edits) for answer in answers]
        for prompt in prompts
    ]
    assert_close(actual, torch.tensor(expected))


@parametrize_all_families
def test_run_interventions_gradient_matches_reference(model):
    shift = DIRECTION.clone().requires_grad_()
    edits = [(lambda rows: rows + shift, 0, "resid_post", -1)]
    job = Job.from_prompts(model, FEW_SHOT).with_cached_sites([0], "resid_post")
    edited_job = job.with_interventions([tc.Intervention(edits[0][0], 0)] * 2)
    outputs = CachedPrefill(job).run_interventions(edited_job, [1, 6])
    actual = sum(output.log_probs[:, 7].sum() for output in outputs) / 2
    expected = sum(compute_reference_log_probs(model, FEW_SHOT[i], edits)[0, 7] for i in (1, 6))
    gradients = [torch.autograd.grad(loss, shift)[0] for loss in (actual, expected)]
    assert_close(*gradients, tolerance=1e-3)


@parametrize_bridges("qwen3_5_text")
def test_record_runs_each_shared_segment_once(model, pass_shapes):
    tc.record(model, FEW_SHOT, 0)  # it also runs the parity check
    pass_shapes.clear()
    tc.record(model, FEW_SHOT, 0)
    assert [row_count for row_count, _ in pass_shapes] == [1, 2, len(FEW_SHOT)]
    assert sum(length for _, length in pass_shapes) == model.to_tokens(FEW_SHOT[0]).shape[1]


@parametrize_bridges("qwen3_5_text")
def test_intervene_runs_earlier_layers_once_for_all_edits(model, pass_shapes):
    tc.intervene(model, FEW_SHOT, [add_direction] * 6, layer=1)
    assert pass_shapes[-1] == (len(FEW_SHOT), 2)


@parametrize_bridges("granite4_hybrid")
def test_record_restores_the_chunk_size(model):
    tc.record(model, UNRELATED, -1)
    assert model.blocks[0].mixer.original_component.chunk_size == 8


def test_record_uses_plain_batches_if_states_differ(monkeypatch):
    gather_layer = state_cache._gather_layer

    def gather_first_row(layer, rows, model):
        return gather_layer(layer, type(rows)(np.zeros_like(rows.array)), model)

    monkeypatch.setattr(state_cache, "_gather_layer", gather_first_row)
    model = build_tiny_model("lfm2")
    with pytest.warns(tc.PlainBatchesWarning, match="did not match"):
        actual = tc.record(model, FEW_SHOT, 3)[3]
    assert_close(actual[-1], run_reference(model, FEW_SHOT[-1])["blocks.3.hook_resid_post"][0, -1])


@parametrize_bridges("qwen3_5_text")
@pytest.mark.usefixtures("reset_fallback_warnings")
def test_intervene_uses_plain_batches_under_edit_hooks(model):
    with (
        model.hooks(tc.edit_hooks(model, add_direction, layer=0, position=3)),
        pytest.warns(tc.PlainBatchesWarning, match="attached edits"),
    ):
        actual = tc.intervene(model, FEW_SHOT[:2], None)[0, 0]
    edits = [(add_direction, 0, "resid_post", 3)]
    assert_close(actual, compute_reference_log_probs(model, FEW_SHOT[0], edits)[0])


@parametrize_bridges("qwen3_5_text")
def test_compare_pairs_counts_each_token_once(model):
    pairs = tc.minimal_pairs([*FEW_SHOT, f"{PREFIX}12"], str.upper)
    signal = tc.Neurons(1)
    actual = tc.compare_pairs(model, pairs, signal).table["firings_original"]
    caches = (run_reference(model, text) for text in pairs.table["original"])
    neurons = torch.cat([activations["blocks.1.mlp.hook_post"][0] for activations in caches])
    assert actual.tolist() == (neurons.abs() > signal.threshold).sum(dim=0).tolist()
