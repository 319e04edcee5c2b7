"""The data that each table plot draws."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from tl_cyclic import plots

format_period = "{:g}".format


@pytest.fixture
def ax():
    return Figure().subplots()


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_lines(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def get_bar_heights(ax):
    return [
        [bar.get_height() for bar in bars] for bars in ax.containers if hasattr(bars, "patches")
    ]


def test_plot_circle_draws_readouts_and_labels_each_phase(ax):
    values = np.arange(20.0)
    readouts = np.column_stack([np.cos(0.6 * np.pi * values), np.sin(0.6 * np.pi * values)])
    plots.plot_circle(readouts, values, 10 / 3, "10/3", ax)
    assert_allclose(ax.collections[0].get_offsets(), readouts)
    positions = {int(text.get_text()): text.get_position() for text in ax.texts}
    assert_allclose([positions[value] for value in range(10)], 1.5 * readouts[:10], atol=1e-9)


def test_plot_writes_scales_longest_direction_to_unit_length(ax):
    plots.plot_writes(np.array([[0, 4.0], [2, 0]]), np.array([True, False]), 5, "5", ax)
    assert [line.get_xydata()[1].tolist() for line in ax.lines] == [[0, 1], [0.5, 0]]
    assert ax.lines[0].get_zorder() > ax.lines[1].get_zorder()


def test_plot_components_puts_mlp_in_last_column(ax):
    columns = {
        "component": ["embed", "L0MLP", "L0H0", "L0H1"],
        "layer": pd.array([None, 0, 0, 0], dtype="Int64"),
        "head": pd.array([None, None, 0, 1], dtype="Int64"),
        "share": [-0.001, 0.5, 0.2, 0.3],
    }
    plots.plot_components(pd.DataFrame(columns), ax)
    assert ax.images[0].get_array().tolist() == [[0.2, 0.3, 0.5]]
    assert ax.images[0].get_clim() == (-0.5, 0.5)
    assert get_texts(ax.get_xticklabels()) == ["0", "1", "MLP"]
    assert ax.get_title().endswith(" 0.00")


def test_plot_profiles_labels_signed_offsets(ax):
    plots.plot_profiles(pd.DataFrame([[1, 2, 3]], ["L0H0"], [-1, 0, 1]), ax)
    assert get_lines(ax)["L0H0"] == [[-1, 1], [0, 2], [1, 3]]
    assert get_texts(ax.get_xticklabels()) == ["-1", "0", "+1"]


def test_plot_effects_separates_random_controls(ax):
    effects = pd.DataFrame({"component": ["a", "b"], "group": ["top", "random"], "direct": [4, 1]})
    for name, values in {"ablated": np.array([3, 0]), "patched": np.array([2, 1])}.items():
        effects[[f"{name}_low", name, f"{name}_high"]] = values[:, None] + [-1, 0, 1]
    plots.plot_effects(effects, ax)
    assert get_bar_heights(ax) == [[4, 1], [3, 0], [2, 1]]
    assert_allclose(ax.get_xticks(), [0, 1.6])


def test_plot_bars_draws_one_series_per_column(ax):
    table = pd.DataFrame({"edit": [1, 0.5], "control": [0.25, 0]}, ["no_edit", "zeroed"])
    plots.plot_bars(table, "accuracy", ax)
    assert get_bar_heights(ax) == [[1, 0.5], [0.25, 0]]
    assert get_texts(ax.get_xticklabels()) == ["no edit", "zeroed"]


def test_plot_order_by_layer_circles_significant_layers(ax):
    fits = {"ring_fit": [0.25, 0.5], "line_fit": [0.5, 0.75], "cluster_fit": [1, 0]}
    fits["lattice_fit"] = [0, 0.25]
    plots.plot_order_by_layer(pd.DataFrame({"layer": [3, 4], **fits}), pd.Series([False, True]), ax)
    assert list(get_lines(ax).values()) == [
        [[3, 0.25], [4, 0.5]],
        [[3, 0.5], [4, 0.75]],
        [[3, 1], [4, 0]],
        [[3, 0], [4, 0.25]],
        [[4, 0.75]],
    ]


@pytest.mark.parametrize("last_offset", [2, 9])
def test_plot_walk_labels_only_visible_peaks(ax, last_offset):
    curves = {-1: [0.01, 0, 0], 0: [0.9, 0.1, 0], 1: [0, 0.8, 0], last_offset: [0, 0.1, 0.7]}
    means = pd.DataFrame(curves, [0, 0.5, 1]).rename_axis(index="fraction", columns="steps").stack()
    columns = {"probability": means, "probability_low": means / 2, "probability_high": means + 0.05}
    plots.plot_walk(pd.DataFrame(columns).reset_index(), "walk", ax)
    band_limits = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    assert band_limits == pytest.approx([0.95, 0.85, 0.75])
    assert [(text.get_text(), text.xy, text.get_ha()) for text in ax.texts] == [
        ("answer", (0, 0.9), "left"),
        ("+1", (0.5, 0.8), "center"),
        (f"+{last_offset}", (1, 0.7), "right"),
    ]
    assert len({line.get_color() for line in ax.lines}) == 4


def test_plot_layer_map_marks_present_periods(ax):
    r2 = pd.DataFrame([[0, 0.25], [1, 0.25]], [4, 5], [2.0, 10.0])
    plots.plot_layer_map(r2, r2 > 0.5, 10, format_period, ax)
    assert_allclose(ax.images[0].get_array(), r2)
    assert ax.collections[0].get_offsets().tolist() == [[0, 1]]
    assert get_lines(ax) == {"the task's cycle": [[1, 0]]}


def test_plot_spectrum_draws_periods_at_their_frequencies(ax):
    columns = {"r2": [-3, 0.9, 0.1], "power": [0, 0.4, 0.1], "present": [False, True, False]}
    rows = pd.DataFrame(columns, [2.0, 4.0, 10.0]).assign(trend_r2=0.5, lookup_r2=0.0)
    plots.plot_spectrum(rows, None, 10, "total", format_period, ax)
    assert_allclose(ax.lines[0].get_xydata(), [[0.5, -0.08], [0.25, 0.9], [0.1, 0.1]])
    assert get_lines(ax)["present"] == [[0.25, 0.9]]
    assert get_texts(ax.get_xticklabels())[:2] == ["4", "10"]
    assert "40%" in get_texts(ax.get_yticklabels())


def test_plot_variables_stacks_first_variable_on_top(ax):
    curve = pd.DataFrame({"frequency": [0, 0.5], "r2": [0, 1]})
    plots.plot_variables({"start": (curve, [4]), "total": (curve, [2])}, format_period, ax)
    assert_allclose(get_lines(ax)["present"], [[0.25, 1.8], [0.5, 1]])


def test_plot_transfer_clips_negative_r2(ax):
    table = pd.DataFrame({"period": [2, 5], "r2": [-9, 0.5], "r2_centred": [0.25, 1]})
    plots.plot_transfer(table.assign(coherence=[0.5, 1]), format_period, ax)
    assert get_bar_heights(ax) == [[-1, 0.5], [0.25, 1], [0.5, 1]]
    assert [text.get_text() for text in ax.texts if text.get_text()] == ["-9.0"]


def test_plot_scan_sorts_layers_and_draws_intervals(ax):
    table = pd.DataFrame({"layer": [2, 1], "top1": [0.75, 0.5], "top1_low": 0.25, "top1_high": 1})
    plots.plot_scan(table.assign(method="pattern", strength=2.0), ax)
    assert get_lines(ax) == {"the edit, strength 2": [[1, 0.5], [2, 0.75]]}
    assert ax.collections[0].get_segments()[0].tolist() == [[1, 0.25], [1, 1]]


def test_plot_helix_labels_cumulative_terms(ax):
    columns = {"part": ["trend", "period 5"], "dimensions": [1, 3], "explained": [0.25, 0.5]}
    plots.plot_helix(pd.DataFrame(columns).assign(principal=0.75), ax)
    assert get_bar_heights(ax) == [[0.25, 0.5]]
    assert get_texts(ax.get_xticklabels()) == ["trend\n1 dim.", "+ 5\n3 dim."]


@pytest.mark.parametrize("has_cycle", [False, True])
def test_plot_power_stacks_terms_and_labels_peaks(ax, has_cycle):
    rows = pd.DataFrame({"period": [10, 5, 2, 5], "term": list("aaab"), "share": [1, 20, 30, 20]})
    if has_cycle:
        rows["harmonic"] = 10 // rows["period"]
    plots.plot_power(rows, format_period, ax)
    assert [bar.get_y() + bar.get_height() for bar in ax.containers[1]] == [1, 40, 30]
    if has_cycle:
        assert get_texts(ax.texts) == ["2", "5"]
    else:
        assert get_texts(ax.get_xticklabels()) == ["5", "2"]


def test_plot_harmonics_labels_key_frequencies(ax):
    table = pd.DataFrame({"harmonic": [1, 2], "embedding": [0.5, 0.5], "logits": [0.25, 0.75]})
    plots.plot_harmonics(table.assign(is_key=[False, True]), ax)
    assert [(text.get_text(), text.xy) for text in ax.texts] == [("2", (2, 0.75))]


def test_plot_losses_omits_overall_loss_if_there_is_a_test_set(ax):
    plots.plot_losses(pd.DataFrame({"step": [5], "train_loss": 1, "test_loss": 3, "loss": 2}), ax)
    assert get_lines(ax) == {"training pairs": [[5, 1]], "unseen pairs": [[5, 3]]}


def test_plot_formation_draws_fraction_of_tuned_neurons(ax):
    plots.plot_formation(pd.DataFrame({"step": [5], "accuracy": 1, "tuned_neurons": 2}), 8, ax)
    assert get_lines(ax) == {"accuracy": [[5, 1]], "neurons at one frequency": [[5, 0.25]]}
