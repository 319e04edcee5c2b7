"""Plot probe readouts and neuron output directions on one period's unit circle."""

from fractions import Fraction
from math import ceil

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from .axes import BLUE, GRAY, LIGHT_GRAY, get_cyclic_colors, prepare_axes

_MAX_PHASE_LABELS = 24


def plot_circle(
    readouts: Float[np.ndarray, "row 2"],
    values: Float[np.ndarray, " row"],
    period: float,
    period_label: str,
    ax: Axes | None,
) -> Axes:
    """Draw each row's cosine and sine readout, colored by the phase of its true value."""
    ax = prepare_axes(ax, (3.6, 3.6))
    colors = get_cyclic_colors(values / period)
    ax.scatter(readouts[:, 0], readouts[:, 1], s=16, c=colors, edgecolors="#333", linewidths=0.3)
    residues = np.unique(values % _get_integer_period(period))
    return _draw_unit_circle(ax, residues, period, period_label, 1.05 * np.abs(readouts).max())


def plot_writes(
    directions: Float[np.ndarray, "neuron 2"],
    is_highlighted: Bool[np.ndarray, " neuron"],
    period: float,
    period_label: str,
    ax: Axes | None,
) -> Axes:
    """Draw each neuron's output direction from the origin, scaled so that the longest is 1."""
    ax = prepare_axes(ax, (3.6, 3.6))
    directions = directions / (np.linalg.norm(directions, axis=1).max() or 1)
    for (cosine, sine), highlight in zip(directions, is_highlighted, strict=True):
        style = {"color": BLUE, "zorder": 3} if highlight else {"color": LIGHT_GRAY}
        ax.plot([0, cosine], [0, sine], marker="o", markevery=[1], ms=3, lw=1, **style)
    residues = np.arange(min(_get_integer_period(period), 100))
    return _draw_unit_circle(ax, residues, period, period_label, 1)


def _get_integer_period(period: float) -> int:
    """Return the smallest integer multiple of `period`: 10 for a period of 10/3."""
    return Fraction(float(period)).limit_denominator(1000).numerator


def _draw_unit_circle(
    ax: Axes, values: Float[np.ndarray, " value"], period: float, period_label: str, limit: float
) -> Axes:
    """Draw the unit circle, and label each distinct phase of `values` outside it."""
    ax.add_patch(Circle((0, 0), 1, fill=False, color=GRAY, linewidth=0.8))
    values = values[np.unique(np.rint(1e6 * values / period) % 1e6, return_index=True)[1]]
    step = ceil(len(values) / _MAX_PHASE_LABELS)
    for value in values[: len(values) // step * step : step]:
        angle = 2 * np.pi * value / period
        position = (1.5 * np.cos(angle), 1.5 * np.sin(angle))
        box = {
            "boxstyle": "circle",
            "fc": "white",
            "ec": get_cyclic_colors(value / period),
            "lw": 2,
        }
        ax.text(*position, f"{value:.3g}", ha="center", va="center", fontsize=8, bbox=box)
    limit = max(1.75, limit)
    ax.set(xlim=(-limit, limit), ylim=(-limit, limit), xticks=(-1, 0, 1), yticks=(-1, 0, 1))
    ax.set(aspect="equal", xlabel="cosine", ylabel="sine", title=f"Period {period_label}")
    return ax
