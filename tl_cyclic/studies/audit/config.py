"""The questions of an audit, and the thresholds of their verdicts."""

from dataclasses import dataclass, fields
from numbers import Integral, Real

from tl_cyclic.errors import InvalidValueError

QUESTIONS = ("decodability", "shape", "continuity", "occupancy", "ownership", "use")


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """The thresholds and sample sizes of `audit_manifold`. All are conventions, and positive.

    Attributes:
        min_majority: The fraction of prompts from which labels count as decoded or steered, and
            the fraction of its variance that an owned shape keeps.
        max_negligible_effect: The largest excess over a control, as a fraction of prompts, that
            counts as no effect.
        max_even_ratio: The largest ratio of mid-arc gain to gain at the labels in a continuum.
        min_separate_ratio: The smallest such ratio of separate states.
        min_selectivity: The ratio of the labels' gain to that of unrelated words from which the
            readout counts as specific to the labels.
        min_signal_to_noise: The smallest ratio of a step's effect to that of rounding error.
        min_occupancy: The fraction of mentions in the middle third of an arc from which arcs count
            as occupied. An even spread has 1/3.
        min_mention_count: The fewest mentions of each label that occupancy needs.
        max_inherited_ratio: The largest surviving variance of an inherited shape, relative to the
            median under random covariates.
        significance_level: The largest p-value of an inherited shape against random covariates.
        context_count: The number of contexts, such as templates, in the continuity scan.
        shuffle_count: The number of shuffled orders in the continuity scan.
        target_count: The number of targets, and of random planes, for each steered prompt.

    Example:
        >>> tc.studies.AuditConfig(context_count=1).min_separate_ratio
        2.0
    """

    min_majority: float = 0.5
    max_negligible_effect: float = 0.2
    max_even_ratio: float = 1.25
    min_separate_ratio: float = 2.0
    min_selectivity: float = 2.0
    min_signal_to_noise: float = 3.0
    min_occupancy: float = 1 / 6
    min_mention_count: int = 5
    max_inherited_ratio: float = 0.5
    significance_level: float = 0.05
    context_count: int = 3
    shuffle_count: int = 2
    target_count: int = 3

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_count = field.name.endswith("_count")
            if not isinstance(value, Integral if is_count else Real) or not float(value) > 0:
                raise InvalidValueError(
                    f"`{field.name}` must be a positive {'integer' if is_count else 'number'}; "
                    f"got {value!r}."
                )
        if self.max_even_ratio > self.min_separate_ratio:
            raise InvalidValueError(
                f"`max_even_ratio` must be at most min_separate_ratio={self.min_separate_ratio}; "
                f"got {self.max_even_ratio}."
            )
