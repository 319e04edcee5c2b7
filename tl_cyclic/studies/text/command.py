"""The `tl-cyclic text` command."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tl_cyclic import tasks
from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import load_task
from tl_cyclic.cli.options import (
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    Progress,
    RemoteCode,
    Seed,
    SiteOption,
    build_layers_option,
    parse_layers,
)
from tl_cyclic.errors import InvalidValueError
lazy from tl_cyclic.tokenization import label_tokens

lazy from . import TextConfig, text_study
lazy from .documents import load_python_topics, read_documents

PYTHIA = "EleutherAI/pythia-160m"
_DEFAULT_WIDTH = 150
_DEFAULT_COUNT_ROWS = "count >= 20"


class _Variable(NamedTuple):
    """A labeller and its column, with the period of its label."""

    name: str
    labeller: Callable
    period: float | None


def run_command(
    context: typer.Context,
    model: ModelName = PYTHIA,
    texts: Annotated[
        Path | None,
        typer.Option(
            help="A text file, or a table whose optional `source` column is held out whole. "
            "By default Python's documentation topics."
        ),
    ] = None,
    out: OutputDirectoryOption = Path("results/text"),
    width: Annotated[
        int | None,
        typer.Option(
            min=2,
            help=f"Wrap the texts at this many characters. Without --texts, {_DEFAULT_WIDTH}.",
        ),
    ] = None,
    pattern: Annotated[
        str | None,
        typer.Option(
            help="Study the `number` that this regular expression, or its group, matches."
        ),
    ] = None,
    cycle: Annotated[
        str | None,
        typer.Option(help="Study the `number` of the labels of this task, such as months."),
    ] = None,
    period: Annotated[float | None, typer.Option(help="The variable's period, if any.")] = None,
    rows: Annotated[
        str | None,
        typer.Option(
            help="A query for the tokens to fit and ablate. By default all labelled tokens, or "
            f"'{_DEFAULT_COUNT_ROWS}' for the `count` of characters in the line."
        ),
    ] = None,
    targets: Annotated[
        str | None,
        typer.Option(
            help="A query for the tokens whose loss is tested. By default those before a line "
            "break, or the labelled tokens with --pattern or --cycle."
        ),
    ] = None,
    layers: Annotated[str | None, build_layers_option("all")] = None,
    site: SiteOption = "resid_post",
    scan_rows: Annotated[
        int, typer.Option(min=100, help="The number of tokens on which every layer is scored.")
    ] = 8000,
    test_tokens: Annotated[
        int, typer.Option(min=100, help="The number of held-out tokens for the loss.")
    ] = 6000,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Find and ablate a variable of running text, such as the characters since a line break."""
    with command_context(context) as command:
        variable = _select_variable(pattern, cycle, period)
        is_count = variable.name == "count"
        if texts is None:
            width = width or _DEFAULT_WIDTH
            documents = load_python_topics(width)
        else:
            documents = read_documents(texts, width, needs_line_breaks=is_count)
        if is_count:
            rows = rows or _DEFAULT_COUNT_ROWS
        else:
            targets = targets or "number.notna()"
        loaded_model = command.load_model()
        labellers: dict[str, Any] = {variable.name: variable.labeller}
        tokens = label_tokens(loaded_model, documents["text"], **labellers)
        if not is_count and tokens.table["number"].isna().all():
            raise InvalidValueError(f"No text has a match of {pattern or cycle!r}.")
        if "source" in documents:
            tokens.table["source"] = documents["source"].to_numpy()[tokens.table["document"]]
        study = text_study(
            loaded_model,
            tokens,
            variable.name,
            rows=rows,
            targets=targets,
            groups="source" if "source" in documents else "document",
            period=variable.period,
            layers=parse_layers(layers, loaded_model.cfg.n_layers),
            site=site,
            seed=seed,
            config=TextConfig(scan_rows=scan_rows, test_tokens=test_tokens),
        )
        command.write_report(study, width=width, rows=rows, targets=targets)


def _select_variable(
    pattern: str | None, cycle_name: str | None, period: float | None
) -> _Variable:
    """Return the variable that `--pattern` or `--cycle` names, or else the character count."""
    if cycle_name is not None:
        if pattern is not None or period is not None:
            raise InvalidValueError("--cycle cannot be combined with --pattern or --period.")
        cycle = load_task(cycle_name, None).cycle
        if cycle is None:
            raise InvalidValueError(f"--cycle {cycle_name} is a task without a cycle.")
        labeller = tasks.match_pattern(tasks.build_label_pattern(cycle.spellings), cycle.number)
        return _Variable("number", labeller, cycle.period if cycle.wraps else None)
    if pattern is None:
        return _Variable("count", tasks.count_line_characters, period)
    try:
        return _Variable("number", tasks.match_pattern(pattern, float), period)
    except re.error as error:
        raise InvalidValueError(
            f"--pattern {pattern!r} is not a regular expression: {error}."
        ) from None
