"""The result of a walk along a cyclic manifold."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool

from tl_cyclic import plots
from tl_cyclic.activations import Activations
from tl_cyclic.edits import LINEAR_METHODS, ManifoldEdit, ManifoldMethod
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import CyclicManifold, FoundOrder, OrderVerdict
from tl_cyclic.results import Result, tabulate_verdicts
from tl_cyclic.studies.scoring import (
    flatten_estimates,
    format_estimate,
    format_estimate_columns,
    resolve_result_layer,
    select_near_best,
)
from tl_cyclic.tasks import Task

from .copy_prompts import qualify_verdict
from .findings import PATH_DESCRIPTIONS, describe_walk, judge_order, judge_shape, judge_steering
from .folds import get_test_only_mask
from .path_scores import estimate_scores

_LEGEND_LABELS: dict[ManifoldMethod, str] = {"project": "along the curve", "linear": "straight"}
_PLOTTED_STEP_COUNT = 50


@dataclass(frozen=True, eq=False, repr=False)
class Walk(Result):
    """The result of `walk`.

    A method's `layer` defaults to `best_layer`. A negative one counts from the model's last layer.

    Attributes:
        paths: The scores of each `prompt`, which is a row index of the task. With several layers,
            `chooses` marks the third of the prompts that selected the best layer. `table`, the
            summary and the verdicts are computed on the others.
        isometries: The column `isometry` of `table`, which is not a mean over paths.
        curves: For each path `fraction`, the mean `probability` of the label that is `steps` labels
            from the answer, over every walked prompt. `probability_low` and `probability_high` are
            its pointwise 95% interval over prompts.
        shapes: One row per layer, with the `verdict`, the metrics of `CyclicManifold.shape`, and
            the variance that the answer, start and template explain.
        manifolds: A mapping from layer to the manifold fitted on all but the test-only prompts.
        by: The number of labels that each path advances, along the shorter arc.
        task: The task, with the added columns `correct` and `label`, the manifolds' target.
        activations: The unedited activations of the task's prompts.
        placebo: One method's walk at the best layer, with the labels in a shuffled order. It is
            None if every path leaves a non-wrapping cycle in that order.
        shuffled_paths: The `jumps` of each scored `prompt` in the shuffled `order` that it was
            assigned, which the verdict on the order compares with those in `paths`.
        isolated: If the prompts list consecutive labels, the manifold of each label alone in a
            prompt. Such lists lie on a ring for any words, so an order must hold here too.
    """

    default_thresholds: ClassVar = FoundOrder.default_thresholds

    paths: pd.DataFrame
    isometries: pd.DataFrame
    curves: pd.DataFrame
    shapes: pd.DataFrame
    manifolds: dict[int, CyclicManifold]
    by: int
    task: Task
    activations: Activations
    placebo: Walk | None
    shuffled_paths: pd.DataFrame
    isolated: CyclicManifold | None = None

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per `layer`, `method` and subset of `prompts`.

        The subsets are "all", those answered "correct", and any that are "test_only". The scores
        are means over `n` paths. `coverage` is the fraction of intermediate labels that become the
        most probable, and `jumps` counts the changes of most probable label that skip a label.
        `start` and `end` are the accuracy at each endpoint. `mass` is the total probability of the
        labels. `energy` is the mean distance of the outputs from the unedited model's outputs.
        `isometry` is the correlation between the method's label distances and those between the
        outputs. The columns that end in `_low` and `_high` are 95% intervals over prompts.
        """
        paths = self.paths[~self.paths["chooses"]]
        rows = [
            {"layer": layer, "method": method, "prompts": subset, "n": len(run_paths)}
            | flatten_estimates(estimate_scores(run_paths))
            for subset, mask in get_subset_masks(self.task).items()
            for (layer, method), run_paths in paths[mask[paths["prompt"]]].groupby(
                ["layer", "method"], sort=False
            )
        ]
        table = pd.DataFrame(rows).merge(self.isometries, how="left")
        return table[sorted(table, key=lambda name: name.endswith(("_low", "_high")))]

    @property
    def main_method(self) -> ManifoldMethod:
        """The method of the verdicts and the placebo: "project", or else one along the curve."""
        methods = self.paths["method"].unique()
        return min(methods, key=lambda name: (name in LINEAR_METHODS, name != "project"))

    @cached_property
    def verdict(self) -> OrderVerdict:
        """The shape of the centroids at the best layer, which `isolated` may make "unclear"."""
        return qualify_verdict(self.manifolds[self.best_layer].verdict(), self.isolated)

    @property
    def best_layer(self) -> int:
        """The layer with the highest endpoint accuracy plus coverage, averaged over methods."""
        paths = self._select_paths(is_validation=bool(self.paths["chooses"].any()))
        scores = paths["end"] + paths["coverage"].fillna(0)
        return select_near_best(scores.groupby(paths["layer"]).mean())[0]

    def plot(
        self, ax: plots.Axes | None = None, *, method: str | None = None, layer: int | None = None
    ) -> plots.Axes:
        """Plot each label's probability and band along the path, by default for `main_method`."""
        layer = self._resolve_layer(layer)
        methods = self.paths["method"].unique().tolist()
        method = method or self.main_method
        if method not in methods:
            raise InvalidValueError(f"`method` must be one of {methods}; got {method!r}.")
        rows = self.curves[(self.curves["method"] == method) & (self.curves["layer"] == layer)]
        title = f"{PATH_DESCRIPTIONS[method].capitalize()}\n({method}, layer {layer})"
        return plots.plot_walk(rows, title, ax)

    def plot_ring(self, ax: plots.Axes | None = None, *, layer: int | None = None) -> plots.Axes:
        """Plot the manifold, the prompts' activations, and one prompt's paths."""
        layer = self._resolve_layer(layer)
        manifold = self.manifolds[layer]
        activations = self.activations[layer]
        labels = self.task.table["label"]
        prompt_index = self.task.table["correct"][self.paths["prompt"]].idxmax()
        target_index = int(manifold.get_curve_parameter(labels[prompt_index]) + self.by)
        target = manifold.classes_[target_index % len(manifold.classes_)]
        fractions = np.linspace(0, 1, _PLOTTED_STEP_COUNT)
        start = activations[prompt_index].expand(_PLOTTED_STEP_COUNT, -1)
        paths = {
            name: ManifoldEdit(manifold, to=target, fraction=fractions, method=method)(start)
            for method, name in _LEGEND_LABELS.items()
            if method in set(self.paths["method"])
        }
        return manifold.plot(activations, labels, ax, paths=paths)

    def verdicts(self) -> pd.DataFrame:
        """Return the verdicts on the `order`, the `shape` and `steering`, at the best layer."""
        return tabulate_verdicts([judge_order(self), judge_shape(self), judge_steering(self)])

    def findings(self) -> list[str]:
        """Return the findings, each as a sentence or two with its control."""
        return list(describe_walk(self))

    def summary(self) -> str:
        order = judge_order(self)
        accuracy = format_estimate(*estimate_scores(self.get_scored_paths())["end"])
        order_text = f"order: {order.verdict}"
        if not np.isnan(order.statistic):
            difference = format_estimate(order.statistic, order.low, order.high)
            order_text += f", {difference} more jumps when shuffled"
        return (
            f"Walk({self.by:+} labels at layer {self.best_layer}, "
            f"{len(self.get_scored_paths()):,} prompts; {order_text}; shape: {self.verdict}; "
            f"endpoint accuracy {accuracy}; 95% intervals)"
        )

    def get_scored_paths(self, method: str | None = None) -> pd.DataFrame:
        """Return the paths behind the first row of `table` for the best layer and `method`."""
        paths = self._select_paths(is_validation=False)
        is_run = (paths["layer"] == self.best_layer) & (
            paths["method"] == (method or self.main_method)
        )
        return paths[is_run]

    def _get_display_table(self) -> pd.DataFrame:
        return format_estimate_columns(self.table)

    def _resolve_layer(self, layer: int | None) -> int:
        layer = resolve_result_layer(layer, self.activations.source)
        if layer is None:
            return self.best_layer
        if layer not in self.manifolds:
            raise InvalidValueError(f"`layer` must be one of {list(self.manifolds)}; got {layer}.")
        return layer

    def _select_paths(self, *, is_validation: bool) -> pd.DataFrame:
        """Return the validation or the test paths, without test-only prompts unless all are."""
        is_test_only = get_test_only_mask(self.task)[self.paths["prompt"]]
        is_included = ~is_test_only | is_test_only.all()
        return self.paths[(self.paths["chooses"] == is_validation) & is_included]


def get_subset_masks(task: Task) -> dict[str, Bool[np.ndarray, " prompt"]]:
    """Return the mask of each value of `Walk.table["prompts"]`."""
    is_test_only = get_test_only_mask(task)
    is_correct = task.table["correct"].to_numpy(dtype=bool)
    return {"all": ~is_test_only, "correct": ~is_test_only & is_correct, "test_only": is_test_only}
