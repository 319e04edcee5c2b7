"""Scikit-learn estimators over the ridge kernel."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    Array,
    RowSketch,
    as_alphas,
    as_groups,
    as_values,
    as_weights,
    check_feature_names,
    check_finite,
    find_duplicate_groups,
    find_massive_activations,
    get_unique_indices,
    has_duplicates,
    project_rows,
    to_numpy,
    validate_training_data,
)
from tl_cyclic.provenance import Provenance, ProvenanceMixin, find_document_groups

from .design import DesignMatrix, RowIndices, TargetColumns
from .factorization import factorize_ridge
from .period_names import format_period
from .phases import PhaseFeatures
from .ridge import fit_ridge
from .splits import has_group_leakage, make_inner_splits, make_splits

_MIN_RESPONSE = 0.05  # a perfectly decoded feature has response 1


class _LinearProbe(ProvenanceMixin, RegressorMixin, TransformerMixin, BaseEstimator):
    """The base class of the probes: ridge regression with a cross-validated penalty."""

    alphas: ArrayLike | None
    cv: Any
    coef_: np.ndarray
    intercept_: np.ndarray
    _readout_names: list[str]

    def transform(self, X: ArrayLike) -> Float[np.ndarray, "row readout"]:
        """Return the readouts of each row, one in each column.

        `get_feature_names_out` names the columns.

        Args:
            X: The activations, of shape `[row, width]`.
        """
        readouts = self._compute_readouts(X)
        return readouts.reshape(len(readouts), -1)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the columns that `transform` returns.

        Args:
            input_features: Optional column names, which must match those seen in `fit`.
        """
        check_feature_names(self, input_features)
        return np.array(self._readout_names, dtype=object)

    def _fit(
        self,
        X: Float[Array, "row width"],
        y: np.ndarray,
        targets: TargetColumns,
        sample_weight: ArrayLike | None,
        groups: Any,
        projections: Float[np.ndarray, "row projection"] | None = None,
    ) -> tuple[Float[np.ndarray, " target"], DesignMatrix, RowIndices]:
        """Set the coefficients. Return the penalties, the design matrix and its row indices.

        Validating a row against its duplicate favors too small a penalty. So duplicates are merged
        into one row with the sum of their weights, which leaves the objective unchanged.
        """
        alphas = as_alphas(self.alphas)
        if groups is None and isinstance(self.cv, Integral | None):
            groups = find_document_groups(X)
        group_ids = None if groups is None else as_groups(groups, len(y))
        weights = as_weights(sample_weight, len(y))
        provenance = Provenance.from_activations(X)
        row_indices = np.arange(len(y))
        splits = None
        if not isinstance(self.cv, Integral | None):
            splits = make_splits(self.cv, y, group_ids)
        if alphas is None or len(alphas) > 1:
            views = map(project_rows, [X]) if projections is None else [projections]  # lazy
            labels = y if group_ids is None else np.c_[y, group_ids]
            duplicate_ids = find_duplicate_groups(views, labels)
            if has_duplicates(duplicate_ids) and (
                not splits or has_group_leakage(splits, duplicate_ids)
            ):
                row_indices = get_unique_indices(duplicate_ids)
                weights = np.bincount(duplicate_ids, weights).astype(np.float64)
                splits = None
                X = X[row_indices]
                group_ids = None if group_ids is None else group_ids[row_indices]
        if isinstance(self.cv, Integral):
            splits = make_splits(self.cv, y[row_indices], group_ids)
        splits = splits or make_inner_splits(group_ids, alphas)
        design = DesignMatrix(X, len(X), weights)
        targets = TargetColumns(targets.columns[row_indices], targets.blocks)
        factorization = factorize_ridge(design, np.arange(len(X)), alphas)
        solution = fit_ridge(factorization, targets, grid=alphas, splits=splits)
        self.coef_, self.intercept_ = solution.compute_coefficients()
        self.provenance_ = provenance
        return solution.alphas, design, row_indices

    def _compute_readouts(self, X: ArrayLike) -> Float[np.ndarray, "row *readout"]:
        return self._validate_input(X) @ self.coef_.T + self.intercept_


