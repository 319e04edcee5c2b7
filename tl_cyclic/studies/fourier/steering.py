"""Steer every prompt to every target, and score the model's answers."""

from collections.abc import Iterable, Mapping

import numpy as np

from tl_cyclic.edits import Site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Layers, Model, merge_layer_arguments
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import (
    StudyContext,
    infer_layer,
    infer_site,
)
from tl_cyclic.studies.targets import Targets, resolve_operand_targets
from tl_cyclic.tasks import ChatOption, Task

from .steering_evaluator import (
    SteeringConfig,
    SteeringEvaluator,
    SteeringMethod,
    SteeringTargets,
    Variable,
)
from .steering_result import SteeringMatrix


@attach_settings
def steering_matrix(
    model: Model,
    task: Task,
    probe: FourierProbe | Mapping[int, FourierProbe],
    *,
    layer: int | None = None,
    layers: Layers = None,
    site: Site | None = None,
    position: int | str = -1,
    variable: Variable | None = None,
    method: SteeringMethod = "pattern",
    strength: float | Iterable[float] = 1.0,
    beside: Mapping[SteeringMethod, float] | None = None,
    targets: Targets = None,
    held_out_only: bool = True,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> SteeringMatrix:
    """Steer each prompt to each target number with a Fourier probe, and score the answers.

    A placebo applies edits of the same norm in random directions. Every layer, method and strength
    resumes from one clean run. A probe with no readable period makes no edit, and the summary
    reports that.

    Args:
        model: A TransformerLens model.
        task: The prompts to steer and the labels to score.
        probe: A fitted `FourierProbe` or its pipeline. To steer several layers in turn, pass a
            mapping from layer to probe, and omit `layer`.
        layer: The layer to edit. A negative layer counts from the end. The default is the layer
            that the probe was fitted at.
        layers: Several layers to edit in turn, instead of `layer`. With a mapping, they select
            from its keys. A single probe is applied at each, which needs `probe.anywhere()`.
        site, position: The site and the single token to edit, which must match the probe's fit.
            The default site is a single probe's own, and otherwise "resid_post".
        variable: The number that the probe decodes: "total", "start" or "offset". When an operand
            is steered, a prompt's expected answer is that of the target plus its other operand.
            The default is the operand whose slot is `position` if the probe was fitted on that
            operand's values, and otherwise the total.
        method, strength: The arguments of `FourierEdit`. `strength` may have several values, and
            each gets a placebo.
        beside: A mapping from additional methods to their strengths.
        targets: The numbers to steer to, or a mapping from each to its label. The default is one
            number per answer, from the task's cycle or its `total` column.
        held_out_only: Whether to exclude the prompts that a probe was fitted on. Duplicate prompts
            always count once.
        seed: The seed of the placebo's directions.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> train, test = tc.tasks.weekday_sequence().split()
        >>> probe = tc.FourierProbe([7]).fit(tc.record(model, train, 9)[9], train.table["total"])
        >>> tc.steering_matrix(model, test.sample(2), probe).matrix().shape
        (7, 7)

    References:
        nnsight's tutorial Base-10 Arithmetic Behind Cyclic Reasoning.
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    layers = merge_layer_arguments(layer, layers)
    if isinstance(probe, Mapping) and layer is not None:
        raise InvalidValueError(
            f"Omit `layer` when `probe` is a mapping from layer to probe; got layer={layer!r}."
        )
    if isinstance(probe, Mapping):
        site = "resid_post" if site is None else site
    else:
        probe = resolve_estimator(probe, FourierProbe)
        site = infer_site(probe.provenance_, site)
    probes = _resolve_probes(context, probe, layers, site)
    job = context.build_scoring_job(task)
    configs = build_steering_configs(method, strength, beside)
    variable = variable or _infer_variable(task, position, probes.values())
    if variable == "total":
        steering_targets = SteeringTargets.from_totals(task, targets)
    else:
        training_values = np.hstack([layer_probe.values_ for layer_probe in probes.values()])
        values, expected = resolve_operand_targets(task, variable, targets, training_values)
        steering_targets = SteeringTargets(variable, values, expected, task.labels)
    evaluator = SteeringEvaluator(
        job,
        probes,
        steering_targets,
        configs,
        site=site,
        position=position,
        seed=seed,
        held_out_only=held_out_only,
    )
    return evaluator.evaluate()


def build_steering_configs(
    method: SteeringMethod,
    strength: float | Iterable[float],
    beside: Mapping[SteeringMethod, float] | None,
) -> list[SteeringConfig]:
    """List `method` at each strength, then the methods in `beside`, then the placebos."""
    beside = beside or {}
    if method in beside:
        raise InvalidValueError(
            f"`beside` must not contain the main method {method!r}; got beside={beside!r}."
        )
    strengths = dict.fromkeys(strength if isinstance(strength, Iterable) else [strength])
    if not strengths:
        raise InvalidValueError(f"`strength` must have at least one value; got {strength!r}.")
    return [
        *(SteeringConfig(method, value) for value in strengths),
        *(SteeringConfig(name, value) for name, value in beside.items()),
        *(SteeringConfig(method, value, is_placebo=True) for value in strengths),
    ]


def _resolve_probes(
    context: StudyContext,
    probe: FourierProbe | Mapping[int, FourierProbe],
    layers: Layers,
    site: Site,
) -> dict[int, FourierProbe]:
    """Return the probe for each 0-based layer, with any pipeline folded into it."""
    if not isinstance(probe, Mapping):
        if layers is None:
            layers = infer_layer(probe.provenance_, site)
        return dict.fromkeys(context.resolve_layers(layers), probe)
    probes = {
        context.resolve_layer(layer): resolve_estimator(estimator, FourierProbe)
        for layer, estimator in probe.items()
    }
    if len(probes) < len(probe):
        raise InvalidValueError(f"The keys of `probe` must be distinct layers; got {list(probe)}.")
    layers = context.resolve_layers(list(probes) if layers is None else layers)
    if not probes.keys() >= set(layers):
        raise InvalidValueError(
            f"`layers` must be among the keys of `probe`, {list(probes)}; got {layers}."
        )
    return {layer: probes[layer] for layer in layers}


def _infer_variable(task: Task, position: int | str, probes: Iterable[FourierProbe]) -> Variable:
    """Return the operand at `position` unless the totals match a probe's values better."""
    if position not in ("start", "offset") or not {position, "total"} <= set(task.table):
        return "total"
    operand_values = set(task.table[position])
    totals = set(task.table["total"])
    for probe in probes:
        training_values = set(probe.values_)
        if len(operand_values ^ training_values) > len(totals ^ training_values):
            return "total"
    return "start" if position == "start" else "offset"
