"""Forward passes that continue the rows of a transformers cache, such as recurrent states."""

from collections.abc import MutableMapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_cyclic.models import (
    Hook,
    Model,
    disable_attached_hooks,
    get_block_input_hook_name,
    get_hook_manager,
    get_input_device,
    register_hooks,
)
from tl_cyclic.packing import DeviceCachedArray

_MIN_KERNEL_CHUNK_SIZE = 16  # a GPU's scan kernels need a power of two of at least this
_DELTA_RULE_CHUNK_SIZE = 64  # the default of transformers


class PrefixStates(NamedTuple):
    """The cache after the first `length` tokens, and the cache row of each sequence."""

    cache: Any
    length: int
    row_indices: Int[np.ndarray, " sequence"]

    def select(self, indices: Int[np.ndarray, " sequence"]) -> PrefixStates:
        return self._replace(row_indices=self.row_indices[indices])


def create_empty_states(sequence_count: int) -> PrefixStates:
    return PrefixStates(None, 0, np.zeros(sequence_count, dtype=int))


def find_unique_rows(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one copy of each distinct row, and each row's index among those."""
    return np.unique(array, axis=0, return_index=True, return_inverse=True)[1:]


@torch.no_grad()
def extend_states(
    model: Model,
    states: PrefixStates,
    tokens: Int[np.ndarray, "row position"],
    hooks: Sequence[Hook],
) -> Any:
    """Run `tokens` after `states`, which are not modified. Return a cache with one row for each."""
    from transformers import DynamicCache

    config = model.original_model.config
    cache = _copy_cache(states.cache) if states.length else DynamicCache(config=config)
    with register_hooks(model, hooks):
        rows = DeviceCachedArray(states.row_indices)
        for layer in range(len(cache.layers) if states.length else 0):
            cache.layers[layer] = _gather_layer(cache.layers[layer], rows, model)
        _run_forward(model, tokens, states.length, cache, np.zeros(1, dtype=int))
    return cache


def run_suffixes(
    model: Model,
    states: PrefixStates,
    tokens: Int[np.ndarray, "row position"],
    hooks: Sequence[Hook],
    logit_rows: Int[np.ndarray, " token"],
    first_layer: int = 0,
) -> Float[Tensor, "token vocabulary"] | None:
    """Run `tokens` after `states`, with one layer's copy of the states in memory at a time.

    Equal rows run once in the blocks before `first_layer`, so `hooks` must not act there. The
    result is the logits at `logit_rows` of the flattened batch, or None if a hook stops the pass.
    """
    sources = np.arange(len(tokens))
    expansion = None
    if first_layer > 0:
        unique, inverse = find_unique_rows(np.column_stack([states.row_indices, tokens]))
        if len(unique) < len(tokens):
            sources = unique
            expansion = partial(_expand_batch, DeviceCachedArray(inverse), len(unique))
            hooks = [(get_block_input_hook_name(model, first_layer), expansion), *hooks]
    all_rows = DeviceCachedArray(states.row_indices)
    source_rows = DeviceCachedArray(states.row_indices[sources])
    cache = _copy_cache(states.cache)
    if cache is not None:  # nothing reads the final state, and an update in place breaks autograd
        cache.update_recurrent_state = lambda state, *_, **__: state

    def prepare_block(layer: int, block: nn.Module, args: tuple, kwargs: dict) -> tuple:
        if cache is not None:
            rows = source_rows if layer < first_layer else all_rows
            cache.layers = list(states.cache.layers)
            cache.layers[layer] = _gather_layer(cache.layers[layer], rows, model)
        return expansion((args, kwargs)) if expansion and layer >= first_layer else (args, kwargs)

    with register_hooks(model, hooks) as manager:
        for layer, block in enumerate(model.blocks):
            manager.add_forward_pre_hook(block, partial(prepare_block, layer), with_kwargs=True)
        return _run_forward(model, tokens[sources], states.length, cache, logit_rows)
    return None


def _run_forward(
    model: Model,
    tokens: Int[np.ndarray, "source position"],
    start: int,
    cache: Any,
    logit_rows: Int[np.ndarray, " token"],
) -> Float[Tensor, "token vocabulary"]:
    """Run `tokens`, whose first position is `start`. Call this inside a hook manager's scope."""
    device = get_input_device(model)
    row_count, length = tokens.shape
    select_rows = partial(select_logit_rows, logit_rows)
    get_hook_manager(model).add_forward_pre_hook(model.unembed, select_rows)
    _shorten_scan_chunks(model, length)
    with disable_attached_hooks(model):
        return model(
            torch.tensor(tokens, device=device),
            attention_mask=torch.ones(row_count, start + length, dtype=torch.long, device=device),
            position_ids=torch.arange(start, start + length, device=device).expand(row_count, -1),
            past_key_values=cache,
            use_cache=cache is not None,
        )[:, 0]


def select_logit_rows(rows: Int[np.ndarray, " token"], unembed: nn.Module, args: tuple) -> tuple:
    """Restrict the unembedding to `rows` of the flattened batch. This is a forward pre-hook."""
    return DeviceCachedArray(rows).gather_rows(args[0].flatten(0, 1))[:, None], *args[1:]


def _shorten_scan_chunks(model: Model, length: int) -> None:
    """Stop recurrent mixers from padding `length` tokens to a whole chunk, for the current scope.

    A chunked scan computes the same function with any chunk size.
    """
    manager = get_hook_manager(model)
    is_cpu = get_input_device(model).type == "cpu"
    size = length if is_cpu else max(1 << (length - 1).bit_length(), _MIN_KERNEL_CHUNK_SIZE)

    def add_chunk_size(mixer: nn.Module, args: tuple, kwargs: dict) -> tuple:
        return args, kwargs | {"chunk_size": size}

    for block in model.blocks:
        for name, child in block.named_children():
            mixer = getattr(child, "original_component", None)
            if mixer is None:
                continue
            fields = vars(mixer)
            if name == "linear_attn":  # a GPU's delta rule kernel has a fixed chunk size
                if is_cpu and size < _DELTA_RULE_CHUNK_SIZE:
                    manager.add_forward_pre_hook(mixer, add_chunk_size, with_kwargs=True)
            elif name in ("mamba", "mixer") and size < fields.get("chunk_size", 0):
                manager.register_cleanup(partial(fields.update, chunk_size=fields["chunk_size"]))
                fields["chunk_size"] = size


def _copy_cache(cache: Any) -> Any:
    """Return a cache with its own list of the same layers, or None for None."""
    result = copy(cache)
    if result is not None:
        result.layers = list(cache.layers)
    return result


def _gather_layer(layer: Any, rows: DeviceCachedArray, model: Model) -> Any:
    """Return a copy of a cache's `layer` with these rows. A mixer updates its states in place."""
    result = copy(layer)
    vars(result).update(
        {name: copy(value) for name, value in vars(layer).items() if type(value) is dict}
    )
    result.reorder_cache(rows.to(get_input_device(model)))
    return result


def _expand_batch(rows: DeviceCachedArray, source_count: int, value: Any) -> Any:
    """Gather `rows` of each tensor inside `value` that still has a batch of `source_count`."""
    expand = partial(_expand_batch, rows, source_count)
    if isinstance(value, Tensor):
        is_source_batch = value.ndim > 1 and len(value) == source_count
        return value[rows.to(value.device)] if is_source_batch else value
    if isinstance(value, tuple):
        return tuple(map(expand, value))
    if isinstance(
        value, MutableMapping
    ):  # in place, because Gemma 4's blocks share keys through one
        for name in list(value):
            value[name] = expand(value[name])
    return value
