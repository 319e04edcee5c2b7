"""Render a report's HTML page and CSV tables."""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from tl_cyclic.results import format_number, join_with_and
from tl_cyclic.studies.scoring import format_bounds
from tl_cyclic.tasks import is_conversation, to_messages

from .names import PAGE_FILE, VERDICTS_TABLE
from .verdicts import get_notices

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class Page:
    """The contents of a report.

    Args:
        tables: The tables by name. One that is None is omitted.
        variables: The template's variables, besides `study`, `tables` and `command`.
            `tables` gains the study's verdicts.
    """

    def __init__(self, tables: Mapping[str, pd.DataFrame | None], **variables: object) -> None:
        self.tables = {name: table for name, table in tables.items() if table is not None}
        self.variables = variables


def render_files(page: Page, package: str, study: Any, command: str) -> dict[str, str]:
    """Return the text of each file by name, using the template `report.html` of `package`."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("tl_cyclic.report")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "format_number": format_number,
        "get_notices": get_notices,
        "join_with_and": join_with_and,
        "format_percent": "{:.1%}".format,
    }
    environment.globals["format_bounds"] = format_bounds
    tables = page.tables | {VERDICTS_TABLE: study.verdicts()}
    html = environment.get_template("report.html").render(
        page.variables, study=study, command=command, tables=tables
    )
    return {f"{name}.csv": format_csv(table) for name, table in tables.items()} | {PAGE_FILE: html}


def format_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV that is safe to open in a spreadsheet."""
    escaped_table = table.apply(_escape_column).rename(columns=_escape_cell)
    # Cells are quoted for the characters of the line terminator, and readers split at either.
    return escaped_table.to_csv(index=False, lineterminator="\r\n")


def _escape_column(column: pd.Series) -> pd.Series:
    # `map` would round nullable integers to floats.
    return column if column.dtype.kind in "biufmM" else column.map(_escape_cell)


def _escape_cell(cell: object) -> object:
    """Write a tuple as JSON, and prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(cell, tuple):
        return json.dumps(to_messages(cell) if is_conversation(cell) else cell, ensure_ascii=False)
    is_formula = isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
