"""The base class of the estimators that fit a curve in activation space."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from tl_cyclic.provenance import ProvenanceMixin

from .curve import Curve
from .whitening import Directions


class CurveEstimator(ProvenanceMixin, BaseEstimator):
    """A curve of mean activations, and the projection of rows onto it.

    Attributes:
        mean_, axes_, curve_: The activation at the parameter `t` is `mean_ + curve_(t) @ axes_`.
        filters_, whitened_curve_: The coordinates `(x - mean_) @ filters_.T` of the rows at `t`
            have the mean `whitened_curve_(t)` and isotropic noise.
    """

    mean_: Float[np.ndarray, " width"]
    axes_: Directions
    curve_: Curve
    filters_: Directions
    whitened_curve_: Curve

    def _evaluate_curve(self, parameters: ArrayLike) -> Float[np.ndarray, "row width"]:
        return self.mean_ + self.curve_(parameters) @ self.axes_

    def _compute_coordinates(
        self, X: ArrayLike, *, whitened: bool = False
    ) -> Float[np.ndarray, "row axis"]:
        """Validate `X`, and return its centered coordinates along `axes_` or `filters_`."""
        rows = self._validate_input(X)
        directions = self.filters_ if whitened else self.axes_
        return rows @ directions.T - self.mean_ @ directions.T

    def _project_rows(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Return the parameter of the curve's nearest point to each row, after whitening."""
        coordinates = self._compute_coordinates(X, whitened=True)  # first: it checks for a fit
        return self.whitened_curve_.find_nearest_parameters(coordinates)
