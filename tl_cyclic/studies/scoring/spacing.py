"""Resolve whether a space precedes each answer, from the model's probabilities."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_cyclic.edits import use_prompt_subset
from tl_cyclic.engine import Job, collect_log_probs
from tl_cyclic.errors import InvalidTypeError
from tl_cyclic.models import Model, get_logit_count
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import build_answer_scorers, check_context_length

_PROMPTS_PER_FORMAT = 4
_MAX_LABELS = 100
_SUFFIX_LENGTH = 8  # characters
_MIN_RATIO_TO_UNIFORM = 10


def check_task(task: Task) -> None:
    """Raise InvalidTypeError unless `task` is a Task."""
    if not isinstance(task, Task):
        raise InvalidTypeError(
            f"Expected a Task for `task`; got {type(task).__name__}. Wrap a table in tc.Task."
        )


def resolve_leading_space(model: Model, task: Task, prepend_bos: bool | None) -> Task:
    """Score a few prompts of each format with and without a space, and keep the more probable.

    If the labels' probability is near that of a uniform distribution under both spacings, the model
    has no preference, and the task's default is kept.
    """
    check_task(task)
    if not task.open_spaces.any():
        return task
    format_ids = _assign_format_ids(task)
    unresolved_rows = np.flatnonzero(task.open_spaces)
    rows_by_format = pd.Series(unresolved_rows).groupby(format_ids[unresolved_rows])
    sample_rows = rows_by_format.head(_PROMPTS_PER_FORMAT).to_numpy()
    sample = task.take(sample_rows)
    labels = list(dict.fromkeys([*sample.answer_labels, *task.labels]))[:_MAX_LABELS]

    job = _build_spacing_job(Job.from_prompts(model, sample, prepend_bos), labels)
    with use_prompt_subset(sample_rows, len(task)):
        log_probs = collect_log_probs(job.with_interventions([None]), "Resolving spaces")[0]
    masses = pd.DataFrame(log_probs.exp().numpy()).groupby(format_ids[sample_rows]).mean()
    min_mass = _MIN_RATIO_TO_UNIFORM * len(labels) / get_logit_count(model)
    has_preference = masses.max(axis=1) > min_mass
    prefers_space = (masses[1] > masses[0])[has_preference].reindex(format_ids).to_numpy()
    has_space = [len(answer) > 1 and answer[0] == " " for answer in task.table["answer"]]
    is_resolved = task.open_spaces & pd.notna(prefers_space)
    return task.with_space(np.where(is_resolved, prefers_space, has_space))


def _build_spacing_job(job: Job, labels: list[str]) -> Job:
    """Score the total probability of `labels` without a space (column 0) and with one (column 1).

    A spacing may merge with the prompt's last token. That is an error only if it is selected.
    """
    prompts = job.prompts
    choices = (*labels, *(f" {label}" for label in labels))
    column_indices = (0,) * len(labels) + (1,) * len(labels)
    scorers = build_answer_scorers(
        job.model,
        prompts.inputs,
        prompts.tokens,
        [choices] * len(prompts),
        column_indices,
        allow_split=True,
    )
    prefix_lengths = [max(map(len, scorer.answer_prefixes)) for scorer in scorers]
    check_context_length(job.model, prompts.lengths + prefix_lengths, " with its answer")
    return replace(job, readouts=scorers)


def _assign_format_ids(task: Task) -> Int[np.ndarray, " prompt"]:
    """Return an id per prompt, from its template or else from its suffix with digits masked."""
    keys = [
        re.sub(r"\d+", "0", ending[-4 * _SUFFIX_LENGTH :])[-_SUFFIX_LENGTH:]
        for ending in task.endings
    ]
    if "template" in task.table:
        # A file's `template` column can be any grouping, so the last character is part of the key.
        keys = [
            f"{template} {suffix[-1].isalnum() or suffix[-1]}"
            for template, suffix in zip(task.table["template"], keys, strict=True)
        ]
    return pd.factorize(pd.Series(keys))[0]
