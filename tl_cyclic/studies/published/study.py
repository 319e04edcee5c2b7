"""Run the protocols of nnsight's tutorial and of Feucht et al. (2026) on any model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic import plots
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Model
from tl_cyclic.probes import FourierProbe, format_periods
from tl_cyclic.results import Result, join_with_and, tabulate_verdicts
from tl_cyclic.settings import attach_settings
from tl_cyclic.spectral import Spectrum, sweep
from tl_cyclic.stats import estimate_proportion
from tl_cyclic.studies.fourier import SteeringMatrix, judge_accuracy, steering_matrix
from tl_cyclic.studies.scoring import Accuracy, StudyContext, solve_on_model_device
from tl_cyclic.studies.targets import fit_probe, get_totals, get_variables
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import has_single_digit_tokens

from .cycle_prompts import CyclePrompts, get_in_cycle_mask, get_wrap_mask
from .protocol_tasks import (
    DigitPlace,
    build_few_shot_hours,
    build_paper_tasks,
    build_tutorial_tasks,
)
from .reference import (
    HELD_OUT_SUFFIX,
    LONG_PERIODS,
    PUBLISHED_METRICS,
    REFERENCE_MODEL,
    SHORT_PERIODS,
    STEERING_PERIODS,
    Metric,
    build_r2_metrics,
)
from .reuse import evaluate_reuse
from .reuse_result import FeatureReuse, judge_reuse

Key = tuple[str, str]  # protocol, task

_SOURCE_KEY = ("tutorial", "sums to 200")
_CYCLE_KEYS = [("tutorial", "months"), ("tutorial", "weekdays"), ("two-shot", "hours")]
_DEFAULT_ORIGINS = {"months": 1, "weekdays": 1, "hours": 0}
_TUTORIAL_ALPHAS = np.geomspace(1e1, 1e6, 12)
_TRANSFER_PERIODS = {"months": STEERING_PERIODS, "weekdays": (2, 5, 10), "hours": STEERING_PERIODS}
_TRIALS_PER_METHOD = 300  # prompts × targets
_MIN_HOURS_PROMPTS = 100
_KEY_COLUMNS = ["protocol", "task", "measure"]
_TOP1 = "top-1 accuracy"


@dataclass(frozen=True, eq=False, repr=False)
class PublishedStudy(Result):
    """The result of `published_study`.

    Attributes:
        model_name, layer: The model and the 0-based layer that the protocols ran on.
        table: One row per `protocol`, `task` and `measure`, with the measured value in `yours`.
            `low` and `high` bound the 95% interval of an accuracy, and are otherwise NaN.
            `published` is the value that was published for `published_model` at its layer 18.
        accuracies, spectra, steering: Mappings from (protocol, task) to the results of `accuracy`,
            of `sweep`, and of steering where the protocol steers.
        reuse: The test of whether addition's features compute each cycle. Its `table` has the
            verdicts. It is None in a file of format 3 or earlier.
    """

    model_name: str
    layer: int
    table: pd.DataFrame
    accuracies: dict[Key, Accuracy]
    spectra: dict[Key, Spectrum]
    steering: dict[Key, SteeringMatrix]
    reuse: FeatureReuse | None

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the spectrum of the tutorial's months task."""
        return self.spectra["tutorial", "months"].plot(ax)

    def verdicts(self) -> pd.DataFrame:
        """Return whether each cycle uses base 10, and then whether the model solves each task."""
        verdicts = [judge_reuse(self.reuse, name) for _, name in _CYCLE_KEYS]
        verdicts += (
            judge_accuracy(f"{key[1]}: accuracy", self.accuracies[key])
            for key in (*_CYCLE_KEYS, _SOURCE_KEY)
            if key in self.accuracies
        )
        return tabulate_verdicts(verdicts)

    def findings(self) -> list[str]:
        """Return whether the cycles use base 10, the evidence, and each task's accuracy."""
        findings = self.reuse.findings() if self.reuse else []
        findings += map(self._describe_task, self.spectra)
        if self.reuse and self.accuracies[_SOURCE_KEY].task.cycle:
            findings.append(
                "The model writes single digits, so each sum is asked for its units digit, and "
                "read at the token before that digit."
            )
        return findings

    def summary(self) -> str:
        return "\n".join(self.findings())

    def _describe_task(self, key: Key) -> str:
        """Describe a task's accuracy, its detected periods, and any edit that breaks the model."""
        protocol, name = key
        accuracy = self.accuracies[key]
        details = []
        for row in self.table.to_dict("records"):
            if (row.get("protocol"), row.get("task")) != key or _TOP1 not in row["measure"]:
                continue
            text = f"{row['measure'].removeprefix(_TOP1 + ', ')} {row['yours']:.1%}"
            if pd.notna(row.get("published")):
                text += f" (published for {REFERENCE_MODEL}: {row['published']:.1%})"
            details.append(text)
        if not accuracy.is_able:
            details.append("the model cannot do this task well")
        spectrum = self.spectra[key]
        periods = format_periods(spectrum.strongest())
        periods = periods or spectrum.finding().removeprefix("present: ")
        text = (
            f"{name.capitalize()} ({protocol}): {'; '.join(details)}. Periods of the total at "
            f"layer {self.layer}: {periods}."
        )
        if key in self.steering:
            methods = self.steering[key].table.query("breaks_model")["method"]
            if len(methods):
                text += f" Steering with {join_with_and(methods)} breaks the model."
        return text


