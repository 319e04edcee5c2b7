"""Order scores, tour optimization, `find_order`, and the verdict on a specified order."""

from itertools import combinations, permutations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform
from scipy.stats import kendalltau
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import r2_score

import tl_cyclic as tc
from tests.synthetic_orders import (
    EXPECTED_VERDICTS,
    make_centroids,
    sample_cloud,
    sample_horseshoe,
    sample_line,
    sample_ring,
    sample_saturating_line,
)
from tl_cyclic.geometry import order_statistics
from tl_cyclic.geometry.order_scores import (
    compute_distance_ranks,
    compute_view_distances,
    score_orders,
)
from tl_cyclic.geometry.tours import optimize_tour


def make_circle(label_count, rotation=0.0):
    angles = 2 * np.pi * np.arange(label_count) / label_count + rotation
    return np.column_stack([np.cos(angles), np.sin(angles), np.zeros(label_count)])


def fit_manifold(points, **options):
    return tc.CyclicManifold(**options).fit(points, np.arange(len(points)))


def add_contexts(centroids, context_count=5, noise=0.01):
    """Return rows, labels and groups, with a large additive offset for each context."""
    rng = np.random.default_rng(0)
    groups, labels = np.divmod(np.arange(context_count * len(centroids)), len(centroids))
    X = centroids[labels] + 5 * rng.standard_normal((context_count, centroids.shape[1]))[groups]
    return X + noise * rng.standard_normal(X.shape), labels, groups


@pytest.mark.parametrize("closed", [True, False])
def test_score_orders_matches_sklearn_isotonic_regression(closed):
    rng = np.random.default_rng(0)
    ranks = compute_distance_ranks(rng.standard_normal((11, 4)))
    order = rng.permutation(11)
    steps = pdist(order.argsort()[:, None])
    if closed:
        steps = np.minimum(steps, 11 - steps)
    pair_ranks = squareform(ranks[0])
    expected = r2_score(
        pair_ranks, IsotonicRegression().fit_transform(steps, pair_ranks.astype(float))
    )
    assert score_orders(ranks[:1], order[None], closed)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("closed", [True, False])
def test_optimize_tour_usually_finds_global_optimum(closed):
    distances = compute_view_distances(np.random.default_rng(0).standard_normal((20, 6, 3)))
    tours = optimize_tour(distances, np.tile(np.arange(6), (40, 1)), closed)
    assert (np.sort(tours) == np.arange(6)).all()
    edge_count = 6 if closed else 5

    def compute_lengths(matrix, orders):
        return matrix[orders, np.roll(orders, -1, axis=-1)][..., :edge_count].sum(axis=-1)

    all_orders = np.array(list(permutations(range(6))))
    length_ratios = [
        compute_lengths(matrix, tour) / compute_lengths(matrix, all_orders).min()
        for matrix, tour in zip(distances, tours, strict=True)
    ]
    assert np.isclose(length_ratios, 1).mean() > 0.85


@pytest.mark.parametrize(("sample_shape", "expected"), EXPECTED_VERDICTS.items())
def test_find_order_classifies_synthetic_shapes(sample_shape, expected):
    labels = np.random.default_rng(0).permutation(16)
    samples = [make_centroids(sample_shape, seed, 16) for seed in range(20)]
    results = [tc.find_order(X, labels[: len(X)]) for X in samples]  # a lattice may have 15
    assert sum(result.verdict == expected for result in results) >= 17  # 1.6% at a rate of 0.95
    for result in results:
        assert (result.p_value <= 0.02) == (result.verdict in ("ring", "line"))
    if sample_shape in (sample_ring, sample_line, sample_horseshoe):
        assert sum(result.order == labels.tolist() for result in results) >= 14


@pytest.mark.parametrize("sample_shape", [sample_line, sample_saturating_line])
def test_find_order_detects_line_in_heavy_noise(sample_shape):
    results = [
        tc.find_order(make_centroids(sample_shape, seed, 16, noise_range=(1, 2)), range(16))
        for seed in range(8)
    ]
    assert sum(result.verdict == "line" for result in results) >= 7
    assert np.median([kendalltau(result.order, range(16)).statistic for result in results]) > 0.8


def test_find_order_gives_two_clusters_a_large_p_value():
    noise = np.random.default_rng(0).standard_normal((16, 50))
    result = tc.find_order(noise + 4 * (np.arange(16) < 7)[:, None], range(16))
    assert result.p_value > 0.02
    assert "hierarchical clusters could fit as well" in result.reason


