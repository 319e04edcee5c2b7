"""Prefix caching for models that cannot be packed, because some layers have no keys and values.

A recurrent state exists only where a forward pass ends. So a batch runs in up to three segments:
the prefix that all prompts share, its distinct continuations, and a suffix for each row.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, product

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_cyclic.models import Hook, flatten_tokens, get_first_affected_layer, stop_forward
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.tokenization import ALL_POSITIONS, PrefixArgmaxIds, PrefixLogProbs, Tokens

from .batch_edits import BatchEdits
from .batched_runner import BatchedRunner, RowRunner
from .budget import TokenBudget, batch_by_cost
from .job import BatchTokens, Job
from .runner import LayerRows, Pair
from .state_cache import (
    PrefixStates,
    create_empty_states,
    extend_states,
    find_unique_rows,
    run_suffixes,
)

TokenMatrix = Int[np.ndarray, "sequence position"]
# Maps the positions of a segment, each sequence's row and the row count to the hooks of its pass.
HookBuilder = Callable[[range, np.ndarray, int], list[Hook]]

_MIN_SEGMENT_LENGTH = 2  # on one token, mixers use a decoding kernel that may have no gradient
_MIN_NONPAD_FRACTION = 0.9  # of a padded suffix
# The costs are in tokens.
_ROW_COST = 4  # the time to copy and scan one row's states
_PASS_COST = 32  # the time to read the weights
_STATE_COST = 64  # the memory of one row's states in all layers
_KEYS_PER_TOKEN = 8  # the cached positions that take as much memory, in one layer, as a new token


class StateCacheRunner(BatchedRunner):
    """A runner that continues transformers' own cache. It retains only the common prefix's states.

    Generation runs in plain batches.
    """

    def __init__(self, job: Job, prompt_indices: Sequence[int], budget: TokenBudget) -> None:
        sequences = [job.prompts.tokens[index] for index in prompt_indices]
        extremes = _pad_sequences([min(sequences), max(sequences)])
        common_length = int((extremes[0] == extremes[1]).cumprod().sum())
        length = min(common_length, min(map(len, sequences)) - _MIN_SEGMENT_LENGTH)
        self._root_tokens = extremes[:1, : length if length >= _MIN_SEGMENT_LENGTH else 0]
        self._root_cache = None
        super().__init__(job, prompt_indices, budget)

    def _run_prefill(self, job: Job) -> LayerRows:
        if job.records_plans or not (job.recorded_hooks or job.reducer):
            return {}
        prompt_indices = np.array(self.prompt_indices)
        activations: dict[str, list[Tensor]] = {spec.hook_name: [] for spec in job.recorded_hooks}
        token_orders = []
        if activations:
            recorded_tokens = self._locate_tokens(job, job.last_recorded_hook.token_positions)
        if job.reducer:
            all_tokens = self._locate_tokens(job, job.prompts.resolve_positions(ALL_POSITIONS))

        def store_rows(name: str, rows: DeviceCachedArray, activation: Tensor) -> None:
            activations[name].append(rows.gather_rows(flatten_tokens(activation)))

        def build_hooks(
            batch: np.ndarray, segment: range, rows: np.ndarray, row_count: int
        ) -> list[Hook]:
            offsets = np.full(len(prompt_indices), -1)
            offsets[batch] = rows * len(segment)

            def locate(sequences: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
                is_in_segment = (positions >= segment.start) & (positions < segment.stop)
                indices = np.flatnonzero(is_in_segment & (offsets[sequences] >= 0))
                return indices, offsets[sequences[indices]] + positions[indices] - segment.start

            hooks: list[Hook] = []
            if activations:
                indices, token_rows = locate(*recorded_tokens)
                token_orders.append(indices)
                gathered = DeviceCachedArray(token_rows)
                hooks += [(name, partial(store_rows, name, gathered)) for name in activations]
            if not job.reducer:
                return [*hooks, (job.last_recorded_hook.hook_name, stop_forward)]
            indices, token_rows = locate(*all_tokens)
            sequences, positions = (array[indices] for array in all_tokens)
            shape = (row_count, len(segment))
            tokens = BatchTokens(prompt_indices[sequences], positions, token_rows, shape)
            return hooks + job.reducer.build_hooks(tokens, self._reduced_outputs)

        sequences = np.arange(len(prompt_indices))
        root = create_empty_states(len(sequences))
        if self._root_tokens.size:
            root_matrix = self._root_tokens.repeat(len(sequences), axis=0)
            root = self._extend_states(root, root_matrix, partial(build_hooks, sequences))
        lengths = job.prompts.lengths[prompt_indices]
        for batch in self._batch_by_length(lengths, root.length):
            matrix = _pad_sequences([job.prompts.tokens[index] for index in prompt_indices[batch]])
            max_start = lengths[batch].min() - _MIN_SEGMENT_LENGTH
            build_batch_hooks = partial(build_hooks, batch)
            states = self._share_prefixes(root.select(batch), matrix, max_start, build_batch_hooks)
            segment = range(states.length, matrix.shape[1])
            hooks = build_batch_hooks(segment, np.arange(len(batch)), len(batch))
            run_suffixes(self.model, states, matrix[:, states.length :], hooks, np.zeros(1, int))
        order = DeviceCachedArray(np.hstack([np.arange(0), *token_orders]).argsort())
        return {
            spec.layer: order.gather_rows(torch.cat(activations[spec.hook_name]))
            for spec in job.recorded_hooks
        }

    def _batch_by_length(
        self, lengths: Int[np.ndarray, " sequence"], root_length: int
    ) -> Iterator[np.ndarray]:
        """Yield batches of indices, longest first, whose suffixes need little padding."""
        pending = (-lengths).argsort(kind="stable")
        while pending.size:
            suffix_lengths = lengths[pending] - root_length + _ROW_COST
            similar_count = (suffix_lengths >= _MIN_NONPAD_FRACTION * suffix_lengths[0]).sum()
            cost = _count_row_tokens(lengths[pending[0]], root_length)
            size = np.clip(self.budget.max_chunk_tokens // cost, 1, similar_count)
            yield pending[:size]
            pending = pending[size:]

    def _iter_pairs(self, job: Job, prompt_indices: list[int]) -> Iterable[Pair]:
        pairs = (pair[::-1] for pair in product(prompt_indices, range(len(job.plans))))
        return sorted(pairs, key=partial(_get_pair_shape, job))

    def _batch_pairs(self, job: Job, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        prefixes = self.readout.answer_prefixes
        for (_, start, prompt_length), items in groupby(pairs, partial(_get_pair_shape, job)):
            group = list(items)
            length = prompt_length + max(map(len, prefixes))
            plan_count = max(Counter(index for _, index in group).values())
            if plan_count * len(prefixes) > 1:  # each prompt's states are stored once
                cost = len(prefixes) * _count_row_tokens(length, start)
                cost += max(_STATE_COST, start) // plan_count + 1
            else:
                cost = _count_row_tokens(length, min(start, self._root_tokens.size))
            yield from batch_by_cost(group, lambda _: 1, self.budget.max_chunk_tokens // cost)

    def _run_edited(
        self, edits: BatchEdits, pairs: list[Pair]
    ) -> tuple[PrefixLogProbs, PrefixArgmaxIds]:
        job = edits.job
        prefixes = self.readout.answer_prefixes
        sequences = [job.prompts.tokens[index] + ids for _, index in pairs for ids in prefixes]
        matrix = _pad_sequences(sequences)
        start, run_rows = self._prepare_suffixes(edits, matrix)
        suffixes = matrix[:, start:]
        rows = np.arange(len(matrix))
        lengths = np.array(list(map(len, sequences)))
        offsets = rows * suffixes.shape[1] - start
        hooks = edits.build_hooks(rows // len(prefixes), offsets, lengths, range(suffixes.size))
        logits = run_rows(hooks, offsets + lengths - 1)
        assert logits is not None
        if job.vocabulary is not None:
            logits = logits[:, job.vocabulary]
        log_probs, argmax_ids = self._build_logit_reducer(job)(logits)
        return log_probs.unflatten(0, (-1, len(prefixes))), argmax_ids.view(-1, len(prefixes))

    def _prepare_pass(self, edits: BatchEdits) -> tuple[int, RowRunner]:
        sequences = [edits.job.prompts.tokens[index] for index in edits.prompt_indices]
        return self._prepare_suffixes(edits, np.array(sequences))

    def _prepare_suffixes(self, edits: BatchEdits, matrix: TokenMatrix) -> tuple[int, RowRunner]:
        """Run the unedited prefixes of `matrix`. Return their length, and a pass over the rest."""
        pair = (edits.plan_indices[0], edits.prompt_indices[0])
        first_layer, max_start, _ = _get_pair_shape(edits.job, pair)
        states = create_empty_states(len(matrix))
        if 0 < self._root_tokens.size <= max_start:
            if self._root_cache is None:
                self._root_cache = extend_states(self.model, states, self._root_tokens, [])
            states = PrefixStates(self._root_cache, self._root_tokens.size, states.row_indices)
        states = self._share_prefixes(states, matrix, max_start, lambda *_: [])
        suffixes = matrix[:, states.length :]
        return states.length, partial(
            run_suffixes, self.model, states, suffixes, first_layer=first_layer
        )

    def _share_prefixes(
        self, states: PrefixStates, matrix: TokenMatrix, max_length: int, build_hooks: HookBuilder
    ) -> PrefixStates:
        """Extend `states` to the prefix length, at most `max_length`, that saves the most work."""
        lengths = np.arange(states.length + _MIN_SEGMENT_LENGTH, max_length + 1)
        if not lengths.size:
            return states
        prefixes = np.unique(matrix[:, :max_length], axis=0)
        is_distinct = np.logical_or.accumulate(prefixes[1:] != prefixes[:-1], axis=1)
        row_counts = 1 + is_distinct.sum(axis=0)[lengths - 1]
        savings = (len(matrix) - row_counts) * (lengths - states.length)
        savings -= row_counts * _ROW_COST + _PASS_COST
        max_row_counts = self.budget.max_chunk_tokens // np.maximum(_STATE_COST, lengths)
        savings[row_counts > np.maximum(max_row_counts, 1)] = 0
        if savings.max() <= 0:
            return states
        return self._extend_states(states, matrix[:, : lengths[savings.argmax()]], build_hooks)

    def _extend_states(
        self, states: PrefixStates, prefixes: TokenMatrix, build_hooks: HookBuilder
    ) -> PrefixStates:
        """Run each distinct row of `prefixes` once, from the end of `states`."""
        unique, rows = find_unique_rows(prefixes)
        segment = range(states.length, prefixes.shape[1])
        hooks = build_hooks(segment, rows, len(unique))
        tokens = prefixes[unique, segment.start :]
        cache = extend_states(self.model, states.select(unique), tokens, hooks)
        return PrefixStates(cache, segment.stop, rows)


def _get_pair_shape(job: Job, pair: Pair) -> tuple[int, int, int]:
    """Return a pair's first edited layer, the latest start of its suffix, and its prompt length."""
    plan_index, prompt_index = pair
    plan = job.plans[plan_index]
    length = int(job.prompts.lengths[prompt_index])
    start = min(int(plan.first_positions[prompt_index]), length - _MIN_SEGMENT_LENGTH)
    first_layer = plan.first_layer
    for spec in job.recorded_hooks if job.records_plans else ():  # it runs what it reads
        start = min(start, int(spec.token_positions.start_positions[prompt_index]))
        first_layer = min(first_layer, get_first_affected_layer(spec.layer, spec.site))
    return first_layer, max(start, 0), length


def _count_row_tokens(length: int, start: int) -> int:
    """Return the cost of the suffix from `start` of a sequence of `length` tokens."""
    return length - start + _ROW_COST + start // _KEYS_PER_TOKEN


def _pad_sequences(sequences: Sequence[Tokens]) -> TokenMatrix:
    length = max(map(len, sequences))
    return np.array([ids + (0,) * (length - len(ids)) for ids in sequences])
