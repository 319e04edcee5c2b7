"""Run the model along each prompt's path, on a manifold that was fitted without the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from tl_cyclic.activations import Recording
from tl_cyclic.edits import (
    CENTROID_METHODS,
    ActivationMatrix,
    Intervention,
    ManifoldEdit,
    ManifoldMethod,
    PromptEdit,
    Site,
    use_prompt_subset,
)
from tl_cyclic.engine import check_result_size, collect_log_probs
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.studies.scoring import (
    StudyContext,
    Trials,
    build_accuracy,
)
from tl_cyclic.tasks import Cycle, Indices, Task

from .baseline import CleanBaseline, fit_manifold
from .folds import Fold, get_cycle, get_cycle_indices, split_folds
from .path_scores import score_paths
from .result import Walk


class EmptyWalkError(InvalidValueError):
    """Every path leaves a non-wrapping cycle. On a short one, this can affect only the placebo."""


@dataclass(frozen=True, kw_only=True)
class WalkConfig:
    """The arguments of `walk` that the walk and its placebo share."""

    by: int
    label: str
    site: Site
    position: int | str
    steps: int
    n_components: int | None
    max_prompts: int


def run_walk(
    context: StudyContext,
    config: WalkConfig,
    task: Task,
    layers: Sequence[int],
    methods: Sequence[ManifoldMethod],
) -> Walk:
    """Run and score every layer and method, without a placebo."""
    cycle = get_cycle(task)
    cycle_indices = get_cycle_indices(task, config.label)
    folds = split_folds(task, cycle_indices, context.seed)
    valid_rows = np.flatnonzero(_get_walkable_mask(task, cycle_indices, folds, config.by))
    if not valid_rows.size:
        raise EmptyWalkError(
            f"by={config.by} moves every prompt outside the fitted labels of a cycle with "
            f"{cycle.period} labels and wraps=False. Use a smaller `by`."
        )
    walked_rows = np.sort(context.create_rng().permutation(valid_rows)[: config.max_prompts])
    check_result_size(len(layers) * len(methods), len(walked_rows) * config.steps, cycle.period)

    task = context.resolve_leading_space(task)
    job = context.build_scoring_job(task).with_recording(layers, config.site, config.position)
    job = job.with_interventions([None])
    recording = Recording(job)
    trials = Trials(job, task.answer_indices)
    clean_log_probs = collect_log_probs(job, "Recording", recording.add, trials.add)[0].numpy()
    task = Task(build_accuracy(task, trials).table, cycle=cycle)
    baseline = CleanBaseline(
        task, recording.to_activations(), clean_log_probs, cycle_indices, config.n_components
    )

    paths = _PathBatch(walked_rows, config)
    test_folds = [(train, np.intersect1d(test, walked_rows)) for train, test in folds]
    layer_edits = []
    for layer in baseline.activations:
        manifolds = [
            (baseline.fit_manifold(layer, train), test) for train, test in test_folds if test.size
        ]
        for method in methods:
            fold_edits = [
                paths.build_edit(manifold, rows, cycle, cycle_indices, method)
                for manifold, rows in manifolds
            ]
            layer_edits.append((layer, _OutOfFoldEdit(fold_edits)))
    log_probs = paths.run_edits(context, task, layer_edits)
    runs = dict(zip(product(baseline.activations, methods), log_probs, strict=True))
    return baseline.score_runs(runs, walked_rows, config.by, context.create_rng())


def run_shuffled_paths(
    context: StudyContext, config: WalkConfig, walk: Walk, shuffled_tasks: Sequence[Task]
) -> pd.DataFrame:
    """Walk each scored prompt once more, in the order of one of `shuffled_tasks`.

    A single order can have few jumps by chance. This samples many orders for the cost of one run.
    """
    layer = walk.best_layer
    folds = split_folds(walk.task, get_cycle_indices(walk.task, "label"), context.seed)
    cycle_indices = [get_cycle_indices(task, "label") for task in shuffled_tasks]
    masks = [
        _get_walkable_mask(task, indices, folds, config.by)
        for task, indices in zip(shuffled_tasks, cycle_indices, strict=True)
    ]
    table = _assign_orders(walk.get_scored_paths()["prompt"].to_numpy(), folds, np.array(masks))
    if table.empty:
        return walk.shuffled_paths
    paths = _PathBatch(table["prompt"].to_numpy(), config)
    fold_edits = []
    for order, fold in table[["order", "fold"]].drop_duplicates().to_numpy():
        task = shuffled_tasks[order]
        rows = paths.rows[(table["order"] == order) & (table["fold"] == fold)]
        manifold = fit_manifold(
            task, walk.activations[layer], cycle_indices[order], folds[fold][0], config.n_components
        )
        fold_edits.append(
            paths.build_edit(
                manifold, rows, get_cycle(task), cycle_indices[order], walk.main_method
            )
        )
    (log_probs,) = paths.run_edits(context, walk.task, [(layer, _OutOfFoldEdit(fold_edits))])
    jumps = np.zeros(len(table), dtype=int)
    for order in table["order"].unique():
        task = shuffled_tasks[order]
        mask = (table["order"] == order).to_numpy()
        reordered = log_probs[mask][..., pd.Index(walk.task.labels).get_indexer(list(task.labels))]
        answers = task.answer_indices[paths.rows[mask]]
        jumps[mask] = score_paths(reordered, answers, config.by, get_cycle(task).wraps)["jumps"]
    return table.drop(columns="fold").assign(jumps=jumps)


def _assign_orders(
    rows: Indices, folds: Sequence[Fold], is_walkable: Bool[np.ndarray, "order prompt"]
) -> pd.DataFrame:
    """Return the `order` and `fold` of each `prompt` in `rows` that is walkable in some order.

    Each pair of an order and a fold needs a manifold, so a fold uses few of the orders.
    """
    order_count = len(is_walkable)
    orders_per_fold = ceil(order_count / len(folds))
    assignments = []
    for fold, (_, test) in enumerate(folds):
        for index, row in enumerate(np.intersect1d(test, rows)):
            first_order = fold * orders_per_fold + index % orders_per_fold
            candidates = (first_order + np.arange(order_count)) % order_count
            assignments += [
                (row, order, fold) for order in candidates[is_walkable[candidates, row]][:1]
            ]
    return pd.DataFrame(sorted(assignments), columns=["prompt", "order", "fold"], dtype=int)


def _get_walkable_mask(
    task: Task, cycle_indices: Indices, folds: Sequence[Fold], by: int
) -> Bool[np.ndarray, " prompt"]:
    """Return whether each path stays on the cycle, and within its training fold's labels."""
    cycle = get_cycle(task)
    is_valid = np.vectorize(cycle.has_label)(cycle.origin + by + task.answer_indices)
    if not cycle.wraps:
        for train, test in folds:
            endpoints = np.stack([cycle_indices[test], cycle_indices[test] + by])
            is_valid[test] &= np.isin(endpoints, cycle_indices[train]).all(axis=0)
    return is_valid


