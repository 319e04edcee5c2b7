"""Fit a penalized spline of mean activations from `ValueSums`, and cross-validate it.

`Φ` is the spline basis at the rows' labels, and `X` the rows, both centered. The penalized fit is
`H·R`, where `R = ΦᵀX` and `H = (ΦᵀΦ + smoothing·D)⁻¹` for the roughness matrix `D`. Its singular
functions `F` are the curve's dimensions. The curve is the regression `F·Fᵀ·R` of the rows on the
leading ones, so the penalty smooths it but does not shrink its amplitude.

Errors are measured under `P`, the inverse of the rows' shrunk total covariance. It selects the same
directions as the within-label covariance, and does not depend on the curve. Every held-out
statistic then follows from a few `[knot, knot]` products of `R·P`.

References:
    Hastie, Buja and Tibshirani 1995, "Penalized discriminant analysis".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import circulant, pinvh

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import score_relative_alphas
from tl_cyclic.stats import estimate_ratio

from .curve import Curve
from .value_sums import Moments, ValueSums
from .whitening import Directions, compute_whitening_matrix

type Folds = Sequence[int] | np.ndarray
type KnotMatrix = Float[np.ndarray, "knot knot"]

_SHRINKAGES = np.geomspace(1e-5, 1e3, 17)  # relative to the mean variance of a column
_SMOOTHINGS = np.geomspace(1e-7, 1e7, 29)  # relative to the row count of a knot
_MIN_VARIANCE_RATIO = 1e-8  # of a dimension to the first; below it is rounding error


class SplineFit(NamedTuple):
    """The result of `fit_spline`. `CurveProbe` documents the fields."""

    mean: Float[np.ndarray, " width"]
    axes: Directions
    points: Float[np.ndarray, "knot axis"]
    filters: Directions
    whitened_points: Float[np.ndarray, "knot axis"]
    reliabilities: Float[np.ndarray, " dimension"]
    reliable_count: int
    smoothing: float


def select_folds(sums: ValueSums, folds: Folds | None) -> Int[np.ndarray, " fold"]:
    """Return the indices in `folds` that have rows. The default is every fold."""
    fold_count = len(sums.counts)
    indices = np.arange(fold_count) if folds is None else np.asarray(folds)
    if not np.isin(indices, range(fold_count)).all():
        raise InvalidValueError(f"`folds` must be indices below {fold_count}, not {folds!r:.60}.")
    occupied = np.intersect1d(indices, np.flatnonzero(sums.counts.any(axis=1))).astype(int)
    if len(occupied) < 2:
        raise InvalidValueError(f"`sums` must have rows in 2 or more folds, not {len(occupied)}.")
    if np.count_nonzero(sums.counts[occupied].any(axis=0)) < 2:
        raise InvalidValueError("`sums` must have rows for 2 or more label values, not 1.")
    return occupied


def cross_validate_ridge(sums: ValueSums, folds: Folds | None = None) -> tuple[float, float]:
    """Return the best held-out R² of a ridge regression over `folds`, and its shrinkage.

    The target is the label, or its cosine and sine if it is periodic. The shrinkage is the penalty
    as a multiple of the mean eigenvalue of the centered `XᵀX`.
    """
    scores = score_relative_alphas(sums.to_fold_moments(select_folds(sums, folds)), _SHRINKAGES)
    return float(scores.max()), float(_SHRINKAGES[scores.argmax()])


def _compute_mean_eigenvalue(moments: Moments) -> float:
    """Return the mean eigenvalue of the second moments, or 1 if the rows are constant."""
    return max(float(moments.second_moments.diagonal().mean()), 0.0) or 1.0


def _build_roughness(knot_count: int, closed: bool) -> KnotMatrix:
    """Return `D`. It is zero for a line or an ellipse, so smoothing does not shrink those."""
    if not closed:
        differences = np.diff(np.eye(knot_count), n=2, axis=0)
        return differences.T @ differences
    harmonics = np.arange(knot_count // 2 + 1).clip(1)
    spectrum = (2 * np.pi / knot_count) ** 4 * (harmonics**2 - 1.0) ** 2
    return circulant(np.fft.irfft(spectrum, knot_count))


class _Regression:
    """The statistics `ΦᵀΦ`, `R` and `R·P` of some training folds."""

    def __init__(
        self,
        sums: ValueSums,
        folds: Folds,
        basis: Float[np.ndarray, "value knot"],
        shrinkage: float,
    ) -> None:
        moments = sums.compute_moments(folds)
        self.center = moments.center
        self.row_count = moments.counts.sum()
        self.basis_mean = moments.counts @ basis / self.row_count
        self.basis = basis - self.basis_mean
        self.gram = self.compute_gram(moments.counts)
        eigenvalues, eigenvectors = np.linalg.eigh(self.gram)
        self._gram_root = eigenvectors * np.sqrt(eigenvalues.clip(0))
        self.products = self.basis.T @ moments.sums
        covariance = moments.second_moments
        covariance[np.diag_indices_from(covariance)] += shrinkage * _compute_mean_eigenvalue(
            moments
        )
        self.filters = self.row_count * np.linalg.solve(covariance, self.products.T).T
        self.inner_products = self.filters @ self.products.T
        self._sums = sums

    def compute_gram(self, counts: Int[np.ndarray, " value"]) -> KnotMatrix:
        """Return `ΦᵀΦ` for rows with these `counts`."""
        return self.basis.T * counts @ self.basis

    def compute_test_products(self, fold: int) -> tuple[KnotMatrix, KnotMatrix]:
        """Return `ΦᵀΦ` and `ΦᵀX·(R·P)ᵀ` for the rows of a held-out `fold`."""
        counts = self._sums.counts[fold]
        sums = self._sums.sums[fold] - np.outer(counts, self.center - self._sums.reference)
        return self.compute_gram(counts), self.basis.T @ sums @ self.filters.T

    def compute_functions(self, penalty: KnotMatrix) -> Float[np.ndarray, "knot dimension"]:
        """Return `F`, most decodable first. Its columns are orthonormal over the training rows."""
        # Centering leaves a constant function undetermined, so it is penalized too.
        penalty = (penalty + 1 / len(penalty)) * self.row_count / len(penalty)
        smoother = np.linalg.pinv(self.gram + penalty, rcond=1e-14, hermitian=True)
        covariance = smoother @ self.inner_products @ smoother
        variances, vectors = np.linalg.eigh(self._gram_root.T @ covariance @ self._gram_root)
        order = np.flatnonzero(variances > _MIN_VARIANCE_RATIO * max(variances[-1], 0))[::-1]
        return covariance @ self._gram_root @ vectors[:, order] / variances[order]


def fit_spline(
    sums: ValueSums,
    folds: Int[np.ndarray, " fold"],
    parameters: Float[np.ndarray, " value"],
    knot_count: int,
    shrinkage: float,
) -> SplineFit:
    """Fit the curve and its decoder. `parameters` are the curve parameters of `sums.values`."""
    closed = sums.period is not None
    basis = Curve(np.eye(knot_count), closed)(parameters)
    roughness = _build_roughness(knot_count, closed)
    regressions = {
        fold: _Regression(sums, folds[folds != fold], basis, shrinkage) for fold in folds.tolist()
    }
    errors = sum(_compute_errors(train, fold, roughness) for fold, train in regressions.items())
    smoothing = float(_SMOOTHINGS[np.min(errors, axis=1).argmin()])
    penalty = smoothing * roughness

    regression = _Regression(sums, folds, basis, shrinkage)
    functions = regression.compute_functions(penalty)
    if not functions.size:
        raise InvalidValueError("The mean of `X` is the same for every label, so it has no curve.")
    reliabilities, lower_bounds = _estimate_reliabilities(sums, folds, basis, shrinkage, penalty)
    reliabilities = reliabilities[: functions.shape[1]]
    reliable_count = _count_leading(lower_bounds[: len(reliabilities)] > 0)
    # With few folds the interval has little power. Above 1/2, a dimension lowers the error.
    rank = max(reliable_count, _count_leading(reliabilities > 1 / 2), 2 if closed else 1)
    functions = functions[:, :rank] - regression.basis_mean @ functions[:, :rank]
    axes, triangle = np.linalg.qr(regression.products.T @ functions)
    whitening, whitened_points = _calibrate_decoder(sums, regressions, functions)
    return SplineFit(
        regression.center,
        axes.T,
        functions @ triangle.T,
        whitening @ functions.T @ regression.filters,
        whitened_points,
        reliabilities,
        reliable_count,
        smoothing,
    )


def _count_leading(mask: np.ndarray) -> int:
    return int(mask.cumprod().sum())


def _compute_errors(
    train: _Regression, fold: int, roughness: KnotMatrix
) -> Float[np.ndarray, "smoothing rank"]:
    """Return the curve's squared error on `fold` by smoothing and rank, up to a constant."""
    gram, products = train.compute_test_products(fold)
    increments = np.zeros((len(_SMOOTHINGS), len(roughness)))
    for index, smoothing in enumerate(_SMOOTHINGS):
        F = train.compute_functions(smoothing * roughness)
        terms = (F.T @ gram @ F) * (F.T @ train.inner_products @ F)
        increments[index, : F.shape[1]] = (
            2 * np.tril(terms).sum(axis=1) - terms.diagonal() - 2 * (F.T @ products @ F).diagonal()
        )
    return increments.cumsum(axis=1)


