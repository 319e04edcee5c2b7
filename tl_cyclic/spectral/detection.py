"""The verdict for one variable at one layer: the present periods, their statistics and caveats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import format_period, format_periods

from .band import Band
from .notes import MIN_VALUES, describe_complete_harmonics, describe_doubts
from .peaks import Peak, PeakFinder
from .period_rounding import round_periods
from .residual_covariance import PerPlane, ResidualCovariance
from .significance import (
    MIN_P_VALUE,
    DetectionConfig,
    NullErrors,
    correct_p_values,
    count_effective_layers,
)
from .variable import Periods, Variable

MAX_VALUES = 1_500


@dataclass(frozen=True, eq=False)
class DetectionResult:
    """The detected periods of one variable at one layer.

    Attributes:
        peaks: The significant peaks by period, except those that have an alias.
        r2_stds: The standard deviation of their R² across folds.
        p_values: The p-values of the table's periods and of the peaks.
        doubts: The reasons why a period may be undetected. Each starts with "Cannot tell".
        present: The peaks that the table marks. `PeriodDetector.combine_layers` sets it.
        remarks: The other notes. `PeriodDetector.combine_layers` sets them.
    """

    covariance: ResidualCovariance
    alpha: float
    peaks: dict[float, Peak]
    r2_stds: dict[float, float]
    p_values: pd.Series
    null_errors: NullErrors
    curve: pd.DataFrame
    lookup_r2: float
    doubts: list[str]
    present: dict[float, Peak] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PeriodDetector:
    """The settings of the permutation test, for every variable and layer of a sweep.

    Attributes:
        requested_periods: The periods that a peak is rounded to if it matches one.
        search: Whether a peak at any other period is present too, or is only mentioned.
    """

    config: DetectionConfig
    n_permutations: int
    seed: int
    requested_periods: Periods
    search: bool

    def detect_periods(
        self,
        variable: Variable,
        folds: Sequence[ResidualCovariance],
        alpha: float,
        table_r2: PerPlane,
    ) -> DetectionResult:
        """Pool the held-out errors of `folds`, and test every frequency of the band.

        Args:
            table_r2: The R² of the variable's periods, each under its own penalty.
        """
        band = variable.band
        counts = np.sum([fold.counts for fold in folds], axis=0)
        value_count = np.count_nonzero(counts)
        if value_count < 2:
            raise InvalidValueError(
                f"The test rows of `cv` must have 2 or more distinct values of {variable.name}, "
                f"got {value_count}."
            )
        Q = np.sum([fold.Q for fold in folds], axis=0, dtype=float)
        covariance = ResidualCovariance(variable.distinct_values, counts, Q, folds[0].G)
        finder = PeakFinder(covariance, band, self.config, self.n_permutations, self.seed)
        table_frequencies = band.fold_aliases(1 / variable.features.periods)
        peaks = finder.find_peaks(table_frequencies) if value_count >= MIN_VALUES else []
        periods = round_periods(peaks, band, self.requested_periods)
        # Of two peaks that are rounded to one period, the more significant overwrites the other.
        by_p_value = sorted(zip(periods, peaks, strict=True), key=lambda item: -item[1].p_value)
        shared_r2 = 1 - covariance.compute_residuals(1 / np.array(periods)).mean
        r2 = dict(zip([*periods, *variable.features.periods], [*shared_r2, *table_r2], strict=True))
        peaks_by_period = {
            period: peak
            for period, peak in sorted(dict(by_p_value).items())
            if r2[period] >= self.config.min_error_reduction
        }
        unambiguous = {
            period: peak for period, peak in peaks_by_period.items() if peak.alias_frequency is None
        }

        peak_frequencies = np.array([peak.frequency for peak in peaks])
        p_values = finder.score_frequencies(table_frequencies, peak_frequencies).p_values
        frequencies = 1 / np.array(list(unambiguous))
        fold_r2 = [1 - fold.compute_residuals(frequencies).mean for fold in folds]
        curve = {
            "frequency": finder.grid,
            "r2": 1 - covariance.compute_residuals(finder.grid).mean.clip(max=1),
            "power": covariance.compute_power(finder.grid),
        }
        lookup_r2 = covariance.compute_lookup_r2(len(peaks))
        return DetectionResult(
            covariance=replace(
                covariance, Q=Q.astype(np.float32), G=covariance.G.astype(np.float32)
            ),
            alpha=alpha,
            peaks=unambiguous,
            r2_stds=dict(zip(unambiguous, np.std(fold_r2, axis=0), strict=True)),
            p_values=pd.Series(p_values, variable.features.periods),
            null_errors=finder.compute_null_errors(peak_frequencies),
            curve=pd.DataFrame(curve),
            lookup_r2=lookup_r2,
            doubts=list(
                describe_doubts(
                    covariance,
                    band,
                    peaks_by_period,
                    lookup_r2,
                    self.config,
                    self.requested_periods,
                )
            ),
        )

    def combine_layers(
        self, detections: Sequence[DetectionResult], band: Band
    ) -> Iterator[DetectionResult]:
        """Correct one variable's p-values for the sweep over layers, and yield each verdict."""
        level = self.config.significance_level
        null_errors = [detection.null_errors for detection in detections]
        layer_count = count_effective_layers(null_errors, level / band.test_count)

        def correct_for_layers(p_values: Any) -> Any:
            return np.maximum(correct_p_values(p_values, layer_count), MIN_P_VALUE)

        for detection in detections:
            peaks = {
                period: replace(peak, p_value=correct_for_layers(peak.p_value))
                for period, peak in detection.peaks.items()
            }
            doubts = [
                f"Cannot tell period {format_period(period)}: its p-value is "
                f"{detection.peaks[period].p_value:.1g} at this layer alone, and "
                f"{peak.p_value:.2g} over {len(detections)} layers."
                for period, peak in peaks.items()
                if peak.p_value > level
            ]
            significant = [period for period, peak in peaks.items() if peak.p_value <= level]
            remarks = list(
                describe_complete_harmonics(significant, band.step, detection.covariance)
            )
            unrequested = (
                [] if self.search else np.setdiff1d(significant, self.requested_periods).tolist()
            )
            if unrequested:
                remarks.append(
                    f"There are peaks outside the periods given, at {format_periods(unrequested)}."
                )
            peak_p_values = pd.Series(
                {period: peak.p_value for period, peak in peaks.items()}, dtype=float
            )
            yield replace(
                detection,
                p_values=peak_p_values.combine_first(correct_for_layers(detection.p_values)),
                doubts=detection.doubts + doubts,
                present={
                    period: peaks[period] for period in significant if period not in unrequested
                },
                remarks=remarks,
            )