class _PathBatch:
    """The paths of some `rows` of a task.

    Each step of a path is a copy of its prompt, so one edit serves all steps. The prefix tree
    computes the copies' clean run once.
    """

    def __init__(self, rows: Indices, config: WalkConfig) -> None:
        self.rows = rows
        self.config = config
        self.step_rows = rows.repeat(config.steps)
        self.fractions = np.tile(np.linspace(0, 1, config.steps), len(rows))

    def build_edit(
        self,
        manifold: CyclicManifold,
        rows: Indices,
        cycle: Cycle,
        cycle_indices: Indices,
        method: ManifoldMethod,
    ) -> tuple[ManifoldEdit, Indices]:
        """Return the edit of the paths of `rows`, and the indices of their steps in the batch."""
        step_indices = np.flatnonzero(np.isin(self.step_rows, rows))
        start_indices = cycle_indices[self.step_rows[step_indices]]
        labels = np.array(cycle.labels)
        edit = ManifoldEdit(
            manifold,
            to=labels[(start_indices + self.config.by) % cycle.period],
            start=labels[start_indices] if method in CENTROID_METHODS else None,
            fraction=self.fractions[step_indices],
            method=method,
        )
        return edit, step_indices

    def run_edits(
        self, context: StudyContext, task: Task, layer_edits: Sequence[tuple[int, PromptEdit]]
    ) -> Float[np.ndarray, "edit prompt step label"]:
        """Return the labels' log-probabilities under each edit, which is paired with its layer."""
        config = self.config
        job = context.build_scoring_job(task.take(self.step_rows)).with_interventions(
            Intervention(edit, layer, site=config.site, position=config.position)
            for layer, edit in layer_edits
        )
        with use_prompt_subset(self.step_rows, len(task)):
            return collect_log_probs(job, "Walking").unflatten(1, (-1, config.steps)).numpy()


class _OutOfFoldEdit(PromptEdit):
    """An edit that applies to each prompt the manifold of the fold that held it out.

    Args:
        fold_edits: Each fold's edit, with the sorted prompt indices of its per-prompt values.
    """

    def __init__(self, fold_edits: Sequence[tuple[ManifoldEdit, Indices]]) -> None:
        self.fold_edits = fold_edits

    def __call__(self, rows: ActivationMatrix, prompts: Indices | None = None) -> ActivationMatrix:
        prompts = np.arange(len(rows)) if prompts is None else prompts
        edited = torch.empty_like(rows)
        for edit, fold_prompts in self.fold_edits:
            row_indices = np.flatnonzero(np.isin(prompts, fold_prompts)).tolist()
            if row_indices:
                indices_in_fold = fold_prompts.searchsorted(prompts[row_indices])
                edited[row_indices] = edit(rows[row_indices], indices_in_fold)
        return edited
