"""The `tl-cyclic audit` command."""

from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import load_task
from tl_cyclic.cli.options import (
    GPT2,
    TASK_HELP,
    Chat,
    ChatVariables,
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    Progress,
    RemoteCode,
    Seed,
    Shots,
    parse_chat_options,
    parse_position,
)
from tl_cyclic.errors import InvalidValueError
lazy from tl_cyclic.tasks import Cycle, Task, read_table, read_texts, read_word_sequence

from .config import QUESTIONS
lazy from . import audit_manifold

_NUMBER_PATTERN = r"[-+−$€£]?\s*\d[\d.,\s]*[%$€£]?"  # in any locale


def run_command(
    context: typer.Context,
    model: ModelName = GPT2,
    task: Annotated[
        str | None, typer.Option(help=f"{TASK_HELP} By default weekday-sequence.")
    ] = None,
    words: Annotated[
        Path | None, typer.Option(help="A file of labels in order, in place of a task.")
    ] = None,
    line: Annotated[
        bool, typer.Option("--line", help="The words do not wrap, as years do not.")
    ] = False,
    out: OutputDirectoryOption = Path("results/audit"),
    layer: Annotated[
        int | None,
        typer.Option(help="By default at 80% of the depth for a task, and a third for words."),
    ] = None,
    position: Annotated[
        str | None,
        typer.Option(
            help="A token index or a slot. By default -1 for a task, and start for words."
        ),
    ] = None,
    label: Annotated[str | None, typer.Option(help="The column to fit the manifold to.")] = None,
    texts: Annotated[
        Path | None, typer.Option(help="A file of texts that mention the labels, for occupancy.")
    ] = None,
    covariate: Annotated[
        list[str] | None,
        typer.Option(help="A column of the task, for ownership; repeat for more."),
    ] = None,
    covariates: Annotated[
        Path | None,
        typer.Option(help="A table with the column label and one for each covariate."),
    ] = None,
    question: Annotated[
        list[str] | None,
        typer.Option(help=f"One of {', '.join(QUESTIONS)}; repeat for more. By default all."),
    ] = None,
    edit_layer: Annotated[
        int | None, typer.Option(help="The layer that continuity edits. By default at most 2.")
    ] = None,
    read_layer: Annotated[int, typer.Option(help="The layer that continuity reads.")] = -1,
    prompts: Annotated[
        int, typer.Option(min=1, help="The maximum number of prompts to edit.")
    ] = 60,
    shots: Shots = None,
    chat: Chat = False,
    chat_variable: ChatVariables = None,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Test a ring for decodability, shape, continuity, occupancy, ownership and use."""
    with command_context(context) as command:
        subject = _load_subject(task, shots, words, line)
        documents = read_texts(texts)["text"].tolist() if texts else None
        covariate_values = {name: name for name in covariate or ()} | _read_covariates(covariates)
        study = audit_manifold(
            command.load_model(),
            subject,
            layer,
            position=None if position is None else parse_position(position),
            label=label,
            texts=documents,
            covariates=covariate_values or None,
            questions=question or QUESTIONS,
            edit_layer=edit_layer,
            read_layer=read_layer,
            max_prompts=prompts,
            chat=parse_chat_options(chat, chat_variable),
            seed=seed,
        )
        command.write_report(study)


def _load_subject(
    task: str | None, shots: int | None, words: Path | None, is_line: bool
) -> Task | Cycle:
    """Return the cycle of `--words`, or else the task of `--task`."""
    if words is None:
        if is_line:
            raise InvalidValueError("--line needs --words. A task has its own cycle.")
        return load_task(task or "weekday-sequence", shots)
    if task is not None or shots is not None:
        raise InvalidValueError("--words replaces the task, so omit --task and --shots.")
    labels = read_word_sequence(words)
    is_closed = not is_line and labels[-1] == labels[0]  # the list ends where it began
    return Cycle(labels[:-1] if is_closed else labels, wraps=not is_line)


def _read_covariates(path: Path | None) -> dict:
    """Return each column of the table by label, as numbers or else as categories."""
    if path is None:
        return {}
    table = read_table(path, ["label"]).apply(lambda column: column.str.strip())
    labels = table.pop("label")
    if labels.duplicated().any():
        line = labels.duplicated().idxmax()
        raise InvalidValueError(f"{path}, {line}: the label {labels[line]!r} is repeated.")
    columns = {}
    for name, cells in table.loc[:, (table != "").any()].items():
        numbers = pd.to_numeric(cells, errors="coerce")
        is_numeric = cells.str.fullmatch(_NUMBER_PATTERN).any() or numbers.notna().any()
        is_invalid = numbers.isna() if is_numeric else cells == ""
        if is_invalid.any():
            line = is_invalid.idxmax()
            expected = "a number such as 1200.5" if is_numeric else "a category"
            raise InvalidValueError(
                f"{path}, {line}: {name} must be {expected}; got {cells[line]!r}."
            )
        values = numbers if is_numeric else cells.str.casefold()
        columns[name] = dict(zip(labels, values, strict=True))
    if not columns:
        raise InvalidValueError(f"{path} has no column of values besides `label`.")
    return columns