class RidgeProbe(MultiOutputMixin, _LinearProbe):
    """A scikit-learn estimator that decodes numeric targets from activations by ridge regression.

    It solves in float64, and selects one penalty for all targets by cross-validation on the
    training rows.

    Args:
        alphas: The positive candidate penalties. The default is twelve, scaled to the activations.
        cv: The folds that select the penalty: a number of shuffled folds, a scikit-learn splitter,
            or (train, test) pairs of row indices. The default is leave-one-out, or five grouped
            folds if `fit` receives `groups`. Duplicate rows count as one row, and the default
            replaces a splitter that would separate them.

    Attributes:
        coef_: The weights, of shape `[target, width]`, or `[width]` if `y` is one-dimensional.
        intercept_: The unpenalized intercept of each target.
        alpha_: The selected penalty.
        provenance_: The location and the prompts of the training rows, where they are known.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(100, 8))
        >>> y = 3 * X[:, 0] - X[:, 1]
        >>> probe = tc.RidgeProbe().fit(X[:80], y[:80])
        >>> probe.coef_[:2].round(1)
        array([ 3., -1.])
        >>> round(probe.score(X[80:], y[80:]), 2)
        1.0
    """

    def __init__(self, alphas: ArrayLike | None = None, cv: Any = None) -> None:
        self.alphas = alphas
        self.cv = cv

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Select the penalty, fit the weights on all the rows, and return the probe.

        Args:
            X: The activations, of shape `[row, width]`.
            y: The targets, of shape `[row]` or `[row, target]`. The readouts take the names of a
                DataFrame's columns or of a Series.
            sample_weight: The weight of each row's squared error. The default is 1.
            groups: The group of each row. Penalty selection keeps a group in one fold. For the
                rows of a token table, the default is their documents.
        """
        activations, targets = validate_training_data(self, X, y, multi_output=True, y_numeric=True)
        Y = targets.astype(np.float64).reshape(len(targets), -1)
        if not np.ptp(Y, axis=0).any():
            raise InvalidValueError(f"`y` must vary, but it is constant (all {Y[0]}).")
        columns = TargetColumns(Y, np.zeros(Y.shape[1], dtype=int))  # one block: one penalty
        alphas, _, _ = self._fit(activations, targets, columns, sample_weight, groups)
        self.alpha_ = float(alphas[0])
        if targets.ndim == 1:
            self.coef_ = self.coef_[0]
            self.intercept_ = self.intercept_[0]
        names = getattr(y, "columns", [getattr(y, "name", None)] * Y.shape[1])
        self._readout_names = [
            name if isinstance(name, str) else f"target_{index}" for index, name in enumerate(names)
        ]
        return self

    def predict(self, X: ArrayLike) -> Float[np.ndarray, "row *target"]:
        """Return the predicted targets, shaped `[row]` or `[row, target]` as they were in `fit`.

        Args:
            X: The activations, of shape `[row, width]`.
        """
        return self._compute_readouts(X)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions, averaged over the targets.

        Args:
            X: The activations, of shape `[row, width]`.
            y: The true targets, of shape `[row]` or `[row, target]`.
            sample_weight: The weight of each row. The default is 1.
        """
        return super().score(X, to_numpy(y), to_numpy(sample_weight))


