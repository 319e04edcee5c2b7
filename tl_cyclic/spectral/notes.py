"""The notes of a verdict: what the test could not determine, and lookups on residues."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool
from scipy.ndimage import find_objects, label

from tl_cyclic.probes import format_period, format_periods

from .band import Band, Frequencies
from .peaks import MAX_RELATIVE_ERROR, Peak
from .residual_covariance import ResidualCovariance
from .significance import DetectionConfig
from .variable import Periods

MIN_VALUES = 6  # a constant, a trend and a circle take four, and a reference needs two more
_MAX_EXAMPLES = 4
_MAX_FLAT_POWER_RATIO = 4  # of the strongest harmonic to the weakest, per dimension


def describe_doubts(
    covariance: ResidualCovariance,
    band: Band,
    peaks_by_period: dict[float, Peak],
    lookup_r2: float,
    config: DetectionConfig,
    requested_periods: Periods,
) -> Iterator[str]:
    """Yield a sentence for each reason why the verdict may be incomplete."""
    value_count = np.count_nonzero(covariance.counts)
    if value_count < MIN_VALUES:
        yield (
            f"Cannot tell whether there is a circle: {value_count} distinct values are too few to "
            f"distinguish one from another encoding. The test needs {MIN_VALUES} values."
        )
        return
    for period, peak in peaks_by_period.items():
        if peak.alias_frequency:
            yield (
                f"Cannot tell period {format_period(period)} from its alias "
                f"{1 / peak.alias_frequency:.4g}: the gaps in the values give them nearly the same "
                "phases."
            )
    grid = band.build_grid()
    basis = covariance.build_basis(np.array([peak.frequency for peak in peaks_by_period.values()]))
    residuals = covariance.compute_residuals(grid, basis)
    if peaks_by_period:
        errors = residuals.mean
        max_error = MAX_RELATIVE_ERROR
    else:
        # "None" is a claim too, so without peaks even a decodable best phase is a doubt.
        errors = 2 * residuals.mean - residuals.worst
        max_error = 1 - config.min_error_reduction
    max_error *= 1 - max(lookup_r2, 0)
    is_decodable = (errors < max_error) & (residuals.unique_fraction > 0.5)
    # A magnitude code is decodable without interruption from the longest period on.
    is_magnitude = np.logical_and.accumulate(covariance.compute_residuals(grid).mean < max_error)
    if (is_decodable & is_magnitude).any():
        ranges = _format_period_ranges(grid, is_decodable & is_magnitude)
        examples = _select_example_periods(grid, is_decodable & is_magnitude, requested_periods)
        suffix = f", such as {format_periods(examples)}" if examples.size else ""
        yield (
            f"Cannot tell what is encoded at {ranges}{suffix}: they are readable but "
            "inseparable from magnitude."
        )
    is_decodable &= ~is_magnitude
    if is_decodable.any():
        yield (
            f"Cannot tell what is encoded at {_format_period_ranges(grid, is_decodable)}: "
            "held-out R² is high there, but has no clear peak. Possible causes are closely "
            "spaced periods, too few values, and a code with only one phase, such as a sine."
        )
    if band.step and band.max_frequency * band.step < 0.5 - 1e-9:
        yield (
            f"Cannot tell periods below {1 / band.max_frequency:.3g}, other than the table's: the "
            "values are too sparse for a search there."
        )


def describe_complete_harmonics(
    periods: Sequence[float], step: float, covariance: ResidualCovariance
) -> Iterator[str]:
    """Describe the longest period with all harmonics present, which span a lookup on residues."""
    for period in reversed(periods):
        n_residues = round(period / step) if step else 0
        harmonics = period / np.arange(1, n_residues // 2 + 1)
        if (
            n_residues > 3
            and abs(period / step - n_residues) < 1e-9
            and np.isclose(harmonics[:, None], periods).any(axis=1).all()
        ):
            name = format_period(period)
            power = covariance.compute_power(1 / harmonics)
            if n_residues % 2 == 0:
                power[-1] *= 2  # the last harmonic has one dimension
            if power.max() <= _MAX_FLAT_POWER_RATIO * power.min():
                meaning = (
                    f"with similar power, so this is a lookup on the value modulo {name}, "
                    "not a circle"
                )
            else:
                meaning = (
                    "so each residue has an independent vector. In addition to any circle, there "
                    f"is a lookup on the value modulo {name}"
                )
            yield f"Every harmonic of {name} is present ({format_periods(harmonics)}), {meaning}."
            return


def _format_period_ranges(grid: Frequencies, is_selected: Bool[np.ndarray, " frequency"]) -> str:
    """Format the selected ranges, starting with the longest periods, where magnitude codes lie."""
    ranges = [1 / grid[run][[-1, 0]] for (run,) in find_objects(label(is_selected)[0])]
    names = [" to ".join(dict.fromkeys(f"{bound:.3g}" for bound in bounds)) for bounds in ranges]
    return f"periods {', '.join(names[:3])}{' and others' if len(names) > 3 else ''}"


def _select_example_periods(
    grid: Frequencies, is_selected: Bool[np.ndarray, " frequency"], requested_periods: Periods
) -> Periods:
    """Return the round periods in the selected ranges, and the requested ones if they are few."""

    def select_periods(periods: Periods) -> Periods:
        return periods[np.interp(1 / periods, grid, is_selected, left=0, right=0) > 0.99]

    round_numbers = select_periods(np.outer(10.0 ** np.arange(7), [1, 2, 5]).ravel())
    requested = select_periods(requested_periods)
    return np.union1d(round_numbers, requested[: 0 if len(requested) > _MAX_EXAMPLES else None])
