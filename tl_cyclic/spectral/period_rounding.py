"""Rounding of each peak to the simplest period within its uncertainty."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor, log10, pi

import numpy as np
from scipy.special import comb

from .band import Band
from .peaks import MAX_UNCERTAINTY, MIN_UNCERTAINTY, Peak
from .variable import Periods

_MAX_FRACTION_CHANCE = 0.2  # that an equally simple fraction matches a random frequency
_MAX_FUNDAMENTAL_CHANCE = 0.01  # that random peaks are harmonics of one cycle


def round_periods(peaks: Sequence[Peak], band: Band, requested_periods: Periods) -> list[float]:
    """Return the period of each peak, which is one of `requested_periods` if one matches."""
    fundamental = _find_fundamental(peaks, band)
    return [_round_period(peak, fundamental, band, requested_periods) for peak in peaks]


def _round_period(
    peak: Peak, fundamental: float | None, band: Band, requested_periods: Periods
) -> float:
    """Prefer a requested period, then a harmonic, an integer, a simple fraction and a decimal."""
    harmonic = _match_harmonic(peak, fundamental, _get_harmonic_tolerance(peak, band))
    decimal = _round_to_decimal(peak)
    integer = decimal if decimal % 1 == 0 else None
    if (
        harmonic
        and integer
        and harmonic % 1
        and peak.compute_distance(integer) < peak.compute_distance(harmonic)
    ):
        harmonic = None
    # A harmonic series determines a frequency more precisely than a single peak does.
    center = 1 / harmonic if harmonic else peak.frequency
    tolerance = MIN_UNCERTAINTY / band.span if harmonic else peak.uncertainty
    if requested_periods.size:
        distances = np.abs(band.fold_aliases(1 / requested_periods) - center)
        # Ties between aliases go to the longest period.
        nearest = np.lexsort((-requested_periods, (distances * band.span).round(6)))[0]
        if distances[nearest] <= tolerance:
            return float(requested_periods[nearest])
    return (
        harmonic
        or integer
        or _match_fraction(peak)
        or _match_harmonic(peak, band.span if band.step else None, peak.uncertainty)
        or decimal
    )


def _match_harmonic(peak: Peak, cycle: float | None, tolerance: float) -> float | None:
    """Return the period `cycle / k` that is within `tolerance` of the peak, if any."""
    if not cycle:
        return None
    k = round(peak.frequency * cycle)
    return cycle / k if k and peak.compute_distance(cycle / k) <= tolerance else None


def _get_harmonic_tolerance(peak: Peak, band: Band) -> float:
    """Widen the peak's uncertainty, because the other peaks are evidence for a harmonic."""
    return min(2 * peak.uncertainty, MAX_UNCERTAINTY / band.span)


def _find_fundamental(peaks: Sequence[Peak], band: Band) -> float | None:
    """Find the shortest cycle with the most peaks as harmonics, if it is unlikely by chance."""
    if len(peaks) < 2 or not band.step:
        return None
    step_counts = np.arange(2, 2 * min(round(band.span / band.step), 10**4) + 1)
    cycles = step_counts * band.step
    turns = np.outer(cycles, [peak.frequency for peak in peaks])
    tolerances = np.outer(cycles, [_get_harmonic_tolerance(peak, band) for peak in peaks])
    is_match = (np.abs(turns - turns.round()) <= tolerances) & (turns > 0.5)
    match_counts = is_match.sum(axis=1)
    # Values that are reduced modulo a cycle span it, so that cycle counts as a single test.
    cycle_test_counts = np.where(np.isclose(cycles, band.span), 1, step_counts)
    test_counts = cycle_test_counts * comb(len(peaks), match_counts)
    chances = test_counts * np.where(is_match, (2 * tolerances).clip(max=1), 1).prod(axis=1)
    match_counts[(chances > _MAX_FUNDAMENTAL_CHANCE) | (match_counts < 2)] = 0
    return float(cycles[match_counts.argmax()]) if match_counts.any() else None


def _match_fraction(peak: Peak) -> float | None:
    """Return a period that is too simple a fraction to match the peak by chance, if any."""
    shortest = Fraction(1 / (peak.frequency + peak.uncertainty))
    longest = Fraction(1 / (peak.frequency - peak.uncertainty))
    period = _find_simplest_fraction(shortest, longest)
    # About 3p²/π² frequencies between 0 and 1 are fractions with a denominator up to p.
    expected_matches = 3 * (period.numerator / pi) ** 2 * 2 * peak.uncertainty
    return float(period) if expected_matches < _MAX_FRACTION_CHANCE else None


def _find_simplest_fraction(low: Fraction, high: Fraction) -> Fraction:
    """Find the fraction in `[low, high]` with the smallest denominator, by continued fractions."""
    if ceil(low) <= high:
        return Fraction(ceil(low))
    return floor(low) + 1 / _find_simplest_fraction(1 / (high - floor(low)), 1 / (low - floor(low)))


def _round_to_decimal(peak: Peak) -> float:
    """Round the peak's period to the fewest significant digits within its uncertainty."""
    period = 1 / peak.frequency
    decimals = (round(period, digits - floor(log10(period))) for digits in range(17))
    return float(
        next(decimal for decimal in decimals if peak.compute_distance(decimal) <= peak.uncertainty)
    )
