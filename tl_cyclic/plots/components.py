"""Plot the attribution of a readout to heads and MLPs, and the effects of ablating them."""

from itertools import cycle
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .axes import BLUE, GRAY, LINE_COLORS, ORANGE, add_legend, draw_band, draw_heatmap, prepare_axes

_MAX_OFFSET_TICKS = 16


def plot_components(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw each component's `share` by `layer`, with a column for each head and other module."""
    ax = prepare_axes(ax, (6, 4.5))
    rows = table.dropna(subset="layer")
    rows = rows.assign(column=rows["component"].str.replace(r"^L\d+H?", "", regex=True))
    columns = rows.sort_values("head", kind="stable")["column"].unique()
    grid = rows.pivot(index="layer", columns="column", values="share")[columns].astype(float)
    limit = max(grid.abs().max().max(), 1e-9)
    draw_heatmap(ax, grid, "direct share of the readout", origin="lower", limit=limit)
    head_count = rows["head"].nunique()
    if 0 < head_count < len(columns):
        ax.axvline(head_count - 0.5, color=GRAY, lw=1)
    is_crowded = len(columns) >= 18 or len(columns) > head_count + 1
    ax.tick_params(axis="x", rotation=90 if is_crowded else 0, labelsize="small")
    ax.tick_params(axis="y", labelsize="small")
    embedding_share = table["share"][table["component"] == "embed"].sum()
    ax.set(xlabel="head", ylabel="layer", title=f"The embeddings' share is {embedding_share:z.2f}")
    return ax


def plot_profiles(profiles: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw each component's direct logit effect (rows) by label offset (columns)."""
    ax = prepare_axes(ax, (7, 3.2))
    ax.axhline(0, color=GRAY, lw=0.8)
    for (name, row), color, marker in zip(profiles.iterrows(), cycle(LINE_COLORS), cycle("osD^vP")):
        ax.plot(row.index, row.to_numpy(), f"{marker}-", color=color, ms=4, label=name)
    offsets = profiles.columns[profiles.columns % ceil(profiles.shape[1] / _MAX_OFFSET_TICKS) == 0]
    ax.set_xticks(offsets, [f"{offset:+}" if offset else "0" for offset in offsets])
    ax.set(xlabel="offset from the label in the prompt", ylabel="direct effect on the logit")
    return add_legend(ax)


def plot_effects(effects: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw each component's direct share, and its total effects under ablation and patching."""
    ax = prepare_axes(ax, (7.5, 3.4))
    rows = pd.concat(group for _, group in effects.groupby("group", sort=False))
    is_random = (rows["group"] == "random").to_numpy()
    positions = np.arange(len(rows)) + np.where(is_random, 0.6, 0)
    ax.bar(positions - 0.27, rows["direct"], 0.27, color=GRAY, label="direct share")
    for shift, name, color in ((0, "ablated", BLUE), (0.27, "patched", ORANGE)):
        errors = np.abs(rows[[f"{name}_low", f"{name}_high"]].T - rows[name]).to_numpy()
        options: dict = {"color": color, "label": f"total effect, {name}", "error_kw": {"lw": 0.8}}
        ax.bar(positions + shift, rows[name], 0.27, yerr=errors, **options)
    ax.axhline(0, color="black", lw=0.8)
    ax.set_xticks(
        positions, rows["component"], rotation=45, ha="right", rotation_mode="anchor", size="small"
    )
    xlabel = "leading components"
    if is_random.any():
        ax.axvline(positions[is_random][0] - 0.8, color=GRAY, ls=":")
        xlabel += ", then random ones"
    ax.set(xlabel=xlabel, ylabel="share of the readout")
    return add_legend(ax)


def plot_removal(curve: pd.DataFrame, selected_count: int, ax: Axes | None) -> Axes:
    """Draw accuracy against the number of zero-ablated neurons, with a random control."""
    ax = prepare_axes(ax, (7, 3.2))
    ax.plot(curve["n"], curve["accuracy"], "o-", color=BLUE, ms=4, label="by effect")
    draw_band(ax, curve["n"], curve, BLUE)
    ax.plot(curve["n"], curve["random"], "x--", color=GRAY, ms=4, label="at random")
    ax.axvline(selected_count, color=ORANGE, lw=1, label=f"the {selected_count} chosen")
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="neurons zeroed", ylabel="held-out accuracy", ylim=(-0.03, 1.03))
    return add_legend(ax)
