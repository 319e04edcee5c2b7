"""Compare units' firing rates between the original and the transformed versions of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, tabulate_verdicts
from tl_cyclic.settings import attach_settings

from .rates import INDEPENDENT, LESS, MORE, UNCLEAR, Counts

DEFAULT_MARGIN = 1.5
DEFAULT_FDR = 0.05
_QUESTIONS = {MORE: "more in the originals", LESS: "more when transformed"}
_DISPLAY_COLUMNS = [
    "unit",
    "ratio",
    "low",
    "high",
    "verdict",
    "direction",
    "rate_original",
    "rate_transformed",
]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The result of `compare_counts`.

    Attributes:
        table: One row for each `unit`. `ratio` is the unit's rate in the original texts over its
            rate in the transformed ones, with a 95% interval from `low` to `high`. `verdict` is
            "depends" if the ratio is significantly beyond the margin, "independent" if it is
            significantly within it, and otherwise "unclear". `q_value` is the adjusted p-value
            for "depends", and `direction` is whether such a unit fires "more" or "less" in the
            originals. Each version has columns for its `tokens_`, its `firings_` and its `rate_`
            per million tokens. `up`, `down` and `tied` count the pairs whose original has the
            higher, lower or same rate. If `density` was passed, `correlation` is the Pearson
            correlation between an original's rate and its density.
        counts: The firings and tokens of each pair.
        categories: The category of each pair.
        margin, fdr: The arguments of `compare_counts` that the verdicts used.
    """

    table: pd.DataFrame
    counts: Counts
    categories: np.ndarray
    margin: float
    fdr: float
    _device: str | None = field(default=None, kw_only=True)  # for `by_category`; it is not saved

    @cached_property
    def by_category(self) -> pd.DataFrame:
        """The statistics of `table`, computed separately for each `category` of pairs."""
        return self._compute_category_table(slice(None), self._device)

    def ranked(self) -> pd.DataFrame:
        """Return `table` sorted by the confidence bound on each unit's effect.

        Units that fire more in the originals come first, then those that fire less, then the rest.
        """
        effect_bounds = np.maximum(self.table["low"], 1 / self.table["high"])
        directions = self.table["direction"]
        return self.table.iloc[np.lexsort((-effect_bounds, directions != LESS, directions != MORE))]

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw each unit's rate in the originals against that in the transformed texts."""
        return plots.plot_rates(self.ranked(), self.margin, ax)

    def plot_categories(self, ax: plots.Axes | None = None, *, unit: object = None) -> plots.Axes:
        """Draw one unit's two rates in each category.

        Args:
            ax: The axes to draw on. The default is a new figure.
            unit: The name of a unit in `table`. The default is the first in `ranked()`.
        """
        index = self._get_unit_index(unit)
        return plots.plot_categories(self._compute_category_table(slice(index, index + 1)), ax)

    def _get_unit_index(self, unit: object) -> int:
        """Return the index of `unit` in `table`, or that of the top-ranked unit for None."""
        units = self.table["unit"]
        indices = self.ranked().index if unit is None else units.index[units == unit]
        if indices.empty:
            raise InvalidValueError(
                f"table has no unit {unit!r}. unit must be one of its names, such as {units[0]!r}."
            )
        return int(indices[0])

    def _compute_category_table(self, units: slice, device: str | None = None) -> pd.DataFrame:
        """Compute the statistics of these units within each category, on `device`."""
        unit_names = self.table["unit"].iloc[units]
        tables = {}
        for category in pd.unique(self.categories):
            pairs = np.flatnonzero(self.categories == category)
            firings = self.counts.firings[..., units].take(pairs, axis=1)
            counts = Counts(firings, self.counts.tokens[:, pairs])
            table = counts.compute_table(self.margin, self.fdr, device=device)
            tables[category] = table.set_index(unit_names)
        return pd.concat(tables, names=["category", "unit"]).reset_index()

    def verdicts(self) -> pd.DataFrame:
        """Return whether any units fire more in either version, and how many are independent."""
        ranked = self.ranked()
        active = ranked[ranked["ratio"].notna()]
        independent_count = int((active["verdict"] == INDEPENDENT).sum())
        unclear_count = int((active["verdict"] == UNCLEAR).sum())
        # An inconclusive unit may belong to any row, so a count of zero then shows nothing.
        empty_verdict = CANNOT_TELL if unclear_count or active.empty else "none"
        rows = []
        for direction, question in _QUESTIONS.items():
            units = active[active["direction"] == direction]
            criterion = f"by over {self.margin:g}×, at a false discovery rate of {self.fdr:g}"
            if units.empty:
                detail = f"No unit is shown to fire {question} {criterion}."
                rows.append(Verdict(question, verdict=empty_verdict, detail=detail))
                continue
            top = units.iloc[0]
            detail = (
                f"These units fire {question} {criterion}. The statistic is the original rate over "
                f"the transformed rate for the top-ranked unit, {top['unit']}."
            )
            control = top.get("shared_ratio", np.nan)
            if not np.isnan(control):
                detail += " The control is that ratio on the tokens that both versions have."
            verdict = f"{len(units):,} of {len(ranked):,}"
            statistics = (top["ratio"], top["low"], top["high"], control)
            rows.append(Verdict(question, *statistics, verdict, detail))
        detail = (
            f"The statistic is the fraction of units whose ratio is significantly within "
            f"{self.margin:g}×. Inconclusive: {unclear_count:,}. Never firing: "
            f"{len(ranked) - len(active):,}."
        )
        verdict = (
            f"{independent_count:,} of {len(ranked):,}" if independent_count else empty_verdict
        )
        fraction = independent_count / len(ranked)
        rows.append(Verdict(INDEPENDENT, fraction, verdict=verdict, detail=detail))
        return tabulate_verdicts(rows)

    def summary(self) -> str:
        """Return sentences that give the number of units with each verdict."""
        unit_counts = Counter([*self.table["direction"], *self.table["verdict"]])
        return (
            f"Of {len(self.table):,} units over {len(self.categories):,} pairs, "
            f"{unit_counts[MORE]:,} fire more in the originals by over {self.margin:g}×, and "
            f"{unit_counts[LESS]:,} more in the transformed texts. {unit_counts[INDEPENDENT]:,} "
            f"pass the equivalence test and are independent of the change, and "
            f"{unit_counts[UNCLEAR]:,} are inconclusive."
        )

    def _get_display_table(self) -> pd.DataFrame:
        return self.ranked()[_DISPLAY_COLUMNS].head(10)


