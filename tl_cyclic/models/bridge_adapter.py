"""The adapter of `TransformerBridge`, whose transformers model takes position ids and a mask."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tl_cyclic.packing import KVCache, PackedBatch

from .adapter import ModelAdapter
from .architectures import get_unpackable_reason
from .attention_windows import get_declared_spans, get_layer_windows
from .fused_blocks import BlockVariants, copy_module, find_patched_modules
from .interface import Activation, Logits, Model, get_input_device
from .structure_cache import cache_structure
from .tree_attention import LayerAttention, TreeAttention
from .versions import BRIDGE_KEEPS_CACHE

_get_block_variants = cache_structure(BlockVariants)


class BridgeAdapter(ModelAdapter):
    """The adapter of a `TransformerBridge` around a transformers model."""

    supports_resid_mid_edits = False
    supports_fused_blocks = True

    @property
    def weights_module(self) -> nn.Module:
        return self.model.original_model

    @property
    def _config(self) -> Any:
        return getattr(self.model.original_model, "config", None)

    def get_neuron_count(self, layer: int) -> int:
        mlp = self.model.blocks[layer].mlp
        output = mlp.dense_out if getattr(mlp, "bound_dense", False) else mlp.out
        linear = output.original_component
        return linear.in_features if hasattr(linear, "in_features") else len(linear.weight)

    def get_residual_multiplier(self) -> float:
        return getattr(self._config, "residual_multiplier", 1)

    def get_router_target(self, layer: int, experts: Any) -> tuple[tuple[nn.Module, int], int]:
        return (experts, 1), int(experts.num_experts)

    def has_norm_after_mlp(self) -> bool:
        return ".ln2." in getattr(self.model.hook_dict.get("blocks.0.hook_mlp_out"), "name", "")

    def has_unprocessed_weights(self) -> bool:
        return not getattr(self.model, "_weights_processed", False)

    def get_unsupported_reason(self) -> str:
        if not BRIDGE_KEEPS_CACHE:
            return "its bridge drops the KV cache with transformers 5.24 or later"
        names = (block.hook_out.name for block in self.model.blocks)
        if any(name != f"blocks.{layer}.hook_out" for layer, name in enumerate(names)):
            return "its blocks were reordered or removed, so their hook names are not their indices"
        return get_unpackable_reason(self._config)

    def get_max_sequence_length(self) -> int:
        rope_parameters = getattr(self._config.get_text_config(), "rope_parameters", None) or {}
        if rope_parameters.get("rope_type") == "longrope":
            # Past this length, the longest sequence of a batch sets every token's frequencies.
            return rope_parameters["original_max_position_embeddings"]
        return self.model.cfg.n_ctx

    def get_attention_spans(self) -> list[int]:
        return get_declared_spans(self._config.get_text_config())

    def forward_from_tokens(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        self._run_decoder(batch, kv_cache, 0, None)

    def forward_from_layer(
        self, batch: PackedBatch, hidden: Activation, first_layer: int, kv_cache: KVCache
    ) -> Activation:
        if first_layer == self.model.cfg.n_layers:
            return hidden
        return self._run_decoder(batch, kv_cache, first_layer, hidden)

    def postprocess_logits(self, logits: Logits) -> Logits:
        return self.model.adapter.apply_output_logits_transform(logits)

    def _run_decoder(
        self, batch: PackedBatch, kv_cache: KVCache, first_layer: int, hidden: Activation | None
    ) -> Activation:
        """Run a copy of transformers' decoder, and return the output of its last block.

        The decoder computes each block's arguments, such as rotary embeddings. The blocks before
        `first_layer` are skipped, and `hidden`, if given, replaces the input of the next one.
        """
        model = self.model
        blocks = list(model.blocks)
        device = get_input_device(model)
        attention = TreeAttention(batch, kv_cache)
        windows = get_layer_windows(self._config.get_text_config(), len(blocks))
        required_modules = self.hook_manager.get_hooked_modules() | find_patched_modules(model)
        # Most hooks are on the residual stream, between blocks.
        required_modules -= {point for block in blocks for point in (block.hook_in, block.hook_out)}
        # The decoder forwards a 4-D mask unchanged. Each block's own mask replaces this one.
        placeholder = torch.empty(0, 1, 0, 0, dtype=model.cfg.dtype, device=device)
        outputs = []

        def run_block(layer: int, block_input: Any, *args: Any, **kwargs: Any) -> Any:
            if layer < first_layer:
                return _SkippedOutput()
            if layer == first_layer and hidden is not None:
                block_input = hidden
            window = windows[layer]
            window = window if window and window <= batch.max_position else None
            variants = _get_block_variants(blocks[layer])
            fused = variants.get_fused(required_modules) if self.fuses_blocks else None
            if fused is None:
                mask: object = attention.get_bias(window, device, placeholder.dtype)
                cache = attention
                run: Callable = variants.bridged
            else:  # its attention function updates the KV cache
                mask = LayerAttention(attention, layer, window)
                cache = None
                run = partial(_run_fused_block, blocks[layer], fused)
            replacements = {id(placeholder): mask, id(attention): cache}
            output = run(
                block_input,
                *(replacements.get(id(value), value) for value in args),
                **{name: replacements.get(id(value), value) for name, value in kwargs.items()},
            )
            if layer == len(blocks) - 1:
                outputs.append(output[0] if isinstance(output, tuple) else output)
                raise _LastBlockReached
            return output

        decoder = _copy_decoder(model, [partial(run_block, layer) for layer in range(len(blocks))])
        with self.hook_manager.open_scope(), suppress(_LastBlockReached):
            if device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled():
                # cuDNN builds a plan for each new shape, and nearly every batch has a new shape.
                self.hook_manager.register_cleanup(
                    partial(torch.backends.cuda.enable_cudnn_sdp, True)
                )
                torch.backends.cuda.enable_cudnn_sdp(False)
            decoder(
                input_ids=batch.token_ids.to(device),
                position_ids=batch.position_ids.to(device),
                attention_mask=placeholder,
                past_key_values=attention,
                use_cache=True,
                output_attentions=False,
                output_hidden_states=False,
            )
        return outputs.pop()


class _LastBlockReached(Exception):
    """The signal that ends a decoder's forward pass before its final norm."""


