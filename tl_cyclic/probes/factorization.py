"""The factorization behind every ridge probe and sweep, on NumPy arrays or on torch tensors.

Ridge regression minimizes `Σ wᵢ‖yᵢ − xᵢW − b‖² + α‖W‖²`, here in float64. With `X` and `Y` centered
on the training rows, and each of those rows scaled by `√wᵢ`,

    W = (XᵀX + αI)⁻¹ XᵀY = Xᵀ (XXᵀ + αI)⁻¹ Y.

The smaller of `XᵀX` (covariance form) and `XXᵀ` (Gram form) is computed once, and each fold
downdates or slices it. One eigendecomposition `V diag(s) Vᵀ` per fold then serves every penalty and
target, because both forms reduce to

    predictions = ZV diag(1 / (s + α)) BᵀY       leverage = diag(B diag(g / (s + α)) Bᵀ) + w / Σw

with `B = XV`, `Z = X_test`, `g = 1` in covariance form, and `B = V`, `Z = X_test Xᵀ`, `g = s` in
Gram form.

Either product squares the condition number. If `s + α` is too small for the accuracy required, or
is within the rounding error of the activations, the fold is factorized by a singular value
decomposition of `X` instead. That is slower.

A singular value within the rounding error of its direction is not signal. A penalty far below that
error would amplify it without bound, so `1 / (s + α)` is then set to zero.

`X`, `V`, `B` and `Z` stay on the activations' device. Targets and results are NumPy arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from array_api_compat import array_namespace
from jaxtyping import Bool, Float

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import Array, to_numpy

from .design import DesignMatrix, RowIndices

Columns = Float[np.ndarray, "row column"]
Alphas = Float[np.ndarray, " alpha"]
Solution = Float[np.ndarray, "component column"]
SpectralFilters = Float[np.ndarray, "alpha component"]

GRID_SIZE = 12
EPSILON = np.finfo(np.float64).eps
CHUNK_ELEMENTS = 2**21
MIN_PENALTY_TO_ERROR_RATIO = 1e3  # a penalty this far above the solver's error suppresses it
_ROUNDING_MARGIN = 10  # the factor by which an estimate of rounding error may be off


class RidgeSpectrum:
    """An eigendecomposition `V diag(s) Vᵀ`, from which every penalty is solved.

    Attributes:
        solver_error: The bound on an eigenvalue's error from the decomposition.
    """

    def __init__(
        self, s: Float[np.ndarray, " component"], V: Float[Array, "any component"]
    ) -> None:
        self.s = s
        self.V = V
        self.solver_error = 10 * EPSILON * len(s) ** 0.5 * s[-1]

    def _is_truncated(self, alphas: Alphas) -> Bool[np.ndarray, "alpha component"]:
        """Return which components are rounding error that the penalty would not suppress."""
        error = self.solver_error
        return (self.s <= error) & (alphas[:, None] < MIN_PENALTY_TO_ERROR_RATIO * error)

    def compute_spectral_filter(self, alphas: Alphas) -> SpectralFilters:
        """Compute `1 / (s + α)`."""
        return np.where(self._is_truncated(alphas), 0, 1 / (self.s + alphas[:, None]))

    def build_default_grid(self) -> Alphas:
        """Build penalties that span almost no shrinkage to almost total, at any data scale."""
        tolerance = self.s[-1] * len(self.s) * EPSILON
        nonzero = self.s[self.s > 10 * tolerance]
        if not nonzero.size:
            return np.ones(1)  # constant activations: every penalty predicts the mean
        # Use the median, because a few outlier dimensions dominate the mean.
        return np.geomspace(max(np.median(nonzero) / 1e3, tolerance), 10 * nonzero[-1], GRID_SIZE)


def decompose_product(
    product: Float[Array, "component component"],
) -> tuple[Float[np.ndarray, " component"], Float[Array, "component component"]]:
    """Return the ascending eigenvalues `s` and the eigenvectors `V` of `XᵀX` or `XXᵀ`."""
    eigenvalues, eigenvectors = array_namespace(product).linalg.eigh(product)
    return to_numpy(eigenvalues).clip(min=0), eigenvectors


def center_product(
    product: Float[Array, "width width"], mean: Float[Array, " width"], total_weight: float
) -> Float[Array, "width width"]:
    """Convert `XᵀX` in place to that of the same rows centered on `mean`, and return it."""
    product -= (float(total_weight) * mean)[:, None] * mean
    return product


class RidgeFactorization(RidgeSpectrum, ABC):
    """The eigendecomposition for one set of training rows, in the module's notation.

    Attributes:
        row_counts: The number of times that each row of the design occurs in `train`.
        normalized_weights: The training rows' sample weights, scaled to sum to 1.
        noise_floor: `solver_error` plus the error from the precision of the activations.
    """

    is_gram: bool

    def __init__(self, design: DesignMatrix, train: RowIndices) -> None:
        train_weights = design.sample_weights[train]
        if not train_weights.any():
            raise InvalidValueError(
                f"sample_weight must be positive for some training row, but all {len(train)} "
                "training rows of a fold have weight zero."
            )
        self.design = design
        self.train = train
        self.row_counts = np.bincount(train, minlength=len(design.sample_weights))
        self.total_weight = train_weights.sum()
        self.normalized_weights = train_weights / self.total_weight
        super().__init__(*self._decompose())
        self.noise_floor = self.solver_error + design.rounding_error

    @abstractmethod
    def _compute_product(self) -> Float[Array, "component component"]:
        """Compute `XXᵀ` or `XᵀX`."""

    @abstractmethod
    def compute_train_scores(self, indices: slice | RowIndices) -> Float[Array, "row component"]:
        """Compute the rows of `B` at `indices`, which index `train`."""

    @abstractmethod
    def compute_test_features(self, test: RowIndices) -> Float[Array, "test component"]:
        """Compute `Z` for the design's rows `test`."""

    @abstractmethod
    def _compute_moments(self, centered: Columns) -> Float[Array, "component column"]:
        """Compute `Y` or `XᵀY`, from the centered targets of all the design's rows."""

    @abstractmethod
    def compute_coefficients(self, solution: Solution) -> Float[np.ndarray, "column width"]:
        """Compute `Wᵀ` from `solution`, which is `diag(1 / (s + α)) BᵀY`."""

    def _decompose(self) -> tuple[Float[np.ndarray, " component"], Float[Array, "any component"]]:
        """Return the ascending eigenvalues `s` and the eigenvectors `V`."""
        return decompose_product(self._compute_product())

    def is_accurate(self, alphas: Alphas) -> bool:
        """Return whether every `s + α` is well above the rounding error of the product."""
        # Centering gives a Gram matrix one zero eigenvalue, in which no target has a component.
        smallest = self.s[min(int(self.is_gram), len(self.s) - 1)] + alphas.min()
        # A fold is sliced or downdated from the product of all rows, and inherits its error.
        product_error = max(self.solver_error, EPSILON * self.design.max_diagonal)
        resolution = product_error / self.design.max_relative_error
        return bool(smallest > max(resolution, self.design.rounding_error))

    def compute_shrinkage(self, alphas: Alphas) -> SpectralFilters:
        """Compute `g / (s + α)`."""
        return (self.s if self.is_gram else 1) * self.compute_spectral_filter(alphas)

    def _compute_mean_weights(self) -> Float[np.ndarray, " row"]:
        """Compute the weight of each of the design's rows in the training mean."""
        return self.row_counts * self.design.sample_weights / self.total_weight

    def compute_target_mean(self, Y: Columns) -> Float[np.ndarray, " column"]:
        """Compute the training mean, from the targets of all the design's rows."""
        return self._compute_mean_weights() @ Y

    def project_targets(self, Y: Columns) -> Solution:
        """Compute `BᵀY`, from the targets of all the design's rows."""
        return to_numpy(self.V.T @ self._compute_moments(Y - self.compute_target_mean(Y)))

    def predict(self, test: RowIndices, solution: Solution) -> Float[np.ndarray, "test column"]:
        """Predict the centered targets of the design's rows `test`."""
        Z = self.compute_test_features(test)
        coefficients = self.design.to_device(solution)
        if len(test) < coefficients.shape[1]:
            return to_numpy(Z @ self.V @ coefficients)
        return to_numpy(Z @ (self.V @ coefficients))

    def project_indicators(self, labels: RowIndices, n_labels: int) -> Solution:
        """Apply `project_targets` to the indicator column of each label."""
        chunks = iter_indicator_columns(labels, n_labels)
        return np.hstack([self.project_targets(Y) for Y in chunks])

    def compute_indicator_errors(
        self, projections: Solution, labels: RowIndices, alpha: float, test: RowIndices
    ) -> Float[np.ndarray, "label label"]:
        """Compute `RᵀR`, where `R` is the test rows' residuals for the indicator columns."""
        solution = projections * self.compute_spectral_filter(np.array([alpha])).T
        n_labels = projections.shape[1]
        means = np.bincount(labels[self.train], self.normalized_weights, n_labels)
        products = np.zeros((n_labels, n_labels))
        for chunk in iter_chunks(len(test), 2 * n_labels):
            residuals = self.predict(test[chunk], solution) + means
            residuals[np.arange(len(residuals)), labels[test[chunk]]] -= 1
            products += residuals.T @ residuals
        return products


