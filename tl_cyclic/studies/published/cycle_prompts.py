"""The recorded prompts of one cycle, and what can be measured from their activations alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

from tl_cyclic.edits import restrict_probe
from tl_cyclic.probes import FourierProbe
from tl_cyclic.studies.fourier import (
    SampleSteerer,
    estimate_shift,
    score_readouts,
    select_read_periods,
)
from tl_cyclic.studies.scoring import Accuracy, StudyContext
from tl_cyclic.studies.targets import fit_probe, get_totals
from tl_cyclic.tasks import Cycle, Indices, Task

# Period 2 also divides 12 and 24, and a code for magnitude decodes at any long period.
DECIMAL_PERIODS = (5, 10)
_TEST_FRACTION = 0.6
_MIN_PROMPTS_PER_SIDE = 8


def get_in_cycle_mask(task: Task, cycle: Cycle) -> Bool[np.ndarray, " prompt"]:
    """Return whether each prompt's offset is at most one turn of `cycle`."""
    return (task.table["offset"] <= cycle.period).to_numpy()


def get_wrap_mask(task: Task, cycle: Cycle) -> Bool[np.ndarray, " prompt"]:
    """Return whether each prompt's sum passes the last label of `cycle`."""
    return get_totals(task) >= cycle.origin + cycle.period


@dataclass(frozen=True, eq=False)
class CyclePrompts:
    """The prompts of a cyclic task whose offsets are at most one turn, split into two sets.

    Attributes:
        accuracy: The unedited model's scores on the whole task.
        cycle: The task's cycle.
        activations: The activations of the whole task, by layer.
        default_origin: The number that Feucht et al. give the cycle's first label.
        validation, test: The rows that select the layer, strength and origin, and the others.
    """

    accuracy: Accuracy
    cycle: Cycle
    activations: Mapping[int, Float[Tensor, "prompt width"]]
    default_origin: int
    validation: Indices
    test: Indices

    @classmethod
    def from_recording(
        cls, accuracy: Accuracy, activations: Mapping[int, Tensor], default_origin: int, seed: int
    ) -> CyclePrompts:
        """Split the in-cycle prompts of `accuracy.task`, or all prompts if under three are."""
        task = accuracy.task
        assert task.cycle is not None
        rows = np.flatnonzero(get_in_cycle_mask(task, task.cycle))
        if len(rows) < 3:
            rows = np.arange(len(task))
        validation, test = task.take(rows).split_rows(_TEST_FRACTION, seed=seed)
        return cls(accuracy, task.cycle, activations, default_origin, rows[validation], rows[test])

    @property
    def task(self) -> Task:
        return self.accuracy.task

    def score_layers(
        self, context: StudyContext, probes: Mapping[int, FourierProbe], rows: Indices
    ) -> pd.DataFrame:
        """Return each layer's highest `coherence` at period 5 or 10, and whether one `is_read`."""
        scores = []
        for layer, probe in probes.items():
            activations = self.activations[layer][rows].numpy()
            table = score_readouts(
                probe, activations, self.task.take(rows), 0, context.create_rng()
            )
            coherence = table["coherence"].where(table["period"].isin(DECIMAL_PERIODS), 0).max()
            is_read = select_read_periods(table)["period"].isin(DECIMAL_PERIODS).any()
            scores.append((layer, coherence, is_read))
        return pd.DataFrame(scores, columns=["layer", "coherence", "is_read"]).set_index("layer")

    def get_candidate_origins(
        self, probes: Mapping[int, FourierProbe], validation_scores: pd.DataFrame
    ) -> list[int]:
        """Return the default origin, and the one that aligns the phases best if any layer is read.

        Over one or two turns the long periods have no reliable phase, so they are not used.
        """
        coherence = validation_scores["coherence"][validation_scores["is_read"]]
        if coherence.empty:
            return [self.default_origin]
        layer = int(coherence.idxmax())
        probe = restrict_probe(probes[layer], probes[layer].features_.periods <= 10)
        totals = get_totals(self.task)[self.validation] + self.default_origin - self.cycle.origin
        shift = estimate_shift(probe, self.activations[layer][self.validation].numpy(), totals)
        return list(dict.fromkeys([self.default_origin, self.default_origin + shift]))

    def build_steerer(self, context: StudyContext, origin: int) -> SampleSteerer:
        """Build a steerer whose targets number the cycle's labels from `origin`."""
        return SampleSteerer(context, self.task, dict(enumerate(self.cycle.labels, origin)))

    def score_cycle_period(self) -> pd.Series:
        """Return each layer's R² at the cycle's period, from unwrapped sums to wrapped ones.

        A code of the cycle's own gives February the same phase whether it is 2 or 14. A base-10
        code does not, although it predicts that phase well within either set. Only the correctly
        answered prompts count, and R² is NaN if there are too few.
        """
        is_wrapped = get_wrap_mask(self.task, self.cycle)
        is_correct = self.accuracy.table["correct"].to_numpy()
        is_usable = is_correct & get_in_cycle_mask(self.task, self.cycle)
        train, test = (np.flatnonzero(is_usable & mask) for mask in (~is_wrapped, is_wrapped))
        totals = get_totals(self.task)
        scores = pd.Series(np.nan, index=pd.Index(list(self.activations), name="layer"))
        if min(len(train), len(test)) < _MIN_PROMPTS_PER_SIDE or len(set(totals[train])) < 3:
            return scores
        for layer, activations in self.activations.items():
            rows = activations.numpy()
            probe = fit_probe(rows[train], self.task.take(train), [self.cycle.period])
            scores[layer] = probe.score(rows[test], totals[test])
        return scores
