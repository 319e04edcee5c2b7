"""The coordinates and text that plots draw."""

import warnings
from base64 import b64decode
from functools import partial
from io import BytesIO
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from tl_cyclic import plots

ANGLES = np.linspace(0, 2 * np.pi, 61)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def draw_ring(labels, ax, paths=None):
    outline = plots.Outline(CIRCLE[: 60 : 60 // len(labels)], np.array(labels), CIRCLE)
    indices = np.arange(len(labels))
    return plots.plot_ring(outline, outline.centroids, indices, paths or {}, {}, ax)


def draw_cosines(labels, ax):
    return plots.plot_cosines(pd.DataFrame(np.eye(len(labels)), labels, labels), ax)


def draw_accuracy(labels, ax):
    band = pd.DataFrame({"low": 0.4, "high": 0.6}, range(3))
    return plots.plot_accuracy(pd.DataFrame(0.5, range(3), labels), band, 0.1, ax)


def draw_categories(labels, ax):
    columns = ["rate_original", "rate_transformed", "firings_original", "firings_transformed"]
    rows = pd.DataFrame(1, range(len(labels)), columns).assign(category=labels, unit="L0N0")
    return plots.plot_categories(rows, ax)


DRAW_FUNCTIONS = [draw_ring, draw_cosines, draw_accuracy, draw_categories]


def get_svg_texts(draw):
    root = ElementTree.fromstring(b64decode(plots.render_data_url(draw).partition(",")[2]))
    return [element.text for element in root.findall(".//{*}text")]


@pytest.mark.parametrize(
    "path",
    [CIRCLE[:31], CIRCLE[30::-1], CIRCLE[[5, 40]], CIRCLE[[0, 20, 20]], CIRCLE],
    ids=["forward", "backward", "straight", "repeated end", "closed"],
)
def test_plot_ring_arrowhead_marks_end_of_path(path):
    ax = draw_ring(list("abcd"), Figure().subplots(), {"walk": path})
    ax.figure.draw_without_rendering()
    (arrow,) = (patch for patch in ax.patches if isinstance(patch, FancyArrowPatch))
    left, tip, right = arrow.get_path().vertices[-4:-1]
    direction = tip - (left + right) / 2
    steps = np.diff(path, axis=0)
    last_step = steps[steps.any(axis=1)][-1]
    np.testing.assert_allclose(tip, path[-1], atol=0.01)
    assert direction @ last_step > 0.99 * np.linalg.norm(direction) * np.linalg.norm(last_step)
    assert all(line.get_marker() == "None" for line in ax.lines)


def test_plot_ring_stationary_path_has_legend_but_no_arrowhead():
    ax = draw_ring(list("abcd"), Figure().subplots(), {"_still": CIRCLE[[3, 3]]})
    assert not ax.patches
    assert [text.get_text() for text in ax.get_legend().texts] == ["_still"]


@pytest.mark.parametrize("draw", DRAW_FUNCTIONS)
@pytest.mark.filterwarnings("error")
def test_render_data_url_contains_labels_as_text(draw):
    labels = ["鼠", "월요일", "$^^$", "<b>&amp;", "_\\$x", "\U00030000"]
    assert set(labels) <= set(get_svg_texts(partial(draw, labels)))
    assert matplotlib.rcParams["svg.fonttype"] == "path"


def test_render_data_url_shows_control_characters_as_symbols():
    texts = get_svg_texts(partial(draw_cosines, ["a\x1bb", "a\tb", "a\nb"]))
    assert {"a␛b", "a⇥b", "a↵b"} <= set(texts)


def test_plot_categories_wraps_without_splitting_dollar_escape():
    assert {"123456789$", "^^$"} <= set(get_svg_texts(partial(draw_categories, ["123456789$^^$"])))


@pytest.mark.parametrize("draw", DRAW_FUNCTIONS)
def test_plot_falls_back_to_installed_font(draw):
    # DejaVu Sans lacks circled letters. The STIX fonts, which matplotlib bundles, have them.
    figure = Figure(layout="constrained")
    draw(["Ⓐ", "Ⓑ", "Ⓒ"], figure.subplots())
    with warnings.catch_warnings(action="error"):
        figure.savefig(BytesIO(), format="png")
    assert matplotlib.rcParams["font.family"] == ["sans-serif"]
    figure.suptitle("Ⓐ")
    with pytest.warns(UserWarning, match="missing from font"):
        figure.savefig(BytesIO(), format="png")


@pytest.mark.parametrize(
    ("variable", "position", "expected"),
    [
        ("answer", "last", "answer, at the last token"),
        ("start", "start", "start, at its own token"),
        ("answer", "offset", "answer, at the offset's token"),
        ("start", "-2", "start, at position -2"),
    ],
)
def test_plot_layer_scan_names_swapped_position(variable, position, expected):
    table = pd.DataFrame({"layer": [0, 1], "accuracy": 1.0, "no_edit": 0.0})
    ax = plots.plot_layer_scan(table.assign(variable=variable, position=position), None)
    assert ax.get_legend().texts[0].get_text() == expected
