"""Plot the best order of some labels, and the fit of each shape by layer."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .axes import BLUE, GRAY, ORANGE, PINK, add_legend, prepare_axes
from .fonts import use_fallback_fonts
from .rings import SINGLE_COLUMN_SIZE, Coordinates, draw_centroids, project_to_plane

_FIT_STYLES = {
    "ring_fit": ("ring", BLUE),
    "line_fit": ("line", ORANGE),
    "cluster_fit": ("clusters", GRAY),
    "lattice_fit": ("lattice", PINK),
}


@use_fallback_fonts
def plot_order(
    centroids: Coordinates,
    labels: Sequence[object],
    is_uncertain: Bool[np.ndarray, " edge"] | None,
    title: str,
    ax: Axes | None,
) -> Axes:
    """Draw `centroids` in order, with dotted edges where `is_uncertain`.

    If `is_uncertain` is None the labels are unordered, so they have no edges and one color.
    """
    ax = prepare_axes(ax, SINGLE_COLUMN_SIZE)
    points = project_to_plane(centroids)
    if is_uncertain is not None:
        for index, is_dotted in enumerate(is_uncertain):
            edge = points[[index, (index + 1) % len(points)]]
            ax.plot(*edge.T, ":" if is_dotted else "-", color=GRAY, lw=1.2, zorder=1)
    draw_centroids(ax, centroids, labels, color=BLUE if is_uncertain is None else None)
    ax.set_title(title, fontsize="medium")
    return ax


def plot_order_by_layer(layers: pd.DataFrame, is_ordered: pd.Series, ax: Axes | None) -> Axes:
    """Draw each shape's R² by layer, and circle the best fit where `is_ordered`."""
    ax = prepare_axes(ax, SINGLE_COLUMN_SIZE)
    for column, (label, color) in _FIT_STYLES.items():
        ax.plot(layers["layer"], layers[column], ".-", color=color, label=label)
    best_fits = layers[is_ordered].set_index("layer")[["ring_fit", "line_fit"]].max(axis=1)
    ax.plot(best_fits, "o", mfc="none", color="black", label="significant order")
    ax.set(xlabel="layer", ylabel="R² of the distance ranks", ylim=(0, 1))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return add_legend(ax)
