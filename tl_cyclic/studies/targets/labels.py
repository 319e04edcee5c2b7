"""Map steering targets to the labels of a task."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np
import pandas as pd
from jaxtyping import Int, Real
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import MAX_ANSWERS

from .totals import get_totals

Targets = Iterable[int] | Mapping[int, str] | None


def resolve_target_labels(task: Task, targets: Targets = None) -> dict[int, str]:
    """Return a mapping from each target total to its expected label."""
    if targets is not None and not isinstance(targets, Mapping):
        targets = list(islice(targets, MAX_ANSWERS + 1))
    if len(targets or ()) > MAX_ANSWERS:
        raise InvalidValueError(f"`targets` must have at most {MAX_ANSWERS:,} values; got more.")
    if isinstance(targets, Mapping):
        labels = {number: str(label).removeprefix(" ") for number, label in targets.items()}
    elif task.cycle is not None:
        numbers = task.cycle.numbers if targets is None else targets
        labels = {number: task.cycle.label(number) for number in numbers}
    else:
        labels = _look_up_labels_by_total(task, targets)
    unknown_labels = set(labels.values()) - set(task.labels)
    if unknown_labels:
        raise InvalidValueError(
            f"`targets` maps to {min(unknown_labels)!r}, which is not one of the task's labels."
        )
    if not labels:
        raise InvalidValueError(f"`targets` must have at least one value; got {targets!r}.")
    return labels


def check_unique_answers(task: Task) -> None:
    """Raise InvalidValueError if two prompts have the same total and different answers."""
    if "total" not in task.table:
        return
    distinct = task.table.assign(answer=task.answer_labels).drop_duplicates(["total", "answer"])
    conflicts = distinct[distinct["total"].duplicated(keep=False)].sort_values("total")
    if len(conflicts):
        first, second = (
            f"{row.answer!r} after {row.prompt[-40:]!r}" for row in conflicts[:2].itertuples()
        )
        raise InvalidValueError(
            f"task.table has conflicting answers for total={conflicts['total'].iloc[0]}: {first}, "
            f"and {second}. Correct one or, in Python, give the task a cycle or pass `targets`."
        )


def _look_up_labels_by_total(task: Task, totals: Iterable[int] | None) -> dict[int, str]:
    """Return the answer that the task's table gives for each total, by default one per answer."""
    if "total" not in task.table:
        raise InvalidValueError(
            "`task` has neither a cycle nor a `total` column, so the label of a target is "
            "undefined. Pass targets={number: label, ...}."
        )
    check_unique_answers(task)
    table = task.table.assign(answer=task.answer_labels)[["total", "answer"]].drop_duplicates()
    labels = dict(zip(table["total"], table["answer"], strict=True))
    if totals is None:
        # An answer's median total is the farthest from adjacent answers: 35 for the tens digit 3.
        totals = sorted(table.groupby("answer")["total"].quantile(0.5, interpolation="higher"))
    try:
        return {total: labels[total] for total in totals}
    except KeyError as error:
        raise InvalidValueError(
            f"`targets` contains {error}, which is not the total of any prompt. "
            "Pass targets={number: label, ...}."
        ) from None


def resolve_operand_targets(
    task: Task, variable: str, targets: Targets, training_values: ArrayLike
) -> tuple[list[int], Int[np.ndarray, "target prompt"]]:
    """Return the target values of an operand, and the expected label index of each trial.

    The default targets are the `training_values`, except those that leave a prompt without a label
    or that have the same expected labels as an earlier value.
    """
    if variable not in ("start", "offset") or variable not in task.table:
        raise InvalidValueError(
            "`variable` must be 'total', or 'start' or 'offset' if the task has that column; "
            f"got {variable!r}."
        )
    if {"start", "offset"} <= set(task.table):
        remainders = get_totals(task) - task.table["start"] - task.table["offset"]
        if task.period:
            remainders = remainders % task.period
        if remainders.nunique() > 1:
            raise InvalidValueError(
                "The task's `total` is not the sum of `start` and `offset`, so the expected label "
                f"is undefined for variable={variable!r}. Steer the total, or use `find_subspace`."
            )
    candidates = np.unique(training_values).astype(int) if targets is None else targets
    values = np.array(list(islice(candidates, MAX_ANSWERS)))
    other_operands = (get_totals(task) - task.table[variable].to_numpy()).astype(int)
    expected = get_label_indices(task, values[:, None] + other_operands)
    is_valid = (expected >= 0).all(axis=1)
    if not is_valid.any() or (targets is not None and not is_valid.all()):
        raise InvalidValueError(
            f"Steering `{variable}` to {values[~is_valid].tolist()!s:.60} gives some prompts a "
            "total that has no label. Pass `targets` that keep every total among the task's."
        )
    if targets is None:
        is_valid &= ~pd.DataFrame(expected).duplicated().to_numpy()
    return values[is_valid].tolist(), expected[is_valid]


def get_label_indices(task: Task, totals: Real[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Return the label index of each total, or -1 where the task defines no label."""
    cycle = task.cycle
    if cycle:
        labels_by_total = {
            total: cycle.label(int(total))
            for total in np.unique(totals)
            if cycle.has_label(int(total))
        }
    else:
        labels_by_total = dict(zip(get_totals(task), task.answer_labels, strict=True))
    labels = pd.Series(totals.ravel()).map(labels_by_total)
    return pd.Index(task.labels).get_indexer(labels).reshape(totals.shape)
