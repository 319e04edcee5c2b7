"""The design matrix and the targets of a ridge problem, prepared once for all folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device
from jaxtyping import Float, Int

from tl_cyclic.preprocessing import Array, move_to_solver_device, to_numpy

RowIndices = Int[np.ndarray, " row"]

_RANK_TOLERANCE = 1e-13  # relative to the targets' largest singular value
MAX_RELATIVE_ERROR = 1e-6  # of the coefficients
_FLOAT32_ROUNDOFF = 2.0**-24
_FLOAT64_ROUNDOFF = 2.0**-53


class DesignMatrix:
    """Centered activations and their sample weights, for fits on about `n_train` rows.

    `X` and `gram_or_covariance` are on the device of the activations or of `use_solver_device`.
    `rounding_error` bounds the eigenvalues that the activations' precision alone can contribute.
    A fold whose solver error could exceed `max_relative_error` is factorized by a slower SVD.
    """

    def __init__(
        self,
        X: Float[Array, "row width"],
        n_train: int,
        sample_weights: Float[np.ndarray, " row"] | None = None,
        max_relative_error: float = MAX_RELATIVE_ERROR,
    ) -> None:
        self.max_relative_error = max_relative_error
        X = move_to_solver_device(X)
        self.xp: Any = array_namespace(X)
        self.is_weighted = sample_weights is not None
        self.sample_weights = np.ones(len(X)) if sample_weights is None else sample_weights
        self.X = self.xp.astype(X, self.xp.float64)
        # Residual streams have a large mean, which would reduce the product's precision.
        self.mean = self.sum_weighted_rows(self.sample_weights / self.sample_weights.sum())
        self.X -= self.to_device(self.mean)
        self.is_gram = n_train <= X.shape[1]
        self.gram_or_covariance = (
            self.X @ self.X.T if self.is_gram else self.compute_covariance(slice(None))
        )
        diagonal = to_numpy(self.xp.linalg.diagonal(self.gram_or_covariance))
        if self.is_gram:
            diagonal = diagonal * self.sample_weights
        self.max_diagonal = float(diagonal.max())
        self._unit_roundoff = _FLOAT64_ROUNDOFF if X.dtype == self.xp.float64 else _FLOAT32_ROUNDOFF
        squared_norm = diagonal.sum() + self.sample_weights.sum() * (self.mean @ self.mean)
        self.rounding_error = float(squared_norm) * self._unit_roundoff**2

    def estimate_rounding_variances(self, rows: RowIndices) -> Float[Array, "row width"]:
        """Return the variance of each entry's error from being stored in the input dtype."""
        max_errors = (
            self.apply_sample_weights(self.X[rows] + self.to_device(self.mean), rows)
            * self._unit_roundoff
        )
        return max_errors * max_errors / 3  # of a uniform distribution

    def to_device(self, array: np.ndarray) -> Array:
        """Move `array` to the namespace and device of `X`."""
        return self.xp.asarray(array, device=device(self.X))

    def sum_weighted_rows(
        self, weights: Float[np.ndarray, "*sum row"]
    ) -> Float[np.ndarray, "*sum width"]:
        """Compute weighted sums of the rows of `X`."""
        return to_numpy(self.to_device(weights) @ self.X)

    def apply_sample_weights(self, array: Array, rows: RowIndices | slice = slice(None)) -> Array:
        """Multiply the rows of `array`, which are the design's `rows`, by `√w`."""
        if not self.is_weighted:
            return array
        root_weights = np.sqrt(self.sample_weights[rows, None])
        return (
            root_weights if isinstance(array, np.ndarray) else self.to_device(root_weights)
        ) * array

    def compute_covariance(self, rows: RowIndices | slice) -> Float[Array, "width width"]:
        """Compute the weighted `XᵀX` of the design's `rows`."""
        scaled = self.apply_sample_weights(self.X[rows], rows)
        return scaled.T @ scaled


@dataclass(frozen=True, eq=False)
class TargetColumns:
    """The targets `columns @ mixing`. Ridge is linear in them, so only the columns are solved for.

    Attributes:
        blocks: The 0-based block index of each target. The targets of a block share a penalty.
        mixing: The map from columns to targets, or None if the columns are the targets.
    """

    columns: Float[np.ndarray, "row column"]
    blocks: Int[np.ndarray, " target"]
    mixing: Float[np.ndarray, "column target"] | None = None

    def apply_mixing(
        self, by_column: Float[np.ndarray, "*any column"]
    ) -> Float[np.ndarray, "*any target"]:
        """Map the last axis from columns to targets."""
        return by_column if self.mixing is None else by_column @ self.mixing

    def sum_squared_errors(
        self, residuals: Float[Array, "alpha column row"]
    ) -> Float[np.ndarray, "alpha target"]:
        """Sum each target's squared error, from the residuals of the columns."""
        if self.mixing is None:
            return to_numpy((residuals * residuals).sum(-1))
        return (
            self.apply_mixing(to_numpy(residuals @ residuals.swapaxes(1, 2))) * self.mixing
        ).sum(axis=1)


def factorize_targets(
    table: Float[np.ndarray, "value target"],
) -> tuple[Float[np.ndarray, "value column"], Float[np.ndarray, "column target"]]:
    """Factor `table` into the fewest columns and a mixing matrix.

    Long periods are nearly collinear, so a few columns span all of them.
    """
    columns, singular_values, mixing = np.linalg.svd(table, full_matrices=False)
    is_nonzero = singular_values > _RANK_TOLERANCE * singular_values[0]
    return columns[:, is_nonzero] * singular_values[is_nonzero], mixing[is_nonzero]
