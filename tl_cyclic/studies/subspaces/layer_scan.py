"""Find the layers that encode each variable, by swapping whole activations layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from tl_cyclic import plots
from tl_cyclic.edits import Site, use_prompt_subset
from tl_cyclic.models import Layers, Model
from tl_cyclic.progress import create_progress_bar
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, check_task, select_near_best
from tl_cyclic.tasks import ChatOption, Task
from tl_cyclic.tokenization import check_one_token

from .interchange import (
    DEFAULT_MAX_PROMPTS,
    Counterfactuals,
    InterchangeDataset,
    InterchangeEvaluator,
    InterchangePairs,
    Variable,
    estimate_interchange_accuracy,
    get_swappable_variables,
    resolve_site_layers,
)

_N_SCREENING_PAIRS = 16
_N_EXTRA_PAIRS = 32
_SHORTLIST_SIZE = 3
_SHORTLIST_TOLERANCE = 0.1  # relative to the best layer's accuracy


@dataclass(frozen=True, eq=False, repr=False)
class LayerScan(Result):
    """The result of `locate`.

    Attributes:
        table: One row for each `variable` and `layer`, with the `position` that was swapped, the
            interchange `accuracy`, and the accuracy on the same pairs with `no_edit`. `low` and
            `high` bound a 95% interval of `accuracy`.
    """

    default_thresholds: ClassVar = {"shortlist_tolerance": _SHORTLIST_TOLERANCE}

    table: pd.DataFrame

    def shortlist(self, variable: Variable) -> list[int]:
        """Return up to three layers in which to search for the subspace of `variable`.

        At the last token these are the earliest of the near-best layers, where the answer has just
        been written. At another token they are the latest, just before an operand is read.
        """
        rows = self.table[self.table["variable"] == variable]
        accuracies = rows.set_index("layer")["accuracy"]
        layers = select_near_best(accuracies, _SHORTLIST_TOLERANCE * accuracies.max())
        # Skip alternate layers: a whole swap often works a few layers before a low-rank one does.
        stride = 2 if rows["position"].iloc[0] == "last" else -2
        return sorted(layers[::stride][:_SHORTLIST_SIZE])

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot each variable's interchange accuracy by layer."""
        return plots.plot_layer_scan(self.table, ax)

    def summary(self) -> str:
        """Return each variable's shortlist, in one line."""
        variables = self.table["variable"].unique()
        shortlists = (f"{variable} at layers {self.shortlist(variable)}" for variable in variables)
        return f"LayerScan({'; '.join(shortlists)})"

    def _get_display_table(self) -> pd.DataFrame:
        return self.table.pivot(index="layer", columns="variable", values="accuracy").reset_index()


@attach_settings
def locate(
    model: Model,
    task: Task,
    *,
    layers: Layers = None,
    site: Site = "resid_post",
    position: int | str | None = None,
    max_prompts: int = DEFAULT_MAX_PROMPTS,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> LayerScan:
    """Find the layers that encode each of a task's variables, by swapping whole activations.

    The variables are the answer and, if the task defines their counterfactual labels, the start
    and the offset.

    Args:
        model: A TransformerLens model.
        task: A task that the model can do, with at least 20 distinct prompts.
        layers: The layers to swap at, one at a time; by default all. Negative layers count from
            the end.
        site: The site to swap at.
        position: The token to swap. The default is the last token of an operand's slot, or the
            prompt's last token for the answer.
        max_prompts: The maximum number of prompts to use.
        seed: The seed of the split and the pairs. The swapped prompts are among those that
            `find_subspace` trains on with the same seed.
        chat: True, or a dict of template variables, to apply the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> scan = tc.studies.locate(model, tc.tasks.weekday_sequence(), layers=[-1])
        >>> scan.shortlist("answer")
        [11]
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    check_task(task)
    layers = resolve_site_layers(model, layers, site)
    positions = {
        variable: resolve_swap_position(task, variable, position)
        for variable in get_swappable_variables(task.drop_duplicate_prompts())
    }
    sample = task.sample_rows(max_prompts, seed=seed)
    with use_prompt_subset(sample, len(task)):
        dataset = InterchangeDataset(context, task.take(sample), layers, site)
    return scan_layers(dataset, positions)


def resolve_swap_position(task: Task, variable: Variable, position: int | str | None) -> int | str:
    """Validate `position`. For None, return the slot of `variable`, or else the last token."""
    if position is not None:
        check_one_token(position, "A swap")
        return position
    return variable if variable in task.slots else -1


def scan_layers(dataset: InterchangeDataset, positions: Mapping[Variable, int | str]) -> LayerScan:
    """Swap the whole activation at each variable's position, at each of the dataset's layers."""
    rows = []
    train_indices = dataset.split.train
    with create_progress_bar("Locating", len(positions) * len(dataset.layers), "layer") as progress:
        for variable, position in positions.items():
            rng = dataset.context.create_rng()
            counterfactuals = Counterfactuals(dataset.task, variable)
            screening = counterfactuals.sample_batches(train_indices, _N_SCREENING_PAIRS, rng)
            extra = counterfactuals.sample_batches(train_indices, _N_EXTRA_PAIRS, rng)
            position_name = "last" if position == -1 else str(position)
            for layer in sorted(dataset.layers):
                evaluator = InterchangeEvaluator(dataset, layer, position)
                accuracy, batches = _evaluate_layer(evaluator, screening, extra)
                baseline = dataset.compute_baseline_accuracy(batches)
                pair_count = sum(map(len, batches))
                _, *bounds = estimate_interchange_accuracy(accuracy, pair_count, len(train_indices))
                rows.append((variable, layer, position_name, accuracy, baseline, *bounds))
                progress.update()
    columns = ["variable", "layer", "position", "accuracy", "no_edit", "low", "high"]
    return LayerScan(pd.DataFrame(rows, columns=columns))


def _evaluate_layer(
    evaluator: InterchangeEvaluator,
    screening: list[InterchangePairs],
    extra: list[InterchangePairs],
) -> tuple[float, list[InterchangePairs]]:
    """Return the accuracy of a whole swap, and the pairs that it was measured on.

    The `extra` pairs run only if the accuracy on `screening` is between the baseline and 1.
    """
    (accuracy,) = evaluator.compute_accuracies([None], screening)
    baseline = evaluator.dataset.compute_baseline_accuracy(screening)
    if not baseline < accuracy < 1:
        return accuracy, screening
    (extra_accuracy,) = evaluator.compute_accuracies([None], extra)
    pair_counts = [sum(map(len, screening)), sum(map(len, extra))]
    accuracy = float(np.average([accuracy, extra_accuracy], weights=pair_counts))
    return accuracy, screening + extra
