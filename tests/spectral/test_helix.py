"""A helix of many periods, against least squares on all the rows, refitted for each period."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tl_cyclic as tc
from tests.synthetic_data import make_fourier_data


@pytest.mark.parametrize("shape", [(300, 20), (60, 90)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("periods", "step"),
    [(range(2, 1000), 83), (100 / np.arange(1, 71), 1), ([10, 3, 1.5, 2, 7], 1), ([], 1)],
    ids=["998 whole periods", "more harmonics than fit", "an alias", "only the trend"],
)
def test_helix_rows_equal_least_squares_fits(shape, periods, step):
    X, values, _ = make_fourier_data(n_rows=shape[0], width=shape[1], noise=1)
    values = values % 100
    table = tc.helix(X, values, periods).table
    assert len(table) == len(periods) + 1

    X = X - X.mean(axis=0)
    periods = np.array(periods)
    angles = 2 * np.pi * (values[:, None] % periods) / periods
    variances = np.linalg.svd(X, compute_uv=False) ** 2
    for n in {*range(0, len(periods), step), len(periods)}:
        parts = np.c_[values / values.std(), np.cos(angles[:, :n]), np.sin(angles[:, :n])]
        parts -= parts.mean(axis=0)
        weights, _, rank, _ = np.linalg.lstsq(parts, X, rcond=1e-9)
        squares = np.array([np.square(parts @ weights).sum(), variances[:rank].sum()])
        assert table["dimensions"][n] == rank
        actual = [table["explained"][n], table["principal"][n]]
        assert_allclose(actual, squares / variances.sum(), atol=1e-7)
