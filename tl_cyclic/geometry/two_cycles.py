"""Measure how two cycles share one activation vector: their planes and their variance.

A cell is one combination of the two labels. Every cell that has rows gets the same weight. The cell
means are fitted as the sum of an effect for each label, and the interaction is the residual of that
fit. On a balanced design this is the two-way ANOVA, summed over the columns of the activations.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.linalg import subspace_angles

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import as_activations, as_groups, find_massive_activations, to_numpy
from tl_cyclic.probes import compute_group_means
from tl_cyclic.provenance import find_document_groups
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings
from tl_cyclic.stats import estimate_ratio

from .centroids import Centroids, Codes, Rows

INTERACTION = "interaction"
REMAINDER = "remainder"
_RANDOM_PLANE_COUNT = 400
_SIGN_FLIP_COUNT = 32
_RANK_TOLERANCE = 1e-6  # relative to the largest activation: float32 rounding error

type CellValues = Float[np.ndarray, "cell width"]


@dataclass(frozen=True, eq=False, repr=False)
class CycleComparison(Result):
    """The result of `compare_cycles`.

    Attributes:
        table: The `share` of the variance from each `source`: the two cycles, their interaction
            and the remainder within cells. `low` and `high` are its 95% interval, and `noise` is
            the part of the share that sampling error contributes. These three are NaN unless every
            cell has rows from at least two groups.
        angles: The two principal angles between the cycles' planes, in `degrees`, smallest first.
            `random` is the median for uniformly random planes of the same width, and 95% of those
            are from `random_low` to `random_high`. An angle is NaN if a cycle spans no plane.
        set_aside: The rows that were excluded for a massive activation.
    """

    table: pd.DataFrame
    angles: pd.DataFrame
    set_aside: Int[np.ndarray, " index"]

    def summary(self) -> str:
        """Return the angles beside those of random planes, and the shares of the variance."""
        first, second = self.table["source"][:2]
        shares = ", ".join(f"{row.source} {row.share:.1%}" for row in self.table.itertuples())
        angles, random_angles = (
            " and ".join(f"{angle:.0f}°" for angle in self.angles[column])
            for column in ("degrees", "random")
        )
        planes = f"The planes of {first} and {second} are {angles} apart"
        if self.angles["degrees"].isna().any():
            planes = f"The means of {first} or of {second} span no plane, so there are no angles"
        return f"{planes} (random planes: {random_angles}). Shares of the variance: {shares}."

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw each share of the variance with its interval."""
        columns = self.table.set_index("source")[["share", "low", "high", "noise"]]
        return plots.plot_estimates(columns, "share of the variance", "sampling error", ax)


