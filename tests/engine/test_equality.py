"""`record` and `intervene` match a separate, unpadded forward pass of each prompt."""

import random
import re
from functools import cache

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    SPECIAL_TOKEN_ID,
    WIDTH,
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_answer_log_prob,
    compute_reference_log_probs,
    get_reference_hook_name,
    is_bridge,
    parametrize_models,
)
from tests.synthetic_data import make_fourier_data
from tl_cyclic.engine import CachedPrefill, Job, restrict_vocabulary
from tl_cyclic.engine.budget import TokenBudget
from tl_cyclic.engine.scheduler import schedule_batches
from tl_cyclic.tokenization import NextTokenScorer

parametrize_all_models = parametrize_models()
pytestmark = pytest.mark.usefixtures("small_token_budget")

NESTED = ["1+2", "1+2=", "1+2=3", "1+2=3\n4+4="]
RAGGED = [f"1+2=3\n{a}+{b}=" for a in (7, 12, 345) for b in (1, 20)]
UNRELATED = ["zebra", "Quick, a fox!", "north by northeast", "abcdefg"]
PAST_WINDOW = ["a prompt that is longer than any window is", "a prompt that is longer than a word"]
PROMPTS = random.Random(0).sample([*NESTED * 2, *RAGGED, *UNRELATED, *PAST_WINDOW], 20)
SHORT_PROMPTS = [prompt for prompt in PROMPTS if len(prompt) < 20]
DIRECTION = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
PROBE = tc.FourierProbe().fit(*make_fourier_data(width=WIDTH)[:2])
RECORDED_LAYERS = [N_LAYERS - 1, 1]
RECORDED_POSITIONS = {"resid_post": -1, "resid_pre": 1, "mlp_out": -2}


def add_direction(rows):
    return rows + DIRECTION * rows.norm(dim=-1, keepdim=True) / 8


def flip_features(rows):
    return rows.flip(-1)


def build_intervention(edits):
    """Compose (function, layer, site, position) tuples into an Intervention, or None if empty."""
    interventions = [
        tc.Intervention(function, layer, site=site, position=position)
        for function, layer, site, position in edits
    ]
    return sum(interventions) if interventions else None


def has_experts(model):
    return bool(re.search("moe|mixtral|oss|deepseek", model.family))


@cache
@torch.no_grad()
def run_clean_reference(model, prompt):
    """Return the next-token log-probabilities, and the activations by (layer, site)."""
    keys = [(layer, site) for layer in RECORDED_LAYERS for site in RECORDED_POSITIONS]
    if not has_experts(model):
        keys.append((1, "neurons"))
    names = {key: get_reference_hook_name(*key) for key in keys}
    tokens = model.to_tokens(prompt)
    logits, activations = model.run_with_cache(tokens, names_filter=list(names.values()))
    return logits[0, -1].log_softmax(-1), {key: activations[name][0] for key, name in names.items()}


@torch.no_grad()
def run_edited_references(model, edit_lists):
    """Return log-probabilities as [edit list, prompt, token].

    Each distinct prompt has one forward pass, with a copy of the prompt for each edit list.
    """

    def build_hook(row, function, layer, site, position):
        def edit_row(activation, hook):
            activation = activation.clone()
            index = slice(None) if position == "all" else [position]
            activation[row, index] = function(activation[row, index].clone())
            return activation

        return get_reference_hook_name(layer, site), edit_row

    hooks = [build_hook(row, *edit) for row, edits in enumerate(edit_lists) for edit in edits]
    with model.hooks(fwd_hooks=hooks):
        logits = {
            prompt: model(model.to_tokens(prompt).repeat(len(edit_lists), 1))[:, -1]
            for prompt in dict.fromkeys(PROMPTS)
        }
    return torch.stack([logits[prompt] for prompt in PROMPTS], dim=1).log_softmax(-1)


@parametrize_all_models
def test_schedule_batches_packs_the_test_prompts(model):
    job = Job.from_prompts(model, PROMPTS)
    chunks = schedule_batches(job, TokenBudget.from_job(job))
    packed_chunks = [indices for is_packed, indices in chunks if is_packed]
    if "bloom" in model.family:
        assert not packed_chunks
        return
    expected_count = len(PROMPTS)
    if model.family in ("phi3", "hooked gemma2", "hooked mistral"):
        expected_count -= len(PAST_WINDOW)
    assert len(packed_chunks) > 1
    assert sum(map(len, packed_chunks)) == expected_count


@parametrize_all_models
@pytest.mark.parametrize(("site", "position"), RECORDED_POSITIONS.items())
def test_record_matches_reference(model, site, position):
    actual = tc.record(model, PROMPTS, RECORDED_LAYERS, site=site, position=position)
    references = [run_clean_reference(model, prompt)[1] for prompt in PROMPTS]
    for layer in RECORDED_LAYERS:
        expected = [activations[layer, site][position] for activations in references]
        assert_close(actual[layer], torch.stack(expected))


@parametrize_all_models
def test_intervene_matches_reference(model):
    edit_lists = [
        [],
        [(add_direction, 1, "resid_post", -1)],
        [(flip_features, N_LAYERS - 1, "resid_post", -1)],
        [(add_direction, 0, "resid_pre", 1)],
        [(flip_features, 1, "resid_post", -2)],
        [(add_direction, 2, "resid_post", "all")],
        [(add_direction, 2, "resid_post", 0), (flip_features, 0, "mlp_out", -1)],
        [(add_direction, 1, "resid_post", -1), (flip_features, 1, "resid_post", -1)],
    ]
    actual = tc.intervene(model, PROMPTS, map(build_intervention, edit_lists))
    assert_close(actual, run_edited_references(model, edit_lists), 1e-5)
    for log_probs in actual[1:]:
        assert (log_probs - actual[0]).abs().max() > 0.01


