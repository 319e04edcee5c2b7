"""Simulated null distributions of the order statistics: Gaussian clouds, and random trees.

Each simulation repeats the search for an order. Its moments are cached, so that layers share them,
and p-values are from the Pearson type III distribution with those moments.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy.stats import pearson3

from .curve import Points
from .lattice import fit_lattice
from .order_config import ORDER_CONFIG
from .order_scores import (
    VIEW_COUNT,
    compute_distance_ranks,
    compute_principal_scores,
    measure_straightness,
    score_clusters,
    score_shapes,
    search_orders,
)

type Moments = Float[np.ndarray, "moment statistic"]
type PointSets = Float[np.ndarray, "*batch label width"]
type Statistics = Float[np.ndarray, "*batch statistic"]
type ShapeScores = Float[np.ndarray, "*batch shape view"]

_PLANAR_MIN_LABELS = 12
_PLANAR_VARIANCE_RATIO = 4  # of the second principal component to the third
_CLOUD_DIMENSIONS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_TREE_DIMENSION = 64
_MAX_TREE_NOISE = 0.5  # as a fraction of a tree's variance
_MAX_SAMPLES = 1_000
_OPERATION_BUDGET = 6e7
_LATTICE_SAMPLES = 100
# The simulated label counts. Fewer labels score higher by chance, so rounding down is conservative.
_LABEL_COUNTS = (*range(3, 13), 14, 16, 20, 24, 30, 40, 60, 100)
# A planar cloud's margin grows with the label count, so a large one can pass as a lattice.
_LATTICE_LABEL_COUNTS = (9, 12, 16, 20, 25, 36)


def compute_cloud_p_values(
    centroids: Points, scores: ShapeScores, straightness: float, seed: int
) -> Statistics:
    """Test the four scores and the straightness against Gaussian clouds of the same dimension."""
    label_count = _round_down(len(centroids), _LABEL_COUNTS)
    moments = _simulate_clouds(label_count, estimate_dimension(centroids), seed)
    return pearson3.sf(_stack_cloud_statistics(scores, np.array(straightness)), *moments)


def compute_tree_p_values(
    label_count: int,
    scores: ShapeScores,
    cluster_scores: Float[np.ndarray, " view"],
    straightness: float,
    is_searched: bool,
    seed: int,
) -> Statistics:
    """Test the order's margin over clusters, and the straightness, against random trees.

    Unless `is_searched`, each tree's order is that of its leaves, with every cluster contiguous.
    """
    moments = _simulate_trees(_round_down(label_count, _LABEL_COUNTS), is_searched, seed)
    statistics = _stack_tree_statistics(scores, cluster_scores, np.array(straightness))
    return pearson3.sf(statistics, *moments)


def compute_lattice_p_value(
    label_count: int, score: float, cluster_score: float, seed: int
) -> float:
    """Test a lattice's margin over clusters against planar Gaussian clouds, which have the most."""
    moments = _simulate_lattice_margins(_round_down(label_count, _LATTICE_LABEL_COUNTS), seed)
    return float(pearson3.sf(_compute_margins(np.array(score), np.array(cluster_score)), *moments))


def estimate_dimension(centroids: Points) -> int:
    """Return the dimension of an isotropic Gaussian with this participation ratio, rounded down."""
    variances = compute_principal_scores(centroids)[1]
    # With many labels, weak noise adds up to further dimensions, which would mask a planar cloud.
    if (
        len(centroids) >= _PLANAR_MIN_LABELS
        and variances[1] > _PLANAR_VARIANCE_RATIO * variances[2]
    ):
        return 2
    degrees_of_freedom = len(variances)
    ratio = variances.sum() ** 2 / np.square(variances).sum().clip(min=1e-300)
    estimate = (ratio * (degrees_of_freedom + 1) - 2) / max(degrees_of_freedom - ratio, 1e-9)
    return _round_down(estimate, _CLOUD_DIMENSIONS)


def _round_down(value: float, levels: tuple[int, ...]) -> int:
    """Return the largest of `levels` that is at most `value`, or else the first."""
    return max((level for level in levels if level <= value), default=levels[0])


@lru_cache(maxsize=256)
def _simulate_clouds(label_count: int, dimension: int, seed: int) -> Moments:
    shape = (_get_sample_count(label_count), label_count, dimension)
    points = np.random.default_rng(seed).standard_normal(shape)
    scores = _search_scores(compute_distance_ranks(points))
    return _estimate_moments(_stack_cloud_statistics(scores, measure_straightness(points)))


