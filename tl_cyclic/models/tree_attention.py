"""Attention over a packed batch, for the blocks of a bridge and for fused blocks."""

import sys
from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tl_cyclic.packing import CausalLayout, KVCache, PackedBatch, PackedHeads

Heads = Float[Tensor, "row head token d_head"]

_MASK_ALIGNMENT = 16  # CUDA's kernel would otherwise pad the mask's rows at every call


class TreeAttention:
    """The masks and the KV cache of one forward pass.

    It has the methods of transformers' `Cache` that a bridge's attention calls.
    """

    def __init__(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        self.batch = batch
        self.kv_cache = kv_cache
        self._biases: dict[tuple, Tensor] = {}

    def update(self, keys: Heads, values: Heads, layer: int, *_: Any) -> tuple[Heads, Heads]:
        """Store the batch's keys and values, and return those that its rows attend to."""
        keys, values = self.kv_cache.extend(
            layer, self.batch, keys.transpose(1, 2), values.transpose(1, 2)
        )
        return keys.transpose(1, 2), values.transpose(1, 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0  # position ids are always passed, never derived from the cache

    def get_bias(
        self, window: int | None, device: torch.device, dtype: torch.dtype, repeat_count: int = 1
    ) -> Float[Tensor, "row 1 query key"]:
        """Return the additive mask, with each slot repeated for `repeat_count` queries."""
        cache_key = (window, device, dtype, repeat_count)
        if cache_key not in self._biases:
            mask = self.batch.build_attention_mask(device, window)
            key_count = mask.shape[-1]
            mask = nn.functional.pad(mask, (0, -key_count % _MASK_ALIGNMENT))
            zero = torch.zeros((), dtype=dtype, device=device)
            bias = zero.where(mask, torch.finfo(dtype).min)
            bias = bias[:, :, None].expand(-1, -1, repeat_count, -1).flatten(1, 2)
            self._biases[cache_key] = bias[:, None, :, :key_count]
        return self._biases[cache_key]


class LayerAttention(NamedTuple):
    """The value that a fused block receives as its `attention_mask`."""

    tree: TreeAttention
    layer: int
    window: int | None


@cache
def register_fused_attention() -> str:
    """Register `compute_fused_attention` with transformers, and return its implementation name."""
    from transformers import AttentionInterface  # its modeling code is slow to import

    AttentionInterface.register("tl_cyclic", compute_fused_attention)
    return "tl_cyclic"


def compute_fused_attention(
    module: nn.Module,
    query: Heads,
    key: Heads,
    value: Heads,
    attention_mask: LayerAttention,
    **kwargs: Any,
) -> tuple[PackedHeads, None]:
    """Attend to each slot's ancestors, as a function of transformers' `AttentionInterface`."""
    tree, layer, window = attention_mask
    batch = tree.batch
    scale = kwargs.get("scaling")
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        # sdpa has neither soft caps nor sinks, so the architecture's own function applies them.
        attend = sys.modules[type(module).__module__].eager_attention_forward
        bias = tree.get_bias(window, query.device, query.dtype)
        return attend(module, query, *tree.update(key, value, layer), bias, **kwargs)[0], None

    if batch.is_one_sequence and not window:
        if tree.kv_cache.is_stored(batch):
            tree.kv_cache.store(layer, batch, key.transpose(1, 2), value.transpose(1, 2))
        return _attend_causally(query, key, value, scale), None
    queries, keys, values = (heads.transpose(1, 2) for heads in (query, key, value))
    key_rows, value_rows = tree.kv_cache.store(layer, batch, keys, values)
    if not window and batch.causal_layout:
        return _attend_to_chains(batch.causal_layout, queries, key_rows, value_rows, scale), None

    # With a mask, fused kernels take no grouped queries, so each group is folded into the slots.
    queries = queries.unflatten(2, (keys.shape[2], -1))
    _, slot_count, _, group_size, _ = queries.shape
    output = nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2).flatten(2, 3),
        batch.kv_indices.gather_rows(key_rows).transpose(1, 2),
        batch.kv_indices.gather_rows(value_rows).transpose(1, 2),
        tree.get_bias(window, query.device, query.dtype, group_size),
        scale=scale,
    )
    return output.unflatten(2, (slot_count, group_size)).transpose(1, 2).flatten(2, 3), None


def _attend_to_chains(
    layout: CausalLayout,
    queries: PackedHeads,
    keys: Float[Tensor, "node head d_head"],
    values: Float[Tensor, "node head d_head"],
    scale: float | None,
) -> PackedHeads:
    """Apply causal attention to each group of `layout`."""
    sizes = [chain_count * length for chain_count, length in layout.group_shapes]
    groups = zip(
        layout.group_shapes,
        layout.query_indices.gather_rows(queries.flatten(0, 1)).split(sizes),
        layout.kv_indices.gather_rows(keys).split(sizes),
        layout.kv_indices.gather_rows(values).split(sizes),
        strict=True,
    )
    outputs = []
    for shape, *inputs in groups:
        query, key, value = (tokens.unflatten(0, shape).transpose(1, 2) for tokens in inputs)
        outputs.append(_attend_causally(query, key, value, scale).flatten(0, 1))
    return layout.output_indices.gather_rows(torch.cat(outputs) if outputs[1:] else outputs[0])


def _attend_causally(query: Heads, key: Heads, value: Heads, scale: float | None) -> PackedHeads:
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1 and not query.is_cpu and value.element_size() > 2:
        # CUDA's float32 kernel takes no grouped queries, and its fallback stores every score.
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
        group_size = 1
    return nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=group_size > 1
    ).transpose(1, 2)
