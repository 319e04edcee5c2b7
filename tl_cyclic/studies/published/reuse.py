"""Test whether a model computes cycles with the Fourier features of addition."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tl_cyclic.activations import Activations
from tl_cyclic.edits import HookSite
from tl_cyclic.probes import FourierProbe
from tl_cyclic.studies.fourier import (
    SCAN_STRENGTHS,
    SteeringConfig,
    compute_steering_gain,
    fit_readable_probes,
    run_transfer,
    select_scanned_layers,
    select_steering_layer,
)
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.targets import (
    scan_periods,
    select_readable_periods,
)
from tl_cyclic.tasks import Task

from .cycle_prompts import CyclePrompts
from .reference import LONG_PERIODS, REFERENCE_DEPTH, REFERENCE_LAYER, STEERING_PERIODS
from .reuse_result import MIN_GAIN, FeatureReuse

_VALIDATION_TRIALS = 100  # prompts × targets, for each layer and strength
_TEST_TRIALS = 700  # prompts × targets, for each cycle


class _EditSelection(NamedTuple):
    """The selected edit, and the `scan` of the cycle `scanned_name` that selected it."""

    layer: int
    strength: float
    origins: dict[str, int]
    scanned_name: str
    scan: pd.DataFrame


def evaluate_reuse(
    context: StudyContext,
    source: Task,
    source_activations: Activations,
    cycles: Mapping[str, CyclePrompts],
    layer: int | None,
) -> FeatureReuse:
    """Fit probes on `source`, select a layer and a strength, and transfer them to each cycle.

    Args:
        context: The model and the seed.
        source, source_activations: An addition task, and its activations at every layer.
        cycles: The recorded prompts of each cycle, by name.
        layer: The 0-based layer to use, or None to select one on the validation prompts.
    """
    spectrum = scan_periods(
        source_activations, source.table["total"], source, LONG_PERIODS, context.seed
    )
    periods = {
        index: select_readable_periods(spectrum, index, STEERING_PERIODS)
        for index in (source_activations if layer is None else [layer])
    }
    targets = range(max(prompts.cycle.period for prompts in cycles.values()))
    periods = {index: periods[index] for index in select_scanned_layers(spectrum, periods, targets)}
    probes = fit_readable_probes(source_activations, source, periods, targets)
    cycle_r2 = {name: prompts.score_cycle_period() for name, prompts in cycles.items()}
    layer_scores = pd.concat(cycle_r2, names=["task"]).to_frame("cycle_r2")
    accuracies = {name: prompts.accuracy for name, prompts in cycles.items()}
    model_name = context.model.cfg.model_name
    if not probes:
        if layer is None:
            layer = context.model.cfg.n_layers * REFERENCE_LAYER // REFERENCE_DEPTH
        layer_scores = layer_scores.assign(coherence=np.nan, is_read=False).reset_index()
        return FeatureReuse(model_name, layer, spectrum, accuracies, layer_scores, None, None, {})

    layer, strength, origins, scanned_name, scan = _select_edit(context, cycles, probes)
    steerers = {name: cycles[name].build_steerer(context, origins[name]) for name in cycles}

    transfers = {
        name: run_transfer(
            context,
            probes[layer],
            prompts.task.take(prompts.test),
            HookSite(layer, "resid_post", -1),
            max_prompts=steerers[name].get_max_prompts(_TEST_TRIALS),
            origin=origins[name],
            strength=strength,
            activations=prompts.activations[layer][prompts.test].numpy(),
        )
        for name, prompts in cycles.items()
    }
    period_scan = steerers[scanned_name].scan_single_periods(
        cycles[scanned_name].validation, probes, probes[layer].features_.periods
    )
    return FeatureReuse(
        model_name,
        layer,
        spectrum,
        accuracies,
        _add_read_scores(layer_scores, context, cycles, probes),
        scan.assign(task=scanned_name),
        period_scan.assign(task=scanned_name),
        transfers,
    )


def _select_edit(
    context: StudyContext, cycles: Mapping[str, CyclePrompts], probes: Mapping[int, FourierProbe]
) -> _EditSelection:
    """Select the layer, the strength and each cycle's origin, on the validation prompts only."""
    validation_scores = {
        name: prompts.score_layers(context, probes, prompts.validation)
        for name, prompts in cycles.items()
    }
    candidates = {
        name: prompts.get_candidate_origins(probes, validation_scores[name])
        for name, prompts in cycles.items()
    }
    # Each layer costs a full steering matrix, so only the first solved cycle scans them all.
    first_name = max(cycles, key=lambda name: cycles[name].accuracy.is_able)
    origin, scan = _scan_origins(context, cycles[first_name], probes, candidates[first_name])
    layer, strength = _select_run(scan, validation_scores[first_name]["coherence"])
    candidates[first_name] = [origin]
    origins = {
        name: values[0]
        if len(values) == 1
        else _scan_origins(context, cycles[name], {layer: probes[layer]}, values)[0]
        for name, values in candidates.items()
    }
    return _EditSelection(layer, strength, origins, first_name, scan)


def _scan_origins(
    context: StudyContext,
    prompts: CyclePrompts,
    probes: Mapping[int, FourierProbe],
    origins: Sequence[int],
) -> tuple[int, pd.DataFrame]:
    """Steer the validation prompts at each layer, and return the best origin with its scores."""
    configs = [SteeringConfig("pattern", strength) for strength in SCAN_STRENGTHS]
    scans = {
        origin: prompts.build_steerer(context, origin)
        .steer(prompts.validation, _VALIDATION_TRIALS * len(probes), probes, configs)
        .table
        for origin in origins
    }
    origin = max(origins, key=lambda origin: compute_steering_gain(scans[origin]).max())
    return origin, scans[origin]


def _select_run(scan: pd.DataFrame, coherences: pd.Series) -> tuple[int, float]:
    """Return a layer and a strength, by steering or, if nothing steers, by coherence."""
    gains = scan.assign(gain=compute_steering_gain(scan))
    gains = gains.pivot_table("gain", index="layer", columns="strength")
    if gains.max(axis=None) < MIN_GAIN:
        return int(coherences.idxmax()), SCAN_STRENGTHS[0]
    strength = float(gains.max().idxmax())
    return select_steering_layer(gains[strength]), strength


def _add_read_scores(
    layer_scores: pd.DataFrame,
    context: StudyContext,
    cycles: Mapping[str, CyclePrompts],
    probes: Mapping[int, FourierProbe],
) -> pd.DataFrame:
    """Add how well the probes read each cycle's test prompts at each scanned layer."""
    scores = {
        name: prompts.score_layers(context, probes, prompts.test)
        for name, prompts in cycles.items()
    }
    table = layer_scores.join(pd.concat(scores, names=["task"]))
    return table.assign(is_read=table["is_read"].eq(True)).reset_index()
