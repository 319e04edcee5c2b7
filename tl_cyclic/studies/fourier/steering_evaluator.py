"""Run the trials of a steering matrix, and aggregate them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int

from tl_cyclic.edits import Edit, FourierEdit, Intervention, Placebo, Position, Site
from tl_cyclic.engine import InterventionOutput, Job, PrefillOutput
from tl_cyclic.probes import FourierProbe, check_separable
from tl_cyclic.stats import estimate_mean, estimate_proportion
from tl_cyclic.studies.scoring import (
    HeldOutFilter,
    Trials,
)
from tl_cyclic.studies.targets import Targets, resolve_target_labels
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import check_one_token

from .steering_result import PLACEBO, RUN_COLUMNS, SteeringMatrix, is_model_broken

SteeringMethod = Literal["pattern", "readout", "unit_readout"]
Variable = Literal["total", "start", "offset"]


class SteeringConfig(NamedTuple):
    """A method and a strength of `FourierEdit`, or the placebo of that edit."""

    method: SteeringMethod
    strength: float
    is_placebo: bool = False

    def build_edit(self, probe: FourierProbe, target: int, seed: int) -> Edit:
        """Build the edit to `target`, or the identity if `probe` has no readable period."""
        if not probe.is_readable_.any():  # common in the early layers of a scan
            return torch.clone
        edit = FourierEdit(probe, to=target, strength=self.strength, method=self.method)
        return Placebo(edit, seed) if self.is_placebo else edit


class SteeringTargets(NamedTuple):
    """The target `values` of a variable, and the index in `labels` that each trial expects."""

    variable: Variable
    values: list[int]
    expected: Int[np.ndarray, "target #prompt"]
    labels: Sequence[str]

    @classmethod
    def from_totals(cls, task: Task, targets: Targets) -> SteeringTargets:
        """Resolve targets of the total, whose expected label is the same for every prompt."""
        target_labels = resolve_target_labels(task, targets)
        label_indices = np.array([task.labels.index(label) for label in target_labels.values()])
        return cls("total", list(target_labels), label_indices[:, None], task.labels)


class SteeringEvaluator(Trials):
    """The trials of a scoring job under every config, layer and target.

    A run is one config at one layer. The job has one intervention per run and target, followed by
    the unedited model.

    Attributes:
        held_out: The filter that selects the prompts to score.
    """

    def __init__(
        self,
        job: Job,
        probes: Mapping[int, FourierProbe],
        targets: SteeringTargets,
        configs: Sequence[SteeringConfig],
        *,
        site: Site,
        position: Position,
        seed: int,
        held_out_only: bool = True,
    ) -> None:
        check_one_token(position, "Steering")
        self.targets = targets
        self.runs = list(product(configs, probes))
        self.held_out = HeldOutFilter(job.prompts, probes, held_out_only)
        target_count = len(targets.values)
        interventions = (
            Intervention(
                config.build_edit(probes[layer], target, seed * target_count + target_index),
                layer,
                site=site,
                position=position,
            )
            for config, layer in self.runs
            for target_index, target in enumerate(targets.values)
        )
        job = job.with_recording(probes.keys(), site, position)
        job = job.with_interventions([*interventions, None])
        for probe in probes.values():
            check_separable(targets.values, probe.features_.periods)
        super().__init__(
            job, np.resize(targets.expected, (len(job.plans), targets.expected.shape[1]))
        )
        # Normalized probabilities summed over prompts: of each label, and of each target's label.
        self._label_sums = np.zeros((len(job.plans), len(targets.labels)))
        self._target_sums = np.zeros((len(job.plans), target_count))

    def add(self, *outputs: InterventionOutput) -> None:
        """Store each batch, and add its held-out trials to the sums over prompts."""
        super().add(*outputs)
        for output in outputs:
            is_selected = self.held_out.selected_mask[output.prompt_indices]
            plan_indices = output.plan_indices[is_selected]
            prompt_indices = output.prompt_indices[is_selected]
            probabilities = output.log_probs.double().softmax(dim=-1).numpy()[is_selected]
            label_indices = self.expected[: len(self.targets.values), prompt_indices].T
            target_probabilities = np.take_along_axis(probabilities, label_indices, axis=1)
            np.add.at(self._label_sums, plan_indices, probabilities)
            np.add.at(self._target_sums, plan_indices, target_probabilities)

    def evaluate(self) -> SteeringMatrix:
        """Run the trials of the selected prompts, and aggregate them."""

        def exclude_training_rows(prefill: PrefillOutput) -> None:
            prompt_indices = np.array(prefill.prompt_indices)
            self.held_out.exclude_training_rows(prompt_indices, prefill.activations)

        self.run("Steering", on_clean=exclude_training_rows, only=self.held_out.get_row_indices())
        return self.build_result(self.held_out.get_row_indices())

    def build_result(self, rows: Int[np.ndarray, " selected"]) -> SteeringMatrix:
        """Aggregate the trials of `rows`, which are the selected prompts that were added."""
        targets = self.targets
        target_count = len(targets.values)
        shape = (len(self.runs), target_count, -1)

        def average_targets(scores: np.ndarray) -> Float[np.ndarray, "run prompt"]:
            return scores[:-1, rows].reshape(shape).mean(axis=1)

        label_matrices = self._label_sums[:-1].reshape(shape) / len(rows)
        target_matrices = self._target_sums[:-1].reshape(shape) / len(rows)
        if targets.variable == "total":
            matrices = label_matrices
            diagonal = self.expected[:target_count, 0]
        else:
            matrices = target_matrices
            diagonal = np.arange(target_count)
        is_off_diagonal = diagonal[:, None] != np.arange(matrices.shape[2])
        probabilities = average_targets(self.normalized_probability)
        mass = average_targets(self.mass).mean(axis=1)
        clean_mass = self.mass[-1, rows].mean()
        table = pd.DataFrame(
            {
                "method": [
                    PLACEBO if config.is_placebo else config.method for config, _ in self.runs
                ],
                "layer": [layer for _, layer in self.runs],
                "strength": [float(config.strength) for config, _ in self.runs],
                **_estimate_probabilities(probabilities),
                "ratio": matrices[:, is_off_diagonal].mean(axis=1),
                "rows": (matrices.argmax(axis=2) == diagonal).sum(axis=1),
                "targets": target_count,
                **_estimate_top1(self.top1[:-1, rows].reshape(shape)),
                "mass": mass,
                "clean_mass": clean_mass,
                "breaks_model": is_model_broken(mass, clean_mass),
                "shift": average_targets(self.shift).mean(axis=1),
            }
        )
        # Unlike NumPy, pandas divides by zero without a warning.
        table["ratio"] = table["probability"] / table["ratio"]

        def build_cells(answers: Iterable, means: np.ndarray) -> pd.DataFrame:
            grid = pd.DataFrame(product(targets.values, answers), columns=["target", "answer"])
            return table[RUN_COLUMNS].merge(grid, how="cross").assign(probability=means.ravel())

        is_total = targets.variable == "total"
        return SteeringMatrix(
            table=table,
            cells=build_cells(targets.labels, label_matrices),
            n_prompts=len(rows),
            n_left_out=self.held_out.excluded_count,
            is_held_out=self.held_out.is_certain,
            source=self.job.prompts.get_model_fingerprint(self.job.last_recorded_hook.site),
            variable=targets.variable,
            operand_cells=None if is_total else build_cells(targets.values, target_matrices),
        )


def _estimate_probabilities(scores: Float[np.ndarray, "run prompt"]) -> dict[str, np.ndarray]:
    """Return the columns of the mean over prompts and its interval."""
    mean, low, high = np.clip(estimate_mean(scores.T), 0, 1)
    return {"probability": mean, "probability_low": low, "probability_high": high}


def _estimate_top1(is_top1: Bool[np.ndarray, "run target prompt"]) -> dict[str, np.ndarray]:
    """Return the columns of the rate and its interval. The trials of one prompt are correlated."""
    prompt_indices = np.indices(is_top1.shape[1:])[1].ravel()
    mean, low, high = np.transpose(
        [estimate_proportion(run.ravel(), prompt_indices) for run in is_top1]
    )
    return {"top1": mean, "top1_low": low, "top1_high": high}
