"""Rank neurons by their effect on a subspace, and find the smallest set that the task needs."""

from collections.abc import Mapping
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from tl_cyclic.activations import Activations
from tl_cyclic.edits import Ablation, Intervention
from tl_cyclic.errors import NoNeuronsError
from tl_cyclic.models import Model, get_mlp_output_weights
from tl_cyclic.studies.scoring import StudyContext, compute_chance_accuracy, select_near_best
from tl_cyclic.studies.subspaces import Counterfactuals, Subspace
from tl_cyclic.tasks import Indices, Task

from .subspace_prompts import compute_accuracies

MAX_NEURONS = 512
_MAX_GREEDY_STEPS = 128
_MAX_LOGITS_PER_STEP = 2**22  # candidates × prompts × classes
_MIN_GREEDY_PROMPTS = 32
_MIN_SHARE = 1e-6
MIN_DROP_FRACTION = 0.9

NeuronsByLayer = Mapping[int, ArrayLike]


def rank_neurons(
    model: Model, subspace: Subspace, recorded: Activations, rows: Indices, threshold: float | None
) -> pd.DataFrame:
    """Return the candidate neurons in ablation order, or by layer those above `threshold`.

    Args:
        recorded: The neurons' activations on `rows` of `subspace.train`.
        threshold: The write score that a neuron must exceed, or None.
    """
    tables = []
    projections = []
    for layer in recorded:
        weights = get_mlp_output_weights(model, layer)
        projection = weights @ subspace.basis
        scores = (projection.norm(dim=1) / weights.norm(dim=1).clamp(min=1e-30)).double().numpy()
        projections.append(projection)
        tables.append(pd.DataFrame({"layer": layer, "neuron": range(len(scores)), "score": scores}))
    order, shares = _rank_by_effect(
        activations=torch.hstack(list(recorded.values())),
        output_weights=torch.cat(projections),
        coordinates=subspace.activations[rows] @ subspace.basis,
        classes=Counterfactuals(subspace.train.take(rows), subspace.variable).value_codes,
    )
    table = pd.concat(tables, ignore_index=True).assign(effect=shares)
    candidates = table.iloc[order] if threshold is None else table[table["score"] > threshold]
    if candidates.empty:
        condition = "" if threshold is None else f" with a score above threshold={threshold:.2f}"
        raise NoNeuronsError(
            f"No neuron writes to this subspace{condition}; the highest score is "
            f"{table['score'].max():.2f}."
        )
    return candidates.reset_index(drop=True)


def _rank_by_effect(
    activations: Float[Tensor, "prompt neuron"],
    output_weights: Float[Tensor, "neuron rank"],
    coordinates: Float[Tensor, "prompt rank"],
    classes: Indices,
) -> tuple[list[int], Float[np.ndarray, " neuron"]]:
    """Return the candidates' ablation order, and every neuron's direct share of the subspace.

    The candidates have the largest shares. Each greedy step removes the one that most lowers a
    linear classifier's probability of the true class, so the order covers all the classes.
    """
    centered = coordinates - coordinates.mean(dim=0)
    shares = ((activations.T @ centered) * output_weights).sum(dim=1) / centered.square().sum()
    n_candidates = min(MAX_NEURONS, len(shares) // 2, int((shares > _MIN_SHARE).sum()))
    remaining = shares.argsort(descending=True, stable=True)[:n_candidates]

    scale = centered.std()
    classifier = LogisticRegression(max_iter=500).fit((centered / scale).numpy(), classes)
    class_weights = coordinates.new_tensor(classifier.coef_.T) / scale
    logits = centered @ class_weights + coordinates.new_tensor(classifier.intercept_)
    if len(classifier.classes_) == 2:  # scikit-learn gives only the second class's logit
        class_weights = torch.hstack([0 * class_weights, class_weights])
        logits = torch.hstack([0 * logits, logits])

    logits_per_prompt = max(n_candidates * logits.shape[1], 1)
    n_prompts = max(_MAX_LOGITS_PER_STEP // logits_per_prompt, _MIN_GREEDY_PROMPTS)
    logits = logits[:n_prompts]
    expected = classifier.classes_.searchsorted(classes[:n_prompts])
    activations = activations[:n_prompts][:, remaining].T
    logit_effects = output_weights[remaining] @ class_weights
    order = []
    for _ in range(min(n_candidates, _MAX_GREEDY_STEPS)):
        ablated_logits = logits - activations[:, :, None] * logit_effects[:, None]
        probabilities = ablated_logits.softmax(dim=2)[:, range(len(expected)), expected]
        best = int(probabilities.sum(dim=1).argmin())
        order.append(int(remaining[best]))
        logits = ablated_logits[best]
        is_remaining = torch.arange(len(remaining), device="cpu") != best
        remaining = remaining[is_remaining]
        activations = activations[is_remaining]
        logit_effects = logit_effects[is_remaining]
    return order + remaining.tolist(), shares.double().numpy()


def get_log_spaced_sizes(max_size: int, sizes_per_doubling: int) -> list[int]:
    """Return distinct integers from 1 to `max_size`, evenly spaced on a log scale."""
    exponents = np.arange(sizes_per_doubling * max_size.bit_length()) / sizes_per_doubling
    return sorted({max_size, *(int(size) for size in (2**exponents).round() if size < max_size)})


def group_by_layer(table: pd.DataFrame) -> dict[int, list[int]]:
    """Return the `neuron` column of `table`, grouped by `layer`."""
    return table.groupby("layer")["neuron"].agg(list).to_dict()


def build_zero_ablation(neurons: NeuronsByLayer, position: int | str) -> Intervention:
    """Return an intervention that sets `neurons` to zero at `position`."""
    ablations = (
        Intervention(Ablation(indices), layer, site="neurons", position=position)
        for layer, indices in neurons.items()
    )
    return reduce(add, ablations)


def find_minimal_ablation_set(
    context: StudyContext, task: Task, ranking: pd.DataFrame, position: int | str
) -> pd.DataFrame:
    """Return the shortest prefix of `ranking` whose zero ablation gives 90% of the maximum drop.

    Raises:
        NoNeuronsError: If no prefix takes the accuracy on `task` over halfway to chance.
    """
    sizes = get_log_spaced_sizes(len(ranking), 4)
    ablations = (build_zero_ablation(group_by_layer(ranking[:size]), position) for size in sizes)
    clean, *ablated = compute_accuracies(context, task, [None, *ablations])
    drops = pd.Series(clean - np.array(ablated), sizes)
    if drops.max() <= max(clean - compute_chance_accuracy(task), 0) / 2:
        raise NoNeuronsError(
            f"No small set of neurons is needed: zero ablation of up to {len(ranking)} with the "
            f"largest effect on this subspace takes accuracy from {clean:.0%} to a minimum of "
            f"{min(ablated):.0%}."
        )
    return ranking[: select_near_best(drops, (1 - MIN_DROP_FRACTION) * drops.max())[0]]
