"""Estimate the labels' mean activations, and the subspace that contains them."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.spatial.distance import pdist

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    as_groups,
    find_massive_activations,
    get_unique_indices,
    to_numpy,
)
from tl_cyclic.probes import compute_group_means, compute_principal_components

type Codes = Int[np.ndarray, " row"]  # 0, 1, …, each of which occurs
type Rows = Float[np.ndarray, "row width"]
type Centroids = Float[np.ndarray, "label width"]

_RANK_TOLERANCE = 1e-11  # an eigenvalue below this fraction of its scale is rounding error
_COINCIDENCE_TOLERANCE = 1e-6  # relative to the largest centroid's norm: float32 rounding error


def find_excluded_rows(X: Rows, labels: Codes, copy_ids: Codes) -> Bool[np.ndarray, " row"]:
    """Mark the massive rows, except those of a label that would be left with no centroid.

    Rows that share an entry of `copy_ids` count once, and are marked together.
    """
    distinct_rows = get_unique_indices(copy_ids)
    is_massive = find_massive_activations(X[distinct_rows], labels[distinct_rows])[copy_ids]
    return is_massive & np.isin(labels, labels[~is_massive])


def encode_groups(groups: ArrayLike | None, row_count: int) -> Int[np.ndarray, "row factor"]:
    """Convert each column of `groups` to integer codes. None gives no columns."""
    codes = np.empty((row_count, 0), dtype=int)
    if groups is None:
        return codes
    table = pd.DataFrame(np.asarray(to_numpy(groups), dtype=object))
    return np.column_stack([codes, *(as_groups(table[name], row_count) for name in table)])


def fit_centroids(
    X: Rows, labels: Codes, groups: Int[np.ndarray, "row factor"]
) -> tuple[Centroids, float]:
    """Return the label means of a sample balanced over `groups`, and the mean squared residual.

    A cell is one combination of a label and groups. The cell means are fitted, with equal weights,
    as a label's effect plus an effect for each group. The groups' effects have the minimum norm
    that fits, so a group that the label determines changes nothing.
    """
    if groups.shape[1]:
        keys, cells = np.unique(np.column_stack([labels, groups]), axis=0, return_inverse=True)
        centroids, fitted = _fit_additive_model(compute_group_means(X, cells), keys)
    else:
        cells = labels
        centroids = fitted = compute_group_means(X, labels)
    residuals = fitted[cells]
    residuals -= X
    return centroids, float(np.vdot(residuals, residuals) / len(X))


def _fit_additive_model(
    cell_means: Float[np.ndarray, "cell width"], keys: Int[np.ndarray, "cell 1+factor"]
) -> tuple[Centroids, Float[np.ndarray, "cell width"]]:
    """Return the centroids and the fitted cell means. The first column of `keys` is the label.

    The factor with the most levels is absorbed: its normal equations are diagonal, so they are
    eliminated, and the dense system (the Schur complement) does not grow with its level count.
    """
    label_design, *factors = (_build_indicators(column) for column in keys.T)
    *other_factors, absorbed = sorted(factors, key=lambda factor: factor.shape[1])
    design = sparse.hstack([label_design, *other_factors], format="csr")
    label_count = label_design.shape[1]
    grand_mean = cell_means.mean(axis=0)
    targets = cell_means - grand_mean

    inverse_counts = sparse.diags_array(1 / absorbed.sum(axis=0))
    cross_counts = absorbed.T @ design
    design_means = inverse_counts @ cross_counts
    target_means = inverse_counts @ (absorbed.T @ targets)
    gram = (design.T @ design).toarray()
    eigenvalues, eigenvectors = np.linalg.eigh(gram - cross_counts.T @ design_means)
    is_identified = eigenvalues > _RANK_TOLERANCE * gram.max()
    basis = eigenvectors[:, is_identified]
    moments = design.T @ targets - cross_counts.T @ target_means
    coefficients = basis / eigenvalues[is_identified] @ (basis.T @ moments)

    # Move within the null space, which leaves the fit unchanged, to the minimum-norm group effects.
    null_space = eigenvectors[:, ~is_identified]
    is_group_effect = sparse.diags_array((np.arange(len(gram)) >= label_count).astype(float))
    hessian = is_group_effect + design_means.T @ design_means
    gradient = hessian @ coefficients - design_means.T @ target_means
    step = np.linalg.solve(null_space.T @ (hessian @ null_space), null_space.T @ gradient)
    coefficients -= null_space @ step

    fitted = design @ coefficients + absorbed @ (target_means - design_means @ coefficients)
    label_effects = coefficients[:label_count]
    mean_group_effect = fitted.mean(axis=0) - label_design.mean(axis=0) @ label_effects
    fitted += grand_mean
    return grand_mean + mean_group_effect + label_effects, fitted


def _build_indicators(keys: Int[np.ndarray, " cell"]) -> sparse.csr_array:
    """Return a sparse one-hot matrix with a column for each distinct key, in ascending order."""
    codes = np.unique(keys, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def fit_components(
    X: Rows, labels: Codes, centroids: Centroids, component_count: int
) -> Float[np.ndarray, "component width"]:
    """Return orthonormal directions: the centroids' principal components, and then the rows'.

    Only a `component_count` above the centroids' rank takes any from the rows. Those are the
    principal components outside the centroids' span, with every label weighted equally.
    """
    components = compute_principal_components(centroids)[0][:component_count]
    if len(components) == component_count:
        return components
    weights = 1 / np.bincount(labels)[labels]
    residuals = X - np.average(X, axis=0, weights=weights)
    total_variance = weights @ np.einsum("rw,rw->r", residuals, residuals)
    residuals -= residuals @ components.T @ components
    extra = compute_principal_components(residuals, weights)[0][: component_count - len(components)]
    variances = weights @ np.square(residuals @ extra.T)
    return np.vstack([components, extra[variances > _RANK_TOLERANCE * total_variance]])


def estimate_centroid_error(
    residual_variance: float, distinct_labels: Int[np.ndarray, " distinct"]
) -> float:
    """Return a centroid's mean squared sampling error, from the labels of the distinct rows."""
    counts = np.bincount(distinct_labels)
    degrees_of_freedom = max(int(counts.sum()) - len(counts), 1)
    return float(residual_variance * counts.sum() / degrees_of_freedom * np.mean(1 / counts))


def check_centroids_distinct(centered: Centroids, classes: np.ndarray, max_norm: float) -> None:
    """Raise if two centroids are equal to within rounding error."""
    distances = pdist(centered)
    if distances.min() <= _COINCIDENCE_TOLERANCE * max_norm:
        pairs = np.transpose(np.triu_indices(len(classes), 1))
        first, second = classes[pairs[distances.argmin()]]
        raise InvalidValueError(
            f"The centroids of {first} and {second} coincide, so no curve can separate them. "
            "X does not encode the label: try another layer or token."
        )
