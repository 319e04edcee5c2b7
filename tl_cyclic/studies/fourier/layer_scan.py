"""Select the layer where features start to steer, and find where each period does."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import FourierEdit, Intervention, Site, restrict_probe, use_prompt_subset
from tl_cyclic.engine import InterventionOutput, Job, execute_job
from tl_cyclic.probes import FourierProbe, format_period, is_separable
from tl_cyclic.results import join_with_and
from tl_cyclic.spectral import Spectrum
from tl_cyclic.studies.scoring import StudyContext, select_near_best
from tl_cyclic.studies.targets import fit_probe
from tl_cyclic.tasks import Indices, Task

from .steering_evaluator import SteeringConfig, SteeringEvaluator, SteeringTargets
from .steering_result import MIN_STEERING_RATIO, SteeringMatrix

SCAN_STRENGTHS = (1, 2)
_MAX_SCANNED_LAYERS = 16
_MIN_STEERED_PROMPTS = 5
MIN_GAIN_FRACTION = 0.95  # of the best layer's gain over chance


def select_scanned_layers(
    spectrum: Spectrum, periods_by_layer: Mapping[int, list[float]], targets: Collection[int]
) -> list[int]:
    """Return at most 16 evenly spaced layers whose periods separate the `targets`.

    They start where a period is first present, unless that would leave none.
    """
    first_layer = min(spectrum.first_layers().values(), default=0)
    layers = sorted(
        layer
        for layer, periods in periods_by_layer.items()
        if periods and is_separable(targets, periods)
    )
    layers = [layer for layer in layers if layer >= first_layer] or layers
    indices = np.linspace(0, len(layers) - 1, min(len(layers), _MAX_SCANNED_LAYERS))
    return [layers[index] for index in indices.round().astype(int)]


def compute_steering_gain(runs: pd.DataFrame) -> pd.Series:
    """Return each run's target probability above chance, from 0 to 1. Breaking the model gets 0."""
    chance = 1 / runs["targets"]
    gain = (runs["probability"] - chance) / (1 - chance)
    return gain.clip(lower=0).where(~runs["breaks_model"], 0)


def select_steering_layer(gains: pd.Series) -> int:
    """Return the earliest layer in the index of `gains` that has 95% of the highest gain.

    Later layers inherit the features, and an edit of the last one acts directly on the logits.
    """
    return min(select_near_best(gains, (1 - MIN_GAIN_FRACTION) * gains.max()))


def fit_readable_probes(
    activations: Mapping[int, Float[Tensor, "prompt width"]],
    task: Task,
    periods_by_layer: Mapping[int, list[float]],
    targets: Collection[int],
) -> dict[int, FourierProbe]:
    """Fit a probe per layer to the totals of `task`, dropping unreadable periods and refitting.

    A layer is omitted if its remaining periods do not separate the `targets`.
    """
    probes = {}
    for layer, periods in periods_by_layer.items():
        while periods and is_separable(targets, periods):
            probe = fit_probe(activations[layer], task, periods)
            if probe.is_readable_.all():
                probes[layer] = probe
                break
            periods = probe.features_.periods[probe.is_readable_].tolist()
    return probes


