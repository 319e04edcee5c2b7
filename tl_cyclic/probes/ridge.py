"""Ridge fits whose penalties are selected by cross-validation on one factorization.

The notation is that of `factorization`. The leverages give exact leave-one-out errors. They are the
diagonal of the hat matrix `H`, whose blocks do the same for folds of whole groups: a fit without
the rows `T` has the residuals `(I − H)_TT⁻¹ ((I − H) Y)_T` on them. So an inner fold costs one
small solve for each penalty, and is factorized only where that is cheaper or more accurate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from array_api_compat import device
from jaxtyping import Float
from sklearn.utils import gen_batches

from tl_cyclic.preprocessing import Array, to_numpy

from .design import DesignMatrix, RowIndices, TargetColumns
from .factorization import (
    EPSILON,
    MIN_PENALTY_TO_ERROR_RATIO,
    Alphas,
    Columns,
    RidgeFactorization,
    Solution,
    SpectralFilters,
    factorize_ridge,
    iter_chunks,
)

Splits = Sequence[tuple[RowIndices, RowIndices]]
SquaredErrors = Float[np.ndarray, "alpha target"]  # summed over the rows
ResidualChunks = Iterator[tuple[slice, Float[Array, "alpha column row"]]]

_CHUNK_ROWS = 1024
_EIGH_COST = 8  # in products `AAᵀ` of the same size


@dataclass(frozen=True)
class RidgeFit:
    """A ridge solution on one fold, with a penalty for each target."""

    factorization: RidgeFactorization
    alphas: Float[np.ndarray, " target"]
    solution: Float[np.ndarray, "component target"]
    target_mean: Float[np.ndarray, " target"]

    def compute_coefficients(self) -> tuple[Float[np.ndarray, "target width"], np.ndarray]:
        """Compute the weights and intercepts for uncentered activations, of a fit to all rows."""
        weights = self.factorization.compute_coefficients(self.solution)
        return weights, self.target_mean - weights @ self.factorization.design.mean


def fit_ridge(
    fold: RidgeFactorization, targets: TargetColumns, *, grid: Alphas | None, splits: Splits | None
) -> RidgeFit:
    """Fit on the fold's training rows, and select the penalties on those rows alone.

    Args:
        targets: The targets of all the design's rows.
        grid: The candidate penalties, or None for a grid that is scaled to the training rows.
        splits: The inner folds, as indices into the training rows, or None for leave-one-out.
    """
    if grid is None:
        grid = fold.build_default_grid()
    projections = fold.project_targets(targets.columns)
    if len(grid) == 1:
        errors = np.zeros((1, len(targets.blocks)))
    elif splits is None:
        errors = _compute_leave_one_out_errors(fold, targets, projections, grid)
    else:
        errors = compute_split_errors(fold, targets, projections, grid, splits)
    block_errors = np.stack([np.bincount(targets.blocks, weights=row) for row in errors])
    alphas = grid[block_errors.argmin(axis=0)][targets.blocks]
    solution = targets.apply_mixing(projections) * fold.compute_spectral_filter(alphas).T
    target_mean = targets.apply_mixing(fold.compute_target_mean(targets.columns))
    return RidgeFit(fold, alphas, solution, target_mean)


def _compute_leave_one_out_errors(
    fold: RidgeFactorization, targets: TargetColumns, projections: Solution, grid: Alphas
) -> SquaredErrors:
    design = fold.design
    # As a penalty vanishes the errors converge, but become a ratio of two rounding errors.
    min_alpha = 1e-7 * fold.s[fold.s > fold.noise_floor].min(initial=fold.s[-1])
    shrinkage = fold.compute_shrinkage(grid.clip(min=min_alpha))
    centered = design.apply_sample_weights(_center_targets(fold, targets, fold.train), fold.train)
    errors = np.zeros((len(grid), len(targets.blocks)))
    for chunk in gen_batches(len(fold.train), _CHUNK_ROWS):
        B = fold.compute_train_scores(chunk)
        leverages = to_numpy(design.to_device(shrinkage) @ (B * B).T)
        leverages = leverages + fold.normalized_weights[chunk]
        # Clip for a row that has all the weight, whose leverage is 1 and whose residual is 0.
        inflation = 1 / (1 - leverages).clip(min=EPSILON)
        residual_chunks = _iter_residuals(design, projections, shrinkage, B, centered[chunk])
        errors += _sum_scaled_squares(design, targets, residual_chunks, inflation)
    return errors


def compute_split_errors(
    fold: RidgeFactorization,
    targets: TargetColumns,
    projections: Solution,
    grid: Alphas,
    splits: Splits,
) -> SquaredErrors:
    """Sum the held-out squared errors over `splits`, which index the fold's training rows."""
    errors = np.zeros((len(grid), len(targets.blocks)))
    for train, test in splits:
        is_exact = _is_block_solve_exact(fold, train, test, grid)
        if is_exact and _is_block_solve_cheaper(fold, len(test), len(grid), projections):
            errors += _compute_leave_block_out_errors(fold, targets, projections, grid, test)
        else:
            inner_fold = factorize_ridge(fold.design, fold.train[train], grid)
            errors += _compute_held_out_errors(inner_fold, targets, grid, fold.train[test])
    return errors


