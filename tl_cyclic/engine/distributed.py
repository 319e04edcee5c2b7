"""Shard work across the processes that `torchrun` or `accelerate launch` started.

Every collective is one all-gather, in which a process sends either a value or its error. So the
error of one process is raised by the others at whichever collective they reach next.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import distributed
lazy from accelerate import PartialState

from tl_cyclic.models import compute_weight_checksums

from .job import Job

_is_spmd = ContextVar("is_spmd", default=False)
_SENT_FLAG = "_tl_cyclic_is_sent"  # set on an error that every process already has


class _Failure(NamedTuple):
    """The message of a process that raised an error."""

    error: Exception


def spmd_mode() -> AbstractContextManager:
    """Declare that every process makes the same calls with the same edits, as the CLI does."""
    return _is_spmd.set(True)


def get_world_size() -> int:
    """Return the number of processes, and join their group if a launcher started several."""
    if os.environ.get("TL_CYCLIC_SHARE") == "0" or not distributed.is_available():
        return 1
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        PartialState(cpu=not torch.cuda.is_available())  # joins the group, and takes a GPU
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_main_process() -> bool:
    return get_world_size() == 1 or distributed.get_rank() == 0


def can_shard_job(job: Job, is_requested: bool) -> bool:
    """Return whether all ranks have the same job.

    This is a collective call, so it returns False at once unless `is_requested` or in `spmd_mode`.
    """
    if not (is_requested or _is_spmd.get()) or get_world_size() == 1:
        return False
    requests = _gather_results(partial(_identify_request, job))
    return None not in requests and len(set(requests)) == 1


def _identify_request(job: Job) -> tuple | None:
    """Return a key that is equal for jobs that can be sharded, or None if `job` cannot be."""
    has_feature_space = not all(isinstance(spec.site, str) for spec in job.recorded_hooks)
    if job.has_hooks_or_patches or has_feature_space or job.records_plans:
        return None
    checksums = () if _is_spmd.get() else compute_weight_checksums(job.model)
    return job.compute_digest(job.model.cfg.model_name), checksums


def broadcast_from_main[Result](value: Result) -> Result:
    """Return rank 0's `value` in `spmd_mode`, because training on a GPU is not deterministic."""
    return all_gather(value)[0] if _is_spmd.get() and get_world_size() > 1 else value


def all_gather(value: Any) -> list:
    """Return every process's value in rank order, or raise the error that one of them sent."""
    messages = _exchange_messages(value)
    for rank, message in enumerate(messages):
        if isinstance(message, _Failure):
            message.error.add_note(f"Raised in the process of rank {rank}.")
            vars(message.error)[_SENT_FLAG] = True
            raise message.error
    return messages


def synchronize_processes() -> None:
    """Wait for all other processes, and raise the error of any that failed."""
    if get_world_size() > 1:
        all_gather(None)


def send_error(error: Exception) -> None:
    """Make the other processes raise `error` at their next collective, unless they have it."""
    if vars(error).get(_SENT_FLAG) or get_world_size() == 1:
        return
    vars(error)[_SENT_FLAG] = True
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    with suppress(RuntimeError):  # a closed connection must not replace `error`
        _exchange_messages(_Failure(copy))


@contextmanager
def propagate_errors(is_shared: bool) -> Iterator[None]:
    """If `is_shared`, raise any process's error in all. Every process must enter the block."""
    if not is_shared:
        yield
        return
    try:
        yield
    except Exception as error:
        send_error(error)
        raise
    synchronize_processes()


def map_across_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `map(function, items)` in every process, with the items assigned round-robin."""
    rank = distributed.get_rank()
    for batch in batched(items, get_world_size(), strict=False):
        results: list[Result]
        for results in _gather_results(partial(list, map(function, batch[rank : rank + 1]))):
            yield from results


def run_on_main_process[Result](work: Callable[[], Result]) -> Result:
    """Call `work` in rank 0, and return its result in every process."""
    return next(map_across_processes(lambda _: work(), [None]))


def _gather_results[Result](work: Callable[[], Result]) -> list[Result]:
    """Return the result of `work` in every process, or raise in all if it fails in any."""
    try:
        return all_gather(work())
    except Exception as error:
        send_error(error)
        raise


def _exchange_messages(message: Any) -> list:
    messages = [None] * get_world_size()
    distributed.all_gather_object(messages, message)
    return messages
