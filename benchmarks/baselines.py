"""Optimized baselines, written with TransformerLens, with transformers and with nnsight.

They use no gradients, a batch size that suits the device, batches sorted by length to minimize
padding, only the hooks and layers that are needed, logits for the last position only, and the
matrix multiplication backend that tl_cyclic uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import deepcopy
from functools import partial
from itertools import product, takewhile
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tl_cyclic.models import Model, get_input_device
from tl_cyclic.models.matmul import select_matmul_mode
from tl_cyclic.tokenization.tokens import tokenize

from .harness import Run

CPU_BATCH_SIZE = 64
GPU_BATCH_SIZE = 256
MAX_BATCH_TOKENS = 2**15  # saturates a GPU, and bounds the memory of eager attention
LENS = "TransformerLens"
TRANSFORMERS = "transformers"
_LENS_HOOKS = {"resid_post": "hook_resid_post", "z": "attn.hook_z", "neurons": "mlp.hook_post"}
# The paths, in a transformers block, of the module whose input is each site.
_PROJECTION_PATHS = {
    "z": ("self_attn.o_proj", "attn.c_proj", "attention.dense"),
    "neurons": ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"),
}

# A layer, a site, and a function of its activation that returns a replacement or None.
type Hook = tuple[int, Literal["resid_post", "z", "neurons"], Callable[[Tensor], Tensor | None]]


class Batch(NamedTuple):
    """Right-padded prompts, without the common prefix if `prefix_cache` has its keys and values."""

    indices: Int[Tensor, " batch"]
    tokens: Int[Tensor, "batch position"]
    last_positions: Int[Tensor, " batch"]
    prefix_cache: Any = None

    def select_last(self, activation: Tensor) -> Tensor:
        return activation[torch.arange(len(activation)), self.last_positions]


def select_matmul_backend(model: Model) -> AbstractContextManager:
    """Return a context with the matrix multiplication backend that tl_cyclic uses for `model`."""
    return select_matmul_mode(model) or nullcontext()


def get_resid_hook_name(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def get_common_prefix(sequences: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    pairs = zip(min(sequences), max(sequences), strict=False)
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Baseline(ABC):
    """Batched forward passes with hooks. `model` supplies the tokenizer and the dimensions."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def run(self, batch: Batch, hooks: Sequence[Hook], last_layer: int | None = None) -> Any:
        """Return the logits at the last positions, or stop after the block `last_layer`."""

    def build_batches(
        self, prompts: list[str], last_layer: int | None = None, batch_size: int | None = None
    ) -> Iterator[Batch]:
        """Yield batches in order of length, for passes that stop after `last_layer`."""
        return self._pad_sequences(tokenize(self.model, prompts, None), batch_size)

    @torch.no_grad()
    def record(self, prompts: list[str], layer: int) -> Float[Tensor, "prompt width"]:
        """Return the residual stream at the last token."""
        batches = list(self.build_batches(prompts, layer))
        return merge_outputs(batches, [self._record_batch(batch, layer) for batch in batches])

    @torch.no_grad()
    def intervene(
        self, prompts: list[str], edits: Sequence[Callable], layer: int, token_ids: list[int]
    ) -> Float[Tensor, "edit prompt token"]:
        """Return the log-probabilities of `token_ids` for every edit and prompt."""
        batches = list(self.build_batches([prompt for _, prompt in product(edits, prompts)]))
        outputs = []
        for batch in batches:
            edit = partial(apply_edits, edits, batch.indices // len(prompts), batch.last_positions)
            logits = self.run(batch, [(layer, "resid_post", edit)])
            outputs.append(compute_log_probs(logits, token_ids))
        return merge_outputs(batches, outputs).unflatten(0, (len(edits), len(prompts)))

    @torch.no_grad()
    def record_edited(
        self, prompts: list[str], edits: Sequence[Callable], edit_layer: int, layer: int
    ) -> Float[Tensor, "edit prompt width"]:
        """Return the residual stream at the last token, under each edit of that token."""
        batches = list(self.build_batches([prompt for _, prompt in product(edits, prompts)], layer))
        outputs = []
        for batch in batches:
            edit = partial(apply_edits, edits, batch.indices // len(prompts), batch.last_positions)
            activations: list[Tensor] = []
            hooks: list[Hook] = [(edit_layer, "resid_post", edit)]
            self.run(batch, [*hooks, (layer, "resid_post", activations.append)], layer)
            outputs.append(batch.select_last(activations[0]))
        return merge_outputs(batches, outputs).unflatten(0, (len(edits), len(prompts)))

    def _record_batch(self, batch: Batch, layer: int) -> Float[Tensor, "batch width"]:
        activations: list[Tensor] = []
        self.run(batch, [(layer, "resid_post", activations.append)], layer)
        return batch.select_last(activations[0])

    def _pad_sequences(
        self, sequences: list[tuple[int, ...]], batch_size: int | None, prefix_cache: Any = None
    ) -> Iterator[Batch]:
        device = get_input_device(self.model)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        batch_size = batch_size or (CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE)
        batch_size = min(batch_size, ceil(MAX_BATCH_TOKENS / lengths.max().item()))
        for indices in lengths.argsort(stable=True).split(batch_size):
            tokens = np.zeros((len(indices), lengths[indices].max()), dtype=np.int64)
            for row, index in enumerate(indices.tolist()):
                tokens[row, : len(sequences[index])] = sequences[index]
            yield Batch(
                indices, torch.tensor(tokens).to(device), lengths[indices] - 1, prefix_cache
            )


class LensBaseline(Baseline):
    """TransformerLens's `run_with_hooks` and `run_with_cache`, whose attention is eager."""

    def run(self, batch: Batch, hooks: Sequence[Hook], last_layer: int | None = None) -> Any:
        named_hooks = [
            (f"blocks.{layer}.{_LENS_HOOKS[site]}", partial(_call_without_hook_point, function))
            for layer, site, function in hooks
        ]
        options = {} if last_layer is None else {"stop_at_layer": last_layer + 1}
        with (
            select_matmul_backend(self.model),
            restrict_logits(self.model.unembed, batch.last_positions),
        ):
            return self.model.run_with_hooks(batch.tokens, fwd_hooks=named_hooks, **options)[:, 0]

    def _record_batch(self, batch: Batch, layer: int) -> Float[Tensor, "batch width"]:
        name = get_resid_hook_name(layer)
        with select_matmul_backend(self.model):
            options = {"names_filter": name, "stop_at_layer": layer + 1}
            return batch.select_last(self.model.run_with_cache(batch.tokens, **options)[1][name])

    @torch.no_grad()
    def intervene_from_layer(
        self, prompts: list[str], edits: Sequence[Callable], layer: int, token_ids: list[int]
    ) -> Float[Tensor, "edit prompt token"]:
        """Run the lower layers once, then `start_at_layer`, which only HookedTransformer uses."""
        log_probs = torch.empty(len(edits), len(prompts), len(token_ids))
        for indices, tokens, last_positions, _ in self.build_batches(prompts):
            with (
                select_matmul_backend(self.model),
                restrict_logits(self.model.unembed, last_positions),
            ):
                clean = self.model(tokens, stop_at_layer=layer + 1)
                for edit_index in range(len(edits)):
                    edit_indices = torch.full_like(indices, edit_index)
                    edited = apply_edits(edits, edit_indices, last_positions, clean.clone())
                    logits = self.model(edited, start_at_layer=layer + 1)[:, 0]
                    log_probs[edit_index, indices] = compute_log_probs(logits, token_ids).cpu()
        return log_probs


class _StopForward(Exception):
    """Raised by a hook to end a forward pass of transformers."""


class TransformersBaseline(Baseline):
    """A transformers model with sdpa and torch hooks. With no mask, sdpa uses its causal kernel.

    Args:
        model: The TransformerLens model with the same weights.
        module: The transformers model.
        caches_prefix: Whether to run the prompts' common prefix once, and reuse its KV cache.
        batch_size: The default batch size, instead of the device's. Smaller batches pad less.
    """

    def __init__(
        self,
        model: Model,
        module: Any,
        *,
        caches_prefix: bool = False,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model)
        self.batch_size = batch_size
        self.module = module
        self.caches_prefix = caches_prefix
        self.blocks = next(
            child for child in module.base_model.children() if isinstance(child, nn.ModuleList)
        )

    def build_batches(
        self, prompts: list[str], last_layer: int | None = None, batch_size: int | None = None
    ) -> Iterator[Batch]:
        from transformers import DynamicCache

        batch_size = batch_size or self.batch_size
        sequences = tokenize(self.model, prompts, None)
        prefix: tuple[int, ...] = ()
        if self.caches_prefix:
            prefix = get_common_prefix([sequence[:-1] for sequence in sequences])
        if len(prefix) < 2:  # BOS alone saves less than its attention mask costs
            return self._pad_sequences(sequences, batch_size)
        cache = DynamicCache(config=self.module.config)
        last_layer = len(self.blocks) - 1 if last_layer is None else last_layer
        with torch.no_grad():
            self._forward(next(self._pad_sequences([prefix], 1)), [], last_layer, cache)
        suffixes = [sequence[len(prefix) :] for sequence in sequences]
        return self._pad_sequences(suffixes, batch_size, cache)

    def run(self, batch: Batch, hooks: Sequence[Hook], last_layer: int | None = None) -> Any:
        cache = deepcopy(batch.prefix_cache)
        if cache is not None:
            cache.reorder_cache(batch.tokens.new_zeros(len(batch.tokens)))
        return self._forward(batch, hooks, last_layer, cache)

    def _forward(
        self, batch: Batch, hooks: Sequence[Hook], last_layer: int | None, cache: Any
    ) -> Any:
        if last_layer is not None:
            hooks = [*hooks, (last_layer, "resid_post", _stop_forward)]
        with ExitStack() as stack, suppress(_StopForward), select_matmul_backend(self.model):
            for hook in hooks:
                stack.enter_context(self._register_hook(*hook))
            unembedding = self.module.get_output_embeddings()
            stack.enter_context(restrict_logits(unembedding, batch.last_positions))
            output = self.module(batch.tokens, past_key_values=cache, use_cache=cache is not None)
            return output.logits[:, 0]

    def _register_hook(self, layer: int, site: str, function: Callable) -> RemovableHandle:
        """Register `function`. At "z" and "neurons" it can edit its input only in place."""
        block = self.blocks[layer]
        if site == "resid_post":
            return block.register_forward_hook(lambda _, args, output: function(output))

        def call_on_input(module: nn.Module, args: tuple) -> None:
            function(
                args[0].unflatten(-1, (self.model.cfg.n_heads, -1)) if site == "z" else args[0]
            )

        modules = dict(block.named_modules())
        path = next(path for path in _PROJECTION_PATHS[site] if path in modules)
        return modules[path].register_forward_pre_hook(call_on_input)


def build_runs(
    baselines: Mapping[str, Baseline | Mapping[str, Baseline]], run: Callable[[Baseline], Any]
) -> dict[str, Run | dict[str, Run]]:
    """Bind `run` to each baseline and each variant, in the form that `compare_speed` takes."""
    return {
        name: partial(run, value) if isinstance(value, Baseline) else build_runs(value, run)
        for name, value in baselines.items()
    }


def build_nnsight_recorder(baseline: TransformersBaseline, layer: int) -> Callable[[list], Tensor]:
    """Return a function that records the last token of each prompt, on a copy of the model."""
    from nnsight import NNsight

    module = deepcopy(baseline.module.base_model)
    traced: Any = NNsight(module)
    blocks_name = next(
        name for name, child in module.named_children() if isinstance(child, nn.ModuleList)
    )
    block = getattr(traced, blocks_name)[layer]

    @torch.no_grad()
    def record(prompts: list[str]) -> Tensor:
        activations = torch.empty(len(prompts), baseline.model.cfg.d_model)
        with select_matmul_backend(baseline.model):
            for batch in baseline.build_batches(prompts):
                with traced.trace(batch.tokens, use_cache=False) as tracer:
                    activations[batch.indices] = batch.select_last(block.output).cpu().float()
                    tracer.stop()
        return activations

    return record


def apply_edits(
    edits: Sequence[Callable],
    edit_indices: Int[Tensor, " batch"],
    positions: Int[Tensor, " batch"],
    activation: Float[Tensor, "batch position width"],
) -> Float[Tensor, "batch position width"]:
    """Apply `edits[edit_indices[i]]` to row `i` at `positions[i]`, in place."""
    for edit_index in edit_indices.unique():
        rows = (edit_indices == edit_index).nonzero()[:, 0]
        edited = edits[edit_index](activation[rows, positions[rows]])
        activation[rows, positions[rows]] = edited.to(activation)
    return activation


def restrict_logits(unembedding: nn.Module, positions: Int[Tensor, " batch"]) -> RemovableHandle:
    """Unembed only one position of each row, until the handle is removed."""
    rows = torch.arange(len(positions))
    return unembedding.register_forward_pre_hook(lambda _, args: args[0][rows, positions][:, None])


def compute_log_probs(
    logits: Float[Tensor, "batch vocabulary"], token_ids: list[int]
) -> Float[Tensor, "batch token"]:
    """Return the log-probabilities of `token_ids`, in float32."""
    return logits.log_softmax(-1, dtype=torch.float32)[:, token_ids]


def merge_outputs(batches: Sequence[Batch], outputs: Sequence[Tensor]) -> Tensor:
    """Return the rows of the batches' `outputs` in prompt order, in float32 on the CPU."""
    order = torch.cat([batch.indices for batch in batches]).argsort()
    return torch.cat(list(outputs))[order].float().cpu()


def _call_without_hook_point(function: Callable, activation: Tensor, hook: object) -> Any:
    return function(activation)


def _stop_forward(activation: Tensor) -> None:
    raise _StopForward
