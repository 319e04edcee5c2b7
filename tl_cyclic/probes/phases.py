"""Cosine and sine features of a number, which are the targets of a Fourier probe."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise_distances_argmin

from tl_cyclic.errors import InsufficientPeriodsError, InvalidValueError

from .period_names import format_periods

MAX_PERIODS = 2_000
_TOLERANCE = 1e-9
_STEPS_PER_TURN = 360
_MAX_STEPS = 100_000


def compute_phase_features(
    values: ArrayLike, periods: Float[np.ndarray, " period"]
) -> Float[np.ndarray, "*value period 2"]:
    """Compute `cos(2πn/T)` and `sin(2πn/T)` for each value `n` and period `T`."""
    # Reducing modulo the period first keeps sin(πn) at zero for any n.
    angles = 2 * np.pi * (np.asarray(values, dtype=np.float64)[..., None] % periods) / periods
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


@dataclass(frozen=True, eq=False)
class PhaseFeatures:
    """The cosines and sines that vary over some values. On integers, period 2 has no sine."""

    periods: Float[np.ndarray, " period"]
    varies: Bool[np.ndarray, "period 2"]
    variance: Float[np.ndarray, " feature"]  # over the distinct values

    @classmethod
    def from_values(
        cls, values: Float[np.ndarray, " row"], periods: Iterable[float]
    ) -> "PhaseFeatures":
        """Build the features of `periods`, each of which must vary over `values`."""
        sorted_periods = as_periods(periods)
        variance = compute_phase_features(np.unique(values), sorted_periods).var(axis=0)
        varies = variance > _TOLERANCE**2
        if not varies.any(axis=1).all():
            raise InvalidValueError(
                f"The values are constant modulo {sorted_periods[varies.any(axis=1).argmin()]:g}, "
                "so that period has no variance to predict. Remove it from `periods`."
            )
        return cls(sorted_periods, varies, variance[varies])

    def __call__(self, values: ArrayLike) -> Float[np.ndarray, "*value feature"]:
        return compute_phase_features(values, self.periods)[..., self.varies]

    @property
    def period_index(self) -> Int[np.ndarray, " feature"]:
        return self.varies.nonzero()[0]

    @property
    def names(self) -> list[str]:
        return [f"{('cos', 'sin')[j]}_{self.periods[i]:g}" for i, j in np.argwhere(self.varies)]

    def get_period_index(self, period: float) -> int:
        """Return the index of the closest period, which must be within 0.1% of `period`."""
        matches = np.flatnonzero(np.isclose(self.periods, period, rtol=1e-3))
        if not matches.size:
            raise InvalidValueError(
                f"The probe has no period {period}. Its periods are {format_periods(self.periods)}."
            )
        return int(matches[np.abs(self.periods[matches] - period).argmin()])

    def select_periods(self, is_selected: Bool[np.ndarray, " period"]) -> "PhaseFeatures":
        return PhaseFeatures(
            self.periods[is_selected],
            self.varies[is_selected],
            self.variance[is_selected[self.period_index]],
        )

    def split_planes(self, features: np.ndarray) -> Float[np.ndarray, "*row period 2"]:
        """Reshape `[..., feature]` to one plane per period, with zeros for dropped features."""
        planes = np.zeros(features.shape[:-1] + self.varies.shape)
        planes[..., self.varies] = features
        return planes

    def decode_values(
        self, readouts: Float[np.ndarray, "row feature"], fitted_values: Float[np.ndarray, " value"]
    ) -> Float[np.ndarray, " row"]:
        """Return the number nearest in phase, within the range of the sorted `fitted_values`."""
        step = 1 if (fitted_values % 1 == 0).all() else self.periods[0] / _STEPS_PER_TURN
        n_steps = min(int((fitted_values[-1] - fitted_values[0]) / step), _MAX_STEPS)
        numbers = np.union1d(fitted_values[0] + step * np.arange(n_steps + 1), fitted_values)
        features = self(numbers).round(7) + 0.0  # adding 0.0 turns -0.0 into 0.0
        features, first_indices = np.unique(features, axis=0, return_index=True)
        return numbers[first_indices][pairwise_distances_argmin(readouts, features)]

    def compute_r2(
        self,
        values: Float[np.ndarray, " row"],
        readouts: Float[np.ndarray, "row feature"],
        weights: Float[np.ndarray, " row"] | None = None,
    ) -> Float[np.ndarray, " period"]:
        """Compute each period's mean R² over its features."""
        expected = self(values)
        if len(expected) != len(readouts):
            raise InvalidValueError(
                f"There must be one value per row, got {len(expected)} values for "
                f"{len(readouts)} rows."
            )
        average = partial(np.average, axis=0, weights=weights)
        variance = average((expected - average(expected)) ** 2)
        return self.compute_r2_from_errors(average((expected - readouts) ** 2), variance)

    def compute_r2_from_errors(
        self, error: Float[np.ndarray, " feature"], variance: Float[np.ndarray, " feature"]
    ) -> Float[np.ndarray, " period"]:
        """Compute each period's R² from mean squared errors.

        A feature with no variance, as when whole values are held out, is measured against its
        variance over all the values.
        """
        unexplained = error / np.where(variance > _TOLERANCE**2, variance, self.variance)
        return self.split_planes(1 - unexplained).sum(axis=-1) / self.varies.sum(axis=-1)


