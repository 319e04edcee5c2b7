"""The variance of activations that a linear trend and a set of circles explain."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    as_activations,
    as_values,
    find_massive_activations,
    outliers,
    to_numpy,
)
from tl_cyclic.probes import DesignMatrix, PhaseFeatures, compute_group_means, format_period
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings

from .nested_fits import fit_nested_models


@dataclass(frozen=True, eq=False, repr=False)
class Helix(Result):
    """The result of `helix`: how much variance a trend and each further period explain.

    Attributes:
        table: One row for the trend, and one for each period, which is added to the rows above.
            `part` is the added term, `dimensions` the cumulative rank, and `explained` the
            cumulative fraction of variance. `principal` is the fraction that as many principal
            components explain, which is an upper bound.
        set_aside: Each excluded `row`, as in `Spectrum`. Its `layer` is 0.

    Example:
        >>> n = np.arange(40)
        >>> X = np.c_[n / 10, np.cos(2 * np.pi * n / 10), np.sin(2 * np.pi * n / 10)]
        >>> tc.helix(X, n, [10]).table[["part", "dimensions"]]
                part  dimensions
        0      trend           1
        1  period 10           3
    """

    table: pd.DataFrame
    set_aside: pd.DataFrame

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the explained variance beside that of principal components, and return the axes.

        Args:
            ax: The axes to draw on. The default is a new figure.
        """
        return plots.plot_helix(self.table, ax)

    def summary(self) -> str:
        """Compare the whole helix with as many principal components, and name excluded rows."""
        last_row = self.table.iloc[-1]
        headline = (
            f"Helix({last_row['dimensions']} dimensions explain {last_row['explained']:.1%} of the "
            f"variance; as many principal components, {last_row['principal']:.1%})"
        )
        return "\n".join([headline, *outliers.describe_set_aside(self.set_aside, 0)])


@attach_settings
def helix(activations: ArrayLike, values: ArrayLike, periods: Iterable[float]) -> Helix:
    """Measure how much of one layer's variance a straight line and some circles explain.

    The activations are regressed by least squares on the value itself, which is the trend, and on
    its cosine and sine at each period. The fit is scored in sample.
    Rows with a massive activation are excluded, and listed in the result's `set_aside`.

    Args:
        activations: One layer's activations, of shape `[row, width]`.
        values: The number that each row represents.
        periods: The periods to add to the fit, in order, usually `spectrum.present(layer)`. If it
            is empty, only the trend is fitted.

    Example:
        >>> n = np.arange(40)
        >>> X = np.c_[n / 10, np.cos(2 * np.pi * n / 10), np.sin(2 * np.pi * n / 10)]
        >>> tc.helix(X, n, [10]).table["explained"].round(2).tolist()
        [0.58, 1.0]
    """
    numbers = as_values(values)
    X = as_activations(activations, len(numbers))
    is_massive = find_massive_activations(X, numbers)
    if is_massive.any():
        X = X[~is_massive]
        numbers = as_values(numbers[~is_massive])
    design = DesignMatrix(X, len(numbers))
    variances = to_numpy(design.xp.linalg.eigvalsh(design.gram_or_covariance))[::-1].clip(min=0)
    if not variances.any():
        raise InvalidValueError("The activations are constant: there is no variance to explain.")

    # Every part is a function of the value, so the fit needs only each value's weighted mean.
    distinct_values, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    parts = {"trend": distinct_values[:, None] / numbers.std()}
    for period in periods:
        features = PhaseFeatures.from_values(distinct_values, [period])
        parts[f"period {format_period(period)}"] = features(distinct_values)
    columns = np.hstack(list(parts.values()))
    root_counts = np.sqrt(counts)[:, None]
    columns -= np.average(columns, axis=0, weights=counts)
    ends = np.cumsum([part.shape[1] for part in parts.values()])
    ranks, explained = fit_nested_models(
        root_counts * columns, root_counts * compute_group_means(to_numpy(design.X), codes), ends
    )
    table = {
        "part": list(parts),
        "dimensions": ranks,
        "explained": explained / variances.sum(),
        "principal": variances.cumsum()[ranks.clip(max=len(variances)) - 1] / variances.sum(),
    }
    return Helix(pd.DataFrame(table), outliers.tabulate_set_aside({0: np.flatnonzero(is_massive)}))
