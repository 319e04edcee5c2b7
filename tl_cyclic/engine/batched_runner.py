"""The fallback runner, for any model and any hooks: whole prompts in plain batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from math import ceil
from typing import cast

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from tl_cyclic.edits import HookSite
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    Activation,
    Hook,
    Logits,
    disable_attached_hooks,
    flatten_tokens,
    get_hook_name,
    get_input_device,
    inference_context,
    register_hooks,
    stop_forward,
)
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.tasks import Indices
from tl_cyclic.tokenization import (
    ALL_POSITIONS,
    ForwardContext,
    PrefixArgmaxIds,
    PrefixLogProbs,
    Tokens,
    WindowedPrompts,
)

from .batch_edits import BatchEdits
from .budget import TokenBudget, batch_by_cost
from .forward_context import set_forward_context
from .job import BatchTokens, Job
from .runner import Continuation, LayerRows, ModelRunner, Pair, PerToken, compute_token_losses
from .state_cache import select_logit_rows

LastTokens = Float[Tensor, "prompt width"]
# Runs hooks, and returns the logits at rows of the flattened batch, or None if a hook stops it.
RowRunner = Callable[[list[Hook], PerToken], Logits | None]

LAST_TOKEN_BATCH_SIZE = 4096  # in tokens
_LOSS_CHUNK_SIZE = 256  # in rows
_MIN_SEQUENCE_COST = 8  # in tokens; it bounds the logits of very short prompts


def iter_plain_batches[Item](
    items: Iterable[Item], length: int, budget: TokenBudget
) -> Iterator[list[Item]]:
    """Yield batches of `items`, each of which stands for a sequence of `length` tokens."""
    return batch_by_cost(items, lambda _: max(length, _MIN_SEQUENCE_COST), budget.max_chunk_tokens)


class BatchedRunner(ModelRunner):
    """A runner for prompts of equal length, so that `activation[:, -1]` is never padding.

    Only a job with a reducer, on a model without third-party hooks, has right-padded prompts.
    """

    def compute_next_logits(self, job: Job, continuations: Sequence[Continuation]) -> Logits:
        edits = self._build_continuation_edits(job, continuations)
        sequences = list(enumerate(continuation.tokens for continuation in continuations))
        return self._run_sequences(edits, sequences, lambda logits: (logits,))[0]

    def _run_prefill(self, job: Job) -> LayerRows:
        if job.records_plans:  # every plan runs in full
            return {}
        padded_length = int(job.prompts.lengths[self.prompt_indices].max())
        activations: LayerRows = {}
        hooks = []
        if job.recorded_hooks:
            rows, positions = self._locate_tokens(job, job.last_recorded_hook.token_positions)
            hooks = _build_store_hooks(job, rows * padded_length + positions, activations)
        if job.reducer:
            rows, positions = self._locate_tokens(job, job.prompts.resolve_positions(ALL_POSITIONS))
            batch_tokens = BatchTokens(
                prompt_indices=np.array(self.prompt_indices)[rows],
                positions=positions,
                row_indices=rows * padded_length + positions,
                shape=(len(self.prompt_indices), padded_length),
            )
            hooks += job.reducer.build_hooks(batch_tokens, self._reduced_outputs)
        elif hooks:
            hooks.append((job.last_recorded_hook.hook_name, stop_forward))
        if hooks:
            sequences = (job.prompts.tokens[index] for index in self.prompt_indices)
            padded = [ids + (0,) * (padded_length - len(ids)) for ids in sequences]
            with register_hooks(self.model, hooks):
                _run_forward(job, self.prompt_indices, padded)
        return activations

    def _record_edited(
        self, edits: BatchEdits, pair_indices: PerToken, positions: PerToken
    ) -> tuple[Bool[np.ndarray, " token"], LayerRows]:
        job = edits.job
        start, run_rows = self._prepare_pass(edits)
        lengths = job.prompts.lengths[edits.prompt_indices]
        offsets = (lengths - start).cumsum() - lengths
        token_range = range((lengths - start).sum())
        hooks = edits.build_hooks(np.arange(len(lengths)), offsets, lengths, token_range)
        rows = offsets[pair_indices] + positions
        activations: LayerRows = {}
        if job.is_loss:
            logits = cast(Tensor, run_rows(hooks, rows)).split(_LOSS_CHUNK_SIZE)
            prompt_indices = edits.prompt_indices[pair_indices]
            activations = compute_token_losses(job, logits, prompt_indices, positions)
        else:
            hooks += _build_store_hooks(job, rows, activations)
            run_rows([*hooks, (job.last_recorded_hook.hook_name, stop_forward)], rows)
        return np.ones(len(rows), dtype=bool), activations

    def _prepare_pass(self, edits: BatchEdits) -> tuple[int, RowRunner]:
        """Return the first position that a pass over these prompts computes, and that pass."""
        job = edits.job

        def run_rows(hooks: list[Hook], rows: PerToken) -> Logits | None:
            sequences = [job.prompts.tokens[index] for index in edits.prompt_indices]
            with register_hooks(job.model, hooks) as manager:
                manager.add_forward_pre_hook(job.model.unembed, partial(select_logit_rows, rows))
                return _run_forward(job, edits.prompt_indices, sequences)[:, 0]
            return None

        return 0, run_rows

    def _iter_pairs(self, job: Job, prompt_indices: list[int]) -> Iterable[Pair]:
        return product(range(len(job.plans)), prompt_indices)

    def _batch_pairs(self, job: Job, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        length = len(job.prompts.tokens[self.prompt_indices[0]])
        return iter_plain_batches(pairs, length, self.budget)

    def _run_edited(
        self, edits: BatchEdits, pairs: list[Pair]
    ) -> tuple[PrefixLogProbs, PrefixArgmaxIds]:
        prefixes = self.readout.answer_prefixes
        sequences = [
            (pair_index, edits.job.prompts.tokens[prompt_index] + prefix)
            for pair_index, (_, prompt_index) in enumerate(pairs)
            for prefix in prefixes
        ]
        reduce_logits = self._build_logit_reducer(edits.job)
        log_probs, argmax_ids = self._run_sequences(edits, sequences, reduce_logits)
        return log_probs.unflatten(0, (-1, len(prefixes))), argmax_ids.view(-1, len(prefixes))

    def _run_sequences(
        self,
        edits: BatchEdits,
        sequences: list[tuple[int, Tokens]],
        reduce_logits: Callable[[Logits], tuple],
    ) -> list[Tensor]:
        """Return the reduced last-token logits of each (pair index, tokens) in `sequences`."""
        job = edits.job
        indices_by_length = defaultdict(list)
        for index, (_, tokens) in enumerate(sequences):
            indices_by_length[len(tokens)].append(index)
        order = []
        results = []
        for length, indices in indices_by_length.items():
            for batch in iter_plain_batches(indices, length, self.budget):
                pair_indices = np.array([sequences[index][0] for index in batch])
                token_ids = [sequences[index][1] for index in batch]
                lengths = np.full(len(batch), length)
                offsets = lengths.cumsum() - length
                hooks = edits.build_hooks(pair_indices, offsets, lengths, range(lengths.sum()))
                with register_hooks(job.model, hooks) as manager:
                    manager.add_forward_pre_hook(job.model.unembed, _select_last_position)
                    logits = _run_forward(job, edits.prompt_indices[pair_indices], token_ids)[:, -1]
                if job.vocabulary is not None:
                    logits = logits[:, job.vocabulary]
                results.append(reduce_logits(logits))
                order += batch
        inverse_order = np.argsort(order).tolist()
        return [torch.cat(chunks)[inverse_order] for chunks in zip(*results, strict=True)]


@torch.no_grad()
def reduce_last_tokens(
    job: Job,
    sites: Sequence[HookSite],
    reduce_batch: Callable[[Indices, LastTokens, list[LastTokens]], None],
) -> None:
    """Call `reduce_batch(prompt_indices, logits, activations)` with each batch's last tokens.

    The prompts must have one length. With a few tokens in a narrow model, a prefix tree costs more
    than it saves. `activations` has a float32 CPU tensor for each of `sites`.
    """
    model = job.model
    tokens = job.prompts.token_array
    names = []
    for hook_site in sites:
        if not np.array_equal(hook_site.position, -1):
            raise InvalidValueError(f"Each of `sites` must have position=-1; got {hook_site}.")
        layer = hook_site.resolve_layer(model.cfg.n_layers).layer
        names.append(get_hook_name(model, layer, hook_site.site))
    activations: dict[str, LastTokens] = {}

    def store_activation(name: str, activation: Activation) -> None:
        activations[name] = activation[:, -1].to("cpu", torch.float32, copy=True)

    hooks: list[Hook] = [(name, partial(store_activation, name)) for name in names]
    batch_count = ceil(len(tokens) / max(LAST_TOKEN_BATCH_SIZE // tokens.shape[1], 1))
    with register_hooks(model, hooks) as manager, inference_context(model, is_large_batch=True):
        # Nothing attends to the last MLP's output, so only its last position is needed.
        mlp = getattr(model.blocks[-1], "mlp", None)
        if mlp is not None and not (model.cfg.attn_only or job.has_hooks_or_patches):
            manager.add_forward_pre_hook(mlp, _select_last_position)
        manager.add_forward_pre_hook(model.unembed, _select_last_position)
        for indices in np.array_split(np.arange(len(tokens)), batch_count):
            logits = _run_forward(job, indices, tokens[indices])[:, -1].to("cpu", torch.float32)
            if not logits.sum().isfinite():
                raise InvalidValueError(
                    "The logits hold NaN or infinity. Check the model's weights and hooks."
                )
            reduce_batch(indices, logits, [activations[name] for name in names])


def _build_store_hooks(job: Job, rows: PerToken, activations: LayerRows) -> list[Hook]:
    """Return hooks that put these rows of each recorded hook in `activations`."""
    row_indices = DeviceCachedArray(rows)

    def store_rows(layer: int, activation: Activation) -> None:
        activations[layer] = row_indices.gather_rows(flatten_tokens(activation))

    return [(spec.hook_name, partial(store_rows, spec.layer)) for spec in job.recorded_hooks]


def _select_last_position(module: nn.Module, args: tuple) -> tuple:
    return args[0][:, -1:], *args[1:]


def _run_forward(
    job: Job, prompt_indices: Sequence[int] | Indices, sequences: list[Tokens] | Indices
) -> Float[Tensor, "row position vocabulary"]:
    """Run `sequences`, each of which is a prompt followed by an answer prefix or by padding."""
    tokens = torch.tensor(sequences, device=get_input_device(job.model))
    lengths = job.prompts.lengths[prompt_indices]
    context = ForwardContext(
        prompt_mask=np.arange(lengths.max()) < lengths[:, None],
        columns=range(tokens.shape[1]),
        prompt_indices=np.array(prompt_indices),
        prompt_count=job.prompts.caller_count,
        is_engine_batch=True,
        windows=job.prompts if isinstance(job.prompts, WindowedPrompts) else None,
    )
    with (
        disable_attached_hooks(job.model, disabled=job.attached_edits is None),
        set_forward_context(job.model, context),
    ):
        # Without a mask, a model whose tokenizer pads on the left would search for padding.
        return job.model(tokens, attention_mask=torch.ones_like(tokens))
