"""Clean runs that stay in memory, for repeated interventions or for generation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tl_cyclic.edits import active_subset
from tl_cyclic.models import (
    Logits,
    assume_fixed_structure,
    get_hook_manager,
    get_logit_count,
    inference_context,
)
from tl_cyclic.progress import create_progress_bar

from .budget import TokenBudget
from .job import Job
from .runner import Continuation, InterventionOutput, ModelRunner, PrefillOutput
from .scheduler import iter_runners, schedule_batches

_MAX_TREE_NODES = 2**15  # large, so that a minibatch of prompts seldom spans several trees


class CachedPrefill:
    """The clean runs of a job's prompts. Its methods take jobs that are derived from that job.

    Args:
        job: The job to prefill.
        only: The indices of the prompts to run. By default, all.
    """

    @assume_fixed_structure
    def __init__(self, job: Job, only: Iterable[int] | None = None) -> None:
        self._runners: list[ModelRunner] = []
        self._subset = active_subset.get()  # restored by each method that runs the model again
        budget = TokenBudget.from_job(job)
        chunks = list(schedule_batches(job, budget, only, _MAX_TREE_NODES))
        manager = get_hook_manager(job.model)
        with (
            manager.lock,
            manager.open_scope(),
            create_progress_bar("Running", len(chunks), "tree") as progress,
        ):
            for chunk in chunks:
                self._runners += iter_runners(job, budget, chunk)
                progress.update()

    @assume_fixed_structure
    def read_activations(self, job: Job, on_clean: Callable[[PrefillOutput], None]) -> None:
        """Call `on_clean` with the activations that `job` records, for each clean run."""
        manager = get_hook_manager(job.model)
        with manager.lock, manager.open_scope(), active_subset.set(self._subset):
            for runner in self._runners:
                on_clean(runner.read_activations(job))

    @assume_fixed_structure
    def run_interventions(self, job: Job, prompts: Iterable[int]) -> list[InterventionOutput]:
        """Run each plan of `job` on the prompts at these indices. Gradients reach the edits."""
        prompt_indices = set(map(int, prompts))
        manager = get_hook_manager(job.model)
        with manager.lock, manager.open_scope(), active_subset.set(self._subset):
            return [
                output
                for runner in self._runners
                for output in runner.run_interventions(job, prompt_indices)
            ]

    @torch.no_grad()
    def compute_next_logits(self, job: Job, continuations: Sequence[Continuation]) -> Logits:
        """Return the next-token logits of each continuation, in order."""
        logits: dict[Continuation, Tensor] = {}
        with inference_context(job.model), active_subset.set(self._subset):
            for runner in self._runners:
                batch = [
                    item for item in continuations if item.prompt_index in runner.prompt_indices
                ]
                if batch:
                    logits.update(zip(batch, runner.compute_next_logits(job, batch), strict=True))
        return torch.stack([logits[continuation] for continuation in continuations])


def restrict_vocabulary(job: Job, unedited: Iterable[InterventionOutput]) -> Job:
    """Restrict the softmax to the answers' tokens and the unedited model's argmax tokens.

    This saves most of the unembedding.
    """
    all_token_ids = torch.arange(get_logit_count(job.model), device="cpu")
    answer_ids = [all_token_ids[readout.columns] for readout in set(job.readouts)]
    argmax_ids = (output.argmax_token_ids.flatten() for output in unedited)
    return replace(job, vocabulary=torch.cat([*answer_ids, *argmax_ids]).unique())
