"""An attached edit with a value for each prompt gets the caller's indices in every study."""

import warnings
from contextlib import contextmanager
from functools import cache

import numpy as np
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
    WIDTH,
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
)
from tl_cyclic.errors import PlainBatchesWarning

parametrize_runners = pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "plain"])


@contextmanager
def attach_edit(model, edit, is_packed, layer=0, **options):
    """Attach `edit`. A third-party hook beside it disables the prefix tree."""
    hooks = tc.edit_hooks(model, edit, layer, **options)
    if not is_packed:
        hooks.append(("blocks.0.hook_mlp_out", lambda activation, hook: None))
    with model.hooks(hooks), warnings.catch_warnings():
        warnings.simplefilter("error" if is_packed else "ignore", PlainBatchesWarning)
        yield


@cache
def get_reference_activations(model, prompt):
    """Return the attention output of layer 0 at every token, from a plain pass."""
    return compute_reference_activation(model, prompt, 0, "attn_out", slice(None))


class IndexChecker(tc.PromptEdit):
    """Assert that each row is the activation of the prompt at its index, from a plain pass."""

    def __init__(self, model, task, positions):
        self.expected = torch.stack(
            [
                get_reference_activations(model, prompt)[position]
                for prompt, position in zip(task.prompts, positions, strict=True)
            ]
        )
        self.indices = set()

    def __call__(self, rows, prompts=None):
        torch.testing.assert_close(rows, self.expected[prompts])
        self.indices.update(prompts.tolist())
        return rows

    def check(self, n_prompts):
        assert n_prompts == len(self.expected)


@cache
@torch.no_grad()
def get_noisy_model(template, build_model=build_letter_reader):
    """Return a handcrafted model, perturbed so that each prompt has a distinct activation."""
    model = build_model(template)
    torch.manual_seed(0)
    model.W_E.add_(0.01 * torch.randn_like(model.W_E))
    for parameter in model.blocks[0].attn.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    return model


def shuffle_with_duplicates(task, count=50):
    """Return `count` random rows, among which some prompts occur twice."""
    rows = task.sample_rows(count - 4)
    return task.take(np.random.default_rng(0).permutation([*rows, *rows[:4]]))


def run_with_checker(model, task, study, is_packed):
    """Run `study` under an `IndexChecker` at a position that also differs by prompt."""
    positions = np.arange(len(task)) % 2 + 1
    checker = IndexChecker(model, task, positions)
    with attach_edit(model, checker, is_packed, site="attn_out", position=positions):
        result = study(model, task)
    assert checker.indices
    return result


def build_doubled_letter_task():
    """Repeat each last letter, so that a study's edits come after the checked tokens."""
    task = build_letter_task()
    prompts = [prompt + prompt[-1] for prompt in task.prompts]
    return tc.Task(task.table.assign(prompt=prompts), cycle=task.cycle)


def fit_probe(model):
    task = build_letter_task(prefix="x")
    return tc.FourierProbe([5, 2.5]).fit(tc.record(model, task, 2)[2], task.table["total"])


def run_fourier_study(model, task):
    study = tc.studies.fourier_study(model, task, layers=[2], periods=[5], swept=[5])
    assert study.steering is not None


STUDIES = {
    "accuracy": tc.accuracy,
    "firing_rates": lambda model, task: tc.studies.firing_rates(model, task, tc.Neurons(1)),
    "fourier_study": run_fourier_study,
    "walk": lambda model, task: tc.walk(
        model, task, layer=2, methods="project", steps=3, max_prompts=8
    ),
    "locate": lambda model, task: tc.studies.locate(model, task, layers=[2], max_prompts=40),
}


@parametrize_runners
@pytest.mark.parametrize("name", STUDIES)
def test_study_passes_caller_indices(model, name, is_packed):
    task = shuffle_with_duplicates(build_letter_task())
    run_with_checker(get_noisy_model(model), task, STUDIES[name], is_packed)


@parametrize_runners
def test_steering_studies_pass_caller_indices(model, is_packed):
    model = get_noisy_model(model)
    probe = fit_probe(model)

    def run_studies(model, task):
        tc.steering_matrix(model, task, probe, layer=2)
        tc.transfer(model, probe, task, layer=2, origin="estimate", max_prompts=6)

    run_with_checker(model, shuffle_with_duplicates(build_letter_task()), run_studies, is_packed)


