"""`compute_loss`: the next-token loss at chosen tokens, under many edits."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import Position, Site
from tl_cyclic.engine import Job, OptionalEdit, as_interventions, execute_job
from tl_cyclic.errors import InvalidTypeError, TLCyclicWarning
from tl_cyclic.models import Model, assume_fixed_structure
from tl_cyclic.tasks import TokenTable

from .recording import Recording


@assume_fixed_structure
def compute_loss(
    model: Model,
    tokens: TokenTable,
    edits: Iterable[OptionalEdit] | OptionalEdit = None,
    *,
    layer: int | None = None,
    site: Site | None = None,
    position: Position | None = None,
) -> Float[Tensor, "edit row"]:
    """Return the cross-entropy of the token after each row of `tokens`, in nats, under each edit.

    Edits resume from one clean run, and only these rows are unembedded. A document's last token has
    no next token, so its loss is NaN.

    Args:
        model: A TransformerLens model. Any hooks that are attached to it apply.
        tokens: A table from `label_tokens`, or a selection of its rows.
        edits: The edits, each run separately: an Intervention, a bare edit, or None for no edit.
        layer, site, position: The hook site of the bare edits, as in `intervene`, but by default
            they act at the rows of `tokens`. An index counts within each document.

    Example:
        >>> tokens = tc.label_tokens(model, ["Monday, Tuesday, Wednesday"])
        >>> commas = tokens.query("token == ','")
        >>> clean, ablated = tc.compute_loss(model, commas, [None, torch.zeros_like], layer=6)
        >>> bool((ablated > clean).all())
        True
    """
    if not isinstance(tokens, TokenTable):
        raise InvalidTypeError(
            f"`tokens` must be a table from `label_tokens`; got a {type(tokens).__name__}."
        )
    job = Job.from_table(model, tokens).with_loss()
    interventions = as_interventions(job, edits, len(tokens), 1, layer, site, position, tokens)
    job = job.with_recorded_interventions(interventions)
    if any(np.array_equal(spec.position, -1) for plan in job.plans for spec, _ in plan.edits):
        warnings.warn(
            "An edit at position=-1, the default of `Intervention`, acts on each document's last "
            "token and changes no loss. Pass a token table or 'all' as its `position`.",
            TLCyclicWarning,
            stacklevel=4,
        )
    recording = Recording(job)
    execute_job(job, "Computing the loss", on_clean=recording.add, on_edited=recording.add_edited)
    (losses,) = recording.layers.values()
    documents, positions = tokens.locate_rows()
    losses[:, torch.from_numpy(positions + 1 == tokens.corpus.lengths[documents])] = torch.nan
    return losses[..., 0]
