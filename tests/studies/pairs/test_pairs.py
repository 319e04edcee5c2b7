"""`compare_pairs` and `firing_rates`, against counts from plain passes."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.handcrafted_models import build_digit_router
from tests.model_factories import (
    assert_close,
    build_tiny_model,
    build_tiny_transformer,
    compute_reference_activation,
    parametrize_models,
)
from tests.models.test_spaces import make_random_weights, save_transcoder

TEXTS = [f"Row {i * 37}:\n{'and so on ' * (i % 5)}\nup to {i} of them" for i in range(30)]
PAIRS = tc.minimal_pairs(TEXTS, tc.strip_digits, categories=["even", "odd"] * 15)
# Two texts of each length class, which still span several batches.
FEW_PAIRS = tc.minimal_pairs(TEXTS[::3], tc.strip_digits)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("tl_cyclic.engine.budget.CPU_BATCH_TOKENS", 200)


def compute_token_activations(model, text, layer, site):
    """Return the activation at every token except BOS, from a plain pass."""
    has_bos = model.to_tokens(text)[0, 0] == model.tokenizer.bos_token_id
    return compute_reference_activation(model, text, layer, site, slice(int(has_bos), None))


def count_firings(get_firings, pairs=FEW_PAIRS):
    """Return the reference counts, `[version, pair, unit]`."""
    versions = [pairs.table["original"], pairs.table["transformed"]]
    return np.array([[get_firings(text).sum(0).numpy() for text in texts] for texts in versions])


@parametrize_models("llama", "gpt2", "bloom")
def test_compare_pairs_neuron_counts_and_tokens_match_plain_passes(model):
    @cache
    def get_firings(text):
        activations = [compute_token_activations(model, text, layer, "neurons") for layer in (0, 2)]
        return torch.hstack(activations).abs() > 0.5

    result = tc.compare_pairs(model, PAIRS, tc.Neurons([0, 2]))
    errors = result.counts.firings - count_firings(get_firings, PAIRS)
    assert np.abs(errors).sum() <= 2  # rounding at the threshold
    token_ids = [model.tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
    assert result.counts.tokens[0].tolist() == list(map(len, token_ids))

    unit = result.table["firings_original"].idxmax()
    is_firing = np.hstack([get_firings(text)[:, unit].numpy() for text in TEXTS])
    expected = [count for _, count in Counter(np.hstack(token_ids)[is_firing]).most_common(3)]
    assert result.tokens(result.table["unit"][unit])["firings"][:3].tolist() == expected


def test_compare_pairs_counts_other_signals_under_a_third_party_hook(model, tmp_path):
    probe = tc.FourierProbe((5, 10)).fit(tc.record(model, TEXTS, 1)[1], range(30))
    space = save_transcoder(tmp_path, 1, **make_random_weights())

    def shift_last_token(activation, hook):
        activation[:, -1] += 5

    def get_radius_firings(text):
        readouts = probe.transform(compute_token_activations(model, text, 1, "resid_post"))
        return torch.tensor(np.hypot(readouts[:, ::2], readouts[:, 1::2])) > 0.2

    def get_feature_firings(text):
        return space.encode(compute_token_activations(model, text, 1, "resid_mid")) > 0

    def get_hook_firings(text):
        return compute_token_activations(model, text, 2, "mlp_out")[:, 3:4] > 0

    hook_signal = tc.lens.HookSignal("blocks.2.hook_mlp_out", lambda output: output[..., 3] > 0)
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", shift_last_token)]):
        for signal, get_firings in [
            (tc.lens.Radius(probe, 1, threshold=0.2), get_radius_firings),
            (tc.lens.Features(space), get_feature_firings),
            (hook_signal, get_hook_firings),
        ]:
            expected = count_firings(get_firings)
            assert expected.any()
            assert (tc.compare_pairs(model, FEW_PAIRS, signal).counts.firings == expected).all()


@parametrize_models("mixtral")
def test_compare_pairs_separates_a_digit_expert_from_a_newline_expert(model):
    result = tc.compare_pairs(build_digit_router(model), PAIRS, tc.Experts(0))
    digit = result.table.iloc[0]
    newline = result.table.iloc[1]
    assert (digit["verdict"], digit["ratio"], digit["up"]) == ("depends", np.inf, 30)
    assert digit["correlation"] > 0.99
    assert (newline["verdict"], newline["firings_original"]) == ("independent", 60)
    assert (digit["shared_rate_original"], newline["shared_ratio"]) == (0, 1)
    assert result.tokens("L0E1").to_numpy().tolist() == [["\n", 60]]
    assert result.tokens()["token"].str.isdigit().all()
    assert "originals, the top-ranked is L0E0 (expert 0 of layer 0)" in " ".join(result.findings())


NEMOTRON_EXPERTS = {
    "layers_block_type": ["moe", "mamba", "attention", "moe"],
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
}
ROUTER_OPTIONS = {family: {} for family in ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe")} | {
    "deepseek_v4": {},
    "gemma4_moe": {},
    "granite4_moe": {},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "nemotron_h": NEMOTRON_EXPERTS,
    "qwen3_next": {},
}


@pytest.mark.parametrize("family", ROUTER_OPTIONS)
@torch.no_grad()
def test_compare_pairs_expert_counts_match_the_router(family):
    model = build_tiny_model(family, **ROUTER_OPTIONS[family])
    reference = build_tiny_transformer(family, **ROUTER_OPTIONS[family]).eval()
    selections = []

    def store_selection(router, args, output):
        if family == "llama4_text":  # its router returns a weight for every expert
            selections.append((output[0] > 0).float())
        else:
            selections.append(torch.zeros(len(output[2]), 4).scatter(1, output[2], 1))

    for name, module in reference.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_hook(store_selection)

    def get_firings(text):
        selections.clear()
        tokens = model.to_tokens(text)
        reference(tokens)
        return torch.hstack(selections)[tokens[0] != model.tokenizer.bos_token_id]

    expected = count_firings(get_firings)
    assert (tc.compare_pairs(model, FEW_PAIRS, tc.Experts()).counts.firings == expected).all()
    signal = tc.Experts(sets={"H": [(0, 1), (3, 2)], "G": [(3, 2)]})
    expected_by_set = np.stack([expected[..., [1, -2]].sum(-1), expected[..., -2]], -1)
    assert_allclose(tc.compare_pairs(model, FEW_PAIRS, signal).counts.firings, expected_by_set)


def test_compare_pairs_counts_no_tokens_in_an_empty_text(model):
    pairs = tc.minimal_pairs(["123", "a 1"], tc.strip_digits)
    assert tc.compare_pairs(model, pairs, tc.Neurons(0)).counts.tokens.tolist() == [[3, 3], [0, 2]]


def test_compare_pairs_resolves_a_negative_layer(model):
    assert set(tc.compare_pairs(model, FEW_PAIRS, tc.Neurons(-1)).table["layer"]) == {3}


def test_compare_pairs_rejects_invalid_input_and_removes_its_hooks(model):
    with pytest.raises(ValueError, match="Layer 0 is dense"):
        tc.compare_pairs(model, PAIRS, tc.Experts())
    long_pairs = tc.minimal_pairs(["1", "7 up " * 99], tc.strip_digits)
    with pytest.raises(ValueError, match=r"original text of pair 1, '7 up 7 up.*context"):
        tc.compare_pairs(model, long_pairs, tc.Neurons(0))
    with pytest.raises(TypeError, match="bool"):
        tc.compare_pairs(model, PAIRS, tc.lens.HookSignal("blocks.0.hook_mlp_out", torch.abs))
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


@pytest.mark.pretrained
def test_compare_pairs_finds_gpt2_digit_neurons_that_replicate_on_other_texts(gpt2):
    pairs = tc.minimal_pairs(tc.tasks.sample_texts(), tc.strip_digits)
    result = tc.compare_pairs(gpt2, pairs, tc.Neurons(0))
    numbers = np.random.default_rng(0).integers(1, 2000, (40, 3))
    texts = [
        f"We counted {count} birds near gate {gate} in {year}." for count, gate, year in numbers
    ]
    replication = tc.compare_pairs(gpt2, tc.minimal_pairs(texts, tc.strip_digits), tc.Neurons(0))
    top = result.ranked().query("ratio > 1")[:10]
    assert set(top["verdict"]) == {"depends"}
    assert (replication.table["verdict"][top.index] == "depends").sum() >= 8
    assert result.tokens(top["unit"].iloc[0])["token"].str.strip().str.isdigit().mean() > 0.8


@torch.no_grad()
def test_compare_pairs_is_invariant_to_the_sign_of_a_gated_neuron(model):
    flipped = build_tiny_model(model.family)
    mlp = flipped.blocks[1].mlp
    for weights in (mlp.W_in, mlp.W_out, mlp.b_in):
        if weights is not None:
            weights.neg_()
    assert_close(tc.intervene(model, TEXTS[:2], None), tc.intervene(flipped, TEXTS[:2], None))
    assert_frame_equal(
        tc.compare_pairs(model, PAIRS, tc.Neurons(1)).table,
        tc.compare_pairs(flipped, PAIRS, tc.Neurons(1)).table,
    )


def test_compare_pairs_ignores_duplicate_pairs(model):
    with pytest.warns(UserWarning, match="earlier pair"):
        duplicated = tc.minimal_pairs(20 * TEXTS[:5], tc.strip_digits)
    distinct = tc.minimal_pairs(TEXTS[:5], tc.strip_digits)
    assert_frame_equal(
        tc.compare_pairs(model, duplicated, tc.Neurons(0)).table,
        tc.compare_pairs(model, distinct, tc.Neurons(0)).table,
    )


def test_compare_counts_reports_each_direction_separately():
    tokens = np.full(60, 100)
    firings = np.random.default_rng(0).poisson(20, (60, 4))
    original = firings * [0, 1, 1, 0]
    transformed = firings * [1, 0, 1, 1]
    result = tc.probes.compare_counts(original, tokens, transformed, tokens)
    assert result.table["direction"].tolist() == ["less", "more", "", "less"]
    assert result.ranked()["unit"].iloc[0] == 1
    assert "1 fire more in the originals by over 1.5×, and 2 more in the" in result.summary()


@parametrize_models("mixtral")
def test_firing_rates_match_the_router_at_the_last_token(model):
    prompts = ["a1", "a1b", "22", "2\n"]
    rates = tc.studies.firing_rates(build_digit_router(model), prompts, tc.Experts(0))
    assert rates[["L0E0", "L0E1"]].tolist() == [0.5, 0.25]
