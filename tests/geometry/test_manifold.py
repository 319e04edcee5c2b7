"""The spline and the `CyclicManifold` estimator."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks

import tl_cyclic as tc
from tests.model_factories import build_tiny_model
from tests.synthetic_data import compute_circle_features, make_ring_data
from tl_cyclic.errors import ProvenanceError
from tl_cyclic.geometry import Curve

X, LABELS, BASIS = make_ring_data(noise=0.05)
BINARY_CHECKS = """
check_classifier_data_not_an_array check_classifiers_classes check_classifiers_train
check_estimators_dtypes check_estimators_nan_inf
check_estimators_pickle check_fit2d_1feature check_fit_check_is_fitted check_fit_idempotent
check_n_features_in check_n_features_in_after_fitting check_pipeline_consistency
check_transformer_data_not_an_array check_transformer_general check_transformer_preserve_dtypes
"""


@parametrize_with_checks([tc.CyclicManifold()])
def test_cyclic_manifold_passes_estimator_checks(estimator, check):
    if check.func.__name__ in BINARY_CHECKS.split():
        pytest.skip("The check uses two classes, and a manifold needs three.")
    check(estimator)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(3, 12), st.integers(1, 6), st.booleans(), st.integers(0, 999))
def test_curve_nearest_point_is_global_minimum(point_count, width, closed, seed):
    rng = np.random.default_rng(seed)
    curve = Curve(rng.normal(size=(point_count, width)), closed)
    rows = rng.normal(size=(20, width)) * rng.choice([0.1, 1, 30], size=(20, 1))
    samples = curve(np.linspace(0, point_count, 20_000))
    distances = np.linalg.norm(rows - curve(curve.find_nearest_parameters(rows)), axis=1)
    assert (distances <= np.linalg.norm(rows[:, None] - samples, axis=2).min(axis=1) + 1e-9).all()


def test_cyclic_manifold_open_curve_interpolates_and_clips():
    line = tc.CyclicManifold(closed=False).fit(np.arange(5.0)[:, None] * [1, 2], range(5))
    angles = line.transform(np.array([-3, 1.25, 9])[:, None] * [1, 2])
    assert_allclose(angles.ravel() * 5 / (2 * np.pi), [0, 1.25, 4], atol=1e-9)


def test_cyclic_manifold_recovers_synthetic_circle():
    rows, labels, basis = make_ring_data(24, 1)
    ring = tc.CyclicManifold(24).fit(rows + 5, labels)
    angles = np.linspace(0.1, 6.2, 50)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) @ basis[:2] + 5
    assert_allclose(ring.transform(points + basis[3]).ravel(), angles, atol=1e-4)
    assert_allclose(ring.inverse_transform(angles[:, None]), points, atol=1e-4)
    assert_allclose(
        ring.curve_.compute_geodesic_distances()[0, [1, 12, 23]], np.pi / 12 * np.r_[1, 12, 1], 1e-4
    )
    measures = ["circularity", "smallest_gap", "gap_variation", "ring_fit", "order_p_value"]
    assert_allclose(ring.shape()[measures], [1, 1, 0, 1, 1 / 2000], atol=1e-9)


@pytest.mark.parametrize("names", [range(7), range(1, 8), tc.tasks.WEEKDAYS.labels])
def test_cyclic_manifold_predict_returns_original_labels(names):
    y = np.array(names)[LABELS]
    ring = tc.CyclicManifold(7, labels=names if y.dtype.kind == "U" else None).fit(X, y)
    assert (ring.predict(X) == y).all()
    ax = ring.plot(X, y, Figure().subplots())
    assert [text.get_text() for text in ax.texts] == list(map(str, names))


@pytest.mark.parametrize("n_components", [None, 2])
def test_cyclic_manifold_is_invariant_to_label_imbalance(n_components):
    oversampled_rows = np.r_[np.arange(len(X)), np.flatnonzero(LABELS == 3).repeat(20)]
    balanced, imbalanced = (
        tc.CyclicManifold(n_components=n_components).fit(X[rows], LABELS[rows])
        for rows in (slice(None), oversampled_rows)
    )
    assert_allclose(imbalanced.centroids_, balanced.centroids_, atol=1e-9)
    assert_allclose(imbalanced.mean_, balanced.mean_, atol=1e-9)


def test_cyclic_manifold_groups_correct_unbalanced_sample():
    rng = np.random.default_rng(0)
    clean, labels, basis = make_ring_data()
    days = (labels + rng.choice(3, len(labels), p=[0.7, 0.2, 0.1])) % 7  # most cells are empty
    rows = clean + 2 * compute_circle_features(days, [7]) @ basis[2:4]
    expected = compute_circle_features(range(7), [7]) @ basis[:2]
    assert np.abs(tc.CyclicManifold().fit(rows, labels).centroids_ - expected).max() > 0.3
    ring = tc.CyclicManifold().fit(rows, labels, groups=days)
    assert_allclose(ring.centroids_ - ring.mean_, expected, atol=1e-9)
    confounded = tc.CyclicManifold().fit(
        clean, labels, groups=pd.DataFrame({"a": labels, "b": "x"})
    )
    assert_allclose(confounded.centroids_, expected, atol=1e-9)


def test_cyclic_manifold_components_match_pca_of_centroids_then_residuals():
    means = pd.DataFrame(X).groupby(LABELS).mean().to_numpy()
    centroid_components = PCA(6).fit(means).components_
    residual_components = (
        PCA(3).fit(X - X @ centroid_components.T @ centroid_components).components_
    )
    expected = np.vstack([centroid_components, residual_components])
    for count in (2, 6, 9):
        actual = tc.CyclicManifold(n_components=count).fit(X, LABELS).components_
        assert_allclose(np.abs(actual @ expected[:count].T), np.eye(count), atol=1e-6)


def test_cyclic_manifold_components_ignore_nuisance_variance():
    rows, labels, basis = make_ring_data()
    nuisance = 30 * np.random.default_rng(0).normal(size=(len(rows), 4))
    nuisance -= pd.DataFrame(nuisance).groupby(labels).transform("mean").to_numpy()
    ring = tc.CyclicManifold(n_components=2).fit(rows + nuisance @ basis[2:6], labels)
    assert_allclose(ring.centroids_, compute_circle_features(range(7), [7]) @ basis[:2], atol=1e-9)


def test_cyclic_manifold_components_are_limited_to_rank():
    rows, labels, _ = make_ring_data()
    components = tc.CyclicManifold(n_components=10).fit(rows + 3, labels).components_
    assert_allclose(components @ components.T, np.eye(2), atol=1e-9)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_cyclic_manifold_accepts_labels_that_span_their_dtype(dtype):
    labels = np.arange(256) + np.iinfo(dtype).min
    ring = tc.CyclicManifold().fit(compute_circle_features(labels, [256]), labels.astype(dtype))
    assert ring.classes_.tolist() == labels.tolist()
    assert_allclose(ring.inverse_transform(dtype([3])), ring.inverse_transform([3.0]))


def test_cyclic_manifold_shape_is_significant_only_for_true_order():
    assert tc.CyclicManifold().fit(X, LABELS).shape()["order_p_value"] == pytest.approx(1 / 360)
    permuted = tc.CyclicManifold().fit(X, 3 * LABELS % 7).shape()
    assert permuted["order_p_value"] > 0.5
    assert permuted["circularity"] < 0


def test_cyclic_manifold_cosines_detect_rotation():
    ring, rotated = (tc.CyclicManifold().fit(X, (LABELS + shift) % 7) for shift in (0, 2))
    assert ring.cosines(rotated).idxmax(axis=1).tolist() == [2, 3, 4, 5, 6, 0, 1]
    assert_allclose(ring.plot_cosines(rotated).images[0].get_array(), ring.cosines(rotated))


def test_variance_explained_matches_known_fraction():
    rows, labels, basis = make_ring_data()
    offsets = np.resize([-2, 2], len(rows))
    rows = rows + offsets[:, None] * basis[5]
    assert tc.probes.variance_explained(rows, labels) == pytest.approx(1 / 5)
    assert tc.probes.variance_explained(rows, offsets) == pytest.approx(4 / 5)


@pytest.mark.parametrize(
    ("ring", "rows", "y", "message"),
    [
        (tc.CyclicManifold(7), X[LABELS != 4], LABELS[LABELS != 4], "No row has the label 4"),
        (tc.CyclicManifold(7), X[LABELS != 0], LABELS[LABELS != 0], "No row has the label 0"),
        (tc.CyclicManifold(2), X, LABELS % 2, "from 3 to"),
        (tc.CyclicManifold(5), X, LABELS, "5 is not one of the manifold's 5 labels"),
        (tc.CyclicManifold(), X, LABELS.astype(str), "no order"),
        (tc.CyclicManifold(), np.eye(7)[LABELS % 6], LABELS, "centroids of 0 and 6 coincide"),
        (tc.CyclicManifold(n_components=2), 0 * X + 1, LABELS, "coincide"),
    ],
)
def test_cyclic_manifold_rejects_invalid_input(ring, rows, y, message):
    with pytest.raises(ValueError, match=message):
        ring.fit(rows, y)


@pytest.mark.parametrize(("width", "template_count"), [(24, 40), (4096, 6)])
def test_cyclic_manifold_angle_ignores_template_variation(width, template_count):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(width, 4)))[0].T
    labels = np.tile(np.arange(7), template_count + 30)
    offsets = 3 * rng.normal(size=(template_count + 30, 2)) @ (basis[:2] + 2 * basis[2:])
    rows = compute_circle_features(labels, [7]) @ basis[:2] + offsets.repeat(7, axis=0)
    rows += 0.02 * rng.normal(size=rows.shape)
    train, test = np.split(np.arange(len(rows)), [7 * template_count])
    ring = tc.CyclicManifold().fit(rows[train], labels[train])
    nearest_centroids = np.linalg.norm(rows[test, None] - ring.centroids_, axis=2).argmin(axis=1)
    assert np.mean(nearest_centroids == labels[test]) < 0.5
    assert ring.score(rows[test], labels[test]) > 0.95
    assert ring.filters_.shape == (6, width)


def test_cyclic_manifold_compare_omits_angles_between_unrelated_bases():
    llama, gpt2 = build_tiny_model("llama"), build_tiny_model("gpt2")

    def fit_ring(model, layer, site="resid_post", scale=1):
        width = tc.record(model, "a", layer, site=site)[layer].shape[1]
        rows = scale * make_ring_data(width=width)[0]
        return tc.CyclicManifold().fit(rows, LABELS).with_provenance(model, layer, site=site)

    ring, neurons = fit_ring(llama, 0), fit_ring(llama, 0, "neurons")
    for first, second in [
        (ring, fit_ring(llama, 1, "mlp_out")),
        (ring, fit_ring(gpt2, 0).anywhere()),
        (neurons, neurons),
    ]:
        assert first.compare(second)["turn"] == pytest.approx(0, abs=1e-6)
        assert_allclose(np.diag(first.cosines(second)), 1)
    for first, second in [
        (ring, fit_ring(gpt2, 0, scale=2)),
        (ring, fit_ring(llama, 0, "heads", scale=2)),
        (neurons, fit_ring(llama, 1, "neurons", scale=2)),
        (ring, tc.CyclicManifold().fit(2 * make_ring_data(width=5)[0], LABELS)),
    ]:
        assert first.compare(second).to_dict() == pytest.approx({"radius": 2, "shape": 1})
        with pytest.raises(ProvenanceError, match="compare_manifolds"):
            first.cosines(second)
        with pytest.raises(ProvenanceError, match="compare_manifolds"):
            first.plot(beside={"other": second})
