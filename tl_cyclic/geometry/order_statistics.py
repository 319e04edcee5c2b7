"""Significance tests for an order of the labels, whether it was specified or searched for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import factorial

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import squareform
from scipy.stats import false_discovery_control, kendalltau
from sklearn.preprocessing import normalize

from .centroids import Centroids
from .lattice import LatticeFit, fit_lattice
from .order_config import ORDER_CONFIG
from .order_nulls import (
    ShapeScores,
    compute_cloud_p_values,
    compute_lattice_p_value,
    compute_tree_p_values,
    estimate_dimension,
)
from .order_scores import (
    Gap,
    compute_distance_ranks,
    compute_principal_scores,
    cut_longest_edge,
    measure_gap,
    measure_hole,
    measure_straightness,
    score_clusters,
    score_orders,
    score_shapes,
    search_orders,
)
from .tours import Distances, Orders

type Order = Int[np.ndarray, " label"]

MAX_LABELS = 500
_MIN_P_VALUE = 1e-6
_MAX_PERMUTATIONS = 1_999
_MIN_PERMUTATIONS = 99
_ELEMENTS_PER_CHUNK = 2**22


@dataclass(frozen=True, eq=False)
class OrderStatistics:
    """The statistics that decide the verdict on one order.

    Attributes:
        order: The label indices, in order.
        endpoints: The indices of the first and last labels of the line.
        ring_fit, line_fit: Each shape's R² on the distance ranks, in its better view.
        cluster_fit: The R² of hierarchical clusters, in the view where an order scores highest.
        raw_order_fit: The better shape's R² in the raw view, where `lattice` is fitted.
        lattice: The best grid or torus.
        gap: The ring's longest edge.
        hole: The ratio of the ring's inner radii to its median radius.
        straightness: The log ratio of the variances along and across a straight line.
        dimension: The effective dimension of a searched order's null clouds, or None.
        is_straight: Whether the straightness is significant, and the best evidence of an order.
        is_closed: Whether the ring fits better than the line, has no gap and is not straight.
        pair_ranks: The raw view's distance rank of each pair of labels.
        chance_p_value: The p-value against permutations or, after a search, Gaussian clouds.
        margin_p_value, straightness_p_value: The p-values against random trees, each with a
            Bonferroni correction for the other.
        lattice_p_value: The lattice's p-value against planar clouds, or 1 unless it fits best.
    """

    order: Order
    endpoints: tuple[int, int]
    ring_fit: float
    line_fit: float
    cluster_fit: float
    raw_order_fit: float
    lattice: LatticeFit
    gap: Gap
    hole: float
    straightness: float
    dimension: int | None
    is_straight: bool
    is_closed: bool
    pair_ranks: Float[np.ndarray, " pair"]
    chance_p_value: float
    margin_p_value: float
    straightness_p_value: float
    lattice_p_value: float

    @property
    def tree_p_value(self) -> float:
        """The p-value against random trees."""
        return min(self.margin_p_value, self.straightness_p_value)

    @property
    def is_filled(self) -> bool:
        """Whether the best shape is closed but has labels near its center, as a disk does."""
        return self.is_closed and self.hole < ORDER_CONFIG.min_hole

    @property
    def p_value(self) -> float:
        """The p-value of a ring or a line, which must reject every alternative."""
        if self.lattice.score > self.raw_order_fit or self.is_filled:
            return 1.0
        return max(self.chance_p_value, self.tree_p_value)

    @property
    def fits(self) -> dict[str, float]:
        """The four R² values, by column name."""
        fits = {name: getattr(self, name) for name in ("ring_fit", "line_fit", "cluster_fit")}
        return fits | {"lattice_fit": self.lattice.score}


def evaluate_order(centroids: Centroids, seed: int) -> OrderStatistics:
    """Test the order of `centroids` against all of their permutations, or a random sample."""
    label_count = len(centroids)
    if label_count > MAX_LABELS:  # an evenly spaced subsample has the same shape
        indices = np.linspace(0, label_count - 1, MAX_LABELS).round().astype(int)
        statistics = evaluate_order(centroids[indices], seed)
        endpoints = tuple(indices[list(statistics.endpoints)])
        return replace(statistics, order=indices[statistics.order], endpoints=endpoints)

    ranks = compute_distance_ranks(centroids)
    orders = _sample_permutations(label_count, seed)
    chunk_count = min(1 + orders.size * label_count // _ELEMENTS_PER_CHUNK, len(orders))
    chunks = np.array_split(orders, chunk_count)
    scores = np.stack(
        [np.hstack([score_shapes(view[None], chunk) for chunk in chunks]) for view in ranks], axis=1
    )
    best_scores = scores.max(axis=(0, 1))
    p_value = float(np.mean(best_scores >= best_scores[0] - 1e-9))
    best_line_view = scores[1, :, 0].argmax()
    line_order = cut_longest_edge(ranks[[best_line_view]], orders[:1])[0]

    # Straightness does not depend on the order, so it counts only for one that follows the axis.
    axis_scores = compute_principal_scores(centroids)[0]
    candidates = [line_order, orders[0]]
    taus = [abs(kendalltau(axis_scores[order], orders[0]).statistic) for order in candidates]
    axis_order = candidates[np.argmax(taus)] if max(taus) >= ORDER_CONFIG.min_axis_tau else None
    shape_orders = (orders[0], line_order, axis_order)
    return _compute_statistics(centroids, ranks, scores[..., 0], shape_orders, p_value, None, seed)


def _sample_permutations(label_count: int, seed: int) -> Orders:
    """Return the identity order, followed by all other cyclic orders or by random permutations."""
    if factorial(label_count - 1) <= _MAX_PERMUTATIONS:
        return np.array([(0, *rest) for rest in permutations(range(1, label_count))])
    count = np.clip(4 * _ELEMENTS_PER_CHUNK // label_count**2, _MIN_PERMUTATIONS, _MAX_PERMUTATIONS)
    orders = np.tile(np.arange(label_count), (1 + count, 1))
    orders[1:] = np.random.default_rng(seed).permuted(orders[1:], axis=1)
    return orders


def evaluate_best_order(centroids: Centroids, seed: int) -> OrderStatistics:
    """Search for the best order, and test it against the same search on Gaussian point clouds."""
    ranks = compute_distance_ranks(centroids)
    scores = np.array(search_orders(ranks)[1])
    p_value = 1.0
    if len(centroids) >= ORDER_CONFIG.min_labels:
        straightness = float(measure_straightness(centroids))
        p_values = compute_cloud_p_values(centroids, scores, straightness, seed)
        p_value = min(_apply_bonferroni(p_values))
    (ring_order,), (line_order,) = search_orders(ranks.mean(axis=0, keepdims=True))[0]
    candidates = np.array([line_order, compute_principal_scores(centroids)[0].argsort()])
    axis_order = candidates[score_orders(ranks[:1], candidates, closed=False).argmax()]
    orders = (ring_order, line_order, axis_order)
    dimension = estimate_dimension(centroids)
    return _compute_statistics(centroids, ranks, scores, orders, p_value, dimension, seed)


def adjust_over_layers(layers: Sequence[OrderStatistics]) -> list[OrderStatistics]:
    """Apply the Benjamini-Hochberg adjustment, whose minimum is Simes's global p-value.

    Layers with the same distances hold the same clusters, so a margin's p-value is multiplied by
    at most the effective number of layers: the participation ratio of their ranks' correlations.
    """
    names = ("chance_p_value", "margin_p_value", "straightness_p_value", "lattice_p_value")
    p_values = {name: np.array([getattr(layer, name) for layer in layers]) for name in names}
    adjusted = {name: false_discovery_control(p_values[name]).reshape(-1) for name in names}
    ranks = np.array([layer.pair_ranks for layer in layers], dtype=float)
    ranks = normalize(ranks - ranks.mean(axis=1, keepdims=True))
    effective_count = len(layers) ** 2 / max(np.square(ranks @ ranks.T).sum(), len(layers))
    adjusted["margin_p_value"] = np.minimum(
        adjusted["margin_p_value"], effective_count * p_values["margin_p_value"]
    )
    return [
        replace(layer, **{name: adjusted[name][index].item() for name in names})
        for index, layer in enumerate(layers)
    ]


def _compute_statistics(
    centroids: Centroids,
    ranks: Distances,
    scores: ShapeScores,
    orders: tuple[Order, Order, Order | None],
    chance_p_value: float,
    dimension: int | None,
    seed: int,
) -> OrderStatistics:
    """Compare the order with clusters and with a lattice, and choose between ring and line.

    `orders` are those of a ring, a line and, unless it is ruled out, a straight line. `dimension`
    is None for a specified order.
    """
    ring_order, line_order, axis_order = orders
    ring_fit, line_fit = map(float, scores.max(axis=1))
    cluster_scores = np.array([score_clusters(view) for view in ranks])
    straightness = float(measure_straightness(centroids))
    label_count = len(centroids)
    margin_p_value = 1.0
    straightness_p_value = 1.0
    if label_count >= ORDER_CONFIG.min_labels:
        p_values = compute_tree_p_values(
            label_count, scores, cluster_scores, straightness, dimension is not None, seed
        )
        margin_p_value, straightness_p_value = _apply_bonferroni(p_values)
    if axis_order is None:
        straightness_p_value = 1.0
    is_straight = straightness_p_value < min(margin_p_value, ORDER_CONFIG.significance_level)

    gap = measure_gap(centroids[ring_order])
    has_gap = gap.length > gap.max_length
    if is_straight and axis_order is not None:
        line_order = axis_order
    elif ring_fit > line_fit and has_gap:
        line_order = np.roll(ring_order, -1 - gap.start_index)
    is_closed = bool(ring_fit > line_fit and not has_gap and not is_straight)

    # At unit length any planar set is a ring, so the lattice competes in the raw view only.
    lattice = fit_lattice(ranks[0])
    raw_order_fit = float(scores[:, 0].max())
    lattice_p_value = 1.0
    if lattice.score > max(raw_order_fit, cluster_scores[0]):
        lattice_p_value = compute_lattice_p_value(
            label_count, lattice.score, cluster_scores[0], seed
        )
    return OrderStatistics(
        order=ring_order if is_closed else line_order,
        endpoints=(line_order[0], line_order[-1]),
        ring_fit=ring_fit,
        line_fit=line_fit,
        cluster_fit=float(cluster_scores[scores.max(axis=0).argmax()]),
        raw_order_fit=raw_order_fit,
        lattice=lattice,
        gap=gap,
        hole=measure_hole(centroids[ring_order]),
        straightness=straightness,
        dimension=dimension,
        is_straight=is_straight,
        is_closed=is_closed,
        pair_ranks=squareform(ranks[0], checks=False),
        chance_p_value=chance_p_value,
        margin_p_value=margin_p_value,
        straightness_p_value=straightness_p_value,
        lattice_p_value=max(lattice_p_value, _MIN_P_VALUE),
    )


def _apply_bonferroni(p_values: Float[np.ndarray, " statistic"]) -> list[float]:
    return np.clip(p_values.size * p_values, _MIN_P_VALUE, 1).tolist()
