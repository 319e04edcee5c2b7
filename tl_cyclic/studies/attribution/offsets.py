"""Each component's effect on a label's logit, by that label's offset from the start label."""

import warnings
from typing import cast

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.stats import false_discovery_control, ttest_1samp

from tl_cyclic.geometry import count_labels_between
from tl_cyclic.probes import compute_group_means
from tl_cyclic.tasks import Cycle, Indices, Task

COPIES = "copies it"
SUPPRESSES = "suppresses it"
MIN_RELATIVE_EFFECT = 0.1  # of the largest effect; a smaller one gets no role
ROLE_FDR = 0.05


def compute_offset_profiles(
    effects: Float[np.ndarray, "prompt component label"], task: Task
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the mean effects, `[component, offset]`, and each component's peak and role.

    A role requires an effect that is consistent across start labels. A component that maps each
    start to an unrelated label fails that test, however many prompts there are. The role must also
    hold for most of the task's offsets, or it would only reflect how often each one occurs.
    """
    cycle = cast(Cycle, task.cycle)
    n_labels = effects.shape[-1]
    start_indices = (task.table["start"].to_numpy() - cycle.origin) % n_labels
    profiles, table = _compute_profiles(effects, start_indices, cycle)
    task_offsets = task.table.get("offset", pd.Series(0, task.table.index)).fillna(0).to_numpy()
    if cycle.wraps:
        task_offsets = task_offsets % n_labels
    masks = [task_offsets == offset for offset in np.unique(task_offsets)]
    if len(masks) > 1:
        subtables = [
            _compute_profiles(effects[mask], start_indices[mask], cycle)[1] for mask in masks
        ]
        for column in ("promotion", "suppression"):
            agreement = np.mean([subtable[column] == table[column] for subtable in subtables], 0)
            table[column] = table[column].where(agreement > 0.5, "")
    role_pairs = zip(table.pop("promotion"), table.pop("suppression"), strict=True)
    return profiles, table.assign(role=[" and ".join(filter(None, pair)) for pair in role_pairs])


def _compute_profiles(
    effects: Float[np.ndarray, "prompt component label"], start_indices: Indices, cycle: Cycle
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the profiles, and a table of each one's peak, promotion role and suppression role."""
    n_labels = effects.shape[-1]
    starts, codes = np.unique(start_indices, return_inverse=True)
    means = compute_group_means(effects.reshape(len(effects), -1), codes)
    means = means.reshape(len(starts), -1, n_labels)
    means -= means.mean(axis=0)
    distances = count_labels_between(starts[:, None], np.arange(n_labels), n_labels, cycle.wraps)
    offsets = np.unique(distances)
    aligned = np.full((len(starts), means.shape[1], len(offsets)), np.nan)
    np.put_along_axis(aligned, offsets.searchsorted(distances)[:, None], means, axis=2)
    # If the cycle does not wrap, few starts have the largest offsets.
    is_common = np.isfinite(aligned[:, 0]).sum(axis=0) >= len(starts) / 2
    aligned = aligned[..., is_common]
    offsets = offsets[is_common]

    profiles = np.nanmean(aligned, axis=0)
    components = np.arange(len(profiles))
    peak_indices = profiles.argmax(axis=1)
    peak_offsets = offsets[peak_indices]
    peak_effects = profiles[components, peak_indices]
    zero_index = offsets.searchsorted(0)
    zero_effects = profiles[:, zero_index]
    min_effect = MIN_RELATIVE_EFFECT * np.abs(profiles).max()
    # A trough raises the other labels slightly, and a peak lowers them. On a smooth ring each
    # produces the other on the opposite side, so there only the larger of the two counts.
    min_ratios = np.where(np.abs(peak_offsets) >= max(n_labels // 2, 2), 1, 0.5)
    has_peak = peak_effects >= np.maximum(min_effect, -min_ratios * zero_effects)
    has_trough = profiles.argmin(axis=1) == zero_index
    has_trough &= -zero_effects > np.maximum(min_effect, min_ratios * peak_effects)
    is_promoter = _is_significant(aligned[:, components, peak_indices], has_peak, len(offsets))
    is_suppressor = _is_significant(-aligned[..., zero_index], has_trough, 1)
    promotions = [f"moves it by {offset:+}" if offset else COPIES for offset in peak_offsets]
    table = {
        "peak": peak_offsets,
        "peak_effect": peak_effects,
        "effect_at_0": zero_effects,
        "promotion": np.where(is_promoter, promotions, ""),
        "suppression": np.where(is_suppressor, SUPPRESSES, ""),
    }
    return pd.DataFrame(profiles, columns=offsets), pd.DataFrame(table)


def _is_significant(
    effects: Float[np.ndarray, "start component"],
    is_large: Bool[np.ndarray, " component"],
    n_comparisons: int,
) -> Bool[np.ndarray, " component"]:
    """Return whether each large effect is positive across start labels, by a one-sided t-test.

    The p-values get a Bonferroni correction for `n_comparisons`, and then false discovery rate
    control over all the components, small effects included.
    """
    p_values = np.ones(len(is_large))
    if is_large.any() and len(effects) > 2:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # effects with zero variance
            test = ttest_1samp(effects[:, is_large], 0, alternative="greater", nan_policy="omit")
        p_values[is_large] = np.fmin(n_comparisons * test.pvalue, 1)
    return false_discovery_control(p_values) <= ROLE_FDR