@dataclass(frozen=True, eq=False)
class SampleSteerer:
    """The steering of samples of a task's prompts to each of its `targets`.

    A sample's size follows from a budget of trials, so a task with many targets gets fewer prompts.
    """

    context: StudyContext
    task: Task
    targets: Mapping[int, str]
    _: KW_ONLY
    site: Site = "resid_post"
    position: int | str = -1

    def get_max_prompts(self, trial_budget: int) -> int:
        """Return the number of prompts that `trial_budget` allows to be steered to every target."""
        return max(trial_budget // len(self.targets), _MIN_STEERED_PROMPTS)

    def steer(
        self,
        rows: Indices,
        trial_budget: int,
        probes: Mapping[int, FourierProbe],
        configs: Sequence[SteeringConfig],
    ) -> SteeringMatrix:
        """Steer a sample of `rows`. `trial_budget` is for one config, over all layers."""
        with self._open_sample(rows, trial_budget // len(probes)) as (job, targets):
            options: dict = {"site": self.site, "position": self.position}
            seed = self.context.seed
            return SteeringEvaluator(job, probes, targets, configs, seed=seed, **options).evaluate()

    def scan_single_periods(
        self, rows: Indices, probes: Mapping[int, FourierProbe], periods: Collection[float]
    ) -> pd.DataFrame:
        """Rewrite one of `periods` at a time, and return the `ratio` by `layer` and `period`.

        The ratio compares the probability of a target's answer under the edit to that target with
        its probability under the edits to all targets, as geometric means. It is 1 if the edit has
        no effect, or the same effect for every target.
        """
        values = np.array(list(self.targets))
        runs = []
        interventions: list[Intervention] = []
        for (layer, probe), period in product(probes.items(), periods):
            period_mask = probe.features_.periods == period
            if not period_mask.any():
                continue
            # Targets with the same phase share an edit.
            phases = np.exp(2j * np.pi * values / period).round(9)
            _, first_indices, edit_indices = np.unique(
                phases, return_index=True, return_inverse=True
            )
            runs.append((layer, period, len(interventions) + edit_indices))
            single_probe = restrict_probe(probe, period_mask)
            edits = (FourierEdit(single_probe, to=value) for value in values[first_indices])
            interventions += (
                Intervention(edit, layer, site=self.site, position=self.position) for edit in edits
            )

        log_probs = np.zeros((len(interventions), len(values)))
        with self._open_sample(rows, 0) as (job, targets):

            def add_scores(output: InterventionOutput) -> None:
                scores = output.log_probs.double().numpy()[:, targets.expected[:, 0]]
                np.add.at(log_probs, output.plan_indices, scores / len(job.prompts))

            job = job.with_interventions(interventions)
            execute_job(job, "Scanning periods", on_scores=add_scores)
        ratios = [
            (layer, period, np.exp(log_probs[plans].diagonal().mean() - log_probs[plans].mean()))
            for layer, period, plans in runs
        ]
        return pd.DataFrame(ratios, columns=["layer", "period", "ratio"])

    @contextmanager
    def _open_sample(
        self, rows: Indices, trial_budget: int
    ) -> Iterator[tuple[Job, SteeringTargets]]:
        """Yield the scoring job and the targets of a sample of `rows`."""
        max_prompts = self.get_max_prompts(trial_budget)
        rows = rows[self.task.take(rows).sample_rows(max_prompts, seed=self.context.seed)]
        sample = self.task.take(rows)
        with use_prompt_subset(rows, len(self.task)):
            job = self.context.build_scoring_job(sample)
            yield job, SteeringTargets.from_totals(sample, self.targets)


def tabulate_onsets(
    spectrum: Spectrum, period_scan: pd.DataFrame, periods: Sequence[float]
) -> pd.DataFrame:
    """Return the first layer at which each period is present, and the first at which it steers."""
    table = spectrum[spectrum.variables[0]].table
    steering_runs = period_scan[period_scan["ratio"] >= MIN_STEERING_RATIO]
    first_layers = {
        "first_present": table[table["present"]].groupby("period")["layer"].min(),
        "first_steers": steering_runs.groupby("period")["layer"].min(),
    }
    onsets = pd.DataFrame(first_layers).reindex(pd.Index(sorted(periods), name="period"))
    return onsets.astype("Int64").reset_index()


def describe_onsets(onsets: pd.DataFrame) -> str:
    """Describe a table of `tabulate_onsets`."""
    clauses = []
    groups = onsets.groupby(["first_present", "first_steers"], dropna=False)["period"]
    for (first_present, first_steers), periods in groups:
        presence = (
            "is undetected" if pd.isna(first_present) else f"appears at layer {first_present}"
        )
        steering = (
            "does not steer alone"
            if pd.isna(first_steers)
            else f"first steers at layer {first_steers}"
        )
        subject = "period" if len(periods) == 1 else "each of periods"
        clauses.append(
            f"{subject} {join_with_and(map(format_period, periods))} {presence} and {steering}"
        )
    text = "; ".join(clauses)
    return (
        f"{text[:1].upper()}{text[1:]}. A period steers if rewriting it alone doubles the target's "
        "probability."
    )
