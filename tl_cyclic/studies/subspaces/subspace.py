"""Distributed Alignment Search (DAS): learn the subspace whose swap transfers a variable."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from tl_cyclic.edits import Basis, Site, sample_random_basis, use_prompt_subset
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Layers, Model, get_site_width, merge_layer_arguments
from tl_cyclic.preprocessing import find_massive_activations
from tl_cyclic.probes import compute_group_means, compute_principal_components
from tl_cyclic.progress import create_progress_bar
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, select_near_best, solve_on_model_device
from tl_cyclic.tasks import ChatOption, Indices, Task

from .interchange import (
    DEFAULT_MAX_PROMPTS,
    N_TEST_PAIRS,
    Counterfactuals,
    InterchangeDataset,
    InterchangeEvaluator,
    InterchangePairs,
    Variable,
    estimate_interchange_accuracy,
    resolve_site_layers,
)
from .layer_scan import resolve_swap_position, scan_layers
from .subspace_result import RANK_TOLERANCE, Subspace

DEFAULT_RANKS = (1, 2, 4, 8, 16)
STEPS = 150
MAX_STEPS = 100_000
BATCH_SIZE = 16
_N_VALIDATION_PAIRS = 240
_LEARNING_RATE = 0.15  # relative to a unit vector's typical entry, 1/√width


@attach_settings
@torch.inference_mode(False)
@solve_on_model_device
def find_subspace(
    model: Model,
    task: Task,
    *,
    layer: Layers = None,
    layers: Layers = None,
    variable: Variable = "answer",
    rank: int | Iterable[int] | None = None,
    site: Site = "resid_post",
    position: int | str | None = None,
    steps: int = STEPS,
    max_prompts: int = DEFAULT_MAX_PROMPTS,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Subspace:
    """Learn the subspace whose swap transfers a variable from one prompt to another.

    The test set is 20% of the prompts. With several layers or ranks, a validation set selects the
    smallest rank whose accuracy is within 0.03 of the best, at that rank's best layer.

    Args:
        model: A TransformerLens model.
        task: A task that the model can do, with at least 20 distinct prompts.
        layer, layers: One layer or several to search; pass only one of the two keywords. Negative
            layers count from the end. By default `locate` shortlists up to three.
        variable: "answer", or else "start" or "offset" if the task has both columns.
        rank: The number of dimensions, or several to try. The default is 1, 2, 4, 8 and 16.
        site: The site to swap at.
        position: The token to swap. The default is an operand's slot, or the prompt's last token
            for the answer.
        steps: The number of Adam steps, each on about 16 pairs of prompts.
        max_prompts: The maximum number of prompts to use.
        seed: The seed of the split, the pairs and the random subspaces.
        chat: True, or a dict of template variables, to apply the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> subspace = tc.find_subspace(model, task, layer=-1, rank=8, steps=5)
        >>> subspace.layer, subspace.basis.shape
        (11, torch.Size([768, 8]))

    References:
        Geiger et al., on Distributed Alignment Search.
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    requested_layers = merge_layer_arguments(layer, layers)
    layers = resolve_site_layers(model, requested_layers, site)
    ranks = validate_ranks(rank, get_min_site_width(model, layers, site), steps)
    Counterfactuals(task, variable)  # validates both arguments before the model runs
    position = resolve_swap_position(task, variable, position)
    sample = task.sample_rows(max_prompts, seed=seed)
    with use_prompt_subset(sample, len(task)):
        dataset = InterchangeDataset(context, task.take(sample), layers, site)
    if requested_layers is None:
        layers = scan_layers(dataset, {variable: position}).shortlist(variable)
    return search_subspace(dataset, layers, variable, position, ranks=ranks, steps=steps)


def get_min_site_width(model: Model, layers: Iterable[int], site: Site) -> int:
    """Return the smallest width of `site` among `layers`."""
    return min(get_site_width(model, layer, site) for layer in layers)


def validate_ranks(rank: int | Iterable[int] | None, width: int, steps: int) -> list[int]:
    """Validate `rank` and `steps`, and return the sorted ranks."""
    if not 0 <= steps <= MAX_STEPS:
        raise InvalidValueError(f"`steps` must be from 0 to {MAX_STEPS:,}; got {steps:,}.")
    if rank is None:
        return [value for value in DEFAULT_RANKS if value <= width]
    ranks = list(islice(rank, width + 1)) if isinstance(rank, Iterable) else [rank]
    are_valid = all(isinstance(value, Integral) and 1 <= int(value) <= width for value in ranks)
    if not ranks or not are_valid:
        raise InvalidValueError(
            f"`rank` must be one or more integers from 1 to the site's width, {width}; got {rank}."
        )
    return sorted(set(map(int, ranks)))


