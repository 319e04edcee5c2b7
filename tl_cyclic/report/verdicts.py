"""Format the notices and verdicts that open a report and a command's output."""

import textwrap
from typing import Any

from tl_cyclic.results import format_number
from tl_cyclic.studies.scoring import Notice, format_estimate

_LINE_WIDTH = 100
_INDENT = "    "


def get_notices(findings: list[str]) -> list[str]:
    """Return those of `findings` that limit the validity of the whole study."""
    return [finding for finding in findings if isinstance(finding, Notice)]


def format_verdicts(study: Any) -> str:
    """Format the notices and verdicts of `study` for a terminal, with each detail under its row."""
    lines = get_notices(study.findings())
    verdicts = study.verdicts().to_dict("records")
    rows = [("question", "verdict", "statistic [95% interval]", "control")]
    for row in verdicts:
        estimate = format_estimate(row["statistic"], row["low"], row["high"])
        rows.append((row["question"], row["verdict"], estimate, format_number(row["control"])))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    details = ["", *(row["detail"] for row in verdicts)]
    for cells, detail in zip(rows, details, strict=True):
        lines.append("  ".join(map(str.ljust, cells, widths, strict=True)).rstrip())
        lines += textwrap.wrap(
            detail, _LINE_WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT
        )
    return "\n".join(lines)
