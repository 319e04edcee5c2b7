"""Select a layer or a rank on a validation set, so that the test set stays held out."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tl_cyclic.tasks import Indices, Task

_TEST_FRACTION = 0.2


class Split(NamedTuple):
    """Three sets of row indices of a task. No prompt occurs in more than one."""

    train: Indices
    validation: Indices
    test: Indices

    @property
    def train_and_validation(self) -> Indices:
        return np.union1d(self.train, self.validation)


def split_train_validation_test(task: Task, validation_fraction: float, seed: int) -> Split:
    """Reserve 20% of the prompts for testing, and `validation_fraction` of the remainder."""
    remainder, test = task.split_rows(_TEST_FRACTION, seed=seed)
    train, validation = task.take(remainder).split_rows(validation_fraction, seed=seed)
    return Split(remainder[train], remainder[validation], test)


def select_near_best(scores: pd.Series, margin: float = 0) -> list:
    """Return the index labels of the scores within `margin` of the maximum, in index order."""
    return scores.index[scores >= scores.max() - margin].tolist()
