"""Seriation: search for the best order of unordered labels, and test its significance."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    as_activations,
    as_groups,
    as_layer_mapping,
    find_duplicate_groups,
    get_unique_indices,
    outliers,
    project_rows,
    to_numpy,
)
from tl_cyclic.probes import compute_group_means
from tl_cyclic.provenance import find_document_groups
from tl_cyclic.settings import attach_settings

from .centroids import Centroids, Codes, Rows, encode_groups, find_excluded_rows, fit_centroids
from .manifold import CyclicManifold
from .order_documents import decorrelate_centroids
from .order_result import FoundOrder
from .order_scores import compute_distance_ranks
from .order_statistics import MAX_LABELS, OrderStatistics, adjust_over_layers, evaluate_best_order
from .tours import optimize_tour
from .verdict import MULTIDIMENSIONAL, ORDERED_VERDICTS, classify_order

_BOOTSTRAP_SAMPLES = 100


@attach_settings
def find_order(
    activations: Mapping[int, ArrayLike] | ArrayLike,
    labels: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> FoundOrder:
    """Find the labels' best order, and test whether they lie on a ring, a line or neither.

    The p-value is corrected for selecting the order, the shape and the layer from the data. Rows
    with a massive activation are excluded, and listed in the result's `set_aside`.

    Args:
        activations: An array `[row, width]`, or a mapping from each layer to such an array, as
            `record` returns.
        labels: The label of each row. The data do not identify an order's start or direction, so
            the labels that are listed first determine both.
        groups: The context of each row, such as its template. Each context's additive effect is
            removed, and `certainty` is computed by resampling whole contexts. By default, the rows
            of a token table are resampled by document, and two labels are not closer for sharing
            documents. A document's effect is not removed, because it may hold only one row.
        seed: The seed of the null distributions and of the bootstrap.

    Example:
        >>> hours = np.array([0, 5, 2, 7, 1, 4, 6, 3])
        >>> X = np.column_stack([np.cos(hours * np.pi / 4), np.sin(hours * np.pi / 4)])
        >>> result = tc.find_order(X, hours)
        >>> result.verdict, result.order
        ('ring', [0, 7, 6, 5, 4, 3, 2, 1])

    References:
        Engels et al. 2024 (arXiv 2405.14860) found the rings of days and months. Modell et al. 2025
        (arXiv 2505.18235) recovered the order of years from GPT-2's activations.
    """
    layers = as_layer_mapping(activations)
    if not layers:
        raise InvalidValueError("activations must contain at least one layer; got no layers.")
    classes, codes = _encode_labels(labels, seed)
    contexts = None if groups is None else as_groups(groups, len(codes))

    def read_layer(layer: int) -> Rows:
        return as_activations(layers[layer], len(codes), f"The activations of layer {layer}")

    def encode_contexts(rows: np.ndarray) -> Codes | None:
        return None if contexts is None else pd.factorize(contexts[rows])[0]

    documents = None if groups is not None else find_document_groups(read_layer(max(layers)))
    statistics = {}
    included_rows = {}
    excluded_rows = {}
    for layer in layers:
        X = read_layer(layer)
        copy_ids = find_duplicate_groups([project_rows(X)], codes)
        is_excluded = find_excluded_rows(X, codes, copy_ids)
        excluded_rows[layer] = np.flatnonzero(is_excluded)
        rows = get_unique_indices(copy_ids)
        rows = rows[~is_excluded[rows]]
        included_rows[layer] = rows
        group_codes = encode_groups(encode_contexts(rows), len(rows))
        centroids = fit_centroids(X[rows].astype(float, copy=False), codes[rows], group_codes)[0]
        if documents is not None:
            centroids = decorrelate_centroids(centroids, X[rows], codes[rows], documents[rows])
        statistics[layer] = _orient_order(evaluate_best_order(centroids, seed), codes)

    verdicts = {}
    priorities = {}
    layer_records = []
    for layer, adjusted in zip(layers, adjust_over_layers(list(statistics.values())), strict=True):
        verdicts[layer] = classify_order(adjusted, classes.tolist())
        advantage = max(adjusted.ring_fit, adjusted.line_fit) - adjusted.cluster_fit
        priorities[layer] = (
            verdicts[layer] in ORDERED_VERDICTS,
            verdicts[layer] == MULTIDIMENSIONAL,
            advantage,
        )
        layer_records.append(
            {"layer": layer, "verdict": str(verdicts[layer]), "p_value": adjusted.p_value}
            | adjusted.fits
        )
    best_layer = max(layers, key=priorities.__getitem__)

    rows = included_rows[best_layer]
    X = read_layer(best_layer)[rows]
    row_contexts = encode_contexts(rows)
    order = statistics[best_layer].order
    is_closed = statistics[best_layer].is_closed
    manifold = CyclicManifold(labels=classes[order].tolist(), closed=is_closed)
    manifold._fit(X, classes[codes[rows]], row_contexts, exclude_massive=False)
    manifold.set_aside_ = excluded_rows[best_layer]  # as indices of the caller's rows
    label_indices = order.argsort()[codes[rows]]
    unit_ids = row_contexts if documents is None else pd.factorize(documents[rows])[0]
    columns = {
        "label": classes[order],
        "place": _estimate_arc_lengths(manifold.centroids_, is_closed),
        "certainty": _bootstrap_adjacency(X, label_indices, unit_ids, row_contexts, manifold, seed),
    }
    return FoundOrder(
        table=pd.DataFrame(columns),
        layers=pd.DataFrame(layer_records),
        layer=best_layer,
        reason=verdicts[best_layer].reason,
        manifold=manifold,
        set_aside=outliers.tabulate_set_aside(excluded_rows),
    )


def check_label_count(label_count: int) -> None:
    """Raise unless `find_order` supports this number of distinct labels."""
    if not 3 <= label_count <= MAX_LABELS:
        raise InvalidValueError(
            f"An order needs from 3 to {MAX_LABELS} distinct labels, not {label_count}."
        )


def _encode_labels(labels: ArrayLike, seed: int) -> tuple[np.ndarray, Codes]:
    """Return the distinct labels in random order, and each row's index into them.

    The shuffle prevents the labels' spelling or input order from breaking a tie.
    """
    values = np.asarray(to_numpy(labels))
    if values.ndim != 1:
        raise InvalidValueError(f"labels must have the shape [row]; got {list(values.shape)}.")
    missing_rows = np.flatnonzero(pd.isna(values))
    if missing_rows.size:
        raise InvalidValueError(
            f"labels must have no missing values; got one in row {missing_rows[0]}."
        )
    if values.dtype == object:
        values = values.astype(str)
    classes, codes = np.unique(values, return_inverse=True)
    check_label_count(len(classes))
    permutation = np.random.default_rng(seed).permutation(len(classes))
    return classes[permutation], permutation.argsort()[codes]


def _orient_order(statistics: OrderStatistics, codes: Codes) -> OrderStatistics:
    """Set the order's start and direction by the labels that occur first in `codes`."""
    order = statistics.order
    input_ranks = pd.unique(codes).argsort()
    if statistics.is_closed:
        order = np.roll(order, -input_ranks[order].argmin())
        if input_ranks[order[1]] > input_ranks[order[-1]]:
            order = np.roll(order[::-1], 1)
    elif input_ranks[order[0]] > input_ranks[order[-1]]:
        order = order[::-1]
    return replace(statistics, order=order, endpoints=(order[0], order[-1]))


