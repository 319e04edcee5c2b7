"""Measure the loss with a curve's subspace ablated, beside variance-matched controls."""

import numpy as np
import pandas as pd
import torch

from tl_cyclic.activations import compute_loss
from tl_cyclic.edits import Intervention, Project, Site
from tl_cyclic.geometry import CurveProbe, ValueSums
from tl_cyclic.models import Model
from tl_cyclic.stats import estimate_mean
from tl_cyclic.tasks import TokenTable

from .config import TextConfig
from .samples import RowMask, shuffle_windows

ABLATION = "ablation"
TARGETS = "targets"
OTHERS = "others"
LOSS_COLUMNS = (
    *("tokens", "edit", "rank", "variance", "rows", "documents", "clean_loss"),
    *("increase", "low", "high", "excess_low", "excess_high"),
)

_MASSIVE_DISTANCE_RATIO = 6  # relative to the root mean square distance of the fitted rows
_TOKENS_PER_OTHER_ROW = 6  # unembedding a row can cost as much as several blocks


def build_ablations(
    curve: CurveProbe, sums: ValueSums, config: TextConfig, seed: int
) -> dict[Project, float]:
    """Return the mean-ablation of `curve`, then its controls, each with its variance fraction."""
    moments = sums.compute_moments(np.arange(len(sums.counts)))
    covariance = moments.second_moments / moments.counts.sum()
    total_variance = float(np.trace(covariance))
    ablation = Project(
        torch.from_numpy(curve.components_[: config.max_rank].T.copy()),
        torch.from_numpy(moments.center),
        max_distance=_MASSIVE_DISTANCE_RATIO * total_variance**0.5,
        provenance=sums.provenance,
    )
    controls = ablation.sample_controls(
        count=config.control_count, seed=seed, mean=moments.center, covariance=covariance
    )
    bases = {edit: edit.basis.numpy() for edit in [ablation, *controls]}
    return {
        edit: float(np.trace(basis.T @ covariance @ basis)) / total_variance
        for edit, basis in bases.items()
    }


def measure_losses(
    model: Model,
    tokens: TokenTable,
    is_edited: RowMask,
    is_target: RowMask,
    ablations: dict[Project, float],
    layer: int,
    site: Site,
    config: TextConfig,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return `TextStudy.losses`, for a sample of the held-out `tokens`."""
    order = shuffle_windows(tokens, rng)
    required_targets = np.flatnonzero(is_target[order])[: config.min_target_count]
    sample = order[: max(config.test_tokens, required_targets.max(initial=0) + 1)]
    sample = sample[tokens.table["next_token"].notna().to_numpy()[sample]]
    other_count = max(config.test_tokens // _TOKENS_PER_OTHER_ROW, config.min_target_count)
    others = rng.permutation(sample[~is_target[sample]])[:other_count]
    indices = np.append(sample[is_target[sample]], others)
    edited = tokens[is_edited]
    interventions = [Intervention(edit, layer, site=site, position=edited) for edit in ablations]
    clean, *losses = compute_loss(model, tokens[indices], [None, *interventions]).double().numpy()
    names = [ABLATION, *(f"control {number}" for number in range(1, len(ablations)))]
    records = []
    for subset, mask in {TARGETS: is_target[indices], OTHERS: ~is_target[indices]}.items():
        if not mask.any():
            continue
        documents = tokens.table["document"].iloc[indices[mask]]
        sizes = (len(documents), documents.nunique(), clean[mask].mean())
        for name, (edit, variance), loss in zip(names, ablations.items(), losses, strict=True):
            increase = estimate_mean((loss - clean)[mask], documents)
            excess = estimate_mean((losses[0] - loss)[mask], documents)
            bounds = (np.nan, np.nan) if name == ABLATION else (excess.low, excess.high)
            records.append((subset, name, edit.rank, variance, *sizes, *increase, *bounds))
    return pd.DataFrame(records, columns=LOSS_COLUMNS)