def build_detection_table(
    detection: DetectionResult, periods: Periods, present: dict[float, Peak], span: float
) -> pd.DataFrame:
    """Build a row for each period, conditional on the other present periods."""
    covariance = detection.covariance
    present_frequencies = 1 / np.array(list(present))
    basis = covariance.build_basis(present_frequencies)
    scores = covariance.compute_partial_scores(1 / periods, basis)
    p_values = detection.p_values.reindex(periods, fill_value=np.nan).to_numpy(copy=True)
    for index, (period, peak) in enumerate(present.items()):
        row = int(periods.searchsorted(period))
        basis = covariance.build_basis(np.delete(present_frequencies, index))
        scores[:, [row]] = covariance.compute_partial_scores(present_frequencies[[index]], basis)
        p_values[row] = peak.p_value
    confounder_periods = np.append(1 / present_frequencies, np.inf)  # infinity is the trend
    distances = np.abs(1 / periods[:, None] - 1 / confounder_periods) * span
    distances[distances < 1e-9] = np.inf
    nearest = np.append(list(present), np.inf)[distances.argmin(axis=1)]
    return pd.DataFrame(
        {
            "baseline_r2": scores[0],
            "partial_r2": scores[1],
            "p_value": p_values,
            "present": np.isin(periods, list(present)),
            "confused_with": np.where(distances.min(axis=1) < 1 - 1e-6, nearest, np.nan),
            "lookup_r2": detection.lookup_r2,
        }
    )
