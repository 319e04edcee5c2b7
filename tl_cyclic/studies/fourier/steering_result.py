"""The result of steering every prompt to every target."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result, join_with_and
from tl_cyclic.studies.scoring import HELD_OUT_UNKNOWN, resolve_result_layer

PLACEBO = "placebo"
METHOD_DESCRIPTIONS = {
    "pattern": "Along the circles",
    "readout": "Feucht et al.'s edit",
    "unit_readout": "The nnsight tutorial's edit",
    PLACEBO: "Random edit (placebo)",
}
RUN_COLUMNS = ["method", "layer", "strength"]  # the key of one matrix
MIN_STEERING_RATIO = 2.0  # of a target's probability under its own edit to that under the others
_MIN_MASS_FRACTION = 0.5


def is_model_broken(mass: ArrayLike, clean_mass: float) -> np.ndarray:
    """Return whether an edit leaves the labels under half of their unedited probability."""
    return np.asarray(mass) < _MIN_MASS_FRACTION * clean_mass


def describe_mass(run: pd.Series) -> str:
    """Describe the probability that an edit leaves on the labels, from its row of a table."""
    text = f"leaves {run['mass']:.0%} of the probability on the labels"
    if pd.notna(run["clean_mass"]):
        text += f" ({run['clean_mass']:.0%} unedited)"
    return f"breaks the model: it {text}" if run["breaks_model"] else text


def get_edit_and_placebo(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return the first run of a steering table, and the run of its placebo."""
    return table.iloc[0], table[table["method"] == PLACEBO].iloc[0]


def is_steering_effective(run: pd.Series, placebo: pd.Series) -> bool:
    """Return whether `run` doubles the target's probability, beats `placebo` and is harmless."""
    return bool(
        run["ratio"] >= MIN_STEERING_RATIO
        and run["probability_low"] > placebo["probability_high"]
        and not run["breaks_model"]
    )


@dataclass(frozen=True, eq=False, repr=False)
class SteeringMatrix(Result):
    """The result of `steering_matrix`.

    Attributes:
        table: One row per run, that is, per `method` (or "placebo"), `layer` and `strength`.
            `probability` is the mean of the matrix's diagonal, and `ratio` divides it by the mean
            of the other cells. `rows` counts the `targets` whose expected answer is the maximum of
            their row. `top1` is the rate at which greedy decoding over the full vocabulary
            generates the target. `mass` is the total probability of the task's labels, and
            `clean_mass` is that without an edit. `breaks_model` marks a run that leaves less than
            half of it, whose `probability`, `ratio` and `rows` do not show steering. `shift` is the
            mean of `‖Δh‖/‖h‖`. The columns that end in `_low` and `_high` are 95%
            intervals over prompts.
        cells: One row per run, `target` and `answer`, with the mean `probability`. Each prompt's
            probabilities are first normalized over the labels.
        n_prompts: The number of distinct prompts that were scored.
        n_left_out: The number of prompts that were excluded because the probe was fitted on them.
        is_held_out: Whether the probe is known to have been fitted on none of the scored prompts.
        source: The fingerprint of the model and the site.
        variable: The name of the steered variable.
        operand_cells: If an operand was steered, `cells` with each `answer` replaced by the operand
            value for which it is correct. `plot`, `ratio` and `rows` then use this table.
    """

    default_thresholds: ClassVar = {
        "min_steering_ratio": MIN_STEERING_RATIO,
        "min_mass_fraction": _MIN_MASS_FRACTION,
    }

    table: pd.DataFrame
    cells: pd.DataFrame
    n_prompts: int
    n_left_out: int
    is_held_out: bool
    source: ModelFingerprint
    variable: str = "total"
    operand_cells: pd.DataFrame | None = None

    def matrix(
        self, method: str | None = None, layer: int | None = None, strength: float | None = None
    ) -> pd.DataFrame:
        """Return one run's probabilities, with a row per target and a column per answer.

        The run is the first in `table` that matches `method`, `layer` and `strength`. A negative
        `layer` counts from the model's last layer.
        """
        cells = self.cells.merge(self._select_run(method, layer, strength))
        return cells.pivot_table("probability", index="target", columns="answer", sort=False)

    def plot(
        self,
        ax: plots.Axes | None = None,
        *,
        method: str | None = None,
        layer: int | None = None,
        strength: float | None = None,
    ) -> plots.Axes:
        """Plot one matrix, selected as in `matrix`."""
        key = self._select_run(method, layer, strength)
        run = key.iloc[0]
        description = METHOD_DESCRIPTIONS.get(run["method"], run["method"])
        title = f"{description}\nstrength {run['strength']:g}, layer {run['layer']}"
        if self.table.merge(key)["breaks_model"].any():
            title += ": breaks the model"
        if self.operand_cells is None:
            return plots.plot_steering(self.matrix(*run), title, ax)
        ax = plots.plot_steering(replace(self, cells=self.operand_cells).matrix(*run), title, ax)
        ax.set(xlabel=f"{self.variable} implied by the answer")
        return ax

    def plot_scan(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot top-1 accuracy and its interval by layer, with a line per method and strength."""
        return plots.plot_scan(self.table, ax)

    def _select_run(
        self, method: str | None, layer: int | None, strength: float | None
    ) -> pd.DataFrame:
        """Return the key of the first run that matches every argument other than None."""
        runs = self.table[RUN_COLUMNS]
        layer = resolve_result_layer(layer, self.source)
        for column, value in zip(RUN_COLUMNS, (method, layer, strength), strict=True):
            if value is None:
                continue
            valid_values = runs[column].unique().tolist()
            if value not in valid_values:
                raise InvalidValueError(f"`{column}` must be one of {valid_values}; got {value!r}.")
            runs = runs[runs[column] == value]
        return runs[:1]

    @property
    def prompts(self) -> str:
        """A phrase with the number of scored prompts, and whether they were held out."""
        if self.is_held_out:
            return f"{self.n_prompts} held-out prompts"
        return f"{self.n_prompts} prompts, {HELD_OUT_UNKNOWN}"

    def summary(self) -> str:
        clauses = [self.prompts]
        if self.n_left_out:
            clauses.append(f"{self.n_left_out} training prompts excluded")
        max_shifts = self.table.groupby("layer")["shift"].max()
        clauses += [
            f"no edit at layer {layer}, whose probe has no readable period"
            for layer in max_shifts.index[max_shifts == 0]
        ]
        broken_runs = self.table[self.table["breaks_model"]]
        for (method, strength), runs in broken_runs.groupby(["method", "strength"], sort=False):
            layers = join_with_and(runs["layer"])
            clauses.append(f"{method} at strength {strength:g} breaks the model at layer {layers}")
        return f"SteeringMatrix({'; '.join(clauses)})"

    def _get_display_table(self) -> pd.DataFrame:
        return self.table.drop(columns=["probability_low", "probability_high", "breaks_model"])
