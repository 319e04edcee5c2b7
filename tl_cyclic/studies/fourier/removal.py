"""Remove a probe's planes from a task, beside random subspaces of equal variance."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.linalg import orth

from tl_cyclic.edits import HookSite, Intervention, Swap, sample_matched_bases
from tl_cyclic.probes import FourierProbe
from tl_cyclic.stats import estimate_mean
from tl_cyclic.studies.scoring import Trials
from tl_cyclic.tasks import Indices

from .steering_result import is_model_broken

REMOVAL_EDITS = ("none", "planes", "random planes")
_CONTROL_COUNT = 10


def build_removals(
    probe: FourierProbe,
    activations: Float[np.ndarray, "row width"],
    hook_site: HookSite,
    rng: np.random.Generator,
) -> tuple[list[Intervention | None], pd.DataFrame]:
    """Return no edit, the mean ablation of the readable planes and its controls, with a table.

    The mean and the variance are those of `activations`, which come from the edited task. The
    probe's own mean would also add the constant difference between the two tasks.
    """
    is_readable = probe.is_readable_[probe.features_.period_index]
    planes = orth(probe.patterns_[is_readable].T, rcond=1e-5)
    bases = [planes, *sample_matched_bases(activations, planes, _CONTROL_COUNT, rng)]
    mean = activations.mean(axis=0)
    interventions = [
        Intervention(
            Swap(basis.astype(np.float32), mean),
            hook_site.layer,
            site=hook_site.site,
            position=hook_site.position,
        )
        for basis in bases
    ]
    centered = activations - mean
    total_variance = max(np.square(centered).sum(), np.finfo(np.float32).tiny)
    removals = {
        "edit": np.repeat(REMOVAL_EDITS, [1, 1, _CONTROL_COUNT]),
        "rank": [0, *(basis.shape[1] for basis in bases)],
        "variance": [0, *(np.square(centered @ basis).sum() / total_variance for basis in bases)],
    }
    return [None, *interventions], pd.DataFrame(removals)


def tabulate_removals(removals: pd.DataFrame, trials: Trials, rows: Indices) -> pd.DataFrame:
    """Return `Transfer.removal`, from the table of `build_removals` and its trials on `rows`."""
    correct = trials.correct[:, rows].astype(float)
    scores = removals.assign(
        accuracy=correct.mean(axis=1),
        top1=trials.top1[:, rows].mean(axis=1),
        mass=trials.mass[:, rows].mean(axis=1),
    )
    table = scores.groupby("edit", sort=False, as_index=False).mean()
    low, high = np.transpose(list(map(_compute_interval, np.split(correct - correct[1], [1, 2]))))
    return table.assign(
        breaks_model=is_model_broken(table["mass"], table["mass"][0]),
        advantage_low=low,
        advantage_high=high,
        prompts=len(rows),
    )


def _compute_interval(scores: Float[np.ndarray, "subspace prompt"]) -> tuple[float, float]:
    """Return a 95% interval of the mean, adding the variances over prompts and over subspaces."""
    mean, _, prompt_high = estimate_mean(scores.mean(axis=0))
    subspace_margin = np.nan_to_num(estimate_mean(scores.mean(axis=1)).high - mean)
    margin = np.hypot(prompt_high - mean, subspace_margin)
    return max(mean - margin, -1), min(mean + margin, 1)
