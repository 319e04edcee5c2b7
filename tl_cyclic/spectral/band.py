"""The frequency band that a set of values can resolve."""

from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
from jaxtyping import Float

Frequencies = Float[np.ndarray, " frequency"]

_STEPS_PER_TURN = 4
_MAX_STEPS = 2**15


@dataclass(frozen=True)
class Band:
    """The search range. It is uniform in frequency: periods 2 to 3 are a third of it on integers.

    Attributes:
        step: The greatest common divisor of the values' differences, or zero if they have none.
        span: The values' range plus one step. Frequencies `1/span` apart differ by one turn.
        main_lobe_width: The extent of a peak on each side. Uneven counts raise it above `1/span`.
        max_frequency: The highest frequency that is searched.
    """

    step: float
    span: float
    main_lobe_width: float
    max_frequency: float

    @classmethod
    def from_values(
        cls, values: Float[np.ndarray, " value"], counts: Float[np.ndarray, " value"]
    ) -> Self:
        """Build the band from the sorted distinct values and their row counts."""
        differences = np.diff(values)
        multiples = (differences / differences.min())[:, None] * np.arange(1, 1001)
        is_integer = np.abs(multiples - multiples.round()).max(axis=0) < 1e-4
        step = 0.0
        if is_integer.any():
            step = float(f"{differences.min() / (1 + is_integer.argmax()):.6g}")
        interval = step or float(differences.mean())
        span = float(np.ptp(values)) + interval
        variance = np.average((values - np.average(values, weights=counts)) ** 2, weights=counts)
        main_lobe_width = max(1 / np.sqrt(12 * variance + interval**2), 1 / span)
        max_frequency = min(0.5 / interval, _MAX_STEPS / _STEPS_PER_TURN / span)
        return cls(step, span, main_lobe_width, max_frequency)

    @property
    def spacing(self) -> float:
        """The largest distance between adjacent frequencies of the grid."""
        return 1 / (_STEPS_PER_TURN * self.span)

    @property
    def test_count(self) -> int:
        """The number of independent tests that a search of the band amounts to: two per turn."""
        return max(round(2 * self.max_frequency * self.span), 1)

    def build_grid(self) -> Frequencies:
        """Build the frequencies from a quarter turn over the span to `max_frequency`, inclusive."""
        step_count = ceil(self.max_frequency / self.spacing - 1e-9)
        return np.linspace(0, self.max_frequency, step_count + 1)[1:]

    def fold_aliases(self, frequencies: Frequencies) -> Frequencies:
        """Return the lowest alias of each frequency. On integers, period 1.5 maps to period 3."""
        if not self.step:
            return frequencies
        turns = frequencies * self.step
        return np.abs(turns - turns.round()) / self.step
