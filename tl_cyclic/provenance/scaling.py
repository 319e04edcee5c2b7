"""Detect that training data was scaled, centered or normalized, from its statistics alone."""

import numpy as np
from array_api_compat import array_namespace
from jaxtyping import Float
from sklearn.utils import gen_batches

from tl_cyclic.preprocessing import Array, to_numpy

_SAMPLE_SIZE = 12  # of columns for their scales, and of rows for their norms
_COLUMNS_PER_BATCH = _SAMPLE_SIZE  # only the columns that are needed leave the device
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 2**-8  # the largest relative rounding error of bfloat16
_LOW_MANTISSA_BITS = 2**13 - 1  # the bits of a float32 that neither float16 nor bfloat16 has


def detect_scaling(X: Float[Array, "row width"]) -> tuple[bool, float | None]:
    """Return whether the columns of `X` have unit scale, and the largest row norm.

    The norm is None unless the columns are centered or the rows have unit norm.
    """
    columns = _sample_continuous_columns(X)
    if columns.shape[1] < 2:
        return False, None
    with np.errstate(over="ignore"):
        is_half = not (columns.astype(np.float32).view(np.uint32) & _LOW_MANTISSA_BITS).any()
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    is_rescaled = any(_is_unit(scales, tolerance) for scales in _compute_scales(columns))
    is_centered = (np.abs(columns.mean(axis=0)) < tolerance * columns.std(axis=0)).all()
    if is_centered or _is_unit(_compute_row_norms(X[:_SAMPLE_SIZE]), tolerance):
        return is_rescaled, float(_compute_row_norms(X).max())
    return is_rescaled, None


def _sample_continuous_columns(X: Float[Array, "row width"]) -> Float[np.ndarray, "row column"]:
    """Return the first columns that vary, except indicators and signs, which have unit scale."""
    sample = np.empty((len(X), 0))
    for batch in gen_batches(X.shape[1], _COLUMNS_PER_BATCH):
        columns = to_numpy(X[:, batch]).astype(np.float64)
        is_indicator = (columns == np.sign(columns)).all(axis=0)
        sample = np.hstack([sample, columns[:, (np.ptp(columns, axis=0) > 0) & ~is_indicator]])
        if sample.shape[1] >= _SAMPLE_SIZE:
            break
    return sample[:, :_SAMPLE_SIZE]


def _compute_scales(columns: Float[np.ndarray, "row column"]) -> list[np.ndarray]:
    """Return each measure of scale that scikit-learn's scalers, or `torch.std`, set to one."""
    minimum, lower_quartile, upper_quartile, maximum = np.percentile(
        columns, [0, 25, 75, 100], axis=0
    )
    return [
        columns.std(axis=0),
        columns.std(axis=0, ddof=1),
        upper_quartile - lower_quartile,
        maximum - minimum,
        np.maximum(maximum, -minimum),
    ]


def _compute_row_norms(X: Float[Array, "row width"]) -> Float[np.ndarray, " row"]:
    xp = array_namespace(X)
    upcast = xp.astype(X, xp.result_type(X.dtype, xp.float32), copy=False)
    return to_numpy(xp.linalg.vector_norm(upcast, axis=1))


def _is_unit(values: Float[np.ndarray, " value"], tolerance: float) -> bool:
    return bool((np.abs(values - 1) < tolerance).all())
