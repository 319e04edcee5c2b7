"""Centroids balanced over groups, against a dense least-squares fit."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features
from tl_cyclic.geometry.centroids import encode_groups, fit_centroids


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(6, 120),
    st.booleans(),
    st.integers(0, 999),
)
def test_fit_centroids_matches_minimum_norm_solution(level_counts, row_count, is_nested, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 6
    groups = rng.integers(level_counts, size=(row_count, len(level_counts)))
    if is_nested:  # the labels form three blocks that share no group
        groups += 100 * (labels[:, None] // 2)
    X = 1000 + rng.normal(size=(row_count, 4))

    by_cell = pd.DataFrame(X).groupby([labels, *groups.T])
    cell_means = by_cell.mean()
    keys = cell_means.index.to_frame(index=False)
    label_design = pd.get_dummies(keys[0]).to_numpy(float)
    group_design = pd.get_dummies(keys.iloc[:, 1:].astype(str)).to_numpy(float)
    group_design = group_design - group_design.mean(axis=0)
    averaging = np.linalg.pinv(label_design)
    within_label_design = (group_design - label_design @ averaging @ group_design).round(13)
    effects = (
        group_design
        @ np.linalg.pinv(within_label_design, rcond=1e-9)
        @ (cell_means.to_numpy() - 1000)
    )
    expected = averaging @ (cell_means.to_numpy() - effects)
    residuals = X - expected[labels] - effects[by_cell.ngroup()]

    centroids, residual_variance = fit_centroids(X, labels, encode_groups(groups, row_count))
    assert_allclose(centroids - 1000, expected - 1000, atol=1e-7)
    assert residual_variance == pytest.approx(np.square(residuals).sum() / row_count, abs=1e-7)


def test_find_order_memory_is_linear_in_context_count():
    rng = np.random.default_rng(0)
    contexts, labels = np.divmod(np.arange(1000 * 8), 8)
    X = np.c_[compute_circle_features(labels, [8]), np.zeros((len(labels), 14))]
    X += 0.1 * rng.normal(size=X.shape) + rng.normal(size=(1000, 16))[contexts]
    tc.find_order(X[:80], labels[:80], groups=contexts[:80])  # caches the null distribution
    tracemalloc.start()
    result = tc.find_order(X, labels, groups=contexts)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.order == list(range(8))
    assert peak_bytes < 20 * X.nbytes  # one dense [row, context] matrix is 62 times X
