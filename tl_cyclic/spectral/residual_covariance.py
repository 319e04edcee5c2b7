"""The held-out error and the power of any function of the value, from two matrices.

With a fixed penalty, ridge is linear in its target. One matrix `Q`, from the held-out residuals of
the values' indicator columns, therefore gives the squared error `φᵀQφ` of any target `φ`: another
period, a permuted one, or one with known components removed. No frequency needs a separate fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from .band import Frequencies

PerPlane = Float[np.ndarray, " plane"]
Planes = Float[np.ndarray, "value 2 plane"]
QuadraticForms = Float[np.ndarray, "3 plane"]  # the entries cos·cos, cos·sin and sin·sin
ValueMatrix = Float[np.ndarray, "value value"]
Basis = Float[np.ndarray, "value direction"]

_CHUNK_ELEMENTS = 2**18
_RANK_TOLERANCE = 1e-6  # a plane whose minor axis has less of its variance is a line


def build_planes(values: Float[np.ndarray, " value"], frequencies: Frequencies) -> Planes:
    """Build the cosine and sine of each value at each frequency."""
    angles = 2 * np.pi * np.outer(values - values[0], frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _compute_forms(left: np.ndarray, right: np.ndarray) -> QuadraticForms:
    entries = [(0, 0), (0, 1), (1, 1)]
    return np.stack([np.einsum("vp,vp->p", left[:, i], right[:, j]) for i, j in entries])


def _left_multiply(matrix: np.ndarray, planes: Planes) -> np.ndarray:
    return (matrix @ planes.reshape(len(planes), -1)).reshape(len(matrix), *planes.shape[1:])


def _compute_rayleigh_quotients(
    numerator: QuadraticForms, denominator: QuadraticForms
) -> tuple[PerPlane, PerPlane, np.ndarray]:
    """Return the mean and the maximum generalized eigenvalue of two forms, and each plane's rank.

    The forms are the symmetric matrices `[[a, b], [b, c]]` and `[[x, y], [y, z]]`.
    """
    a, b, c = numerator
    x, y, z = denominator
    determinant = x * z - y * y
    trace = (x + z).clip(min=_RANK_TOLERANCE)
    is_plane = determinant > _RANK_TOLERANCE * trace**2
    determinant = np.where(is_plane, determinant, 1)
    mean = np.where(is_plane, (a * z + c * x - 2 * b * y) / (2 * determinant), (a + c) / trace)
    discriminant = np.where(is_plane, mean**2 - (a * c - b * b) / determinant, 0)
    return mean, mean + np.sqrt(discriminant.clip(min=0)), 1 + is_plane


@dataclass(frozen=True, eq=False)
class ResidualVariance:
    """The probe's relative error on the part of each plane that is outside a basis.

    Attributes:
        mean: The mean error over the plane's phases.
        worst: The error at the worst phase. A circle is decodable at all phases, a sawtooth at one.
        unique_fraction: The fraction of the plane's variance that is outside the basis.
        rank: 2, or 1 if the plane degenerates to a line, as period 2 does on integers.
    """

    mean: PerPlane
    worst: PerPlane
    unique_fraction: PerPlane
    rank: PerPlane


@dataclass(frozen=True, eq=False)
class ResidualCovariance:
    """One layer's held-out error and power, for any function of the value.

    Attributes:
        values: The distinct values.
        counts: The number of scored rows with each value.
        Q: The Gram matrix of the residuals of the values' indicator columns, on those rows.
        G: The Gram matrix of the values' mean activations.
    """

    values: Float[np.ndarray, " value"]
    counts: Float[np.ndarray, " value"]
    Q: ValueMatrix
    G: ValueMatrix

    def build_basis(self, frequencies: Frequencies, include_trend: bool = True) -> Basis:
        """Build a centered basis of the trend and some planes, orthonormal under `counts`."""
        columns = build_planes(self.values, frequencies).reshape(len(self.values), -1)
        if include_trend:
            columns = np.column_stack([self.values / np.ptp(self.values), columns])
        columns = self._center(columns)
        if not columns.size:
            return columns
        weighted = np.sqrt(self.counts)[:, None] * columns
        _, singular_values, axes = np.linalg.svd(weighted, full_matrices=False)
        is_nonzero = singular_values > 1e-6 * singular_values[0]
        return columns @ (axes[is_nonzero].T / singular_values[is_nonzero])

    def _center(self, targets: np.ndarray) -> np.ndarray:
        return targets - np.tensordot(self.counts / self.counts.sum(), targets, 1)

    def _compute_variances(self, planes: Planes) -> QuadraticForms:
        return _compute_forms(self.counts[:, None, None] * planes, planes)

    def _map_planes(
        self, function: Callable[[Planes], np.ndarray], frequencies: Frequencies
    ) -> np.ndarray:
        """Apply `function` to the centered planes of `frequencies`, one chunk at a time."""
        chunk_count = 1 + len(frequencies) * len(self.values) // _CHUNK_ELEMENTS
        chunks = np.array_split(frequencies, chunk_count)
        return np.hstack(
            [function(self._center(build_planes(self.values, chunk))) for chunk in chunks]
        )

    def compute_residuals(
        self, frequencies: Frequencies, basis: Basis | None = None
    ) -> ResidualVariance:
        """Compute each frequency's error, conditional on a `basis` from `build_basis`.

        The probe may add to each target the combination of `basis` that minimizes its error. An
        encoded plane therefore has a low error, and one that only overlaps the basis does not.
        """
        return ResidualVariance(
            *self._map_planes(lambda planes: self._compute_statistics(planes, basis), frequencies)
        )

    def compute_plane_residuals(self, planes: Planes, basis: Basis) -> ResidualVariance:
        """Compute the errors of arbitrary `planes`, as `compute_residuals` does."""
        return ResidualVariance(*self._compute_statistics(self._center(planes), basis))

    def _compute_statistics(self, planes: Planes, basis: Basis | None) -> np.ndarray:
        """Stack the fields of `ResidualVariance` for centered `planes`."""
        errors = _compute_forms(planes, _left_multiply(self.Q, planes))
        variances = self._compute_variances(planes)
        total_variance = variances[0] + variances[2]
        if basis is not None and basis.size:
            overlaps = _left_multiply(basis.T * self.counts, planes)
            basis_errors = basis.T @ self.Q
            cross_errors = _left_multiply(basis_errors, planes)
            inverse = np.linalg.inv(basis_errors @ basis + 1e-12 * np.eye(basis.shape[1]))
            errors = errors - _compute_forms(cross_errors, _left_multiply(inverse, cross_errors))
            variances = variances - _compute_forms(overlaps, overlaps)
        mean, worst, rank = _compute_rayleigh_quotients(errors, variances)
        unique_variance = variances[0] + variances[2]
        is_unique = unique_variance > _RANK_TOLERANCE * self.counts.sum()
        fraction = np.where(is_unique, unique_variance / total_variance.clip(min=1e-300), 0)
        return np.stack([*np.where(is_unique, [mean, worst], 1).clip(min=1e-12), fraction, rank])

    def compute_power(self, frequencies: Frequencies) -> PerPlane:
        """Compute the fraction of the between-value variance that each plane explains."""
        counts = self.counts
        total = counts @ self.G.diagonal() - counts @ self.G @ counts / counts.sum()
        if not total > 0:
            return 0 * frequencies

        def compute_explained_variance(planes: Planes) -> PerPlane:
            weighted = counts[:, None, None] * planes
            forms = _compute_forms(weighted, _left_multiply(self.G, weighted))
            mean, _, rank = _compute_rayleigh_quotients(forms, self._compute_variances(planes))
            return mean * rank

        return (self._map_planes(compute_explained_variance, frequencies) / total).clip(0, 1)

    def compute_partial_scores(
        self, frequencies: Frequencies, basis: Basis
    ) -> Float[np.ndarray, "2 plane"]:
        """Compute each plane's baseline R² from `basis` alone, and the R² of its remainder."""

        def score_planes(planes: Planes) -> np.ndarray:
            projected = _left_multiply(basis, _left_multiply(basis.T * self.counts, planes))
            remainder = planes - projected
            total_variance, projected_variance, remainder_variance = (
                self._compute_variances(part)[::2].sum(axis=0)
                for part in (planes, projected, remainder)
            )
            projected_error, remainder_error = (
                _compute_forms(part, _left_multiply(self.Q, part))[::2].sum(axis=0)
                for part in (projected, remainder)
            )
            explained = (projected_variance - projected_error).clip(min=0)
            baseline_r2 = explained / total_variance.clip(min=1e-300)
            partial_r2 = 1 - remainder_error / remainder_variance.clip(min=1e-300)
            has_remainder = remainder_variance > _RANK_TOLERANCE * self.counts.sum()
            return np.stack([baseline_r2, np.where(has_remainder, partial_r2, 0)])

        return self._map_planes(score_planes, frequencies)

    @cached_property
    def _error_spectrum(self) -> tuple[Float[np.ndarray, " direction"], Basis]:
        """The descending relative errors, and axes such that `Q` is `axes · errors · axesᵀ`."""
        is_observed = self.counts > 0
        roots = np.sqrt(self.counts[is_observed])
        relative = self.Q[np.ix_(is_observed, is_observed)] / np.outer(roots, roots)
        eigenvectors, errors, _ = np.linalg.svd(relative, hermitian=True)
        axes = np.zeros((len(self.values), len(errors)))
        axes[is_observed] = roots[:, None] * eigenvectors
        return errors, axes

    def clip_errors(self) -> ResidualCovariance:
        """Return the covariance of a probe that predicts the mean wherever that has less error.

        A penalty that suits the encoded targets overfits the others, whose errors then exceed 1 by
        amounts that depend on the noise and not on the encoding.
        """
        errors, axes = self._error_spectrum
        return replace(self, Q=(axes * errors.clip(max=1)) @ axes.T)

    def compute_lookup_r2(self, n_periods: int) -> float:
        """Compute the R² of an arbitrary function of the value, without the best directions."""
        errors, _ = self._error_spectrum
        # A constant, a trend, the periods, and one undetected period.
        n_excluded = 2 * n_periods + 4
        return float(1 - errors[: max(len(errors) - n_excluded, 1)].mean())
