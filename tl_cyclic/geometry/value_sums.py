"""Sufficient statistics of activations by fold and by label value, accumulated in chunks."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from sklearn.model_selection import GroupKFold
from sklearn.utils import gen_batches

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import as_activations, as_groups, as_values, to_numpy
from tl_cyclic.probes import FoldMoments
from tl_cyclic.provenance import Provenance

_BLOCK_ROWS = 4096  # rows in one product, which bounds its float32 rounding error


class Moments(NamedTuple):
    """The statistics of `ValueSums`, summed over some folds and taken about `center`."""

    center: Float[np.ndarray, " width"]
    counts: Int[np.ndarray, " value"]
    sums: Float[np.ndarray, "value width"]
    second_moments: Float[np.ndarray, "width width"]


class ValueSums:
    """The sums that `CurveProbe.fit_sums` needs. Their size does not depend on the row count.

    Below, `x` is a row minus `reference`, and `y` is its label minus `label_reference`.

    Args:
        labels: The labels of all the rows that will be added. They define `values`.
        width: The width of the rows.
        period: The label's period, if it has one. Labels are reduced modulo it.
        fold_count: The number of cross-validation folds.
        max_values: The number of equal bins for a label that has more distinct values.

    Attributes:
        values: The distinct labels, or the mean label of each occupied bin, ascending.
        label_range: The smallest and the largest label.
        reference, label_reference: The mean of the first rows added, and the mean of `labels`.
        counts: The row counts, `[fold, value]`.
        sums: The sums of `x`, `[fold, value, width]`.
        second_moments: The sums of `x·xᵀ`, `[fold, width, width]`.
        label_sums, label_squares: The sums of `y` and of `y²`, `[fold]`, without binning.
        label_products: The sums of `y·x`, `[fold, width]`, without binning.
        provenance: The location of the rows, which `accumulate_sums` sets.
    """

    def __init__(
        self,
        labels: ArrayLike,
        width: int,
        *,
        period: float | None = None,
        fold_count: int = 5,
        max_values: int = 512,
    ) -> None:
        if period is not None and not (isinstance(period, Real) and 0 < period < np.inf):
            raise InvalidValueError(f"`period` must be a positive number or None, not {period!r}.")
        for name, count in {"fold_count": fold_count, "max_values": max_values}.items():
            if not isinstance(count, Integral) or count < 2:
                raise InvalidValueError(f"`{name}` must be an int of at least 2, not {count!r}.")
        self.period = period
        self.provenance = Provenance()
        y = as_values(self._reduce_labels(as_values(labels)))
        self.values = np.unique(y)
        self.label_range = (float(y.min()), float(y.max()))
        if len(self.values) > max_values:
            bins = np.digitize(y, np.linspace(*self.label_range, max_values + 1)[1:-1])
            codes = np.unique(bins, return_inverse=True)[1]
            self.values = np.bincount(codes, y) / np.bincount(codes)
        self.label_reference = float(y.mean())
        self.reference = np.zeros(width)
        self.counts = np.zeros((fold_count, len(self.values)), dtype=np.int64)
        self.sums = np.zeros((*self.counts.shape, width))
        self.second_moments = np.zeros((fold_count, width, width))
        self.label_sums = np.zeros(fold_count)
        self.label_squares = np.zeros(fold_count)
        self.label_products = np.zeros((fold_count, width))

    def add(self, X: ArrayLike, y: ArrayLike, folds: ArrayLike) -> None:
        """Accumulate a chunk of rows. The caller excludes any rows with massive activations.

        Args:
            X: The activations, `[row, width]`. Products are float32 unless `X` is float64.
            y: The label of each row. It counts toward the nearest of `values`.
            folds: The fold index of each row, such as a slice of `assign_folds(groups)`.
        """
        labels = self._reduce_labels(np.asarray(to_numpy(y), dtype=np.float64))
        fold_indices = np.asarray(to_numpy(folds))
        rows = as_activations(X, len(labels))
        self._check_chunk(rows, labels, fold_indices)
        dtype = np.float64 if rows.dtype == np.float64 else np.float32
        if len(rows) and not self.counts.any():
            self.reference = rows.mean(axis=0, dtype=np.float64).astype(dtype).astype(np.float64)
        for fold in np.unique(fold_indices).astype(int):
            indices = np.flatnonzero(fold_indices == fold)
            for block in gen_batches(len(indices), _BLOCK_ROWS):
                shifted = rows[indices[block]].astype(dtype, copy=False)
                shifted -= self.reference.astype(dtype)
                self._add_block(shifted, labels[indices[block]], fold)

    def compute_moments(
        self, folds: Sequence[int] | np.ndarray, center: Float[np.ndarray, " width"] | None = None
    ) -> Moments:
        """Sum the statistics of `folds` about `center`, which by default is their mean row."""
        counts = self.counts[folds].sum(axis=0)
        sums = self.sums[folds].sum(axis=0)
        total = sums.sum(axis=0)
        shift = total / counts.sum() if center is None else center - self.reference
        correction = np.outer(shift, counts.sum() * shift / 2 - total)
        second_moments = correction + correction.T
        for fold in folds:
            second_moments += self.second_moments[fold]
        sums -= np.outer(counts, shift)
        return Moments(self.reference + shift, counts, sums, second_moments)

    def to_fold_moments(self, folds: np.ndarray | None = None) -> FoldMoments:
        """Return the sums for ridge regression of the label, or of its cosine and sine.

        Args:
            folds: The indices of the folds to use. The default is all of them.
        """
        counts = self.counts.sum(axis=1)
        if self.period is None:
            y_sums = self.label_sums[:, None]
            xy_sums = self.label_products[..., None]
            y_squares = self.label_squares
        else:
            angles = 2 * np.pi * self.values / self.period
            targets = np.column_stack([np.cos(angles), np.sin(angles)])
            y_sums = self.counts @ targets
            xy_sums = self.sums.swapaxes(1, 2) @ targets
            y_squares = counts.astype(float)
        if folds is not None:
            counts = np.where(np.isin(range(len(counts)), folds), counts, 0)
        x_sums = self.sums.sum(axis=1)
        return FoldMoments(counts, x_sums, y_sums, self.second_moments, xy_sums, y_squares)

    def _reduce_labels(self, labels: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
        return labels if self.period is None else labels % self.period

    def _check_chunk(self, rows: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> None:
        if rows.shape[1] != len(self.reference):
            raise InvalidValueError(
                f"`X` must have width {len(self.reference)}, not {rows.shape[1]}."
            )
        if labels.ndim != 1 or folds.shape != labels.shape:
            raise InvalidValueError(
                f"`y` and `folds` must have shape ({len(rows)},), not {labels.shape} and "
                f"{folds.shape}."
            )
        low, high = self.label_range
        invalid_labels = labels[~((labels >= low) & (labels <= high))]
        if invalid_labels.size:
            raise InvalidValueError(
                f"`y` must be in the range of `labels`, {low:g} to {high:g}, not "
                f"{invalid_labels[0]:g}."
            )
        invalid_folds = np.setdiff1d(folds, range(len(self.counts)))
        if invalid_folds.size:
            raise InvalidValueError(
                f"`folds` must be integers from 0 to {len(self.counts) - 1}, not "
                f"{invalid_folds[0]}."
            )

    def _add_block(
        self, shifted: Float[np.ndarray, "row width"], labels: Float[np.ndarray, " row"], fold: int
    ) -> None:
        codes = np.searchsorted((self.values[1:] + self.values[:-1]) / 2, labels)
        occupied, codes, counts = np.unique(codes, return_inverse=True, return_counts=True)
        indicators = csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
        upcast = shifted.astype(np.float64, copy=False)
        deviations = labels - self.label_reference
        self.counts[fold, occupied] += counts
        self.sums[fold, occupied] += indicators @ upcast
        self.second_moments[fold] += shifted.T @ shifted  # NumPy dispatches this to BLAS syrk
        self.label_sums[fold] += deviations.sum()
        self.label_squares[fold] += deviations @ deviations
        self.label_products[fold] += deviations @ upcast


def assign_folds(groups: ArrayLike, fold_count: int = 5) -> Int[np.ndarray, " row"]:
    """Return each row's fold index. Groups stay whole, and the folds have similar row counts."""
    codes = as_groups(groups, len(to_numpy(groups)))
    group_count = len(np.unique(codes))
    if group_count < 2:
        raise InvalidValueError(f"`groups` must have 2 or more distinct values, not {group_count}.")
    # Shuffled, because a round-robin assignment can alias with a periodic label.
    codes = np.random.default_rng(0).permutation(group_count)[codes]
    folds = np.zeros(len(codes), dtype=int)
    splits = GroupKFold(min(fold_count, group_count)).split(codes, groups=codes)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
    return folds
