"""Distributed Alignment Search against `fit_das` and transformers, on the units digit."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

import tl_cyclic as tc
from tl_cyclic.cli.options import SMOL_LM
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.subspaces import STEPS, Counterfactuals, InterchangeDataset
from tl_cyclic.studies.subspaces.interchange import InterchangeEvaluator, InterchangePairs
from tl_cyclic.studies.subspaces.subspace import BATCH_SIZE, iter_training_batches, train_subspaces

from .baselines import (
    TRANSFORMERS,
    Baseline,
    Batch,
    build_runs,
    get_resid_hook_name,
    restrict_logits,
    select_matmul_backend,
)
from .harness import BenchmarkResult, compare_speed, compute_relative_error, measure_time
from .workloads import IS_HOOKED, BenchmarkConfig, get_label_token_ids

RANK = 8
N_TRAINING_PAIRS = 480
N_TEST_PAIRS = 960
N_TIMED_STEPS = 30
N_BASELINE_STEPS = 4


def _swap_subspace(batch: Batch, basis: Tensor, sources: Tensor, activation: Tensor) -> Tensor:
    """Replace the last token's coordinates in `basis` with those of `sources`."""
    rows = batch.select_last(activation)
    edited = activation.clone()
    edited[range(len(rows)), batch.last_positions] = tc.edits.Swap(basis, sources)(rows).to(rows)
    return edited


def benchmark_das(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Compare the time of one training step and, in a full run, of a whole search."""
    if IS_HOOKED:
        return
    from transformer_lens.tools.analysis import interchange

    model = config.get_model(SMOL_LM)
    rng = np.random.default_rng(0)
    task = tc.tasks.addition(place="units").sample(config.select(100, 800, check=48))
    layer = model.cfg.n_layers * 7 // 8
    token_ids = get_label_token_ids(model, task)
    tokens = model.to_tokens(task.prompts)
    dataset = InterchangeDataset(StudyContext(model), task, [layer], "resid_post")
    train_indices = dataset.split.train
    counterfactuals = Counterfactuals(task, "answer")
    evaluator = InterchangeEvaluator(dataset, layer, -1)

    def compute_logits(inputs: Tensor) -> Tensor:
        with (
            select_matmul_backend(model),
            restrict_logits(model.unembed, torch.full((len(inputs),), -1)),
        ):
            return model(inputs)[:, 0, token_ids]

    def fit_das(pairs: InterchangePairs, epochs: int, lr: float = 1e-2) -> interchange.DASResult:
        positions = torch.full((len(pairs),), tokens.shape[1] - 1)
        return interchange.fit_das(
            model,
            get_resid_hook_name(layer),
            tokens[pairs.base_indices],
            tokens[pairs.source_indices],
            torch.tensor(pairs.expected),
            compute_logits,
            rank=RANK,
            epochs=epochs,
            lr=lr,
            base_positions=positions,
            source_positions=positions,
            batch_size=BATCH_SIZE,
        )

    batches = iter_training_batches(counterfactuals, train_indices, rng)
    timed_batches = list(islice(batches, 1 if config.is_check else N_TIMED_STEPS))
    batch = counterfactuals.sample_pairs(train_indices[:BATCH_SIZE], train_indices, rng)
    # The difference between two fits excludes the pass that records the sources.
    one_step_seconds, untrained = measure_time(lambda: fit_das(batch, 1, lr=0))
    baseline_step_seconds = None
    if not config.is_check:
        five_step_seconds, _ = measure_time(lambda: fit_das(batch, 5, lr=0))
        baseline_step_seconds = (five_step_seconds - one_step_seconds) / 4
    initial_basis = untrained.subspace.basis.detach().cpu()
    seconds, _ = measure_time(lambda: train_subspaces(evaluator, [initial_basis], timed_batches))
    with torch.no_grad():
        swap = tc.edits.Swap(initial_basis, evaluator.activations[batch.source_indices])
        bases = task.take(batch.base_indices)
        log_probs = tc.intervene(model, bases, swap, layer=layer, tokens=token_ids)[0]
    loss = -log_probs.log_softmax(dim=-1)[range(BATCH_SIZE), batch.expected].mean()
    yield BenchmarkResult(
        f"a step of DAS on {BATCH_SIZE} pairs",
        "fit_das",
        compute_relative_error([loss], untrained.losses),
        config.get_tolerance(1e-3),
        seconds / len(timed_batches),
        baseline_step_seconds,
        target=40,
    )
    step_batches = [batch, *timed_batches[1:N_BASELINE_STEPS]]

    def train_with_hooks(baseline: Baseline) -> list[float]:
        """Compute the loss and its gradient for each batch. Return the first loss."""
        basis = initial_basis.to(model.cfg.device, copy=True).requires_grad_()
        losses = []
        for pairs in step_batches:
            inputs = next(baseline.build_batches([task.prompts[i] for i in pairs.base_indices]))
            sources = evaluator.activations[pairs.source_indices][inputs.indices].to(basis.device)
            swap = partial(_swap_subspace, inputs, basis, sources)
            logits = baseline.run(inputs, [(layer, "resid_post", swap)])[:, token_ids]
            labels = torch.tensor(pairs.expected)[inputs.indices].to(logits.device)
            step_loss = torch.nn.functional.cross_entropy(logits.float(), labels)
            torch.autograd.grad(step_loss, basis)
            losses.append(step_loss.item())
        return losses[:1]

    def train_with_engine() -> list[float]:
        train_subspaces(evaluator, [initial_basis], step_batches)
        return [loss.item()]

    yield from compare_speed(
        f"{len(step_batches)} steps of DAS",
        train_with_engine,
        build_runs({TRANSFORMERS: config.get_baselines(SMOL_LM)[TRANSFORMERS]}, train_with_hooks),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-3),
    )
    if not config.is_full:
        return

    seconds, subspace = measure_time(lambda: tc.find_subspace(model, task, layer=layer, rank=RANK))
    pairs = counterfactuals.sample_pairs(train_indices[:N_TRAINING_PAIRS], train_indices, rng)
    epochs = STEPS * BATCH_SIZE // N_TRAINING_PAIRS
    baseline_seconds, baseline = measure_time(lambda: fit_das(pairs, epochs))
    accuracy, baseline_accuracy = evaluator.compute_accuracies(
        [subspace.basis, baseline.subspace.basis.detach().cpu()],
        counterfactuals.sample_batches(dataset.split.test, N_TEST_PAIRS, rng),
    )
    yield BenchmarkResult(
        f"find_subspace, {STEPS} steps and its controls: accuracy {accuracy:.3f}",
        f"fit_das: {baseline_accuracy:.3f}",
        max(baseline_accuracy - accuracy, 0),
        0.01,
        seconds,
        baseline_seconds,
        target=10,
    )
