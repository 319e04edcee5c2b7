"""Plot interchange accuracy by layer and rank, and the neurons that write a subspace."""

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    LINE_COLORS,
    add_legend,
    draw_band,
    draw_heatmap,
    escape_text,
    prepare_axes,
)
from .fonts import use_fallback_fonts

_ACCURACY_AXIS = {"ylabel": "interchange accuracy", "ylim": (-0.03, 1.03)}
_CONTROL_STYLES = {
    "whole": ("whole vector", "-"),
    "principal": ("principal components", "s--"),
    "random": ("random subspace", "x-."),
    "no_edit": ("no edit", ":"),
}


@use_fallback_fonts
def plot_layer_scan(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw interchange accuracy by layer, with one line for each variable and position."""
    ax = prepare_axes(ax, (7, 3.2))
    lines = table.groupby(["variable", "position"], sort=False)
    for ((variable, position), rows), color, marker in zip(lines, LINE_COLORS, "os^", strict=False):
        label = escape_text(f"{variable}, at {_describe_position(position, variable)}")
        ax.plot(rows["layer"], rows["accuracy"], f"{marker}-", color=color, ms=4, label=label)
        draw_band(ax, rows["layer"], rows, color)
    ax.axhline(table["no_edit"].mean(), color=GRAY, ls=":", label="no edit")
    ax.set(xlabel="layer whose whole vector is swapped", **_ACCURACY_AXIS)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return add_legend(ax)


def _describe_position(position: str, variable: str) -> str:
    """Describe the `position` column of a layer scan: "last", an index or a slot's name."""
    if position == "last":
        return "the last token"
    if position == variable:
        return "its own token"
    if position.removeprefix("-").isdigit():
        return f"position {position}"
    return f"the {position}'s token"


def plot_ranks(table: pd.DataFrame, selected_layer: int, ax: Axes | None) -> Axes:
    """Draw interchange accuracy by subspace rank, with the controls at `selected_layer`."""
    ax = prepare_axes(ax, (7, 3.2))
    for (layer, rows), color in zip(table.groupby("layer"), cycle(LINE_COLORS)):
        ax.plot(rows["rank"], rows["das"], "o-", color=color, label=f"learned, layer {layer}")
        draw_band(ax, rows["rank"], rows, color)
    rows = table[table["layer"] == selected_layer]
    for column, (label, style) in _CONTROL_STYLES.items():
        if column in ("whole", "no_edit"):
            ax.axhline(rows[column].iloc[0], color=GRAY, ls=style, lw=1, label=label)
        else:
            ax.plot(rows["rank"], rows[column], style, color=GRAY, lw=1, ms=4, label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(rows["rank"], rows["rank"].astype(str))
    ax.minorticks_off()
    ax.set(xlabel=f"dimensions swapped (controls at layer {selected_layer})", **_ACCURACY_AXIS)
    return add_legend(ax)


def plot_bars(table: pd.DataFrame, quantity: str, ax: Axes | None) -> Axes:
    """Draw a group of bars for each row of `table`, whose values are from 0 to 1."""
    ax = prepare_axes(ax, (7, 3))
    width = 0.8 / table.shape[1]
    for index, (name, color) in enumerate(zip(table, (BLUE, LIGHT_GRAY), strict=False)):
        positions = np.arange(len(table)) + (index + 0.5) * width - 0.4
        bars = ax.bar(positions, table[name], width, color=color, label=name)
        ax.bar_label(bars, fmt="%.2f", fontsize="small")
    ax.set_xticks(range(len(table)), [name.replace("_", " ") for name in table.index])
    ax.set(ylabel=quantity, ylim=(0, 1.1))
    return add_legend(ax) if table.shape[1] > 1 else ax


@use_fallback_fonts
def plot_tuning(tuning: pd.DataFrame, periods: pd.Series | None, ax: Axes | None) -> Axes:
    """Draw z-scores of `tuning`, whose rows are totals and columns neurons sorted by `periods`."""
    ax = prepare_axes(ax, (8, 5))
    z_scores = (tuning - tuning.mean()) / tuning.std().replace(0, 1)
    draw_heatmap(ax, z_scores.T, "mean firing, as a z-score", limit=2.5)
    ax.set(xlabel=escape_text(tuning.index.name), ylabel="layer.neuron")
    if periods is not None:
        counts = periods.astype(object).fillna("none").value_counts(sort=False)
        ax.hlines(counts.cumsum().iloc[:-1] - 0.5, -0.5, len(tuning) - 0.5, color="black", lw=1)
        ax.set_yticks(counts.cumsum() - counts / 2 - 0.5, counts.index)
        ax.set(ylabel="neurons, by period and then residue")
    return ax
