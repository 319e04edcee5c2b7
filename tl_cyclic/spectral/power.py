"""The power spectrum of any vectors, over one variable or over two operands."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    as_activations,
    as_layer_mapping,
    find_massive_activations,
    outliers,
)
from tl_cyclic.probes import as_periods, format_period
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings

from .layers import get_model_depth, resolve_layer
from .power_terms import DIFFERENCE, EITHER, REST, SUM, Terms
from .sweep import DEFAULT_PERIODS, as_named_variables, get_harmonic_numbers, get_harmonic_periods

type Cycles = float | dict[str, float] | None

_DISPLAY_ROW_COUNT = 8


@dataclass(frozen=True, eq=False, repr=False)
class PowerSpectrum(Result):
    """The result of `power_spectrum`. It describes the vectors, and gives no verdict.

    If the vectors came from `record`, a negative `layer` counts from the end of the model. A result
    that was loaded from a file needs non-negative layers.

    Attributes:
        table: One row for each `layer`, `term` and `period`. `share` is the row's fraction of the
            total variance, and `power` its fraction of the term's. `harmonic` is `k` for a period
            of `cycle / k`, with the term's cycle.
        shares: The variance fractions, with a row for each layer and a column for each term. Each
            row sums to 1, and "rest" is the unexplained variance.
        periods: The periods of the table.
        cycle: The cycle, if one was given. If the operands' cycles differ, a mapping by name.
        unit_squares: For each layer, every unit's sum of squares at each period, over all terms.
            The last row is the unit's total.
        set_aside: Each `row` that was excluded at a `layer`, with the reason in `why`.
    """

    table: pd.DataFrame
    shares: pd.DataFrame
    periods: Float[np.ndarray, " period"]
    cycle: Cycles
    unit_squares: dict[int, Float[np.ndarray, "period+1 unit"]]
    set_aside: pd.DataFrame
    _model_depth: int | None = None

    def strongest(self, term: str | None = None, layer: int | None = None) -> pd.DataFrame:
        """Return the table's rows for one layer, from the largest share to the smallest.

        Args:
            term: The term to select. The default is all terms.
            layer: The layer to describe. The default is the last.
        """
        terms = self.table["term"].unique().tolist()
        if term is not None and term not in terms:
            raise InvalidValueError(f"term must be one of {terms}, got {term!r}.")
        rows = self.table[self.table["layer"] == self._resolve_layer(layer)]
        rows = rows if term is None else rows[rows["term"] == term]
        return rows.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    def units(self, layer: int | None = None, *, size: int = 1) -> pd.DataFrame:
        """Return each unit's strongest `period`, and the `share` of its variance that lies there.

        A unit that never varies has NaN for both. With one cycle, the `harmonic` is given too.

        Args:
            layer: The layer to describe. The default is the last.
            size: The number of adjacent columns in a unit: 1 for neurons, and the model's
                `d_head` for the site "heads".
        """
        squares = self.unit_squares[self._resolve_layer(layer)]
        if size < 1 or squares.shape[1] % size:
            raise InvalidValueError(
                f"size must be a positive divisor of the width {squares.shape[1]}, got {size}."
            )
        cycle = None if isinstance(self.cycle, dict) else self.cycle
        return build_unit_table(
            squares.reshape(len(squares), -1, size).sum(axis=2), self.periods, cycle
        )

    def plot(self, ax: plots.Axes | None = None, *, layer: int | None = None) -> plots.Axes:
        """Draw each term's share by layer or, for one layer, by period.

        Args:
            ax: The axes to draw on. The default is a new figure.
            layer: The layer to plot by period. The default is all layers, if there are several.
        """
        if layer is None and len(self.shares) > 1:
            return plots.plot_terms(self.shares, ax)
        rows = self.table[self.table["layer"] == self._resolve_layer(layer)]
        if isinstance(self.cycle, dict):  # harmonics of different cycles cannot share an axis
            rows = rows.drop(columns="harmonic")
        return plots.plot_power(rows, format_period, ax)

    def _resolve_layer(self, layer: int | None) -> int:
        if layer is None:
            return max(self.unit_squares)
        return resolve_layer(layer, list(self.unit_squares), self._model_depth)

    def _get_display_table(self) -> pd.DataFrame:
        rows = self.strongest()[:_DISPLAY_ROW_COUNT]
        return rows.assign(period=rows["period"].map(format_period))

    def summary(self) -> str:
        """Return each term's share of the last layer's variance, and name excluded rows."""
        layer = self._resolve_layer(None)
        shares = self.shares.loc[layer]
        parts = ", ".join(f"{term} {share:.0%}" for term, share in shares.items())
        headline = f"PowerSpectrum(the variance of layer {layer}: {parts})"
        return "\n".join([headline, *outliers.describe_set_aside(self.set_aside, layer)])


@attach_settings
def power_spectrum(
    vectors: Mapping[int, ArrayLike] | ArrayLike,
    values: ArrayLike | Mapping[str, ArrayLike] | pd.DataFrame,
    periods: Iterable[float] | None = None,
    *,
    cycle: float | Sequence[float] | Mapping[str, float] | None = None,
) -> PowerSpectrum:
    """Split the variance of some vectors by period, and by operand, sum and difference.

    The result is descriptive. To test whether a period is present, use `sweep`. Rows with a
    massive activation are excluded, and listed in the result's `set_aside`.

    Args:
        vectors: Rows of any kind, such as activations, embeddings or logits, as an
            array of shape `[row, width]`, a mapping from layer to array, or an `ActivationCache`.
        values: The number that each row represents, or two operands by name, as in
            `task.table[["start", "offset"]]`. The pairs may be a full grid or a sample of one.
        periods: The periods of the table's rows. The default is the cycle's harmonics or,
            with no cycle, those of every integer period up to 24.
        cycle: The modulus of all numbers, including the sum and the difference. A sequence, or a
            mapping by name, gives a cycle for each operand, such as `(7, 24)`. The
            sum and difference are then taken modulo the cycles' greatest common divisor.

    Example:
        >>> a, b = np.divmod(np.arange(13 * 13), 13)
        >>> X = np.c_[np.cos(2 * np.pi * 5 * (a + b) / 13), np.cos(2 * np.pi * a / 13) / 2]
        >>> top = tc.power_spectrum(X, {"a": a, "b": b}, cycle=13).strongest()
        >>> top.loc[:1, ["term", "harmonic", "share"]].round(2).to_numpy().tolist()
        [['sum', 5, 0.8], ['a', 1, 0.2]]

    References:
        Nanda et al. 2023, Progress measures for grokking (arXiv 2301.05217).
    """
    layers = as_layer_mapping(vectors)
    variables = as_named_variables(values)
    if (
        not layers
        or len(variables) > 2
        or (len(variables) == 2 and {SUM, DIFFERENCE, EITHER, REST} & set(variables))
    ):
        raise InvalidValueError(
            "`vectors` must have one or more layers, and `values` one variable or two operands not "
            f"named like the other terms. Got {len(layers)} layers and {list(variables)}."
        )
    cycles = _parse_cycles(cycle, list(variables))
    table_periods = _select_periods(periods, cycles)
    all_terms = Terms(variables, table_periods, cycles)
    labels = [term.index for term in all_terms.terms.values()]
    tables = {}
    shares = {}
    unit_squares = {}
    massive_by_layer = {}
    terms = all_terms
    was_massive = np.zeros(all_terms.n_rows, dtype=bool)
    for layer in layers:
        rows = as_activations(layers[layer], all_terms.n_rows, f"The vectors of layer {layer}")
        is_massive = find_massive_activations(rows, *labels)
        if not is_massive.any():
            terms = all_terms
        elif (is_massive != was_massive).any():
            included_values = {name: numbers[~is_massive] for name, numbers in variables.items()}
            terms = Terms(included_values, table_periods, cycles, check_pair_count=False)
        was_massive = is_massive
        massive_by_layer[layer] = np.flatnonzero(is_massive)

        totals, by_term, by_period = terms.split(rows, np.flatnonzero(~is_massive))
        unit_squares[layer] = np.vstack([by_period.sum(axis=0), totals])
        total = max(totals.sum(), 1e-300)
        term_shares = terms.clip_squares(by_term.sum(axis=1)) / total
        shares[layer] = dict(zip(terms.terms, term_shares, strict=True))
        period_shares = (by_period.sum(axis=2) / total).clip(0, term_shares[:, None])
        tables[layer] = _tabulate_layer(terms, table_periods, term_shares, period_shares)
    table = pd.concat(tables, names=["layer"]).reset_index("layer").reset_index(drop=True)
    by_layer = pd.DataFrame(list(shares.values()), pd.Index(shares, name="layer")).fillna(0)
    by_layer[REST] = (1 - by_layer.sum(axis=1)).clip(lower=0)
    set_aside = outliers.tabulate_set_aside(massive_by_layer)
    model_depth = get_model_depth(vectors)
    return PowerSpectrum(
        table, by_layer, table_periods, cycles, unit_squares, set_aside, model_depth
    )


def _parse_cycles(cycle: object, names: list[str]) -> Cycles:
    """Return one cycle if all the variables share it, and otherwise a cycle for each name."""
    if cycle is None:
        return None
    if isinstance(cycle, Mapping):
        cycles = [cycle[name] for name in names] if set(cycle) == set(names) else []
    else:
        parsed = np.asarray(cycle, dtype=object).tolist()
        cycles = parsed if isinstance(parsed, list) else [parsed] * len(names)
    if len(cycles) != len(names) or not all(
        isinstance(modulus, Real) and 0 < float(modulus) < np.inf for modulus in cycles
    ):
        raise InvalidValueError(
            f"cycle must be a positive number, or one for each of {names}, not {cycle!r}."
        )
    return cycles[0] if len(set(cycles)) == 1 else dict(zip(names, cycles, strict=True))


def _select_periods(
    periods: Iterable[float] | None, cycles: Cycles
) -> Float[np.ndarray, " period"]:
    """Return the default periods, or check that each of `periods` divides one of the cycles."""
    if cycles is None:
        moduli: Iterable[float] = DEFAULT_PERIODS
    else:
        moduli = cycles.values() if isinstance(cycles, dict) else [cycles]
    if periods is None:
        return np.unique(np.hstack([get_harmonic_periods(modulus) for modulus in moduli]))
    selected = as_periods(periods)
    is_invalid = np.all(
        [get_harmonic_numbers(selected, modulus).isna() for modulus in moduli], axis=0
    )
    if cycles is not None and is_invalid.any():
        names = " or ".join(f"{modulus:g}" for modulus in moduli)
        period = format_period(selected[is_invalid][0])
        raise InvalidValueError(f"Modulo {names} there is no period {period}. Omit `cycle`.")
    return selected


def _tabulate_layer(
    terms: Terms,
    periods: Float[np.ndarray, " period"],
    term_shares: Float[np.ndarray, " term"],
    period_shares: Float[np.ndarray, "term period"],
) -> pd.DataFrame:
    """Build one layer's table. A term has rows only for the periods that divide its cycle."""
    tables = []
    for name, term_share, shares in zip(terms.terms, term_shares, period_shares, strict=True):
        table = pd.DataFrame({"term": name, "period": periods})
        cycle = terms.cycles[name]
        if cycle is not None:
            table["harmonic"] = get_harmonic_numbers(periods, cycle)
        table["power"] = shares / max(term_share, 1e-12)
        table["share"] = shares
        tables.append(table[terms.has_periods(name, periods)])
    return pd.concat(tables)


def build_unit_table(
    squares: Float[np.ndarray, "period+1 unit"], periods: np.ndarray, cycle: float | None
) -> pd.DataFrame:
    """Tabulate each unit's strongest period. The last row of `squares` holds the totals."""
    period_indices = squares[:-1].argmax(axis=0)
    totals = squares[-1]
    has_variance = totals > 1e-12 * totals.max()
    table = pd.DataFrame(
        {
            "unit": range(len(period_indices)),
            "period": np.where(has_variance, periods[period_indices], np.nan),
        }
    )
    if cycle is not None:
        table["harmonic"] = get_harmonic_numbers(table["period"].to_numpy(), cycle)
    shares = squares[:-1].max(axis=0) / np.where(has_variance, totals, np.nan)
    return table.assign(share=shares.clip(0, 1).astype(float))
