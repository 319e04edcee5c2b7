"""Plot the tables of the text study."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import BLUE, GRAY, LIGHT_GRAY, ORANGE, add_legend, escape_text, prepare_axes
from .fonts import use_fallback_fonts


def plot_layer_scores(layers: pd.DataFrame, scores: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the ridge R² of each layer, and a horizontal line for each control."""
    ax = prepare_axes(ax, (5.4, 3.6))
    if layers["scan_r2"].notna().any():
        ax.plot(layers["layer"], layers["scan_r2"], ".-", color=BLUE, label="a sample")
    errors = _get_error_lengths(layers, "r2")
    ax.errorbar(layers["layer"], layers["r2"], errors, fmt="o", color=ORANGE, label="all rows")
    r2 = scores.set_index("predictor")["r2"]
    for control, style in {"position": "--", "token": ":"}.items():
        ax.axhline(r2[control], color=GRAY, linestyle=style, label=f"{control} alone")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="layer", ylabel="held-out R²", ylim=(np.clip(ax.get_ylim()[0], -1, -0.03), 1.03))
    return add_legend(ax)


@use_fallback_fonts
def plot_predictions(predictions: pd.DataFrame, label: str, ax: Axes | None) -> Axes:
    """Draw each row's prediction against its label, with the diagonal."""
    ax = prepare_axes(ax, (4.4, 4))
    labels = predictions["label"]
    alpha = float(np.clip(1000 / len(labels), 0.1, 0.7))
    ax.scatter(labels, predictions["prediction"], 6, BLUE, alpha=alpha, lw=0, rasterized=True)
    limits = [labels.min(), labels.max()]
    ax.plot(limits, limits, color="black", linewidth=1)
    ax.set(xlabel=escape_text(label), ylabel="held-out prediction")
    return ax


def plot_loss_increases(losses: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a bar for each set of tokens and each edit. The first edit is the ablation."""
    ax = prepare_axes(ax, (5.4, 3.4))
    subsets = losses["tokens"].unique().tolist()
    for index, subset in enumerate(subsets):
        rows = losses[losses["tokens"] == subset]
        bar_width = 0.8 / len(rows)
        bars = ax.bar(
            index - 0.4 + bar_width * (np.arange(len(rows)) + 0.5),
            rows["increase"],
            0.9 * bar_width,
            yerr=_get_error_lengths(rows, "increase"),
            color=[BLUE] + [LIGHT_GRAY] * (len(rows) - 1),
        )
        add_legend(ax, bars[:2], ["the curve's subspace", "matched controls"])
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xticks(range(len(subsets)), subsets)
    ax.set(ylabel="increase in loss (nats)")
    return ax


def _get_error_lengths(table: pd.DataFrame, column: str) -> np.ndarray:
    return np.abs([table[column] - table["low"], table["high"] - table[column]])
