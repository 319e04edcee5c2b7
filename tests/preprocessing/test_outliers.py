"""Every fit to activations excludes the same rows, whatever their dtype."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features
from tl_cyclic.preprocessing import find_massive_activations
from tl_cyclic.studies.discovery.study import Discovery

LABELS = np.arange(240) % 12
MASSIVE_ROWS = [5, 100, 203]
FITS = {
    "power_spectrum": lambda X, labels: tc.power_spectrum(X, labels, cycle=12),
    "helix": lambda X, labels: tc.helix(X, labels, [12]),
    "find_order": tc.find_order,
    "sweep": lambda X, labels: tc.sweep(X, labels, [12], n_permutations=0),
}


def make_noisy_ring(massive_indices=()):
    rng = np.random.default_rng(0)
    X = compute_circle_features(LABELS, [12]) @ rng.normal(size=(2, 16))
    X += 0.3 * rng.normal(size=X.shape)
    X[list(massive_indices), 0] += 1000
    return X


@pytest.mark.parametrize("name", ["power_spectrum", "helix", "find_order"])
def test_result_excludes_and_reports_massive_rows(name):
    X = make_noisy_ring(MASSIVE_ROWS)
    actual = FITS[name](X, LABELS)
    expected = FITS[name](np.delete(X, MASSIVE_ROWS, axis=0), np.delete(LABELS, MASSIVE_ROWS))
    assert_frame_equal(actual.table, expected.table)
    assert_frame_equal(actual.set_aside, FITS["sweep"](X, LABELS).set_aside)
    assert actual.set_aside["row"].tolist() == MASSIVE_ROWS
    assert "Set aside for a massive activation: rows 5, 100, 203." in actual.summary()
    assert expected.set_aside.empty
    assert "Set aside" not in expected.summary()


@pytest.mark.parametrize("n_components", [None, 13])
def test_manifold_excludes_and_reports_massive_rows(n_components):
    X = make_noisy_ring(MASSIVE_ROWS)
    groups = np.arange(240) // 60
    inlier_indices = np.delete(np.arange(240), MASSIVE_ROWS)
    actual, expected = (
        tc.CyclicManifold(n_components=n_components).fit(X[rows], LABELS[rows], groups[rows])
        for rows in (slice(None), inlier_indices)
    )
    assert actual.set_aside_.tolist() == MASSIVE_ROWS
    assert actual.verdict() == "ring"
    assert_allclose(actual.centroids_, expected.centroids_)
    assert_allclose(actual.harmonics_, expected.harmonics_)


def test_manifold_keeps_a_label_that_has_only_massive_rows():
    X = make_noisy_ring(range(3, 240, 12))
    ring = tc.CyclicManifold().fit(X, LABELS)
    assert ring.set_aside_.size == 0
    assert_allclose(ring.centroids_[3], X[LABELS == 3].mean(axis=0))


def test_find_order_reports_copies_of_a_massive_row_by_the_callers_indices():
    rows = np.r_[0, 0, 0, 1:240, 100]
    result = tc.find_order(make_noisy_ring([100])[rows], LABELS[rows])
    assert result.set_aside["row"].tolist() == result.manifold.set_aside_.tolist() == [102, 242]


def test_power_spectrum_excludes_rows_by_layer_from_a_minimal_grid():
    a, b = np.divmod(np.arange(25), 5)
    X = compute_circle_features(a + b, [5]) + 0.01 * np.random.default_rng(0).normal(size=(25, 2))
    layers = {layer: X.copy() for layer in range(4)}
    for layer, row in {0: 3, 2: 3, 3: 7}.items():
        layers[layer][row] += 1000
    result = tc.power_spectrum(layers, {"a": a, "b": b}, cycle=5)
    assert result.set_aside[["layer", "row"]].to_numpy().tolist() == [[0, 3], [2, 3], [3, 7]]
    assert_allclose(result.shares["sum"], 1, atol=0.01)


@pytest.mark.parametrize("name", FITS)
def test_result_keeps_a_strong_sparse_feature_of_one_label(name):
    X = np.eye(12)[LABELS] * np.random.default_rng(0).uniform(1, 2, size=(240, 1))
    X[:, 4] *= 50
    assert find_massive_activations(X)[LABELS == 4].all()
    X[7] += 1e4
    assert FITS[name](X, LABELS).set_aside["row"].tolist() == [7]


def test_power_spectrum_keeps_a_sparse_feature_of_the_sum():
    a, b = np.divmod(np.arange(23 * 23), 23)
    X = np.c_[np.random.default_rng(0).normal(size=(len(a), 2)), 100 * ((a + b) % 23 == 5)]
    result = tc.power_spectrum(X, {"a": a, "b": b}, cycle=23)
    assert result.set_aside.empty
    assert result.shares.loc[0, "sum"] > 0.99


def test_power_spectrum_excludes_a_value_that_is_massive_in_a_dense_column():
    first_tokens = list(range(0, 240, 12))
    result = FITS["power_spectrum"](make_noisy_ring(first_tokens), LABELS)
    assert result.set_aside["row"].tolist() == first_tokens
    assert "84 and 12 more." in result.summary()


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float16])
@pytest.mark.parametrize("name", FITS)
def test_result_does_not_depend_on_the_dtype(name, dtype):
    X = (50 * make_noisy_ring()).clip(min=0 if dtype is bool else None).astype(dtype)
    actual, expected = (FITS[name](rows, LABELS) for rows in (X, X.astype(float)))
    assert_frame_equal(actual.table, expected.table)
    assert actual.set_aside.empty


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16, torch.float32])
def test_find_massive_activations_accepts_tensors_of_any_dtype(dtype):
    X = torch.tensor(50 * make_noisy_ring(MASSIVE_ROWS)).to(dtype)
    assert np.flatnonzero(find_massive_activations(X, LABELS)).tolist() == MASSIVE_ROWS
    assert tc.CyclicManifold().fit(X, LABELS).set_aside_.tolist() == MASSIVE_ROWS


def test_discovery_findings_name_each_lists_massive_rows():
    orders = {
        "clean": tc.find_order(make_noisy_ring(), LABELS),
        "spiked": tc.find_order(make_noisy_ring([5]), LABELS),
    }
    clean, spiked = Discovery(None, orders, [], None).findings()
    assert "Set aside" not in clean
    assert spiked.endswith("Set aside for a massive activation: row 5.")


def test_variance_explained_excludes_massive_rows():
    X = make_noisy_ring(MASSIVE_ROWS)
    remaining = np.delete(X, MASSIVE_ROWS, axis=0)
    labels = np.delete(LABELS, MASSIVE_ROWS)
    means = np.array([remaining[labels == label].mean(0) for label in range(12)])
    expected = 1 - (remaining - means[labels]).var(0).sum() / remaining.var(0).sum()
    assert tc.probes.variance_explained(X, LABELS) == pytest.approx(expected)
