"""The overlap of directions in activation space with a probe's Fourier planes."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.linalg import orth
from scipy.stats import beta

from tl_cyclic.errors import InvalidValueError

from .estimators import FourierProbe

MIN_POWER_FRACTION = 0.01  # a period with less of the power is treated as faint
Directions = Float[np.ndarray, "direction width"]


def _compute_plane_fractions(
    directions: Directions, probe: FourierProbe
) -> Float[np.ndarray, "direction period"]:
    """Compute the fraction of each direction's squared norm in each period's encoding plane."""
    period_index = probe.features_.period_index
    return np.column_stack(
        [
            _compute_span_fraction(directions, probe, period_index == i)
            for i in np.unique(period_index)
        ]
    )


def compute_unique_plane_fractions(
    directions: Directions, probe: FourierProbe
) -> Float[np.ndarray, "direction period"]:
    """Compute the plane fractions that no other period's plane accounts for.

    An unreadable period gets zero. A faint harmonic is often encoded in the plane of a strong
    period, and does not reduce that period's fraction.
    """
    period_index = probe.features_.period_index
    squared_norms = np.square(probe.patterns_).sum(axis=1)
    is_strong = (
        np.bincount(period_index, squared_norms)[period_index]
        >= MIN_POWER_FRACTION * squared_norms.sum()
    )
    fractions = [
        _compute_span_fraction(directions, probe, is_strong | (period_index == i))
        - _compute_span_fraction(directions, probe, is_strong & (period_index != i))
        for i in np.unique(period_index)
    ]
    return np.column_stack(fractions).clip(min=0) * probe.is_readable_


def _compute_span_fraction(
    directions: Directions, probe: FourierProbe, features: Bool[np.ndarray, " feature"]
) -> Float[np.ndarray, " direction"]:
    """Compute the fraction of each direction's squared norm in the span of some patterns."""
    if directions.shape[1] != len(probe.mean_):
        raise InvalidValueError(
            f"The probe was fitted on width {len(probe.mean_)}, not {directions.shape[1]}."
        )
    patterns = probe.patterns_[features].T
    span = orth(patterns, rcond=1e-5) if features.any() else patterns
    return np.square(directions @ span).sum(axis=1) / np.square(directions).sum(axis=1)


def compute_plane_overlap(
    basis: Float[np.ndarray, "width rank"], probe: FourierProbe
) -> pd.DataFrame:
    """Tabulate the overlap of `basis` with each period's plane. See `Subspace.overlap`."""
    width, rank = basis.shape
    fractions = _compute_plane_fractions(basis.T, probe)
    overlap = fractions.sum(axis=0) / probe.features_.varies.sum(axis=1)
    return pd.DataFrame(
        {"period": probe.features_.periods, "overlap": overlap, "chance": rank / width}
    )


def compute_plane_coordinates(
    directions: Directions, probe: FourierProbe
) -> Float[np.ndarray, "direction period 2"]:
    """Compute the cosine and sine that each direction encodes at each period."""
    return probe.features_.split_planes(directions @ np.linalg.pinv(probe.patterns_))


def compute_chance_score(rank: int, width: int, p_value: float) -> float:
    """Compute the `‖Rᵀw‖/‖w‖` that a random direction exceeds with probability `p_value`."""
    return float(np.sqrt(beta.isf(p_value, rank / 2, (width - rank) / 2))) if rank < width else 1.0