@lru_cache(maxsize=256)
def _simulate_trees(label_count: int, is_searched: bool, seed: int) -> Moments:
    points = _sample_trees(_get_sample_count(label_count), label_count, seed)
    ranks = compute_distance_ranks(points)
    if is_searched:
        scores = _search_scores(ranks)
    else:
        scores = _unstack_views(score_shapes(ranks, np.tile(range(label_count), (len(ranks), 1))))
    cluster_scores = np.reshape([score_clusters(view) for view in ranks], (-1, VIEW_COUNT))
    return _estimate_moments(
        _stack_tree_statistics(scores, cluster_scores, measure_straightness(points))
    )


@lru_cache(maxsize=256)
def _simulate_lattice_margins(label_count: int, seed: int) -> Moments:
    points = np.random.default_rng(seed).standard_normal((_LATTICE_SAMPLES, label_count, 2))
    raw_ranks = compute_distance_ranks(points)[::VIEW_COUNT]
    scores = np.array([(fit_lattice(ranks).score, score_clusters(ranks)) for ranks in raw_ranks])
    return _estimate_moments(_compute_margins(*scores.T))


def _sample_trees(sample_count: int, label_count: int, seed: int) -> PointSets:
    """Return the leaves of random binary trees, with an independent Gaussian offset on each branch.

    Each tree has its own noise level, and its own spectrum, from flat to 1/k.
    """
    rng = np.random.default_rng(seed)
    shape = (sample_count, label_count, _TREE_DIMENSION)
    points = rng.standard_normal(shape) * np.sqrt(rng.random((sample_count, label_count, 1)))
    cluster_ids = np.tile(np.arange(label_count), (sample_count, 1))
    for last_id in range(label_count - 1, 1, -1):  # merge a random pair of adjacent clusters
        merged_ids = rng.integers(last_id, size=(sample_count, 1))
        cluster_ids -= cluster_ids > merged_ids
        offsets = rng.standard_normal((sample_count, 1, _TREE_DIMENSION))
        offsets *= np.sqrt(rng.random((sample_count, 1, 1)))
        points += (cluster_ids == merged_ids)[..., None] * offsets
    noise_levels, exponents = rng.random((2, sample_count, 1, 1))
    variances = points.var(axis=1, keepdims=True).mean(axis=2, keepdims=True)
    points += np.sqrt(_MAX_TREE_NOISE * noise_levels * variances) * rng.standard_normal(shape)
    return points * np.arange(1, _TREE_DIMENSION + 1) ** (-exponents / 2)


def _get_sample_count(label_count: int) -> int:
    return int(min(_OPERATION_BUDGET / label_count**3, _MAX_SAMPLES))


def _search_scores(ranks: Float[np.ndarray, "batch label label"]) -> ShapeScores:
    return _unstack_views(np.array(search_orders(ranks)[1]))


def _unstack_views(scores: Float[np.ndarray, "shape batch*view"]) -> ShapeScores:
    return scores.reshape(len(scores), -1, VIEW_COUNT).swapaxes(0, 1)


def _stack_cloud_statistics(
    scores: ShapeScores, straightness: Float[np.ndarray, " *batch"]
) -> Statistics:
    fits = _apply_fisher_transform(scores).reshape(*straightness.shape, -1)
    return np.concatenate([fits, straightness[..., None]], axis=-1)


def _stack_tree_statistics(
    scores: ShapeScores,
    cluster_scores: Float[np.ndarray, "*batch view"],
    straightness: Float[np.ndarray, " *batch"],
) -> Statistics:
    margins = _compute_margins(scores.max(axis=-2), cluster_scores)
    return np.stack([margins @ [1, ORDER_CONFIG.normalized_view_weight], straightness], axis=-1)


def _compute_margins(
    scores: Float[np.ndarray, " *batch"], cluster_scores: Float[np.ndarray, " *batch"]
) -> Float[np.ndarray, " *batch"]:
    return _apply_fisher_transform(scores) - _apply_fisher_transform(cluster_scores)


def _estimate_moments(samples: Statistics) -> Moments:
    """Return the skewness, mean and standard deviation. Negative skew would bound the tail."""
    mean = samples.mean(axis=0)
    std = samples.std(axis=0).clip(min=1e-9)
    skewness = np.mean((samples - mean) ** 3, axis=0) / std**3
    return np.array([skewness.clip(min=0), mean, std])


def _apply_fisher_transform(scores: Float[np.ndarray, " *batch"]) -> Float[np.ndarray, " *batch"]:
    """Convert R² to Fisher's z, because R² values concentrate just below 1."""
    return np.arctanh(np.sqrt(scores.clip(0, 1 - 1e-6)))
