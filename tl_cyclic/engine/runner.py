"""The base class of runners, which prefill some prompts once and then run interventions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Logits, inference_context, postprocess_activations
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.tokenization import (
    PrefixArgmaxIds,
    PrefixLogProbs,
    TokenPositions,
    Tokens,
    WindowedPrompts,
)

from .batch_edits import BatchEdits
from .budget import TokenBudget
from .job import Job

Pair = tuple[int, int]  # a plan index and a prompt index
PerToken = Int[np.ndarray, " token"]
LayerRows = dict[int, Float[Tensor, "token width"]]

_NAN_SPREAD_NOTE = "NaN spreads within a batch, so it may have begun in another prompt or run."


@dataclass(frozen=True, eq=False)
class InterventionOutput:
    """The model's answers for a batch of (plan, prompt) pairs."""

    plan_indices: Int[np.ndarray, " pair"]
    prompt_indices: Int[np.ndarray, " pair"]
    log_probs: Float[Tensor, "pair answer"]
    greedy_answers: Int[Tensor, " pair"]
    argmax_token_ids: PrefixArgmaxIds
    relative_edit_norms: Float[np.ndarray, " pair"]  # ‖Δh‖/‖h‖ of the last edit to act


@dataclass(frozen=True, eq=False)
class PrefillOutput:
    """The activations that a clean run recorded, and the outputs of the job's reducer."""

    prompt_indices: list[int]
    activations: LayerRows  # in float32 on the CPU
    reduced_outputs: list


@dataclass(frozen=True, eq=False)
class EditedOutput:
    """The recorded activations of a batch of (plan, prompt) pairs, where they can have changed.

    Attributes:
        token_mask: Which of the pairs' recorded tokens are in `activations`. The other tokens, and
            the other layers, are as in the clean run.
    """

    plan_indices: Int[np.ndarray, " pair"]
    prompt_indices: Int[np.ndarray, " pair"]
    token_mask: Bool[np.ndarray, " token"]
    activations: LayerRows


class Continuation(NamedTuple):
    """A prompt with its generated tokens, and optionally a plan to apply at `edit_position`."""

    prompt_index: int
    tokens: Tokens
    plan_index: int | None = None
    edit_position: int = 0


