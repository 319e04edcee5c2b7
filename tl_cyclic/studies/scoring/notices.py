"""Findings that limit the validity of a whole study."""


class Notice(str):
    """A finding that reports and commands show above the table of verdicts."""

    __slots__ = ()


LOW_ACCURACY_NOTICE = Notice(
    "The model cannot do this task well, so interpret the results with caution."
)
