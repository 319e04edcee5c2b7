"""Fit a two-dimensional lattice, which is a grid or a torus, to the distance ranks of labels."""

from collections.abc import Iterator
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import isotonic_regression, linear_sum_assignment
from scipy.spatial.distance import pdist, squareform

from .order_config import ORDER_CONFIG

type Cells = Float[np.ndarray, "cell axis"]
type Matrix = Float[np.ndarray, "label label"]

_TORUS_RADIUS_RATIO = 0.7
_MAX_LABELS = 100  # the assignment's time is cubic
_START_COUNT = 6
_MAX_ITERATIONS = 10
_MIN_RELATIVE_GAIN = 1e-4


class LatticeFit(NamedTuple):
    """The best lattice's R² on the distance ranks, and its name, such as "4 × 4 grid"."""

    score: float
    name: str


def fit_lattice(ranks: Matrix) -> LatticeFit:
    """Assign the labels to the cells of each candidate lattice, and return the best fit.

    The score is that of an order, with the distance between two cells in place of the steps. It is
    NaN if there are too few labels for a lattice.
    """
    if len(ranks) > _MAX_LABELS:  # a stride could select a single row of the lattice
        indices = np.random.default_rng(0).choice(len(ranks), _MAX_LABELS, replace=False)
        fit = fit_lattice(ranks[np.ix_(indices, indices)])
        return fit._replace(name=fit.name.split()[-1])  # the sides are only the sample's
    gram = ranks.mean(axis=0) - ranks.astype(float)
    gram -= gram.mean(axis=1, keepdims=True)
    embedding = np.linalg.eigh(gram).eigenvectors[:, ::-1]
    pair_ranks = squareform(ranks, checks=False).astype(float)
    fits = [
        LatticeFit(_score_distances(pair_ranks, cells[_assign_cells(gram, embedding, cells)]), name)
        for name, cells in _generate_lattices(len(ranks))
    ]
    return max(fits, default=LatticeFit(np.nan, "lattice"))


def _generate_lattices(label_count: int) -> Iterator[tuple[str, Cells]]:
    """Yield each lattice's name and cell coordinates. The last column of cells may be partial."""
    min_side = ORDER_CONFIG.min_lattice_side
    if label_count < min_side**2:
        return
    row_counts = {max(round(np.sqrt(label_count / aspect)), min_side) for aspect in (1, 2)}
    row_counts |= {
        side
        for side in range(min_side, isqrt(label_count) + 1)
        if label_count % side == 0 and label_count <= ORDER_CONFIG.max_lattice_aspect * side**2
    }
    for row_count in sorted(row_counts):
        sides = np.array([-(-label_count // row_count), row_count])
        cells = np.column_stack(np.divmod(np.arange(label_count), row_count)) + 0.5
        size = f"{sides.min()} × {sides.max()}"
        yield f"{size} grid", cells
        yield f"{size} grid", np.cos(np.pi * cells / sides)  # its smoothest Laplacian eigenvectors
        for radii in ([1, _TORUS_RADIUS_RATIO], [_TORUS_RADIUS_RATIO, 1]):
            circles = radii * np.exp(2j * np.pi * cells / sides)
            yield f"{size} torus", np.hstack([circles.real, circles.imag])


def _assign_cells(gram: Matrix, embedding: Matrix, cells: Cells) -> Int[np.ndarray, " label"]:
    """Return each label's cell, to maximize the inner product of `gram` with the cells' own.

    This quadratic assignment is linearized repeatedly, from several rotations of `embedding`.
    """
    left_vectors, singular_values, _ = np.linalg.svd(cells - cells.mean(axis=0), False)
    cells = left_vectors * singular_values
    best_objective = -np.inf
    for rotation in _get_rotations(cells.shape[1]):
        gradient = embedding[:, : len(rotation)] @ rotation
        previous_objective = -np.inf
        for _ in range(_MAX_ITERATIONS):
            assignment = linear_sum_assignment(gradient @ cells.T, maximize=True)[1]
            gradient = gram @ cells[assignment]
            objective = np.vdot(gradient, cells[assignment])
            if objective > best_objective:
                best_objective = objective
                best_assignment = assignment
            if objective <= previous_objective * (1 + _MIN_RELATIVE_GAIN):
                break
            previous_objective = objective
    return best_assignment


@lru_cache
def _get_rotations(dimension: int) -> Float[np.ndarray, "start axis axis"]:
    """Return the identity, followed by fixed random orthogonal matrices."""
    rng = np.random.default_rng(0)
    rotations = np.linalg.qr(rng.standard_normal((_START_COUNT - 1, dimension, dimension))).Q
    signs = rng.choice([-1, 1], (_START_COUNT - 1, 1, dimension))
    return np.vstack([np.eye(dimension)[None], signs * rotations])


def _score_distances(pair_ranks: Float[np.ndarray, " pair"], cells: Cells) -> float:
    """Return the R² of an isotonic regression of `pair_ranks` on the distances between `cells`."""
    _, groups, counts = np.unique(pdist(cells).round(9), return_inverse=True, return_counts=True)
    centered = pair_ranks - pair_ranks.mean()
    fitted = isotonic_regression(np.bincount(groups, centered) / counts, weights=counts).x
    return float(np.square(fitted) @ counts / max(centered @ centered, 1e-300))
