"""Modular arithmetic tasks in token ids, for the toy models that are trained on them."""

from collections.abc import Callable
from itertools import product
from numbers import Integral
from operator import add
from pathlib import Path

import pandas as pd

from tl_cyclic.errors import InvalidValueError

from .cycle import Cycle
from .files import read_table
from .task import Task

MAX_MODULUS = 1000


def modular_addition(p: int, equals: int | None = None) -> Task:
    """Build the task `(a + b) mod p` for every pair, where a number is its own token id.

    The operands are the columns and slots `start` and `offset`, as in every other task.

    Args:
        p: The modulus.
        equals: The id of the model's "=" token, if it has one. It ends each prompt.

    Example:
        >>> tc.tasks.modular_addition(113, equals=113)
        Task(12,769 prompts, 113 labels: (0, 0, 113) → 0, …)

    References:
        Nanda et al. 2023, Progress measures for grokking (arXiv 2301.05217).
    """
    return modular_arithmetic(p, add, equals)


def modular_arithmetic(
    p: int, operation: Callable[[int, int], int | None], equals: int | None = None
) -> Task:
    """Build the task `operation(a, b) mod p` for every pair, where a number is its own token id.

    Args:
        p: The modulus.
        operation: A function of two integers that returns an integer, or None to exclude the pair.
        equals: The id of the model's "=" token, if it has one. It ends each prompt.

    Example:
        >>> task = tc.tasks.modular_arithmetic(7, lambda a, b: a * pow(b, -1, 7) if b else None)
        >>> len(task)
        42
    """
    if not isinstance(p, Integral) or not 2 <= p <= MAX_MODULUS:
        raise InvalidValueError(
            f"The modulus `p` must be an integer from 2 to {MAX_MODULUS:,}; got {p!r}."
        )
    if equals is not None and (not isinstance(equals, Integral) or equals < p):
        raise InvalidValueError(
            f"`equals` must be an integer >= {p}, because lower ids are numbers; got {equals!r}."
        )
    suffix = () if equals is None else (int(equals),)
    rows = []
    for a, b in product(range(p), repeat=2):
        result = operation(a, b)
        if result is None:
            continue
        if not isinstance(result, Integral):
            raise InvalidValueError(
                f"`operation` must return an integer or None; got {result!r} for {a} and {b}."
            )
        answer = int(result) % p
        total = a + b if operation is add else answer
        rows.append(((a, b, *suffix), answer, a, b, total, 0, 1))
    columns = ["prompt", "answer", "start", "offset", "total", "start_token", "offset_token"]
    return Task(pd.DataFrame(rows, columns=columns), cycle=Cycle(map(str, range(p)), origin=0))


def read_operands(path: Path, task: Task) -> Task:
    """Return the rows of `task` whose operands a table lists in its columns `a` and `b`."""
    operands = read_table(path, ["a", "b"])[["a", "b"]].apply(pd.to_numeric, errors="coerce")
    task_operands = pd.MultiIndex.from_frame(task.table[["start", "offset"]])
    row_indices = task_operands.get_indexer(pd.MultiIndex.from_frame(operands))
    if (row_indices < 0).any():
        raise InvalidValueError(
            f"{path}, {operands.index[row_indices.argmin()]}: a and b must be integers from 0 to "
            f"{len(task.labels) - 1}."
        )
    return task.take(row_indices)