class _GramFactorization(RidgeFactorization):
    """The Gram form, for fewer rows than columns."""

    is_gram = True

    def _compute_product(self) -> Float[Array, "train train"]:
        gram = self._slice_gram(self.train)
        self._column_means = self.design.to_device(self.normalized_weights) @ gram
        return self.design.apply_sample_weights(self._center_gram(gram), self.train)

    def _slice_gram(self, rows: RowIndices) -> Float[Array, "row train"]:
        design = self.design
        return design.xp.take(design.gram_or_covariance[rows], design.to_device(self.train), axis=1)

    def _center_gram(self, gram: Float[Array, "row train"]) -> Float[Array, "row train"]:
        gram -= self._column_means
        gram -= (gram @ self.design.to_device(self.normalized_weights))[:, None]
        return self.design.apply_sample_weights(gram.T, self.train).T

    def compute_train_scores(self, indices: slice | RowIndices) -> Float[Array, "row component"]:
        return self.V[indices]

    def compute_test_features(self, test: RowIndices) -> Float[Array, "test component"]:
        return self._center_gram(self._slice_gram(test))

    def _compute_moments(self, centered: Columns) -> Float[Array, "component column"]:
        weighted = self.design.apply_sample_weights(centered[self.train], self.train)
        return self.design.to_device(weighted)

    def compute_coefficients(self, solution: Solution) -> Float[np.ndarray, "column width"]:
        dual = to_numpy(self.V @ self.design.to_device(solution))
        dual = self.design.apply_sample_weights(dual, self.train)
        all_rows = np.zeros((len(self.row_counts), dual.shape[1]))  # cheaper than copying X[train]
        np.add.at(all_rows, self.train, dual - np.outer(self.normalized_weights, dual.sum(axis=0)))
        return self.design.sum_weighted_rows(all_rows.T)


