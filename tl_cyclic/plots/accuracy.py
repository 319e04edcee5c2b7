"""Plot accuracy against a column of the task."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import GRAY, LINE_COLORS, add_legend, escape_text, prepare_axes, set_tick_labels
from .fonts import use_fallback_fonts


@use_fallback_fonts
def plot_accuracy(means: pd.DataFrame, band: pd.DataFrame, chance: float, ax: Axes | None) -> Axes:
    """Draw `means`, whose index is the column's values, with one line for each template.

    `band` has the same index, and the lower and upper bounds of the pooled accuracy as columns.
    """
    ax = prepare_axes(ax, (6.5, 3.2))
    is_numeric = pd.api.types.is_numeric_dtype(means.index)
    positions = means.index if is_numeric else range(len(means))
    ax.set_prop_cycle(color=LINE_COLORS)
    lines = ax.plot(positions, means.to_numpy(), marker="o", markersize=3)
    labels = ["the model"]
    if len(lines) > 1:
        labels = [escape_text(_truncate_start(str(template))) for template in means.columns]
    baseline = ax.axhline(chance, color=GRAY, linestyle="--", linewidth=1)
    low, high = band.to_numpy().T
    area = ax.fill_between(positions, low, high, color=GRAY, alpha=0.15, linewidth=0)
    band_label = "95% interval, all templates" if len(lines) > 1 else "95% interval"
    add_legend(ax, [*lines, area, baseline], [*labels, band_label, "majority baseline"])
    if not is_numeric:
        set_tick_labels(ax.xaxis, list(means.index))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=escape_text(means.index.name), ylabel="accuracy", ylim=(-0.03, 1.03))
    return ax


def _truncate_start(template: str) -> str:
    """Keep the end of a long template, which is nearest to the answer."""
    return template if len(template) < 45 else f"…{template[-42:]}"
