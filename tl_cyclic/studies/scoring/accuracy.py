"""The accuracy of an unedited model on a task, and its chance baseline."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result
from tl_cyclic.stats import Estimate, estimate_mean, estimate_proportion
from tl_cyclic.tasks import Task

from .estimates import clip_estimate, flatten_estimates, format_estimate_columns
from .trials import Trials

_METRICS = ["correct", "top1", "probability", "mass"]
_MAX_EXAMPLE_LENGTH = 70  # characters


@dataclass(frozen=True, eq=False, repr=False)
class Accuracy(Result):
    """The result of `accuracy`.

    Every interval is a 95% interval over prompts, in which duplicates of a prompt count as one.

    Attributes:
        table: The task's table with five more columns. `predicted` is the most probable label, and
            `correct` is whether it is the answer. `top1` is whether greedy decoding over the full
            vocabulary generates the answer. `probability` is the answer's probability under the
            full softmax, and `mass` is the total probability of the labels.
        task: The scored task, with each leading space resolved to the model's preference.
        source: The fingerprint of the model.
    """

    table: pd.DataFrame
    task: Task
    source: ModelFingerprint

    @property
    def overall(self) -> float:
        """The fraction of prompts whose answer is the most probable label."""
        return float(self.table["correct"].mean())

    @property
    def chance(self) -> float:
        """The majority-class baseline: the accuracy of always giving the most frequent answer."""
        return compute_chance_accuracy(self.task)

    @property
    def is_able(self) -> bool:
        """Whether accuracy on offsets within one period is at least halfway from `chance` to 1."""
        return is_task_solved(self.table["correct"], self.task)

    @property
    def in_cycle(self) -> float | None:
        """The accuracy on offsets of at most one period, as papers report it, if there are any."""
        mask = _get_in_cycle_mask(self.task)
        return None if mask is None else float(self.table["correct"][mask].mean())

    def by(self, *columns: str) -> pd.DataFrame:
        """Return the mean scores for each value of `columns`, such as "template".

        The last columns, such as `correct_low` and `correct_high`, are their intervals.
        """
        return self._summarize_groups(list(columns), _METRICS).reset_index()

    def estimate(self, metric: str = "correct") -> Estimate:
        """Return the mean of the column `metric` with its interval, as `statistic, low, high`."""
        if metric not in _METRICS:
            raise InvalidValueError(f"`metric` must be one of {_METRICS}; got {metric!r}.")
        return _estimate_metric(self.table, metric)

    def plot(self, ax: plots.Axes | None = None, *, by: str | None = None) -> plots.Axes:
        """Plot accuracy against the column `by`, by default the offset, one line per template.

        The band is the interval of the accuracy over all templates.
        """
        table = self.table
        if not by:
            by = "offset" if len(set(table.get("offset", ()))) > 1 else "answer"
        templates = table["template"] if "template" in table else np.zeros(len(table))
        means = table["correct"].groupby([table[by], templates]).mean().unstack()
        if by == "answer":
            label_indices = dict(zip(table[by], self.task.answer_indices, strict=True))
            means = means.loc[sorted(label_indices, key=label_indices.__getitem__)]
        pooled = self._summarize_groups([by], ["correct"]).loc[means.index]
        band = pooled[["correct_low", "correct_high"]]
        return plots.plot_accuracy(means, band, self.chance, ax)

    def _summarize_groups(self, columns: list[str], metrics: list[str]) -> pd.DataFrame:
        """Return the means of `metrics`, the row counts and the bounds, indexed by `columns`."""
        groups = self.table.groupby(columns, dropna=False)
        sizes = groups.size()
        rows = [
            flatten_estimates({metric: _estimate_metric(group, metric) for metric in metrics})
            for _, group in groups
        ]
        table = pd.DataFrame(rows, index=sizes.index)
        table.insert(len(metrics), "prompts", sizes.to_numpy())
        return table

    def _get_display_table(self) -> pd.DataFrame:
        column = "template" if "template" in self.table else "answer"
        return format_estimate_columns(self.by(column))

    def summary(self) -> str:
        def describe_metric(table: pd.DataFrame, metric: str) -> str:
            mean, low, high = _estimate_metric(table, metric)
            return f"{mean:.3f}" if np.isnan(low) else f"{mean:.3f} [{low:.3f}, {high:.3f}]"

        text = f"{describe_metric(self.table, 'correct')} on {len(self.table):,} prompts"
        mask = _get_in_cycle_mask(self.task)
        if mask is not None:
            text += f", {describe_metric(self.table[mask], 'correct')} within one period"
        return (
            f"Accuracy({text}; top-1 {describe_metric(self.table, 'top1')}; "
            f"chance {self.chance:.3f}; 95% intervals over prompts)"
        )


def _estimate_metric(table: pd.DataFrame, metric: str) -> Estimate:
    """Estimate the mean of the column `metric`, with the distinct prompts as the groups."""
    if metric in ("correct", "top1"):
        return estimate_proportion(table[metric], table["prompt"])
    return clip_estimate(estimate_mean(table[metric], table["prompt"]), 0, 1)


def build_accuracy(task: Task, trials: Trials) -> Accuracy:
    """Build the result from the first intervention of `trials`, which is the unedited model."""
    metrics = {name: getattr(trials, name)[0] for name in _METRICS}
    predicted_labels = [task.labels[index] for index in trials.predicted[0]]
    table = task.table.assign(predicted=predicted_labels, **metrics)
    return Accuracy(table, task, trials.job.prompts.get_model_fingerprint())


def compute_chance_accuracy(task: Task) -> float:
    """Return the accuracy of always giving the most frequent answer."""
    return float(np.bincount(task.answer_indices).max() / len(task))


def is_task_solved(correct: ArrayLike, task: Task) -> bool:
    """Return whether accuracy is at least halfway from chance to 1.

    `correct` has one boolean per prompt. If any offsets are within one period, only those count.
    """
    mask = _get_in_cycle_mask(task)
    rows = np.arange(len(task)) if mask is None else np.flatnonzero(mask)
    threshold = (1 + compute_chance_accuracy(task.take(rows))) / 2
    return bool(np.asarray(correct)[rows].mean() >= threshold)


def describe_accuracy(model_name: str, correct: ArrayLike, task: Task) -> str:
    """Describe the accuracy, with its interval, an example and the majority-class baseline."""
    mean, low, high = estimate_proportion(correct, task.table["prompt"])
    interval = (
        "" if np.isnan(low) else f"Its 95% interval over prompts is {low:.1%} to {high:.1%}. "
    )
    return (
        f"{model_name} has {mean:.1%} accuracy over {len(task.labels):,} "
        f"labels on {len(task):,} prompts, such as {format_task_example(task)}. {interval}"
        f"The majority-class baseline is {compute_chance_accuracy(task):.1%}."
    )


def format_task_example(task: Task) -> str:
    """Format the end of the first prompt and its answer, without any few-shot examples."""
    prompt = task.table["prompt"][0]
    if task.is_chat:
        user_turns = [index for index, (role, _) in enumerate(prompt) if role == "user"]
        prompt = "".join(content for _, content in prompt[max(user_turns, default=0) :])
    elif task.is_text:
        fields = str(task.table.get("turn_starts", [""])[0]).split()
        turn_starts = [int(field) for field in fields if field.isdigit()]
        prompt = prompt[max(turn_starts[1::2], default=0) :]
    text = " ".join(prompt.split() if task.is_text else map(str, prompt))
    if len(text) > _MAX_EXAMPLE_LENGTH:
        text = f"…{text[-_MAX_EXAMPLE_LENGTH:]}"
    return f"“{text}” → “{task.answer_labels[0]}”"


def _get_in_cycle_mask(task: Task) -> Bool[np.ndarray, " prompt"] | None:
    """Return the mask of prompts whose offset is at most one period, or None if there are none."""
    if task.cycle is None or not {"start_label", "offset"} <= set(task.table):
        return None
    mask = (task.table["offset"].abs() <= task.cycle.period).to_numpy()
    return mask if mask.any() else None
