"""Plot a manifold in its principal plane, and label probabilities along a walk."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyArrowPatch

from .axes import (
    GRAY,
    LINE_COLORS,
    add_legend,
    draw_heatmap,
    escape_text,
    get_cyclic_colors,
    prepare_axes,
)
from .fonts import use_fallback_fonts
from .point_labels import PointLabels

Coordinates = Float[np.ndarray, "point axis"]
SINGLE_COLUMN_SIZE = (3.4, 3.3)  # inches
_MIN_LABELED_PEAK = 0.1  # as a fraction of the y-axis
_MIN_ARROW_FRACTION = 0.05  # of a path's extent; a shorter movement gives no reliable direction


class Outline(NamedTuple):
    """A manifold's centroids, labels and sampled curve, in the plot's coordinates."""

    centroids: Coordinates
    labels: np.ndarray
    curve: Coordinates


@use_fallback_fonts
def plot_ring(
    ring: Outline,
    rows: Coordinates,
    parameters: Float[np.ndarray, " row"],
    paths: Mapping[str, Coordinates],
    others: Mapping[str, Outline],
    ax: Axes | None,
) -> Axes:
    """Draw `ring` with `rows` colored by their curve `parameters`, plus `paths` and `others`."""
    ax = prepare_axes(ax, SINGLE_COLUMN_SIZE)
    label_count = len(ring.labels)
    ax.plot(*project_to_plane(ring.curve).T, color=GRAY, linewidth=1, zorder=1)
    points = project_to_plane(rows)
    colors = get_cyclic_colors(parameters / label_count)
    ax.scatter(points[:, 0], points[:, 1], s=9, c=colors, ec="#333", lw=0.3)
    draw_centroids(ax, ring.centroids, ring.labels)
    lines = []
    for (name, other), style in zip(others.items(), cycle(["--", "-.", ":"])):
        lines += ax.plot(
            *project_to_plane(other.curve).T, style, color=GRAY, lw=1, label=escape_text(name)
        )
        # A label's color comes from its index in `ring`, whatever its index in `other`.
        colors = get_cyclic_colors(pd.Index(ring.labels).get_indexer(other.labels) / label_count)
        points = project_to_plane(other.centroids)
        ax.scatter(
            points[:, 0], points[:, 1], s=22, c=colors, marker="D", ec="black", lw=0.5, zorder=3
        )
    # Color encodes the label, so line style distinguishes the paths.
    for (name, path), style in zip(paths.items(), cycle(["-", "--", ":"])):
        points = project_to_plane(path)
        lines += ax.plot(*points.T, style, color="black", lw=1.6, label=escape_text(name), zorder=4)
        _draw_arrowhead(ax, points)
    # An automatic legend would omit the names that start with an underscore.
    return add_legend(ax, lines, [line.get_label() for line in lines])


def _draw_arrowhead(ax: Axes, points: Float[np.ndarray, "point 2"]) -> None:
    """Draw an arrowhead at the last of `points`, in the direction of the path's last movement."""
    distances = np.linalg.norm(points - points[-1:], axis=1)
    earlier_points = points[distances > _MIN_ARROW_FRACTION * distances.max(initial=0)]
    if len(earlier_points):
        arrow = FancyArrowPatch(
            tuple(earlier_points[-1]),
            tuple(points[-1]),
            arrowstyle="-|>",
            mutation_scale=26,
            shrinkA=0,
            shrinkB=0,
            color="black",
            linewidth=0,
            zorder=4,
        )
        ax.add_artist(arrow)


def draw_centroids(
    ax: Axes,
    centroids: Coordinates,
    labels: Sequence[object] | np.ndarray,
    color: str | None = None,
) -> None:
    """Draw labeled centroids in `color`, or by default colored by their index in the cycle."""
    points = project_to_plane(centroids)
    label_count = len(centroids)
    colors = color or get_cyclic_colors(np.arange(label_count) / label_count)
    size = np.clip(900 / label_count, 12, 50)
    ax.scatter(points[:, 0], points[:, 1], s=size, c=colors, ec="black", lw=0.7, zorder=3)
    PointLabels(ax, points, labels)
    variance_ratios = np.square(points).sum(axis=0) / np.square(centroids).sum()
    ax.set(
        xlabel=f"first principal axis ({variance_ratios[0]:.0%})",
        ylabel=f"second principal axis ({variance_ratios[1]:.0%})",
    )
    ax.tick_params(labelsize="small")
    ax.set_aspect("equal", adjustable="datalim")
    ax.margins(0.25)


def project_to_plane(points: Coordinates) -> Float[np.ndarray, "point 2"]:
    """Return the first two coordinates, padded with zeros if collinear points have only one."""
    return np.pad(points, ((0, 0), (0, 1)))[:, :2]


@use_fallback_fonts
def plot_cosines(cosines: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a table of cosine similarities as a heatmap."""
    ax = prepare_axes(ax, (5, 4.2))
    draw_heatmap(ax, cosines, "cosine between centered means", limit=1)
    return ax


def plot_walk(table: pd.DataFrame, title: str, ax: Axes | None) -> Axes:
    """Draw `probability` and its band by path `fraction`, for each label's offset in `steps`."""
    ax = prepare_axes(ax, (4.8, 3.2))
    curves, lows, highs = (
        table.pivot(index="fraction", columns="steps", values=column)
        for column in ("probability", "probability_low", "probability_high")
    )
    y_limit = min(2 * curves.max(axis=None), 1.1)
    labeled_offsets = curves.columns[curves.max() >= _MIN_LABELED_PEAK * y_limit]
    color_limit = np.abs(labeled_offsets.to_numpy(float)).max(initial=len(LINE_COLORS) / 2)
    for offset, curve in curves.items():
        if offset not in labeled_offsets:
            ax.plot(curve, color=GRAY, lw=0.6, zorder=1)
            continue
        color = colormaps["turbo"](0.5 + offset / 2 / color_limit)
        if labeled_offsets.max() - labeled_offsets.min() < len(LINE_COLORS):
            color = to_rgba(LINE_COLORS[offset % len(LINE_COLORS)])
        ax.plot(curve, color=color, lw=2)
        ax.fill_between(curve.index, lows[offset], highs[offset], color=color, alpha=0.2, lw=0)
        peak = (curve.idxmax(), curve.max())
        alignment = "center"
        if peak[0] < 0.1:
            alignment = "left"
        elif peak[0] > 0.9:
            alignment = "right"
        label = f"{offset:+}" if offset else "answer"
        ax.annotate(label, peak, (0, 4), textcoords="offset points", ha=alignment, fontsize="small")
    ax.set(xlabel="fraction of the way", ylabel="mean probability", ylim=(0, y_limit))
    ax.set_title(title, fontsize="medium")
    return ax