def _estimate_reliabilities(
    sums: ValueSums,
    folds: Int[np.ndarray, " fold"],
    basis: Float[np.ndarray, "value knot"],
    shrinkage: float,
    penalty: KnotMatrix,
) -> tuple[Float[np.ndarray, " dimension"], Float[np.ndarray, " dimension"]]:
    """Return each dimension's split-half reliability, and its lower bound over the folds.

    It is the slope of one half's rows on the other half's curve, along that curve's dimension: 1
    if the dimension replicates fully, and 0 if it is sampling noise.
    """
    observed, predicted = np.zeros((2, len(sums.counts), len(penalty)))
    for shift in range(len(folds)):
        train_folds, test_folds = np.array_split(np.roll(folds, shift), 2)
        train = _Regression(sums, train_folds, basis, shrinkage)
        F = train.compute_functions(penalty)
        variances = (F.T @ train.inner_products @ F).diagonal()
        for fold in test_folds:
            gram, products = train.compute_test_products(fold)
            observed[fold, : F.shape[1]] += (F.T @ products @ F).diagonal()
            predicted[fold, : F.shape[1]] += (F.T @ gram @ F).diagonal() * variances
    estimate = estimate_ratio(observed[folds], predicted[folds])
    # Each pair of folds enters the terms of both, which doubles the variance under the null.
    margins = np.sqrt(2) * (estimate.statistic - estimate.low)
    statistics = np.asarray(estimate.statistic)
    return np.nan_to_num(statistics), statistics - margins


