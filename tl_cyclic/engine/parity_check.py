"""Enable prefix caching for a model only after its logits match those of a plain forward pass."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import ceil
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import Intervention
from tl_cyclic.errors import PlainBatchesWarning, TLCyclicWarning
from tl_cyclic.models import (
    Model,
    compute_code_signature,
    get_adapter,
    has_third_party_code,
    needs_state_cache,
    uses_reduced_precision,
)

from .batched_runner import BatchedRunner
from .budget import CPU_BATCH_TOKENS, TokenBudget, is_out_of_memory
from .job import Job
from .prefix_tree_runner import PrefixTreeRunner
from .runner import InterventionOutput, ModelRunner
from .state_cache_runner import StateCacheRunner

# They share prefixes, so that most tokens' indices in a packed batch differ from their positions.
_PROMPTS = ((1, 2, 3, 4, 5), (1, 2, 3, 6, 7), (1, 8, 9, 10, 11))
_SHORT_LENGTH = len(_PROMPTS[0])
_SEGMENT_LENGTH = 8  # the repetitions of each token, for a model with a state cache
_LENGTHS_PER_SPAN = 8  # bounds the number of parity checks past one window or chunk
_MAX_RELATIVE_ERROR = 1e-3
_MAX_REDUCED_PRECISION_ERROR = 0.1


@dataclass
class _ParityResults:
    """The results of the parity checks of one state of a model."""

    by_length: dict[int, bool] = field(default_factory=dict)
    allows_fused_blocks: bool = True


_parity_cache: WeakKeyDictionary[Model, dict[tuple, _ParityResults]] = WeakKeyDictionary()
_emitted_warnings: WeakKeyDictionary[Model, set[str]] = WeakKeyDictionary()


def verify_packing(model: Model) -> bool:
    """Return whether `model` can run as a prefix tree, and warn if it cannot."""
    adapter = get_adapter(model)
    if adapter.supports_packing and has_third_party_code(model):
        reason = (
            "it has a third-party hook or module, which may index tokens by their position in the "
            "batch. Hooks from `tc.edit_hooks` support prefix caching"
        )
    else:
        reason = adapter.get_unsupported_reason()
    if not reason and not _get_cached_parity(model, _SHORT_LENGTH):
        reason = "its packed logits did not match those of a plain forward pass"
    if reason:
        warn_fallback_once(model, reason)
    return not reason


def verify_packing_limit(model: Model, sequence_length: int) -> int:
    """Return the longest sequence to pack, in a job whose longest has `sequence_length` tokens.

    Parity is checked past each window or chunk that the job exceeds, at about the job's own length
    and at most twice the span. After a mismatch, sequences are packed only up to that span.
    """
    adapter = get_adapter(model)
    limit = adapter.get_max_sequence_length()
    for span in adapter.get_attention_spans():
        if min(sequence_length, limit) <= span:
            break
        step = ceil(span / _LENGTHS_PER_SPAN)
        check_length = min(step * ceil(sequence_length / step), 2 * span, limit)
        try:
            if not _get_cached_parity(model, check_length):
                return span
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # The plain pass needs the most memory, so plain batches are no fallback.
            warnings.warn(
                f"A plain pass of {check_length:,} tokens ran out of memory, so the prefix tree "
                f"was not compared with one past this model's attention window of {span:,} tokens.",
                TLCyclicWarning,
                stacklevel=1,
            )
    return limit


def warn_fallback_once(model: Model, reason: str) -> None:
    """Emit a `PlainBatchesWarning`, once for each model and reason."""
    emitted_reasons = _emitted_warnings.setdefault(model, set())
    if reason not in emitted_reasons:
        emitted_reasons.add(reason)
        warnings.warn(
            f"Prefix caching is disabled for this model: {reason}. It runs in plain batches, which "
            "give the same results but take several times as long.",
            PlainBatchesWarning,
            stacklevel=1,  # the user's call is at no fixed depth
        )


@torch.no_grad()
def check_logit_parity(model: Model, length: int) -> bool:
    """Return whether packed and plain logits agree on prompts of `length` tokens."""
    # An identity edit makes the packed runner both prefill and resume.
    identities = [Intervention(torch.clone, 0, site="resid_pre", position=-1)]
    runner_class: type[ModelRunner] = PrefixTreeRunner
    prompts = np.array(_PROMPTS)
    if needs_state_cache(model):  # it shares only long segments, and layers only between edits
        identities = [Intervention(torch.clone, 0, position=-1)] * 2
        runner_class = StateCacheRunner
        prompts = prompts.repeat(_SEGMENT_LENGTH, axis=1)
    length = min(max(length, prompts.shape[1]), get_adapter(model).get_max_sequence_length())
    vocabulary_size = model.cfg.d_vocab
    prefix_length = max(length - prompts.shape[1], 0)
    prefix = np.random.default_rng(0).integers(vocabulary_size, size=prefix_length).tolist()
    suffixes = (vocabulary_size * prompts[:, :length] // 12).tolist()
    job = Job.from_prompts(model, [prefix + suffix for suffix in suffixes])
    job = replace(job.with_interventions(identities), attached_edits=None)
    indices = range(len(_PROMPTS))
    budget = TokenBudget(CPU_BATCH_TOKENS)
    adapter = get_adapter(model)
    is_fused = adapter.fuses_blocks
    try:
        plain = _center_logits(BatchedRunner(job, indices, budget).run_interventions(job))
        runner = runner_class(job, indices, budget)
        packed = [_center_logits(runner.run_interventions(job))]
        if is_fused:  # a block with a hook inside reads the keys that its fused form has cached
            adapter.fuses_blocks = False
            packed.append(_center_logits(runner.run_interventions(job)))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False  # if the plain pass failed, the job's own pass will raise the same error
    finally:
        adapter.fuses_blocks = is_fused
    errors = (torch.stack(packed) - plain).norm(dim=-1) / plain.norm(dim=-1).clamp(min=1)
    if uses_reduced_precision(model):  # rounding can route one prompt to another expert
        return bool(errors.median(dim=1).values.max() < _MAX_REDUCED_PRECISION_ERROR)
    return bool(errors.max() < _MAX_RELATIVE_ERROR)


def _get_cached_parity(model: Model, length: int) -> bool:
    """Cache `check_logit_parity` until the model's code changes. Errors are not cached.

    A model that passes only without fused blocks, at any length, no longer uses them.
    """
    adapter = get_adapter(model)
    key = (
        compute_code_signature(model),
        uses_reduced_precision(model),
        adapter.has_unprocessed_weights(),
    )
    with adapter.hook_manager.lock:
        results = _parity_cache.setdefault(model, {}).setdefault(key, _ParityResults())
        adapter.fuses_blocks = adapter.supports_fused_blocks and results.allows_fused_blocks
        if length not in results.by_length:
            is_match = check_logit_parity(model, length)
            if not is_match and adapter.fuses_blocks:
                adapter.fuses_blocks = False
                is_match = check_logit_parity(model, length)
                results.allows_fused_blocks = not is_match
                adapter.fuses_blocks = not is_match
            results.by_length[length] = is_match
        return results.by_length[length]


def _center_logits(outputs: Iterable[InterventionOutput]) -> Float[Tensor, "prompt token"]:
    batches = list(outputs)
    order = np.hstack([batch.prompt_indices for batch in batches]).argsort().tolist()
    log_probs = torch.cat([batch.log_probs for batch in batches])[order].clamp(min=-1e4)
    return log_probs - log_probs.mean(dim=1, keepdim=True)