@parametrize_all_models
@torch.no_grad()
def test_intervene_keeps_the_targets_and_positions_of_duplicate_prompts(model):
    targets = np.arange(len(PROMPTS)) % 10
    positions = [-1 - index % 3 for index in range(len(PROMPTS))]
    intervention = tc.Intervention(tc.FourierEdit(PROBE, to=targets), 1, position=positions)
    expected = []
    for prompt, target, position in zip(PROMPTS, targets, positions, strict=True):
        edits = [(tc.FourierEdit(PROBE, to=target), 1, "resid_post", position)]
        expected.append(compute_reference_log_probs(model, prompt, edits))
    assert_close(tc.intervene(model, PROMPTS, [intervention])[0], torch.cat(expected), 1e-5)


@parametrize_all_models
@torch.no_grad()
def test_intervene_propagates_edits_to_multi_token_answers(model):
    prompts = PROMPTS[:8]
    answers = [" 3", " 45", " 46", " north"]
    edits = [(flip_features, 1, "resid_post", -1), (add_direction, 2, "resid_post", "all")]
    actual = tc.intervene(model, prompts, [build_intervention(edits)], answers=answers)[0]
    expected = [
        [compute_reference_answer_log_prob(model, prompt, answer, edits) for answer in answers]
        for prompt in prompts
    ]
    assert_close(actual, torch.tensor(expected), 1e-5)


@parametrize_models("gpt2", "llama")
def test_intervene_matches_reference_with_processed_weights(model):
    model = build_tiny_model(model.family)
    if is_bridge(model):
        model.enable_compatibility_mode(disable_warnings=True)
    else:
        model.process_weights_()
    edits = [(add_direction, 1, "resid_post", -2), (flip_features, 2, "mlp_out", -1)]
    expected = run_edited_references(model, [edits])
    assert_close(tc.intervene(model, PROMPTS, build_intervention(edits)), expected, 1e-5)


@parametrize_all_models
def test_record_and_intervene_match_reference_on_neurons(model):
    if has_experts(model):
        with pytest.raises(ValueError, match="mixture of experts"):
            tc.record(model, PROMPTS, 1, site="neurons")
        return
    recorded = tc.record(model, PROMPTS, 1, site="neurons", position="all")[1]
    for prompt, rows in zip(PROMPTS, recorded, strict=True):
        expected = run_clean_reference(model, prompt)[1][1, "neurons"]
        assert_close(rows[: len(expected)], expected)
        assert rows[len(expected) :].isnan().all()
    edits = [(flip_features, 1, "neurons", -2)]
    expected = run_edited_references(model, [edits])
    assert_close(tc.intervene(model, PROMPTS, build_intervention(edits)), expected, 1e-5)


@parametrize_models("llama", "bloom")
def test_record_and_intervene_resolve_a_slot_to_its_last_token_after_the_shots(model):
    cycle = tc.Cycle(["north", "é"])
    task = tc.Task.from_cycle(cycle, "{start}, {offset} on:", offsets=[1, 3, 21], shots=[(1, 2)])
    for slot, separator in [("start", ","), ("offset", " on:")]:
        prefixes = [prompt.rpartition(separator)[0] for prompt in task.prompts]
        expected = [compute_reference_activation(model, prefix, 2) for prefix in prefixes]
        assert_close(tc.record(model, task, 2, position=slot)[2], torch.stack(expected))
        positions = [model.to_tokens(prefix).shape[1] - 1 for prefix in prefixes]
        by_slot = tc.Intervention(flip_features, 1, position=slot)
        by_index = tc.Intervention(flip_features, 1, position=positions)
        assert_close(*tc.intervene(model, task, [by_slot, by_index]), 1e-6)
    with pytest.raises(ValueError, match="no slot 'total'"):
        tc.record(model, task, 2, position="total")


@pytest.mark.parametrize("seed", range(5))
def test_intervene_matches_reference_on_random_prefix_trees(model, seed):
    rng = random.Random(seed)
    prompts = [rng.choices([SPECIAL_TOKEN_ID, 5, 9], k=rng.randint(1, 30)) for _ in range(40)]
    with torch.no_grad():
        expected = [model(torch.tensor([prompt]))[0, -1].log_softmax(-1) for prompt in prompts]
    resume_from_start = tc.Intervention(lambda rows: rows, 0, position=0)
    for actual in tc.intervene(model, prompts, [None, resume_from_start]):
        assert_close(actual, torch.stack(expected), 1e-5)


@parametrize_all_models
@torch.no_grad()
def test_restrict_vocabulary_normalizes_over_answers_and_clean_predictions(model):
    answer_ids = [9, 5]
    job = Job.from_prompts(model, PROMPTS).with_readout(NextTokenScorer(model, answer_ids))
    job = job.with_interventions([None])
    prefill = CachedPrefill(job)
    indices = range(len(PROMPTS))
    restricted_job = restrict_vocabulary(job, prefill.run_interventions(job, indices))
    outputs = prefill.run_interventions(restricted_job, indices)
    order = np.hstack([output.prompt_indices for output in outputs]).argsort()
    actual = torch.cat([output.log_probs for output in outputs])[order]

    log_probs = torch.stack([run_clean_reference(model, prompt)[0] for prompt in PROMPTS])
    vocabulary = list({*answer_ids, *log_probs.argmax(dim=1).tolist()})
    log_normalizers = log_probs[:, vocabulary].logsumexp(dim=1, keepdim=True)
    assert_close(actual, log_probs[:, answer_ids] - log_normalizers)