@attach_settings
def compare_counts(
    firings_original: ArrayLike,
    tokens_original: ArrayLike,
    firings_transformed: ArrayLike,
    tokens_transformed: ArrayLike,
    *,
    units: Sequence | None = None,
    categories: ArrayLike | None = None,
    density: ArrayLike | None = None,
    margin: float = DEFAULT_MARGIN,
    fdr: float = DEFAULT_FDR,
) -> Comparison:
    """Compare how often units fire in two versions of each text, from precomputed counts.

    Totals alone count as one pair, which gives the rates and their ratio but no verdict.

    Args:
        firings_original: The firing counts of each original, `[pair]` or `[pair, unit]`.
        tokens_original: The token count of each original, `[pair]`.
        firings_transformed: The firing counts of each transformed text.
        tokens_transformed: The token count of each transformed text.
        units: The units' names. By default they are numbered from 0.
        categories: The category of each pair, for the result's `by_category`.
        density: The amount of the suspected confound in each original, such as its fraction of
            digits. The result correlates it with each unit's rate.
        margin: The equivalence margin. A rate ratio from `1/margin` to `margin` is negligible.
        fdr: The false discovery rate: the expected fraction of the "depends" verdicts, or of the
            "independent" ones, that may be wrong.

    Example:
        >>> tokens = np.full(40, 100)
        >>> original = np.tile([20, 10], (40, 1))
        >>> stripped = np.tile([2, 10], (40, 1))
        >>> result = tc.probes.compare_counts(original, tokens, stripped, tokens)
        >>> result.table["ratio"].round(1).tolist(), result.table["verdict"].tolist()
        ([10.0, 1.0], ['depends', 'independent'])

    References:
        The digit minimal-pair test comes from a routing study of DeepSeek-V4-Flash.
    """
    tokens = _stack_counts("tokens", tokens_original, tokens_transformed)
    firings = _stack_counts("firings", firings_original, firings_transformed)
    if tokens.ndim != 2 or firings.ndim > 3 or firings.shape[1] != tokens.shape[1]:
        raise InvalidValueError(
            f"Expected firings [pair, unit] and tokens [pair], not {list(firings.shape[1:])} and "
            f"{list(tokens.shape[1:])}."
        )
    firings = firings.reshape(*tokens.shape, -1)
    if not tokens.any(axis=1).all():
        raise InvalidValueError(
            "tokens_original and tokens_transformed must each have a positive sum; "
            f"got {tokens[0].sum()} and {tokens[1].sum()}."
        )
    if firings[tokens == 0].any():
        raise InvalidValueError(
            f"firings must be 0 for a text with no tokens; got {firings[tokens == 0].max()}."
        )
    names = pd.DataFrame({"unit": range(firings.shape[2]) if units is None else list(units)})
    return compare_rates(Counts(firings, tokens), names, categories, density, margin, fdr)


