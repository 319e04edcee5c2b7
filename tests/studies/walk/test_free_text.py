"""Gated steering during generation, compared with unbatched forward passes."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, binomtest

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    build_tiny_model,
    compute_reference_log_probs,
    is_bridge,
    parametrize_models,
)
from tl_cyclic.tasks import build_label_pattern

PROMPTS = ["one", "one two", "three, four", "one", "five (six", "one"]
UNUSED_LABELS = ["∀", "∃"]  # The tiny models do not generate these.
NEWS_SUBJECTS = [
    "The mayor",
    "A police spokesman",
    "The coach",
    "Her lawyer",
    "The company",
    "My aunt",
    "The senator",
    "A witness",
    "The union",
    "The governor",
    "The judge",
    "His sister",
]
NEWS_PREDICATES = [
    "said in a statement on",
    "told reporters",
    "was in town Saturday and",
    "is due back in court on",
    "did not respond to a request for comment",
    "works Monday through",
    "arrived late Tuesday or early",
    "moved the meeting from Wednesday to",
    "likes apples, and",
    "announced the decision",
]
# These prompts are model-written, and held out from the manifold's training data.
NEWS_PROMPTS = [" ".join(parts) for parts in product(NEWS_SUBJECTS, NEWS_PREDICATES)]


def find_generated_punctuation(model, prompts):
    """Return punctuation that `model` generates, as labels that need no word boundary."""
    unedited = tc.steer_text(
        model, prompts, torch.neg, gate=UNUSED_LABELS, layer=1, max_new_tokens=30
    )
    assert unedited.table.empty
    return sorted(
        character
        for character in set("".join(unedited.texts))
        if character.isascii() and not character.isalnum() and character.strip()
    )


def test_build_label_pattern_matches_whole_words():
    pattern = build_label_pattern(["May", "C", "C#", "一月"])
    assert pattern.findall("Maybe in May, ABC or C# or C. 在一月里") == ["May", "C#", "C", "一月"]


@parametrize_models("llama", "bloom")
@pytest.mark.usefixtures("small_token_budget")
@torch.no_grad()
def test_steer_text_matches_forward_passes_edited_only_at_labels(model):
    @cache
    def predict_next_token(tokens, *edits):
        hooks = [hook for edit in edits for hook in tc.edit_hooks(model, edit, layer=1)]
        return int(model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks)[0, -1].argmax())

    # The edit produces no label, so each application replaces exactly one token.
    gate = [*find_generated_punctuation(model, PROMPTS), "∀"]
    result = tc.steer_text(model, PROMPTS, torch.neg, gate=gate, layer=1, max_new_tokens=30)
    assert len(result.table) > 2
    for prompt, new_tokens in zip(PROMPTS, result.tokens, strict=True):
        tokens = tuple(model.to_tokens(prompt)[0].tolist())
        for token in new_tokens:
            unedited = predict_next_token(tokens)
            lookahead = model.tokenizer.decode([unedited, predict_next_token((*tokens, unedited))])
            is_label = lookahead.removeprefix(" ")[:1] in gate
            assert token == (predict_next_token(tokens, torch.neg) if is_label else unedited)
            tokens += (token,)
    expected_image = np.zeros((len(gate), len(gate)))
    for label, written_labels in result.table.groupby("label")["written"]:
        for written in written_labels.dropna():
            expected_image[gate.index(label), gate.index(written)] += 1 / len(written_labels)
    np.testing.assert_allclose(result.plot().images[0].get_array(), expected_image)


def test_steered_text_rewrite_rate_counts_each_prompt_once():
    table = pd.DataFrame({"prompt": np.arange(6).repeat(3), "label": "a", "written": "b"})
    result = tc.SteeredText(table, [], [[0] * 20], ("a", "b"), None)
    wilson = binomtest(6, 6).proportion_ci(method="wilson")
    assert result.rewrite_rate == pytest.approx((1, *wilson))
    assert "rewrite rate 1.00 [0.61, 1.00]" in result.summary()
    table.loc[:8, "written"] = ["a", "a", None] * 3
    assert result.rewrite_rate.statistic == 0.5


def test_steer_text_accepts_negative_and_omitted_layer(model):
    labels = find_generated_punctuation(model, PROMPTS[:3])
    cycle = tc.Cycle([*labels, *UNUSED_LABELS])
    task = tc.Task.from_cycle(cycle, ["{start} a", "b {start} c"])
    activations = tc.record(model, task, 2)[2]
    manifold = tc.CyclicManifold(labels=cycle.labels).fit(activations, task.answer_labels)

    def generate(manifold, **options):
        edit = tc.ManifoldEdit(manifold, by=1)
        return tc.steer_text(model, PROMPTS[:3], edit, gate=cycle, max_new_tokens=30, **options)

    expected = generate(manifold, layer=2)
    assert not expected.table.empty
    assert generate(manifold).tokens == expected.tokens
    assert generate(manifold, layer=2 - N_LAYERS).tokens == expected.tokens
    with pytest.raises(ValueError, match="`layer` is required"):
        generate(manifold.anywhere())


def test_steer_text_samples_from_model_distribution_reproducibly(model):
    prompts = ["one"] * 600
    options = {"gate": UNUSED_LABELS, "layer": 1, "max_new_tokens": 1, "temperature": 1}
    result = tc.steer_text(model, prompts, torch.neg, **options)
    log_prob, token_id = compute_reference_log_probs(model, "one")[0].max(dim=0)
    probability = log_prob.exp().item()
    count = result.tokens.count([token_id.item()])
    low, high = binom.interval(1 - 1e-4, len(prompts), probability)
    assert low <= count <= high
    assert count / len(prompts) == pytest.approx(probability, abs=0.05)
    assert tc.steer_text(model, prompts, torch.neg, **options).texts == result.texts


@pytest.mark.pretrained
@pytest.mark.slow
@torch.no_grad()
def test_steer_text_shifts_only_weekdays_in_gpt2(gpt2):
    task = tc.tasks.weekday_sequence()
    weekdays = tc.tasks.WEEKDAYS
    manifold = tc.CyclicManifold().fit(tc.record(gpt2, task, 9)[9], task.answer_indices)
    edit = tc.ManifoldEdit(manifold, by=2)
    result = tc.steer_text(gpt2, NEWS_PROMPTS, edit, gate=weekdays, layer=9, max_new_tokens=10)
    weekday_ids = [gpt2.to_single_token(f" {day}") for day in weekdays.labels]
    is_weekday_shifted = []
    is_other_token_changed = []
    for prompt, new_tokens in zip(NEWS_PROMPTS, result.tokens, strict=True):
        log_probs = compute_reference_log_probs(gpt2, prompt, answer=new_tokens)
        for unedited, token in zip(log_probs.argmax(dim=-1).tolist(), new_tokens, strict=False):
            if unedited in weekday_ids:
                expected = weekday_ids[(weekday_ids.index(unedited) + 2) % 7]
                is_weekday_shifted.append(token == expected)
            else:
                is_other_token_changed.append(token != unedited)
    assert len(is_weekday_shifted) >= 50
    assert np.mean(is_weekday_shifted) >= 0.9
    assert np.mean(is_other_token_changed) < 0.01


def test_steer_text_stops_at_any_declared_stop_token(model):
    model = build_tiny_model(model.family)
    options = {"gate": tc.tasks.WEEKDAYS, "layer": 1}
    tokens = tc.steer_text(model, "Hello", torch.clone, **options).tokens[0]
    config = model.original_model.generation_config if is_bridge(model) else model.cfg
    config.eos_token_id = [model.tokenizer.eos_token_id, tokens[2]]
    truncated = tc.steer_text(model, "Hello", torch.clone, **options).tokens[0]
    assert truncated == tokens[: tokens.index(tokens[2]) + 1]