@attach_settings
def compare_cycles(
    activations: ArrayLike,
    labels: Mapping[str, ArrayLike] | pd.DataFrame,
    *,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> CycleComparison:
    """Measure the angles between two cycles' planes, and each cycle's share of the variance.

    A cycle's plane is spanned by the first two principal axes of its labels' effects, so the labels
    need no order. Each combination of labels counts equally, whatever its number of rows. Some
    combinations may be absent, if the others still determine both cycles' effects.

    Args:
        activations: One layer's activations, `[row, width]`.
        labels: Two named columns, each with one cycle's label for every row.
        groups: The independent unit of each row, such as its template, for the intervals. The
            default is the document for rows from a token table, and otherwise the row.
        seed: The seed of the random planes, and of the estimate of the sampling error.

    Example:
        >>> day, hour = np.indices((7, 24)).reshape(2, -1)
        >>> phases = np.exp(2j * np.pi * np.column_stack([day / 7, hour / 24])) * [2, 1]
        >>> result = tc.compare_cycles(phases.view(float), {"day": day, "hour": hour})
        >>> result.table["share"].round(2).tolist(), result.angles["degrees"].round().tolist()
        ([0.8, 0.2, 0.0, 0.0], [90.0, 90.0])
    """
    names = list(labels) if isinstance(labels, Mapping | pd.DataFrame) else []
    if len(set(names) - {INTERACTION, REMAINDER}) != 2 or len(names) != 2:
        raise InvalidValueError(
            f"`labels` must be a dict or a table with two named columns, other than "
            f"{INTERACTION!r} and {REMAINDER!r}; got {names or labels!r:.60}."
        )
    columns = [np.asarray(to_numpy(labels[name])) for name in names]
    if columns[0].ndim != 1 or columns[0].shape != columns[1].shape or pd.isna(columns).any():
        raise InvalidValueError(
            "`labels` must have one label of each cycle for every row, with none missing; got the "
            f"shapes {columns[0].shape} and {columns[1].shape}."
        )
    X = as_activations(activations, len(columns[0]))
    groups = find_document_groups(X) if groups is None else groups
    group_codes = np.arange(len(X)) if groups is None else as_groups(groups, len(X))
    is_massive = find_massive_activations(X, *(as_groups(column, len(X)) for column in columns))
    X = X[~is_massive].astype(np.float64)
    if not np.ptp(X, axis=0).any():
        raise InvalidValueError("`activations` are constant: there is no variance to explain.")
    design = _TwoWayDesign(names, [column[~is_massive] for column in columns])

    rng = np.random.default_rng(seed)
    table = _estimate_shares(X, design, pd.factorize(group_codes[~is_massive])[0], rng)
    effects = design.fit_effects(compute_group_means(X, design.cells))[:2]
    angles = _measure_angles(effects, _RANK_TOLERANCE * np.abs(X).max(), rng)
    table.insert(0, "source", [*map(str, names), INTERACTION, REMAINDER])
    return CycleComparison(table, angles, np.flatnonzero(is_massive))


class _TwoWayDesign:
    """The cells of two label columns, and the least-squares fit of additive effects to them.

    Attributes:
        cells: The cell of each row.
        levels: For each cycle, the index of each cell's label.
    """

    def __init__(self, names: list[str], columns: list[np.ndarray]) -> None:
        codes = np.column_stack([pd.factorize(column)[0] for column in columns])
        keys, self.cells = np.unique(codes, axis=0, return_inverse=True)
        self.levels = keys.T
        counts = keys.max(axis=0) + 1
        if counts.min() < 3:
            raise InvalidValueError(
                "Each cycle in `labels` must have at least 3 labels; "
                f"{names[counts.argmin()]!r} has {counts.min()}."
            )
        self._first_count = counts[0]
        self._indicators = np.hstack([np.eye(counts[axis])[keys[:, axis]] for axis in (0, 1)])
        if np.linalg.matrix_rank(self._indicators) < counts.sum() - 1:
            raise InvalidValueError(
                f"`labels` confounds {names[0]!r} with {names[1]!r}: its {len(keys)} of "
                f"{counts.prod()} combinations form sets that share no label. Add combinations."
            )
        self._pseudoinverse = np.linalg.pinv(self._indicators, rtol=1e-10)

    def fit_effects(self, cell_means: CellValues) -> list[Centroids]:
        """Return each cycle's centered effects by label, and the interaction by cell."""
        centered = cell_means - cell_means.mean(axis=0)
        coefficients = self._pseudoinverse @ centered
        effects = [part - part.mean(axis=0) for part in np.split(coefficients, [self._first_count])]
        return [*effects, centered - self._indicators @ coefficients]

    def compute_variances(self, cell_means: CellValues) -> Float[np.ndarray, " 3"]:
        """Return the variance of each cycle's effects and of the interaction."""
        return np.array([np.vdot(part, part) / len(part) for part in self.fit_effects(cell_means)])


def _estimate_shares(
    X: Rows, design: _TwoWayDesign, groups: Codes, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the columns `share`, `low`, `high` and `noise` of `CycleComparison.table`."""
    cells = design.cells
    cell_means = compute_group_means(X, cells)
    residuals = X - cell_means[cells]
    # A variance is quadratic in the cell means. Each row's term is its first-order effect on the
    # variance, so the terms' weighted mean is the variance, and their spread gives its interval.
    indices = [*design.levels[:, cells], cells]
    variances = design.compute_variances(cell_means)
    effects = zip(design.fit_effects(cell_means), indices, strict=True)
    cross_terms = np.column_stack([np.vecdot(part[index], residuals) for part, index in effects])
    terms = np.column_stack([variances + 2 * cross_terms, np.vecdot(residuals, residuals)])
    terms /= len(cell_means) * np.bincount(cells)[cells, None]
    share, low, high = estimate_ratio(terms, terms.sum(axis=1, keepdims=True), groups)
    table = pd.DataFrame({"share": share, "low": low, "high": high, "noise": np.nan}).clip(0, 1)
    group_counts = pd.Series(groups).groupby(cells).nunique().to_numpy()
    if group_counts.min() < 2:
        return table.assign(low=np.nan, high=np.nan)

    # Flipping the sign of whole groups' residuals gives cell means that are sampling error alone.
    residuals *= np.sqrt(group_counts / (group_counts - 1))[cells, None]
    noise_variances = [
        design.compute_variances(compute_group_means(residuals * signs[groups, None], cells))
        for signs in rng.choice([-1.0, 1.0], (_SIGN_FLIP_COUNT, groups.max() + 1))
    ]
    return table.assign(noise=[*np.mean(noise_variances, axis=0) / terms.sum(), np.nan])


def _measure_angles(
    effects: list[Centroids], tolerance: float, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `CycleComparison.angles`. A singular value up to `tolerance` counts as zero."""
    decompositions = [np.linalg.svd(part, full_matrices=False) for part in effects]
    degrees = np.full(2, np.nan)
    if all(np.count_nonzero(values > tolerance) >= 2 for _, values, _ in decompositions):
        degrees = np.degrees(subspace_angles(*(svd.Vh[:2].T for svd in decompositions)))[::-1]
    # By symmetry, one of the two random planes can be that of the first two coordinates.
    width = max(effects[0].shape[1], 2)
    planes = np.linalg.qr(rng.standard_normal((_RANDOM_PLANE_COUNT, width, 2))).Q
    random_degrees = np.degrees(np.arccos(np.linalg.svdvals(planes[:, :2]).clip(max=1)))
    median, low, high = np.quantile(random_degrees, [0.5, 0.025, 0.975], axis=0)
    return pd.DataFrame(
        {"degrees": degrees, "random": median, "random_low": low, "random_high": high}
    )
