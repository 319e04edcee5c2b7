"""Score how well an order of the labels explains the distances between their centroids.

Distances are converted to symmetrized neighbor ranks, which are robust to uneven spacing,
curvature and outlying labels. Each score is computed in two views of the centered centroids: raw,
which suits a straight line, and normalized to unit length, which suits labels of uneven norm.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import squareform

from .curve import Points
from .order_config import ORDER_CONFIG
from .tours import Distances, Orders, initialize_spectral_orders, optimize_tour, rotate_orders

Scores = Float[np.ndarray, " batch"]

VIEW_COUNT = 2


class Gap(NamedTuple):
    """A ring's longest edge, with lengths as multiples of the other edges' mean length."""

    start_index: int  # in the ring's order
    length: float
    max_length: float  # above which the ring is open


def compute_view_distances(points: Float[np.ndarray, "*batch point width"]) -> Distances:
    """Return the raw and then the unit-length distance matrix of each point set, on one axis."""
    point_count = points.shape[-2]
    centered = points - points.mean(axis=-2, keepdims=True)
    gram = centered @ centered.swapaxes(-1, -2)
    squared_norms = np.einsum("...ii->...i", gram).clip(min=1e-300)
    row_squares = squared_norms[..., None]
    column_squares = squared_norms[..., None, :]
    raw = (row_squares + column_squares - 2 * gram) / squared_norms.mean(axis=-1)[..., None, None]
    normalized = 2 - 2 * gram / np.sqrt(row_squares) / np.sqrt(column_squares)
    squared_distances = np.stack([raw, normalized], axis=-3).reshape(-1, point_count, point_count)
    squared_distances = squared_distances * (1 - np.eye(point_count))
    return np.sqrt(squared_distances.clip(min=0).round(9))  # rounding error must not break ties


def compute_distance_ranks(points: Float[np.ndarray, "*batch point width"]) -> Distances:
    """Return each pair's neighbor rank in each view, averaged over the pair's two points."""
    ranks = stats.rankdata(compute_view_distances(points), axis=-1).astype(np.float32) - 1
    return (ranks + ranks.swapaxes(1, 2)) / 2


def score_orders(ranks: Distances, orders: Orders, closed: bool) -> Scores:
    """Return the R² of an isotonic regression of `ranks` on the steps between two labels."""
    point_count = orders.shape[1]
    first, second = np.triu_indices(point_count, k=1)
    steps = second - first
    if closed:
        steps = np.minimum(steps, point_count - steps)
    by_steps = steps.argsort(kind="stable")
    batch_indices = np.arange(len(ranks))[:, None]
    pair_ranks = ranks[batch_indices, orders[:, first[by_steps]], orders[:, second[by_steps]]]
    pair_ranks = pair_ranks.astype(float)
    pair_ranks -= pair_ranks.mean(axis=1, keepdims=True)
    boundaries = np.bincount(steps).cumsum()
    fitted = _fit_isotonic(np.add.reduceat(pair_ranks, boundaries[:-1], axis=1), boundaries)
    total_squares = np.square(pair_ranks).sum(axis=1).clip(min=1e-300)
    return np.square(fitted) @ np.diff(boundaries) / total_squares


def _fit_isotonic(
    group_sums: Float[np.ndarray, "batch group"], boundaries: Int[np.ndarray, " group+1"]
) -> Float[np.ndarray, "batch group"]:
    """Fit a batch of isotonic regressions by the max-min formula."""
    cumulative_sums = np.pad(group_sums.cumsum(axis=1), ((0, 0), (1, 0)))
    fitted = np.full(group_sums.shape, -np.inf)
    for start in range(group_sums.shape[1]):
        range_sums = cumulative_sums[:, start + 1 :] - cumulative_sums[:, [start]]
        range_means = range_sums / (boundaries[start + 1 :] - boundaries[start])
        min_means = np.minimum.accumulate(range_means[:, ::-1], axis=1)[:, ::-1]
        np.maximum(fitted[:, start:], min_means, out=fitted[:, start:])
    return fitted


def search_orders(ranks: Distances) -> tuple[list[Orders], list[Scores]]:
    """Return the best ring and line orders, and their scores.

    Local search gets neighbors right but can overfit noise, so the spectral order that it starts
    from is used where that scores higher.
    """
    orders = []
    scores = []
    for closed, initial in zip((True, False), initialize_spectral_orders(ranks), strict=True):
        optimized = optimize_tour(ranks, initial, closed)
        initial_scores = score_orders(ranks, initial, closed)
        optimized_scores = score_orders(ranks, optimized, closed)
        orders.append(np.where((initial_scores > optimized_scores)[:, None], initial, optimized))
        scores.append(np.maximum(initial_scores, optimized_scores))
    return orders, scores


def cut_longest_edge(ranks: Distances, orders: Orders) -> Orders:
    """Convert each ring to a line by removing its longest edge, or the last of any that tie."""
    edges = ranks[np.arange(len(ranks))[:, None], orders, np.roll(orders, -1, axis=1)]
    return rotate_orders(orders, orders.shape[1] - 1 - edges[:, ::-1].argmax(axis=1))


def score_shapes(ranks: Distances, orders: Orders) -> Float[np.ndarray, "shape batch"]:
    """Score each order as a ring, and as the line that remains without its longest edge."""
    line_scores = score_orders(ranks, cut_longest_edge(ranks, orders), closed=False)
    return np.array([score_orders(ranks, orders, closed=True), line_scores])


def score_clusters(ranks: Float[np.ndarray, "point point"]) -> float:
    """Return the R² of hierarchical clusters, which also have short tours but have no order."""
    pair_ranks = squareform(ranks, checks=False).astype(float)
    if not np.ptp(pair_ranks):
        return 1.0
    cophenetic_distances = cophenet(linkage(pair_ranks, "average"))
    return float(1 - np.mean(np.square(pair_ranks - cophenetic_distances)) / pair_ranks.var())


def measure_gap(ordered_points: Points) -> Gap:
    """Return a ring's longest edge, and the length that is significantly nearer to two steps."""
    point_count = len(ordered_points)
    one_step, two_steps = (
        np.linalg.norm(ordered_points - np.roll(ordered_points, -shift, axis=0), axis=1)
        for shift in (1, 2)
    )
    longest = int(one_step.argmax())
    if point_count < 4:
        return Gap(longest, np.nan, np.nan)
    samples = [np.delete(one_step, longest), np.delete(two_steps, [longest - 1, longest])]
    midpoint = np.mean([sample.mean() for sample in samples])
    pooled_std = np.sqrt(np.mean([sample.var(ddof=1) for sample in samples]))
    level = ORDER_CONFIG.gap_significance_level / point_count
    max_length = midpoint + stats.t.isf(level, 2 * point_count - 5) * pooled_std
    mean_length = max(samples[0].mean(), 1e-300)
    return Gap(longest, one_step[longest] / mean_length, max_length / mean_length)