def select_varying_periods(values: Float[np.ndarray, " value"], periods: np.ndarray) -> np.ndarray:
    """Select the periods whose phase varies. For example, even values are constant modulo 2."""
    variance = compute_phase_features(values, periods).var(axis=0)
    return periods[(variance > _TOLERANCE**2).any(axis=1)]


def check_separable(numbers: Iterable[float], periods: Iterable[float]) -> None:
    """Raise if two numbers have the same phase at every period, and suggest a period to add."""
    values = np.array(list(numbers), dtype=np.float64)
    sorted_periods = as_periods(periods)
    first, second = np.triu_indices(len(values), k=1)
    differences = values[second] - values[first]
    is_aliased = _is_aliased(differences, sorted_periods)
    if not is_aliased.any():
        return
    # The model is likelier to represent a multiple of a known period than a new prime.
    multiples = (sorted_periods[-1] * factor for factor in count(2))
    suggestion = next(
        period for period in multiples if not _is_multiple(differences[is_aliased], period).any()
    )
    pair = is_aliased.argmax()
    raise InsufficientPeriodsError(
        f"Periods {format_periods(sorted_periods)} cannot tell {values[first[pair]]:g} from "
        f"{values[second[pair]]:g}, so steering to either is the same edit. "
        f"Add period {suggestion:g} to the probe to separate all the targets."
    )


def is_separable(numbers: Iterable[float], periods: Iterable[float]) -> bool:
    """Return whether the phases at `periods` distinguish all the distinct `numbers`."""
    differences = pdist(np.array(list(numbers), dtype=np.float64)[:, None])
    return not _is_aliased(np.unique(differences), periods).any()


def _is_aliased(
    differences: Float[np.ndarray, " pair"], periods: Iterable[float]
) -> Bool[np.ndarray, " pair"]:
    return np.all(
        [differences != 0, *(_is_multiple(differences, period) for period in periods)], axis=0
    )


def _is_multiple(
    differences: Float[np.ndarray, " pair"], period: float
) -> Bool[np.ndarray, " pair"]:
    turns = differences / period
    return (np.abs(turns - turns.round()) < _TOLERANCE) & (turns.round() != 0)


def as_periods(periods: Iterable[float]) -> Float[np.ndarray, " period"]:
    """Validate, deduplicate and sort `periods`, so that no result depends on their order."""
    period_list = list(islice(periods, MAX_PERIODS + 1)) if np.iterable(periods) else [periods]
    if len(period_list) > MAX_PERIODS:
        raise InvalidValueError(f"`periods` has too many entries; the limit is {MAX_PERIODS:,}.")
    sorted_periods = np.unique(np.asarray(period_list, float))
    if not sorted_periods.size or not (np.isfinite(sorted_periods) & (sorted_periods > 0)).all():
        raise InvalidValueError(f"periods must be one or more positive numbers, not {periods!r}.")
    return sorted_periods