@parametrize_runners
def test_spacing_check_passes_caller_indices(model, is_packed):
    task = shuffle_with_duplicates(build_letter_task())
    task = tc.Task(task.table, cycle=task.cycle, open_spaces=True)
    run_with_checker(get_noisy_model(model), task, tc.accuracy, is_packed)


def test_find_subspace_passes_caller_indices(model):
    def run_study(model, task):
        tc.find_subspace(model, task, layer=2, rank=2, steps=2, max_prompts=45)

    task = shuffle_with_duplicates(build_letter_task())
    run_with_checker(get_noisy_model(model), task, run_study, is_packed=True)


@pytest.mark.parametrize(
    ("build_model", "build_task", "is_packed", "field"),
    [
        (build_letter_reader, build_doubled_letter_task, True, "neurons"),
        (build_letter_mover, build_moved_letter_task, False, "movers"),
    ],
)
def test_mechanism_study_passes_caller_indices(model, build_model, build_task, is_packed, field):
    def run_study(model, task):
        return tc.studies.mechanism_study(model, task, layers=[3], rank=2, steps=2)

    task = shuffle_with_duplicates(build_task(), 70)
    study = run_with_checker(get_noisy_model(model, build_model), task, run_study, is_packed)
    assert getattr(study, field)
    assert study.periods is not None


@parametrize_runners
def test_walk_equals_plain_passes_under_per_prompt_edit(model, is_packed):
    model = build_tiny_model(model.family)
    task = shuffle_with_duplicates(build_letter_task(), 40)
    sources = torch.randn(len(task), WIDTH, generator=torch.Generator().manual_seed(0))
    with attach_edit(model, tc.edits.Swap(None, sources), is_packed):
        result = tc.walk(model, task, layer=2, methods="linear", steps=2)
    expected = []
    probabilities = []
    for prompt, answer in result.task.table[["prompt", "answer"]].to_numpy():
        source = sources[task.prompts.index(prompt)]  # the first of any duplicates
        with model.hooks(tc.edit_hooks(model, tc.edits.Swap(None, source), 0)):
            expected.append(compute_reference_activation(model, prompt, 2))
            log_probs = compute_reference_log_probs(model, prompt)[0].detach()
        probabilities.append(float(log_probs[model.to_single_token(answer)].exp()))
    assert_close(result.activations[2], torch.stack(expected))
    np.testing.assert_allclose(result.task.table["probability"], probabilities, rtol=1e-3)


def test_study_restores_indices_after_an_error(model):
    task = build_letter_task().sample(30)
    with pytest.raises(ValueError, match="cannot do this task"):
        tc.studies.locate(model, task, layers=[1], max_prompts=25)
    run_with_checker(model, task.take([3, 1]), tc.accuracy, is_packed=True)


@parametrize_runners
def test_record_rejects_positions_for_another_prompt_count(model, is_packed):
    """Two positions would fit the plain runner's batch of the two longest prompts."""
    model = build_tiny_model(model.family)
    with (
        attach_edit(model, torch.neg, is_packed, position=[0, 1]),
        pytest.raises(ValueError, match="2 positions for 4 prompts"),
    ):
        tc.record(model, ["ab", "cd", "abc", "def"], 1)


def test_studies_that_build_prompts_reject_per_prompt_edits(model):
    model = get_noisy_model(model)
    task = build_letter_task().sample(40)
    subspace = tc.find_subspace(model, task, layer=2, rank=2, steps=0)
    pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
    calls = [
        lambda: tc.compare_pairs(model, pairs, tc.Neurons(1)),
        lambda: tc.studies.discover(model, list("abcdefg")),
        lambda: tc.find_neurons(model, subspace),
        lambda: tc.studies.patch_across(model, subspace, subspace),
        lambda: tc.studies.published_study(model),
        lambda: tc.transfer(model, task, task, layer=2),
        lambda: tc.studies.fourier_study(model, task, transfer_to=task),
    ]
    swap = tc.edits.Swap(None, torch.zeros(len(task), WIDTH))
    for edit, position in [(swap, -1), (tc.Placebo(swap), -1), (torch.neg, [1] * len(task))]:
        with attach_edit(model, edit, True, position=position):
            for call in calls:
                with pytest.raises(ValueError, match="prompt indices are undefined"):
                    call()
    with attach_edit(model, tc.Placebo(torch.neg), True):
        assert not calls[0]().table.empty
