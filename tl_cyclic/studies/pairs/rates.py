"""Each unit's firing rate at one token position."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.engine import BatchTokens
from tl_cyclic.models import Model
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.signals import Signal, Tap, reduce_activations
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.tasks import ChatOption
from tl_cyclic.tokenization import Prompts, check_one_token


def firing_rates(
    model: Model,
    prompts: Prompts,
    signal: Signal,
    *,
    position: int | str = -1,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> pd.Series:
    """Return, for each unit, the fraction of the prompts on which it fires at one token.

    With `Experts`, this shows which experts the router selects during a task. As a control, use
    prompts that end in the same token and ask for something else.

    Args:
        model: A TransformerLens model.
        prompts: Texts, lists of token ids, or a `Task`.
        signal: The units and their firing condition, as for `compare_pairs`.
        position: The token to read in each prompt.
        chat: True, or a dict of template variables, to apply the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> rates = tc.studies.firing_rates(model, ["Room 2", "Room C"], tc.Neurons(0))
        >>> float(rates["L0N908"])
        0.5
    """
    check_one_token(position, "A rate")
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat)
    job = context.build_job(context.apply_chat_template(prompts))
    positions = job.prompts.resolve_positions(position).start_positions
    totals: dict[Callable, np.ndarray] = {}

    def build_reducer(batch: BatchTokens) -> Callable[[Tensor], np.ndarray]:
        is_selected = batch.positions == positions[batch.prompt_indices]
        rows = DeviceCachedArray(batch.row_indices[is_selected])
        return lambda firings: rows.gather_rows(firings).float().sum(dim=0).cpu().numpy()

    def add_counts(tap: Tap, counts: Float[np.ndarray, " unit"]) -> None:
        totals[tap.units] = totals.get(tap.units, 0) + counts

    reduce_activations(job, signal.taps(model), build_reducer, add_counts)
    rates = (
        pd.Series(counts / len(positions), describe_units(len(counts))["unit"])
        for describe_units, counts in totals.items()
    )
    return pd.concat(rates).rename("rate")
