"""Each method of `ManifoldEdit` matches its closed form on a known circle."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_ring_data
from tl_cyclic.edits import MANIFOLD_METHODS

CLEAN, LABELS, BASIS = make_ring_data(12)
RING = tc.CyclicManifold().fit(CLEAN, LABELS)


def embed_circle(parameters):
    return compute_circle_features(parameters, [12]) @ BASIS[:2]


def apply_edit(rows, ring=RING, **options):
    return tc.ManifoldEdit(ring, **options)(torch.tensor(rows)).numpy()


def test_manifold_edit_methods_match_closed_forms():
    offset = 0.5 * embed_circle([1.25]) + BASIS[4]
    h = embed_circle([1.25]) + offset
    halfway = embed_circle([3.125])
    expected = {
        "spline": embed_circle([3]),
        "chord": (embed_circle([1]) + embed_circle([5])) / 2,
        "linear": (h + embed_circle([5])) / 2,
        "project": halfway,
        "keep_offset": halfway + offset,
        "rotate": 1.5 * halfway + BASIS[4],
    }
    for method in MANIFOLD_METHODS:
        assert_allclose(
            apply_edit(h, to=5, fraction=0.5, method=method), expected[method], atol=2e-3
        )


@pytest.mark.parametrize("method", ["linear", "keep_offset", "rotate"])
def test_manifold_edit_with_zero_fraction_is_identity(method):
    rows = np.random.default_rng(0).normal(size=(40, 24)).astype(np.float32)
    ring = tc.CyclicManifold().fit(rows, np.arange(40) % 6)
    assert (apply_edit(rows, ring, by=2, fraction=0, method=method) == rows).all()


@pytest.mark.parametrize("seed", range(5))
def test_manifold_edit_rotate_beats_keep_offset_only_on_radial_offsets(seed):
    rng = np.random.default_rng(seed)
    radii = rng.uniform(0.5, 1.5, (len(CLEAN), 1))
    off_plane = 0.3 * rng.normal(size=(len(CLEAN), 3)) @ BASIS[2:5]
    balanced = np.tile(off_plane[:30] - off_plane[:30].mean(axis=0), (12, 1))

    def compute_errors(rows, expected):
        ring = tc.CyclicManifold().fit(rows, LABELS)
        edited = (
            apply_edit(rows, ring, by=4, method=method) for method in ("rotate", "keep_offset")
        )
        return [np.linalg.norm(actual - expected, axis=1).mean() for actual in edited]

    rotate_error, offset_error = compute_errors(radii * CLEAN, radii * embed_circle(LABELS + 4))
    assert rotate_error < offset_error / 3
    rotate_error, offset_error = compute_errors(
        CLEAN + off_plane, embed_circle(LABELS + 4) + off_plane
    )
    assert rotate_error < 1.1 * offset_error  # both inherit the centroids' sampling error
    rotate_error, offset_error = compute_errors(
        CLEAN + balanced, embed_circle(LABELS + 4) + balanced
    )
    assert rotate_error == pytest.approx(offset_error, abs=1e-9)


@pytest.mark.parametrize("period", [7, 8])
def test_manifold_edit_rotate_rotates_every_harmonic(period):
    points = np.random.default_rng(0).normal(size=(period, 24))
    points -= points.mean(axis=0)
    ring = tc.CyclicManifold().fit(points, range(period))
    edited = apply_edit(1.3 * points, ring, by=3, method="rotate", start=range(period))
    assert_allclose(edited, 1.3 * np.roll(points, -3, axis=0), atol=1e-9)


def test_manifold_edit_half_turn_goes_forward():
    rows = embed_circle([1.7, 2, 2.3])
    assert_allclose(apply_edit(rows, to=8, fraction=0.5), embed_circle([4.85, 5, 5.15]), atol=1e-3)
    assert_allclose(
        apply_edit(rows, to=9, fraction=0.5), embed_circle([-0.65, -0.5, -0.35]), atol=1e-3
    )
    assert_allclose(
        apply_edit(rows, by=-6, fraction=0.5), embed_circle([-1.3, -1, -0.7]), atol=1e-3
    )


def test_manifold_edit_preserves_complement_of_components():
    rows = CLEAN + 0.3 * np.resize([-1, 1], len(CLEAN))[:, None] * BASIS[2]
    ring = tc.CyclicManifold(n_components=3).fit(rows, LABELS)
    assert_allclose(
        apply_edit(rows[:1] + BASIS[7], ring, to=4, method="project"),
        embed_circle([4]) + BASIS[7],
        atol=1e-9,
    )


def test_manifold_edit_uses_values_of_row_prompt():
    edit = tc.ManifoldEdit(RING, to=[3, 4, 5], fraction=[1, 1, 0])
    edited = edit(torch.tensor(embed_circle([0, 0])), np.array([2, 1]))
    assert_allclose(edited, embed_circle([0, 4]), atol=1e-9)
    with pytest.raises(ValueError, match="3 numbers, one for each prompt, but there are 2"):
        edit(torch.zeros(2, 24))


def test_manifold_edit_rejects_invalid_arguments():
    open_curve = tc.CyclicManifold(closed=False).fit(CLEAN, LABELS)
    for ring, options, message in [
        (RING, {}, "exactly one"),
        (RING, {"to": "May"}, "fitted on numbers"),
        (RING, {"by": 1, "method": "warp"}, "`method` must be one of"),
        (RING, {"by": np.nan}, "finite"),
        (open_curve, {"to": 12}, "past the end"),
        (open_curve, {"by": 1, "method": "rotate"}, "nothing to rotate"),
    ]:
        with pytest.raises(ValueError, match=message):
            tc.ManifoldEdit(ring, **options)
    with pytest.raises(ValueError, match="width 24"):
        apply_edit(np.zeros((1, 5)), by=1)


def test_manifold_edit_default_spares_second_cycle():
    second_labels = np.resize(np.arange(5), len(LABELS))
    second_cycle = compute_circle_features(second_labels, [5]) @ BASIS[2:4]
    rows = CLEAN + second_cycle
    ring = tc.CyclicManifold().fit(rows, LABELS)
    assert_allclose(
        apply_edit(rows, ring, by=3), embed_circle(LABELS + 3) + second_cycle, atol=1e-6
    )


def test_manifold_edit_by_starts_from_whitened_angle():
    """The nuisance direction overlaps the ring's plane, so it displaces the Euclidean angle."""
    amplitudes = np.resize(np.linspace(-2, 2, 30), len(CLEAN))[:, None]
    nuisance = amplitudes * (BASIS[0] + 2 * BASIS[2])
    ring = tc.CyclicManifold().fit(CLEAN + nuisance, LABELS)
    edited = apply_edit(CLEAN + nuisance, ring, by=3)
    assert_allclose(edited, embed_circle(LABELS + 3) + nuisance, atol=0.02)


