"""The setup, error handling and output that every command shares."""

import gc
import os
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import typer
lazy from transformers.utils.logging import disable_progress_bar

from tl_cyclic.errors import InvalidValueError, TLCyclicError, WriteError
from tl_cyclic.io import OutputDirectory, find_nearest_existing_directory
lazy from tl_cyclic.engine import (
    get_world_size,
    is_main_process,
    send_error,
    spmd_mode,
    synchronize_processes,
)
lazy from tl_cyclic.models import Model, load_model
lazy from tl_cyclic.progress import set_progress_bars
lazy from tl_cyclic.report import format_verdicts, get_file_names, write


class CommandContext:
    """One invocation of a command.

    Attributes:
        name: The command's name.
        options: The value of each option, by parameter name.
    """

    def __init__(self, context: typer.Context, exit_stack: ExitStack) -> None:
        self.name = str(context.info_name)
        self.options = context.params
        self._exit_stack = exit_stack

    def load_model(self) -> Model:
        """Load `--model`, with `--device`, `--dtype` and `--trust-remote-code`."""
        self._exit_stack.enter_context(spmd_mode())
        get_world_size()  # Under a launcher, joining the process group selects this rank's GPU.
        if self.options.get("progress") is False:
            disable_progress_bar()  # transformers shows its own while it loads weights
        arguments = {name: self.options[name] for name in ("device", "dtype", "trust_remote_code")}
        model = load_model(self.options["model"], **arguments)
        self.finish_setup()
        return model

    def finish_setup(self) -> None:
        """Apply `--progress`, and resume garbage collection without the imported objects."""
        if self.options.get("progress") is not None:
            set_progress_bars(self.options["progress"])
        gc.freeze()
        self._exit_stack.callback(gc.unfreeze)
        gc.enable()

    def write_report(self, study: Any, **resolved_options: object) -> None:
        """Print the verdicts of `study` and write its report, on the main process only.

        Args:
            study: The result.
            resolved_options: The values that the command selected for omitted options.
        """
        if not is_main_process():
            return
        typer.echo(format_verdicts(study))
        arguments = ["tl-cyclic", self.name]
        for name, value in _iter_option_values(self.options | resolved_options):
            flag = f"--{name.replace('_', '-')}"
            arguments += [flag] if value is True else [flag, str(value)]
        output_directory = self.options["out"]
        try:
            page_path = write(study, output_directory, shlex.join(arguments))
        except OSError as error:
            raise WriteError(f"Cannot write a report to {output_directory}: {error}") from error
        typer.echo(f"Report: {page_path}")


@contextmanager
def command_context(
    context: typer.Context, excluded_tables: Collection[str] = ()
) -> Iterator[CommandContext]:
    """Run a command's body. Print warnings as notes, and exit with status 1 on an error.

    Under a launcher, an error in one process ends the command in all.

    Args:
        context: The command's Typer context.
        excluded_tables: The tables that this run's report cannot contain.
    """
    is_launched = "WORLD_SIZE" in os.environ  # Without a launcher, an early error imports no torch.
    try:
        with warnings.catch_warnings(), ExitStack() as exit_stack:
            print_note_once = cache(lambda text: typer.echo(f"Note: {text}", err=True))
            warnings.showwarning = lambda message, *_, **__: print_note_once(str(message))
            command = CommandContext(context, exit_stack)
            _check_output_directory(command, excluded_tables)
            if gc.isenabled():  # The imports create millions of objects, and no garbage.
                gc.disable()
                exit_stack.callback(gc.enable)
            yield command
            if is_launched:
                synchronize_processes()
    except Exception as error:
        typer.echo(_format_error(error, context.params), err=True)
        if is_launched:
            send_error(error)
        if os.environ.get("TL_CYCLIC_DEBUG"):
            raise
        raise typer.Exit(1) from None


def _iter_option_values(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each option that is set, once for each repetition."""
    for name, values in options.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                yield name, value


def _get_option_paths(options: Mapping[str, Any]) -> list[Path]:
    """Return every option value that could be a path."""
    values = (value for _, value in _iter_option_values(options))
    return [Path(value) for value in values if value and isinstance(value, str | Path)]


def _format_error(error: Exception, options: Mapping[str, Any]) -> str:
    """Return one line for an error that the user can correct, and a bug notice for any other."""
    if isinstance(error, TLCyclicError) or _is_option_path_error(error, options):
        return f"Error: {error}"
    return (
        f"Error: unexpected {type(error).__name__}: {error}\n"
        "This is a bug in tl_cyclic. Set TL_CYCLIC_DEBUG=1 and rerun to get the traceback."
    )


def _is_option_path_error(error: Exception, options: Mapping[str, Any]) -> bool:
    """Return whether `error` is an OSError about a path at or under one of `options`."""
    if not isinstance(error, OSError):
        return False
    # safetensors sets no `filename`, and ends its message with the path.
    error_path = Path(str(error.filename or str(error).partition(": ")[2])).absolute()
    return any(error_path.is_relative_to(path.absolute()) for path in _get_option_paths(options))


def _check_output_directory(command: CommandContext, excluded_tables: Collection[str]) -> None:
    """Raise before the run if its report could not be written. Nothing is created."""
    output_directory = Path(command.options["out"])
    try:
        TemporaryFile(dir=find_nearest_existing_directory(output_directory)).close()
    except OSError as error:
        raise InvalidValueError(
            f"Cannot write a report to {output_directory}: {error.strerror}."
        ) from error
    input_files = [path for path in _get_option_paths(command.options) if path.is_file()]
    file_names = get_file_names(command.name, excluded_tables)
    OutputDirectory(output_directory).check_conflicts(file_names, input_files)