class _CovarianceFactorization(RidgeFactorization):
    """The covariance form, for more rows than columns."""

    is_gram = False

    def _compute_product(self) -> Float[Array, "width width"]:
        design = self.design
        self._mean = design.to_device(self._compute_mean_weights()) @ design.X
        if self.row_counts.max() > 1 or 2 * len(self.train) < len(self.row_counts):
            covariance = design.compute_covariance(self.train)
        else:
            held_out = np.flatnonzero(self.row_counts == 0)
            covariance = design.gram_or_covariance - design.compute_covariance(held_out)
        return center_product(covariance, self._mean, self.total_weight)

    def compute_train_scores(self, indices: slice | RowIndices) -> Float[Array, "row component"]:
        rows = self.train[indices]
        return self.design.apply_sample_weights(self.compute_test_features(rows) @ self.V, rows)

    def compute_test_features(self, test: RowIndices) -> Float[Array, "test component"]:
        rows = self.design.X[test]
        rows -= self._mean
        return rows

    def _compute_moments(self, centered: Columns) -> Float[Array, "component column"]:
        # The weighted targets sum to zero, so `X` needs no centering on this fold.
        centered *= (self.row_counts * self.design.sample_weights)[:, None]
        return (self.design.to_device(centered).T @ self.design.X).T

    def compute_coefficients(self, solution: Solution) -> Float[np.ndarray, "column width"]:
        return to_numpy(self.V @ self.design.to_device(solution)).T


