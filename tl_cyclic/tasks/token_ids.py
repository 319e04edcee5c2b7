"""Tasks whose prompts and answers are token ids. A label is then its ids as text: "8" or "1 2"."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import pandas as pd

from tl_cyclic.errors import InvalidValueError

TokenIds = tuple[int, ...]


def as_id_table(table: pd.DataFrame) -> pd.DataFrame:
    """Validate the ids, and store them as hashable tuples. Single-id answers become integers."""
    prompts = _parse_id_column(table, "prompt")
    if not pd.api.types.is_integer_dtype(table["answer"]) or not table["answer"].min() >= 0:
        answers = _parse_id_column(table, "answer")
        is_single = all(len(ids) == 1 for ids in answers)
        table = table.assign(answer=[ids[0] for ids in answers] if is_single else answers)
    return table.assign(prompt=prompts)


def _parse_id_column(table: pd.DataFrame, column: str) -> list[TokenIds]:
    return [_parse_ids(cell, column, index) for index, cell in enumerate(table[column].tolist())]


def _parse_ids(cell: Any, column: str, row_index: int) -> TokenIds:
    """Convert a list, array or tensor of non-negative integers to a tuple."""
    ids = cell.tolist() if hasattr(cell, "tolist") else cell
    ids = [ids] if column == "answer" and isinstance(ids, Integral) else ids
    if isinstance(ids, list | tuple):
        if set(map(type, ids)) == {int} and min(ids) >= 0:
            return tuple(ids)
        if any(hasattr(item, "tolist") for item in ids):
            items = [item.tolist() if hasattr(item, "tolist") else item for item in ids]
            return _parse_ids(items, column, row_index)
    raise InvalidValueError(
        f"The {column} in row {row_index} is {cell!r:.60}. The task's first prompt is a list of "
        "token ids, so every prompt must be one, and every answer an id or a list of ids."
    )


def format_id_label(answer: Any) -> str:
    """Return the label of one token id or of a sequence of ids."""
    return " ".join(map(str, answer)) if isinstance(answer, list | tuple) else str(int(answer))


def parse_id_labels(labels: Iterable[str]) -> tuple[TokenIds, ...]:
    """Return the token ids of each label."""
    invalid_labels = [label for label in labels if not label.replace(" ", "").isdecimal()]
    if invalid_labels:
        raise InvalidValueError(
            f"In a task of token ids, `labels` must be ids too; got {invalid_labels[0]!r}."
        )
    return tuple(tuple(map(int, label.split())) for label in labels)
