"""Split a job into chunks of bounded size, with prefix caching wherever it is exact."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from tl_cyclic.models import (
    assume_fixed_structure,
    get_adapter,
    get_hook_manager,
    has_third_party_code,
    needs_state_cache,
)
from tl_cyclic.progress import create_progress_bar
from tl_cyclic.sites import get_hook_site_name

from .batched_runner import BatchedRunner, iter_plain_batches
from .budget import TokenBudget
from .distributed import all_gather, can_shard_job, map_across_processes, propagate_errors
from .job import Job
from .parity_check import verify_packing, verify_packing_limit, warn_fallback_once
from .prefix_tree_runner import PrefixTreeRunner
from .runner import EditedOutput, InterventionOutput, ModelRunner, PrefillOutput
from .state_cache_runner import StateCacheRunner

_MIN_NONPAD_FRACTION = 0.75  # of a padded row

Output = PrefillOutput | InterventionOutput | EditedOutput


class Chunk(NamedTuple):
    """The prompts of one clean run, and whether they run as a prefix tree."""

    is_packed: bool
    prompt_indices: list[int]


def ignore_output(output: object) -> None:
    """Do nothing. This is the default callback."""


@assume_fixed_structure
@torch.no_grad()
def execute_job(
    job: Job,
    description: str,
    *,
    on_clean: Callable[[PrefillOutput], None] = ignore_output,
    on_scores: Callable[[InterventionOutput], None] = ignore_output,
    on_edited: Callable[[EditedOutput], None] = ignore_output,
    only: Iterable[int] | None = None,
    share: bool = False,
) -> None:
    """Run `job`, with one clean run in memory at a time.

    Args:
        job: The job to run.
        description: The label of the progress bar.
        on_clean: The callback for each clean run. It precedes that run's `on_scores` calls.
        on_scores: The callback for each batch of interventions.
        on_edited: The same, for a job that records its plans.
        only: The indices of the prompts to run. By default, all.
        share: Whether to shard the job across processes. Each process receives all outputs.
    """

    def run_chunk(chunk: Chunk) -> Iterator[Output]:
        for runner in iter_runners(job, budget, chunk):
            yield runner.prefill_output
            run_plans = runner.record_plans if job.records_plans else runner.run_interventions
            yield from run_plans(job)
            del runner  # free its caches before the next prefill

    is_sharded = can_shard_job(job, share)
    with propagate_errors(is_sharded):
        budget = TokenBudget.from_job(job)
        if is_sharded:  # all processes must compute the same chunks
            budget.max_batch_tokens = min(all_gather(budget.max_batch_tokens))
        chunks = list(schedule_batches(job, budget, only))
        total = sum(len(chunk.prompt_indices) for chunk in chunks) * (1 + len(job.plans))
        outputs: Iterable[Iterable[Output]] = map(run_chunk, chunks)
        if is_sharded:
            outputs = map_across_processes(lambda chunk: list(run_chunk(chunk)), chunks)
        manager = get_hook_manager(job.model)
        with manager.lock, manager.open_scope(), create_progress_bar(description, total) as bar:
            for output in chain.from_iterable(outputs):
                if isinstance(output, PrefillOutput):
                    on_clean(output)
                elif isinstance(output, EditedOutput):
                    on_edited(output)
                else:
                    on_scores(output)
                bar.update(len(output.prompt_indices))


def iter_runners(
    job: Job, budget: TokenBudget, chunk: Chunk, retry_count: int = 0
) -> Iterator[ModelRunner]:
    """Prefill `chunk`, and split it again if the budget has shrunk since it was scheduled.

    `retry_count` is the value of `budget.retry_count` when `chunk` was scheduled.
    """
    runners = []  # popping it leaves this frame with no reference to the runner's caches
    if retry_count == budget.retry_count:
        with budget.retry_on_oom():
            runners.append(create_runner(job, budget, *chunk))
    if runners:
        yield runners.pop()
        return
    retry_count = budget.retry_count
    for smaller_chunk in list(schedule_batches(job, budget, chunk.prompt_indices)):
        yield from iter_runners(job, budget, smaller_chunk, retry_count)


def create_runner(
    job: Job, budget: TokenBudget, is_packed: bool, prompt_indices: list[int]
) -> ModelRunner:
    """Prefill these prompts with prefix caching, or as a plain batch."""
    caching_class = StateCacheRunner if needs_state_cache(job.model) else PrefixTreeRunner
    runner_class = caching_class if is_packed else BatchedRunner
    return runner_class(job, prompt_indices, budget)


def schedule_batches(
    job: Job, budget: TokenBudget, only: Iterable[int] | None = None, max_tree_nodes: int = 0
) -> Iterator[Chunk]:
    """Yield the chunks of all prompts or `only` some. `max_tree_nodes` overrides the budget."""
    is_packable = _can_pack_job(job)
    # A third-party hook may read `activation[:, -1]`, so it must not receive padding.
    allows_padding = job.reducer and not has_third_party_code(job.model)
    min_nonpad_fraction = _MIN_NONPAD_FRACTION if allows_padding else 1
    indices_by_readout = defaultdict(list)
    selected = np.arange(len(job.prompts)) if only is None else np.fromiter(only, np.int64)
    for index in selected[job.prompts.sequences.select(selected).argsort()].tolist():
        indices_by_readout[job.readouts[index]].append(index)
    limit = 0
    verified_length = 0
    for readout, indices in indices_by_readout.items():
        suffix_length = max(map(len, readout.answer_prefixes)) + job.max_new_tokens
        lengths = job.prompts.lengths[indices]
        sequence_length = int(lengths.max()) + suffix_length
        if is_packable and sequence_length > verified_length:
            limit = verify_packing_limit(job.model, sequence_length)
            verified_length = sequence_length
        is_packed = lengths + suffix_length <= limit
        if is_packable and not is_packed.all():
            reason = f"packing is exact only up to {limit:,} tokens, and some prompts are longer"
            warn_fallback_once(job.model, reason)
        max_nodes = max_tree_nodes or budget.max_chunk_tokens
        packed = np.array(indices)[is_packed]
        for tree in _split_into_trees(job, packed, len(readout.answer_prefixes), max_nodes):
            yield Chunk(True, tree)
        unpacked = set(np.array(indices)[~is_packed].tolist())
        groups = _group_by_padded_length(job, unpacked, min_nonpad_fraction)
        for length, group in groups.items():
            for batch in iter_plain_batches(group, length, budget):
                yield Chunk(False, batch)


def _can_pack_job(job: Job) -> bool:
    """Return whether the job's reducer, model and hooks all support prefix caching."""
    if (job.reducer and not job.reducer.is_tokenwise) or not verify_packing(job.model):
        return False
    if needs_state_cache(job.model) and (job.attached_edits or job.raw_hook_names):
        reason = "its architecture supports it only at named sites, and without attached edits"
        warn_fallback_once(job.model, reason)
        return False
    adapter = get_adapter(job.model)
    unsupported = [name for name in job.raw_hook_names if not adapter.supports_hook(name)]
    if unsupported:
        site = get_hook_site_name(min(unsupported))
        warn_fallback_once(job.model, f"the hook {site} is not supported in packed batches")
    return not unsupported