@attach_settings
@solve_on_model_device
def published_study(
    model: Model, *, layer: int | None = None, max_prompts: int = 10_000, seed: int = 0
) -> PublishedStudy:
    """Test whether a model computes months, weekdays and hours with addition's base-10 features.

    The study also runs the published protocols, and lists their figures beside the model's.

    Args:
        model: A TransformerLens model.
        layer: The layer to read and edit. A negative layer counts from the end. The default is the
            earliest at which probes from addition steer validation prompts well.
        max_prompts: The maximum number of prompts per task. The default keeps them all.
        seed: The seed of the samples, the folds and the random controls.

    Example:
        >>> study = tc.studies.published_study(model, layer=-1, max_prompts=16)
        >>> study.layer, study.reuse.table["verdict"].tolist()
        (11, ['not solved', 'not solved', 'not solved'])

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
        nnsight's tutorial Base-10 Arithmetic Behind Cyclic Reasoning.
    """
    context = StudyContext(model, seed=seed)
    reject_per_prompt_edits(model, "`published_study` builds its own prompts")
    layer = None if layer is None else context.resolve_layer(layer)
    # A model that writes single digits computes the units digit at the token before it.
    place: DigitPlace = "units" if has_single_digit_tokens(model) else None
    protocols = {
        "tutorial": build_tutorial_tasks(seed, place),
        "paper": build_paper_tasks(place),
        "two-shot": {"hours": build_few_shot_hours()},
    }
    all_tasks = {
        (protocol, name): _sample_task(task, name, max_prompts, seed)
        for protocol, protocol_tasks in protocols.items()
        for name, task in protocol_tasks.items()
    }
    recordings = {
        key: context.score_and_record(all_tasks[key], None) for key in (_SOURCE_KEY, *_CYCLE_KEYS)
    }
    cycles = {
        name: CyclePrompts.from_recording(*recordings[protocol, name], _DEFAULT_ORIGINS[name], seed)
        for protocol, name in _CYCLE_KEYS
    }
    source_accuracy, source_activations = recordings[_SOURCE_KEY]
    reuse = evaluate_reuse(context, source_accuracy.task, source_activations, cycles, layer)
    layer = reuse.layer

    accuracies = {}
    activations = {}
    spectra = {}
    metrics: list[Metric] = []
    for key, task in all_tasks.items():
        protocol, name = key
        accuracies[key], recorded = recordings.get(key) or context.score_and_record(task, layer)
        activations[key] = recorded[layer]
        max_period = 150 if protocol == "paper" or key == _SOURCE_KEY else 24
        spectra[key] = sweep(
            {layer: activations[key]},
            get_variables(task),
            range(2, max_period + 1),
            search=True,
            cycle=task.period,
            seed=seed,
        )
        metrics += _compute_accuracy_metrics(key, accuracies[key])
        if protocol == "tutorial":
            metrics += _compute_tutorial_r2(name, task, activations[key], seed)
        elif protocol == "paper":
            r2 = spectra[key].r2.loc[layer, list(LONG_PERIODS)]
            metrics += build_r2_metrics(*key, LONG_PERIODS, r2)
    steering, steering_metrics = _steer_protocols(context, accuracies, activations, layer)

    published = pd.DataFrame(
        [metric[:4] for metric in PUBLISHED_METRICS], columns=[*_KEY_COLUMNS, "published"]
    )
    table = pd.DataFrame(
        metrics + steering_metrics, columns=[*_KEY_COLUMNS, "yours", "low", "high"]
    )
    table = table.merge(published.assign(published_model=REFERENCE_MODEL), how="left")
    return PublishedStudy(model.cfg.model_name, layer, table, accuracies, spectra, steering, reuse)


