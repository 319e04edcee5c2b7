"""`locate`, `find_subspace` and `patch_across`, and the swaps that they are built on."""

from functools import cache

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    NEURONS,
    PLANE,
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import (
    TL_VERSION,
    WIDTH,
    assert_close,
    compute_reference_activation,
    compute_reference_log_probs,
    parametrize_models,
)
from tl_cyclic.activations import Recording
from tl_cyclic.edits import compute_union_basis, sample_random_basis
from tl_cyclic.engine import CachedPrefill, Job
from tl_cyclic.studies.subspaces import Counterfactuals

TASK = build_letter_task()
PROMPTS = ["one two", "one too", "ten twx", "a b c d"]
BASIS = sample_random_basis(WIDTH, 3, np.random.default_rng(0))
get_reader = cache(build_letter_reader)
get_mover = cache(build_letter_mover)


def test_locate_finds_the_layers_of_an_operand_and_of_the_answer(model):
    table = tc.studies.locate(get_mover(model), build_moved_letter_task()).table
    layers = table[table["accuracy"] == 1].groupby(["variable", "position"])["layer"].agg(list)
    assert layers.to_dict() == {("start", "start"): [0, 1], ("answer", "last"): [2, 3]}
    assert (table["accuracy"] == table["no_edit"]).sum() == 4


def test_locate_resolves_negative_layers(model):
    scan = tc.studies.locate(get_reader(model), TASK, layers=[-1, -4], max_prompts=40)
    assert scan.table["layer"].tolist() == [0, 3]


@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_find_subspace_uses_the_operand_slot_and_swaps_as_a_plain_pass_does(model, site):
    mover = get_mover(model)
    subspace = tc.find_subspace(
        mover, build_moved_letter_task(), variable="start", layer=1, site=site, steps=30
    )
    assert (subspace.position, subspace.site) == ("start", site)
    assert (subspace.rank, subspace.accuracy) == (2, 1)
    basis = subspace.basis
    assert torch.linalg.svdvals(basis.T @ PLANE).min() > 0.95

    test = subspace.test
    activations = [compute_reference_activation(mover, text, 1, site, -3) for text in test.prompts]
    sources = torch.stack(activations).roll(1, 0)
    expected = torch.cat(
        [
            compute_reference_log_probs(mover, prompt, [(build_swap(source, basis), 1, site, -3)])
            for prompt, source in zip(test.prompts, sources, strict=True)
        ]
    )
    assert_close(tc.intervene(mover, test, subspace.swap(sources))[0], expected)
    predicted = mover.tokenizer.batch_decode(expected.argmax(1)[:, None])
    assert predicted == np.roll(test.answer_labels, 1).tolist()
    assert set(tc.find_neurons(mover, subspace).table["neuron"]) <= set(NEURONS)


def build_swap(source, basis):
    return lambda activation: activation + (source - activation) @ basis @ basis.T


def test_find_subspace_scores_the_baseline_at_an_unused_site(model):
    subspace = tc.find_subspace(get_reader(model), TASK, layer=2, site="mlp_out", rank=2, steps=5)
    assert subspace.accuracy == subspace.scores["whole"] == subspace.scores["no_edit"] < 0.5


def test_find_subspace_is_deterministic_for_a_seed(model):
    first, repeated, other = (
        tc.find_subspace(get_reader(model), TASK, layer=1, rank=2, steps=5, seed=seed)
        for seed in (0, 0, 1)
    )
    assert torch.equal(first.basis, repeated.basis)
    assert first.test.prompts != other.test.prompts


def test_find_subspace_accepts_layers_negative_indices_and_iterators(model):
    reader = get_reader(model)
    expected = tc.find_subspace(reader, TASK, layer=[2, 3], rank=2, steps=1)
    actual = tc.find_subspace(reader, TASK, layers=iter([-2, -1]), rank=2, steps=1)
    assert actual.table["layer"].tolist() == [2, 3]
    assert actual.layer == expected.layer
    assert torch.equal(actual.basis, expected.basis)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 1}, "cannot do this task"),
        ({"layer": 1, "rank": 33}, "the site's width, 32; got 33"),
        ({"layer": 1, "variable": "start"}, "needs `start` and `offset` columns"),
        ({"layer": 1, "layers": [1]}, "`layer` or `layers`, not both"),
    ],
)
def test_find_subspace_rejects_invalid_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        tc.find_subspace(model, TASK, **options)


