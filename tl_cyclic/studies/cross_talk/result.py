"""The cross-talk matrix of two cycles, and its verdicts."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.geometry import CycleComparison
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, tabulate_verdicts

_DISPLAY_COLUMNS = ["steered", "scored", "accuracy", "low", "high", "unedited", "changed"]


@dataclass(frozen=True, eq=False, repr=False)
class CrossTalk(Result):
    """The result of `measure_cross_talk`.

    Attributes:
        table: One row for each `steered` and `scored` cycle. `accuracy` is the fraction of trials
            with the expected answer: the target if the scored cycle is the steered one, and
            otherwise the prompt's own answer. Its 95% interval is from `low` to `high`. `unedited`
            is that fraction with no edit, and `chance` is that of the best constant answer.
            `changed` is the fraction of answers that differ from the unedited ones, with an
            interval from `changed_low` to `changed_high`. `placebo` is the fraction that a random
            edit of the same norm changes. `rewritten` is the fraction that changes with no edit,
            when the target is written into the prompt; it is NaN if the tasks have no such prompts.
        trials: One row for each `steered` cycle, `scored` cycle and `prompt` (a row of the tasks),
            with the `expected` label, and the `unedited`, `edited`, `placebo` and `rewritten`
            answers.
        geometry: The result of `compare_cycles` for the activations that were edited.
        layer: The 0-based layer of the edit.
        method: The method of the `ManifoldEdit`.
        min_accuracy, max_change: The thresholds of the verdicts.
        source: The fingerprint of the model and the site.
    """

    table: pd.DataFrame
    trials: pd.DataFrame
    geometry: CycleComparison
    layer: int
    method: str
    min_accuracy: float
    max_change: float
    source: ModelFingerprint

    @property
    def matrix(self) -> pd.DataFrame:
        """The fraction of answers that change, by steered cycle (rows) and scored cycle."""
        return self.table.pivot_table("changed", "steered", "scored", sort=False)

    def verdicts(self) -> pd.DataFrame:
        """Return whether each cycle is steered, and whether that spares the other cycle."""
        rows = {(row.steered, row.scored): row for row in self.table.itertuples()}
        return tabulate_verdicts(
            self._judge_steering(row)
            if steered == scored
            else self._judge_cross_talk(row, rows[steered, steered])
            for (steered, scored), row in rows.items()
        )

    def _judge_steering(self, row: Any) -> Verdict:
        verdict = CANNOT_TELL
        if row.low >= self.min_accuracy:
            verdict = "steered"
        elif row.high < self.min_accuracy:
            verdict = "not steered"
        detail = (
            f"The answer is the target in {row.accuracy:.0%} of trials, against "
            f"{row.unedited:.0%} with no edit."
        )
        statistics = (row.accuracy, row.low, row.high, row.unedited)
        return Verdict(f"{row.steered} → {row.scored}", *statistics, verdict, detail)

    def _judge_cross_talk(self, row: Any, steering_row: Any) -> Verdict:
        verdict = CANNOT_TELL
        detail = (
            f"The answer changes in {row.changed:.0%} of trials, against {row.placebo:.0%} for a "
            f"random edit of the same norm. Its accuracy goes from {row.unedited:.0%} to "
            f"{row.accuracy:.0%}."
        )
        if pd.notna(row.rewritten):
            detail += f" Writing the target into the prompt changes {row.rewritten:.0%}."
        if row.changed_low > self.max_change:
            verdict = "cross-talk"
        elif steering_row.low < self.min_accuracy:
            detail += f" The edit is not shown to steer {row.steered}."
        elif row.low <= row.chance:
            detail += f" That is not shown to be above chance, {row.chance:.0%}."
        elif row.changed_high <= self.max_change:
            verdict = "spared"
        statistics = (row.changed, row.changed_low, row.changed_high, row.placebo)
        return Verdict(f"{row.steered} → {row.scored}", *statistics, verdict, detail)

    def summary(self) -> str:
        """Return the geometry, and one line for each entry of the matrix."""
        rows = self.verdicts().itertuples()
        return "\n".join(
            [
                f"Layer {self.layer} of {self.source.model}, with method={self.method!r}.",
                self.geometry.summary(),
                *(f"{row.question}: {row.verdict}. {row.detail}" for row in rows),
            ]
        )

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the fraction of answers that each edit changes, beside the placebo's."""
        names = "steer " + self.table["steered"] + ", score " + self.table["scored"]
        columns = self.table.set_index(names)[["changed", "changed_low", "changed_high", "placebo"]]
        return plots.plot_estimates(columns, "fraction of answers changed", "random edit", ax)

    def _get_display_table(self) -> pd.DataFrame:
        return self.table[_DISPLAY_COLUMNS]
