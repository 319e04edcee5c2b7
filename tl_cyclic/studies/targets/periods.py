"""Select the periods that a study decodes and steers, from a spectrum of the activations."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from numpy.typing import ArrayLike

from tl_cyclic.probes import MIN_POWER_FRACTION, is_separable
from tl_cyclic.spectral import (
    DEFAULT_PERIODS,
    MIN_ERROR_REDUCTION,
    Spectrum,
    get_harmonic_periods,
    sweep,
)
from tl_cyclic.tasks import Task

from .totals import group_duplicate_prompts

_HARMONIC_COUNT = 3
_MIN_CYCLE_POWER = 0.95  # summed over the harmonics of the cycle


def get_fallback_periods(task: Task, targets: Collection[int]) -> list[float]:
    """Return periods for what detection cannot identify: a single-turn circle, or a magnitude.

    These are the first harmonics of the cycle, followed by the period at which `targets` span half
    a turn.
    """
    cycle = task.cycle
    magnitude_period = 2.0 * (max(targets) - min(targets) + 1)
    if cycle is None:
        return [magnitude_period]
    fundamental = cycle.period if cycle.wraps else 2 * cycle.period
    harmonics = range(1, min(_HARMONIC_COUNT, cycle.period // 2) + 1)
    return [*(fundamental / harmonic for harmonic in harmonics), magnitude_period]


def scan_periods(
    activations: ArrayLike | Mapping[int, ArrayLike],
    values: ArrayLike,
    task: Task,
    fallback_periods: Sequence[float],
    seed: int,
) -> Spectrum:
    """Search the full frequency band, and also score the default and fallback periods."""
    return sweep(
        activations,
        values,
        [*DEFAULT_PERIODS, *fallback_periods],
        search=True,
        groups=group_duplicate_prompts(task),
        cycle=task.period,
        seed=seed,
    )


def select_readable_periods(
    spectrum: Spectrum, layer: int, periods: Iterable[float]
) -> list[float]:
    """Return the `periods` whose held-out R² at `layer` is at least `MIN_ERROR_REDUCTION`."""
    r2 = spectrum.r2.loc[layer]
    return [period for period in periods if r2.get(period, 0) >= MIN_ERROR_REDUCTION]


def select_usable_periods(spectrum: Spectrum, layer: int) -> list[float]:
    """Return the detected periods, plus the cycle's if `layer` is a function of the wrapped value.

    If the totals span only two cycles, detection cannot distinguish a circle at the cycle's period
    from a magnitude.
    """
    periods = spectrum.present(layer)
    cycle = spectrum.cycle
    if not periods or cycle is None:
        return periods
    power = spectrum.power.loc[layer].reindex(get_harmonic_periods(cycle))
    if power.sum() > _MIN_CYCLE_POWER and power[cycle] >= MIN_POWER_FRACTION:
        periods = [*periods, *select_readable_periods(spectrum, layer, [cycle])]
    return sorted(set(periods))


def select_periods(
    spectrum: Spectrum,
    layer: int,
    fallback_periods: Sequence[float],
    target_sets: Sequence[Collection[int]],
) -> list[float]:
    """Return the usable periods, adding readable fallbacks while two targets are inseparable.

    The harmonics in `fallback_periods` are tried first, and then its last, the magnitude period.
    """
    periods = select_usable_periods(spectrum, layer)
    for candidates in (fallback_periods[:-1], fallback_periods[-1:]):
        if periods and all(is_separable(targets, periods) for targets in target_sets):
            break
        periods = sorted({*periods, *select_readable_periods(spectrum, layer, candidates)})
    return periods
