"""Tabulate and format estimates with their intervals."""

from collections.abc import Mapping
from math import isnan

import numpy as np
import pandas as pd

from tl_cyclic.results import format_number
from tl_cyclic.stats import Estimate


def clip_estimate(estimate: Estimate, low: float, high: float = np.inf) -> Estimate:
    """Clip the statistic and its bounds to the range of possible values."""
    return Estimate(*np.clip(estimate, low, high).tolist())


def flatten_estimates(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Return each statistic under its name, and then the bounds as `NAME_low` and `NAME_high`."""
    row = {name: estimate.statistic for name, estimate in estimates.items()}
    for name, estimate in estimates.items():
        row |= {f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row


def format_bounds(low: float, high: float) -> str:
    """Format an interval in brackets, or return an empty string if it has no bounds."""
    if isnan(low) and isnan(high):
        return ""
    return f"[{format_number(low)}, {format_number(high)}]"


def format_estimate(statistic: float, low: float, high: float) -> str:
    """Format a statistic and its interval, as in "0.97 [0.85, 1.00]"."""
    return f"{format_number(statistic)} {format_bounds(low, high)}".rstrip()


def format_estimate_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Merge each column `NAME` with `NAME_low` and `NAME_high` into one column of text."""
    for name in table.columns:
        bounds = [f"{name}_low", f"{name}_high"]
        if set(bounds) <= set(table.columns):
            texts = [format_estimate(*row) for row in table[[name, *bounds]].to_numpy(float)]
            table = table.drop(columns=bounds).assign(**{name: texts})
    return table
