"""Fit manifolds to the unedited run of a task, and score paths against it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from tl_cyclic.activations import Activations
from tl_cyclic.edits import (
    LINEAR_METHODS,
    ActivationMatrix,
    ManifoldMethod,
)
from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.probes import variance_explained
from tl_cyclic.tasks import Indices, Task

from .folds import get_cycle
from .path_scores import BehaviorManifold, PathLogProbs, compute_mean_curves, score_paths
from .result import Walk, get_subset_masks

_VALIDATION_FRACTION = 1 / 3
_GROUP_COLUMNS = ("answer", "start", "template")

Run = tuple[int, ManifoldMethod]  # layer, method


def fit_manifold(
    task: Task,
    activations: ActivationMatrix,
    cycle_indices: Indices,
    rows: Indices,
    n_components: int | None,
) -> CyclicManifold:
    """Fit a manifold in the order of the task's cycle to `rows` of `activations`."""
    cycle = get_cycle(task)
    labels = np.array(cycle.labels)[cycle_indices[rows]]
    groups = task.table.filter(_GROUP_COLUMNS).iloc[rows]
    manifold = CyclicManifold(labels=cycle.labels, n_components=n_components, closed=cycle.wraps)
    return manifold.fit(activations[rows], labels, groups)


@dataclass(frozen=True, eq=False)
class CleanBaseline:
    """The unedited run of a task, which manifolds are fitted to and paths are scored against."""

    task: Task
    activations: Activations
    log_probs: Float[np.ndarray, "prompt label"]
    cycle_indices: Indices
    n_components: int | None

    def fit_manifold(self, layer: int, rows: Indices) -> CyclicManifold:
        """Fit a manifold to the activations of `rows` at `layer`."""
        activations = self.activations[layer]
        return fit_manifold(self.task, activations, self.cycle_indices, rows, self.n_components)

    def score_runs(
        self,
        runs: dict[Run, PathLogProbs],
        walked_rows: Indices,
        by: int,
        rng: np.random.Generator,
    ) -> Walk:
        """Build the result from each run's log-probabilities. `rng` draws the validation set."""
        cycle = get_cycle(self.task)
        answers = self.task.answer_indices[walked_rows]
        masks = get_subset_masks(self.task)
        is_train = masks["all"]
        behaviors = {subset: self._fit_behavior(mask) for subset, mask in masks.items()}
        paths = {}
        curves = {}
        for run, log_probs in runs.items():
            energy = np.full(len(walked_rows), np.nan)
            for subset in ("all", "test_only"):
                behavior = behaviors[subset]
                path_mask = masks[subset][walked_rows]
                if behavior and path_mask.any():
                    energy[path_mask] = behavior.compute_energy(log_probs[path_mask])
            scores = score_paths(log_probs, answers, by, cycle.wraps)
            paths[run] = scores.assign(energy=energy).set_index(walked_rows)
            curves[run] = compute_mean_curves(log_probs, answers, cycle.wraps)

        isometries = [
            (layer, method, subset, isometry)
            for subset, mask in masks.items()
            if mask[walked_rows].any()
            for (layer, method), isometry in self._compute_isometries(runs, mask, behaviors[subset])
        ]
        train_rows = np.flatnonzero(is_train)
        manifolds = {layer: self.fit_manifold(layer, train_rows) for layer in self.activations}
        shapes = [self._measure_shape(layer, manifold) for layer, manifold in manifolds.items()]
        shuffled_rows = rng.permutation(walked_rows[is_train[walked_rows]])
        validation_count = 0
        if len(manifolds) > 1:
            validation_count = round(_VALIDATION_FRACTION * len(shuffled_rows))
        path_table = pd.concat(paths, names=["layer", "method", "prompt"]).reset_index()
        path_table["chooses"] = path_table["prompt"].isin(shuffled_rows[:validation_count])
        task_table = self.task.table.assign(label=np.array(cycle.labels)[self.cycle_indices])
        return Walk(
            paths=path_table,
            isometries=pd.DataFrame(isometries, columns=["layer", "method", "prompts", "isometry"]),
            curves=pd.concat(curves, names=["layer", "method"]).droplevel(-1).reset_index(),
            shapes=pd.DataFrame(shapes),
            manifolds=manifolds,
            by=by,
            task=Task(task_table, cycle=cycle),
            activations=self.activations,
            placebo=None,
            shuffled_paths=pd.DataFrame(columns=["prompt", "order", "jumps"], dtype=int),
        )

    def _fit_behavior(self, mask: Bool[np.ndarray, " prompt"]) -> BehaviorManifold | None:
        """Fit a curve to the outputs on `mask`, or return None if those prompts lack a label."""
        answers = self.task.answer_indices
        index_arrays = (answers[mask], self.cycle_indices[mask], self.cycle_indices)
        if any(len(set(indices)) != np.ptp(answers) + 1 for indices in index_arrays):
            return None
        wraps = get_cycle(self.task).wraps
        return BehaviorManifold(self.log_probs[mask], answers[mask] - answers.min(), wraps)

    def _compute_isometries(
        self,
        runs: Collection[Run],
        mask: Bool[np.ndarray, " prompt"],
        behavior: BehaviorManifold | None,
    ) -> list[tuple[Run, float]]:
        """Return each run with its isometry on the prompts of `mask`, or NaN without `behavior`."""
        if behavior is None:
            return [(run, np.nan) for run in runs]
        rows = np.flatnonzero(mask)
        curves = {layer: self.fit_manifold(layer, rows).curve_ for layer in self.activations}
        return [
            (
                (layer, method),
                behavior.compute_isometry(curves[layer], is_linear=method in LINEAR_METHODS),
            )
            for layer, method in runs
        ]

    def _measure_shape(self, layer: int, manifold: CyclicManifold) -> dict[str, object]:
        """Return the row of `Walk.shapes` for one layer."""
        activations = self.activations[layer]
        groups = self.task.table.filter(_GROUP_COLUMNS)
        variances = {f"by_{name}": variance_explained(activations, groups[name]) for name in groups}
        return {"layer": layer, "verdict": str(manifold.verdict()), **manifold.shape(), **variances}
