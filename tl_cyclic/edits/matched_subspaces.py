"""Sample random subspaces that hold as much variance as a given one, as controls for its removal.

A uniformly random subspace holds almost none of the variance, so removing it controls for nothing.
"""

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq

NumpyBasis = Float[np.ndarray, "width rank"]

_MAX_EXPONENT = 8.0
_RANK_TOLERANCE = 1e-6  # relative to the norm of the centered activations


def sample_matched_bases(
    activations: Float[np.ndarray, "row width"] | None,
    basis: NumpyBasis,
    count: int,
    rng: np.random.Generator,
    *,
    covariance: Float[np.ndarray, "width width"] | None = None,
    is_centered: bool = False,
) -> list[NumpyBasis]:
    """Sample orthonormal bases that are orthogonal to `basis`, and hold the same variance.

    Each has the rank of `basis`, unless that is too small to hold the variance. If `basis` holds
    over half of the variance, each spans all the rest.

    Args:
        activations: The rows on which the variance is measured, or None to pass `covariance`.
        basis: An orthonormal basis.
        count: The number of bases.
        rng: The source of randomness.
        covariance: The second moments of the rows about their center.
        is_centered: Whether the center of `activations` is zero, rather than their mean.
    """
    if activations is not None:
        centered = activations - (0 if is_centered else activations.mean(axis=0, dtype=np.float64))
        coordinates = centered @ basis
        remainder = centered - coordinates @ basis.T
        _, singular_values, components = np.linalg.svd(remainder, full_matrices=False)
        variances = singular_values**2
        target_variance = np.square(coordinates).sum()
    else:
        assert covariance is not None
        remainder = covariance - basis @ (basis.T @ covariance)
        variances, eigenvectors = np.linalg.eigh(remainder - remainder @ basis @ basis.T)
        variances = variances[::-1]
        components = eigenvectors.T[::-1]
        target_variance = np.trace(basis.T @ covariance @ basis)
    is_nonzero = variances > _RANK_TOLERANCE**2 * (variances.sum() + target_variance)
    variances = variances[is_nonzero]
    components = components[is_nonzero]
    min_rank = np.searchsorted(variances.cumsum(), target_variance) + 1
    rank = max(basis.shape[1], int(min_rank))
    return [
        components.T @ _sample_weights(variances, rank, target_variance, rng) for _ in range(count)
    ]


def _sample_weights(
    variances: Float[np.ndarray, " component"],
    rank: int,
    target_variance: float,
    rng: np.random.Generator,
) -> Float[np.ndarray, "component rank"]:
    """Sample orthonormal columns, tilted toward large or small components to match the variance."""
    if rank >= len(variances):
        return np.eye(len(variances))
    noise = rng.standard_normal((len(variances), rank))
    log_variances = np.log(variances / variances[0])[:, None]

    def build_weights(exponent: float) -> np.ndarray:
        return np.linalg.qr(noise * np.exp(exponent * log_variances)).Q

    def compute_excess(exponent: float) -> float:
        return variances @ np.square(build_weights(exponent)).sum(axis=1) - target_variance

    if compute_excess(_MAX_EXPONENT) <= 0:
        return _sample_weights(variances, rank + 1 + rank // 8, target_variance, rng)
    if compute_excess(-_MAX_EXPONENT) >= 0:
        return build_weights(-_MAX_EXPONENT)
    return build_weights(brentq(compute_excess, -_MAX_EXPONENT, _MAX_EXPONENT, xtol=1e-4))
