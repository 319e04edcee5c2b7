"""The result of a sweep."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError, MissingKeyError
from tl_cyclic.preprocessing import outliers
from tl_cyclic.probes import MIN_POWER_FRACTION, format_period, format_periods
from tl_cyclic.results import Result

from .layers import resolve_layer
from .notes import MIN_VALUES
from .peaks import MAX_RELATIVE_ERROR
from .significance import MIN_ERROR_REDUCTION, DetectionConfig

_DISPLAY_ROW_COUNT = 8
_RANKED_PERIOD_COUNT = 3
_LAYER_SCORE_TOLERANCE = 0.05
_PARTIAL_LOOKUP_R2 = 0.05  # the `lookup_r2` from which a partial lookup table is reported
_FULL_LOOKUP_R2 = 0.4


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Result):
    """The result of `sweep`: the held-out R² and the verdict for each layer and period.

    If several variables were swept, the methods describe the first. `spectrum[name]` selects
    another. If the activations came from `record`, a negative `layer` counts from the end of the
    model. A spectrum that was loaded from a file needs non-negative layers.

    Attributes:
        table: One row for each `variable`, `layer` and `period`, with these columns.

            - `r2` is the R² on held-out rows, and `r2_std` is its standard deviation across folds.
            - `alpha` is the median of the penalties that the folds selected.
            - `power` is the fraction of the variance between the values' mean activations that the
              period's cosine and sine explain.
            - `trend_r2` is the layer's R² for the value itself.
            - `harmonic` is `k` for a period of `cycle / k`, if a cycle was given.

            Unless the sweep had `n_permutations=0`, the verdict adds these columns.

            - `present` is whether the period was detected.
            - `p_value` is corrected for searching every frequency and every layer.
            - `baseline_r2` is what the trend and the other present periods would score alone.
            - `partial_r2` is the R² on the part of the cosine and sine that those do not explain.
            - `confused_with` names a present period that differs from this one by less than one
              turn over the range of the values. Infinity stands for the trend.
            - `lookup_r2` is the layer's R² for an arbitrary function of the value.
        cycle: The task's period, if one was given. Plots mark it.
        curves: The `r2` and `power` at each searched `frequency`, or None if there is no verdict.
        remarks: The `text` of the verdict's notes. `is_doubt` marks those that explain why a period
            may be undetected.
        set_aside: Each `row` that was excluded at a `layer`, with the reason in `why`.

    Example:
        >>> rng, n = np.random.default_rng(0), np.arange(200) % 50
        >>> circle = np.c_[np.cos(2 * np.pi * n / 10), np.sin(2 * np.pi * n / 10)]
        >>> X = circle @ rng.normal(size=(2, 16)) + 0.1 * rng.normal(size=(200, 16))
        >>> spectrum = tc.sweep({3: rng.normal(size=X.shape), 8: X}, n)
        >>> spectrum.best_layers()
        [8, 3]
        >>> spectrum.present(8), spectrum.present(3)
        ([10], [])

    References:
        Fu et al. 2026 (arXiv 2604.20817) show that a period with power need not be readable.
    """

    default_thresholds: ClassVar = asdict(DetectionConfig()) | {
        "min_values": MIN_VALUES,
        "max_relative_error": MAX_RELATIVE_ERROR,
        "min_power_fraction": MIN_POWER_FRACTION,
        "layer_score_tolerance": _LAYER_SCORE_TOLERANCE,
        "partial_lookup_r2": _PARTIAL_LOOKUP_R2,
        "full_lookup_r2": _FULL_LOOKUP_R2,
    }

    table: pd.DataFrame
    cycle: float | None
    curves: pd.DataFrame | None
    remarks: pd.DataFrame
    set_aside: pd.DataFrame
    _model_depth: int | None = None

    @property
    def variables(self) -> list[str]:
        """The names of the swept variables."""
        return self.table["variable"].unique().tolist()

    def __getitem__(self, variable: str) -> Spectrum:
        """Return the spectrum of one variable.

        Args:
            variable: One of `variables`.
        """
        if variable not in self.variables:
            raise MissingKeyError(
                f"{variable!r} was not swept. The variables are {self.variables}."
            )
        return replace(self, table=self.table[self.table["variable"] == variable])

    @property
    def r2(self) -> pd.DataFrame:
        """The held-out R², with a row for each layer and a column for each period."""
        return self._pivot_column("r2")

    @property
    def power(self) -> pd.DataFrame:
        """The power, with a row for each layer and a column for each period."""
        return self._pivot_column("power")

    def best_layers(self, periods: Iterable[float] | None = None) -> list[int]:
        """Rank the layers. By default, the first is the one where the periods are computed.

        A layer's default score is the R² in excess of `lookup_r2`, summed over its three most
        decodable present periods. The layers within 5% of the highest score come first, from the
        earliest to the latest. Later layers inherit the features, and the last ones encode the
        output token, from which many periods are decodable.

        Args:
            periods: If given, the layers are ranked only by their R² summed over these periods.
                If no layer has a present period, the default is all periods.
        """
        if periods is None and self._has_verdict and self._pivot_column("present").any(axis=None):
            excess = self.r2 - self._pivot_column("lookup_r2").clip(lower=0)
            excess = excess.clip(lower=1e-9) * self._pivot_column("present")
            scores = excess.apply(lambda row: row.nlargest(_RANKED_PERIOD_COUNT).sum(), axis=1)
            scores = scores.clip(upper=(1 - _LAYER_SCORE_TOLERANCE) * scores.max())
        else:
            scores = (self.r2 if periods is None else self.r2[list(periods)]).sum(axis=1)
        return scores.sort_values(ascending=False, kind="stable").index.tolist()

    def first_layers(self, layer: int | None = None) -> dict[float, int]:
        """Return the earliest swept layer at which each period of `present(layer)` is present.

        Args:
            layer: The layer whose periods to trace. The default is the first of `best_layers()`.
        """
        periods = self.present(layer)
        is_present = self._pivot_column("present")
        return {period: int(is_present[period].idxmax()) for period in periods}

    def present(self, layer: int | None = None) -> list[float]:
        """Return the periods that are present at a layer, from the shortest to the longest.

        Args:
            layer: The layer to describe. The default is the first of `best_layers()`.
        """
        if not self._has_verdict:
            raise InvalidValueError("There is no verdict, because the sweep had n_permutations=0.")
        rows = self._get_layer_rows(layer)
        return rows.index[rows["present"]].tolist()

    def strongest(self, layer: int | None = None) -> list[float]:
        """Return the periods that are present at a layer, from the most power to the least.

        Args:
            layer: The layer to describe. The default is the first of `best_layers()`.
        """
        power = self._get_layer_rows(layer)["power"][self.present(layer)]
        return power.sort_values(ascending=False, kind="stable").index.tolist()

    def finding(self, layer: int | None = None) -> str:
        """Return the verdict at a layer in a few words, with the strongest periods first.

        Args:
            layer: The layer to describe. The default is the first of `best_layers()`.
        """
        rows = self._get_layer_rows(layer)
        periods = self.strongest(layer)
        if not periods:
            return "cannot tell" if self._get_remarks(rows)["is_doubt"].any() else "present: none"
        faint = [period for period in periods if rows["power"][period] < MIN_POWER_FRACTION]
        listed = [period for period in periods if period not in faint] or periods
        text = ", ".join(self._describe_period(period, rows.loc[period]) for period in listed)
        if len(listed) < len(periods):
            text += f", and {len(faint)} with under {MIN_POWER_FRACTION:.0%} of the power"
        return f"present: {text}"

    def _describe_period(self, period: float, row: pd.Series) -> str:
        details = []
        if pd.notna(row.get("harmonic")) and self.cycle is not None:
            details.append(f"{row['harmonic']} of {self.cycle:g}")
        if pd.notna(row["power"]):
            details.append(f"power {row['power']:.1%}")
        details.append(f"R² {row['r2']:.2f}")
        return f"{format_period(period)} ({', '.join(details)})"

    def _describe_first_layers(self) -> str:
        first_layers = pd.Series(self.first_layers())
        parts = [
            f"{format_periods(layers.index)} at layer {layer}"
            for layer, layers in first_layers.groupby(first_layers)
        ]
        return f"First present: {'; '.join(parts)}."

    def _get_remarks(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the remarks for the variable and the layer of `rows`."""
        if self.remarks.empty:
            return self.remarks
        return self.remarks.merge(rows[["variable", "layer"]][:1])

    def cautions(self, layer: int | None = None) -> list[str]:
        """Return the caveats of the verdict at a layer.

        They name the excluded rows, what the test could not determine, and any set of
        harmonics that amounts to a lookup table.

        Args:
            layer: The layer to describe. The default is the first of `best_layers()`.
        """
        rows = self._get_layer_rows(layer)
        notes = outliers.describe_set_aside(self.set_aside, rows["layer"].iloc[0])
        return notes + self._get_remarks(rows)["text"].tolist()

    def notes(self, layer: int | None = None) -> list[str]:
        """Return the `cautions`, followed by sentences that explain misleading scores.

        A score misleads if the range of values is too short to separate its period from another,
        or if the layer gives each value an independent vector, from which any period is decodable.

        Args:
            layer: The layer to describe. The default is the first of `best_layers()`.
        """
        rows = self._get_layer_rows(layer)
        notes = self.cautions(layer)
        if not self._has_verdict:
            return notes
        is_leaked = (rows["r2"] > MIN_ERROR_REDUCTION) & (rows["baseline_r2"] > MIN_ERROR_REDUCTION)
        for confounder, confounded_rows in rows[is_leaked].groupby("confused_with"):
            name = "a trend" if np.isinf(confounder) else f"period {format_period(confounder)}"
            notes.append(
                f"The range of values is too short to separate {name} from "
                f"{format_periods(confounded_rows.index)}."
            )
        lookup_r2 = rows["lookup_r2"].iloc[0]
        if lookup_r2 >= _PARTIAL_LOOKUP_R2:
            extent = "a" if lookup_r2 >= _FULL_LOOKUP_R2 else "a partial"
            suffix = "" if rows["present"].any() else " with no preferred period"
            notes.append(
                f"Control task: arbitrary functions of the value reach R² {lookup_r2:.2f}, which "
                f"indicates {extent} lookup-table encoding{suffix}."
            )
        return notes

    def plot(self, ax: plots.Axes | None = None, *, layer: int | None = None) -> plots.Axes:
        """Draw a map of R² by layer and period, or one layer's spectrum, and return the axes.

        Args:
            ax: The axes to draw on. The default is a new figure.
            layer: The layer whose R² and power to plot over frequency. The default is the map or,
                if only one layer was swept, that layer.
        """
        r2 = self.r2
        if layer is None and len(r2) > 1:
            present = self._pivot_column("present") if self._has_verdict else None
            return plots.plot_layer_map(r2, present, self.cycle, format_period, ax)
        rows = self._get_layer_rows(layer)
        title = self.variables[0]
        if layer is not None:
            title += f", layer {rows['layer'].iloc[0]}"
        curve = None if self.curves is None else self.curves.merge(rows[["variable", "layer"]][:1])
        return plots.plot_spectrum(rows, curve, self.cycle, title, format_period, ax)

    @property
    def _has_verdict(self) -> bool:
        return "present" in self.table

    def _pivot_column(self, column: str) -> pd.DataFrame:
        return self[self.variables[0]].table.pivot(index="layer", columns="period", values=column)

    def _get_layer_rows(self, layer: int | None) -> pd.DataFrame:
        """Return the first variable's rows at `layer`, indexed by period."""
        table = self[self.variables[0]].table
        if layer is None:
            layer = self.best_layers()[0]
        else:
            layer = resolve_layer(layer, table["layer"].unique().tolist(), self._model_depth)
        return table[table["layer"] == layer].set_index("period")

    def _get_display_table(self) -> pd.DataFrame:
        """Return the best layer's present periods by power, and then the others by R²."""
        rows = self._get_layer_rows(None)
        present = self.strongest() if self._has_verdict else []
        others = rows["r2"].drop(present).nlargest(max(_DISPLAY_ROW_COUNT - len(present), 3)).index
        table = rows.loc[[*present, *others]].reset_index()
        table["period"] = table["period"].map(format_period)
        return table.filter(
            ["layer", "period", "harmonic", "power", "r2", "baseline_r2", "p_value", "present"]
        )

    def summary(self) -> str:
        """Return each variable's best layer, with its finding, first layers and notes."""
        lines = [f"Spectrum({' × '.join(map(str, self.r2.shape))} layers × periods)"]
        for spectrum in (self[variable] for variable in self.variables):
            layer = spectrum.best_layers()[0]
            top_scores = spectrum.r2.loc[layer].nlargest(5).sort_index().items()
            highest = ", ".join(
                f"{format_period(period)} (R² {score:.2f})" for period, score in top_scores
            )
            finding = spectrum.finding(layer) if self._has_verdict else f"highest: {highest}"
            lines.append(f"{spectrum.variables[0]}, layer {layer}: {finding}")
            if self._has_verdict and len(spectrum.r2) > 1 and spectrum.present(layer):
                lines.append(f"  {spectrum._describe_first_layers()}")
            lines += [f"  {note}" for note in spectrum.notes()]
        return "\n".join(lines)
