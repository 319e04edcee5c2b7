"""Measure the regularity of a ring of centroids, and the difference between two rings."""

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import cosine_similarity

from tl_cyclic.provenance import ActivationLocation, Provenance
from tl_cyclic.sites import SITES

from .curve import Points
from .order_statistics import OrderStatistics

_RESIDUAL_BASIS_SITES = SITES.keys() - {"heads", "neurons"}


def measure_shape(centered: Points, closed: bool, statistics: OrderStatistics) -> pd.Series:
    """Return the measures of `CyclicManifold.shape` for the `centered` centroids."""
    label_count = len(centered)
    edge_lengths = np.linalg.norm(centered - np.roll(centered, -1, axis=0), axis=1)
    if not closed:
        edge_lengths = edge_lengths[:-1]
    regular_edge_length = 2 * np.linalg.norm(centered, axis=1).mean() * np.sin(np.pi / label_count)
    first, second = np.triu_indices(label_count, k=1)
    cosines = cosine_similarity(centered)[first, second]
    regular_cosines = np.cos(2 * np.pi * (first - second) / label_count).round(12)
    measures = {
        "circularity": compute_correlation(cosines, regular_cosines),
        "smallest_gap": edge_lengths.min() / regular_edge_length,
        "gap_variation": edge_lengths.std() / edge_lengths.mean(),
        **statistics.fits,
        "order_p_value": statistics.p_value,
    }
    return pd.Series(measures)


def compare_shapes(
    reference: Points, other: Points, plane: Float[np.ndarray, "axis width"] | None
) -> pd.Series:
    """Return the measures of `CyclicManifold.compare` for two sets of centered centroids.

    Coordinates in `plane`, the principal plane of `reference`, are treated as complex numbers.
    Without a `plane`, only the measures that need no common basis are returned.
    """
    radius = np.linalg.norm(other) / np.linalg.norm(reference)
    shape = compute_correlation(pdist(reference), pdist(other))
    if plane is None:
        return pd.Series({"radius": radius, "shape": shape})
    complex_basis = [1, 1j][: len(plane)]
    reference_z = (reference @ plane.T) @ complex_basis
    other_z = (other @ plane.T) @ complex_basis
    orientation = 1 if np.vdot(reference_z, np.roll(reference_z, -1)).imag >= 0 else -1
    rotation = np.vdot(reference_z, other_z)
    reflection = reference_z @ other_z
    measures = {
        "radius": radius,
        "radius_in_plane": np.linalg.norm(other_z) / np.linalg.norm(reference_z),
        "turn": orientation * np.degrees(np.angle(rotation)),
        "shape": shape,
        "is_mirrored": bool(abs(reflection) > abs(rotation) * (1 + 1e-9)),
    }
    return pd.Series(measures)


def describe_basis_mismatch(first: Provenance, second: Provenance) -> str | None:
    """Return why two provenances have unrelated bases, or None if they are not known to."""
    pairs = [(one, other) for one in first.locations for other in second.locations]
    if not pairs or any(_may_share_basis(*pair) for pair in pairs):
        return None
    one, other = pairs[0]
    return f"they come from different models or sites: {one.describe()}; and {other.describe()}"


def _may_share_basis(first: ActivationLocation, second: ActivationLocation) -> bool:
    """Return whether both are in one model's residual stream, or at one site of one layer."""
    # Weight processing does not rotate the basis.
    source = replace(first.source, centred=second.source.centred, folded=second.source.folded)
    if source.describe_differences(second.source):
        return False
    sites = {first.source.site, second.source.site} - {None}
    layers = {first.layer, second.layer} - {None}
    return sites <= _RESIDUAL_BASIS_SITES or (len(sites) == 1 and len(layers) <= 1)


def compute_correlation(
    first: Float[np.ndarray, " pair"], second: Float[np.ndarray, " pair"]
) -> float:
    """Return the Pearson correlation, or NaN if either input is constant."""
    is_defined = np.ptp(first) > 0 and np.ptp(second) > 0
    return float(np.corrcoef(first, second)[0, 1]) if is_defined else np.nan
