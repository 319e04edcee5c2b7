"""An estimator that fits a spline through the centroids of a cycle's labels."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.utils.validation import check_is_fitted

from tl_cyclic import plots
from tl_cyclic.errors import InvalidTypeError, InvalidValueError, ProvenanceError
from tl_cyclic.preprocessing import (
    RowSketch,
    check_feature_names,
    find_duplicate_groups,
    get_unique_indices,
    to_numpy,
    validate_training_data,
)
from tl_cyclic.probes import compute_principal_components
from tl_cyclic.provenance import Provenance

from .centroids import (
    Centroids,
    Codes,
    Rows,
    check_centroids_distinct,
    encode_groups,
    estimate_centroid_error,
    find_excluded_rows,
    fit_centroids,
    fit_components,
)
from .classes import encode_labels, get_label_indices
from .curve import Curve
from .curve_estimator import CurveEstimator
from .order_statistics import evaluate_order
from .shape import compare_shapes, describe_basis_mismatch, measure_shape
from .verdict import OrderVerdict, classify_order
from .whitening import Directions, fit_filters

_MIN_HARMONIC_SNR = 4  # a harmonic's power over that of the centroids' sampling error
_PLOT_POINTS_PER_LABEL = 40


class CyclicManifold(ClassifierMixin, TransformerMixin, CurveEstimator):
    """A periodic cubic spline through each label's mean activation, in the cycle's order.

    It is a scikit-learn classifier and transformer. A spline can interpolate any points, so call
    `verdict` to test whether the labels lie on a ring.

    Args:
        period: The number of labels, when they are consecutive integers such as 0 to 6. The
            default is the number that `y` spans.
        labels: The labels in order, such as `cycle.labels`. Required for string labels.
        n_components: The number of principal components of the centroids in which the curve is
            fitted, so that edits preserve the rest of each vector. Beyond the centroids' rank, the
            rows' remaining principal components are added. The default is the full space.
        closed: Whether the last label is adjacent to the first. If False, labels at either end
            are dropped when no row has them.

    Attributes:
        classes_: The labels in order. Label `i` is at the angle `2πi/period`.
        centroids_: The mean activations that the curve interpolates, `[label, width]`.
        mean_: The mean of the centroids, `[width]`.
        axes_: The centroids' principal axes, `[axis, width]`. The first two span the ring's plane.
        curve_: The spline, in coordinates along `axes_`.
        filters_: The directions along which a row's angle is read, `[axis, width]`. They discount
            the variation within a label, such as that between templates.
        harmonics_: The multiples of the angle at which the curve varies beyond sampling error.
        components_: The principal components, `[component, width]`, or None if `n_components` is
            None.
        set_aside_: The training rows that were excluded for a massive activation, as in
            `FourierProbe`. A label that has only such rows keeps them.
        provenance_, fingerprints_: The identity of the training rows, as in `FourierProbe`.

    Example:
        >>> days = np.arange(70) % 7
        >>> X = np.column_stack([np.cos(2 * np.pi * days / 7), np.sin(2 * np.pi * days / 7)])
        >>> ring = tc.CyclicManifold(period=7).fit(X, days)
        >>> ring.predict(X[:3]).tolist(), ring.verdict()
        ([0, 1, 2], 'ring')

    References:
        Wurgaft et al. 2026, on manifold steering (arXiv 2605.05115).
    """

    def __init__(
        self,
        period: int | None = None,
        *,
        labels: Sequence | None = None,
        n_components: int | None = None,
        closed: bool = True,
    ) -> None:
        self.period = period
        self.labels = labels
        self.n_components = n_components
        self.closed = closed

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the curve, and return the manifold. Every label counts equally.

        Args:
            X: The activations, `[row, width]`.
            y: The label of each row.
            groups: The nuisance factors, such as the template or the day in the prompt, in one or
                more columns with a value for each row. The centroids are then those of a sample
                that is balanced over the groups.
        """
        return self._fit(X, y, groups, exclude_massive=True)

    def _fit(
        self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None, *, exclude_massive: bool
    ) -> Self:
        """Fit the curve. `exclude_massive` is False if the caller has excluded rows already."""
        X, y = validate_training_data(self, to_numpy(X), y)
        classes, codes = encode_labels(y, self.labels, self.period, self.closed)
        provenance = Provenance.from_activations(X)
        fingerprints = RowSketch.from_rows(X)
        group_codes = encode_groups(groups, len(X))
        copy_ids = find_duplicate_groups([fingerprints.points], codes)
        is_excluded = np.zeros(len(X), dtype=bool)
        if exclude_massive:
            is_excluded = find_excluded_rows(X, codes, copy_ids)
        if is_excluded.any():
            X, codes, group_codes, copy_ids = (
                array[~is_excluded] for array in (X, codes, group_codes, copy_ids)
            )
        centroids, residual_variance = fit_centroids(X, codes, group_codes)
        distinct_rows = get_unique_indices(copy_ids)
        error = estimate_centroid_error(residual_variance, codes[distinct_rows])
        mean = centroids.mean(axis=0)
        components = self._fit_components(X, codes, centroids)
        centered = centroids - mean
        if components is not None:
            centered = centered @ components.T @ components
        check_centroids_distinct(centered, classes, np.linalg.norm(centroids, axis=1).max())

        self.classes_ = classes
        self.components_ = components
        self.provenance_ = provenance
        self.fingerprints_ = fingerprints
        self.set_aside_ = np.flatnonzero(is_excluded)
        self.set_centroids(mean + centered)
        self.filters_ = self._fit_filters(X[distinct_rows] - centroids[codes[distinct_rows]])
        power = np.square(np.abs(np.fft.rfft(self.curve_.points, axis=0, norm="ortho"))).sum(axis=1)
        self.harmonics_ = np.union1d(1, 1 + np.flatnonzero(power[1:] > _MIN_HARMONIC_SNR * error))
        return self

    def set_centroids(self, centroids: Centroids, filters: Directions | None = None) -> None:
        """Refit the curve through `centroids`, in place. `filters` defaults to the new `axes_`."""
        self.centroids_ = centroids
        self.mean_ = centroids.mean(axis=0)
        self.axes_ = compute_principal_components(centroids)[0]
        self.curve_ = Curve((centroids - self.mean_) @ self.axes_.T, self.closed)
        self.filters_ = self.axes_ if filters is None else filters

    @property
    def whitened_curve_(self) -> Curve:  # type: ignore[override]
        """The spline, in coordinates along `filters_`."""
        return Curve((self.centroids_ - self.mean_) @ self.filters_.T, self.curve_.closed)

    def transform(self, X: ArrayLike) -> Float[np.ndarray, "row 1"]:
        """Return the angle, from 0 to 2π, of the curve's nearest point to each row of `X`.

        The distance is the Mahalanobis distance under the shrunk within-label covariance.
        """
        return self._project_rows(X)[:, None] * 2 * np.pi / len(self.classes_)

    def inverse_transform(self, X: ArrayLike) -> Float[np.ndarray, "row width"]:
        """Return the activation on the curve at each angle in `X`, which is in radians."""
        check_is_fitted(self)
        parameters = np.ravel(to_numpy(X)).astype(float) * len(self.classes_) / (2 * np.pi)
        return self._evaluate_curve(parameters)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return, for each row of `X`, the label that is nearest to the row's angle."""
        indices = self._project_rows(X).round().astype(int)
        return self.classes_[indices % len(self.classes_)]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict(X)` against `y`, weighted by any `sample_weight`."""
        return super().score(X, to_numpy(y), to_numpy(sample_weight))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the name of the one column that `transform` gives, which is "angle"."""
        check_feature_names(self, input_features)
        return np.array(["angle"], dtype=object)

    def get_curve_parameter(self, labels: ArrayLike) -> Float[np.ndarray, "*label"]:
        """Return each label's curve parameter: 0 for the first label, 1 for the next, and so on.

        If the manifold was fitted on numbers, `labels` may be fractional, such as 2.5.
        """
        values = np.asarray(to_numpy(labels))
        if self.labels is not None:
            indices = get_label_indices(values.ravel(), self.classes_)
            return indices.reshape(values.shape).astype(float)
        if values.dtype.kind not in "iuf":
            raise InvalidValueError(
                "labels must be numeric, because the manifold was fitted on numbers; "
                f"got {labels!r:.40}."
            )
        return values.astype(float) - self.classes_[0]

    def verdict(self, seed: int = 0) -> OrderVerdict:
        """Test whether the labels, in this order, lie on a ring or a line.

        The verdict is "ring", "line", "multidimensional", "unordered" or "unclear", and its
        `reason` explains it. The test is valid only for an order that was not selected on these
        activations; `find_order` has a test that is corrected for the search.

        Args:
            seed: The seed of the permutation test.
        """
        check_is_fitted(self)
        return classify_order(evaluate_order(self.curve_.points, seed), self.classes_.tolist())

    def shape(self, seed: int = 0) -> pd.Series:
        """Measure how regular the ring is, and how well its order fits.

        Args:
            seed: The seed of the permutation test.

        Returns:
            A series of measures. `circularity` is the correlation of the centered centroids'
            cosines with those of a regular ring. `smallest_gap` is the minimum distance between
            neighbors, relative to a regular polygon of the same radius. `gap_variation` is the
            coefficient of variation of those distances. `ring_fit`, `line_fit`, `cluster_fit` and
            `lattice_fit` are each shape's R² on the ranks of the distances between labels.
            `order_p_value` is the p-value of a ring or a line, as in `verdict`.
        """
        check_is_fitted(self)
        points = self.curve_.points
        return measure_shape(points, self.closed, evaluate_order(points, seed))

    def compare(self, other: CyclicManifold) -> pd.Series:
        """Measure how another manifold differs from this one, for example after an ablation.

        Args:
            other: A manifold with the same labels.

        Returns:
            A series of measures. `radius` is the other's size over this one's, and
            `radius_in_plane` is that ratio within this one's plane. In that plane, `turn` is the
            other's rotation toward later labels in degrees, and `is_mirrored` is whether its
            orientation is reversed. `shape` is the correlation of the two manifolds' distances
            between labels. If the two have no common basis, because their widths, models or sites
            differ, there are only `radius` and `shape`; `compare_manifolds` adds a test.
        """
        plane = None if self._describe_basis_mismatch(other) else self.axes_[:2]
        unmatched_labels = set(self.classes_.tolist()) ^ set(other.classes_.tolist())
        if unmatched_labels:
            raise InvalidValueError(
                "other must have the same labels as this manifold. "
                f"Only one of the manifolds has the label {unmatched_labels.pop()!r}."
            )
        indices = get_label_indices(self.classes_, other.classes_)
        return compare_shapes(
            self.centroids_ - self.mean_, other.centroids_[indices] - other.mean_, plane
        )

    def cosines(self, other: CyclicManifold | None = None) -> pd.DataFrame:
        """Return a table of the cosine similarities between centered centroids.

        Args:
            other: The manifold whose labels are the columns; this one's are the rows. The default
                is this manifold. It must have the same basis, as in `compare`.
        """
        other = self if other is None else other
        cosines = cosine_similarity(*self._center_centroids(other))
        return pd.DataFrame(cosines, self.classes_, other.classes_)

    def plot(
        self,
        X: ArrayLike | None = None,
        y: ArrayLike | None = None,
        ax: plots.Axes | None = None,
        *,
        paths: Mapping[str, ArrayLike] | None = None,
        beside: Mapping[str, CyclicManifold] | None = None,
    ) -> plots.Axes:
        """Draw the ring in its principal plane, and return the axes.

        Args:
            X: The activations to draw as points, `[row, width]`.
            y: The labels that color the points. The default is the nearest point on the curve.
            ax: The axes to draw on. The default is a new figure.
            paths: Paths of activations to draw as lines, `[step, width]`, by name.
            beside: Other manifolds to draw in the same plane and with the same center, by name.
                They must have the same basis, as in `compare`.
        """
        check_is_fitted(self)
        rows = np.empty((0, len(self.axes_))) if X is None else self._compute_coordinates(X)
        parameters = np.empty(0)
        if X is not None:
            parameters = self._project_rows(X) if y is None else self.get_curve_parameter(y)
        lines = {name: self._compute_coordinates(path) for name, path in (paths or {}).items()}
        others = {name: self._build_outline(other) for name, other in (beside or {}).items()}
        return plots.plot_ring(self._build_outline(self), rows, parameters, lines, others, ax)

    def plot_cosines(
        self, other: CyclicManifold | None = None, ax: plots.Axes | None = None
    ) -> plots.Axes:
        """Draw `cosines(other)` as a heatmap, on `ax` or on a new figure."""
        return plots.plot_cosines(self.cosines(other), ax)

    def _describe_basis_mismatch(self, other: CyclicManifold) -> str | None:
        """Return why the coordinates of `other` are unrelated to this manifold's, or None."""
        if not isinstance(other, CyclicManifold):
            raise InvalidTypeError(f"`other` must be a CyclicManifold, not {type(other).__name__}.")
        check_is_fitted(self)
        check_is_fitted(other)
        if len(self.mean_) != len(other.mean_):
            return f"they have the widths {len(self.mean_)} and {len(other.mean_)}"
        return describe_basis_mismatch(self.provenance_, other.provenance_)

    def _center_centroids(self, other: CyclicManifold) -> tuple[Centroids, Centroids]:
        """Return both manifolds' centered centroids, and raise unless they have the same basis."""
        mismatch = self._describe_basis_mismatch(other)
        if mismatch:
            raise ProvenanceError(
                f"The manifolds must have the same width and basis, but {mismatch}. Use "
                "`tc.compare_manifolds`, which needs no common basis."
            )
        return self.centroids_ - self.mean_, other.centroids_ - other.mean_

    def _build_outline(self, manifold: CyclicManifold) -> plots.Outline:
        """Project the centroids and the curve of `manifold` onto this manifold's axes."""
        label_count = len(manifold.classes_)
        centroids = self._center_centroids(manifold)[1] @ self.axes_.T
        parameters = np.linspace(0, label_count, _PLOT_POINTS_PER_LABEL * label_count + 1)
        curve = manifold.curve_(parameters) @ (manifold.axes_ @ self.axes_[:2].T)
        return plots.Outline(centroids, manifold.classes_, curve)

    def _fit_filters(self, residuals: Rows) -> Directions:
        """Return `filters_` for the distinct rows' `residuals`, within any `components_`."""
        degrees_of_freedom = len(residuals) - len(self.classes_)
        basis = self.components_
        if basis is None:
            return fit_filters(self.axes_, residuals, degrees_of_freedom)
        return fit_filters(self.axes_ @ basis.T, residuals @ basis.T, degrees_of_freedom) @ basis

    def _fit_components(
        self, X: Rows, codes: Codes, centroids: Centroids
    ) -> Float[np.ndarray, "component width"] | None:
        """Validate `n_components`, and return the components, or None for the full space."""
        if self.n_components is None:
            return None
        if not isinstance(self.n_components, Integral) or self.n_components < 1:
            raise InvalidValueError(
                f"n_components must be a positive int, not {self.n_components!r}."
            )
        return fit_components(X, codes, centroids, int(self.n_components))
