"""The Typer application, with a command for each registered study."""

from typing import Annotated

import typer

from tl_cyclic import __version__
from tl_cyclic.studies.registry import get_studies

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"tl-cyclic {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Find, test and steer the circles inside language models."""


for command_name, study in get_studies().items():
    app.command(command_name)(study.load_member("command", "run_command"))
