"""Test whether one task's Fourier features are read in another, steer it, and are needed."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float

from tl_cyclic.activations import Recording
from tl_cyclic.edits import HookSite, Site, use_prompt_subset
from tl_cyclic.engine import CachedPrefill
from tl_cyclic.errors import InsufficientPeriodsError, InvalidValueError
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Layers, Model, merge_layer_arguments
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe, check_separable
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import (
    StudyContext,
    Trials,
    infer_layer,
    infer_site,
    solve_on_model_device,
)
from tl_cyclic.studies.targets import (
    fit_probe,
    get_fallback_periods,
    get_totals,
    resolve_target_labels,
    scan_periods,
    select_periods,
)
from tl_cyclic.tasks import ChatOption, Indices, Task
from tl_cyclic.tokenization import check_one_token

from .readouts import estimate_shift, score_readouts
from .removal import build_removals, tabulate_removals
from .steering import build_steering_configs
from .steering_evaluator import SteeringEvaluator, SteeringMethod, SteeringTargets
from .transfer_result import Transfer

Origin = int | Literal["estimate"] | None

_CALIBRATION_FRACTION = 0.3  # of the prompts, for origin="estimate"


@attach_settings
@solve_on_model_device
def transfer(
    model: Model,
    probe: FourierProbe | Task,
    task: Task,
    *,
    layer: int | None = None,
    layers: Layers = None,
    site: Site | None = None,
    position: int | str = -1,
    periods: Sequence[float] | None = None,
    origin: Origin = None,
    strength: float = 1.0,
    beside: Mapping[SteeringMethod, float] | None = None,
    max_prompts: int = 100,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Transfer:
    """Decode and steer a task's `total` with a probe from another task, and remove its planes.

    Args:
        model: A TransformerLens model.
        probe: A fitted probe or pipeline, or a source task to fit one on.
        task: The task to decode and steer. It needs a `total` column.
        layer: The layer to read and edit. A negative layer counts from the end. The default is the
            layer that the probe was fitted at. It is required if `probe` is a task.
        layers: An alternative to `layer`. It must contain exactly one layer.
        site, position: The site and the single token to read and edit. The default site is a fitted
            probe's own, and otherwise "resid_post".
        periods: The periods of the new probe, if `probe` is a task. The default is those that are
            detected in that task at `layer`.
        origin: The number that the model assigns to the cycle's first label, by default the cycle's
            `origin`. Without a cycle, it is added to each total. "estimate" finds the integer that
            best aligns the phases on 30% of the prompts, which are then excluded.
        strength: The strength of the `FourierEdit`.
        beside: A mapping from additional methods of `FourierEdit` to their strengths.
        max_prompts: The maximum number of prompts to edit. All prompts are decoded.
        seed: The seed of the samples, the folds and the random controls.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> first, second = tc.tasks.weekday_sequence().split(by="template")
        >>> result = tc.transfer(model, first, second, layer=9, periods=[7], max_prompts=2)
        >>> result.steering.n_prompts
        2

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    layers = merge_layer_arguments(layer, layers)
    if isinstance(probe, Task):
        probe = context.apply_chat_template(probe)
        site = "resid_post" if site is None else site
        if layers is None:
            raise InvalidValueError("`layer` is required when `probe` is a task; got layer=None.")
    else:
        probe = resolve_estimator(probe, FourierProbe)
        site = infer_site(probe.provenance_, site)
        if layers is None:
            layers = infer_layer(probe.provenance_, site)
    layers = context.resolve_layers(layers)
    if len(layers) > 1:
        raise InvalidValueError(
            f"`transfer` takes exactly one layer; got layers={layers}. Call it once per layer."
        )
    return run_transfer(
        context,
        probe,
        task,
        HookSite(layers[0], site, position),
        periods=periods,
        origin=origin,
        strength=strength,
        beside=beside,
        max_prompts=max_prompts,
    )


