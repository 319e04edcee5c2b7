"""Attribute a head's contribution to a projection to the tokens that it attends to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import ActivationMatrix, Position, disable_autocast
from tl_cyclic.engine import BatchTokens, Job, PrefillOutput, check_result_size, execute_job
from tl_cyclic.errors import DecompositionError, HookError
from tl_cyclic.models import AttentionHooks, Hook, Model, StopForward, find_attention_hooks

from .decomposition import HeadProjector, get_rounding_tolerance


def attribute_heads_to_tokens(
    job: Job, directions: ActivationMatrix, heads: Sequence[tuple[int, int]], position: Position
) -> Float[Tensor, "prompt head key feature"]:
    """Split the contribution of each `(layer, head)` in `heads` by key. It runs plain batches."""
    key_count = int(job.prompts.lengths.max())
    check_result_size(len(heads) * key_count, len(job.prompts), len(directions))
    shape = (len(job.prompts), len(heads), key_count, len(directions))
    contributions = torch.zeros(shape, dtype=torch.float32, device="cpu")

    def store_contributions(output: PrefillOutput) -> None:
        for prompt_indices, head_index, values in output.reduced_outputs:
            contributions[prompt_indices, head_index, : values.shape[1]] = values

    reducer = _AttentionReducer(job, directions, heads, position)
    try:
        execute_job(replace(job, reducer=reducer), "Tracing", on_clean=store_contributions)
    except HookError as error:
        raise DecompositionError(
            f"Tracing requires the attention pattern and values. {error} Load the model with "
            "attn_implementation='eager'."
        ) from error
    return contributions


def get_attention_hooks(model: Model, layer: int) -> AttentionHooks:
    """Return the hooks that tracing reads, or raise if `layer` lacks them."""
    hooks = find_attention_hooks(model, layer)
    if hooks is None:
        raise DecompositionError(
            f"`trace` must name heads of attention layers with hooks on their pattern and values; "
            f"got layer {layer}, which has none."
        )
    return hooks


class _AttentionReducer:
    """An `ActivationReducer` that outputs `(prompt_indices, head_index, contributions)`."""

    is_tokenwise = False

    def __init__(
        self,
        job: Job,
        directions: ActivationMatrix,
        heads: Sequence[tuple[int, int]],
        position: Position,
    ) -> None:
        model = job.model
        self._heads = heads
        self._query_positions = job.prompts.resolve_positions(position).start_positions
        self._hooks = {layer: get_attention_hooks(model, layer) for layer, _ in heads}
        self._projectors = {layer: HeadProjector(model, layer, directions) for layer in self._hooks}
        # An edit of a head's output is expected to differ from the sum over its keys.
        self._tolerance = None if job.has_hooks_or_patches else get_rounding_tolerance(model)

    def build_hooks(self, batch: BatchTokens, reduced_outputs: list) -> list[Hook]:
        prompt_indices = batch.prompt_indices[batch.positions == 0]
        queries = (list(range(len(prompt_indices))), self._query_positions[prompt_indices].tolist())
        names = {
            layer: list(filter(None, (hooks.pattern, hooks.values, hooks.gate, hooks.z)))
            for layer, hooks in self._hooks.items()
        }
        pending: dict[int, dict[str, Tensor]] = {layer: {} for layer in names}

        # The order of the hooks varies: where transformers runs attention, the pattern's is last.
        def store_activation(layer: int, name: str, activation: Tensor) -> None:
            pending[layer][name] = activation
            if len(pending[layer]) < len(names[layer]):
                return
            with disable_autocast(activation):
                for index, values in self._split_heads(layer, pending.pop(layer), queries):
                    reduced_outputs.append((prompt_indices, index, values.cpu()))
            if not pending:
                raise StopForward

        return [
            (name, partial(store_activation, layer, name))
            for layer in names
            for name in names[layer]
        ]

    def _split_heads(
        self, layer: int, activations: dict[str, Tensor], queries: tuple[list[int], list[int]]
    ) -> Iterator[tuple[int, Float[Tensor, "prompt key feature"]]]:
        """Yield the index and the contributions of each traced head of `layer`."""
        hooks = self._hooks[layer]
        projector = self._projectors[layer]
        head_count, head_width, _ = projector.head_directions.shape

        def split_columns(rows: Tensor, start_dim: int) -> Tensor:
            return rows.flatten(start_dim).unflatten(start_dim, (-1, head_width))

        z = split_columns(activations[hooks.z][queries].float(), 1)
        gates = torch.ones_like(z)
        if hooks.gate:
            gates = split_columns(activations[hooks.gate][queries].float(), 1).sigmoid()
        values = activations[hooks.values].to(z.device)
        values = split_columns(values.transpose(1, 2) if hooks.is_head_major else values, 2)
        scales = projector.compute_scales(z.flatten(1))
        for index, (head_layer, head) in enumerate(self._heads):
            if head_layer != layer:
                continue
            weights = activations[hooks.pattern][:, head][queries].float()
            head_values = values[:, :, head * values.shape[2] // head_count].float()
            terms = weights[..., None] * head_values * gates[:, head, None]
            error = (terms.sum(dim=1) - z[:, head]).norm()
            if self._tolerance and error > self._tolerance * terms.abs().sum(dim=1).norm():
                raise DecompositionError(
                    f"The output of head {head} of layer {layer} is not a weighted sum of its "
                    "values, so `trace` cannot split it by token."
                )
            yield index, scales[..., None] * terms @ projector.head_directions[head]