@pytest.mark.parametrize("kind", ["grid", "torus"])
def test_order_verdict_names_lattice(kind):
    cells = np.indices((4, 4)).reshape(2, -1).T
    points = np.hstack([make_circle(4)[axis] for axis in cells.T]) if kind == "torus" else cells
    result = tc.find_order(points.astype(float), range(16))
    for verdict in (result.verdict, fit_manifold(points[result.order].astype(float)).verdict()):
        assert verdict == "multidimensional"
        assert f"A 4 × 4 {kind} explains" in verdict.reason
    assert result.p_value == 1


def test_find_order_rejects_ring_without_hole():
    result = tc.find_order(np.vstack([make_circle(7), [0.05, 0.02, 0]]), range(8))
    assert (result.verdict, result.p_value) == ("unordered", 1)
    assert "has no hole" in result.reason


def test_order_verdict_reports_gap_that_opens_ring():
    points = make_circle(21)[:20]
    reason = tc.find_order(points, range(20)).reason
    ratio = np.sin(2 * np.pi / 21) / np.sin(np.pi / 21)
    assert f"19 is not adjacent to 0. The gap between them is {ratio:.3g} times" in reason


def test_cyclic_manifold_verdict_rejects_line_with_shuffled_halves():
    order = [3, 0, 5, 1, 4, 2, 9, 6, 11, 7, 10, 8]
    assert fit_manifold(np.outer(order, [1.0, 2, 3])).verdict() == "unordered"


def test_find_order_and_shape_p_values_are_valid_under_null():
    # Each bound is about two binomial standard deviations above the nominal 0.1.
    clouds = np.random.default_rng(0).standard_normal((100, 9, 20))
    assert np.mean([tc.find_order(X, range(9)).p_value < 0.1 for X in clouds]) <= 0.15
    assert np.mean([fit_manifold(X).shape()["order_p_value"] < 0.1 for X in clouds[:50]]) <= 0.2


def test_cyclic_manifold_verdict_classifies_specified_order():
    straight = np.arange(12.0)[:, None] * [1, 2, 3]
    assert (
        fit_manifold(make_circle(12)).verdict()
        == fit_manifold(make_circle(12), closed=False).verdict()
        == "ring"
    )
    assert (
        fit_manifold(straight).verdict() == fit_manifold(make_circle(16)[:12]).verdict() == "line"
    )
    assert "4 is not adjacent to 5" in fit_manifold(np.roll(straight, 5, axis=0)).verdict().reason
    assert fit_manifold(make_circle(7)[[0, 4, 1, 6, 3, 5, 2]]).verdict() == "unordered"
    assert (
        fit_manifold(np.eye(8)).verdict()
        == tc.find_order(np.eye(8), range(8)).verdict
        == "unordered"
    )


def test_cyclic_manifold_verdict_subsamples_many_labels(monkeypatch):
    monkeypatch.setattr(order_statistics, "MAX_LABELS", 50)
    assert fit_manifold(make_circle(60)).verdict() == "ring"
    assert "59 is not adjacent to 0" in fit_manifold(make_circle(90)[:60]).verdict().reason


def test_cyclic_manifold_verdict_rejects_contiguous_clusters():
    rng = np.random.default_rng(0)
    points = rng.standard_normal((4, 50)).repeat(4, axis=0) + 0.3 * rng.standard_normal((16, 50))
    assert "hierarchical clusters could fit" in fit_manifold(points).verdict().reason


def test_find_order_rejects_planar_cloud():
    clouds = np.random.default_rng(0).standard_normal((20, 28, 2))
    noise = 0.05 * np.random.default_rng(1).standard_normal((28, 200))
    padded = np.pad(clouds, ((0, 0), (0, 0), (0, 198))) + noise
    verdicts = [tc.find_order(X, range(28)).verdict for X in padded]
    assert set(verdicts) <= {"unordered", "multidimensional"}
    assert verdicts.count("unordered") >= 18


@pytest.mark.parametrize("label_count", [3, 4, 5])
def test_order_verdict_is_unclear_for_few_labels(label_count):
    for verdict in (
        fit_manifold(make_circle(label_count)).verdict(),
        tc.find_order(make_circle(label_count), range(label_count)).verdict,
    ):
        assert verdict == "unclear"
        assert f"{label_count} labels have only" in verdict.reason


