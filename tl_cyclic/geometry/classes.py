"""Order the labels of a manifold, and encode them as indices."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets

from tl_cyclic.errors import InvalidValueError

from .centroids import Codes

MAX_LABELS = 2_000


def encode_labels(
    y: np.ndarray, labels: Sequence | None, period: int | None, closed: bool
) -> tuple[np.ndarray, Codes]:
    """Return the classes in order, and each row's index among them. Every class must have a row."""
    check_classification_targets(y.repeat(2))  # repeated, or one row per label would warn
    classes = _resolve_classes(y, labels, period)
    codes = get_label_indices(y, classes)
    if not closed:  # a range's first label has no predecessor, so it may be no answer
        classes = classes[codes.min() : codes.max() + 1]
        codes = codes - codes.min()
        _check_class_count(len(classes))
    missing_codes = np.setdiff1d(range(len(classes)), codes)
    if missing_codes.size:
        raise InvalidValueError(
            f"No row has the label {classes.tolist()[missing_codes[0]]!r}, so it has no "
            "centroid. y must contain every label."
        )
    return classes, codes


def _resolve_classes(y: np.ndarray, labels: Sequence | None, period: int | None) -> np.ndarray:
    """Return the labels in order, from `labels`, or else from `period` and the range of `y`."""
    if labels is not None:
        class_count = len(labels) if period is None else period
        _check_class_count(class_count)
        if not len(set(labels)) == len(labels) == class_count:
            raise InvalidValueError(
                f"labels must list {class_count} distinct labels; got {list(labels)}."
            )
        return np.array(labels)
    if not all(isinstance(value, int | float) for value in y.tolist()):
        raise InvalidValueError(
            f"y has non-numeric labels (dtype {y.dtype}), which have no order. "
            "Pass labels=[...] as well."
        )
    span = int(y.max()) - int(y.min()) + 1
    class_count = span if period is None else period
    _check_class_count(class_count)
    is_zero_based = span > class_count or 0 <= y.min() <= y.max() < class_count
    return np.arange(class_count) + (0 if is_zero_based else int(y.min()))


def _check_class_count(class_count: object) -> None:
    if not isinstance(class_count, Integral) or not 3 <= int(class_count) <= MAX_LABELS:
        raise InvalidValueError(
            f"A manifold needs from 3 to {MAX_LABELS:,} labels (classes), not {class_count}."
        )


def get_label_indices(labels: np.ndarray, classes: np.ndarray) -> Codes:
    """Return the index of each label in `classes`, and raise for an unknown label."""
    indices = pd.Index(classes).get_indexer(labels)
    if (indices < 0).any():
        first, last = classes[[0, -1]].tolist()
        raise InvalidValueError(
            f"{labels.tolist()[indices.argmin()]!r} is not one of the manifold's {len(classes)} "
            f"labels, {first!r} to {last!r}."
        )
    return indices