def _estimate_arc_lengths(centroids: Centroids, closed: bool) -> Float[np.ndarray, " label"]:
    """Return each label's cumulative arc length, as a fraction of the total.

    Noise lengthens all edges equally, so an edge is measured between the means of a window of
    labels on each side of it.
    """
    label_count = len(centroids)
    edge_count = label_count if closed else label_count - 1
    window_size = max(label_count // 12, 1)
    windows = np.arange(edge_count)[:, None] + np.arange(1 - window_size, 1 + window_size)
    if not closed:
        windows = windows.clip(0, label_count - 1)
    before, after = np.split(windows, 2, axis=1)
    starts = centroids[before % label_count].mean(axis=1)
    ends = centroids[after % label_count].mean(axis=1)
    arc_lengths = np.cumsum(np.linalg.norm(ends - starts, axis=1) / (after - before).mean(axis=1))
    return np.r_[0, arc_lengths / arc_lengths[-1]][:label_count]


def _bootstrap_adjacency(
    X: Rows,
    label_indices: Codes,
    unit_ids: Codes | None,
    contexts: Codes | None,
    manifold: CyclicManifold,
    seed: int,
) -> Float[np.ndarray, " label"]:
    """Return the fraction of bootstrap samples in which each label stays adjacent to the next.

    The Bayesian bootstrap reweights the units, by default the rows, so no label loses all its rows.
    The additive effects of `contexts` are removed first.
    """
    points = manifold.curve_.points
    label_count = len(points)
    if unit_ids is None:
        unit_ids = np.arange(len(X))
    if len(np.unique(unit_ids * label_count + label_indices)) == label_count:  # one unit per label
        return np.full(label_count, np.nan)
    residuals = manifold._compute_coordinates(X) - points[label_indices]
    if contexts is not None:
        residuals -= compute_group_means(residuals, contexts)[contexts]

    rng = np.random.default_rng(seed)
    orders = []
    for unit_weights in rng.exponential(size=(_BOOTSTRAP_SAMPLES, unit_ids.max() + 1)):
        weights = unit_weights[unit_ids, None]
        weighted_residuals = compute_group_means(weights * residuals, label_indices)
        centroids = points + weighted_residuals / compute_group_means(weights, label_indices)
        ranks = compute_distance_ranks(centroids).mean(axis=0, keepdims=True)
        orders.append(optimize_tour(ranks, np.arange(label_count)[None], manifold.closed)[0])
    tour_indices = np.argsort(orders, axis=1)
    steps = np.abs(np.diff(tour_indices, append=tour_indices[:, :1]))
    if manifold.closed:
        return np.mean((steps == 1) | (steps == label_count - 1), axis=0)
    return np.r_[np.mean(steps[:, :-1] == 1, axis=0), np.nan]
