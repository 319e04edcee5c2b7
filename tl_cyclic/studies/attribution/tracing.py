"""Split an attention head's direct effect among the tokens that it attends to."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic.edits import ActivationMatrix
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model
from tl_cyclic.signals import (
    HOOKS,
    Component,
    attribute_heads_to_tokens,
    compute_stream_gains,
    get_attention_hooks,
    get_rounding_tolerance,
    parse_component_name,
)
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import decode_token

from .readout import Readout, compute_shares

_MIN_HEAD_SHARE = 1e-6


def parse_head_names(model: Model, names: list[str], last_layer: int) -> list[tuple[int, int]]:
    """Return the layer and head index of each name, such as "L9H1", up to `last_layer`."""
    components = filter(None, map(parse_component_name, names))
    heads = [(layer, head) for layer, _, head in components if head is not None]
    n_heads = model.cfg.n_heads
    if len(heads) < len(names) or any(
        layer > last_layer or head >= n_heads for layer, head in heads
    ):
        last_name = Component(last_layer, "heads", n_heads - 1).name
        raise InvalidValueError(
            f"`trace` must name heads from 'L0H0' to {last_name!r}; got {names}."
        )
    for layer in dict(heads):
        get_attention_hooks(model, layer)  # raises if the layer has no traceable heads
    return heads


def trace_heads(
    context: StudyContext,
    task: Task,
    readout: Readout,
    names: list[str],
    *,
    activations: ActivationMatrix,
    component_parts: Mapping[str, Float[np.ndarray, "prompt feature"]],
) -> pd.DataFrame:
    """Return the fraction of each head's share that comes from each token.

    A token is identified by its slot, or else as "first" or by its index from the end. What an edit
    adds to a head's output comes from no token, and has a separate row.

    Args:
        activations: The activations of `task` at the readout's hook site.
        component_parts: Each component's part of the readout on `task`.
    """
    job = context.build_job(task)
    prompts = job.prompts
    heads = parse_head_names(context.model, names, readout.hook_site.layer)
    projections = attribute_heads_to_tokens(
        job, readout.directions, heads, readout.hook_site.position
    )
    token_parts = readout.postprocess(projections, activations)  # [prompt, head, key, feature]
    gains = compute_stream_gains(context.model, readout.hook_site)
    token_parts *= np.array([gains[layer] for layer, _ in heads])[:, None, None]
    whole = readout.evaluate(activations)
    attended = token_parts.sum(axis=2)
    head_parts = [component_parts.get(name, attended[:, index]) for index, name in enumerate(names)]
    remainder = np.stack(head_parts, axis=1) - attended
    magnitude = np.linalg.norm(np.abs(token_parts).sum(axis=2))
    tolerance = get_rounding_tolerance(context.model) * magnitude
    is_edited = job.has_hooks_or_patches and np.linalg.norm(remainder) > tolerance
    head_shares = compute_shares(attended + remainder if is_edited else attended, whole)
    head_shares = np.where(np.abs(head_shares) > _MIN_HEAD_SHARE, head_shares, np.nan)

    def build_table(token: str, text: str, parts: np.ndarray) -> pd.DataFrame:
        shares = compute_shares(parts, whole) / head_shares
        return pd.DataFrame({"component": names, "token": token, "text": text, "share": shares})

    key_positions = np.arange(token_parts.shape[2])
    is_nonpad = key_positions < prompts.lengths[:, None]
    token_labels = (key_positions - prompts.lengths[:, None]).astype(str).astype(object)
    token_labels[:, 0] = "first"
    for slot in task.slots:
        token_labels[range(len(task)), prompts.resolve_positions(slot).start_positions] = slot
    tables = []
    for label in dict.fromkeys(token_labels[is_nonpad]):
        mask = is_nonpad & (token_labels == label)
        token_ids = pd.Series([prompts.tokens[row][key] for row, key in np.argwhere(mask)])
        text = decode_token(context.model, token_ids.value_counts().index[0])
        tables.append(build_table(label, text, np.einsum("phkf,pk->phf", token_parts, mask)))
    if is_edited:
        tables.append(build_table(HOOKS, "", remainder))
    table = pd.concat(tables).sort_values("share", ascending=False)
    return pd.concat(table[table["component"] == name] for name in names).reset_index(drop=True)
