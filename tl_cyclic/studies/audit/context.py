"""The inputs that the questions of an audit share, and the type of their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.results import Verdict
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.walk import (
    Fold,
    get_cycle,
    get_cycle_indices,
    get_test_only_mask,
    split_folds,
)
from tl_cyclic.tasks import Cycle, Indices, Task
from tl_cyclic.tokenization import Prompts

from .config import AuditConfig

Rows = Float[np.ndarray, "row width"]

_GROUP_COLUMNS = ("answer", "start", "template")


class InsufficientDataError(InvalidValueError):
    """A question lacks an input. The message becomes the detail of its row."""


class Evidence(NamedTuple):
    """The output of one question.

    Attributes:
        verdict: Its row of `Audit.table`.
        controls: The statistic, low and high of each control, by name.
        details: Its table of details, if it has one.
    """

    verdict: Verdict
    controls: Mapping[str, tuple[float, float, float]]
    details: pd.DataFrame | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class AuditContext:
    """The audited task and hook site. Activations are recorded when a question first needs them.

    Attributes:
        layer, position, label, max_prompts: The resolved arguments of `audit_manifold`.
    """

    study: StudyContext
    config: AuditConfig
    task: Task
    layer: int
    position: int | str
    label: str
    max_prompts: int

    @property
    def cycle(self) -> Cycle:
        return get_cycle(self.task)

    @property
    def location(self) -> str:
        """The layer and the token, as a phrase."""
        token = "the last token" if self.position == -1 else f"position {self.position!r}"
        return f"layer {self.layer}, {token}"

    @cached_property
    def label_indices(self) -> Indices:
        """The index in the cycle of each prompt's value of `label`."""
        return get_cycle_indices(self.task, self.label)

    @cached_property
    def activations(self) -> Rows:
        return self.record_rows(self.task, self.layer, self.position)

    @cached_property
    def train_rows(self) -> Indices:
        return np.flatnonzero(~get_test_only_mask(self.task))

    @cached_property
    def folds(self) -> list[Fold]:
        """The folds of `walk`: one for each template, if there are several."""
        try:
            return split_folds(self.task, self.label_indices, self.study.seed)
        except InvalidValueError as error:
            raise InsufficientDataError(
                "Cross-validation needs 2 templates, or 2 prompts for each label."
            ) from error

    @cached_property
    def fold_ids(self) -> Indices:
        """The index of the fold that holds out each prompt, or 0 if there are no folds."""
        fold_ids = np.zeros(len(self.task), dtype=int)
        try:
            for fold_id, (_, test) in enumerate(self.folds):
                fold_ids[test] = fold_id
        except InsufficientDataError:
            pass
        return fold_ids

    @cached_property
    def manifold(self) -> CyclicManifold:
        """The manifold of all prompts that are not test-only."""
        return self._fit_rows(self.train_rows)

    @cached_property
    def fold_manifolds(self) -> list[tuple[CyclicManifold, Indices]]:
        """The manifold and the test rows of each fold whose training rows have every label."""
        labels = set(self.label_indices[self.train_rows])
        return [
            (self._fit_rows(train), test)
            for train, test in self.folds
            if set(self.label_indices[train]) == labels
        ]

    def record_rows(self, prompts: Prompts, layer: int, position: int | str) -> Rows:
        """Record the residual stream after `layer`, in float64."""
        return self.study.record(prompts, layer, position=position)[layer].double().numpy()

    def _fit_rows(self, rows: Indices) -> CyclicManifold:
        groups = self.task.table.filter(_GROUP_COLUMNS).iloc[rows]
        return fit_manifold(self.cycle, self.activations[rows], self.label_indices[rows], groups)


def fit_manifold(
    cycle: Cycle, activations: Rows, label_indices: Indices, groups: ArrayLike | None = None
) -> CyclicManifold:
    """Fit a manifold, or raise InsufficientDataError if the rows do not determine one."""
    manifold = CyclicManifold(labels=cycle.labels, closed=cycle.wraps)
    try:
        return manifold.fit(activations, np.array(cycle.labels)[label_indices], groups)
    except InvalidValueError as error:
        raise InsufficientDataError(str(error)) from error


def build_harmonic_basis(
    label_count: int, wraps: bool, harmonic_count: int
) -> Float[np.ndarray, "label component"]:
    """Return the orthonormal columns of the first harmonics: Fourier pairs, or DCT-II on a line."""
    indices = np.arange(label_count)[:, None]
    if wraps:
        angles = 2 * np.pi * indices * np.arange(1, harmonic_count + 1) / label_count
        columns = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(label_count, -1)
    else:
        columns = np.cos(np.pi * (indices + 0.5) * np.arange(1, harmonic_count + 1) / label_count)
    columns = columns[:, : label_count - 1]
    return columns / np.linalg.norm(columns, axis=0)


def sample_shuffled_order(label_count: int, rng: np.random.Generator) -> Int[np.ndarray, " label"]:
    """Return the random order, out of 50, that keeps the fewest pairs of neighbors."""
    orders = rng.permuted(np.tile(np.arange(label_count), (50, 1)), axis=1)
    steps = (orders - np.roll(orders, 1, axis=1)) % label_count
    return orders[np.isin(steps, (1, label_count - 1)).sum(axis=1).argmin()]