def _calibrate_decoder(
    sums: ValueSums,
    regressions: dict[int, _Regression],
    functions: Float[np.ndarray, "knot axis"],
) -> tuple[Float[np.ndarray, "axis axis"], Float[np.ndarray, "knot axis"]]:
    """Return the whitening matrix of the scores `Fᵀ·R·P·x`, and their mean at each knot.

    Both come from held-out rows, because training rows overstate the separation of the labels.
    """
    gram, products, second_moments = np.zeros((3, len(functions), len(functions)))
    total_count = sums.counts[list(regressions)].sum()
    for fold, train in regressions.items():
        scale = total_count / train.row_count  # `R` is proportional to the row count
        test_gram, test_products = train.compute_test_products(fold)
        test_moments = sums.compute_moments([fold], train.center).second_moments
        gram += test_gram
        products += scale * test_products
        second_moments += scale**2 * train.filters @ test_moments @ train.filters.T
    cross_products = functions.T @ products @ functions
    slopes = pinvh(functions.T @ gram @ functions) @ cross_products
    score_moments = functions.T @ second_moments @ functions
    residual_moments = score_moments - cross_products.T @ slopes
    floor = _MIN_VARIANCE_RATIO * np.trace(score_moments) * np.eye(len(slopes))
    whitening = compute_whitening_matrix((residual_moments + floor) / total_count)
    return whitening, functions @ slopes @ whitening
