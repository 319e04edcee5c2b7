"""The result of a transfer, and its three verdicts: read, steers and needed."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.probes import FourierProbe, format_period
from tl_cyclic.results import Result, join_with_and
from tl_cyclic.tasks import Task

from .readouts import find_operands
from .steering_result import (
    SteeringMatrix,
    describe_mass,
    get_edit_and_placebo,
    is_steering_effective,
)

_SIGNIFICANCE_LEVEL = 0.05  # divided among the periods
MIN_COHERENCE = 0.2
_MIN_REMOVAL_PROMPTS = 5  # with fewer, an interval can exclude 0 by chance
_MIN_MATCHED_VARIANCE = 0.9  # of the planes' variance, for a control to be called equal


def select_read_periods(readout_scores: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `Transfer.table` whose coherence is both large and significant."""
    is_significant = readout_scores["p_value"] <= _SIGNIFICANCE_LEVEL / len(readout_scores)
    return readout_scores[is_significant & (readout_scores["coherence"] >= MIN_COHERENCE)]


@dataclass(frozen=True, eq=False, repr=False)
class Transfer(Result):
    """The result of `transfer`.

    Attributes:
        table: One row per `period`. `r2` scores the probe's readouts on the new task, and
            `r2_centred` does so after removing any constant shift between the tasks' activations.
            `coherence` is the fraction of the readouts' variance that follows the total's phase,
            at any scale and origin. `p_value` compares it with that of random planes, after
            regressing out the operands' phases.
        origin: The number assigned to the task's first label.
        layer, probe: The 0-based layer, and the probe that decoded and steered it.
        task: The prompts that were decoded.
        steering: The result of steering them.
        removal: The task's `accuracy`, `top1` and `mass` on some `prompts`, with one row per
            `edit`: "none", the probe's "planes" mean-ablated, and the mean of ten subspaces of
            "random planes". `rank` and `variance` are the dimensions and the fraction of the
            variance that were removed. `advantage_low` and `advantage_high` are a 95% interval of
            the row's accuracy minus that without the planes. It is None in a file of format 3 or
            earlier.
    """

    default_thresholds: ClassVar = {
        "significance_level": _SIGNIFICANCE_LEVEL,
        "min_coherence": MIN_COHERENCE,
        "min_removal_prompts": _MIN_REMOVAL_PROMPTS,
        "min_matched_variance": _MIN_MATCHED_VARIANCE,
    }

    table: pd.DataFrame
    origin: int
    layer: int
    task: Task
    probe: FourierProbe
    steering: SteeringMatrix
    removal: pd.DataFrame | None

    @property
    def read_periods(self) -> list[float]:
        """The periods with coherence of at least 0.2, and p ≤ 0.05 after Bonferroni correction."""
        return select_read_periods(self.table)["period"].tolist()

    @property
    def is_steerable(self) -> bool:
        """Whether the edit doubles the target's probability, beats its placebo and is harmless."""
        return is_steering_effective(*get_edit_and_placebo(self.steering.table))

    @property
    def is_needed(self) -> bool:
        """Whether removing the planes costs more accuracy than no edit and random planes do."""
        if self.removal is None or self.removal["prompts"][0] < _MIN_REMOVAL_PROMPTS:
            return False
        planes = self.removal.iloc[1]
        return bool(
            (self.removal["advantage_low"][[0, 2]] > 0).all() and not planes["breaks_model"]
        )

    def findings(self) -> list[str]:
        """Return whether the features are read, steer and are needed, each with its control."""
        if self.removal is None:
            return [self._describe_r2(), self._describe_steering()]
        return [
            self._describe_reading(),
            self._describe_steering(),
            self._describe_removal(self.removal),
        ]

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot R² and coherence for each period."""
        return plots.plot_transfer(self.table, format_period, ax)

    def summary(self) -> str:
        return "\n".join([f"Transfer(layer {self.layer}, origin {self.origin})", *self.findings()])

    def _describe_r2(self) -> str:
        r2 = self.table["r2"]
        return f"R² on the new task is {r2.min():.2f} to {r2.max():.2f}."

    def _describe_reading(self) -> str:
        controls = " against random planes, with the operands' phases regressed out)."
        if not find_operands(self.task).size:
            controls = " against random planes). The total could not be told from its operands."
        rows = select_read_periods(self.table)
        if rows.empty:
            best = self.table.loc[self.table["coherence"].idxmax()]
            return (
                f"The features are not shown to be read: the highest coherence with the total "
                f"is {best['coherence']:.2f}, at period {format_period(best['period'])} "
                f"(p = {best['p_value']:.2g}{controls}"
            )
        scores = join_with_and(
            f"{row.coherence:.2f} at period {format_period(row.period)}"
            for row in rows.itertuples()
        )
        return (
            f"The features are read: coherence with the total is {scores} "
            f"(p ≤ {rows['p_value'].max():.2g}{controls}"
        )

    def _describe_steering(self) -> str:
        run, placebo = get_edit_and_placebo(self.steering.table)
        verdict = "steer" if self.is_steerable else "are not shown to steer"
        return (
            f"They {verdict}: on {self.steering.prompts}, "
            f"the target's answer ranks first for {run['rows']} of {run['targets']} targets "
            f"(placebo {placebo['rows']}), and top-1 accuracy is {run['top1']:.1%} (placebo "
            f"{placebo['top1']:.1%}). The edit {describe_mass(run)}."
        )

    def _describe_removal(self, removal: pd.DataFrame) -> str:
        unedited, planes, control = (row for _, row in removal.iterrows())
        if not planes["rank"]:
            return "Nothing was removed, because the probe has no readable period."
        control_name = "random planes of equal variance"
        if control["variance"] < _MIN_MATCHED_VARIANCE * planes["variance"]:
            control_name = f"all of the remaining variance ({control['variance']:.0%})"
        text = (
            f"They are {'needed' if self.is_needed else 'not shown to be needed'}: removing their "
            f"planes ({planes['variance']:.0%} of the variance) takes accuracy on "
            f"{planes['prompts']} prompts from {unedited['accuracy']:.1%} to "
            f"{planes['accuracy']:.1%}, against {control['accuracy']:.1%} for {control_name}."
        )
        if planes["breaks_model"]:
            run = pd.Series({**planes, "clean_mass": unedited["mass"]})
            text += f" The removal {describe_mass(run)}."
        return text