def test_find_order_selects_layer_and_corrects_p_value():
    layers = {
        layer: make_centroids(sample_ring if layer == 3 else sample_cloud, layer, 8)
        for layer in range(6)
    }
    result = tc.find_order(layers, list("abcdefgh"))
    single_layer = tc.find_order(layers[3], range(8))
    assert result.layers["verdict"].eq("ring").tolist() == [layer == 3 for layer in layers]
    assert 3 < result.p_value / single_layer.p_value < 6.001  # the layers are independent
    assert tc.find_order(dict.fromkeys(layers, layers[3]), range(8)).p_value == pytest.approx(
        single_layer.p_value
    )
    assert (result.layer, result.cycle) == (3, tc.Cycle(list("abcdefgh")))
    assert result.manifold.predict(layers[3]).tolist() == result.order


def test_find_order_ignores_contexts_duplicates_and_massive_rows():
    X, labels, groups = add_contexts(make_centroids(sample_ring, 0, 12))
    X[7] += 1e4
    rows = np.r_[:60, [3] * 20]
    result = tc.find_order(X[rows], labels[rows], groups=groups[rows])
    assert (result.verdict, result.order) == ("ring", list(range(12)))
    assert (result.table["certainty"] == 1).all()


def test_find_order_certainty_is_low_where_contexts_disagree():
    X, labels, groups = add_contexts(np.pad(make_circle(12), ((0, 0), (0, 9))), context_count=6)
    swapped = np.where((groups % 2 == 1) & np.isin(labels, [5, 6]), 11 - labels, labels)
    result = tc.find_order(X, swapped, groups=groups)
    table = result.table
    assert table.index[table["certainty"] < 0.95].tolist() == [4, 6]
    order = result.order
    assert result.findings()[-1].endswith(f"4–{order[5]}, {order[6]}–7.")
    styles = [line.get_linestyle() for line in result.plot(Figure().subplots()).lines]
    assert styles == [":" if index in (4, 6) else "-" for index in range(12)]
    assert tc.find_order(make_circle(8), range(8)).table["certainty"].isna().all()


def test_find_order_recovers_uneven_spacing():
    arc_lengths = np.log1p(np.arange(20)) / np.log(20)
    result = tc.find_order(arc_lengths[:, None] * [1, 2], range(20))
    assert (result.verdict, result.cycle.wraps) == ("line", False)
    assert_allclose(result.table["place"], arc_lengths, atol=1e-9)


@pytest.mark.parametrize(
    ("X", "labels", "message"),
    [
        (np.eye(4), list("abab"), "from 3 to 500 distinct labels, not 2"),
        (np.ones((501, 2)), range(501), "not 501"),
        (np.eye(4), ["a", "b", "c", None], "no missing values; got one in row 3"),
        (np.eye(4), list("abc"), "3 values need"),
        (np.ones((8, 4)), range(8), "coincide"),
        ({}, list("abc"), "no layers"),
    ],
)
def test_find_order_rejects_invalid_input(X, labels, message):
    with pytest.raises(ValueError, match=message):
        tc.find_order(X, labels)


@pytest.mark.parametrize("flip", [1, -1])
def test_cyclic_manifold_compare_and_plot_use_reference_basis(flip):
    before = fit_manifold(make_circle(8) * [1, flip, 1])
    after = fit_manifold((0.5 * make_circle(8, np.pi / 6) + 3) * [1, flip, 1])
    expected = {"radius": 0.5, "radius_in_plane": 0.5, "turn": 30, "shape": 1, "is_mirrored": 0}
    assert before.compare(after).to_dict() == pytest.approx(expected)
    assert before.compare(fit_manifold(make_circle(8) * [1, -flip, 1]))["is_mirrored"]
    scatter = before.plot(ax=Figure().subplots(), beside={"after": after}).collections[-1]
    assert_allclose(
        scatter.get_offsets(), (after.centroids_ - after.mean_) @ before.axes_[:2].T, atol=1e-9
    )
    with pytest.raises(ValueError, match="Only one of the manifolds has the label 8"):
        before.compare(fit_manifold(make_circle(9)))


@pytest.mark.parametrize("sample_shape", [sample_ring, sample_line, sample_cloud])
def test_cyclic_manifold_plot_labels_do_not_overlap(sample_shape):
    figure = Figure(figsize=(3.3, 3), layout="constrained")
    ax = figure.subplots()
    months = tc.tasks.MONTHS.labels
    tc.CyclicManifold(labels=months).fit(make_centroids(sample_shape, 1, 12), months).plot(ax=ax)
    FigureCanvasAgg(figure).draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts if text.get_visible()]
    assert len(boxes) == 12
    assert all(ax.bbox.contains(*box.p0) and ax.bbox.contains(*box.p1) for box in boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
