"""Point labels that avoid each other and the axes' edges at any figure size."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import numpy as np
from jaxtyping import Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from .axes import GRAY, escape_text

_LABEL_DISTANCES = (6, 13, 22, 33, 46)  # in typographic points, from a marker's center
_ANGLE_OFFSETS = np.radians([0, 30, -30, 60, -60, 90, -90, 120, -120, 150, -150, 180])
_MARKER_RADIUS = 4
_MAX_LABELS = 30
_MAX_LABEL_LENGTH = 24


class PointLabels(Artist):
    """Labels that point away from the center where possible, and are hidden if they cannot fit.

    Text extents are known only after layout, so the labels are positioned in `draw`.
    """

    def __init__(
        self, ax: Axes, points: Float[np.ndarray, "point 2"], labels: Sequence[object] | np.ndarray
    ) -> None:
        super().__init__()
        self._ax = ax
        self._points = points
        indices = np.linspace(0, len(points) - 1, min(len(points), _MAX_LABELS)).round().astype(int)
        arrow = {
            "arrowstyle": "-",
            "color": GRAY,
            "lw": 0.5,
            "shrinkA": 0,
            "shrinkB": _MARKER_RADIUS,
        }
        style = {"ha": "center", "va": "center", "fontsize": "small", "in_layout": False}
        self._annotations = [
            ax.annotate(
                escape_text(_truncate_label(labels[index])),
                tuple(points[index]),
                (0, 0),
                textcoords="offset points",
                arrowprops=arrow,
                bbox={"fc": "white", "ec": "none", "pad": 0, "alpha": 0.8},
                zorder=5,
                **style,  # type: ignore[arg-type]
            )
            for index in indices
        ]
        self.set(zorder=0, in_layout=False)
        ax.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        """Move each label to its first candidate position that is in bounds and unoccupied."""
        scale = cast(float, renderer.points_to_pixels(1))
        to_pixels = self._ax.transData.transform
        markers = to_pixels(self._points)
        bounds = self._ax.bbox.padded(-scale)
        occupied = [Bbox([marker, marker]).padded(_MARKER_RADIUS * scale) for marker in markers]
        for annotation in self._annotations:
            annotation.set_visible(True)
            half_size = np.array(Text.get_window_extent(annotation, renderer).size) / 2 + scale
            anchor = to_pixels(annotation.xy)
            outward_angle = np.arctan2(*(anchor - markers.mean(axis=0))[::-1])
            for distance, angle in product(_LABEL_DISTANCES, outward_angle + _ANGLE_OFFSETS):
                direction = np.array([np.cos(angle), np.sin(angle)])
                shift = direction / np.abs(direction).max() * half_size
                shift += direction * distance * scale
                box = Bbox([anchor + shift - half_size, anchor + shift + half_size])
                is_inside = bounds.contains(*box.p0) and bounds.contains(*box.p1)
                if is_inside and not box.count_overlaps(occupied):
                    annotation.xyann = tuple(shift / scale)
                    has_arrow = distance > _LABEL_DISTANCES[0]
                    annotation.arrow_patch.set_alpha(float(has_arrow))  # type: ignore[union-attr]
                    occupied.append(box)
                    break
            else:
                annotation.set_visible(False)


def _truncate_label(label: object) -> object:
    if isinstance(label, str) and len(label) > _MAX_LABEL_LENGTH:
        return f"{label[: _MAX_LABEL_LENGTH - 1]}…"
    return label
