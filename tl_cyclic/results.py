"""The base class of results, and the text formatting that they share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from math import isnan, nan
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from . import plots

CANNOT_TELL = "cannot tell"

_MAX_DISPLAY_ROWS = 60


class Verdict(NamedTuple):
    """One row of a table of verdicts.

    Attributes:
        question: A short name.
        statistic, low, high: The deciding statistic and its 95% interval, which may be NaN.
        control: The same statistic under the control, or NaN.
        verdict: A word or two, which may be `CANNOT_TELL`.
        detail: One sentence that names the statistic and the control, or says what is missing.
    """

    question: str
    statistic: float = nan
    low: float = nan
    high: float = nan
    control: float = nan
    verdict: str = CANNOT_TELL
    detail: str = ""


def tabulate_verdicts(verdicts: Iterable[Verdict]) -> pd.DataFrame:
    """Return `verdicts` as a table, with a column for each field."""
    table = pd.DataFrame(list(verdicts), columns=Verdict._fields)
    return table.astype(dict.fromkeys(["statistic", "low", "high", "control"], float))


def create_unknown_settings() -> dict[str, Any]:
    """Return the `settings` of a result that no public function made. None means unknown."""
    keys = ("function", "seed", "thresholds", "prompts", "model", "versions", "arguments")
    return dict.fromkeys(keys)


@dataclass(frozen=True, eq=False, repr=False)
class _SettingsField:
    """The field that every result inherits, so that `dataclasses.replace` copies it."""

    settings: dict[str, Any] = field(default_factory=create_unknown_settings, kw_only=True)


class Result(_SettingsField):
    """A result that prints its `summary` and `table`, and in a notebook also shows its `plot`.

    Attributes:
        settings: A JSON-serializable dict that describes the call: its `function`, its `seed`, the
            decision `thresholds`, a digest of the `prompts`, the `model`, the library `versions`
            and the other `arguments`. A value is None if it is unknown or does not apply.
        default_thresholds: The decision thresholds of this class that are not arguments.
    """

    default_thresholds: ClassVar[Mapping[str, Any]] = {}
    table: pd.DataFrame

    def summary(self) -> str:
        """Return the main findings as text."""
        raise NotImplementedError

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the default plot on `ax` or on a new figure, and return the axes."""
        raise NotImplementedError

    def _get_display_table(self) -> pd.DataFrame:
        """Return the table to print under the summary."""
        return self.table

    def __repr__(self) -> str:
        table = self._get_display_table().to_string(
            index=False, max_rows=_MAX_DISPLAY_ROWS, float_format=format_number
        )
        return f"{self.summary()}\n{table}"

    def _repr_html_(self) -> str:
        table = self._get_display_table().to_html(
            index=False, max_rows=_MAX_DISPLAY_ROWS, float_format=format_number
        )
        image_url = plots.render_data_url(self.plot)
        # The CSS classes stop MathJax from rendering "$x$" as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<pre style="white-space: pre-wrap">{escape(self.summary())}</pre>{table}'
            f'<img src="{image_url}" alt="The result\'s plot" style="max-width: 100%">'
            "</div>"
        )


def format_number(value: object) -> str:
    """Format a float with a precision that suits its magnitude, and any other value with `str`."""
    if value is pd.NA:
        return "–"
    if not isinstance(value, float):
        return str(value)
    if isnan(value):
        return "–"
    if abs(value) >= 100 or (value > 1 and value.is_integer()):
        return f"{value:,.0f}"
    return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.2f}"


def join_with_and(items: Iterable[object]) -> str:
    """Join `items` as an English list, such as "2, 5 and 10"."""
    *others, last = [str(item) for item in items] or [""]
    return f"{', '.join(others)} and {last}" if others else last
