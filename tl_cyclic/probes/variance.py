"""Variance of activations along principal components and between groups of rows."""

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import as_activations, as_groups, find_massive_activations, to_numpy

from .design import DesignMatrix
from .factorization import factorize_ridge

ActivationRows = Float[np.ndarray, "row width"]
Codes = Int[np.ndarray, " row"]  # 0, 1, …, each of which occurs


def compute_principal_components(
    X: ActivationRows, weights: Float[np.ndarray, " row"] | None = None
) -> tuple[Float[np.ndarray, "component width"], Float[np.ndarray, " component"]]:
    """Compute the unit principal directions and their variance fractions, largest first."""
    factorization = factorize_ridge(DesignMatrix(X, len(X), weights), np.arange(len(X)))
    order = np.flatnonzero(factorization.s > 1e-12 * factorization.s[-1])[::-1]
    directions = factorization.compute_coefficients(np.eye(len(factorization.s))[:, order])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return directions, factorization.s[order] / factorization.s[order].sum()


def compute_group_means(X: ActivationRows, codes: Codes) -> Float[np.ndarray, "group width"]:
    """Compute the mean row of each group."""
    weights = 1 / np.bincount(codes)[codes]
    return csr_array((weights, (codes, np.arange(len(codes))))) @ X


def variance_explained(activations: ArrayLike, groups: ArrayLike) -> float:
    """Return the fraction of the activations' variance that lies between the groups' means.

    The fraction is 1 if the group determines the activation, and 0 if all group means are equal.
    It is measured in sample, so many small groups explain a large fraction by chance. Rows with
    massive activations are excluded, as they are from every fit.

    Args:
        activations: One layer's activations, of shape `[row, width]`.
        groups: A label of any type for each row, such as its answer or its template.

    Example:
        >>> X = np.array([[0.0], [2.0], [4.0], [6.0]])
        >>> round(tc.probes.variance_explained(X, ["a", "a", "b", "b"]), 2)
        0.8
    """
    codes = as_groups(groups, len(to_numpy(groups)))
    X = as_activations(activations, len(codes))
    is_included = ~find_massive_activations(X, codes)
    X = X[is_included].astype(np.float64)
    codes = np.unique(codes[is_included], return_inverse=True)[1]
    if not np.ptp(X, axis=0).any():
        raise InvalidValueError("The activations are constant: there is no variance to explain.")
    residuals = X - compute_group_means(X, codes)[codes]
    return float(1 - np.square(residuals).sum() / (len(X) * X.var(0).sum()))