def search_subspace(
    dataset: InterchangeDataset,
    layers: Sequence[int],
    variable: Variable,
    position: int | str,
    *,
    ranks: Sequence[int],
    steps: int,
) -> Subspace:
    """Train a subspace for each layer and rank, and select one by validation accuracy."""
    split = dataset.split
    counterfactuals = Counterfactuals(dataset.task, variable)
    test_rng, validation_rng = dataset.context.create_rng().spawn(2)
    test = counterfactuals.sample_batches(split.test, N_TEST_PAIRS, test_rng)
    validation = counterfactuals.sample_batches(
        split.validation, _N_VALIDATION_PAIRS, validation_rng
    )
    tables = []
    bases: dict[tuple[int, int], Basis] = {}
    for layer in layers:
        evaluator = InterchangeEvaluator(dataset, layer, position)
        rng = dataset.context.create_rng()
        X = evaluator.activations[split.train].numpy()
        principal, initial = _initialize_bases(
            X, counterfactuals.value_codes[split.train], max(ranks), rng
        )
        batches = list(islice(iter_training_batches(counterfactuals, split.train, rng), steps))
        learned = train_subspaces(evaluator, [initial[:, :rank] for rank in ranks], batches)
        principal_bases = [principal[:, :rank] for rank in ranks]
        random_bases = [sample_random_basis(X.shape[1], rank, rng) for rank in ranks]
        accuracies = {
            "das": evaluator.compute_accuracies(learned, test),
            "principal": evaluator.compute_accuracies(principal_bases, test),
            "random": evaluator.compute_accuracies(random_bases, test),
            "whole": evaluator.compute_accuracies([None], test)[0],
            "no_edit": dataset.compute_baseline_accuracy(test),
            "validation": evaluator.compute_accuracies(learned, validation),
        }
        tables.append(pd.DataFrame({"layer": layer, "rank": ranks, **accuracies}))
        bases |= {(layer, rank): basis for rank, basis in zip(ranks, learned, strict=True)}

    table = pd.concat(tables, ignore_index=True)
    estimates = [
        estimate_interchange_accuracy(accuracy, sum(map(len, test)), len(split.test))
        for accuracy in table["das"]
    ]
    table = table.join(pd.DataFrame(estimates)[["low", "high"]])
    candidates = table.sort_values(["rank", "validation"], ascending=[True, False])
    validation_accuracies = candidates.set_index(["layer", "rank"])["validation"]
    layer, rank = select_near_best(validation_accuracies, RANK_TOLERANCE)[0]
    return Subspace(
        basis=bases[layer, rank],
        layer=layer,
        position=position,
        variable=variable,
        table=table,
        train=dataset.task.take(split.train_and_validation),
        test=dataset.task.take(split.test),
        activations=dataset.get_activations(layer, position)[split.train_and_validation],
        source=dataset.job.prompts.get_model_fingerprint(dataset.site),
        site=dataset.site,
    )


def iter_training_batches(
    counterfactuals: Counterfactuals, prompt_indices: Indices, rng: np.random.Generator
) -> Iterator[InterchangePairs]:
    """Yield batches indefinitely. In each epoch every prompt is a base once, with a new source."""
    while True:
        pairs = counterfactuals.sample_pairs(rng.permutation(prompt_indices), prompt_indices, rng)
        for rows in np.array_split(np.arange(len(pairs)), max(len(pairs) // BATCH_SIZE, 1)):
            yield InterchangePairs(
                pairs.base_indices[rows], pairs.source_indices[rows], pairs.expected[rows]
            )


@torch.enable_grad()
def train_subspaces(
    evaluator: InterchangeEvaluator,
    initial_bases: Sequence[Basis],
    batches: Sequence[InterchangePairs],
) -> list[Basis]:
    """Minimize the counterfactual cross-entropy. All the bases share each forward pass."""
    weights = [basis.clone().requires_grad_() for basis in initial_bases]
    optimizer = torch.optim.Adam(weights, lr=_LEARNING_RATE / len(initial_bases[0]) ** 0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    description = f"Training at layer {evaluator.hook_site.layer}"
    with create_progress_bar(description, len(batches), "step") as progress:
        for pairs in batches:
            bases = [torch.linalg.qr(weight).Q for weight in weights]
            loss = evaluator.compute_losses(bases, pairs).sum() / len(pairs)
            # Unlike `backward`, this neither computes nor stores the model's gradients.
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight.grad = gradient
            optimizer.step()
            scheduler.step()
            progress.update()
    return [torch.linalg.qr(weight.detach()).Q.contiguous() for weight in weights]


def _initialize_bases(
    X: Float[np.ndarray, "prompt width"],
    value_codes: Int[np.ndarray, " prompt"],
    rank: int,
    rng: np.random.Generator,
) -> tuple[Basis, Basis]:
    """Return the principal components of the activations `X`, and the initial basis for DAS.

    The initial basis starts with the principal components of the variable's class means, which
    trains to a higher accuracy than a random one. Both exclude rows with massive activations.
    """
    codes = pd.factorize(value_codes)[0]
    is_included = ~find_massive_activations(X, codes)
    X = X[is_included]
    principal = _complete_basis(compute_principal_components(X)[0], rank, rng)
    class_means = compute_group_means(X, pd.factorize(codes[is_included])[0])
    directions = np.vstack([compute_principal_components(class_means)[0], principal.T])
    return principal, _complete_basis(directions, rank, rng)


def _complete_basis(
    directions: Float[np.ndarray, "direction width"], rank: int, rng: np.random.Generator
) -> Basis:
    """Orthonormalize the first `rank` directions, padded with random ones if there are too few."""
    leading = torch.from_numpy(directions[:rank].T).float()
    padding = sample_random_basis(directions.shape[1], rank, rng)
    return torch.linalg.qr(torch.hstack([leading, padding])[:, :rank]).Q
