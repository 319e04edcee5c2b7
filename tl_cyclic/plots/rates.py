"""Plot firing rates in the original and the transformed texts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from .axes import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    PINK,
    add_legend,
    escape_text,
    prepare_axes,
    wrap_text,
)
from .fonts import use_fallback_fonts

_STYLES = {
    "unclear": ("unclear", LIGHT_GRAY, "."),
    "independent": ("independent", BLUE, "o"),
    "more": ("more in the originals", ORANGE, "^"),
    "less": ("more when transformed", PINK, "v"),
}
_MAX_VECTOR_POINTS = 500


@use_fallback_fonts
def plot_rates(ranked: pd.DataFrame, margin: float, ax: Axes | None) -> Axes:
    """Draw each unit's two rates, and label the first unit of `ranked`.

    The axes are logarithmic, but linear below the rate of one firing so that they include zero.
    """
    ax = prepare_axes(ax, (6.4, 4.6))
    is_dense = len(ranked) > _MAX_VECTOR_POINTS
    transformed_rates = ranked["rate_transformed"]
    original_rates = ranked["rate_original"]
    for outcome, (name, color, marker) in _STYLES.items():
        mask = (ranked["verdict"] == outcome) | (ranked["direction"] == outcome)
        ax.scatter(
            transformed_rates[mask],
            original_rates[mask],
            8 if is_dense else 36,
            color,
            marker=marker,
            lw=0,
            label=f"{name} ({mask.sum():,})",
            rasterized=is_dense,
        )
    top_unit = escape_text(ranked["unit"].iloc[0])
    top_point = (transformed_rates.iloc[0], original_rates.iloc[0])
    ax.annotate(top_unit, top_point, (5, 5), textcoords="offset points", fontsize="small")

    linear_threshold = 10 ** np.floor(np.log10(1e6 / ranked["tokens_original"].iloc[0]))
    max_rate = 3 * max(transformed_rates.max(), original_rates.max(), linear_threshold)
    rates = np.r_[0, np.geomspace(linear_threshold / 10, max_rate, 100)]
    ax.plot(rates, rates * margin, rates, rates / margin, color=GRAY, ls="--", lw=0.8)
    ax.lines[-1].set_label(f"margin of {margin:g}×")
    ax.set_xscale("symlog", linthresh=linear_threshold, linscale=0.4)
    ax.set_yscale("symlog", linthresh=linear_threshold, linscale=0.4)
    limits = (-0.4 * linear_threshold, max_rate)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.set(
        xlabel="transformed: firings per million tokens",
        ylabel="original: firings per million tokens",
    )
    return add_legend(ax)


@use_fallback_fonts
def plot_categories(rows: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw one unit's rates by category, and label each bar with its firing count."""
    ax = prepare_axes(ax, (7, 3.2))
    positions = np.arange(len(rows))
    for version, shift, color in [("original", -0.2, ORANGE), ("transformed", 0.2, PINK)]:
        bars = ax.bar(positions + shift, rows[f"rate_{version}"], 0.4, color=color, label=version)
        ax.bar_label(bars, [f"{count:,}" for count in rows[f"firings_{version}"]], fontsize="small")
    labels = [wrap_text(category, 10) for category in rows["category"]]
    ax.set_xticks(positions, labels, rotation=30 if len(rows) > 5 else 0)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.set(ylabel="firings per million tokens")
    ax.set_title(escape_text(rows["unit"].iloc[0]), pad=24)
    ax.margins(y=0.12)
    return add_legend(ax)