def _group_by_padded_length(
    job: Job, prompt_indices: set[int], min_nonpad_fraction: float
) -> dict[int, list[int]]:
    """Group prompts, longest first, so that each fills `min_nonpad_fraction` of its row."""
    tokens = job.prompts.tokens
    groups = defaultdict(list)
    padded_length = 0
    for index in sorted(prompt_indices, key=lambda index: (-len(tokens[index]), index)):
        if not 0 < min_nonpad_fraction * padded_length <= len(tokens[index]):
            padded_length = len(tokens[index])
        groups[padded_length].append(index)
    return groups


def _split_into_trees(
    job: Job, prompt_indices: Int[np.ndarray, " prompt"], prefix_count: int, max_nodes: int
) -> Iterator[list[int]]:
    """Split sorted prompts into trees. Each tree recomputes the prefix that they share."""
    if not prompt_indices.size:
        return
    sequences = job.prompts.sequences.select(prompt_indices)
    match_lengths = sequences.count_common_prefixes()
    # The cost is at least 1, so that duplicates cannot grow a run's recordings without bound.
    node_counts = np.maximum(sequences.lengths - match_lengths + prefix_count - 1, 1)
    max_nodes = max(max_nodes, 4 * np.sort(match_lengths)[len(match_lengths) // 2])
    totals = np.append(0, node_counts.cumsum())
    start = 0
    while start < len(prompt_indices):
        stop = max(totals.searchsorted(totals[start] + max_nodes, side="right") - 1, start + 1)
        yield prompt_indices[start:stop].tolist()
        start = stop
