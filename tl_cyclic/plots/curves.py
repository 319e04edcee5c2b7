"""Plot a curve of mean activations over a numeric label."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from .axes import prepare_axes


def plot_curve(
    curve: Float[np.ndarray, "point axis"],
    curve_labels: Float[np.ndarray, " point"],
    rows: Float[np.ndarray, "row axis"],
    row_labels: Float[np.ndarray, " row"],
    period: float | None,
    ax: Axes | None,
) -> Axes:
    """Draw `curve` over `rows`, colored by label. A single axis is drawn against the label."""
    ax = prepare_axes(ax, (4.2, 3.3))
    if period is None:
        norm = Normalize(curve_labels[0], curve_labels[-1])
    else:
        norm = Normalize(0, period)
        curve_labels = curve_labels % period
        row_labels = row_labels % period
    if curve.shape[1] == 1:
        curve = np.column_stack([curve_labels, curve])
        rows = np.column_stack([row_labels, rows])
        ax.set(xlabel="label", ylabel="first axis")
    else:
        ax.set(xlabel="first axis", ylabel="second axis")
        ax.set_aspect("equal", adjustable="datalim")
    colormap = "viridis" if period is None else "twilight"
    colors: dict[str, Any] = {"cmap": colormap, "norm": norm, "lw": 0}
    ax.scatter(rows[:, 0], rows[:, 1], s=4, c=row_labels, rasterized=True, **colors)
    ax.scatter(curve[:, 0], curve[:, 1], s=36, c="black", lw=0)
    points = ax.scatter(curve[:, 0], curve[:, 1], s=16, c=curve_labels, **colors)
    ax.figure.colorbar(points, ax=ax, label="label")
    ax.tick_params(labelsize="small")
    return ax
