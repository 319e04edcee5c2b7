"""Score a task under edits. A trial is one edit on one prompt, with an expected label."""

from typing import Any, Self

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from tl_cyclic.engine import InterventionOutput, Job, execute_job, restrict_vocabulary


def restrict_to_label_tokens(job: Job) -> Job:
    """Compute only the labels' logits, if every label is a single token.

    Of the resulting trials, only `predicted` and `correct` may be read.
    """
    if all(len(scorer.answer_prefixes) == 1 for scorer in set(job.readouts)):
        return restrict_vocabulary(job, [])
    return job


class Trials:
    """The model's answer in each trial of a job. Every array has shape `[edit, prompt]`.

    Args:
        job: A job that scores labels, with its interventions set.
        expected: The index of each trial's expected label, broadcast to `[edit, prompt]`.

    Attributes:
        predicted: The index of the most probable label.
        top1: Whether greedy decoding over the full vocabulary generates the expected label.
        probability: The expected label's probability under the full softmax.
        normalized_probability: The expected label's probability, normalized over the labels.
        mass: The total probability of the labels.
        shift: The relative norm of the edit, `‖Δh‖/‖h‖`.
    """

    def __init__(self, job: Job, expected: ArrayLike) -> None:
        shape = (len(job.plans), len(job.prompts))
        self.job = job
        self.expected = np.broadcast_to(expected, shape)
        self.predicted = np.full(shape, -1)
        self.top1 = np.zeros(shape, dtype=bool)
        self.probability = np.zeros(shape)
        self.normalized_probability = np.zeros(shape)
        self.mass = np.zeros(shape)
        self.shift = np.zeros(shape)

    @property
    def correct(self) -> Bool[np.ndarray, "edit prompt"]:
        return self.predicted == self.expected

    def run(self, description: str, **options: Any) -> Self:
        """Run the job and store its scores. `options` are passed to `execute_job`."""
        execute_job(self.job, description, on_scores=self.add, **options)
        return self

    def add(self, *outputs: InterventionOutput) -> None:
        """Store the scores of each batch of trials."""
        for output in outputs:
            trial_indices = (output.plan_indices, output.prompt_indices)
            expected = self.expected[trial_indices]
            expected_cells = (np.arange(len(expected)), expected)
            log_probs = output.log_probs.double()
            probabilities = log_probs.exp()
            normalized = log_probs.softmax(dim=1)
            self.predicted[trial_indices] = log_probs.argmax(dim=1).numpy()
            self.top1[trial_indices] = output.greedy_answers.numpy() == expected
            self.probability[trial_indices] = probabilities.numpy()[expected_cells]
            self.normalized_probability[trial_indices] = normalized.numpy()[expected_cells]
            self.mass[trial_indices] = probabilities.sum(dim=1).numpy()
            self.shift[trial_indices] = output.relative_edit_norms