def fit_curve_probe(period, *steps):
    """Return a pipeline that ends in a `CurveProbe`, and its true curve over labels 100 to 160."""

    def embed_labels(labels):
        return compute_circle_features(np.asarray(labels), [period or 150]) @ BASIS[:2]

    rng = np.random.default_rng(0)
    labels = rng.uniform(100, 160, 600)
    rows = embed_labels(labels) + 0.02 * rng.normal(size=(600, 24)) + 3
    pipeline = make_pipeline(*steps, tc.CurveProbe(period, n_knots=16)).fit(rows, labels)
    return pipeline, lambda labels: embed_labels(labels) + 3


@pytest.mark.parametrize("steps", [[], [StandardScaler(), PCA(6)]], ids=["raw", "pca"])
@pytest.mark.parametrize("period", [None, 60])
def test_manifold_edit_moves_curve_probe_in_label_units(period, steps):
    pipeline, embed_labels = fit_curve_probe(period, *steps)
    rows = embed_labels([110, 130.5, 150])
    for method in set(MANIFOLD_METHODS) - (set() if period else {"rotate"}):
        edited = apply_edit(rows, pipeline, to=[140, 105.5, 125], method=method)
        assert_allclose(edited, embed_labels([140, 105.5, 125]), atol=0.02)
    edited = apply_edit(rows, pipeline, by=[20, -7.5, 4])
    assert_allclose(edited, embed_labels([130, 123, 154]), atol=0.02)
    edited = apply_edit(rows, pipeline, by=10, start=110, fraction=0.5)
    assert_allclose(edited - rows, embed_labels([115] * 3) - embed_labels([110]), atol=0.02)


@pytest.mark.parametrize("period", [None, 60])
def test_manifold_edit_of_curve_probe_has_gradients_and_saves(period, tmp_path):
    pipeline, embed_labels = fit_curve_probe(period)
    edit = tc.ManifoldEdit(pipeline[-1], by=[5, -9], method="rotate" if period else "keep_offset")
    rows = torch.tensor(embed_labels([111, 133]) + 0.03 * BASIS[:2], requires_grad=True)
    assert torch.autograd.gradcheck(edit, rows, atol=1e-6, rtol=1e-4, fast_mode=True)
    tc.save(edit, tmp_path / "edit.safetensors")
    assert_allclose(tc.load(tmp_path / "edit.safetensors")(rows).detach(), edit(rows).detach())
