"""The options that the commands share, and their parsers."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tl_cyclic.errors import InvalidValueError

SMOL_LM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
ADDITION_TASKS = ("addition-units", "addition-tens", "addition")
CYCLE_TASKS = ("months", "weekdays", "hours")
TASK_NAMES = (
    *ADDITION_TASKS,
    *CYCLE_TASKS,
    "weekday-sequence",
    "month-sequence",
    "weekday-phrasings",
)
TASK_HELP = f"A .toml file, a table, or one of {', '.join(TASK_NAMES)}."
_MODEL_PANEL = "Loading the model"
_LAYER_RANGE = re.compile(r"\s*(-?\d{1,3})(?:-(-?\d{1,3}))?\s*")


class DtypeName(StrEnum):
    """The values of `--dtype`."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _parse_layer_ranges(text: str) -> list[tuple[int, int]]:
    """Return the inclusive bounds of each comma-separated layer or range in `text`."""
    error = typer.BadParameter(f"Expected layers such as 9, 7-10, 0,4,8 or -1; got {text!r}.")
    ranges = []
    for part in text.split(","):
        match = _LAYER_RANGE.fullmatch(part)
        if not match:
            raise error
        first = int(match[1])
        last = int(match[2] or match[1])
        if first > last and (first < 0) == (last < 0):
            raise error
        ranges.append((first, last))
    return ranges


def parse_layers(text: str | None, layer_count: int) -> list[int] | None:
    """Return the sorted layers that `--layers` names. Negative layers count from the end."""
    if text is None:
        return None
    layers: set[int] = set()
    for bounds in _parse_layer_ranges(text):
        # A layer that is out of range is left unchanged, for the study to reject.
        first, last = (
            bound + layer_count if -layer_count <= bound < 0 else bound for bound in bounds
        )
        if first > last:
            raise InvalidValueError(
                f"--layers {text} has an empty range in a model with {layer_count} layers."
            )
        layers.update(range(first, last + 1))
    return sorted(layers)


def _validate_layers(text: str | None) -> str | None:
    if text is not None:
        _parse_layer_ranges(text)
    return text


def build_layers_option(default_description: str) -> typer.models.OptionInfo:
    """Return the `--layers` option of a command."""
    return typer.Option(
        help=f"Such as 9, 7-10, 0,4,8 or -1 for the last. By default {default_description}.",
        callback=_validate_layers,
    )


def parse_position(text: str) -> int | str:
    """Return `--position` as a token index, or else as the name of a template slot."""
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else text


def parse_chat_options(chat: bool, assignments: list[str] | None) -> bool | dict[str, Any]:
    """Combine `--chat` and each `--chat-variable NAME=VALUE` into a study's `chat` argument."""
    variables = {}
    for assignment in assignments or ():
        name, separator, text = assignment.partition("=")
        if not separator or not name.isidentifier():
            raise typer.BadParameter(f"Expected NAME=VALUE; got {assignment!r}.")
        if name in variables:
            raise typer.BadParameter(f"The variable {name!r} is given more than once.")
        is_boolean = text.lower() in ("true", "false")
        try:
            variables[name] = json.loads(text.lower() if is_boolean else text)
        except ValueError:
            variables[name] = text
    return variables or chat


def _validate_chat_variables(assignments: list[str] | None) -> list[str] | None:
    parse_chat_options(True, assignments)
    return assignments


ModelName = Annotated[
    str, typer.Option(help="A Hugging Face name or a directory.", rich_help_panel=_MODEL_PANEL)
]
Device = Annotated[
    str | None,
    typer.Option(
        help="Such as cpu or cuda:1, or auto to shard the model. By default the best available.",
        rich_help_panel=_MODEL_PANEL,
    ),
]
Dtype = Annotated[
    DtypeName, typer.Option(help="The dtype of the weights.", rich_help_panel=_MODEL_PANEL)
]
RemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code",
        help="Run code from the model's repository.",
        rich_help_panel=_MODEL_PANEL,
    ),
]
Chat = Annotated[bool, typer.Option("--chat", help="Put each prompt in the model's chat template.")]
ChatVariables = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="A chat template variable, such as date=2025-03-31; repeat for more. Implies --chat.",
        callback=_validate_chat_variables,
    ),
]
OutputDirectoryOption = Annotated[Path, typer.Option(help="The report's directory.")]
PositionOption = Annotated[
    str, typer.Option(help="A token index, or a template slot such as start.")
]
Progress = Annotated[
    bool | None,
    typer.Option("--progress/--no-progress", help="Show progress bars. They are on by default."),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**31, help="The seed of every sample, split and control.")
]
Shots = Annotated[
    int | None, typer.Option(min=0, help="Few-shot examples before each prompt of a built-in task.")
]
SiteOption = Annotated[str, typer.Option(help="The hook site, such as resid_post or neurons.")]
TaskOrAddition = Annotated[
    str | None, typer.Option(help=f"{TASK_HELP} By default the addition that suits the tokenizer.")
]
