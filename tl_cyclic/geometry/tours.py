"""Batched traveling-salesman heuristics, so that a null distribution can repeat the search."""

import numpy as np
from jaxtyping import Float, Int

Distances = Float[np.ndarray, "batch point point"]
Orders = Int[np.ndarray, "batch point"]

_MIN_RELATIVE_GAIN = 1e-5  # of the longest edge


def initialize_spectral_orders(ranks: Distances) -> tuple[Orders, Orders]:
    """Return a ring order and a line order from a spectral embedding of the neighbor graph.

    A ring is sorted by the angle in the two smoothest nontrivial eigenvectors, and a line by the
    smoothest, which is the Fiedler vector.
    """
    affinities = np.exp(-ranks / max(1.5, ranks.shape[-1] / 10))
    sqrt_degrees = np.sqrt(affinities.sum(axis=-1, keepdims=True))
    normalized = affinities / sqrt_degrees / sqrt_degrees.swapaxes(1, 2)
    embedding = np.linalg.eigh(normalized).eigenvectors[..., -3:-1] / sqrt_degrees
    angles = np.arctan2(embedding[..., 0], embedding[..., 1])
    return angles.argsort(axis=-1), embedding[..., 1].argsort(axis=-1)


def optimize_tour(distances: Distances, orders: Orders, closed: bool) -> Orders:
    """Apply the best segment reversal (2-opt) or point relocation until neither shortens a tour."""
    point_count = orders.shape[1]
    if not closed:  # a path is a tour through a dummy point at distance 0 from all others
        padded_distances = np.pad(distances, ((0, 0), (0, 1), (0, 1)))
        padded_orders = np.pad(orders, ((0, 0), (0, 1)), constant_values=point_count)
        tours = optimize_tour(padded_distances, padded_orders, closed=True)
        return rotate_orders(tours, (tours == point_count).argmax(axis=1))[:, :-1]

    orders = orders.copy()
    active = np.arange(len(orders))
    indices = np.arange(point_count)
    is_valid_reversal = indices[:, None] + 1 < indices
    is_valid_relocation = (indices[:, None] - indices) % point_count > 1
    while active.size:
        tours = orders[active]
        permuted = distances[active[:, None, None], tours[:, :, None], tours[:, None, :]]
        to_next = np.roll(permuted, -1, axis=2)
        edges = np.einsum("sii->si", to_next)
        next_to_next = np.roll(to_next, -1, axis=1)
        reversal_gains = edges[:, :, None] + edges[:, None] - permuted - next_to_next
        shortcuts = permuted[:, indices - 1, (indices + 1) % point_count]
        removal_gains = edges + np.roll(edges, 1, axis=1) - shortcuts
        relocation_gains = removal_gains[:, :, None] + edges[:, None] - permuted - to_next
        gains = np.stack(
            [reversal_gains * is_valid_reversal, relocation_gains * is_valid_relocation], axis=1
        ).reshape(len(active), -1)

        # A reversal reverses the indices i + 1 to j. A relocation moves index i to just after j.
        best_moves = gains.argmax(axis=1)[:, None]
        is_relocation, i, j = np.unravel_index(best_moves, (2, point_count, point_count))
        reversal_keys = np.where((i < indices) & (indices <= j), i + 1 + j - indices, indices)
        relocation_keys = np.where(indices == i, j + 0.5, indices)
        sort_keys = np.where(is_relocation, relocation_keys, reversal_keys)
        is_improved = gains.max(axis=1) > _MIN_RELATIVE_GAIN * edges.max(axis=1)
        active = active[is_improved]
        permutations = sort_keys[is_improved].argsort(axis=1)
        orders[active] = np.take_along_axis(orders[active], permutations, axis=1)
    return orders


def rotate_orders(orders: Orders, last_indices: Int[np.ndarray, " batch"]) -> Orders:
    """Rotate each order so that the point at its entry of `last_indices` comes last."""
    point_count = orders.shape[1]
    indices = (last_indices[:, None] + 1 + np.arange(point_count)) % point_count
    return np.take_along_axis(orders, indices, axis=1)
