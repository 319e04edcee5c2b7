"""Read a task from a file: a TOML definition or a table of prompts."""

import tomllib
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from tl_cyclic.errors import InvalidValueError, TLCyclicWarning

from .chat import get_prefill
from .cycle import Cycle
from .files import TABLE_SUFFIXES, check_not_compressed, read_table, read_text
from .task import Task
from .templates import format_answer

_TOML_TYPES: dict[str, tuple[type, ...]] = {
    "labels": (list,),
    "templates": (list, str),
    "aliases": (dict,),
    "origin": (int,),
    "wraps": (bool,),
    "offsets": (list, dict),
    "spelling": (str, dict),
    "shots": (int, list),
    "space": (bool,),
    "chat": (bool, dict),
}
_CYCLE_KEYS = ("labels", "aliases", "origin", "wraps")
_BOOLEANS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(
    ["false", "no", "0", ""], False
)


def read_task(path: str | Path) -> Task:
    r"""Read a task from a file.

    Args:
        path: A `.toml` file describes a cycle: its keys are the arguments of `Cycle` and
            `Task.from_cycle`. A CSV, TSV, JSON or Parquet file lists the prompts, in the columns
            `prompt` and `answer`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("abc.toml").write_text('labels = ["A", "B", "C"]\ntemplates = "{start},"')
        >>> tc.tasks.read_task("abc.toml")
        Task(3 prompts, 3 labels: 'A,' → ' B', …)
    """
    check_not_compressed(path)
    suffix = Path(path).suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return _read_table_task(path)
    if suffix != ".toml":
        raise InvalidValueError(
            f"{path} is not a task file: its suffix must be .toml or one of {TABLE_SUFFIXES}."
        )
    text = read_text(path)
    try:
        return _build_toml_task(tomllib.loads(text))
    except (ValueError, TypeError) as error:
        raise InvalidValueError(f"{path}: {error}") from None


def _build_toml_task(document: dict[str, Any]) -> Task:
    """Validate the keys of a parsed TOML file, and build its task."""
    options = {key.lower(): value for key, value in document.items()}
    for key, value in options.items():
        if key not in _TOML_TYPES:
            raise InvalidValueError(f"{key!r} is not one of the keys {list(_TOML_TYPES)}.")
        if not isinstance(value, _TOML_TYPES[key]):
            type_names = " or ".join(value_type.__name__ for value_type in _TOML_TYPES[key])
            raise InvalidValueError(f"{key} must be a {type_names}; got {value!r:.60}.")
    missing_keys = {"labels", "templates"} - set(options)
    if missing_keys:
        raise InvalidValueError(
            f"The key {min(missing_keys)!r} is missing. It must come before any [table]."
        )
    offsets = options.get("offsets")
    if isinstance(offsets, dict):
        if set(offsets) != {"from", "to"}:
            raise InvalidValueError(
                "offsets must be a list, or a range such as {from = 1, to = 14}; "
                f"got {offsets!r:.60}."
            )
        options["offsets"] = range(offsets["from"], offsets["to"] + 1)
    spelling = options.get("spelling")
    if isinstance(spelling, dict):
        options["spelling"] = {int(offset): text for offset, text in spelling.items()}
    cycle = Cycle(**{key: options.pop(key) for key in _CYCLE_KEYS if key in options})
    return Task.from_cycle(cycle, **options)


def _read_table_task(path: str | Path) -> Task:
    """Read a task from a table of prompts, and infer its answers' spacing and its cycle."""
    table = read_table(path, ["prompt", "answer"])
    if "value" in table and "total" in table:
        raise InvalidValueError(
            f"{path} has both `value` and `total`, which are synonyms. Keep one."
        )
    _convert_numeric_columns(path, table)
    space_flags = pd.Series("", table.index)
    if "space" in table:
        space_flags = table.pop("space").str.strip().str.lower()
    is_invalid = ~space_flags.isin(list(_BOOLEANS))
    if is_invalid.any():
        raise InvalidValueError(
            f"{path}, {is_invalid.idxmax()}: space must be true, false or empty."
        )
    for name in table.filter(["test_only", "wraps"]):
        table[name] = table[name].str.strip().str.lower().map(_BOOLEANS)
        is_invalid = table[name].isna()
        if is_invalid.any():
            raise InvalidValueError(f"{path}, {is_invalid.idxmax()}: {name} must be true or false.")
    # Spreadsheets hide leading spaces, so a missing one may be unintentional.
    is_space_unresolved = (space_flags == "") & ~table["answer"].str[0].str.isspace()
    if len(set(map(type, table["prompt"]))) > 1:
        raise InvalidValueError(
            f"{path} mixes texts and lists of messages as its prompts. Use one type."
        )
    # A new turn, like a new line, has no space before its first word.
    endings = [
        prompt if isinstance(prompt, str) else get_prefill(prompt) or "\n"
        for prompt in table["prompt"]
    ]
    answers = list(
        map(_apply_spacing, endings, table["answer"].str.rstrip(" "), space_flags, strict=True)
    )
    table = table.rename(columns={"value": "total"}).assign(answer=answers)
    return Task(table, cycle=_infer_cycle(table), open_spaces=is_space_unresolved)


def _convert_numeric_columns(path: str | Path, table: pd.DataFrame) -> None:
    """Convert the numeric columns in place. Only `value` and `total` have to be numeric."""
    for name in table.filter(regex=r"^(value|total|start|offset|.*_char)$"):
        numbers = pd.to_numeric(table[name].str.replace("−", "-"), errors="coerce")
        is_finite = numbers.abs().lt(float("inf"))
        if is_finite.all():
            table[name] = numbers if (numbers % 1).any() else numbers.astype(int)
        elif name in ("value", "total"):
            location = is_finite.idxmin()
            raise InvalidValueError(
                f"{path}, {location}: the {name} {table[name][location]!r} "
                "is not a number such as 7 or 2.5."
            )


def _apply_spacing(prompt: str, answer: str, space_flag: str) -> str:
    """Return `answer` with the leading space that `space_flag` sets, or else the inferred one."""
    if space_flag:
        return format_answer(prompt, answer.removeprefix(" "), _BOOLEANS[space_flag])
    is_next_digit = prompt[-1].isdigit() and answer[0].isdigit()
    return answer if answer[0].isspace() or is_next_digit else format_answer(prompt, answer)


def _infer_cycle(table: pd.DataFrame) -> Cycle | None:
    """Return the answers as a cycle, if `total` modulo their count determines each of them."""
    if "total" not in table or not pd.api.types.is_integer_dtype(table["total"]):
        return None
    answers = table["answer"].str.removeprefix(" ")
    origin = int(table["total"].min())
    period = answers.nunique()
    steps = table["total"] - origin
    answers_by_residue = answers.groupby(steps % period).unique()
    if period < 2 or len(answers_by_residue) < period or answers_by_residue.map(len).max() > 1:
        return None
    labels = [group[0] for group in answers_by_residue]
    if steps.nunique() != period:  # a label repeats, so the labels wrap
        return Cycle(labels, origin)
    if steps.max() >= period:
        return None  # Non-consecutive values can have distinct residues by chance.
    if "wraps" in table:
        return Cycle(labels, origin, wraps=bool(table["wraps"].any()))
    wraps = not all(label.lstrip("-−").isdigit() for label in labels)
    if wraps:
        warnings.warn(
            f"The values span one period, so {labels[-1]!r} is assumed to wrap to {labels[0]!r}. "
            "Add a column `wraps`, with true or false, to specify whether it does.",
            TLCyclicWarning,
            stacklevel=4,
        )
    return Cycle(labels, origin, wraps=wraps)
