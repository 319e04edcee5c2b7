"""The result of an audit."""

from dataclasses import dataclass
from math import isnan

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result, format_number
from tl_cyclic.tasks import Task


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """The result of `audit_manifold`. A question that did not run has None for its details.

    Attributes:
        table: One row for each `question`, with its `statistic`, the 95% interval from `low` to
            `high`, its main `control` and its `verdict`. `detail` defines the statistic, and gives
            its layer and token, or the input that is missing.
        controls: The `statistic`, `low` and `high` of every `control` of each `question`.
        gains: For continuity, the mean `gain` of each `path` by the `fraction` of the way from one
            label to the next. A gain is the readout's displacement over the edit's.
        mentions: For occupancy, each mention's decoded `offset` from its `label`, in arcs, and the
            `noise_offset` that its residual gives at another label.
        harmonics: For use, the `effect` of each `edit` of some `harmonics`, or of a control
            `subspace`: the fraction of answers that move if "steered", or are lost if "removed".
        manifold: The manifold whose shape was tested.
        task: The audited task, without duplicate prompts.
        source: The model's fingerprint.
    """

    table: pd.DataFrame
    controls: pd.DataFrame
    gains: pd.DataFrame | None
    mentions: pd.DataFrame | None
    harmonics: pd.DataFrame | None
    manifold: CyclicManifold | None
    task: Task
    source: ModelFingerprint

    def verdicts(self) -> pd.DataFrame:
        """Return the table of verdicts, which is a copy of `table`."""
        return self.table.copy()

    def findings(self) -> list[str]:
        """Return each question's verdict, statistic, control and detail as a paragraph."""
        findings = []
        for row in self.table.to_dict("records"):
            statistic, low, high, control = (
                format_number(row[name]) for name in ("statistic", "low", "high", "control")
            )
            interval = "" if isnan(row["low"]) else f" [{low}, {high}]"
            numbers = (
                "" if isnan(row["statistic"]) else f", {statistic}{interval} against {control}"
            )
            findings.append(
                f"{row['question'].capitalize()}: {row['verdict']}{numbers}. {row['detail']}"
            )
        return findings

    def summary(self) -> str:
        return f"Audit({self.task.cycle}, in {self.source.model})"

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw a panel for each question that has a statistic, in the area of `ax`."""
        manifold = self.manifold
        ring = None if manifold is None else (manifold.curve_.points, manifold.classes_)
        return plots.plot_audit(
            self.table, self.controls, ring, self.gains, self.mentions, self.harmonics, ax
        )

    def _get_display_table(self) -> pd.DataFrame:
        return self.table.drop(columns="detail")
