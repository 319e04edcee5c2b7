"""Colors, text escaping, legends, ticks and heatmaps that all plots share."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Sequence
from io import BytesIO
from math import ceil
from textwrap import wrap
from typing import Literal
from unicodedata import east_asian_width

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
lazy import matplotlib.pyplot as plt

BLUE = "#0072B2"
ORANGE = "#E69F00"
PINK = "#CC79A7"
GRAY = "#777777"
LIGHT_GRAY = "#bbbbbb"
LINE_COLORS = (BLUE, ORANGE, "#009E73", PINK, "#D55E00", "#56B4E9", "black")  # Okabe and Ito
_MAX_TICKS = 32
_CHARACTERS_PER_INCH = 17
# Most control characters have no glyph and are invalid in SVG, so they get visible symbols.
_TEXT_ESCAPES = {code: chr(0x2400 + code) for code in range(32)} | str.maketrans(
    {"\n": "↵", "\t": "⇥", "$": r"\$"}
)


def prepare_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return `ax`, or new axes of `size` inches, with the top and right spines hidden."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def render_data_url(draw: Callable[[Axes], object], size: tuple[float, float] = (5.4, 3.8)) -> str:
    """Render `draw` as an SVG data URL. The default `size` is legible on a phone or in a paper."""
    figure = Figure(figsize=size, layout="constrained", facecolor="white")
    svg = BytesIO()
    # The browser renders the text with its own fonts, so matplotlib needs no glyphs for it.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()


def get_cyclic_colors(phases: ArrayLike) -> Float[np.ndarray, "*phase 4"]:
    """Map `phases`, in units of one period, to the RGBA colors of a cyclic colormap."""
    return colormaps["twilight"](np.asarray(phases) % 1.0)


def add_legend(ax: Axes, *handles_and_labels: Sequence) -> Axes:
    """Add a legend above `ax`, where it takes no width, in as many columns as fit."""
    labels = (handles_and_labels or ax.get_legend_handles_labels())[1]
    if labels:
        available_width = _CHARACTERS_PER_INCH * ax.bbox.width / ax.figure.dpi
        widths = sorted((_get_display_width(label) + 8 for label in labels), reverse=True)
        ax.legend(
            *handles_and_labels,
            ncols=max(int((np.cumsum(widths) <= available_width).sum()), 1),
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            frameon=False,
            fontsize="small",
            columnspacing=1,
            handlelength=2.6,
        )
    return ax


def escape_text(value: object) -> str:
    """Format `value` as one line that matplotlib renders verbatim, and never as mathtext."""
    text = f"{round(value, 2) or value:g}" if isinstance(value, float) else str(value)
    return text.translate(_TEXT_ESCAPES)


def wrap_text(value: object, width: int) -> str:
    """Wrap `escape_text(value)` to lines of `width` characters, without splitting an escape."""
    unescaped = escape_text(value).replace(r"\$", "$")
    return "\n".join(map(escape_text, wrap(unescaped, width)))


def _get_display_width(text: str) -> int:
    """Count the characters of `text`, and the wide ones of East Asian scripts twice."""
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in text)


def set_tick_labels(axis: Axis, labels: Sequence[object]) -> None:
    """Label the ticks 0, 1, …, and skip some if there are many."""
    is_numbered = all(str(label).isdigit() for label in labels) and len(labels) > 24
    step = 5 * ceil(len(labels) / 60) if is_numbered else ceil(len(labels) / _MAX_TICKS)
    texts = [escape_text(label) for label in labels][::step]
    is_crowded = axis is axis.axes.xaxis and (
        max(map(_get_display_width, texts)) > 2 or len(texts) > 16
    )
    axis.set_ticks(range(0, len(labels), step), texts, rotation=90 if is_crowded else 0)


def draw_heatmap(
    ax: Axes,
    table: pd.DataFrame,
    quantity: str,
    *,
    origin: Literal["upper", "lower"] = "upper",
    limit: float | None = None,
) -> None:
    """Draw `table` with a colorbar for `quantity`, from 0 to 1 or from -`limit` to `limit`."""
    image = ax.imshow(
        table.to_numpy(),
        vmin=-limit if limit else 0,
        vmax=limit or 1,
        cmap="RdBu_r" if limit else "viridis",
        aspect="auto",
        interpolation="nearest",
        origin=origin,
    )
    ax.figure.colorbar(image, ax=ax, label=quantity)
    set_tick_labels(ax.xaxis, list(table.columns))
    set_tick_labels(ax.yaxis, list(table.index))


def draw_band(ax: Axes, x: pd.Series, rows: pd.DataFrame, color: str) -> None:
    """Shade from the column `low` to `high` of `rows`. A result from an older file has neither."""
    if "low" in rows:
        ax.fill_between(x, rows["low"], rows["high"], color=color, alpha=0.15, lw=0)
