"""Validate the inputs of probes, and convert them to NumPy arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data
lazy from array_api_compat import torch as torch_arrays

from tl_cyclic.errors import InvalidTypeError, InvalidValueError

type Array = Any  # a NumPy array, or a torch tensor on its device

_ARRAY_CHECKS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


def to_numpy(array: Any) -> Any:
    """Convert a tensor or a list of tensors to a NumPy array, and return other values unchanged."""
    torch = sys.modules.get("torch")  # a tensor can exist only if torch is imported
    if torch and isinstance(array, list) and array and isinstance(array[0], torch.Tensor):
        array = torch.stack(array)
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)


def is_cuda_tensor(array: Any) -> bool:
    """Return whether `array` is a CUDA tensor, the only kind that is solved on its device.

    On a CPU, NumPy's linear algebra is faster than torch's. Apple's GPUs have no float64.
    """
    return getattr(array, "is_cuda", False) is True


def move_to_device(X: Float[Array, "row width"], device: str | None) -> Float[Array, "row width"]:
    """Move `X` to `device`. The result is a NumPy array unless `device` is a CUDA device."""
    if device is None:
        return X
    try:
        moved = torch_arrays.asarray(X, device=device)  # type: ignore[arg-type]
    except (RuntimeError, AssertionError) as error:
        raise InvalidValueError(
            f"The activations cannot go to the device {device!r}: {error}"
        ) from error
    return moved if is_cuda_tensor(moved) else to_numpy(moved)


def check_finite(X: Float[Array, "row width"], name: str = "The activations") -> None:
    """Raise `InvalidValueError` if `X` contains NaN or infinity."""
    xp = array_namespace(X)
    chunk_size = max(2**20 // max(X.shape[1], 1), 1)  # in rows; it bounds the mask's memory
    starts = range(0, max(len(X), 1), chunk_size)
    is_finite = [xp.isfinite(X[start : start + chunk_size]).all(1) for start in starts]
    invalid_indices = np.flatnonzero(~to_numpy(xp.concat(is_finite)))
    if invalid_indices.size:
        raise InvalidValueError(
            f"{name} hold NaN or infinity in {invalid_indices.size} of {len(X)} rows, first in "
            f"row {invalid_indices[0]}."
        )


def validate_training_data(
    estimator: BaseEstimator, X: ArrayLike, y: ArrayLike, **checks: bool
) -> tuple[Float[Array, "row width"], np.ndarray]:
    """Validate the arguments of `fit`. A CUDA tensor `X` stays on its device."""
    if isinstance(X, Mapping) and not issparse(X):
        raise InvalidTypeError(
            f"`X` must be the rows of one layer, not the mapping {type(X).__name__}: pass "
            "activations[layer]."
        )
    tensor: Array = X if is_cuda_tensor(X) else None
    # For a CUDA tensor, scikit-learn checks the shape of a placeholder that allocates no memory.
    array = to_numpy(X) if tensor is None else np.broadcast_to(0.0, tensor.shape)
    activations, targets = validate_data(
        estimator, array, to_numpy(y), ensure_min_samples=2, **_ARRAY_CHECKS, **checks
    )
    if tensor is not None:
        activations = tensor.detach()
    check_finite(activations)
    return activations, targets


def validate_prediction_data(
    estimator: BaseEstimator, X: ArrayLike
) -> Float[np.ndarray, "row width"]:
    """Validate `X` against a fitted estimator, and convert it to a NumPy array."""
    check_is_fitted(estimator)
    activations = validate_data(estimator, to_numpy(X), reset=False, **_ARRAY_CHECKS)
    check_finite(activations)
    return activations


def check_feature_names(estimator: BaseEstimator, input_features: ArrayLike | None) -> None:
    """Validate `input_features`, with the messages that scikit-learn's estimator checks expect."""
    check_is_fitted(estimator)
    if input_features is None:
        return
    names = np.asarray(input_features, dtype=object)
    if not np.array_equal(names, getattr(estimator, "feature_names_in_", names)):
        raise InvalidValueError("input_features is not equal to feature_names_in_.")
    if len(names) != estimator.n_features_in_:
        raise InvalidValueError(
            f"input_features should have length equal to number of features "
            f"({estimator.n_features_in_}), got {len(names)}."
        )


def as_activations(
    array: Any, n_rows: int, name: str = "The activations", *, keep_on_device: bool = False
) -> Float[Array, "row width"]:
    """Validate a finite `[n_rows, width]` array. `keep_on_device` leaves a CUDA tensor as one."""
    X = array.detach() if keep_on_device and is_cuda_tensor(array) else np.asarray(to_numpy(array))
    if X.ndim != 2 or len(X) != n_rows:
        raise InvalidValueError(
            f"{name} have shape {tuple(X.shape)}, but {n_rows} values need [{n_rows}, width]."
        )
    check_finite(X, name)
    return X


def as_values(values: ArrayLike) -> Float[np.ndarray, " row"]:
    """Validate the target values: one finite number for each row, not all equal."""
    try:
        array = np.asarray(to_numpy(values), dtype=np.float64)
    except ValueError as error:
        raise InvalidValueError(
            f"The values must be numbers, such as a task's totals: {error}."
        ) from None
    if array.ndim != 1 or not array.size:
        raise InvalidValueError(
            f"The values must be one number per row, not of shape {array.shape}."
        )
    check_finite(array[:, None], "The values")
    if np.ptp(array) == 0:
        raise InvalidValueError(f"The values must vary, but they are constant (all {array[0]:g}).")
    return array


def as_alphas(alphas: ArrayLike | None) -> Float[np.ndarray, " alpha"] | None:
    """Validate the candidate ridge penalties, and flatten them."""
    if alphas is None:
        return None
    candidates = np.ravel(np.asarray(alphas, dtype=np.float64))
    if not candidates.size or not (np.isfinite(candidates) & (candidates > 0)).all():
        raise InvalidValueError(f"`alphas` must be one or more positive numbers, not {alphas!r}.")
    return candidates


def as_weights(weights: ArrayLike | None, n_rows: int) -> Float[np.ndarray, " row"] | None:
    """Validate `sample_weight`, and broadcast it to `n_rows`."""
    if weights is None:
        return None
    array = np.asarray(to_numpy(weights), dtype=np.float64)
    if array.shape not in ((), (n_rows,)):
        raise InvalidValueError(
            f"sample_weight has shape {array.shape}, but there are {n_rows} rows."
        )
    if not (np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise InvalidValueError(
            "sample_weight must be finite, never negative, and not all zero, but it ranges from "
            f"{array.min():g} to {array.max():g}."
        )
    return np.broadcast_to(array, n_rows).copy()


def as_groups(groups: ArrayLike, n_rows: int) -> Int[np.ndarray, " row"]:
    """Validate one group label for each row, and encode the labels as integers from 0."""
    labels = np.asarray(to_numpy(groups))
    if labels.shape != (n_rows,):
        raise InvalidValueError(
            f"groups has shape {labels.shape}, but {n_rows} rows need a label each."
        )
    return pd.factorize(labels, use_na_sentinel=False)[0]
