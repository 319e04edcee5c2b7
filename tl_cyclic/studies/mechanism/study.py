"""The full pipeline: scan the layers, learn a variable's subspace, and find what writes it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from tl_cyclic.edits import Site, use_prompt_subset
from tl_cyclic.engine import broadcast_from_main
from tl_cyclic.errors import DecompositionError, NoNeuronsError
from tl_cyclic.models import Layers, Model
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, solve_on_model_device
from tl_cyclic.studies.subspaces import (
    STEPS,
    Counterfactuals,
    InterchangeDataset,
    Variable,
    get_min_site_width,
    get_swappable_variables,
    resolve_site_layers,
    resolve_swap_position,
    scan_layers,
    search_subspace,
    validate_ranks,
)
from tl_cyclic.tasks import ChatOption, Task

from .circuit import ablate_periods, attribute_operands, attribute_subspace
from .neuron_periods import fit_subspace_probe
from .neurons import select_neurons
from .result import MechanismStudy


@attach_settings
@torch.inference_mode(False)
@solve_on_model_device
def mechanism_study(
    model: Model,
    task: Task,
    *,
    variable: Variable = "answer",
    layers: Layers = None,
    site: Site = "resid_post",
    position: int | str | None = None,
    rank: int | Iterable[int] | None = None,
    steps: int = STEPS,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> MechanismStudy:
    """Find the layer and subspace that encode a variable, and the components that write it.

    This runs `locate`, `find_subspace`, `attribute` and `find_neurons`, and so traces the operands
    from their tokens, through attention heads, to the neurons that write the answer.

    Args:
        model: A TransformerLens model.
        task: A task that the model can do, with at least 20 distinct prompts.
        layers: The layers to scan; by default all. Up to three are then searched. Negative layers
            count from the end.
        variable, rank, site, position, steps: As in `find_subspace`.
        seed: The seed of the split, the pairs and the random controls.
        chat: True, or a dict of template variables, to apply the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> study = tc.studies.mechanism_study(model, task, layers=[-1], rank=8, steps=0)
        >>> study.subspace.layer, study.subspace.rank
        (11, 8)

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
        Geiger et al., on Distributed Alignment Search.
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    layers = resolve_site_layers(model, layers, site)
    ranks = validate_ranks(rank, get_min_site_width(model, layers, site), steps)
    Counterfactuals(task, variable)  # validates both arguments before the model runs
    position = resolve_swap_position(task, variable, position)
    dataset = InterchangeDataset(context, task, layers, site)
    positions = {
        name: resolve_swap_position(task, name, None) for name in get_swappable_variables(task)
    }
    scan = scan_layers(dataset, positions | {variable: position})
    subspace = search_subspace(
        dataset, scan.shortlist(variable), variable, position, ranks=ranks, steps=steps
    )
    subspace = broadcast_from_main(subspace)

    context = replace(context, prepend_bos=subspace.source.bos)
    split_rows = np.concatenate([dataset.split.train_and_validation, dataset.split.test])
    subspace_rows = dataset.distinct_rows[split_rows]
    neurons = None
    why_no_neurons = ""
    periods = None
    with use_prompt_subset(subspace_rows, len(task)):
        try:
            neurons = select_neurons(context, subspace)
        except NoNeuronsError as error:
            why_no_neurons = str(error)
        probe = fit_subspace_probe(subspace, seed) if neurons is None else neurons.probe
        if probe is not None and probe.is_readable_.any():
            periods = ablate_periods(context, subspace, probe)
    writers = None
    movers = {}
    with suppress(DecompositionError):
        with use_prompt_subset(subspace_rows, len(task)):
            writers = attribute_subspace(context, subspace)
        with use_prompt_subset(dataset.distinct_rows, len(task)):
            movers = attribute_operands(context, dataset, scan.shortlist("answer")[0])
    return MechanismStudy(
        accuracy=float(dataset.baseline.correct.mean()),
        scan=scan,
        subspace=subspace,
        neurons=neurons,
        why_no_neurons=why_no_neurons,
        writers=writers,
        movers=movers,
        periods=periods,
    )
