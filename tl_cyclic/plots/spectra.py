"""Plot R² and power over frequency, and R² by layer and period."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .axes import (
    BLUE,
    GRAY,
    ORANGE,
    add_legend,
    draw_heatmap,
    escape_text,
    prepare_axes,
    wrap_text,
)
from .fonts import use_fallback_fonts

_R2_LABEL = "held-out R²"
_CONTROL_STYLES = {"trend_r2": ("the value itself", "--"), "lookup_r2": ("any labelling", ":")}
_FILL_COLOR = "#c9c9c9"
_ROUND_PERIODS = (2, 3, 5, 10, 4, 20, 2.5, 50, 7, 100, 15, 30, 6, 8, 200, 500, 1000)
_CHARACTER_WIDTH = 0.021  # as a fraction of the x-axis
# These three are in units of R².
_MIN_R2 = -0.08
_ROW_HEIGHT = 1.3
_POWER_HEIGHT = 0.45

PeriodFormatter = Callable[[float], str]


def plot_layer_map(
    r2: pd.DataFrame,
    is_present: pd.DataFrame | None,
    cycle: float | None,
    format_period: PeriodFormatter,
    ax: Axes | None,
) -> Axes:
    """Draw `r2` by layer (rows) and period (columns), with a dot where `is_present`."""
    ax = prepare_axes(ax, (6.5, 4.5))
    draw_heatmap(ax, r2.rename(columns=format_period), _R2_LABEL, origin="lower")
    if is_present is not None:
        layers, periods = is_present.to_numpy().nonzero()
        ax.scatter(periods, layers, s=14, c="white", edgecolors="black", label="present")
    if cycle is not None and r2.columns.min() <= cycle <= r2.columns.max():
        _mark_cycle(ax, float(np.interp(cycle, r2.columns, range(r2.shape[1]))))
    ax.set(xlabel="period", ylabel="layer")
    return add_legend(ax)


@use_fallback_fonts
def plot_spectrum(
    rows: pd.DataFrame,
    curve: pd.DataFrame | None,
    cycle: float | None,
    title: str,
    format_period: PeriodFormatter,
    ax: Axes | None,
) -> Axes:
    """Draw R² above power for `rows`, one layer of a spectrum's table indexed by period."""
    ax = prepare_axes(ax, (7.5, 4.2))
    rows = rows.assign(frequency=1 / rows.index.to_numpy(dtype=float))
    is_present = rows["present"].to_numpy() if "present" in rows else np.zeros(len(rows), bool)
    present = rows[is_present]
    absent = rows[~is_present]
    curve = rows if curve is None else curve
    ax.plot(
        curve["frequency"], curve["r2"].clip(lower=_MIN_R2), color=GRAY, lw=1.2, label=_R2_LABEL
    )
    ax.plot(absent["frequency"], absent["r2"].clip(lower=_MIN_R2), ".", color=GRAY, ms=4)
    if is_present.any():
        ax.plot(present["frequency"], present["r2"], "o", color=BLUE, label="present")
    for column, (label, style) in _CONTROL_STYLES.items():
        if column in rows and rows[column].iloc[0] > 0.05:
            ax.axhline(rows[column].iloc[0], color="black", ls=style, lw=0.8, label=label)

    # Power shares the axes with R², so that the plot fits any `ax` that a user passes.
    bottom = -0.2 - _POWER_HEIGHT
    top = bottom + _POWER_HEIGHT
    max_power = max(np.ceil(20 * np.nan_to_num(curve["power"]).max()) / 20, 0.05)
    scale = _POWER_HEIGHT / max_power
    heights = bottom + scale * curve["power"]
    ax.fill_between(curve["frequency"], bottom, heights, color=_FILL_COLOR, lw=0)
    ax.vlines(present["frequency"], bottom, bottom + scale * present["power"], color=BLUE, lw=2)
    ax.set_yticks([bottom, top, 0, 0.5, 1], ["0%", f"{max_power:.0%}", "0", "0.5", "1"])
    ax.spines["left"].set_bounds(0, 1)
    ax.plot([0, 0], [bottom, top], color="black", lw=0.8, clip_on=False)
    options: dict = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
    for text, height in [("R²", 0.5), ("power", bottom + _POWER_HEIGHT / 2)]:
        ax.annotate(text, (0, height), (-40, 0), rotation=90, va="center", **options)

    max_frequency = 1.02 * max(curve["frequency"].max(), rows["frequency"].max())
    tick_periods = list(present.sort_values("power", ascending=False).index)
    if cycle:
        tick_periods.append(cycle)
        if 1 / cycle <= max_frequency:
            _mark_cycle(ax, 1 / cycle)
    _set_period_ticks(ax, tick_periods, max_frequency, format_period)
    ax.set_xlabel(f"period of {escape_text(title)} (spaced by frequency)")
    ax.set(xlim=(0, max_frequency), ylim=(bottom, 1.05))
    return add_legend(ax)


@use_fallback_fonts
def plot_variables(
    curves: Mapping[str, tuple[pd.DataFrame, list[float]]],
    format_period: PeriodFormatter,
    ax: Axes | None,
) -> Axes:
    """Draw one row for each variable: its R² by frequency, with a dot at each present period."""
    ax = prepare_axes(ax, (5.4, 1.2 + 0.8 * len(curves)))
    baselines = _ROW_HEIGHT * np.arange(len(curves))[::-1]
    markers = []
    for baseline, (curve, periods) in zip(baselines, curves.values(), strict=True):
        frequencies = curve["frequency"]
        heights = baseline + curve["r2"].clip(lower=0)
        ax.fill_between(frequencies, baseline, heights, color=_FILL_COLOR, ec=GRAY, lw=0.8)
        ax.axhline(baseline + 1, color=_FILL_COLOR, lw=0.5, zorder=0)
        markers += [(1 / period, np.interp(1 / period, frequencies, heights)) for period in periods]
    if markers:
        ax.plot(*np.transpose(markers), "o", color=BLUE, ms=5, label="present", clip_on=False)
    max_frequency = 1.02 * max(curve["frequency"].max() for curve, _ in curves.values())
    present_periods = [period for _, periods in curves.values() for period in periods]
    _set_period_ticks(ax, present_periods, max_frequency, format_period)
    ax.set_yticks(baselines + 0.5, [wrap_text(title, 13) for title in curves])
    ax.tick_params(axis="y", length=0)
    ax.set(xlabel="period (spaced by frequency)", ylabel="R², from 0 to 1 in each row")
    ax.set(xlim=(0, max_frequency), ylim=(0, baselines[0] + 1.1))
    return add_legend(ax)


def _set_period_ticks(
    ax: Axes, periods: list[float], max_frequency: float, format_period: PeriodFormatter
) -> None:
    """Add ticks for `periods` and then for round periods, and skip any that would overlap."""
    ticks: dict[float, str] = {}
    for period in [*periods, *_ROUND_PERIODS]:
        frequency = 1 / period
        label = format_period(period)
        is_clear = all(
            abs(frequency - tick) / max_frequency > _CHARACTER_WIDTH * (len(label + other) / 2 + 1)
            for tick, other in ticks.items()
        )
        if frequency <= max_frequency and is_clear:
            ticks[frequency] = label
    ax.set_xticks(list(ticks), list(ticks.values()))


def _mark_cycle(ax: Axes, position: float) -> None:
    """Draw a marker on the x-axis for the period of the task's cycle."""
    options: dict = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    ax.plot(position, 0, "^", color=ORANGE, ms=9, label="the task's cycle", **options)
