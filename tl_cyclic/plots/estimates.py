"""Plot proportions with their intervals and controls."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .axes import BLUE, ORANGE, add_legend, escape_text, prepare_axes
from .fonts import use_fallback_fonts


@use_fallback_fonts
def plot_estimates(table: pd.DataFrame, quantity: str, control_name: str, ax: Axes | None) -> Axes:
    """Draw a bar for each row of `table`, whose columns are value, low, high and control."""
    ax = prepare_axes(ax, (5.4, 2.6))
    values, low, high, controls = table.to_numpy(float).T
    positions = np.arange(len(table))
    ax.barh(positions, values, 0.6, color=BLUE, alpha=0.6)
    if np.isfinite(low).any():
        ax.hlines(positions, low, high, color="black", label="95% interval")
    if np.isfinite(controls).any():
        ax.plot(controls, positions, "D", color=ORANGE, ms=5, clip_on=False, label=control_name)
    for position, value in enumerate(values):
        ax.text(1.03, position, f"{value:.1%}", va="center", fontsize="small")
    ax.set_yticks(positions, map(escape_text, table.index))
    ax.set(xlabel=quantity, xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
    return add_legend(ax)
