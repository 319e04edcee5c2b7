"""Formatting of periods for tables, plots and messages."""

from collections.abc import Iterable
from fractions import Fraction

_MAX_LISTED_PERIODS = 8


def format_period(period: float) -> str:
    """Format a period, such as "10", "2.5", "10/3" or "59/13"."""
    if period % 1 == 0:
        return str(int(period))
    fraction = Fraction(float(period)).limit_denominator(1000)
    decimal = f"{period:.6g}"
    is_fraction = abs(fraction / period - 1) < 1e-12 and len(decimal.replace(".", "")) > 4
    return str(fraction) if is_fraction else decimal


def format_periods(periods: Iterable[float]) -> str:
    """Join the formatted periods with commas, and elide the middle of a long list."""
    names = list(map(format_period, periods))
    return ", ".join(names if len(names) <= _MAX_LISTED_PERIODS else [*names[:2], "…", names[-1]])
