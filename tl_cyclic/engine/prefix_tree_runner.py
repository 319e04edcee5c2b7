"""The prefix-caching runner: prompts form a prefix tree, and edited runs are new branches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby, product
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from tl_cyclic.edits import get_input_site
from tl_cyclic.models import (
    Hook,
    Logits,
    disable_attached_hooks,
    get_adapter,
    get_block_input_hook_name,
    get_first_affected_layer,
    get_hook_points,
    get_logit_count,
    register_hooks,
    stop_forward,
)
from tl_cyclic.packing import (
    DeviceCachedArray,
    KVCache,
    PackedBatch,
    PrefixTree,
    TensorBuffer,
    TreeTopology,
    iter_packed_batches,
)
from tl_cyclic.tokenization import ALL_POSITIONS, PrefixArgmaxIds, PrefixLogProbs, TokenPositions

from .attached_edits import AttachedTreeEdits
from .batch_edits import BatchEdits
from .budget import TokenBudget, batch_by_cost
from .job import BatchTokens, HookSpec, Job
from .node_reader import NodeReader, build_store_hook
from .runner import Continuation, LayerRows, ModelRunner, Pair, PerToken, compute_token_losses


class _Branches(NamedTuple):
    """The edited copies of some prompts' last nodes, which are the last nodes of `topology`."""

    topology: TreeTopology
    source_node_ids: Int[np.ndarray, " node"]
    first_positions: Int[np.ndarray, " pair"]
    stops: Int[np.ndarray, " pair"]  # the id after each branch's last node
    layer: int  # the first block to run, or -1 for the embeddings


