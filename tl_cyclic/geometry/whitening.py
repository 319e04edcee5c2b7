"""Coordinates in which the nearest point of a curve is the most likely one.

Under noise of covariance `Σ`, the likeliest point of a curve minimizes the Mahalanobis distance.
If the rows of `A` span the curve, that distance depends on the point only through the coordinates
`(AΣ⁻¹Aᵀ)^(-1/2)·AΣ⁻¹·x`, whose noise is isotropic. So `[axis, width]` filters replace `Σ`.
"""

import numpy as np
from jaxtyping import Float

type Directions = Float[np.ndarray, "axis width"]

RANK_TOLERANCE = 1e-10  # an eigenvalue below this fraction of the largest is rounding error


def fit_filters(
    axes: Directions, residuals: Float[np.ndarray, "row width"], degrees_of_freedom: int
) -> Directions:
    """Return the filters of the orthonormal `axes`, under the shrunk covariance of `residuals`.

    The isotropic target's weight is the oracle approximation of Chen et al. 2010 (arXiv 0907.4698).
    That assumes independent rows, but new templates vary in directions that few rows do not reveal.
    So the target counts as at least `width` rows, up to half of the total. The linear system has
    the size of the smaller dimension of `residuals`.
    """
    row_count, width = residuals.shape
    gram = residuals @ residuals.T if row_count < width else residuals.T @ residuals
    trace = np.trace(gram)
    if trace == 0 or degrees_of_freedom < 1:
        return axes
    gram /= trace
    concentration = np.vdot(gram, gram)
    anisotropy = (degrees_of_freedom + 1) * (concentration - 1 / width)
    if anisotropy <= concentration + 1:
        return axes
    weight = max((concentration + 1) / anisotropy, min(width / (width + degrees_of_freedom), 1 / 2))
    # Σ is proportional to `residualsᵀ·residuals / trace + shrinkage·I`.
    gram[np.diag_indices_from(gram)] += weight / (1 - weight) / width
    if row_count < width:  # the Woodbury identity
        filters = axes - np.linalg.solve(gram, residuals @ axes.T).T @ residuals / trace
    else:
        filters = np.linalg.solve(gram, axes.T).T
    filters = compute_whitening_matrix(filters @ axes.T) @ filters
    return filters / np.linalg.norm(filters @ axes.T, ord=2)


def compute_whitening_matrix(
    covariance: Float[np.ndarray, "axis axis"],
) -> Float[np.ndarray, "axis axis"]:
    """Return the inverse square root of `covariance`, with a floor on its eigenvalues."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    floor = RANK_TOLERANCE * np.abs(eigenvalues).max() or 1.0
    return eigenvectors / np.sqrt(eigenvalues.clip(floor)) @ eigenvectors.T
