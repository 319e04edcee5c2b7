"""A regressor that fits a smooth curve of mean activations over a noisy or continuous label."""

from numbers import Integral
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted

from tl_cyclic import plots
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.preprocessing import (
    RowSketch,
    as_groups,
    as_values,
    as_weights,
    find_duplicate_groups,
    find_massive_activations,
    get_unique_indices,
    to_numpy,
    validate_training_data,
)
from tl_cyclic.provenance import Provenance, find_document_groups

from .curve import Curve
from .curve_estimator import CurveEstimator
from .smoothing import Folds, cross_validate_ridge, fit_spline, select_folds
from .value_sums import ValueSums, assign_folds
from .whitening import Directions

_MIN_GRID_SIZE = 512  # labels at which the posterior is evaluated
_MIN_AMPLITUDE_RATIO = 0.05  # of a harmonic to the largest
_BATCH_SIZE = 2048


class CurveProbe(RegressorMixin, CurveEstimator):
    """A penalized spline from a numeric label to the mean activation, and its decoder.

    Use it where the labels' means are noisy, as in running text; `CyclicManifold` interpolates
    them. The smoothing, the dimensions and the decoder are chosen on held-out groups.

    Args:
        period: The label's period, such as 24 for an hour. None gives an open curve.
        n_knots: The maximum number of equally spaced knots. It limits the curve's detail.

    Attributes:
        knots_: The label at each knot, whose curve parameter is its index.
        prior_: The fraction of the training rows near each knot.
        mean_: The mean training row, `[width]`.
        axes_: An orthonormal basis of the curve, most decodable first, `[axis, width]`.
        curve_: The spline, in coordinates along `axes_`.
        filters_, whitened_curve_: The decoder's directions, `[axis, width]`, and the curve along
            them. There, held-out rows have unit within-label covariance.
        reliabilities_: For each dimension of the spline, the fraction of its amplitude in half of
            the folds that replicates in the other half.
        n_reliable_dimensions_: The number of leading dimensions whose reliability is significantly
            above 0, over the folds.
        smoothing_, shrinkage_: The penalties on the curve's roughness and on the covariance.
        linear_score_: A ridge regression's R² on the same folds at its best penalty, a baseline.
        set_aside_: The training rows that were excluded for a massive activation.
        provenance_, fingerprints_: The identity of the training rows, as in `FourierProbe`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> hours = rng.uniform(0, 24, 600)
        >>> X = rng.normal(0, 0.1, (600, 20))
        >>> X[:, :2] += np.column_stack([np.cos(hours * np.pi / 12), np.sin(hours * np.pi / 12)])
        >>> probe = tc.CurveProbe(period=24).fit(X[:500], hours[:500])
        >>> round(probe.score(X[500:], hours[500:]), 2)
        0.99
    """

    knots_: Float[np.ndarray, " knot"]
    prior_: Float[np.ndarray, " knot"]
    n_reliable_dimensions_: int

    def __init__(self, period: float | None = None, *, n_knots: int = 64) -> None:
        self.period = period
        self.n_knots = n_knots

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the curve, and return the probe.

        Args:
            X: The activations, `[row, width]`.
            y: The numeric label of each row.
            groups: The unit that is held out whole, for each row. The default is the document if
                `X` was recorded from a token table, and otherwise the row with its duplicates.
        """
        X, y = validate_training_data(self, to_numpy(X), y, y_numeric=True)
        y = as_values(y)
        provenance = Provenance.from_activations(X)
        fingerprints = RowSketch.from_rows(X)
        copy_ids = find_duplicate_groups([fingerprints.points], y)
        groups = find_document_groups(X) if groups is None else as_groups(groups, len(X))
        distinct_rows = get_unique_indices(copy_ids)
        is_excluded = find_massive_activations(X[distinct_rows], y[distinct_rows])[copy_ids]
        folds = assign_folds((copy_ids if groups is None else groups)[~is_excluded])
        if is_excluded.any():
            X = X[~is_excluded]
            y = y[~is_excluded]
        # Few rows are fitted in a basis of their span, where the second moments are small.
        basis = np.linalg.qr(X.T.astype(float))[0].T if len(X) < X.shape[1] else None
        rows = X if basis is None else X @ basis.T
        sums = ValueSums(y, rows.shape[1], period=self.period, fold_count=max(folds) + 1)
        sums.add(rows, y, folds)
        self._fit_curve(sums, None)
        if basis is not None:
            self.mean_ = self.mean_ @ basis
            self.axes_ = self.axes_ @ basis
            self.filters_ = self.filters_ @ basis
        self.provenance_ = provenance
        self.fingerprints_: RowSketch | None = fingerprints
        self.set_aside_ = np.flatnonzero(is_excluded)
        return self

    def fit_sums(self, sums: ValueSums, folds: Folds | None = None) -> Self:
        """Fit the curve to streamed rows, and return the probe. It has their provenance.

        Args:
            sums: The statistics of the rows, with the probe's `period`.
            folds: The indices of the folds to fit on. The default is all of them.
        """
        if not isinstance(sums, ValueSums):
            raise InvalidTypeError(f"`sums` must be a ValueSums, not {type(sums).__name__}.")
        if sums.period != self.period:
            raise InvalidValueError(
                f"`sums` must have the probe's period, {self.period}, not {sums.period}."
            )
        self._fit_curve(sums, folds)
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = len(self.mean_)
        self.provenance_ = sums.provenance
        self.fingerprints_ = None
        self.set_aside_ = np.empty(0, dtype=int)
        return self

    def _fit_curve(self, sums: ValueSums, folds: Folds | None) -> None:
        if not isinstance(self.n_knots, Integral) or self.n_knots < 3:
            raise InvalidValueError(f"`n_knots` must be an int of 3 or more, not {self.n_knots!r}.")
        folds = select_folds(sums, folds)
        closed = sums.period is not None
        low, high = sums.label_range
        span = sums.period or high - low
        # Equally spaced labels each get a knot, if `n_knots` allows.
        knot_count = round(min(span / np.diff(sums.values).min() + (not closed), int(self.n_knots)))
        knot_count = max(knot_count, 3 if closed else 2)
        knots = np.linspace(low, low + span, knot_count, endpoint=not closed)
        parameters = (sums.values - low) / (knots[1] - low)
        linear_score, shrinkage = cross_validate_ridge(sums, folds)
        fit = fit_spline(sums, folds, parameters, knot_count, shrinkage)
        nearest_knots = parameters.round().astype(int) % knot_count
        counts = np.bincount(nearest_knots, sums.counts[folds].sum(axis=0), knot_count)

        self.knots_ = knots
        self.prior_ = (counts + 1 / 2) / (counts + 1 / 2).sum()  # the Jeffreys pseudocount
        self.mean_ = fit.mean
        self.axes_ = fit.axes
        self.curve_ = Curve(fit.points, closed)
        self.filters_ = fit.filters
        self.whitened_curve_ = Curve(fit.whitened_points, closed)
        self.reliabilities_ = fit.reliabilities
        self.n_reliable_dimensions_ = fit.reliable_count
        self.smoothing_ = fit.smoothing
        self.shrinkage_ = shrinkage
        self.linear_score_ = linear_score

    @property
    def components_(self) -> Directions:
        """An orthonormal basis of the reliable dimensions, `[n_reliable_dimensions_, width]`."""
        return self.axes_[: self.n_reliable_dimensions_]

    @property
    def knot_spacing_(self) -> float:
        """The difference between the labels of adjacent knots."""
        return float(self.knots_[1] - self.knots_[0])

    @property
    def harmonics_(self) -> Int[np.ndarray, " harmonic"]:
        """The multiples of a periodic curve's angle that have a substantial amplitude."""
        amplitudes = np.linalg.norm(np.fft.rfft(self.curve_.points, axis=0)[1:], axis=1)
        return 1 + np.flatnonzero(amplitudes >= _MIN_AMPLITUDE_RATIO * amplitudes.max())

    def predict(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Return each row's posterior mean label, under the distribution of the training labels.

        For a periodic label it is the circular mean, from 0 to `period`.
        """
        coordinates = self._compute_coordinates(X, whitened=True)
        grid = self._build_grid()
        knot_count = len(self.knots_)
        prior = np.interp(grid, np.arange(knot_count), self.prior_, period=knot_count)
        points = self.whitened_curve_(grid)
        biases = np.log(prior) - np.square(points).sum(axis=1) / 2
        targets = self._embed_labels(self.knots_[0] + grid * self.knot_spacing_)
        batches = gen_batches(len(coordinates), _BATCH_SIZE)
        means = np.vstack(
            [softmax(coordinates[rows] @ points.T + biases, axis=1) @ targets for rows in batches]
        )
        if not self.curve_.closed:
            return means[:, 0]
        turns = np.arctan2(means[:, 1], means[:, 0]) / (2 * np.pi)
        return turns % 1 % 1 * knot_count * self.knot_spacing_  # -1e-20 % 1 is 1

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of `predict(X)` against `y`, weighted by any `sample_weight`.

        For a periodic label it is 1 minus the mean of `1 − cos(error)` over the circular variance
        of `y`. So the best constant scores 0, as it does for an open label.
        """
        predictions = self.predict(X)
        labels = np.ravel(to_numpy(y)).astype(float)
        if labels.shape != predictions.shape:
            raise InvalidValueError(f"`y` must have {len(predictions)} labels, not {len(labels)}.")
        weights = as_weights(sample_weight, len(labels))
        if not self.curve_.closed:
            return float(r2_score(labels, predictions, sample_weight=weights))
        points = self._embed_labels(labels)
        cosines = np.vecdot(points, self._embed_labels(predictions))
        variance = 1 - np.linalg.norm(np.average(points, axis=0, weights=weights))
        if np.allclose(points, points[0], rtol=0):
            return np.nan
        return float(1 - np.average(1 - cosines, weights=weights) / variance)

    def compute_distances(
        self, X: ArrayLike, *, whitened: bool = False
    ) -> Float[np.ndarray, " row"]:
        """Return each row's distance from the curve.

        Args:
            X: The activations, `[row, width]`.
            whitened: If False, the distance is Euclidean, in the full space. If True, it is along
                `filters_` only, in within-label standard deviations.
        """
        coordinates = self._compute_coordinates(X, whitened=whitened)
        curve = self.whitened_curve_ if whitened else self.curve_
        parameters = curve.find_nearest_parameters(coordinates)
        if whitened:
            return np.linalg.norm(coordinates - curve(parameters), axis=1)
        return np.linalg.norm(self._validate_input(X) - self._evaluate_curve(parameters), axis=1)

    def inverse_transform(self, y: ArrayLike) -> Float[np.ndarray, "row width"]:
        """Return the curve's activation at each label. An open curve is constant past its ends."""
        return self._evaluate_curve(self.get_curve_parameter(y).ravel())

    def get_curve_parameter(self, labels: ArrayLike) -> Float[np.ndarray, "*label"]:
        """Return each label's curve parameter: 0 at the first knot, 1 at the next, and so on."""
        check_is_fitted(self, "provenance_")
        values = np.asarray(to_numpy(labels))
        if values.dtype.kind not in "iuf":
            raise InvalidValueError(f"`labels` must be numeric, not {labels!r:.40}.")
        return ((values.astype(float) - self.knots_[0]) / self.knot_spacing_).round(10)

    def plot(
        self, X: ArrayLike | None = None, y: ArrayLike | None = None, ax: plots.Axes | None = None
    ) -> plots.Axes:
        """Draw the curve along its first two axes, or its only axis against the label.

        Args:
            X: The activations to draw as points, `[row, width]`.
            y: The labels that color the points. The default is `predict(X)`.
            ax: The axes to draw on. The default is a new figure.
        """
        check_is_fitted(self, "provenance_")
        rows = np.empty((0, len(self.axes_)))
        labels = np.empty(0)
        if X is not None:
            rows = self._compute_coordinates(X)
            labels = self.predict(X) if y is None else np.ravel(to_numpy(y))
        if len(labels) != len(rows):
            raise InvalidValueError(f"`y` must have {len(rows)} labels, not {len(labels)}.")
        grid = self._build_grid()
        grid_labels = self.knots_[0] + grid * self.knot_spacing_
        period = len(self.knots_) * self.knot_spacing_ if self.curve_.closed else None
        return plots.plot_curve(self.curve_(grid), grid_labels, rows, labels, period, ax)

    def _build_grid(self) -> Float[np.ndarray, " point"]:
        """Return equally spaced curve parameters that cover the curve and include the knots."""
        is_open = not self.curve_.closed
        segment_count = len(self.knots_) - is_open
        points_per_segment = max(_MIN_GRID_SIZE // segment_count, 4)
        return np.arange(segment_count * points_per_segment + is_open) / points_per_segment

    def _embed_labels(self, labels: np.ndarray) -> Float[np.ndarray, "label column"]:
        """Return open labels as one column, and periodic labels as their cosine and sine."""
        if not self.curve_.closed:
            return labels[:, None]
        angles = 2 * np.pi * labels / (len(self.knots_) * self.knot_spacing_)
        return np.column_stack([np.cos(angles), np.sin(angles)])
