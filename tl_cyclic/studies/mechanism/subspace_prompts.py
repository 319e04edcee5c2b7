"""Run subsets of a subspace's prompts, which are indexed as `train` followed by `test`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic.edits import Intervention, use_prompt_subset
from tl_cyclic.stats import Estimate, estimate_proportion
from tl_cyclic.studies.scoring import StudyContext, Trials, restrict_to_label_tokens
from tl_cyclic.studies.subspaces import Subspace
from tl_cyclic.tasks import Indices, Task


@contextmanager
def use_train_prompts(subspace: Subspace, rows: Indices) -> Iterator[Task]:
    """Yield `rows` of `subspace.train`, as the active prompt subset."""
    with use_prompt_subset(rows, len(subspace.train) + len(subspace.test)):
        yield subspace.train.take(rows)


@contextmanager
def use_test_prompts(subspace: Subspace) -> Iterator[Task]:
    """Yield `subspace.test`, as the active prompt subset."""
    prompt_count = len(subspace.train) + len(subspace.test)
    with use_prompt_subset(np.arange(len(subspace.train), prompt_count), prompt_count):
        yield subspace.test


def compute_accuracies(
    context: StudyContext, task: Task, interventions: Iterable[Intervention | None]
) -> Float[np.ndarray, " intervention"]:
    """Return the accuracy on `task` under each intervention."""
    job = restrict_to_label_tokens(context.build_scoring_job(task))
    trials = Trials(job.with_interventions(interventions), task.answer_indices)
    return trials.run("Ablating").correct.mean(axis=1)


def estimate_accuracy(accuracy: float, prompt_count: int) -> Estimate:
    """Return an accuracy on distinct prompts with its 95% interval."""
    return estimate_proportion(np.full(prompt_count, accuracy))._replace(statistic=accuracy)


def add_intervals(table: pd.DataFrame, prompt_count: int) -> pd.DataFrame:
    """Return `table` with the bounds `low` and `high` of its column `accuracy`."""
    estimates = [estimate_accuracy(accuracy, prompt_count) for accuracy in table["accuracy"]]
    return table.join(pd.DataFrame(estimates, table.index)[["low", "high"]])
