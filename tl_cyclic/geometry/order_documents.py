"""Remove the similarity that two labels' centroids have from sharing documents."""

import numpy as np
import pandas as pd

from tl_cyclic.probes import compute_group_means

from .centroids import Centroids, Codes, Rows


def decorrelate_centroids(
    centroids: Centroids, X: Rows, labels: Codes, documents: Codes
) -> Centroids:
    """Return points whose distances do not depend on which labels occur in the same documents.

    The null distributions assume that the centroids' errors are independent. Rows of one document
    share an error, so labels that co-occur with their neighbors would form a ring. Each inner
    product of two centroids is therefore estimated from the pairs of rows in different documents.
    The mean correction is added back, because an error that all labels share changes no distance.
    """
    label_count = len(centroids)
    cells, keys = pd.factorize(documents * label_count + labels)
    cell_documents, cell_labels = np.divmod(keys, label_count)
    if len(np.unique(cell_documents)) == len(keys):  # no document has two labels
        return centroids
    center = centroids.mean(axis=0)
    weights = np.bincount(cells) / np.bincount(labels)[cell_labels]
    terms = weights[:, None] * (compute_group_means(X, cells) - center)
    shared_products, shared_weights = np.zeros((2, label_count, label_count))
    for indices in pd.Series(cell_labels).groupby(cell_documents).indices.values():
        pairs = np.ix_(cell_labels[indices], cell_labels[indices])
        shared_products[pairs] += terms[indices] @ terms[indices].T
        shared_weights[pairs] += np.outer(weights[indices], weights[indices])

    gram = (centroids - center) @ (centroids - center).T
    is_off_diagonal = ~np.eye(label_count, dtype=bool)
    has_pairs = is_off_diagonal & ~np.isclose(shared_weights, 1)
    unshared = np.divide(gram - shared_products, 1 - shared_weights, gram.copy(), where=has_pairs)
    corrections = (unshared - gram)[is_off_diagonal]
    gram[is_off_diagonal] += corrections - corrections.mean()
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors * np.sqrt(eigenvalues.clip(min=0))
