"""The sample sizes and the decision thresholds of the text study."""

from dataclasses import asdict, dataclass
from numbers import Integral, Real

from tl_cyclic.errors import InvalidValueError

_THRESHOLD_FIELDS = ("min_r2_gain", "min_loss_increase")


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """The sample sizes and thresholds of `text_study`. On a GPU, raise the sample sizes.

    Attributes:
        scan_rows: The number of labelled rows on which every layer is scored.
        candidate_count: The number of best layers that are then fitted on all training rows.
        test_tokens: The number of held-out tokens that are run under each ablation.
        min_target_count: More are run if they contain fewer target tokens than this.
        control_count: The number of variance-matched random subspaces.
        max_rank: The maximum number of the curve's reliable dimensions to ablate. By default, all.
        min_r2_gain: The R² above the position's at which the variable counts as readable.
        min_loss_increase: The increase in loss, in nats, at which the subspace counts as used.

    Example:
        >>> tc.studies.TextConfig(test_tokens=50_000).control_count
        3
    """

    scan_rows: int = 8000
    candidate_count: int = 3
    test_tokens: int = 6000
    min_target_count: int = 100
    control_count: int = 3
    max_rank: int | None = None
    min_r2_gain: float = 0.05
    min_loss_increase: float = 0.05

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_valid = isinstance(value, Real if name in _THRESHOLD_FIELDS else Integral)
            if not (is_valid and value > 0) and (name, value) != ("max_rank", None):
                kind = "number" if name in _THRESHOLD_FIELDS else "integer"
                raise InvalidValueError(f"`{name}` must be a positive {kind}, not {value!r}.")
