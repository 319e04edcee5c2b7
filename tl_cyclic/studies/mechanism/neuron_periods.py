"""Fit a Fourier probe to a subspace's variable, and assign its periods to neurons."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic.probes import FourierProbe, compute_chance_score, compute_unique_plane_fractions
from tl_cyclic.spectral import MAX_VALUES
from tl_cyclic.studies.subspaces import Subspace
from tl_cyclic.studies.targets import (
    get_fallback_periods,
    group_duplicate_prompts,
    scan_periods,
    select_readable_periods,
    select_usable_periods,
)

PLANE_P_VALUE = 1e-6  # far stricter than one neuron needs, because trained weights are not random


def get_variable_column(subspace: Subspace) -> str:
    """Return the name of the task's column that holds the subspace's variable."""
    if subspace.variable == "answer" and "total" in subspace.train.table:
        return "total"
    return subspace.variable


def fit_subspace_probe(subspace: Subspace, seed: int) -> FourierProbe | None:
    """Fit a probe of the subspace's variable at the periods that a sweep detects, if any."""
    task = subspace.train
    values = task.table[get_variable_column(subspace)]
    if not pd.api.types.is_numeric_dtype(values) or not 1 < values.nunique() <= MAX_VALUES:
        return None
    # A period is not identifiable from values that span one cycle, so use the cycle's harmonics.
    spans_one_cycle = task.cycle is not None and values.nunique() <= task.cycle.period
    fallback_periods = get_fallback_periods(task, [0])[:-1] if spans_one_cycle else []
    spectrum = scan_periods(subspace.activations, values, task, fallback_periods, seed)
    periods = select_usable_periods(spectrum, 0)
    if not periods:
        periods = select_readable_periods(spectrum, 0, fallback_periods)
    if not periods:
        return None
    groups = group_duplicate_prompts(task)
    return FourierProbe(periods).fit(subspace.activations, values, groups=groups)


def assign_periods(
    output_weights: Float[np.ndarray, "neuron width"],
    planes: Float[np.ndarray, "neuron period 2"],
    probe: FourierProbe,
) -> pd.DataFrame:
    """Return each neuron's `period`, `residue` and `share`: see `NeuronSet.table`."""
    fractions = compute_unique_plane_fractions(output_weights, probe)
    period_indices = fractions.argmax(axis=1)
    periods = probe.features_.periods[period_indices]
    cos, sin = planes[np.arange(len(periods)), period_indices].T
    residues = (np.arctan2(sin, cos) / (2 * np.pi) * periods).round(2) % periods
    shares = fractions.max(axis=1)
    is_periodic = shares > compute_chance_score(2, len(probe.mean_), PLANE_P_VALUE) ** 2
    table = pd.DataFrame({"period": periods, "residue": residues})
    return table.where(pd.Series(is_periodic), axis=0).assign(share=shares)