class ModelRunner(ABC):
    """The clean run of some of a job's prompts, which share one readout.

    The constructor runs the prefill. The methods take jobs that are derived from the same job.
    """

    def __init__(self, job: Job, prompt_indices: Sequence[int], budget: TokenBudget) -> None:
        self.model = job.model
        self.prompt_indices = list(prompt_indices)
        self.readout = job.readouts[prompt_indices[0]]
        self.budget = budget
        self._reduced_outputs: list[Any] = []
        self.prefill_output = self._build_prefill_output(job, self._run_prefill)

    def read_activations(self, job: Job) -> PrefillOutput:
        """Return the activations that `job` records, at hooks that the prefill cached."""
        return self._build_prefill_output(job, self._get_cached_activations)

    def run_interventions(
        self, job: Job, only: Container[int] | None = None
    ) -> Iterator[InterventionOutput]:
        """Run each plan on all prompts or `only` some, in batches. Gradients reach the edits."""
        prompt_indices = [index for index in self.prompt_indices if only is None or index in only]
        return self._run_batches(job, prompt_indices, self._score_pairs)

    def record_plans(self, job: Job) -> Iterator[EditedOutput]:
        """Run each plan on all prompts, in batches, as far as the last recorded hook."""
        return self._run_batches(job, self.prompt_indices, self._record_pairs)

    @abstractmethod
    def compute_next_logits(self, job: Job, continuations: Sequence[Continuation]) -> Logits:
        """Return the next-token logits of each continuation, for a job `with_generation`."""

    @abstractmethod
    def _run_prefill(self, job: Job) -> LayerRows:
        """Run the unedited prompts, and return the activations at each recorded hook."""

    def _get_cached_activations(self, job: Job) -> LayerRows:
        """Return the activations at each recorded hook. Without a cache, rerun the prefill."""
        return self._run_prefill(job)

    @abstractmethod
    def _iter_pairs(self, job: Job, prompt_indices: list[int]) -> Iterable[Pair]:
        """Yield every pair of a plan and one of these prompts, in the most efficient order."""

    @abstractmethod
    def _batch_pairs(self, job: Job, pairs: Iterable[Pair]) -> Iterable[list[Pair]]:
        """Split `pairs` into batches that fit the budget."""

    @abstractmethod
    def _run_edited(
        self, edits: BatchEdits, pairs: list[Pair]
    ) -> tuple[PrefixLogProbs, PrefixArgmaxIds]:
        """Run one batch, and return its reduced logits after each answer prefix."""

    @abstractmethod
    def _record_edited(
        self, edits: BatchEdits, pair_indices: PerToken, positions: PerToken
    ) -> tuple[Bool[np.ndarray, " token"], LayerRows]:
        """Run one batch. Return which of these tokens it recomputed, and their activations."""

    def _run_batches[Output](
        self, job: Job, prompt_indices: list[int], run: Callable[[Job, list[Pair]], Output]
    ) -> Iterator[Output]:
        """Call `run` on batches of pairs, and on smaller ones if it runs out of memory."""
        pending = list(self._batch_pairs(job, self._iter_pairs(job, prompt_indices)))[::-1]
        while pending:
            pairs = pending.pop()
            output = None
            with self.budget.retry_on_oom():
                output = run(job, pairs)
            if output:
                yield output
            else:
                remaining = [pair for batch in (pairs, *reversed(pending)) for pair in batch]
                pending = list(self._batch_pairs(job, remaining))[::-1]

    def _record_pairs(self, job: Job, pairs: list[Pair]) -> EditedOutput:
        edits = BatchEdits(job, pairs)
        prompt_indices = edits.prompt_indices
        pair_indices, positions = job.last_recorded_hook.token_positions.get_token_indices(
            prompt_indices, job.prompts.lengths[prompt_indices]
        )
        with inference_context(self.model):
            mask, recorded = self._record_edited(edits, pair_indices, positions)
        activations = _to_checked_rows(
            job, recorded, prompt_indices[pair_indices[mask]], positions[mask]
        )
        return EditedOutput(edits.plan_indices, prompt_indices, mask, activations)

    def _score_pairs(self, job: Job, pairs: list[Pair]) -> InterventionOutput:
        edits = BatchEdits(job, pairs)
        with inference_context(self.model):
            log_probs, argmax_ids = (tensor.cpu() for tensor in self._run_edited(edits, pairs))
        nan_row = _find_first_row(log_probs.isnan())
        if nan_row is not None:
            plan_index, prompt_index = pairs[nan_row]
            cause = "the edit" if job.plans[plan_index].edits else "the model"
            raise InvalidValueError(
                f"The logits of prompt {prompt_index} are NaN in run {plan_index}: "
                f"check {cause} for NaN or infinite activations. {_NAN_SPREAD_NOTE}"
            )
        if job.vocabulary is not None:
            argmax_ids = job.vocabulary[argmax_ids]
        return InterventionOutput(
            edits.plan_indices,
            edits.prompt_indices,
            *self.readout.score(log_probs, argmax_ids),
            argmax_ids,
            edits.get_relative_edit_norms(),
        )

    def _build_prefill_output(self, job: Job, read: Callable[[Job], LayerRows]) -> PrefillOutput:
        with torch.no_grad(), inference_context(self.model):
            activations = read(job)
        if activations:
            sequences, positions = self._locate_tokens(job, job.last_recorded_hook.token_positions)
            prompt_indices = np.array(self.prompt_indices)[sequences]
            activations = _to_checked_rows(job, activations, prompt_indices, positions)
        return PrefillOutput(self.prompt_indices, activations, self._reduced_outputs)

    def _locate_tokens(self, job: Job, selection: TokenPositions) -> tuple[np.ndarray, np.ndarray]:
        """Return each selected token's index into `prompt_indices`, and its position."""
        lengths = job.prompts.lengths[self.prompt_indices]
        return selection.get_token_indices(np.array(self.prompt_indices), lengths)

    def _build_continuation_edits(
        self, job: Job, continuations: Sequence[Continuation]
    ) -> BatchEdits:
        pairs = [(item.plan_index, item.prompt_index) for item in continuations]
        return BatchEdits(job, pairs, [item.edit_position for item in continuations])

    def _build_logit_reducer(
        self, job: Job
    ) -> Callable[[Logits], tuple[Tensor, Int[Tensor, " row"]]]:
        """Return a function from logits of `job.vocabulary` to readout columns and the argmax."""
        columns = self.readout.columns
        if job.vocabulary is not None:
            columns = torch.searchsorted(job.vocabulary, cast(Tensor, columns))
        indices = DeviceCachedArray(columns.numpy()) if isinstance(columns, Tensor) else None

        def reduce_logits(logits: Logits) -> tuple[Tensor, Tensor]:
            is_raw = self.readout.is_raw
            log_probs = logits.float() if is_raw else logits.log_softmax(-1, dtype=torch.float32)
            selected = log_probs[:, indices.to(logits.device)] if indices else log_probs
            if log_probs.is_cpu:  # NumPy's argmax is several times as fast as torch's
                return selected, torch.from_numpy(log_probs.numpy(force=True).argmax(axis=-1))
            return selected, log_probs.argmax(dim=-1)

        return reduce_logits


def compute_token_losses(
    job: Job, logits: Iterable[Logits], prompt_indices: PerToken, positions: PerToken
) -> LayerRows:
    """Return the recording of a loss job, from chunks of the logits at these tokens."""
    next_ids = cast(WindowedPrompts, job.prompts).get_next_token_ids(prompt_indices, positions)
    targets = DeviceCachedArray(next_ids)
    losses = []
    start = 0
    for chunk in logits:
        chunk_targets = targets.to(chunk.device)[start : start + len(chunk)]
        losses.append(cross_entropy(chunk.float(), chunk_targets, reduction="none"))
        start += len(chunk)
    return {job.last_recorded_hook.layer: torch.cat(losses)[:, None]}


def _to_checked_rows(
    job: Job, recorded: LayerRows, prompt_indices: PerToken, positions: PerToken
) -> LayerRows:
    """Move the activations of these tokens to the CPU, and check that they are finite."""
    if not recorded:
        return {}
    site = job.last_recorded_hook.site
    outputs = postprocess_activations(job.model, list(recorded.values()), site, positions == 0)
    activations = dict(zip(recorded, outputs, strict=True))
    for layer, rows in activations.items():
        invalid_row = None if rows.sum().isfinite() else _find_first_row(~rows.isfinite())
        if invalid_row is not None:
            causes = "weights, edits and hooks" if job.records_plans else "weights and hooks"
            raise InvalidValueError(
                f"The activations of layer {layer} hold NaN or infinity, as at "
                f"{job.prompts.describe_prompt(prompt_indices[invalid_row])}. "
                f"Check the model's {causes}; float16 overflows. {_NAN_SPREAD_NOTE}"
            )
    return activations


def _find_first_row(mask: Bool[Tensor, "row ..."]) -> int | None:
    """Return the index of the first row with a True entry, or None."""
    rows = mask.flatten(1).any(dim=1).nonzero()
    return int(rows[0]) if len(rows) else None