class PrefixTreeRunner(ModelRunner):
    """A runner that stores a tree's KV cache, and its residual stream where each plan resumes."""

    def __init__(self, job: Job, prompt_indices: Sequence[int], budget: TokenBudget) -> None:
        self._adapter = get_adapter(job.model)
        self._attached_edits = AttachedTreeEdits(job)
        indices = np.array(prompt_indices)
        self._tree = PrefixTree(
            job.prompts.sequences.select(indices),
            indices,
            job.readouts[prompt_indices[0]].answer_prefixes,
            self._attached_edits.iter_cache_keys(indices),
        )
        self._sequence_indices = np.empty(len(job.prompts), dtype=np.int64)  # by prompt index
        self._sequence_indices[indices] = np.arange(len(indices))
        entry_layers = job.entry_layers
        self._plan_indices = list(range(len(job.plans)))
        self._restarts_plans = False
        if job.records_plans:
            self._plan_indices = _find_effective_plans(job)
            entry_layers = frozenset(job.plans[index].first_layer for index in self._plan_indices)
            self._restarts_plans = self._is_restart_cheaper(job, indices)
        self._entry_layers = set(map(self._attached_edits.get_entry_layer, entry_layers))
        self._entry_hooks = {
            layer: get_block_input_hook_name(job.model, layer)
            for layer in self._entry_layers
            if layer >= 0
        }
        cached_hooks = [*self._entry_hooks.values(), *job.cached_hooks]
        if job.max_new_tokens:
            cached_hooks.append(self._final_hook)
        self._activation_cache = {name: TensorBuffer() for name in cached_hooks}
        super().__init__(job, prompt_indices, budget)

    def compute_next_logits(self, job: Job, continuations: Sequence[Continuation]) -> Logits:
        first_new_node = len(self._tree.topology)
        requests = []
        for prompt_index, tokens, plan_index, edit_position in continuations:
            key = None if plan_index is None else (plan_index, prompt_index)  # a separate branch
            requests.append((self._sequence_indices.item(prompt_index), tokens, edit_position, key))
        paths = self._tree.insert_continuations(requests)
        offsets = [
            0 if key is None else path[position - len(tokens)] - position
            for path, (_, tokens, position, key) in zip(paths, requests, strict=True)
        ]
        edits = self._build_continuation_edits(job, continuations)
        pair_indices = np.arange(len(continuations))
        lengths = np.array([continuation.edit_position + 1 for continuation in continuations])
        for batch in self._iter_batches(self._tree.topology, first_new_node):
            hooks = edits.build_hooks(pair_indices, np.array(offsets), lengths, batch.node_range)
            self._prefill_batch(batch, hooks, self._final_hook)
        last_nodes = DeviceCachedArray(np.array([path[-1] for path in paths]))
        hidden = last_nodes.gather_rows(self._activation_cache[self._final_hook].concatenate())
        return self._adapter.compute_logits(hidden)

    @cached_property
    def _final_hook(self) -> str:
        model = self._adapter.model
        return get_block_input_hook_name(model, model.cfg.n_layers)

    def _is_restart_cheaper(self, job: Job, prompt_indices: PerToken) -> bool:
        """Return whether to run every plan from position 0, and the clean run only up to them."""
        if len(self._plan_indices) < len(job.plans) or max(job.entry_layers) < 0:
            return False
        clean_count = sum(plan.first_positions[prompt_indices].sum() for plan in job.plans)
        return clean_count < len(self._tree.topology)

    def _run_prefill(self, job: Job) -> LayerRows:
        specs = job.recorded_hooks
        is_resumed = bool(self._entry_layers or job.cached_hooks)
        stop_hook = self._final_hook if is_resumed else ""
        if self._restarts_plans and self._entry_hooks:
            stop_layer = max(self._entry_hooks)
            stop_hook = self._entry_hooks[stop_layer]
            specs = tuple(spec for spec in specs if _get_resume_layer(spec) < stop_layer)
            is_resumed = False
        elif specs and (job.records_plans or not is_resumed):
            stop_hook = job.last_recorded_hook.hook_name
        recorded_nodes = np.arange(0)
        if specs:
            *tokens, recorded_nodes = self._locate_nodes(job, specs[0].token_positions)
        reader = NodeReader({spec.layer: spec.hook_name for spec in specs}, recorded_nodes)
        if job.reducer:
            all_positions = job.prompts.resolve_positions(ALL_POSITIONS)
            prompt_indices, positions, node_ids = self._locate_nodes(job, all_positions)
        batches = list(self._iter_batches(self._tree.topology))
        self._kv_cache = KVCache(None if is_resumed else batches)
        for batch in batches:
            hooks = reader.build_hooks(batch)
            if job.reducer:
                mask = batch.contains(node_ids)
                rows = node_ids[mask] - batch.node_range.start
                batch_tokens = BatchTokens(prompt_indices[mask], positions[mask], rows, batch.shape)
                hooks += job.reducer.build_hooks(batch_tokens, self._reduced_outputs)
            with self._adapter.hook_manager.open_scope():
                is_last = specs and stop_hook == job.last_recorded_hook.hook_name
                if is_last and not job.cached_hooks and stop_hook not in self._activation_cache:
                    self._skip_unused_mlp_tokens(job, batch, reader.get_rows(batch))
                self._prefill_batch(batch, hooks, stop_hook)
        if not job.max_new_tokens:
            self._kv_cache.drop_below(min(self._entry_layers, default=self.model.cfg.n_layers))
        return self._reduce_rows(job, reader.collect(), *tokens) if specs else {}

    def _get_cached_activations(self, job: Job) -> LayerRows:
        *_, node_ids = self._locate_nodes(job, job.last_recorded_hook.token_positions)
        rows = DeviceCachedArray(node_ids)
        return {
            spec.layer: rows.gather_rows(self._activation_cache[spec.hook_name].concatenate())
            for spec in job.recorded_hooks
        }

    def _reduce_rows(self, job: Job, recorded: LayerRows, *tokens: PerToken) -> LayerRows:
        """Return `recorded`, or its losses. `tokens` are its prompt indices and positions."""
        if not job.is_loss:
            return recorded
        return compute_token_losses(job, self._iter_logits(job, *recorded.values()), *tokens)

    def _locate_nodes(self, job: Job, selection: TokenPositions) -> tuple[np.ndarray, ...]:
        """Return the prompt index, the position and the node id of each selected token."""
        sequences, positions = self._locate_tokens(job, selection)
        prompt_indices = np.array(self.prompt_indices)[sequences]
        return prompt_indices, positions, self._tree.find_nodes(sequences, positions)

    def _iter_batches(self, topology: TreeTopology, first_node: int = 0) -> Iterator[PackedBatch]:
        max_keys = self._adapter.get_max_sequence_length()
        return iter_packed_batches(topology, self.budget.max_batch_tokens, max_keys, first_node)

    @contextmanager
    def _register_hooks(
        self, topology: TreeTopology, batch: PackedBatch, hooks: list[Hook], entry_hook: str = ""
    ) -> Iterator[None]:
        """Replace the model's attached hooks with their packed equivalents, then add `hooks`."""
        attached_hooks = self._attached_edits.build_hooks(topology, batch, entry_hook)
        with (
            disable_attached_hooks(self.model),
            register_hooks(self.model, attached_hooks, require_called=False),
            register_hooks(self.model, hooks),
        ):
            yield

    def _prefill_batch(self, batch: PackedBatch, hooks: list[Hook], stop_hook: str) -> None:
        """Run new nodes from the embedding, and cache what later runs need."""
        for name, buffer in self._activation_cache.items():
            hooks.append(build_store_hook(name, buffer, batch))
        if stop_hook:
            hooks.append((stop_hook, stop_forward))
        with self._register_hooks(self._tree.topology, batch, hooks):
            self._adapter.forward_from_tokens(batch, self._kv_cache)

    def _skip_unused_mlp_tokens(
        self, job: Job, batch: PackedBatch, rows: DeviceCachedArray
    ) -> None:
        """Run the last recorded layer's MLP on `rows` only, since nothing attends to its output."""
        spec = job.last_recorded_hook
        mlp = getattr(self.model.blocks[spec.layer], "mlp", None)
        is_block_output = get_input_site(spec.site) == "resid_post"
        if mlp is None or not is_block_output or self._attached_edits.has_edit_at(spec.layer):
            return
        if not rows.array.size:
            rows = DeviceCachedArray(np.zeros(1, dtype=int))

        def gather_input(module: nn.Module, args: tuple) -> tuple:
            return rows.gather_rows(batch.unpack(args[0]))[None], *args[1:]

        def scatter_output(module: nn.Module, args: tuple, output: Any) -> Any:
            if isinstance(output, tuple):  # the hidden states, then a router's scores
                return scatter_output(module, args, output[0]), *output[1:]
            result = output.new_zeros(batch.node_ids.size, output.shape[-1])
            result.index_copy_(0, rows.to(result.device), output[0])
            return result.unflatten(0, batch.shape)

        self._adapter.hook_manager.add_forward_pre_hook(mlp, gather_input)
        self._adapter.hook_manager.add_forward_hook(mlp, scatter_output)

    def _iter_pairs(self, job: Job, prompt_indices: list[int]) -> Iterator[Pair]:
        plans_by_first_layer = defaultdict(list)
        for index in self._plan_indices if job.records_plans else range(len(job.plans)):
            plans_by_first_layer[job.plans[index].first_layer].append(index)
        for plan_indices in plans_by_first_layer.values():
            # A prompt's plans are adjacent, because they attend to the same keys.
            for prompt_index, plan_index in product(prompt_indices, plan_indices):
                yield plan_index, prompt_index

    def _batch_pairs(self, job: Job, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        column_counts = job.prompts.lengths + len(self.readout.answer_prefixes) - 1

        def count_nodes(pair: Pair) -> int:
            return column_counts.item(pair[1]) - self._get_first_position(job, *pair)

        for _, group in groupby(pairs, lambda pair: job.plans[pair[0]].first_layer):
            yield from batch_by_cost(group, count_nodes, self.budget.max_batch_tokens)

    def _get_first_position(self, job: Job, plan_index: int, prompt_index: int) -> int:
        return (
            0 if self._restarts_plans else job.plans[plan_index].first_positions.item(prompt_index)
        )

    def _run_edited(
        self, edits: BatchEdits, pairs: list[Pair]
    ) -> tuple[PrefixLogProbs, PrefixArgmaxIds]:
        job = edits.job
        branches = self._copy_branches(edits)
        nodes = branches.stops[:, None] + np.arange(-len(self.readout.answer_prefixes), 0)
        reader = NodeReader({0: self._final_hook}, nodes.ravel())
        self._run_branches(edits, branches, reader, self._final_hook)
        logits = self._iter_logits(job, reader.collect()[0])
        outputs = zip(*map(self._build_logit_reducer(job), logits), strict=True)
        log_probs, argmax_ids = (torch.cat(chunks).unflatten(0, nodes.shape) for chunks in outputs)
        return log_probs, argmax_ids

    def _record_edited(
        self, edits: BatchEdits, pair_indices: PerToken, positions: PerToken
    ) -> tuple[Bool[np.ndarray, " token"], LayerRows]:
        job = edits.job
        branches = self._copy_branches(edits)
        mask = positions >= branches.first_positions[pair_indices]
        if not mask.any():
            return mask, {}
        prompt_indices = edits.prompt_indices[pair_indices]
        nodes = branches.stops[pair_indices] - job.prompts.lengths[prompt_indices] + positions
        specs = (spec for spec in job.recorded_hooks if _get_resume_layer(spec) >= branches.layer)
        reader = NodeReader({spec.layer: spec.hook_name for spec in specs}, nodes[mask])
        self._run_branches(edits, branches, reader, job.last_recorded_hook.hook_name)
        return mask, self._reduce_rows(job, reader.collect(), prompt_indices[mask], positions[mask])

    def _copy_branches(self, edits: BatchEdits) -> _Branches:
        """Give each pair its own branch, so that its edits reach no other prompt."""
        job = edits.job
        pairs = zip(edits.plan_indices.tolist(), edits.prompt_indices.tolist(), strict=True)
        first_positions = np.array([self._get_first_position(job, *pair) for pair in pairs])
        sequences = self._sequence_indices[edits.prompt_indices]
        topology, source_node_ids, stops = self._tree.copy_branches(sequences, first_positions)
        if self._restarts_plans:  # no branch attends to a clean node
            stops -= len(self._tree.topology)
            topology = topology.drop_nodes(len(self._tree.topology))
        layer = self._attached_edits.get_entry_layer(job.plans[edits.plan_indices[0]].first_layer)
        return _Branches(topology, source_node_ids, first_positions, stops, layer)

    def _run_branches(
        self, edits: BatchEdits, branches: _Branches, reader: NodeReader, stop_hook: str
    ) -> None:
        """Run the edited branches from their first layer to `stop_hook`."""
        job = edits.job
        topology = branches.topology
        first_node = len(topology) - len(branches.source_node_ids)
        lengths = self._tree.column_counts[self._sequence_indices[edits.prompt_indices]]
        pair_indices = np.arange(len(lengths))
        batches = list(self._iter_batches(topology, first_node))
        kv_cache = self._kv_cache.copy() if first_node else KVCache(batches)
        entry_hook = self._entry_hooks.get(branches.layer, "")
        skips_mlp = job.records_plans and not any(
            spec.layer == job.last_recorded_hook.layer
            for index in np.unique(edits.plan_indices)
            for spec, _ in job.plans[index].edits
        )
        for batch in batches:
            hooks = edits.build_hooks(
                pair_indices, branches.stops - lengths, lengths, batch.node_range
            )
            hooks += [*reader.build_hooks(batch), (stop_hook, stop_forward)]
            with self._register_hooks(topology, batch, hooks, entry_hook):
                if skips_mlp:
                    self._skip_unused_mlp_tokens(job, batch, reader.get_rows(batch))
                if branches.layer < 0:  # the embeddings are edited
                    self._adapter.forward_from_tokens(batch, kv_cache)
                    continue
                sources = DeviceCachedArray(branches.source_node_ids[batch.node_ids - first_node])
                hidden = sources.gather_rows(self._activation_cache[entry_hook].concatenate())
                if branches.layer > 0:  # apply the edits of the skipped block's output
                    hidden = get_hook_points(self.model)[entry_hook](hidden)
                self._adapter.forward_from_layer(batch, hidden, branches.layer, kv_cache)

    def _iter_logits(self, job: Job, hidden: Float[Tensor, "row width"]) -> Iterator[Logits]:
        """Unembed `hidden` in chunks."""
        logit_count = get_logit_count(self.model) if job.vocabulary is None else len(job.vocabulary)
        chunks = hidden.chunk(ceil(len(hidden) * logit_count / self.budget.max_logits))
        return (self._adapter.compute_logits(chunk, job.vocabulary) for chunk in chunks)


def _get_resume_layer(spec: HookSpec) -> int:
    """Return the last layer at which a run can resume, and still reach the hook of `spec`."""
    return get_first_affected_layer(spec.layer, spec.site)


def _find_effective_plans(job: Job) -> list[int]:
    """Return the indices of the plans that can change an activation that `job` records."""
    last_layer = _get_resume_layer(job.last_recorded_hook)
    plans = enumerate(job.plans)
    return [index for index, plan in plans if plan.edits and plan.first_layer <= last_layer]
