"""Fold the affine steps of a pipeline into its final probe or manifold."""

from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array
from jaxtyping import Float
from scipy import sparse
from scipy.linalg import orth
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.geometry import Curve, CurveProbe, CyclicManifold
from tl_cyclic.preprocessing import RowSketch, to_numpy
from tl_cyclic.probes import FourierProbe
from tl_cyclic.provenance import Provenance

Points = Float[np.ndarray, "row width"]

_BATCH_SIZE = 512  # rows of the identity matrix that a step transforms at a time
_RELATIVE_TOLERANCE = 1e-4


def resolve_estimator[Fitted: FourierProbe | CurveProbe | CyclicManifold](
    estimator: Any, expected_type: type[Fitted] | tuple[type[Fitted], ...]
) -> Fitted:
    """Return a copy of a fitted estimator that takes raw activations.

    Args:
        estimator: An `expected_type`, a pipeline that ends in one, or a search over either.
        expected_type: The accepted class or classes of the final estimator.
    """
    *steps, final_step = _flatten_steps(estimator)
    if not isinstance(final_step, expected_type):
        classes = expected_type if isinstance(expected_type, tuple) else [expected_type]
        names = " or ".join(cls.__name__ for cls in classes)
        raise InvalidTypeError(
            f"Expected a {names}, or a pipeline ending in one; not {type(final_step).__name__}."
        )
    check_is_fitted(final_step, "provenance_")
    encoder = steps.pop(0) if steps and hasattr(steps[0], "get_location") else None
    fitted = copy(final_step)
    with config_context(array_api_dispatch=False):
        for step in reversed(steps):
            _fold_step(_AffineStep(step), fitted)
    if steps:
        sketch = fitted.fingerprints_
        provenance = Provenance.from_projections(sketch) if sketch else Provenance()
        if not provenance.locations:
            provenance = Provenance(
                (encoder.get_location(),) if encoder else fitted.provenance_.locations
            )
        fitted.provenance_ = provenance
    return fitted


def _flatten_steps(estimator: Any) -> list[Any]:
    """List the steps of nested pipelines and searches, without the passthrough steps."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(estimator, Pipeline):
        return [estimator]
    active_steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
    return [leaf for step in active_steps for leaf in _flatten_steps(step)]


def _copy_to_numpy(value: Any) -> Any:
    """Copy a scikit-learn step, converting tensors that it fitted under `array_api_dispatch`."""
    if is_torch_array(value):
        return to_numpy(value)
    if type(value) in (list, tuple):
        return type(value)(map(_copy_to_numpy, value))
    if not (isinstance(value, BaseEstimator) and type(value).__module__.startswith("sklearn.")):
        return value  # a custom step may compute with torch, and converts its own input
    estimator = copy(value)
    vars(estimator).update({name: _copy_to_numpy(item) for name, item in vars(value).items()})
    return estimator


class _AffineStep:
    """A fitted step as `z = x·matrix + shift`, measured on zero and on the unit vectors."""

    def __init__(self, step: Any) -> None:
        check_is_fitted(step)
        self.step = _copy_to_numpy(step)
        self.width = step.n_features_in_
        self.shift = self._transform(np.zeros((1, self.width)))[0]
        identity_batches = (
            np.eye(min(_BATCH_SIZE, self.width - start), self.width, k=start)
            for start in range(0, self.width, _BATCH_SIZE)
        )
        self.matrix = sparse.vstack(
            [sparse.csr_array(self._transform(batch) - self.shift) for batch in identity_batches]
        )
        test_rows = np.random.default_rng(0).standard_normal((3, self.width))
        test_rows *= [[0.1], [10], [1000]]
        if not _is_close(self._transform(test_rows), test_rows @ self.matrix + self.shift):
            raise InvalidValueError(
                f"The pipeline's {type(step).__name__} is not linear, so a direction in its "
                "output corresponds to no fixed direction in the model's activations. Fit "
                "without that step."
            )

    def _transform(self, X: Points) -> Points:
        """Transform a copy of `X`, because a step with `copy=False` overwrites its input."""
        names = getattr(self.step, "feature_names_in_", None)
        rows = X.copy() if names is None else pd.DataFrame(X, columns=names, copy=True)
        return np.asarray(self.step.transform(rows), dtype=np.float64)

    def invert(self, Z: Points) -> Points:
        """Return a preimage of `Z`. `inverse_transform` is preferred: it gives the likeliest."""
        if hasattr(self.step, "inverse_transform"):
            X = np.asarray(self.step.inverse_transform(Z.copy()), dtype=np.float64)
            if X.shape[1] == self.width and _is_close(self._transform(X), Z):
                return X
        return np.linalg.lstsq(self.matrix.toarray().T, (Z - self.shift).T, rcond=None)[0].T

    def invert_directions(self, directions: Points, origin: Float[np.ndarray, " width"]) -> Points:
        """Return the input directions that move the output from `origin` along `directions`."""
        endpoints = self.invert(np.vstack([origin, origin + directions]))
        return endpoints[1:] - endpoints[0]


def _is_close(actual: Points, expected: Points) -> bool:
    errors = np.linalg.norm(actual - expected, axis=1)
    norms = np.linalg.norm(expected, axis=1)
    return bool((errors <= _RELATIVE_TOLERANCE * norms + 1e-9).all())


def _fold_step(step: _AffineStep, fitted: FourierProbe | CurveProbe | CyclicManifold) -> None:
    """Make `fitted` take the input of `step`. Its arrays are replaced, never mutated."""
    if isinstance(fitted, FourierProbe):
        fitted.intercept_ = fitted.intercept_ + fitted.coef_ @ step.shift
        fitted.coef_ = (step.matrix @ fitted.coef_.T).T
        fitted.patterns_ = step.invert_directions(fitted.patterns_, fitted.mean_)
        fitted.mean_ = step.invert(fitted.mean_[None])[0]
    elif isinstance(fitted, CurveProbe):
        axes, triangle = np.linalg.qr(step.invert_directions(fitted.axes_, fitted.mean_).T)
        fitted.axes_ = axes.T
        fitted.curve_ = Curve(fitted.curve_.points @ triangle.T, fitted.curve_.closed)
        fitted.filters_ = (step.matrix @ fitted.filters_.T).T
        fitted.mean_ = step.invert(fitted.mean_[None])[0]
    else:
        components = fitted.components_
        output_width = len(fitted.mean_)
        if components is None and output_width < step.width:
            components = np.eye(output_width)  # edits preserve the subspace that the step drops
        if components is not None:
            fitted.components_ = orth(step.invert_directions(components, fitted.mean_).T).T
        fitted.set_centroids(step.invert(fitted.centroids_), (step.matrix @ fitted.filters_.T).T)
    sketch = fitted.fingerprints_
    if sketch:
        fitted.fingerprints_ = RowSketch(
            step.matrix @ sketch.directions, sketch.points - step.shift @ sketch.directions
        )
    fitted.n_features_in_ = step.width
    if hasattr(fitted, "feature_names_in_"):
        del fitted.feature_names_in_
