"""`attribute`, against plain passes, TransformerLens and handcrafted circuits."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import (
    TL_VERSION,
    WIDTH,
    build_tiny_model,
    compute_reference_activation,
    is_bridge,
    parametrize_models,
)
from tl_cyclic.engine import Job
from tl_cyclic.signals import attribute_heads_to_tokens
from tl_cyclic.studies.attribution.offsets import compute_offset_profiles

TASK = tc.Task.from_cycle(
    tc.Cycle(list("abcde")), "{start}+{offset}:", spelling="digits", space=False
)
FAMILIES = "gpt2 llama gpt_neox gemma2 olmo2 granite granitemoe mixtral gpt_oss cohere bloom"
get_reader = cache(build_letter_reader)


def fit_probe(model, layer, **options):
    activations = tc.record(model, TASK, layer, **options)[layer]
    return tc.FourierProbe((2, 5), alphas=[1.0]).fit(activations, TASK.table["total"])


def compute_reference_activations(model, task, layer):
    return torch.stack([compute_reference_activation(model, text, layer) for text in task.prompts])


@parametrize_models(*FAMILIES.split(), "deepseek_v3", "native rotary")
@pytest.mark.usefixtures("small_token_budget")
def test_attribute_parts_sum_to_the_readout_and_token_parts_to_the_head(model):
    probe = fit_probe(model, 2)
    result = tc.attribute(model, TASK, probe, trace=["L1H2", "L2H1"])
    expected = compute_reference_activations(model, TASK, 2).numpy() @ probe.coef_.T
    assert np.abs(result.parts.sum(axis=1) - expected).max() < 1e-4 * np.abs(expected).max()
    assert result.table.groupby("period")["share"].sum().tolist() == pytest.approx([1, 1], abs=1e-4)
    assert " ".join(result.table["component"][:7]) == "embed L0H0 L0H1 L0H2 L0H3 L0MLP L1H0"

    head_part = result.parts[:, result.shares.index.get_loc("L1H2")]
    directions = torch.tensor(probe.coef_).float()
    token_parts = attribute_heads_to_tokens(Job.from_prompts(model, TASK), directions, [(1, 2)], -1)
    errors = token_parts[:, 0].sum(dim=1).numpy() - head_part
    assert np.abs(errors).max() < 1e-3 * np.abs(head_part).max()
    share_sums = result.tokens.groupby("component")["share"].sum()
    assert share_sums.tolist() == pytest.approx([1, 1], abs=1e-4)


@parametrize_models(*FAMILIES.split())
@torch.no_grad()
def test_attribute_without_a_probe_reads_the_logits(model):
    if model.family.split()[-1] in ("gemma2", "granite", "cohere"):
        pytest.skip("the model caps or scales its logits after the unembedding")
    token_ids = model.tokenizer.convert_tokens_to_ids(list("abcde"))
    logits = torch.cat([model(prompt)[:, -1, token_ids] for prompt in TASK.prompts]).numpy()
    logits -= logits.mean(axis=1, keepdims=True)
    whole = tc.attribute(model, TASK).whole
    np.testing.assert_allclose(whole - whole.mean(axis=0), logits - logits.mean(axis=0), atol=2e-3)


@parametrize_models("gpt2", "llama")
@torch.no_grad()
def test_attribute_matches_transformer_lens_decomposition(model):
    if is_bridge(model) and TL_VERSION < (4,):
        pytest.skip("this bridge's cache has no per-head results")
    probe = fit_probe(model, 3)
    result = tc.attribute(model, TASK, probe)
    activation_cache = model.run_with_cache(TASK.prompts[0])[1]
    stack, labels = activation_cache.get_full_resid_decomposition(
        expand_neurons=False, pos_slice=-1, return_labels=True
    )
    expected = dict(zip(labels, stack[:, 0].numpy() @ probe.coef_.T, strict=True))
    actual = dict(zip(result.shares.index, result.parts[0], strict=True))
    for name, label in {"L0H1": "L0H1", "L3H3": "L3H3", "L2MLP": "2_mlp_out"}.items():
        np.testing.assert_allclose(actual[name], expected[label], atol=1e-4)


def test_attribute_recovers_the_offset_token_and_total_effect_of_a_head(model, tmp_path):
    result = tc.attribute(build_letter_mover(model), build_moved_letter_task(), confirm=1)
    table = result.table.set_index("component")
    assert table["role"][table["role"] != ""].to_dict() == {"L2H1": "moves it by +1"}
    assert table["share"]["L2H1"] == pytest.approx(1)
    assert result.tokens.iloc[0][["token", "share"]].tolist() == ["start", pytest.approx(1)]
    assert result.confirmed == ["L2H1"]
    effects = result.effects.set_index("group")[["ablated", "patched", "accuracy_lost"]]
    assert effects.loc["leading"].min() > 0.6
    assert effects.loc["random"].abs().max() < 1e-5

    assert result.plot().images[0].get_array()[2, 1] == pytest.approx(1)
    (line,) = (line for line in result.plot_profiles().lines if line.get_label() == "L2H1")
    np.testing.assert_allclose(line.get_ydata(), result.profiles.loc["L2H1"])
    assert result.plot_effects().patches[0].get_height() == pytest.approx(1)
    tc.save(result, tmp_path / "result")
    assert tc.load(tmp_path / "result").findings() == result.findings()


@pytest.mark.parametrize(("shift", "role"), [(0, "copies it"), (2, "moves it by -2")])
def test_attribute_recovers_the_offset_of_an_mlp(model, shift, role):
    task = build_letter_task()
    task = tc.Task(task.table.assign(start=(task.table["total"] + shift) % 5), cycle=task.cycle)
    table = tc.attribute(get_reader(model), task).table.query("role != ''")
    assert table[["component", "role"]].to_numpy().tolist() == [["L1MLP", role]]


@pytest.mark.parametrize("offsets", [range(1, 24), range(1, 4), [1, 2, 13]], ids=str)
def test_compute_offset_profiles_ignores_the_distribution_of_task_offsets(offsets):
    task = tc.Task.from_cycle(tc.tasks.MONTHS, "{offset} after {start}", offsets=offsets)
    start_indices = (task.table["start"] - task.cycle.origin) % 12
    effects = np.eye(12)[np.column_stack([task.answer_indices, start_indices])]
    effects += np.random.default_rng(0).normal(0, 0.01, effects.shape)
    assert compute_offset_profiles(effects, task)[1]["role"].tolist() == ["", "copies it"]


def test_compute_offset_profiles_detects_a_suppressor_among_lookup_tables():
    task = tc.tasks.month_sequence()
    start_indices = task.table["start"].to_numpy() - 1
    effects = np.random.default_rng(0).normal(size=(12, 200, 12))[start_indices]
    assert not compute_offset_profiles(effects, task)[1]["role"].any()
    effects[np.arange(len(task)), 7, start_indices] -= 6
    roles = compute_offset_profiles(effects, task)[1]["role"]
    assert roles[roles != ""].to_dict() == {7: "suppresses it"}


@torch.no_grad()
def test_attribute_total_effects_match_plain_passes(model):
    probe = fit_probe(model, 3)
    result = tc.attribute(model, TASK, probe, confirm=2, among="heads")
    test = TASK.split(0.3)[1]
    row = result.effects.iloc[0]
    layer, head = map(int, row["component"][1:].split("H"))
    hook_name = f"blocks.{layer}.attn.hook_z"
    outputs = [model.run_with_cache(text)[1][hook_name][0, -1, head] for text in test.prompts]
    mean_output = torch.stack(outputs).mean(0)

    def ablate_head(z, hook):
        z[0, -1, head] = mean_output
        return z

    def compute_centered_readout():
        activations = compute_reference_activations(model, test, 3)
        return (activations - activations.mean(0)).numpy() @ probe.coef_.T

    clean = compute_centered_readout()
    with model.hooks([(hook_name, ablate_head)]):
        expected = 1 - np.vdot(compute_centered_readout(), clean) / np.vdot(clean, clean)
    assert row["ablated"] == pytest.approx(expected, abs=1e-4)
    assert row["ablated_low"] <= row["ablated"] <= row["ablated_high"]
    assert not set(result.task.prompts) & set(test.prompts)


def test_attribute_accepts_a_manifold_or_a_subspace_with_or_without_a_layer(model):
    reader = get_reader(model)
    task = build_letter_task()
    manifold = tc.CyclicManifold().fit(tc.record(reader, task, 2)[2], task.answer_indices)
    subspace = tc.find_subspace(reader, task, layer=2, rank=2, steps=20)
    for probe in (manifold, subspace):
        assert tc.attribute(reader, task, probe, layer=2, site="resid_post").shares["L1MLP"] > 0.9
    assert tc.attribute(reader, task, subspace).layer == 2


def test_attribute_infers_the_location_from_provenance(model):
    result = tc.attribute(model, TASK, fit_probe(model, 2, site="attn_out", position="offset"))
    assert (result.layer, result.site, result.position) == (2, "attn_out", "offset")
    assert len(result.shares) == 5
    manifold = tc.CyclicManifold().fit(tc.record(model, TASK, 1)[1], TASK.answer_indices)
    assert tc.attribute(model, TASK, manifold).layer == 1


def test_attribute_resolves_a_negative_layer(model):
    assert tc.attribute(model, TASK, fit_probe(model, 2), layer=-2).layer == 2
    assert tc.attribute(model, TASK, layer=-1).layer == 3


def test_attribute_assigns_an_attached_edit_to_hooks(model):
    probe = fit_probe(model, 2)
    model = build_tiny_model(model.family)
    with model.hooks(tc.edit_hooks(model, torch.neg, 2)):
        assert tc.attribute(model, TASK, probe).shares["hooks"] == pytest.approx(2, abs=1e-3)


def test_attribute_rejects_invalid_input(model):
    probe = fit_probe(model, 2)
    X = np.random.default_rng(0).normal(size=(9, WIDTH))
    no_provenance = tc.RidgeProbe().fit(X, range(9))
    no_cycle = tc.Task(pd.DataFrame({"prompt": ["a", "b"], "answer": ["c", "d"]}))
    shared_prefix = tc.Task.from_cycle(tc.Cycle(["ab", "ac", "d"]), "{start},", space=False)
    for message, (task, options) in {
        "layer 2, not resid_post of layer 1": (TASK, {"probe": probe, "layer": 1}),
        "Pass `layer`": (TASK, {"probe": no_provenance}),
        "Only a sum": (TASK, {"probe": no_provenance, "layer": 1, "site": "mlp_norm"}),
        "needs a probe": (TASK, {"layer": 1}),
        "needs a cycle": (no_cycle, {}),
        "begin with the same token": (shared_prefix, {}),
        "to 'L2H3'": (TASK, {"probe": probe, "trace": "L3H0"}),
        "`confirm` must be": (TASK, {"confirm": -1}),
        "`among` must be": (TASK, {"among": "mlps"}),
    }.items():
        with pytest.raises(ValueError, match=message):
            tc.attribute(model, task, **options)


@pytest.mark.pretrained
@pytest.mark.parametrize("build_task", [tc.tasks.weekday_sequence, tc.tasks.month_sequence])
def test_attribute_finds_the_successor_head_of_gpt2(gpt2, build_task):
    task = build_task()
    table = tc.attribute(gpt2, task).table.set_index("component")
    assert table["peak"][["L9H1", "L9MLP"]].tolist() == [1, 1]
    assert "suppresses it" in table["role"]["L10H7"]
    probe = tc.FourierProbe([task.period]).fit(tc.record(gpt2, task, 9)[9], task.table["total"])
    result = tc.attribute(gpt2, task, probe, confirm=3, among="heads")
    assert result.confirmed[0] == "L9H1"
