"""The Fourier analysis of a model that was trained on modular arithmetic, in one call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from tl_cyclic.activations import embeddings, unembeddings
from tl_cyclic.edits import use_prompt_subset
from tl_cyclic.engine import Job
from tl_cyclic.errors import InvalidTypeError
from tl_cyclic.models import Model, Weights, check_model, get_logit_count, use_checkpoint
from tl_cyclic.probes import MIN_POWER_FRACTION, FourierProbe, is_separable
from tl_cyclic.settings import attach_settings
from tl_cyclic.spectral import Terms
from tl_cyclic.studies.fourier import SteeringMatrix, steering_matrix
from tl_cyclic.studies.scoring import StudyContext, flatten_estimates, solve_on_model_device
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import check_token_ids

from .algorithm import compute_circularity, estimate_gradient_symmetricity
from .evaluation import AblationScores, Evaluation
from .grid import OperandGrid, compute_power
from .result import (
    MAX_RETAINED_FRACTION,
    MIN_BACKGROUND_RATIO,
    TUNED_VARIANCE_FRACTION,
    ModularStudy,
)
from .verdicts import compute_accuracy_threshold

_MAX_PROBE_PAIRS = 1000
_STEERING_TRIAL_COUNT = 1600  # pairs × targets
_MIN_STEERED_PAIRS = 5

Checkpoint = Model | Weights
Checkpoints = Iterable[Checkpoint | tuple[int, Checkpoint]] | Mapping[int, Checkpoint]


@attach_settings
@solve_on_model_device
def modular_study(
    model: Model,
    task: Task,
    *,
    train: Task | None = None,
    checkpoints: Checkpoints = (),
    seed: int = 0,
) -> ModularStudy:
    """Find the frequencies with which a small model does modular arithmetic, and test them.

    A harmonic is a key frequency if it has at least 1% of the logits' power over the answer, and
    ten times that of the lower quartile of the harmonics. There are none unless the model answers
    most held-out pairs correctly, and loses most of its correct answers when they are ablated.

    Args:
        model: The trained TransformerLens model.
        task: A task from `tasks.modular_addition` or `tasks.modular_arithmetic`.
        train: The training pairs, if they are known. The excluded loss is then computed on them,
            and the test loss and steering on the other pairs.
        checkpoints: Earlier states of the model, as models or state dicts, which are consumed one
            at a time. To number them, pass (step, checkpoint) pairs or a mapping. Each is measured
            with the key frequencies of `model`.
        seed: The seed of the samples of pairs for steering and gradients, and of the placebo.

    Example:
        >>> toy = tc.studies.train_toy(tc.tasks.modular_addition(11), steps=1)
        >>> tc.studies.modular_study(toy.model, toy.task, train=toy.train).frequencies
        []

    References:
        Nanda et al. 2023 (arXiv 2301.05217) define the restricted and excluded losses, and
        Zhong et al. 2023 (arXiv 2306.17844) distance irrelevance, gradient symmetricity and
        circularity.
    """
    check_model(model)
    context = StudyContext(model, seed=seed)
    grid = OperandGrid(task, train)
    logit_count = get_logit_count(model)
    check_token_ids(
        grid.label_ids, logit_count, f"The task's list of answers, modulo {grid.modulus},"
    )
    job = context.build_job(task)
    evaluation = Evaluation(job, grid)
    grid.check_modulus(evaluation.predicted_ids, logit_count)
    table = _build_spectrum_table(evaluation)
    key_harmonics, measures = _find_key_harmonics(evaluation, table)
    neurons = evaluation.neurons
    del evaluation  # frees its cached logits
    symmetricity = estimate_gradient_symmetricity(context, grid)
    measures |= flatten_estimates({"gradient_symmetricity": symmetricity})
    measures["circularity"] = compute_circularity(embeddings(model, grid.label_ids).numpy())
    progress = _measure_checkpoints(model, job, grid, checkpoints, key_harmonics)
    return ModularStudy(
        table=table.assign(is_key=table["harmonic"].isin(key_harmonics)),
        frequencies=key_harmonics,
        measures=measures,
        neurons=neurons,
        steering=_steer_key_harmonics(context, grid, key_harmonics),
        progress=progress,
        modulus=grid.modulus,
        n_pairs=len(task),
        n_trained=None if grid.train_mask is None else int(grid.train_mask.sum()),
        source=job.prompts.get_model_fingerprint(),
    )


def _build_spectrum_table(evaluation: Evaluation) -> pd.DataFrame:
    """Tabulate each harmonic's power and its count of tuned neurons."""
    model = evaluation.job.model
    grid = evaluation.grid
    terms = Terms({"number": np.arange(grid.modulus)}, grid.periods, grid.modulus)
    harmonics = range(1, len(grid.periods) + 1)
    neurons = evaluation.neurons
    tuned_counts = neurons["harmonic"][neurons["share"] > TUNED_VARIANCE_FRACTION].value_counts()
    return pd.DataFrame(
        {
            "harmonic": harmonics,
            "period": grid.periods,
            "embedding": compute_power(terms, [embeddings(model, grid.label_ids).numpy()]),
            "unembedding": compute_power(terms, [unembeddings(model, grid.label_ids).numpy()]),
            "residual": grid.compute_answer_power(evaluation.residual_sums),
            "logits": evaluation.logit_power,
            "neurons": tuned_counts.reindex(harmonics, fill_value=0).to_numpy(dtype=int),
        }
    )