class _SkippedOutput:
    """The output of a skipped block, which a decoder may index as it would a tuple."""

    def __getitem__(self, index: int) -> _SkippedOutput:
        return self


def _run_fused_block(
    block: Any, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run `layer` between the hook points of the input and the output of `block`."""
    output = layer(block.hook_in(hidden), *args, **kwargs)
    if isinstance(output, tuple):
        return block.hook_out(output[0]), *output[1:]
    return block.hook_out(output)


@cache_structure
def _find_decoder(model: Model) -> Any:
    """Return the transformers module whose forward pass calls the blocks of `model`."""
    blocks = model.blocks
    pending = [model.original_model]
    for module in pending:
        if blocks in module._modules.values():
            return module
        pending += module.children()
    raise LookupError(f"No module of {type(model.original_model).__name__} holds the blocks.")


def _copy_decoder(model: Model, blocks: list[Callable]) -> nn.Module:
    """Return a shallow copy of the decoder of `model` that calls `blocks` instead of its own."""
    decoder = _find_decoder(model)
    children: dict[str, Any] = {}
    for name, child in decoder._modules.items():
        if child is model.blocks:
            children[name] = blocks
        elif child is not None and "_current_batch_size" in vars(child):
            # The position embedding can retain the size of a plain batch that was stopped early.
            children[name] = copy_module(child, {}, _current_batch_size=None)
    # The flag stops transformers from adding the hooks that collect attention patterns.
    result = copy_module(decoder, children, _output_capturing_hooks_installed=True)
    vars(result).pop("forward", None)  # accelerate's wrapper, which would call the original
    return result
