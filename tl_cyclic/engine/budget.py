"""Choose batch sizes that suit a CPU's caches, or fit in an accelerator's free memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from math import log2
from typing import Any

import torch

from tl_cyclic.models import get_input_device

from .job import Job

CPU_BATCH_TOKENS = 1024
MAX_BATCH_TOKENS = 2**14
_MIN_BATCH_TOKENS = 16
_LONG_PROMPT_LENGTH = 1024  # a prompt that spans two batches repeats part of its attention
_LOGITS_PER_NODE = 7_000  # on a CPU, a larger chunk of logits would fault in new pages each time
_FREE_MEMORY_FRACTION = 0.5
_DEFAULT_FREE_BYTES = 2**33  # for a device that does not report its free memory
# MPS, the CPU allocator and cuBLAS raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    has_message = any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, RuntimeError) and has_message


class TokenBudget:
    """The size limits of a job's forward passes.

    Attributes:
        max_batch_tokens: The number of tree nodes in a packed batch. The other limits follow it.
        retry_count: How often an out-of-memory error has halved `max_batch_tokens`.
    """

    def __init__(self, max_batch_tokens: int) -> None:
        self.max_batch_tokens = max_batch_tokens
        self.retry_count = 0

    @classmethod
    def from_job(cls, job: Job) -> TokenBudget:
        """Choose a power of two, so that a rerun seldom has other batches and other rounding."""
        if get_input_device(job.model).type == "cpu":
            is_long = job.prompts.lengths.max() > _LONG_PROMPT_LENGTH
            return cls(2 * CPU_BATCH_TOKENS if is_long else CPU_BATCH_TOKENS)
        devices = {next(block.parameters()).device for block in job.model.blocks}
        free_bytes = min(map(_get_free_bytes, devices))
        max_tokens_in_memory = _FREE_MEMORY_FRACTION * free_bytes / _estimate_bytes_per_node(job)
        exponent = int(log2(max(max_tokens_in_memory, _MIN_BATCH_TOKENS)))
        return cls(min(2**exponent, MAX_BATCH_TOKENS))

    @property
    def max_chunk_tokens(self) -> int:
        """The number of tokens in a prefix tree, or in a plain batch."""
        return 2 * self.max_batch_tokens

    @property
    def max_logits(self) -> int:
        """The number of logits that are computed at once."""
        return _LOGITS_PER_NODE * self.max_batch_tokens

    @contextmanager
    def retry_on_oom(self) -> Iterator[None]:
        """Suppress an out-of-memory error and halve the budget, so that the caller can retry."""
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error) or self.max_batch_tokens <= _MIN_BATCH_TOKENS:
                raise
            self.max_batch_tokens //= 2
            self.retry_count += 1


def batch_by_cost[Item](
    items: Iterable[Item], get_cost: Callable[[Item], int], max_cost: int
) -> Iterator[list[Item]]:
    """Yield batches of consecutive items within `max_cost`. A costlier item is its own batch."""
    batch: list[Item] = []
    total_cost = 0
    for item in items:
        cost = get_cost(item)
        if batch and total_cost + cost > max_cost:
            yield batch
            batch = []
            total_cost = 0
        batch.append(item)
        total_cost += cost
    if batch:
        yield batch


def _get_free_bytes(device: torch.device) -> int:
    """Return the free memory of `device`, including what torch has reserved but not allocated."""
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "recommended_max_memory"):
        return backend.recommended_max_memory() - backend.current_allocated_memory()
    if not hasattr(backend, "mem_get_info"):
        return _DEFAULT_FREE_BYTES
    unallocated_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + unallocated_bytes


def _estimate_bytes_per_node(job: Job) -> int:
    """Return an upper bound: one block's activations, logits, and what a tree caches."""
    cfg = job.model.cfg
    d_mlp = cfg.d_mlp or cfg.d_model
    key_count = 2 * int(job.prompts.lengths.max()) + 64
    cached_vectors = 2 * cfg.n_layers + len(job.entry_layers) + len(job.cached_hooks)
    cached_elements = cached_vectors * cfg.d_model + len(job.recorded_hooks) * d_mlp
    block_elements = 4 * d_mlp + 12 * cfg.d_model
    float32_elements = 3 * cfg.n_heads * key_count
    if job.plans:
        float32_elements += 3 * _LOGITS_PER_NODE
    return cfg.dtype.itemsize * (block_elements + 2 * cached_elements) + 4 * float32_elements