class _SVDFactorization(_CovarianceFactorization):
    """The covariance form, from a thin SVD that does not square the condition number."""

    def _decompose(self) -> tuple[Float[np.ndarray, " component"], Float[Array, "width component"]]:
        design = self.design
        self._mean = design.to_device(self._compute_mean_weights()) @ design.X
        rows = design.apply_sample_weights(self.compute_test_features(self.train), self.train)
        U, singular_values, Vt = design.xp.linalg.svd(rows, full_matrices=False)
        # Entries are rounded independently, so the error of `uᵀXv` is at most about the norm of
        # the error along `v` plus that of the error along `u`.
        variances = design.estimate_rounding_variances(self.train)
        error_along_v = to_numpy((Vt * Vt) @ variances.sum(0)) ** 0.5
        error_along_u = to_numpy(variances.sum(1) @ (U * U)) ** 0.5
        order = np.arange(len(Vt))[::-1].copy()
        self._input_errors = np.square(error_along_v + error_along_u)[order]
        return np.square(to_numpy(singular_values))[order], Vt[design.to_device(order)].T

    def _is_truncated(self, alphas: Alphas) -> Bool[np.ndarray, "alpha component"]:
        alphas = alphas[:, None]
        # A singular value below `tolerance` is numerically zero. It would add up to `tolerance / α`
        # to the weights, where the weakest signal adds the reciprocal of its singular value.
        tolerance = EPSILON * max(self.design.X.shape) * self.s[-1] ** 0.5
        is_zero = self.s <= tolerance**2
        weakest_signal = self.s[~is_zero].min(initial=self.s[-1]) ** 0.5
        is_material = tolerance * weakest_signal >= self.design.max_relative_error * alphas
        is_rounding = self.s <= _ROUNDING_MARGIN * self._input_errors
        is_amplified = _ROUNDING_MARGIN * alphas < self._input_errors
        return (is_zero & is_material) | (is_rounding & is_amplified)


def factorize_ridge(
    design: DesignMatrix, train: RowIndices, grid: Alphas | None = None
) -> RidgeFactorization:
    """Decompose the training rows, accurately enough for every penalty in `grid`.

    Args:
        grid: The penalties that will be used, or None for the default grid.
    """
    factorization_class = _GramFactorization if design.is_gram else _CovarianceFactorization
    factorization = factorization_class(design, train)
    if factorization.is_accurate(factorization.build_default_grid() if grid is None else grid):
        return factorization
    return _SVDFactorization(design, train)


def iter_indicator_columns(labels: RowIndices, n_labels: int) -> Iterator[Columns]:
    """Yield the labels' indicator columns in chunks: in full, they can exceed the activations."""
    for chunk in iter_chunks(n_labels, 2 * len(labels)):
        yield labels[:, None] == np.arange(n_labels)[chunk]


def iter_chunks(item_count: int, elements_per_item: int) -> Iterator[slice]:
    """Yield slices that each cover at most `CHUNK_ELEMENTS` elements, or one item."""
    chunk_size = max(CHUNK_ELEMENTS // elements_per_item, 1)
    return (slice(start, start + chunk_size) for start in range(0, item_count, chunk_size))