def _sample_task(task: Task, name: str, max_prompts: int, seed: int) -> Task:
    """Sample a task. Hours get a quarter of the prompts, since each costs four times the tokens."""
    if name == "hours":
        max_prompts = max(max_prompts // 4, min(max_prompts, _MIN_HOURS_PROMPTS))
    return task.sample(max_prompts, seed=seed)


def _compute_accuracy_metrics(key: Key, accuracy: Accuracy) -> list[Metric]:
    """Return top-1 accuracy as the protocol reports it, and by whether the sum wraps."""
    protocol, name = key
    task = accuracy.task
    table = accuracy.table
    if name not in _DEFAULT_ORIGINS or task.cycle is None:
        return [(*key, _TOP1, *accuracy.estimate("top1"))]
    is_in_cycle = get_in_cycle_mask(task, task.cycle)
    is_wrapped = get_wrap_mask(task, task.cycle)
    subsets = {
        "": table[is_in_cycle] if protocol == "paper" else table,
        ", sum does not wrap": table[is_in_cycle & ~is_wrapped],
        ", sum wraps": table[is_in_cycle & is_wrapped],
        ", offset beyond one cycle": table[~is_in_cycle],
    }
    return [
        (*key, _TOP1 + suffix, *estimate_proportion(rows["top1"], rows["prompt"]))
        for suffix, rows in subsets.items()
        if len(rows)
    ]


def _steer_protocols(
    context: StudyContext,
    accuracies: Mapping[Key, Accuracy],
    activations: Mapping[Key, Float[Tensor, "prompt width"]],
    layer: int,
) -> tuple[dict[Key, SteeringMatrix], list[Metric]]:
    """Steer as the tutorial and the paper do, and return the matrices and their metrics."""
    steer = partial(steering_matrix, context.model, layer=layer, seed=context.seed)
    months = accuracies["tutorial", "months"].task
    probe = FourierProbe((2, 5, 10, 20), [1e3])
    probe.fit(activations["tutorial", "months"], get_totals(months))
    probe.is_readable_[:] = True  # The protocols steer with fixed periods, readable or not.
    steering = {}
    steering["tutorial", "months"] = steer(
        months.sample(12, seed=context.seed),
        probe,
        method="unit_readout",
        strength=10,
        beside={"pattern": 1},
        held_out_only=False,
    )
    metrics = []
    addition = accuracies["paper", "addition"].task
    for name, periods in _TRANSFER_PERIODS.items():
        key = ("paper", name)
        task = accuracies[key].task
        probe = fit_probe(activations["paper", "addition"], addition, periods)
        probe.is_readable_[:] = True
        r2 = probe.features_.compute_r2(get_totals(task), probe.transform(activations[key].numpy()))
        metrics += build_r2_metrics(*key, periods, r2, ", probes from addition")
        sample = task.sample(_TRIALS_PER_METHOD // len(task.labels), seed=context.seed)
        steering[key] = steer(sample, probe, beside={"readout": 10})
    metrics += [
        (*key, f"{run['method']} steering, {column}", run[column], *_get_bounds(run, column))
        for key, matrix in steering.items()
        for run in matrix.table.to_dict("records")
        for column in ("ratio", "rows", "top1", "mass")
    ]
    return steering, metrics


def _get_bounds(run: Mapping[str, float], column: str) -> tuple[float, float]:
    """Return the interval of a steering table's `column`, or NaN if it has none."""
    return run.get(f"{column}_low", np.nan), run.get(f"{column}_high", np.nan)


def _compute_tutorial_r2(
    name: str, task: Task, activations: Float[Tensor, "prompt width"], seed: int
) -> list[Metric]:
    """Return the best out-of-fold R² of twelve alphas. The tutorial selects on test folds."""
    totals = get_totals(task)

    def compute_best_r2(periods: Iterable[float], groups: pd.Series | None = None) -> pd.Series:
        scores = [
            sweep(
                activations,
                totals,
                periods,
                groups=groups,
                alphas=alpha,
                n_permutations=0,
                seed=seed,
            ).r2
            for alpha in _TUTORIAL_ALPHAS
        ]
        return pd.concat(scores).max()

    periods = LONG_PERIODS if name == "sums to 200" else SHORT_PERIODS
    metrics = build_r2_metrics("tutorial", name, periods, compute_best_r2(periods))
    if name == "months":
        r2 = compute_best_r2((5, 10), task.table["offset"])
        metrics += build_r2_metrics("tutorial", name, (5, 10), r2, HELD_OUT_SUFFIX)
    return metrics