def _find_key_harmonics(
    evaluation: Evaluation, table: pd.DataFrame
) -> tuple[list[int], dict[str, float]]:
    """Return the key harmonics, and the model's measures with those harmonics and their control."""
    power = table.set_index("harmonic")["logits"]
    background_power = power.quantile(0.25, interpolation="lower")
    min_power = max(MIN_POWER_FRACTION, MIN_BACKGROUND_RATIO * background_power)
    key_harmonics = power[power >= min_power].sort_values(ascending=False).index.tolist()
    baseline = _collect_measures(evaluation, [], None)
    accuracy = baseline.get("test_accuracy", baseline["accuracy"])
    if not key_harmonics or accuracy < compute_accuracy_threshold(evaluation.grid.modulus):
        return [], baseline
    # The strongest of the other harmonics are the most conservative control.
    control_harmonics = power.drop(key_harmonics).nlargest(len(key_harmonics)).index.tolist()
    harmonic_sets = [key_harmonics, control_harmonics] if control_harmonics else [key_harmonics]
    scores, *controls = evaluation.ablate_harmonics(harmonic_sets)
    # A model that has only memorized can already have peaks, but does not depend on them.
    if scores.retained_fraction >= MAX_RETAINED_FRACTION:
        return [], baseline
    measures = _collect_measures(evaluation, key_harmonics, scores)
    for control in controls:
        measures["restricted_control"] = control.restricted_loss
        measures["excluded_control"] = control.excluded_loss
    return key_harmonics, measures


def _collect_measures(
    evaluation: Evaluation, key_harmonics: Sequence[int], scores: AblationScores | None
) -> dict[str, float]:
    """Return one model's scalar metrics. `scores` are those of ablating `key_harmonics`."""
    grid = evaluation.grid
    measures = grid.average_scores(evaluation.is_correct, evaluation.losses)
    if scores is not None:
        measures["restricted_loss"] = scores.restricted_loss
        measures["excluded_loss"] = scores.excluded_loss
        measures["key_power"] = float(evaluation.logit_power[np.array(key_harmonics) - 1].sum())
    return measures | {
        "distance_irrelevance": grid.compute_distance_irrelevance(evaluation.correct_logits),
        "tuned_neurons": int((evaluation.neurons["share"] > TUNED_VARIANCE_FRACTION).sum()),
    }


def _measure_checkpoints(
    model: Model, job: Job, grid: OperandGrid, checkpoints: Checkpoints, key_harmonics: list[int]
) -> pd.DataFrame | None:
    """Return a row of measures for each checkpoint, with one checkpoint in memory at a time."""
    rows = []
    for step, checkpoint in _enumerate_checkpoints(checkpoints):
        with use_checkpoint(model, checkpoint, f"Checkpoint {step}") as checkpoint_model:
            is_same_model = checkpoint_model is model
            checkpoint_job = job if is_same_model else Job.from_prompts(checkpoint_model, grid.task)
            evaluation = Evaluation(checkpoint_job, grid)
            scores = evaluation.ablate_harmonics([key_harmonics])[0] if key_harmonics else None
        rows.append({"step": step} | _collect_measures(evaluation, key_harmonics, scores))
        del checkpoint, checkpoint_model, checkpoint_job, evaluation  # before the next is loaded
    return pd.DataFrame(rows) if rows else None


def _enumerate_checkpoints(checkpoints: Checkpoints) -> Iterator[tuple[int, Checkpoint]]:
    """Yield (step, checkpoint) pairs. The step of a bare checkpoint is its index."""
    is_state_dict = isinstance(checkpoints, dict) and any(
        map(torch.is_tensor, checkpoints.values())
    )
    if is_state_dict or isinstance(checkpoints, torch.nn.Module):
        raise InvalidTypeError(
            "`checkpoints` must be an iterable of models or state dicts; got a single "
            f"{'state dict' if is_state_dict else 'model'}. Put it in a list."
        )
    index = 0  # `enumerate` would hold the previous checkpoint while the next is loaded
    for entry in checkpoints.items() if isinstance(checkpoints, Mapping) else checkpoints:
        yield entry if isinstance(entry, tuple) else (index, entry)
        index += 1  # noqa: SIM113
        del entry


def _steer_key_harmonics(
    context: StudyContext, grid: OperandGrid, key_harmonics: list[int]
) -> SteeringMatrix | None:
    """Steer at the last layer, on pairs held out from the probe and, if known, from training."""
    periods = [grid.modulus / harmonic for harmonic in key_harmonics]
    if not periods or not is_separable(range(grid.modulus), periods):
        return None
    pair_count = len(grid.answers)
    indices = np.arange(pair_count)
    candidates = indices if grid.test_mask is None else indices[grid.test_mask]
    steered_count = max(_STEERING_TRIAL_COUNT // grid.modulus, _MIN_STEERED_PAIRS)
    rng = context.create_rng()
    steered_indices = rng.permutation(candidates)[: min(steered_count, pair_count // 5)]
    probe_indices = rng.permutation(np.setdiff1d(indices, steered_indices))[:_MAX_PROBE_PAIRS]
    layer = context.resolve_layer(-1)
    with use_prompt_subset(probe_indices, pair_count):
        activations = context.record(grid.task.take(probe_indices), layer)[layer]
    origin = grid.task.cycle.origin if grid.task.cycle else 0
    probe = FourierProbe(periods).fit(activations, grid.answers[probe_indices] + origin)
    with use_prompt_subset(steered_indices, pair_count):
        steered_task = grid.task.take(steered_indices)
        return steering_matrix(context.model, steered_task, probe, layer=layer, seed=context.seed)
