"""Cross-validate ridge regression from each fold's sums, when the rows are not stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, device
from jaxtyping import Float, Int

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import move_to_solver_device, to_numpy

from .factorization import Alphas, RidgeSpectrum, center_product, decompose_product

PerFold = Float[np.ndarray, " fold"]

MIN_FOLD_COUNT = 3  # one is scored, one selects the penalty, and one trains for that
_MIN_RELATIVE_ALPHA = 1e-6  # to the top eigenvalue, above the rounding error of float32 products


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """The sums over each fold of rows `x` and targets `y`, which may have any constant offset."""

    counts: Int[np.ndarray, " fold"]
    x_sums: Float[np.ndarray, "fold width"]
    y_sums: Float[np.ndarray, "fold target"]
    xx_sums: Float[np.ndarray, "fold width width"]
    xy_sums: Float[np.ndarray, "fold width target"]
    y_squares: PerFold  # also summed over the targets

    def sum_squared_deviations(self) -> PerFold:
        """Return each fold's sum of squared deviations from the mean `y` of the folds with rows."""
        y_mean = self.y_sums[self.counts > 0].sum(axis=0) / self.counts.sum()
        return self.y_squares - 2 * self.y_sums @ y_mean + self.counts * (y_mean @ y_mean)


class _MomentFactorization(RidgeSpectrum):
    """The covariance form, for the rows of the folds `train`."""

    def __init__(self, moments: FoldMoments, train: Sequence[int]) -> None:
        self._moments = moments
        count = moments.counts[train].sum()
        self._x_mean = moments.x_sums[train].sum(axis=0) / count
        self._y_mean = moments.y_sums[train].sum(axis=0) / count
        product = np.zeros_like(moments.xx_sums[0])
        for fold in train:
            product += moments.xx_sums[fold]
        center_product(product, self._x_mean, count)
        super().__init__(*decompose_product(move_to_solver_device(product)))
        self._xy = moments.xy_sums[train].sum(axis=0) - count * np.outer(self._x_mean, self._y_mean)

    def compute_errors(self, fold: int, grid: Alphas) -> Float[np.ndarray, " alpha"]:
        """Return the sum of squared errors on `fold`, for each penalty."""
        moments = self._moments
        xp = array_namespace(self.V)
        projections = to_numpy(self.V.T @ xp.asarray(self._xy, device=device(self.V)))
        solutions = self.compute_spectral_filter(grid).T[..., None] * projections[:, None]
        columns = xp.asarray(solutions.reshape(len(self.s), -1), device=device(self.V))
        weights = to_numpy(self.V @ columns)
        xx_weights = (moments.xx_sums[fold] @ weights).reshape(solutions.shape)
        weights = weights.reshape(solutions.shape)  # [width, alpha, target]
        intercepts = self._y_mean - np.tensordot(self._x_mean, weights, 1)
        # Expand ‖y − xW − b‖² into the sums.
        linear_terms = xx_weights - 2 * moments.xy_sums[fold][:, None]
        residual_sums = moments.y_sums[fold] - np.tensordot(moments.x_sums[fold], weights, 1)
        intercept_terms = intercepts * (moments.counts[fold] * intercepts - 2 * residual_sums)
        errors = ((weights * linear_terms).sum(axis=0) + intercept_terms).sum(axis=1)
        return (moments.y_squares[fold] + errors).clip(min=0)


def cross_validate_moments(
    moments: FoldMoments, grid: Alphas | None = None
) -> tuple[PerFold, PerFold]:
    """Return the held-out squared error and the total squares of each fold that has rows.

    A fold's penalty is selected without its rows, by holding out the previous and the next fold in
    turn. Adjacent folds share such a fit, so there are two eigendecompositions for each fold.

    Args:
        grid: The candidate penalties, or None for a grid that is scaled to the training rows.
    """
    folds = np.flatnonzero(moments.counts).tolist()
    if len(folds) < MIN_FOLD_COUNT:
        raise InvalidValueError(
            f"Ridge regression from sums needs rows in {MIN_FOLD_COUNT} or more folds, but the "
            f"folds have {moments.counts.tolist()} rows."
        )

    def factorize_without(*held_out: int) -> _MomentFactorization:
        return _MomentFactorization(moments, [fold for fold in folds if fold not in held_out])

    grids = {}
    test_errors = {}
    for fold in folds:
        outer = factorize_without(fold)
        min_alpha = _MIN_RELATIVE_ALPHA * outer.s[-1]
        grids[fold] = outer.build_default_grid().clip(min=min_alpha) if grid is None else grid
        test_errors[fold] = outer.compute_errors(fold, grids[fold])
    validation_errors = {fold: np.zeros(len(grids[fold])) for fold in folds}
    for first, second in zip(folds, [*folds[1:], folds[0]], strict=True):
        inner = factorize_without(first, second)
        validation_errors[first] += inner.compute_errors(second, grids[first])
        validation_errors[second] += inner.compute_errors(first, grids[second])
    errors = np.array([test_errors[fold][validation_errors[fold].argmin()] for fold in folds])
    return errors, moments.sum_squared_deviations()[folds]


def score_relative_alphas(moments: FoldMoments, ratios: Alphas) -> Float[np.ndarray, " alpha"]:
    """Return the cross-validated R² of each penalty, given relative to the mean eigenvalue."""
    folds = np.flatnonzero(moments.counts).tolist()
    errors = np.zeros(len(ratios))
    for fold in folds:
        train = _MomentFactorization(moments, [other for other in folds if other != fold])
        errors += train.compute_errors(fold, ratios * (train.s.mean() or 1))
    return 1 - errors / moments.sum_squared_deviations()[folds].sum()