def measure_hole(ordered_points: Points) -> float:
    """Return the lowest decile of the radii in a ring's plane, as a fraction of their median."""
    centered = ordered_points - ordered_points.mean(axis=0)
    first_harmonic = np.fft.rfft(centered, axis=0)[1]
    plane = np.linalg.qr(np.column_stack([first_harmonic.real, first_harmonic.imag])).Q
    radii = np.linalg.norm(centered @ plane, axis=1)
    return float(np.quantile(radii, 0.1, method="lower") / max(np.median(radii), 1e-300))


def compute_principal_scores(
    points: Float[np.ndarray, "*batch point width"],
) -> tuple[Float[np.ndarray, "*batch point"], Float[np.ndarray, "*batch point-1"]]:
    """Return the first principal component's unit-norm scores, and every component's variance."""
    centered = points - points.mean(axis=-2, keepdims=True)
    eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.swapaxes(-1, -2))
    return eigenvectors[..., -1], eigenvalues[..., :0:-1].clip(min=0)


def measure_straightness(
    points: Float[np.ndarray, "*batch point width"],
) -> Float[np.ndarray, " *batch"]:
    """Return the log ratio of the variance along a straight line to the variance across it.

    Along is on the first principal component, within its best two clusters, so that a mere split
    scores low. Across is on the second. The median component's variance is subtracted from both as
    the noise floor, which lets this detect a line in noise that scrambles the distance ranks.
    """
    scores, variances = compute_principal_scores(points)
    point_count = points.shape[-2]
    sizes = np.arange(1, point_count)
    sums = np.sort(scores).cumsum(axis=-1)[..., :-1]
    between_fraction = np.max(sums**2 * point_count / (sizes * (point_count - sizes)), axis=-1)
    excess = variances[..., :2] - np.median(variances, axis=-1, keepdims=True)
    tolerance = 1e-9 * variances[..., 0] + 1e-300
    along = np.maximum((1 - between_fraction) * excess[..., 0], tolerance)
    return np.log(along / np.maximum(excess[..., 1], tolerance))
