"""`compare_manifolds` against direct formulas, and its error rates on synthetic rings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import circulant
from scipy.spatial.distance import pdist
from scipy.stats import binom

import tl_cyclic as tc


def make_circle(label_count):
    return np.exp(2j * np.pi * np.arange(label_count)[:, None] / label_count).view(float)


def make_irregular_ring(rng, label_count, kind):
    """Return a ring with random irregularities, whose distribution no rotation changes."""
    circle = make_circle(label_count)
    points = np.pad(circle, ((0, 0), (0, 8)))
    if kind == "ellipse":
        points[:, :2] = circle @ (np.eye(2) + 0.25 * rng.standard_normal((2, 2)))
    elif kind == "gaps":
        steps = np.arange(label_count) + 0.3 * rng.standard_normal(label_count)
        points[:, :2] = np.exp(2j * np.pi * steps[:, None] / label_count).view(float)
    elif kind == "outlier":
        points[rng.integers(label_count), 2] = 1
    else:
        points += 0.2 * rng.standard_normal(points.shape)
    return points


def fit_manifold(points, rng, width=20, noise=0.0, **options):
    """Fit a manifold to `points`, with noise, in a random basis of `width` dimensions."""
    basis = np.linalg.qr(rng.standard_normal((width, points.shape[1]))).Q
    X = 3 * (points + noise * rng.standard_normal(points.shape)) @ basis.T + 1
    return tc.CyclicManifold(**options).fit(X, range(len(points)))


def get_verdicts(first, second):
    return tc.compare_manifolds(first, second).verdicts()["verdict"].tolist()


@pytest.mark.parametrize("label_count", [7, 12])
def test_compare_manifolds_matches_direct_formulas(label_count):
    rng = np.random.default_rng(0)
    rings = [make_irregular_ring(rng, label_count, "noise") for _ in range(2)]
    X, Y = (ring - ring.mean(axis=0) for ring in rings)
    result = tc.compare_manifolds(fit_manifold(X, rng), fit_manifold(Y, rng, width=33))
    cka = np.linalg.norm(X.T @ Y) ** 2 / np.linalg.norm(X.T @ X) / np.linalg.norm(Y.T @ Y)
    first, second = (
        gram - circulant([np.roll(gram, lag, 1).diagonal().mean() for lag in range(label_count)])
        for gram in (X @ X.T, Y @ Y.T)
    )
    orders = [
        sign * np.arange(label_count) - shift for sign in (1, -1) for shift in range(label_count)
    ]
    correlations = np.array(
        [
            np.corrcoef(first.ravel(), second[np.ix_(order, order)].ravel())[0, 1]
            for order in np.mod(orders, label_count)
        ]
    )
    expected = [cka, np.corrcoef(pdist(X), pdist(Y))[0, 1], correlations[0]]
    assert_allclose(result.table["value"], expected, atol=1e-6)
    assert result.alignment_rank == np.sum(correlations >= correlations[0])
    first_harmonic = np.square(make_circle(label_count).T @ X).sum() * 2 / label_count
    assert result.harmonics["first"][0] == pytest.approx(first_harmonic / np.square(X).sum())
    assert_allclose(result.harmonics[["first", "second"]].sum(), 1)


@pytest.mark.parametrize("label_count", [7, 12])
@pytest.mark.parametrize("kind", ["noise", "ellipse"])
def test_compare_manifolds_order_alone_is_not_agreement_beyond_order(label_count, kind):
    rng = np.random.default_rng(0)
    verdicts = [
        get_verdicts(
            *(
                fit_manifold(make_irregular_ring(rng, label_count, kind), rng, noise=0.02)
                for _ in "ab"
            )
        )
        for _ in range(20)
    ]
    agreement_count, beyond_order_count = np.equal(verdicts, "agree").sum(axis=0)
    assert agreement_count >= binom.ppf(0.001, 20, 0.95)
    assert beyond_order_count <= binom.isf(0.001, 20, 0.05)


def test_compare_manifolds_detects_shared_irregularities_and_not_unrelated_points():
    rng = np.random.default_rng(0)
    detection_count = 0
    false_claim_count = 0
    for _ in range(20):
        ring = make_irregular_ring(rng, 7, "noise")
        related = (fit_manifold(ring, rng, width, noise=0.05) for width in (20, 33))
        detection_count += get_verdicts(*related) == ["agree", "agree"]
        unrelated = (fit_manifold(rng.standard_normal((7, 10)), rng) for _ in range(2))
        false_claim_count += get_verdicts(*unrelated)[0] == "agree"
    assert detection_count >= binom.ppf(0.001, 20, 0.95)
    assert false_claim_count <= binom.isf(0.001, 20, 0.05)


def test_compare_manifolds_cannot_tell_for_a_short_regular_ring():
    ring = fit_manifold(make_circle(4), np.random.default_rng(0))
    assert get_verdicts(ring, ring) == ["cannot tell", "cannot tell"]


def test_compare_manifolds_matches_labels_and_its_result_plots_and_saves(tmp_path):
    points = make_irregular_ring(np.random.default_rng(0), 7, "noise")
    days = list("abcdefg")
    first = tc.CyclicManifold(labels=days).fit(points, days)
    second = tc.CyclicManifold(labels=list("cbagfed")).fit(2 * points[:, ::-1], days)
    result = tc.compare_manifolds(first, second)
    assert_allclose(result.table["value"], 1)
    assert_allclose(*result.points, atol=1e-8)
    assert_allclose(*(line.get_xydata() for line in result.plot().lines[:2]), atol=1e-8)
    tc.save(result, tmp_path / "result.safetensors")
    assert repr(tc.load(tmp_path / "result.safetensors")) == repr(result)
    shuffled = tc.CyclicManifold(labels=list("acbdefg")).fit(points, days)
    with pytest.raises(tc.InvalidValueError, match="same cyclic order"):
        tc.compare_manifolds(first, shuffled)


def test_compare_manifolds_rejects_invalid_arguments():
    rng = np.random.default_rng(0)
    ring = fit_manifold(make_circle(7), rng)
    with pytest.raises(tc.InvalidTypeError, match="`second` must be a fitted"):
        tc.compare_manifolds(ring, ring.centroids_)
    with pytest.raises(tc.InvalidValueError, match="closed=False"):
        tc.compare_manifolds(ring, fit_manifold(make_circle(7), rng, closed=False))
    with pytest.raises(tc.InvalidValueError, match="same labels"):
        tc.compare_manifolds(ring, fit_manifold(make_circle(8), rng))
    with pytest.raises(tc.InvalidValueError, match="`alpha`"):
        tc.compare_manifolds(ring, ring, alpha=0)
