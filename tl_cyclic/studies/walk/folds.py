"""Prepare a task for a walk: its cycle, label indices, cross-validation folds and placebo order."""

from functools import reduce

import numpy as np
import pandas as pd
from jaxtyping import Bool
from sklearn.model_selection import LeaveOneGroupOut, StratifiedGroupKFold

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import count_labels_between
from tl_cyclic.studies.targets import check_unique_answers
from tl_cyclic.tasks import Cycle, Indices, Task

Fold = tuple[Indices, Indices]  # train rows, test rows

_MAX_FOLDS = 5
_SHUFFLE_COUNT = 50


def get_cycle(task: Task) -> Cycle:
    """Return the task's cycle, which must order all of its labels and have at least 3."""
    if task.cycle is None or task.labels != task.cycle.labels:
        check_unique_answers(task)
        raise InvalidValueError(
            "`task` must have a cycle that lists its labels in order. Add a `value` column whose "
            "consecutive integers map to consecutive labels, or pass "
            "Task(table, cycle=Cycle([...]))."
        )
    if task.cycle.period < 3:
        raise InvalidValueError(f"A curve needs at least 3 labels; got {task.cycle.period}.")
    return task.cycle


def get_cycle_indices(task: Task, column: str) -> Indices:
    """Return the 0-based index on the cycle of each prompt's value in `column`."""
    if column not in task.table:
        raise InvalidValueError(
            f"`label` must be one of the task's columns, {list(task.table)}; got {column!r}."
        )
    cycle = get_cycle(task)
    values = task.table[column]
    if column == "answer":  # An integer answer is a token id, and not a label's number.
        values = task.answer_labels
    elif pd.api.types.is_integer_dtype(values):
        values = values.map(cycle.label)
    indices = np.array([cycle.number(str(value).strip()) - cycle.origin for value in values])
    required_indices = range(cycle.period) if cycle.wraps else range(indices.min(), indices.max())
    missing_indices = set(required_indices) - set(indices)
    if missing_indices:
        raise InvalidValueError(
            f"No prompt has the {column} {cycle.labels[min(missing_indices)]!r}. A walk needs "
            "prompts for every label on its path."
        )
    return indices


def split_folds(task: Task, cycle_indices: Indices, seed: int) -> list[Fold]:
    """Leave out each template in turn or, with one template, each of up to 5 stratified folds.

    Test-only prompts form one more test fold, and are never in a training fold.
    """
    is_test_only = get_test_only_mask(task)
    rows = np.flatnonzero(~is_test_only)
    table = task.table.iloc[rows]
    if "template" in table and table["template"].nunique() > 1:
        splits = LeaveOneGroupOut().split(rows, groups=pd.factorize(table["template"])[0])
    else:
        prompt_counts = table["prompt"].groupby(cycle_indices[rows]).nunique()
        min_count = prompt_counts.min() if rows.size else 0
        if min_count < 2:
            raise InvalidValueError(
                "A walk is cross-validated, so `task` needs at least 2 distinct training prompts "
                f"per label; got {min_count}. Add a template or more offsets."
            )
        splitter = StratifiedGroupKFold(min(_MAX_FOLDS, min_count), shuffle=True, random_state=seed)
        splits = splitter.split(rows, cycle_indices[rows], pd.factorize(table["prompt"])[0])
    folds = [(rows[train], rows[test]) for train, test in splits]
    if is_test_only.any():
        folds.append((rows, np.flatnonzero(is_test_only)))
    return folds


def shuffle_cycle(task: Task, label_column: str, seed: int, order_count: int) -> list[Task]:
    """Return `task` in each of the random orders, out of 50, that keep the fewest neighbors."""
    cycle = get_cycle(task)
    cycle_indices = get_cycle_indices(task, "label")
    folds = split_folds(task, cycle_indices, seed)
    # A training fold can lack the labels at the ends of a range. Those labels are not permuted.
    permuted_indices = reduce(np.intersect1d, (cycle_indices[train] for train, _ in folds))
    orders = np.tile(np.arange(cycle.period), (_SHUFFLE_COUNT, 1))
    rng = np.random.default_rng(seed)
    orders[:, permuted_indices] = rng.permuted(orders[:, permuted_indices], axis=1)
    distances = count_labels_between(orders, np.roll(orders, 1, axis=1), cycle.period, cycle.wraps)
    neighbor_counts = (np.abs(distances) == 1).sum(axis=1)
    label_orders = np.array(cycle.labels)[
        orders[neighbor_counts.argsort(stable=True)[:order_count]]
    ]
    table = task.table
    if label_column != "answer":
        table = table.assign(**{label_column: table["label"]})
    return [
        Task(table, cycle=Cycle(labels, cycle.origin, wraps=cycle.wraps, aliases=cycle.aliases))
        for labels in label_orders
    ]


def get_test_only_mask(task: Task) -> Bool[np.ndarray, " prompt"]:
    """Return the task's `test_only` column. A missing column or value is False."""
    flags = task.table.get("test_only", pd.Series(False, task.table.index))
    invalid_values = flags[flags.notna() & ~flags.isin([True, False])]
    if len(invalid_values):
        raise InvalidValueError(
            f"The column `test_only` must be True or False; got {invalid_values.iloc[0]!r}."
        )
    return flags.fillna(False).to_numpy(dtype=bool)