def run_transfer(
    context: StudyContext,
    probe: FourierProbe | Task,
    task: Task,
    hook_site: HookSite,
    *,
    max_prompts: int,
    periods: Sequence[float] | None = None,
    origin: Origin = None,
    strength: float = 1.0,
    beside: Mapping[SteeringMethod, float] | None = None,
    activations: Float[np.ndarray, "prompt width"] | None = None,
) -> Transfer:
    """Run `transfer` at a 0-based layer, on tasks that already have any chat template applied.

    `activations` are those of `task`, if they are already recorded and `origin` is not estimated.
    """
    if origin != "estimate" and not isinstance(origin, int | np.integer | None):
        raise InvalidValueError(f"`origin` must be an integer, 'estimate' or None; got {origin!r}.")
    target_labels = resolve_target_labels(task)
    get_totals(task)  # Reject a task without totals before the model runs.
    check_one_token(hook_site.position, "A probe")
    if isinstance(probe, Task):
        reject_per_prompt_edits(context.model, "`probe` is a second task")
        if periods is not None:
            check_separable(target_labels, periods)
        source_activations = _record_rows(context, probe, hook_site)
        if periods is None:
            periods = _detect_periods(source_activations, probe, task, target_labels, context.seed)
            if not periods:
                raise InsufficientPeriodsError(
                    f"No period was detected in the source task at layer {hook_site.layer}."
                )
        probe = fit_probe(source_activations, probe, periods)
    elif periods is not None:
        raise InvalidValueError(
            f"`periods` must be None when `probe` is already fitted; got periods={periods!r}."
        )
    task = context.resolve_leading_space(task)

    prompt_count = len(task)
    caller_indices = np.arange(prompt_count)
    task_origin = task.cycle.origin if task.cycle else 0
    if origin == "estimate":
        caller_indices, calibration_indices = task.split_rows(
            _CALIBRATION_FRACTION, seed=context.seed
        )
        calibration = task.take(calibration_indices)
        task = task.take(caller_indices)
        with use_prompt_subset(calibration_indices, prompt_count):
            calibration_activations = _record_rows(context, calibration, hook_site)
        shift = estimate_shift(probe, calibration_activations, get_totals(calibration))
    else:
        shift = 0 if origin is None else int(origin) - task_origin

    shifted_labels = {total + shift: label for total, label in target_labels.items()}
    with use_prompt_subset(caller_indices, prompt_count), torch.no_grad():
        job = context.build_scoring_job(task).with_cached_sites(hook_site.layer, hook_site.site)
        evaluator = SteeringEvaluator(
            job,
            {hook_site.layer: probe},
            SteeringTargets.from_totals(task, shifted_labels),
            build_steering_configs("pattern", strength, beside),
            site=hook_site.site,
            position=hook_site.position,
            seed=context.seed,
        )
        prefill, edited_rows, activations = _prefill_sample(
            context, evaluator, task, hook_site, max_prompts, activations
        )
        evaluator.add(*prefill.run_interventions(evaluator.job, edited_rows))
        rows = evaluator.held_out.get_row_indices()
        interventions, removals = build_removals(
            probe, activations[rows], hook_site, context.create_rng()
        )
        trials = Trials(job.with_interventions(interventions), task.answer_indices)
        trials.add(*prefill.run_interventions(trials.job, edited_rows))
    return Transfer(
        score_readouts(probe, activations[rows], task.take(rows), shift, context.create_rng()),
        int(task_origin + shift),
        hook_site.layer,
        task,
        probe,
        evaluator.build_result(edited_rows),
        tabulate_removals(removals, trials, edited_rows),
    )


def _prefill_sample(
    context: StudyContext,
    evaluator: SteeringEvaluator,
    task: Task,
    hook_site: HookSite,
    max_prompts: int,
    activations: Float[np.ndarray, "prompt width"] | None,
) -> tuple[CachedPrefill, Indices, Float[np.ndarray, "prompt width"]]:
    """Return the clean run of a held-out sample, its rows, and the activations of `task`.

    Steering, removal and decoding share this run, so only the other held-out prompts are recorded.
    """
    held_out = evaluator.held_out

    def sample_rows() -> Indices:
        rows = held_out.get_row_indices()
        return rows[task.take(rows).sample_rows(max_prompts, seed=context.seed)]

    rows = held_out.get_row_indices()
    sample = sample_rows()
    prefill = CachedPrefill(evaluator.job, sample)
    if activations is None:
        recording = Recording(evaluator.job)
        prefill.read_activations(evaluator.job, recording.add)
        activations = recording.layers[hook_site.layer].numpy()
        remaining_rows = np.setdiff1d(rows, sample)
        if remaining_rows.size:
            with use_prompt_subset(remaining_rows, len(task)):
                remaining = task.take(remaining_rows)
                activations[remaining_rows] = _record_rows(context, remaining, hook_site)
    held_out.exclude_training_rows(rows, {hook_site.layer: torch.from_numpy(activations[rows])})
    if not held_out.selected_mask[sample].all():  # only a probe without its prompts' hashes
        sample = sample_rows()
        prefill = CachedPrefill(evaluator.job, sample)
    return prefill, sample, activations


def _record_rows(
    context: StudyContext, task: Task, hook_site: HookSite
) -> Float[np.ndarray, "prompt width"]:
    activations = context.record(task, hook_site.layer, hook_site.site, hook_site.position)
    return activations[hook_site.layer].numpy()


def _detect_periods(
    activations: Float[np.ndarray, "prompt width"],
    source_task: Task,
    target_task: Task,
    targets: Collection[int],
    seed: int,
) -> list[float]:
    """Return the source task's periods, plus a magnitude period if `targets` need one."""
    fallback_periods = get_fallback_periods(target_task, targets)[-1:]
    totals = get_totals(source_task)
    spectrum = scan_periods(activations, totals, source_task, fallback_periods, seed)
    return select_periods(spectrum, 0, fallback_periods, [targets])