def _is_block_solve_exact(
    fold: RidgeFactorization, train: RowIndices, test: RowIndices, grid: Alphas
) -> bool:
    """Return whether a block leave-out solve equals a refit on `train`."""
    is_partition = np.array_equal(np.sort(np.r_[train, test]), np.arange(len(fold.train)))
    # Under a penalty near the rounding error, `(I − H)_TT` can be singular.
    is_stable = grid.min() > MIN_PENALTY_TO_ERROR_RATIO * fold.solver_error
    return bool(is_partition and is_stable and test.size and fold.normalized_weights[train].any())


def _is_block_solve_cheaper(
    fold: RidgeFactorization, n_test: int, n_alphas: int, projections: Solution
) -> bool:
    """Return whether a block leave-out solve needs fewer FLOPs than a new eigendecomposition.

    It needs more for tall data, and for very few groups.
    """
    n_components, n_columns = projections.shape
    size = n_components - n_test if fold.is_gram else n_components
    solve_cost = n_alphas * n_test**2 * (n_components + 2 * n_test + 2 * n_columns)
    return solve_cost < size**2 * (_EIGH_COST * size + 2 * n_test + 2 * n_columns)


def _compute_leave_block_out_errors(
    fold: RidgeFactorization,
    targets: TargetColumns,
    projections: Solution,
    grid: Alphas,
    test: RowIndices,
) -> SquaredErrors:
    design = fold.design
    rows = fold.train[test]
    B = fold.compute_train_scores(test)
    shrinkage = fold.compute_shrinkage(grid)
    root_weights = design.to_device(np.sqrt(fold.normalized_weights[test]))
    centering = design.xp.eye(len(test), dtype=B.dtype, device=device(B))
    centering -= root_weights[:, None] * root_weights
    centered = design.apply_sample_weights(_center_targets(fold, targets, rows), rows)
    errors = []
    for chunk, residuals in _iter_residuals(design, projections, shrinkage, B, centered):
        for index, root_shrinkage in enumerate(design.to_device(np.sqrt(shrinkage[chunk]))):
            factor = B * root_shrinkage  # a symmetric product takes half the FLOPs
            system = centering - factor @ factor.T
            residuals[index] = design.xp.linalg.solve(system, residuals[index].T).T
        errors.append(targets.sum_squared_errors(residuals))
    return np.vstack(errors)


def _compute_held_out_errors(
    fold: RidgeFactorization, targets: TargetColumns, grid: Alphas, test: RowIndices
) -> SquaredErrors:
    root_weights = np.tile(np.sqrt(fold.design.sample_weights[test]), (len(grid), 1))
    residual_chunks = _iter_residuals(
        fold.design,
        fold.project_targets(targets.columns),
        fold.compute_spectral_filter(grid),
        fold.compute_test_features(test) @ fold.V,
        _center_targets(fold, targets, test),
    )
    return _sum_scaled_squares(fold.design, targets, residual_chunks, root_weights)


def _center_targets(fold: RidgeFactorization, targets: TargetColumns, rows: RowIndices) -> Columns:
    return targets.columns[rows] - fold.compute_target_mean(targets.columns)


def _sum_scaled_squares(
    design: DesignMatrix,
    targets: TargetColumns,
    residual_chunks: ResidualChunks,
    scales: Float[np.ndarray, "alpha row"],
) -> SquaredErrors:
    """Multiply each residual by its scale, and sum the squares over the rows."""
    errors = []
    for chunk, residuals in residual_chunks:
        residuals *= design.to_device(scales[chunk, None])
        errors.append(targets.sum_squared_errors(residuals))
    return np.vstack(errors)


def _iter_residuals(
    design: DesignMatrix,
    projections: Solution,
    filters: SpectralFilters,
    scores: Float[Array, "row component"],
    expected: Columns,
) -> ResidualChunks:
    """Yield `scores diag(filter) projections − expected`, in one product per chunk of filters."""
    projections_by_column = design.to_device(projections.T.copy())
    expected_by_column = design.to_device(expected.T.copy())
    for chunk in iter_chunks(len(filters), len(expected_by_column) * max(scores.shape)):
        solutions = design.to_device(filters[chunk, None]) * projections_by_column
        residuals = solutions.reshape(-1, scores.shape[1]) @ scores.T
        residuals = residuals.reshape(-1, *expected_by_column.shape)
        residuals -= expected_by_column
        yield chunk, residuals
