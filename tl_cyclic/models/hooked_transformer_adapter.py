"""The adapter of `HookedTransformer`.

Its attention derives a token's position from its index, and builds its own causal mask. A row's own
keys come last, so that mask hides no ancestor. Hooks mask the other keys and correct the RoPE.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from tl_cyclic.packing import DeviceCachedArray, KVCache, PackedBatch, PackedHeads

from .adapter import NONCAUSAL_REASON, ModelAdapter, apply_soft_cap
from .interface import Activation, Logits


class HookedTransformerAdapter(ModelAdapter):
    """The adapter of a `HookedTransformer`, which exists up to TransformerLens 3."""

    def get_unsupported_reason(self) -> str:
        cfg = self.model.cfg
        if cfg.attention_dir != "causal":
            return NONCAUSAL_REASON
        if cfg.positional_embedding_type not in ("standard", "rotary"):
            return f"it has {cfg.positional_embedding_type} positions"
        if getattr(cfg, "use_logn_attn", False) or getattr(cfg, "use_dynamic_ntk_rope", False):
            return "its attention is scaled by the sequence length"
        return ""

    def get_max_sequence_length(self) -> int:
        cfg = self.model.cfg
        return min(cfg.n_ctx, cfg.window_size) if cfg.use_local_attn else cfg.n_ctx

    def forward_from_tokens(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        model = self.model
        hidden = model.hook_embed(model.embed(batch.token_ids.to(model.W_E.device)))
        if model.cfg.positional_embedding_type == "standard":
            hidden = hidden + batch.position_ids.gather_rows(model.W_pos)
        self.forward_from_layer(batch, hidden, 0, kv_cache)

    def forward_from_layer(
        self, batch: PackedBatch, hidden: Activation, first_layer: int, kv_cache: KVCache
    ) -> Activation:
        is_masked = ~batch.build_attention_mask(hidden.device)[:, None]
        for layer in range(first_layer, self.model.cfg.n_layers):
            block = self.model.blocks[layer]
            attention = block.attn
            hooks = {attention.hook_attn_scores: partial(_apply_attention_mask, is_masked)}
            if self.model.cfg.positional_embedding_type == "rotary":
                reapply_rope = partial(_reapply_rope, attention, batch)
                hooks[attention.hook_rot_q] = partial(reapply_rope, batch.position_ids)
                hooks[attention.hook_rot_k] = partial(reapply_rope, batch.key_position_ids)
            with self.hook_manager.open_scope():
                for hook_point, hook in hooks.items():
                    self.hook_manager.add_forward_hook(hook_point, hook)
                cache_entry = _KVCacheEntry(batch, layer, kv_cache)
                hidden = block(hidden.to(attention.b_O.device), past_kv_cache_entry=cache_entry)
        return hidden

    def postprocess_logits(self, logits: Logits) -> Logits:
        return apply_soft_cap(logits, self.model.cfg.output_logits_soft_cap)


def _apply_attention_mask(
    is_masked: Bool[Tensor, "row 1 slot key"],
    hook_point: nn.Module,
    args: tuple,
    scores: Float[Tensor, "row head slot key"],
) -> Tensor:
    return scores.masked_fill(is_masked.to(scores.device), -torch.inf)


def _reapply_rope(
    attention: Any,
    batch: PackedBatch,
    position_ids: DeviceCachedArray,
    hook_point: nn.Module,
    args: tuple,
    heads: Float[Tensor, "row token head d_head"],
) -> Tensor:
    """Rotate queries or keys from their index among the row's keys to `position_ids`."""
    key_count = batch.kv_indices.array.shape[1]
    dtype = torch.promote_types(heads.dtype, torch.float32)

    def get_phasors(index: Tensor | slice) -> Tensor:
        return torch.complex(
            attention.rotary_cos[index].to(dtype), attention.rotary_sin[index].to(dtype)
        )

    target = get_phasors(position_ids.to(heads.device))
    current = get_phasors(slice(key_count - heads.shape[1], key_count))
    # This is a quotient and not a difference of angles, because YaRN also scales the tables.
    rotation = (target / current)[:, :, None]
    rotary_width = rotation.shape[-1]
    rotary = heads[..., :rotary_width]
    rotated = rotary * rotation.real + attention.rotate_every_two(rotary) * rotation.imag
    return torch.cat([rotated.to(heads.dtype), heads[..., rotary_width:]], dim=-1)


class _KVCacheEntry:
    """A view of one layer of a `KVCache`, with the interface of TransformerLens's cache entry."""

    def __init__(self, batch: PackedBatch, layer: int, kv_cache: KVCache) -> None:
        self.batch = batch
        self.layer = layer
        self.kv_cache = kv_cache
        # Attention reads only the length of this tensor.
        self.past_keys = torch.from_numpy(batch.kv_indices.array[:, batch.shape[1] :])

    def append(self, keys: PackedHeads, values: PackedHeads) -> list[Tensor]:
        return self.kv_cache.extend(self.layer, self.batch, keys, values)