def test_find_subspace_and_accuracy_share_the_ability_criterion(model):
    """The model is right within one period, and wrong on the many prompts beyond it."""
    is_far = TASK.table.index % 4 > 0
    answers = ((TASK.table["total"] + is_far) % 5).astype(str)
    table = TASK.table.assign(answer=answers, start_label="0", offset=np.where(is_far, 9, 1))
    task = tc.Task(table, cycle=TASK.cycle)
    result = tc.accuracy(get_reader(model), task)
    assert (result.overall, result.is_able) == (0.25, True)
    assert tc.find_subspace(get_reader(model), task, layer=1, rank=2, steps=1).rank == 2


def test_patch_across_transfers_the_answer_between_tasks(model):
    reader = get_reader(model)
    source, target = (
        tc.find_subspace(reader, task, layer=1, rank=2, steps=30)
        for task in (build_letter_task("x", 15), TASK)
    )
    result = tc.studies.patch_across(reader, source, target)
    accuracies = result.table.set_index("swapped")["accuracy"]
    assert accuracies["union"] == accuracies["whole vector"] == 1
    assert accuracies[["random", "no edit"]].max() < 0.5


def test_compute_union_basis_drops_shared_directions():
    assert compute_union_basis(BASIS, BASIS[:, :2]).shape == (WIDTH, 3)


@pytest.mark.parametrize("dropped_columns", [[], ["total"]], ids=["sums", "pairs"])
def test_counterfactuals_combine_the_operands_of_base_and_source(dropped_columns):
    months = tc.tasks.months()
    task = tc.Task(months.table.drop(columns=dropped_columns), cycle=months.cycle)
    bases = np.arange(50)
    sources = np.arange(200, 250)
    start = task.table["start"].to_numpy()
    offset = task.table["offset"].to_numpy()
    for variable, total in {
        "start": start[sources] + offset[bases],
        "offset": start[bases] + offset[sources],
        "answer": start[sources] + offset[sources],
    }.items():
        labels = Counterfactuals(task, variable).get_expected_labels(bases, sources)
        assert (labels == (total - 1) % 12).all()


@parametrize_models("llama", "gpt2", "bloom")
@pytest.mark.usefixtures("small_token_budget")
@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_cached_prefill_matches_the_values_and_gradients_of_plain_passes(model, site):
    job = Job.from_prompts(model, PROMPTS).with_cached_sites(1, site)
    prefill = CachedPrefill(job)
    recording_job = job.with_recording(1, site, 2)
    recording = Recording(recording_job)
    prefill.read_activations(recording_job, recording.add)
    activations = recording.to_activations()[1]
    assert_close(activations, tc.record(model, PROMPTS, 1, site=site, position=2)[1])

    basis = BASIS.clone().requires_grad_()
    sources = activations.roll(1, 0)
    swap = tc.Intervention(tc.edits.Swap(basis, sources), 1, site=site, position=2)
    job = job.with_interventions([swap])
    indices = [0, 2, 3]
    for _ in range(2):  # resuming must not modify the cache
        outputs = prefill.run_interventions(job, indices)
    order = np.hstack([output.prompt_indices for output in outputs]).argsort()
    actual = torch.cat([output.log_probs for output in outputs])[order]
    expected = torch.cat(
        [
            compute_reference_log_probs(
                model, PROMPTS[index], [(build_swap(sources[index], basis), 1, site, 2)]
            )
            for index in indices
        ]
    )
    assert_close(actual, expected)
    (actual_gradient,) = torch.autograd.grad(actual[:, 7].sum(), basis)
    (expected_gradient,) = torch.autograd.grad(expected[:, 7].sum(), basis)
    assert_close(actual_gradient.T, expected_gradient.T, 1e-3)


@pytest.mark.skipif(TL_VERSION < (4, 5), reason="needs TransformerLens's interchange module")
@torch.no_grad()
def test_swap_matches_transformer_lens_interchange(model):
    from transformer_lens.tools.analysis import interchange

    tokens = model.to_tokens(PROMPTS)
    sources = tc.record(model, PROMPTS, 1)[1].roll(1, 0)
    expected = interchange.intervened_logits(
        model,
        "blocks.1.hook_resid_post",
        interchange.SubspaceInterchange(BASIS),
        tokens,
        sources,
        lambda inputs: model(inputs)[:, -1],
        positions=torch.full((4,), tokens.shape[1] - 1),
    )
    swap = tc.edits.Swap(BASIS, sources)
    logits = model.run_with_hooks(tokens, fwd_hooks=tc.edit_hooks(model, swap, 1))
    assert_close(logits[:, -1], expected)
    assert_close(tc.intervene(model, PROMPTS, swap, layer=1)[0], expected.log_softmax(dim=-1))


def test_swap_rejects_a_basis_that_is_not_orthonormal():
    with pytest.raises(ValueError, match="orthonormal"):
        tc.edits.Swap(2 * BASIS, torch.ones(WIDTH))
