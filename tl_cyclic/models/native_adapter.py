"""The adapter of the toy models from `TransformerBridge.boot_native`.

Their attention has no KV cache. It therefore receives the normalized input of each of a row's keys,
and all but the row's own slots are dropped before its output projection.
"""

from functools import partial

from torch import Tensor, nn

from tl_cyclic.packing import KVCache, PackedBatch

from .adapter import NONCAUSAL_REASON, apply_soft_cap
from .bridge_adapter import BridgeAdapter
from .interface import Activation, Logits, get_input_device


class NativeAdapter(BridgeAdapter):
    """The adapter of a `TransformerBridge` around TransformerLens's `NativeModel`."""

    supports_fused_blocks = False

    def get_unsupported_reason(self) -> str:
        native_model = self.model.original_model
        if not all(layer.attn.causal for layer in native_model.layers):
            return NONCAUSAL_REASON
        return "it has shortformer positions" if native_model.shortformer else ""

    def get_max_sequence_length(self) -> int:
        # A local layer masks by index in the row, which is not the position in the prompt.
        masks = (layer.attn.causal_mask for layer in self.model.original_model.layers)
        return min(int((~mask[-1]).sum()) for mask in masks)

    def get_attention_spans(self) -> list[int]:
        return []

    def supports_hook(self, hook_name: str) -> bool:
        return hook_name.startswith("blocks.") and ".attn." not in hook_name

    def forward_from_tokens(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        device = get_input_device(self.model)
        with self.hook_manager.open_scope():
            self._add_attention_hooks(batch, kv_cache)
            self.model(batch.token_ids.to(device), position_ids=batch.position_ids.to(device))

    def forward_from_layer(
        self, batch: PackedBatch, hidden: Activation, first_layer: int, kv_cache: KVCache
    ) -> Activation:
        with self.hook_manager.open_scope():
            self._add_attention_hooks(batch, kv_cache)
            for layer in range(first_layer, self.model.cfg.n_layers):
                output = self.model.blocks[layer](hidden)
                hidden = output[0] if isinstance(output, tuple) else output
        return hidden

    def postprocess_logits(self, logits: Logits) -> Logits:
        return apply_soft_cap(logits, self.model.original_model.output_logits_soft_cap)

    def _add_attention_hooks(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        """Make each attention layer run on a row's keys, under the tree's attention mask."""
        device = get_input_device(self.model)
        slot_count = batch.shape[1]
        attention_mask = batch.build_attention_mask(device)
        padding = (0, 0, attention_mask.shape[2] - slot_count, 0)
        inputs = {
            "attention_mask": nn.functional.pad(~attention_mask, padding)[:, None],  # True masks
            "position_ids": batch.key_position_ids.to(attention_mask.device),
        }

        def prepend_keys(layer: int, module: nn.Module, args: tuple, kwargs: dict) -> tuple:
            kwargs = kwargs | inputs
            normalized = args[0] if args else kwargs.pop("hidden_states")
            key_inputs, _ = kv_cache.extend(layer, batch, normalized, normalized[..., :0])
            return (key_inputs,), kwargs

        def select_slots(module: nn.Module, args: tuple) -> Tensor:
            return args[0][:, -slot_count:]

        for layer, block in enumerate(self.model.blocks):
            self.hook_manager.add_forward_pre_hook(
                block.attn.original_component, partial(prepend_keys, layer), with_kwargs=True
            )
            self.hook_manager.add_forward_pre_hook(block.attn.o, select_slots)
