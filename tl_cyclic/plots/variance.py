"""Plot explained variance by helix term, period and operand, and a toy model's training."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import BLUE, GRAY, LINE_COLORS, ORANGE, add_legend, escape_text, prepare_axes
from .fonts import use_fallback_fonts

_MAX_PEAK_CANDIDATES = 18


def plot_helix(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a helix's cumulative explained variance, against PCA of the same dimension."""
    ax = prepare_axes(ax, (6.5, 3.2))
    positions = range(len(table))
    ax.bar(positions, table["explained"], width=0.6, color=BLUE, label="trend and periods so far")
    ax.plot(positions, table["principal"], "o--", color=GRAY, label="as many principal components")
    labels = [
        f"{part.removeprefix('period ')}\n{dimension} dim."
        for part, dimension in zip(table["part"], table["dimensions"], strict=True)
    ]
    ax.set_xticks(positions, labels[:1] + [f"+ {label}" for label in labels[1:]])
    ax.set(xlabel="period added", ylabel="share of variance", xlim=(-0.8, max(len(table), 3) - 0.2))
    return add_legend(ax)


@use_fallback_fonts
def plot_terms(variance_ratios: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw explained variance by layer (rows) and term (columns). The last is the residual."""
    ax = prepare_axes(ax, (6.5, 3.2))
    colors = [*LINE_COLORS[: variance_ratios.shape[1] - 1], GRAY]
    for (term, line), color, marker in zip(variance_ratios.items(), colors, "osD^vP", strict=False):
        ax.plot(
            line.index, line.to_numpy(), f"{marker}-", color=color, ms=3, label=escape_text(term)
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="layer", ylabel="share of variance")
    return add_legend(ax)


@use_fallback_fonts
def plot_power(rows: pd.DataFrame, format_period: Callable[[float], str], ax: Axes | None) -> Axes:
    """Draw one layer of a power spectrum's table, with the terms stacked."""
    ax = prepare_axes(ax, (6.5, 3.2))
    has_cycle = "harmonic" in rows
    grid = rows.pivot_table("share", "period", "term", fill_value=0, sort=False)
    if has_cycle:
        frequencies = rows.groupby("period")["harmonic"].first()[grid.index].to_numpy(float)
    else:
        frequencies = 1 / grid.index.to_numpy(float)
    width = 0.8 if has_cycle else 0.004
    totals = np.zeros(len(grid))
    for (term, heights), color in zip(grid.items(), LINE_COLORS, strict=False):
        ax.bar(frequencies, heights, width, bottom=totals, color=color, label=escape_text(term))
        totals += heights.to_numpy()
    peaks: list[int] = []
    for index in np.argsort(-totals)[:_MAX_PEAK_CANDIDATES].tolist():
        separations = np.abs(frequencies[peaks] - frequencies[index])
        if totals[index] > 0.1 * totals.max() and (separations > 0.05 * frequencies.max()).all():
            peaks.append(index)
    if has_cycle:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        _annotate_peaks(ax, frequencies[peaks], totals[peaks])
    else:
        ax.set_xticks(frequencies[peaks], [format_period(grid.index[index]) for index in peaks])
    xlabel = "turns in one cycle" if has_cycle else "period (spaced by frequency)"
    ax.set(xlabel=xlabel, ylabel="share of variance", ylim=(0, 1.12 * totals.max() or 1))
    return add_legend(ax) if grid.shape[1] > 1 else ax


def plot_harmonics(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw each harmonic's power in the embeddings and the logits, and label key frequencies."""
    ax = prepare_axes(ax, (6.5, 3.2))
    harmonics = table["harmonic"].to_numpy()
    ax.bar(harmonics - 0.2, table["embedding"], 0.4, color=ORANGE, label="in the embeddings")
    ax.bar(harmonics + 0.2, table["logits"], 0.4, color=BLUE, label="in the logits")
    ax.axhline(1 / len(table), color=GRAY, ls=":", label="an even spread")
    heights = table[["embedding", "logits"]].max(axis=1).to_numpy()
    _annotate_peaks(ax, harmonics[table["is_key"]], heights[table["is_key"]])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("frequency (turns in one cycle)")
    ax.set(ylabel="share of power", ylim=(0, 1.12 * heights.max() or 1))
    return add_legend(ax)


def _annotate_peaks(ax: Axes, frequencies: np.ndarray, heights: np.ndarray) -> None:
    for peak in zip(frequencies, heights, strict=True):
        ax.annotate(f"{peak[0]:g}", peak, (0, 2), textcoords="offset points", ha="center")


@use_fallback_fonts
def plot_losses(progress: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the training, test, restricted and excluded losses by training step."""
    styles = {
        "train_loss": ("training pairs", "-", GRAY),
        "test_loss": ("unseen pairs", "-", "black"),
        "loss": ("all pairs", "-", "black"),
        "restricted_loss": ("only key frequencies", "--", BLUE),
        "excluded_loss": ("without them", "-.", ORANGE),
    }
    if "test_loss" in progress:
        del styles["loss"]
    ax = _plot_progress(progress, styles, ax)
    ax.set(ylabel="loss", yscale="log")
    return ax


@use_fallback_fonts
def plot_formation(progress: pd.DataFrame, neuron_count: int, ax: Axes | None) -> Axes:
    """Draw accuracy, key frequency power and the fraction of tuned neurons by training step."""
    styles = {
        "train_accuracy": ("accuracy, training pairs", "-", GRAY),
        "test_accuracy": ("accuracy, unseen pairs", "-", "black"),
        "accuracy": ("accuracy", "-", "black"),
        "key_power": ("key frequencies' power", "--", BLUE),
        "tuned": ("neurons at one frequency", ":", LINE_COLORS[2]),
    }
    if "test_accuracy" in progress:
        del styles["accuracy"]
    if neuron_count:
        progress = progress.assign(tuned=progress["tuned_neurons"] / neuron_count)
    ax = _plot_progress(progress, styles, ax)
    ax.set(ylabel="share", ylim=(-0.03, 1.03))
    return ax


def _plot_progress(progress: pd.DataFrame, styles: dict[str, tuple], ax: Axes | None) -> Axes:
    """Draw each column that has a label, line style and color in `styles`, by training step."""
    ax = prepare_axes(ax, (6.5, 3.6))
    steps = progress["step"]
    if not pd.api.types.is_numeric_dtype(steps):
        steps = steps.map(escape_text)
    for column, (label, style, color) in styles.items():
        if column in progress:
            ax.plot(steps, progress[column], ls=style, marker=".", ms=3, color=color, label=label)
    ax.set(xlabel="training step")
    return add_legend(ax)
