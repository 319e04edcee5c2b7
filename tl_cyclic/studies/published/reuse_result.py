"""The verdict on whether a model computes each cycle with the features of addition."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, join_with_and
from tl_cyclic.spectral import Spectrum
from tl_cyclic.studies.fourier import (
    MIN_GAIN_FRACTION,
    Transfer,
    describe_onsets,
    judge_steering,
    tabulate_onsets,
)
from tl_cyclic.studies.scoring import Accuracy

from .cycle_prompts import DECIMAL_PERIODS

ReuseVerdict = Literal["base 10", "partly base 10", "own", "unclear", "not solved"]

MIN_GAIN = 0.1  # below this at every layer, steering does not identify a layer
_MIN_CYCLE_R2 = 0.5
_VERDICT_CLAUSES: dict[ReuseVerdict, str] = {
    "base 10": "computes {} with addition's base-10 features",
    "partly base 10": "uses addition's base-10 features for {}, on partial evidence",
    "own": "represents {} with the cycle's own period and not with addition's base-10 features",
    "unclear": "gives no clear answer for {}",
    "not solved": "cannot do {} well enough to tell",
}


@dataclass(frozen=True, eq=False, repr=False)
class FeatureReuse(Result):
    """The test of whether a model computes cycles with the Fourier features of addition.

    Attributes:
        model_name, layer: The model, and the 0-based layer that the transfers ran at.
        spectrum: The sweep of addition over all layers.
        accuracies: The unedited model's scores on each cycle's two-shot task, by name.
        layer_scores: One row per `task` and `layer`. `cycle_r2` scores a probe of the cycle's
            period on sums that wrap, after fitting it on the others. `coherence` is the higher of
            addition's probes at periods 5 and 10, and `is_read` is whether it is significant.
        scan: The steering scores by `layer` and `strength`, on one `task`'s validation prompts.
        period_scan: The `ratio` by which one `period` alone multiplies a target's probability.
        transfers: The transfer from addition to each cycle's test prompts. It is empty, and the
            scans are None, if addition's decodable periods do not separate the labels.
    """

    default_thresholds: ClassVar = {
        "min_cycle_r2": _MIN_CYCLE_R2,
        "min_gain": MIN_GAIN,
        "min_gain_fraction": MIN_GAIN_FRACTION,
    }

    model_name: str
    layer: int
    spectrum: Spectrum
    accuracies: dict[str, Accuracy]
    layer_scores: pd.DataFrame
    scan: pd.DataFrame | None
    period_scan: pd.DataFrame | None
    transfers: dict[str, Transfer]

    @property
    def table(self) -> pd.DataFrame:
        """Each `task`'s `verdict`, its three tests, and the first layers of the two codes."""
        rows = []
        for name, scores in self.layer_scores.groupby("task", sort=False):
            transfer = self.transfers.get(name)
            row = {
                "task": name,
                "accuracy": self.accuracies[name].in_cycle,
                "read": bool(transfer and set(transfer.read_periods) & set(DECIMAL_PERIODS)),
                "steers": bool(transfer and transfer.is_steerable),
                "needed": bool(transfer and transfer.is_needed),
                "base_10_from": scores["layer"][scores["is_read"]].min(),
                "own_from": scores["layer"][scores["cycle_r2"] >= _MIN_CYCLE_R2].min(),
            }
            is_solved = self.accuracies[name].is_able
            rows.append(row | {"verdict": _decide_verdict(row) if is_solved else "not solved"})
        return pd.DataFrame(rows).astype({"base_10_from": "Int64", "own_from": "Int64"})

    @property
    def onsets(self) -> pd.DataFrame | None:
        """The layers at which each `period` is `first_present` in addition and `first_steers`."""
        if self.period_scan is None:
            return None
        return tabulate_onsets(self.spectrum, self.period_scan, self.period_scan["period"].unique())

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot, by layer, how well addition's probes and the cycle's own read each task."""
        return plots.plot_reuse(self.layer_scores, self.layer, ax)

    def findings(self) -> list[str]:
        """Return the answer in one sentence, and then the evidence for each cycle."""
        names_by_verdict = self.table.groupby("verdict")["task"].agg(join_with_and)
        clauses = [
            clause.format(names_by_verdict[verdict])
            for verdict, clause in _VERDICT_CLAUSES.items()
            if verdict in names_by_verdict
        ]
        return [f"{self.model_name} {'; it '.join(clauses)}.", *self._describe_evidence()]

    def summary(self) -> str:
        return "\n".join(self.findings())

    def _describe_evidence(self) -> Iterator[str]:
        if self.period_scan is None or self.onsets is None:
            yield "No transfer was run, because addition has too few decodable base-10 periods."
        else:
            yield (
                f"The probes were fitted on addition alone, at layer {self.layer}, and the prompts "
                "below had no part in selecting the layer, the strength or the origin."
            )
        for row in self.table.itertuples():
            sentences = self.transfers[row.task].findings() if self.transfers else []
            if pd.notna(row.base_10_from):
                sentences.append(f"Period 5 or 10 is first read at layer {row.base_10_from}.")
            if pd.isna(row.own_from):
                sentences.append("At no layer does the cycle's own period hold across the wrap.")
            else:
                sentences.append(f"The cycle's own period holds from layer {row.own_from}.")
            yield f"{row.task.capitalize()}. {' '.join(sentences)}"
        if self.period_scan is not None and self.onsets is not None:
            name = self.period_scan["task"].iloc[0]
            yield f"From addition to {name}. {describe_onsets(self.onsets)}"


def judge_reuse(reuse: FeatureReuse | None, name: str) -> Verdict:
    """Return the verdict on the cycle `name`. Its statistic is that of steering."""
    question = f"{name}: base 10"
    if reuse is None:
        return Verdict(question, detail="The result was saved without this test. Run it again.")
    row = reuse.table.set_index("task").loc[name]
    verdict = Verdict(question, detail="Addition has too few decodable periods for a transfer.")
    if name in reuse.transfers:
        verdict = judge_steering(question, reuse.transfers[name].steering)
        tests = {"read": "reading", "steers": "steering", "needed": "removal"}
        passed = join_with_and(test for column, test in tests.items() if row[column]) or "none"
        summary = f"Of the tests of reading, steering and removal, {passed} passed."
        verdict = verdict._replace(detail=f"{summary} {verdict.detail}")
    if row["verdict"] == "not solved":
        verdict = verdict._replace(detail=f"The model cannot do the task. {verdict.detail}")
    names = {"own": "own period", "unclear": CANNOT_TELL, "not solved": CANNOT_TELL}
    return verdict._replace(verdict=names.get(row["verdict"], row["verdict"]))


def _decide_verdict(row: dict) -> ReuseVerdict:
    """Decide from a row of `FeatureReuse.table`.

    A model that solves the task can have the cycle's period in its last layers, as a code for the
    output token. That counts as its own way only if addition's features play no part.
    """
    if row["read"] and row["steers"] and row["needed"]:
        return "base 10"
    if row["read"] and (row["steers"] or row["needed"]):
        return "partly base 10"
    if pd.isna(row["base_10_from"]) and pd.notna(row["own_from"]) and not row["needed"]:
        return "own"
    return "unclear"
