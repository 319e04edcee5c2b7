"""Extract a task's numeric variables, and fit probes without leakage from duplicate prompts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import as_values
from tl_cyclic.probes import FourierProbe
from tl_cyclic.spectral import MAX_VALUES
from tl_cyclic.tasks import Task


def get_totals(task: Task) -> Float[np.ndarray, " prompt"]:
    """Return the task's `total` column, which is required."""
    if "total" not in task.table:
        raise InvalidValueError(
            "`task` needs a `total` column, the number that is decoded and steered; "
            f"got columns {list(task.table)}."
        )
    return as_values(task.table["total"])


def get_variables(task: Task) -> pd.DataFrame:
    """Return the total, plus the operands and the wrapped answer unless they are constant."""
    candidates = task.table.filter(["start", "offset"]).select_dtypes("integer")
    if task.cycle is not None:
        answers = [task.cycle.number(label) for label in task.answer_labels]
        candidates = candidates.assign(answer=answers)
    columns = [name for name in candidates if 1 < candidates[name].nunique() <= MAX_VALUES]
    return pd.DataFrame({"total": get_totals(task)}).join(candidates[columns])


def group_duplicate_prompts(task: Task) -> Int[np.ndarray, " prompt"] | None:
    """Return group ids that keep duplicate prompts in one fold, or None if there are none."""
    prompts = task.table["prompt"]
    return pd.factorize(prompts)[0] if prompts.duplicated().any() else None


def fit_probe(activations: ArrayLike, task: Task, periods: Sequence[float]) -> FourierProbe:
    """Fit a Fourier probe to the task's totals."""
    return FourierProbe(periods).fit(
        activations, get_totals(task), groups=group_duplicate_prompts(task)
    )
