"""Detection of the frequencies that a trend, leakage, magnitude or a lookup table cannot explain.

Without a period, the held-out error does not fall as the frequency rises: it rises for a magnitude
code, and is level for a lookup table or noise. The test statistic is therefore a frequency's depth:
the log ratio of the highest error just below that frequency to the error at its worst phase. The
worst phase excludes a sawtooth, which is decodable at one phase only.

The null distribution comes from permuting the phases among the values. A magnitude code is not
exchangeable, and its error has ripples, so a margin is subtracted where it is decodable. Peaks are
accepted greedily, each conditional on those already accepted, which excludes their side lobes.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.signal import argrelmin
from scipy.stats import chi2

from .band import Band, Frequencies
from .residual_covariance import Basis, PerPlane, ResidualCovariance, build_planes
from .significance import DetectionConfig, NullErrors, compute_tail_probabilities, correct_p_values

MAX_RELATIVE_ERROR = 0.5  # a frequency with a lower error is well decoded
MIN_UNCERTAINTY = 0.03  # of a peak's frequency, in turns over the span
MAX_UNCERTAINTY = 0.25
_REFERENCE_FREQUENCY_COUNT = 12
_CHI2_CRITICAL_VALUE = chi2.isf(1e-3, 1)
_MAX_SPLIT_CANDIDATES = 6
_NULL_FREQUENCY_COUNT = 16


@dataclass(frozen=True)
class Peak:
    """A detected frequency.

    Attributes:
        uncertainty: The maximum error of `frequency`.
        p_value: The p-value, corrected for the band of one layer.
        alias_frequency: Another frequency that fits equally well, because the values have gaps.
    """

    frequency: float
    uncertainty: float
    p_value: float
    alias_frequency: float | None = None

    def compute_distance(self, period: float) -> float:
        """Compute the distance in frequency from this peak to `period`."""
        return abs(1 / period - self.frequency)


@dataclass(frozen=True, eq=False)
class PeakScores:
    """The test of some frequencies, conditional on the trend and on other peaks.

    Attributes:
        errors: The mean error over the phases.
        depths: The test statistic, or negative infinity for a frequency that cannot be tested.
        p_values: The p-values, corrected for the band of one layer.
    """

    errors: PerPlane
    reference_errors: PerPlane
    null_mean: float
    depths: PerPlane
    p_values: PerPlane
    is_significant: np.ndarray


class PeakFinder:
    """The peak search for one variable at one layer."""

    def __init__(
        self,
        covariance: ResidualCovariance,
        band: Band,
        config: DetectionConfig,
        n_permutations: int,
        seed: int,
    ) -> None:
        self.covariance = covariance.clip_errors()
        self.band = band
        self.config = config
        self.grid = band.build_grid()
        self.error_curve = self.covariance.compute_residuals(self.grid).mean
        # A magnitude code lowers the errors of permuted planes, but not those of short periods.
        is_level = self.error_curve >= (1 - config.min_error_reduction) * np.median(
            self.error_curve
        )
        turn_count = int(self.grid[is_level.argmax()] * band.span)
        self._magnitude_frequencies = np.arange(1, turn_count + 1) / band.span
        rng = np.random.default_rng(seed)
        null_frequencies = rng.uniform(0.1, 0.9, _NULL_FREQUENCY_COUNT) * band.max_frequency
        planes = build_planes(covariance.values, null_frequencies).astype(np.float32)
        permutations = rng.permuted(np.tile(np.arange(len(planes)), (n_permutations, 1)), axis=1)
        plane_indices = np.arange(n_permutations)[:, None] % _NULL_FREQUENCY_COUNT
        self._null_planes = planes[permutations, :, plane_indices].transpose(1, 2, 0)

    def find_peaks(self, table_frequencies: Frequencies) -> list[Peak]:
        """Search the whole band. `table_frequencies` may lie above it, or split a peak."""
        candidates = self._find_candidates(table_frequencies)
        accepted = self._select_greedily(candidates)
        for index, frequency in enumerate(accepted):
            if frequency != self.band.max_frequency:
                basis = self.covariance.build_basis(np.delete(accepted, index), include_trend=False)
                accepted[index] = self._refine_minima(accepted[[index]], basis)[0]
        for index in reversed(range(len(accepted))):
            others = np.delete(accepted, index)
            components = self._split_peak(accepted[index], others, table_frequencies)
            accepted = np.insert(others, index, components)
        while accepted.size:  # backward elimination: test each peak conditional on all the others
            scores = [
                self.score_frequencies(accepted[[index]], np.delete(accepted, index))
                for index in range(len(accepted))
            ]
            failures = [
                (-score.p_values[0], score.depths[0], index)
                for index, score in enumerate(scores)
                if not score.is_significant[0]
            ]
            if not failures:
                return [
                    self._build_peak(accepted[index], np.delete(accepted, index), score, candidates)
                    for index, score in enumerate(scores)
                ]
            accepted = np.delete(accepted, min(failures)[-1])
        return []

    def compute_null_errors(self, peak_frequencies: Frequencies) -> NullErrors:
        """Compute the permuted planes' errors, conditional on magnitude and `peak_frequencies`."""
        basis = self.covariance.build_basis(np.r_[self._magnitude_frequencies, peak_frequencies])
        return self.covariance.compute_plane_residuals(self._null_planes, basis).mean

    def score_frequencies(self, frequencies: Frequencies, others: Frequencies) -> PeakScores:
        """Test each of `frequencies`, conditional on the trend and the frequencies `others`."""
        covariance = self.covariance
        config = self.config
        null_errors = self.compute_null_errors(others)
        null_mean = null_errors.mean()
        reference_errors = self._compute_reference_errors(frequencies, others).clip(max=null_mean)
        residuals = covariance.compute_residuals(frequencies, covariance.build_basis(others))
        # Conditioning can also cancel an error that the plane shares with the trend.
        worst_errors = np.maximum(residuals.worst, covariance.compute_residuals(frequencies).worst)
        is_testable = residuals.unique_fraction >= config.min_unique_fraction
        is_testable &= frequencies >= config.min_lobes * self.band.main_lobe_width
        depths = np.where(is_testable, np.log(reference_errors / worst_errors), -np.inf)
        margins = self._compute_margins(frequencies, others, 1 - reference_errors / null_mean)
        probabilities = compute_tail_probabilities(depths - margins, residuals.rank, null_errors)
        p_values = correct_p_values(probabilities, self.band.test_count)
        is_significant = p_values <= config.significance_level
        is_significant &= depths >= -np.log1p(-config.min_error_reduction)
        return PeakScores(
            residuals.mean, reference_errors, null_mean, depths, p_values, is_significant
        )

    def _compute_margins(
        self, frequencies: Frequencies, others: Frequencies, magnitude_r2: PerPlane
    ) -> PerPlane:
        """Compute the depth that the ripple of a magnitude code can reach at each frequency."""
        lobe_width = self.band.main_lobe_width
        # The ripple averages out over the dimensions below a frequency, which are two per lobe.
        lobes = (frequencies / lobe_width).clip(min=self.config.min_lobes)
        margins = self.config.magnitude_margin * np.sqrt(magnitude_r2 / lobes)
        # A peak among the nearer reference frequencies has rejected a magnitude code there.
        distances = (frequencies[:, None] - others) / lobe_width
        is_adjacent = (distances > 0) & (distances < self.config.reference_width / 2)
        return np.where(is_adjacent.any(axis=1), 0, margins)

    def _compute_reference_errors(self, frequencies: Frequencies, others: Frequencies) -> PerPlane:
        """Compute the highest error within `reference_width` below each frequency.

        An error counts with and without conditioning on `others`, whose side lobes lower it.
        """
        width = self.config.reference_width * self.band.main_lobe_width
        offsets = np.linspace(width, 0, _REFERENCE_FREQUENCY_COUNT, endpoint=False)
        references = (frequencies[:, None] - offsets).clip(min=self.band.spacing)
        basis = self.covariance.build_basis(others, include_trend=False)
        residuals = self.covariance.compute_residuals(references.ravel(), basis)
        is_unique = residuals.unique_fraction >= self.config.min_unique_fraction
        errors = np.interp(references.ravel(), self.grid, self.error_curve, right=0)
        errors = np.maximum(errors, np.where(is_unique, residuals.mean, 1e-12))
        return errors.reshape(references.shape).max(axis=1)

    def _find_candidates(self, table_frequencies: Frequencies) -> Frequencies:
        """Find and refine the local minima of the error that could be deep enough."""
        band = self.band
        # The Nyquist frequency has a plane of rank 1, and is always a candidate.
        has_nyquist = band.max_frequency * band.step > 0.5 - 1e-9
        errors = self.error_curve[:-1] if has_nyquist else self.error_curve
        max_error = (1 - self.config.min_error_reduction / 2) * errors.max(initial=0)
        minima = argrelmin(np.append(errors, np.inf))[0]
        candidates = self.grid[minima[errors[minima] < max_error]]
        if candidates.size:
            candidates = self._refine_minima(candidates, None)
        if has_nyquist:
            candidates = np.append(candidates, band.max_frequency)
        is_above_band = table_frequencies > band.max_frequency + band.spacing
        return np.r_[candidates, table_frequencies[is_above_band]]

    def _select_greedily(self, pending: Frequencies) -> Frequencies:
        """Accept the significant candidate with the lowest error, until there is none."""
        accepted = np.empty(0)
        while pending.size:
            scores = self.score_frequencies(pending, accepted)
            if not scores.is_significant.any():
                break
            index = np.where(scores.is_significant, scores.errors, np.inf).argmin()
            accepted = np.append(accepted, pending[index])
            pending = np.delete(pending, index)
        return accepted

    def _split_peak(
        self, frequency: float, others: Frequencies, table_frequencies: Frequencies
    ) -> Frequencies:
        """Replace a peak with two table frequencies, if each is well decoded given the other.

        On a short range, periods 10 and 12 merge into one peak between them.
        """
        unsplit = np.array([frequency])
        distances = np.abs(table_frequencies - frequency)
        neighbors = np.unique(table_frequencies[distances < self.band.main_lobe_width / 2])
        if len(neighbors) < 2 or distances.min() * self.band.span < MIN_UNCERTAINTY:
            return unsplit
        errors = self.covariance.compute_residuals(np.r_[unsplit, neighbors]).worst
        neighbors = neighbors[errors[1:] < 2 * errors[0]]
        # A single line between two frequencies is in their span too, so each must add to the peak.
        basis = self.covariance.build_basis(np.r_[others, frequency])
        max_error = MAX_RELATIVE_ERROR * self.score_frequencies(unsplit, others).reference_errors[0]
        neighbors = neighbors[self.covariance.compute_residuals(neighbors, basis).worst < max_error]
        pairs_by_error = {}
        for pair in map(np.array, combinations(neighbors[:_MAX_SPLIT_CANDIDATES], 2)):
            scores = [self.score_frequencies(pair[[i]], np.r_[others, pair[1 - i]]) for i in (0, 1)]
            if all(score.is_significant[0] for score in scores):
                pairs_by_error[sum(score.errors[0] for score in scores)] = pair
        return pairs_by_error[min(pairs_by_error)] if pairs_by_error else unsplit

    def _refine_minima(self, frequencies: Frequencies, basis: Basis | None) -> Frequencies:
        """Move each frequency to the nearest error minimum, by successive parabolic fits."""
        band = self.band
        step = band.spacing / 2
        upper_bound = band.max_frequency - band.spacing / 2
        for _ in range(3):
            clipped = np.minimum(frequencies, upper_bound - step)
            is_in_band = frequencies < band.max_frequency + band.spacing
            frequencies = np.where(is_in_band, clipped, frequencies)
            stencil = frequencies + step * np.array([[-1], [0], [1]])
            errors = self.covariance.compute_residuals(stencil.ravel(), basis).mean
            below, middle, above = errors.reshape(3, -1)
            curvature = (below + above - 2 * middle).clip(min=1e-15)
            frequencies = frequencies + step * ((below - above) / (2 * curvature)).clip(-2, 2)
            step /= 4
        return frequencies

    def _build_peak(
        self, frequency: float, others: Frequencies, scores: PeakScores, candidates: Frequencies
    ) -> Peak:
        """Compute the uncertainty and the alias of a peak, conditional on `others`."""
        covariance = self.covariance
        band = self.band
        error = scores.errors[0]
        reference_error = scores.reference_errors[0]
        # A likelihood-ratio test, with one sample per value, cannot separate errors this close.
        tolerance = error * _CHI2_CRITICAL_VALUE / len(covariance.values)
        # An offset of `t` turns adds (πt)²/3 to the error. Decodable neighbors also bias the peak.
        bias = (1 / reference_error - 1 / scores.null_mean) / max(
            1 / error - 1 / reference_error, 1e-9
        )
        lobes = np.sqrt(3 * (tolerance / (reference_error - error) + bias)) / np.pi
        turns = np.clip(lobes * band.main_lobe_width * band.span, MIN_UNCERTAINTY, MAX_UNCERTAINTY)

        # With gaps in the values, a peak can also be an alias of a magnitude code.
        candidates = np.r_[candidates, self.grid[self.grid < band.main_lobe_width]]
        distant = candidates[np.abs(candidates - frequency) > 0.5 / band.span]
        peak_basis = covariance.build_basis(np.array([frequency]), include_trend=False)
        unique_fractions = covariance.compute_residuals(distant, peak_basis).unique_fraction
        aliases = distant[unique_fractions < self.config.min_unique_fraction]
        alias_errors = covariance.compute_residuals(aliases, covariance.build_basis(others)).mean
        aliases = aliases[alias_errors < error + tolerance]
        alias_frequency = float(aliases[0]) if aliases.size else None
        return Peak(frequency, float(turns / band.span), float(scores.p_values[0]), alias_frequency)
