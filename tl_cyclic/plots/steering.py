"""Plot a steering matrix, and steering accuracy by layer."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import GRAY, LINE_COLORS, add_legend, draw_heatmap, prepare_axes, set_tick_labels
from .fonts import use_fallback_fonts


@use_fallback_fonts
def plot_steering(matrix: pd.DataFrame, title: str, ax: Axes | None) -> Axes:
    """Draw the mean probability of each answer (columns) for each steering target (rows)."""
    ax = prepare_axes(ax, (4.8, 4))
    draw_heatmap(ax, matrix, "mean probability")
    ax.set(xlabel="the model's answer", ylabel="the number steered to")
    ax.set_title(title, fontsize="medium")
    return ax


@use_fallback_fonts
def plot_rewrites(frequencies: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw how often each label is generated (columns) instead of each unedited one (rows)."""
    ax = prepare_axes(ax, (4.8, 4))
    draw_heatmap(ax, frequencies, "relative frequency")
    ax.set(xlabel="written", ylabel="about to be written")
    return ax


def plot_scan(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw top-1 accuracy by layer, with one line for each method and strength."""
    ax = prepare_axes(ax, (6.5, 3.4))
    styles = dict(zip(table["method"].unique(), cycle(["o-", "x:", "s--", "^-."])))
    colors = dict(zip(table["strength"].unique(), cycle(LINE_COLORS)))
    for (method, strength), rows in table.groupby(["method", "strength"], sort=False):
        rows = rows.sort_values("layer")
        color = colors[strength]
        label = f"{'the edit' if method == 'pattern' else method}, strength {strength:g}"
        ax.plot(rows["layer"], rows["top1"], styles[method], color=color, ms=4, label=label)
        ax.vlines(rows["layer"], rows["top1_low"], rows["top1_high"], color=color, lw=1)
    ax.set(xlabel="layer", ylabel="top-1 steering accuracy", ylim=(-0.03, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return add_legend(ax)


def plot_reuse(layer_scores: pd.DataFrame, selected_layer: int, ax: Axes | None) -> Axes:
    """Draw each task's base-10 `coherence` and its `cycle_r2` by layer."""
    ax = prepare_axes(ax, (6.5, 3.6))
    for (name, rows), color in zip(layer_scores.groupby("task", sort=False), cycle(LINE_COLORS)):
        scanned = rows.dropna(subset="coherence")
        options: dict = {"color": color, "ms": 4}
        ax.plot(scanned["layer"], scanned["coherence"], "o-", label=f"{name}: base 10", **options)
        r2 = rows["cycle_r2"].clip(lower=0)
        ax.plot(rows["layer"], r2, "--", label=f"{name}: own period", **options)
    ax.axvline(selected_layer, color=GRAY, lw=0.8)
    ax.set(xlabel="layer", ylabel="coherence or R²", ylim=(-0.03, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return add_legend(ax)


def plot_transfer(
    table: pd.DataFrame, format_period: Callable[[float], str], ax: Axes | None
) -> Axes:
    """Draw each period's R² on a new task, with and without the mean shift, and its coherence."""
    ax = prepare_axes(ax, (6.5, 3.2))
    positions = np.arange(len(table))
    labels = {"r2": "R²", "r2_centred": "R², mean shift removed", "coherence": "coherence"}
    for index, (column, label) in enumerate(labels.items()):
        heights = table[column].clip(lower=-1)
        bars = ax.bar(
            positions + 0.28 * (index - 1), heights, 0.28, color=LINE_COLORS[index], label=label
        )
        clipped = table[column].map(lambda score: f"{score:.1f}" if score < -1 else "")
        ax.bar_label(bars, clipped, fontsize="x-small", label_type="center", rotation=90)
    ax.axhline(0, color=GRAY, lw=0.8)
    set_tick_labels(ax.xaxis, list(map(format_period, table["period"])))
    ax.set(xlabel="period", ylabel="score on the new task")
    return add_legend(ax)
