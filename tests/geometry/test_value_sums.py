"""`ValueSums` equals the statistics of the stored rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import ValueSums, assign_folds


@pytest.mark.parametrize("is_continuous", [False, True])
def test_value_sums_equal_direct_statistics_despite_large_float32_offset(is_continuous):
    rng = np.random.default_rng(0)
    X = (1e4 + rng.normal(size=(900, 6))).astype(np.float32)
    original = X.copy()
    y = rng.uniform(0, 9, 900) if is_continuous else rng.integers(0, 9, 900)
    folds = rng.integers(0, 5, 900)
    sums = ValueSums(y, 6, max_values=16)
    for chunk in np.split(np.arange(900), [0, 100, 101, 500]):
        sums.add(X[chunk], y[chunk], folds[chunk])
    assert_array_equal(X, original)
    assert len(sums.values) == (16 if is_continuous else 9)

    rows = X[folds < 2].astype(float)
    codes = np.abs(y[folds < 2, None] - sums.values).argmin(axis=1)
    indicators = np.eye(len(sums.values))[codes]
    for center in (None, np.full(6, 1e4 + 1)):
        moments = sums.compute_moments([0, 1], center)
        centered = rows - (rows.mean(axis=0) if center is None else center)
        assert_array_equal(moments.counts, indicators.sum(axis=0))
        assert_allclose(moments.sums, indicators.T @ centered, atol=1e-7)
        assert_allclose(moments.second_moments, centered.T @ centered, atol=1e-3)
    labels = y[folds == 3] - y.mean()
    assert_allclose([sums.label_sums[3], sums.label_squares[3]], [labels.sum(), labels @ labels])
    assert_allclose(sums.label_products[3], labels @ (X[folds == 3] - sums.reference))


@pytest.mark.parametrize(
    ("X", "y", "folds", "message"),
    [
        ([[0, 0, 0]], [1], [0], "width 2, not 3"),
        ([[0, np.nan]], [1], [0], "NaN"),
        ([[0, 0]], [np.nan], [0], "`y` must be in the range"),
        ([[0, 0]], [4], [0], "0 to 3, not 4"),
        ([[0, 0]], [1], [-1], "from 0 to 4, not -1"),
        ([[0, 0]], [1], [0, 1], "must have shape"),
    ],
)
def test_value_sums_reject_invalid_chunk(X, y, folds, message):
    with pytest.raises(InvalidValueError, match=message):
        ValueSums(range(4), 2).add(X, y, folds)


def test_assign_folds_keeps_groups_whole_and_balances_row_counts():
    groups = np.repeat(list("abcdef"), [10, 10, 5, 5, 5, 5])
    folds = assign_folds(groups, 4)
    assert np.bincount(folds).tolist() == [10] * 4
    assert len(set(zip(groups, folds, strict=True))) == 6
