"""Plot an audit as one figure, with a panel for each question."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec

from .axes import BLUE, GRAY, LIGHT_GRAY, ORANGE, prepare_axes
from .fonts import use_fallback_fonts
from .rings import Coordinates, draw_centroids, project_to_plane

_PANEL_SIZE = (2.6, 2.5)  # inches
_STYLE: dict[Any, Any] = {"font.size": 8, "legend.frameon": False, "legend.fontsize": 7}


def _get_grid_shape(table: pd.DataFrame) -> tuple[int, int]:
    panel_count = max(int(table["statistic"].count()), 1)
    row_count = ceil(panel_count / 3)
    return row_count, ceil(panel_count / row_count)


def get_audit_size(table: pd.DataFrame) -> tuple[float, float]:
    """Return the size in inches of the figure of an audit's `table`."""
    row_count, column_count = _get_grid_shape(table)
    return _PANEL_SIZE[0] * (column_count + (column_count < 3) / 2), _PANEL_SIZE[1] * row_count


@use_fallback_fonts
def plot_audit(
    table: pd.DataFrame,
    controls: pd.DataFrame,
    ring: tuple[Coordinates, np.ndarray] | None,
    gains: pd.DataFrame | None,
    mentions: pd.DataFrame | None,
    harmonics: pd.DataFrame | None,
    ax: Axes | None,
) -> Axes:
    """Hide `ax`, and draw in its area each question of `table` that has a statistic."""
    ax = prepare_axes(ax, get_audit_size(table))
    ax.set_axis_off()
    area = ax.get_subplotspec() or GridSpec(1, 1, None, *ax.get_position().extents)[0]
    grid = area.subgridspec(*_get_grid_shape(table))
    rows = table.dropna(subset="statistic").set_index("question")
    if rows.empty:
        ax.text(0.5, 0.5, "No question has a statistic.", ha="center", transform=ax.transAxes)
    panels: dict[str, Callable[..., object]] = {
        "decodability": partial(_draw_estimates, "held-out accuracy", "audited layer"),
        "shape": lambda row, _, panel: _draw_ring(ring, row["verdict"], panel),
        "continuity": lambda _, __, panel: _draw_gains(gains, panel),
        "occupancy": lambda _, __, panel: _draw_offsets(mentions, panel),
        "ownership": partial(_draw_estimates, "variance that survives", "named covariates"),
        "use": lambda _, __, panel: _draw_harmonics(harmonics, panel),
    }
    with rc_context(_STYLE):
        for index, (question, row) in enumerate(rows.iterrows()):
            panel = prepare_axes(ax.figure.add_subplot(grid[index]), _PANEL_SIZE)
            panels[question](row, controls[controls["question"] == question], panel)
            panel.set_title(f"{question}: {row['verdict']}", fontsize=9, fontweight="bold")
            panel.tick_params(labelsize=7)
    return ax


def _get_error_bars(table: pd.DataFrame, column: str) -> np.ndarray:
    return np.abs(table[["low", "high"]].to_numpy(float).T - table[column].to_numpy(float))


def _draw_estimates(
    quantity: str, name: str, row: pd.Series, controls: pd.DataFrame, ax: Axes
) -> None:
    """Draw a bar for the statistic of `row`, and one for each of `controls`."""
    table = pd.DataFrame([row.to_dict() | {"control": name}, *controls.to_dict("records")])
    names = table["control"].str.replace(" ", "\n")
    colors = [BLUE, LIGHT_GRAY, ORANGE][: len(table)]
    ax.bar(names, table["statistic"], 0.6, yerr=_get_error_bars(table, "statistic"), color=colors)
    ax.set(ylabel=quantity, ylim=(0, 1.05))


def _draw_ring(ring: tuple[Coordinates, np.ndarray] | None, verdict: str, ax: Axes) -> None:
    """Draw the centroids, connected in order. Only a ring is closed."""
    assert ring is not None
    points = project_to_plane(ring[0])
    path = np.vstack([points, points[:1]]) if verdict == "ring" else points
    ax.plot(*path.T, color=LIGHT_GRAY, lw=1, zorder=1)
    draw_centroids(ax, *ring, color=BLUE)
    ax.set(xticks=[], yticks=[])


def _draw_gains(gains: pd.DataFrame, ax: Axes) -> None:
    """Draw each path's gain along an arc, relative to its mean."""
    styles = cycle([(BLUE, "o-"), (GRAY, "s--"), (ORANGE, "^:")])
    for (name, rows), (color, style) in zip(
        gains.groupby("path", sort=False), styles, strict=False
    ):
        values = rows[["gain", "low", "high"]] / (rows["gain"].mean() or 1)
        ax.plot(rows["fraction"], values["gain"], style, color=color, ms=3, lw=1.3, label=name)
        ax.fill_between(rows["fraction"], values["low"], values["high"], fc=color, alpha=0.15)
    ax.set_xticks([0, 0.5, 1], ["label", "mid-arc", "next label"])
    ax.set(ylabel="gain / mean gain", ylim=(0, 1.4 * ax.get_ylim()[1]))
    ax.legend(loc="upper left", borderaxespad=0, labelspacing=0.2)


def _draw_offsets(mentions: pd.DataFrame, ax: Axes) -> None:
    """Draw the density of the mentions around their nearest label."""
    edges = np.linspace(-0.5, 0.5, 13).tolist()
    offsets, noise = ((mentions[name] + 0.5) % 1 - 0.5 for name in ("offset", "noise_offset"))
    ax.hist(offsets, edges, density=True, color=BLUE, label="mentions")
    ax.hist(noise, edges, density=True, histtype="step", color=ORANGE, label="decoding noise")
    ax.axhline(1, color=GRAY, ls="--", lw=1, label="even spread")
    ax.set_xticks([-0.5, 0, 0.5], ["mid-arc", "label", "mid-arc"])
    ax.set(ylabel="density", ylim=(0, 1.4 * ax.get_ylim()[1]))
    ax.legend(loc="upper left", borderaxespad=0, labelspacing=0.2)


def _draw_harmonics(harmonics: pd.DataFrame, ax: Axes) -> None:
    """Draw the effect of steering and of removing each set of harmonics, beside random planes."""
    for subspace, color in {"random planes": GRAY, "harmonics": BLUE}.items():
        for edit, shift, style in (("steered", -0.05, "o-"), ("removed", 0.05, "s--")):
            rows = harmonics[(harmonics["subspace"] == subspace) & (harmonics["edit"] == edit)]
            ax.errorbar(
                np.arange(len(rows)) + shift,
                rows["effect"],
                _get_error_bars(rows, "effect"),
                fmt=style,
                color=color,
                ms=3,
                lw=1.1,
            )
    for name, style, color in (
        ("moved if steered", "o-", BLUE),
        ("lost if removed", "s--", BLUE),
        ("random planes", "-", GRAY),
    ):
        ax.plot([], [], style, color=color, ms=3, lw=1.1, label=name)
    ax.set_xticks(range(len(rows)), rows["harmonics"])
    ax.set(xlabel="harmonics", ylabel="fraction of answers", ylim=(-0.03, 1.4), yticks=[0, 0.5, 1])
    ax.legend(loc="upper left", borderaxespad=0, labelspacing=0.2)