class FourierProbe(_LinearProbe):
    """A scikit-learn estimator that decodes `cos(2πn/T)` and `sin(2πn/T)` for each period `T`.

    `n` is the value that a row of activations encodes. The cosines and sines are the probe's
    features. It fits a ridge regression to each, and the predictions are its readouts.

    Args:
        periods: The periods, which need not be integers.
        alphas: The positive candidate penalties, among which each period selects one. The default
            is twelve, scaled to the activations.
        cv: The folds that select the penalties, as in `RidgeProbe`.

    Attributes:
        features_: The features. Periods ascend, each cosine precedes its sine, and a constant
            feature (the sine of period 2, on integers) is dropped.
        coef_: The decoding direction of each feature, of shape `[feature, width]`.
        intercept_: The unpenalized intercept of each feature.
        patterns_: The encoding directions, of shape `[feature, width]`, along which activations
            move when a feature changes. In general they differ from `coef_`.
        alpha_: The selected penalty of each period.
        mean_: The mean training activation, of shape `[width]`.
        values_: The distinct training values.
        is_readable_: Whether each period is decoded well enough to be steered. An edit omits the
            other periods.
        set_aside_: The indices of the training rows that were excluded as massive activations,
            which are many times larger than the others.
        provenance_: The location and the prompts of the training rows, where they are known.
        fingerprints_: Random projections of the training rows, by which a study identifies them
            if their prompts are unknown.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> n = np.arange(200) % 50
        >>> circle = np.c_[np.cos(2 * np.pi * n / 10), np.sin(2 * np.pi * n / 10)]
        >>> X = circle @ rng.normal(size=(2, 16)) + 0.1 * rng.normal(size=(200, 16))
        >>> probe = tc.FourierProbe(periods=[10]).fit(X[:150], n[:150])
        >>> round(probe.score(X[150:], n[150:]), 1)
        1.0
        >>> probe.predict(X[162:165])  # period 10 decodes 12, 13 and 14 modulo 10
        array([2., 3., 4.])

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """

    def __init__(
        self,
        periods: Sequence[float] = (2, 5, 10),
        alphas: ArrayLike | None = None,
        cv: Any = None,
    ) -> None:
        self.periods = periods
        self.alphas = alphas
        self.cv = cv

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Select each period's penalty, fit the weights, and return the probe.

        Args:
            X: The activations, of shape `[row, width]`.
            y: The value that each row encodes, such as the sum in its prompt.
            sample_weight: The weight of each row's squared error. The default is 1.
            groups: The group of each row. Penalty selection keeps a group in one fold. For the
                rows of a token table, the default is their documents.
        """
        activations, targets = validate_training_data(self, X, y)
        values = as_values(targets)
        features = PhaseFeatures.from_values(values, self.periods)
        is_massive = find_massive_activations(activations, values)
        if is_massive.any():
            weights = as_weights(1 if sample_weight is None else sample_weight, len(values))
            sample_weight = np.where(is_massive, 0, weights)  # type: ignore[arg-type]
        columns = TargetColumns(features(values), features.period_index)
        sketch = RowSketch.from_rows(activations)
        alphas, design, row_indices = self._fit(
            activations, values, columns, sample_weight, groups, sketch.points
        )
        self.alpha_ = features.split_planes(alphas).max(axis=-1)
        self.features_ = features
        self._readout_names = features.names
        self.mean_ = design.mean
        self.values_ = np.unique(values[row_indices][design.sample_weights > 0])
        # The patterns are the weighted least-squares regression of the activations on Y.
        Y = columns.columns[row_indices]
        centered = Y - np.average(Y, axis=0, weights=design.sample_weights)
        pseudoinverse = np.linalg.pinv(design.apply_sample_weights(centered))
        self.patterns_ = design.sum_weighted_rows(design.apply_sample_weights(pseudoinverse.T).T)
        self.is_readable_ = find_readable_periods(self.patterns_ @ self.coef_.T, features)
        self.fingerprints_ = sketch
        self.set_aside_ = np.flatnonzero(is_massive)
        return self

    def predict(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Return for each row the value whose features are nearest to the readouts.

        The value lies in the training range, and is an integer if the training values were. If
        several values have the same features, the smallest is returned.

        Args:
            X: The activations, of shape `[row, width]`.
        """
        readouts = self._compute_readouts(X)
        return self.features_.decode_values(readouts, self.values_)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the readouts against the true cosines and sines, averaged over periods.

        Unlike the R² of `predict`, it does not count 9 as far from 0 on a circle of 10.

        Args:
            X: The activations, of shape `[row, width]`.
            y: The true value of each row.
            sample_weight: The weight of each row. The default is 1.
        """
        readouts = self._compute_readouts(X)
        values = np.ravel(to_numpy(y))
        weights = as_weights(sample_weight, len(readouts))
        check_finite(values[:, None], "The values")
        return float(self.features_.compute_r2(values, readouts, weights).mean())

    def plot(
        self, X: ArrayLike, y: ArrayLike, period: float, ax: plots.Axes | None = None
    ) -> plots.Axes:
        """Draw one period's readouts as points in a plane, and return the axes.

        Args:
            X: The activations, of shape `[row, width]`.
            y: The true value of each row, whose phase sets the point's color.
            period: The period to draw, which must be one of the fitted periods.
            ax: The axes to draw on. The default is a new figure.
        """
        readouts = self._compute_readouts(X)
        index = self.features_.get_period_index(period)
        plane = self.features_.split_planes(readouts)[:, index]
        period = self.features_.periods[index]
        return plots.plot_circle(plane, np.asarray(to_numpy(y)), period, format_period(period), ax)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # on targets that are linear in X
        return tags


def find_readable_periods(
    response: Float[np.ndarray, "feature feature"], features: PhaseFeatures
) -> Bool[np.ndarray, " period"]:
    """Return a mask of the periods that an edit of bounded norm can set jointly.

    Periods are added greedily, in descending order of their mean response.

    Args:
        response: The change in each readout per unit of each feature's pattern.
        features: The features that index `response`.
    """
    period_index = features.period_index
    mean_responses = np.bincount(period_index, response.diagonal()) / np.bincount(period_index)
    candidate_count = np.sum(mean_responses >= _MIN_RESPONSE)
    is_readable = np.zeros(len(features.periods), dtype=bool)
    for candidate in np.argsort(-mean_responses, kind="stable")[:candidate_count]:
        is_readable[candidate] = True
        feature_mask = is_readable[period_index]
        eigenvalues = np.linalg.eigvals(response[np.ix_(feature_mask, feature_mask)])
        is_readable[candidate] = np.abs(eigenvalues).min() >= _MIN_RESPONSE
    return is_readable