def compare_rates(
    counts: Counts,
    units: pd.DataFrame,
    categories: ArrayLike | None,
    density: ArrayLike | None,
    margin: float,
    fdr: float,
    device: str | None = None,
) -> Comparison:
    """Test `counts` on `device`, and join the statistics to `units`, with a row for each unit."""
    check_criteria(margin, fdr)
    _, pair_count, unit_count = counts.firings.shape
    if len(units) != unit_count:
        raise InvalidValueError(f"units must name each of {unit_count} units; got {len(units)}.")
    categories = np.asarray(["all"] * pair_count if categories is None else categories, dtype=str)
    density = None if density is None else np.asarray(density, dtype=float)
    for name, values in {"categories": categories, "density": density}.items():
        if values is not None and values.shape != (pair_count,):
            raise InvalidValueError(
                f"{name} must have a value for each of {pair_count} pairs; "
                f"got the shape {values.shape}."
            )
    table = units.join(counts.compute_table(margin, fdr, density, device))
    return Comparison(table, counts, categories, margin, fdr, _device=device)


def check_criteria(margin: float, fdr: float) -> None:
    """Validate the equivalence margin and the false discovery rate."""
    if not (1 <= margin < np.inf and 0 < fdr < 1):
        raise InvalidValueError(
            f"margin must be 1 or more and fdr between 0 and 1; got margin={margin}, fdr={fdr}."
        )


def _stack_counts(
    name: str, original: ArrayLike, transformed: ArrayLike
) -> Int[np.ndarray, "2 ..."]:
    """Validate the two versions of the counts called `name`, and stack them."""
    parameters = f"{name}_original and {name}_transformed"
    first, second = (np.atleast_1d(to_numpy(values)) for values in (original, transformed))
    if first.shape != second.shape or not first.size:
        raise InvalidValueError(
            f"{parameters} must have the same shape, and not be empty; "
            f"got the shapes {first.shape} and {second.shape}."
        )
    counts = np.stack([first, second])
    constraint = f"{parameters} must be non-negative integers"
    if counts.dtype.kind not in "iuf":
        raise InvalidValueError(f"{constraint}; got the dtype {counts.dtype}.")
    is_valid = np.isfinite(counts) & (counts >= 0) & (counts == np.floor(counts))
    if not is_valid.all():
        raise InvalidValueError(f"{constraint}; got {counts[~is_valid][0]}.")
    return counts.astype(np.int64)
