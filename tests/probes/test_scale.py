"""The kernel on tensors, in chunks, and in several processes, against itself on whole arrays."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from torch.overrides import TorchFunctionMode

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features, make_fourier_data

wide_and_tall = pytest.mark.parametrize("width", [400, 100], ids=["wide", "tall"])


class TransferMonitor(TorchFunctionMode):
    """A mode that records tensor-to-array transfers, and rejects calls that fail on a GPU."""

    def __init__(self):
        super().__init__()
        self.sizes = []
        self.factorization_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in ("__array__", "__array_wrap__"), "NumPy was handed a tensor"
        if name not in ("asarray", "__getitem__"):
            assert not any(isinstance(arg, np.ndarray) for arg in args), f"{name} got an array"
        self.factorization_count += name == "linalg_eigh"
        if name == "numpy":
            self.sizes.append(args[0].numel())
        return function(*args, **kwargs or {})


@pytest.fixture
def transfer_monitor(monkeypatch):
    """Treat CPU tensors as CUDA ones are treated."""
    monkeypatch.setattr("tl_cyclic.preprocessing.validation.is_cuda_tensor", torch.is_tensor)
    return TransferMonitor()


@wide_and_tall
@pytest.mark.parametrize("groups", [None, np.arange(300) // 10], ids=["rows", "groups"])
def test_sweep_of_tensors_stays_in_torch_and_matches_arrays(transfer_monitor, width, groups):
    X, values, _ = make_fourier_data(width=width)
    options = {"values": values % 20, "periods": range(2, 9), "groups": groups}
    tensor = torch.tensor(X, requires_grad=True)
    with transfer_monitor:
        table = tc.sweep(tensor, **options).table
    assert transfer_monitor.factorization_count == 5
    assert max(transfer_monitor.sizes) < min(X.shape) ** 2 / 2
    assert_frame_equal(table, tc.sweep(X, **options).table, atol=1e-8)
    assert (tensor.detach().numpy() == X).all()


@wide_and_tall
@pytest.mark.parametrize("probe_class", [tc.RidgeProbe, tc.FourierProbe])
def test_probe_fit_of_tensors_stays_in_torch_and_matches_arrays(
    transfer_monitor, width, probe_class
):
    X, values, _ = make_fourier_data(width=width)
    tensor = torch.tensor(X)
    weights = np.random.default_rng(0).random(len(X))
    with transfer_monitor:
        probe = probe_class().fit(tensor, values, weights)
    assert transfer_monitor.factorization_count == 1
    assert max(transfer_monitor.sizes) < min(X.shape) ** 2 / 2
    expected = probe_class().fit(X, values, weights)
    for name in {"coef_", "intercept_", "alpha_", "patterns_"} & set(vars(expected)):
        assert_allclose(getattr(probe, name), getattr(expected, name), rtol=1e-6, atol=1e-8)


def test_sweep_validates_device_and_gives_the_same_table():
    X, values, _ = make_fourier_data()
    assert_frame_equal(tc.sweep(X, values, device="cpu").table, tc.sweep(X, values).table)
    with pytest.raises(ValueError, match="cannot go to the device 'abacus'"):
        tc.sweep(X, values, device="abacus")


@pytest.mark.parametrize("width", [150, 12], ids=["wide", "tall"])
def test_sweep_in_small_chunks_equals_nested_cross_validation(monkeypatch, width):
    monkeypatch.setattr("tl_cyclic.probes.ridge._CHUNK_ROWS", 17)
    monkeypatch.setattr("tl_cyclic.probes.factorization.CHUNK_ELEMENTS", 9000)
    X, values, _ = make_fourier_data(n_rows=100, width=width, noise=3)
    folds = KFold(4, shuffle=True, random_state=1)
    alphas = np.geomspace(0.01, 1e4, 9)
    r2 = tc.sweep(X, values, range(2, 151), cv=folds, alphas=alphas, n_permutations=0).r2.loc[0]
    for period in (2, 5, 13, 77, 150):
        Y = compute_circle_features(values, [period])
        expected = r2_score(Y, cross_val_predict(RidgeCV(alphas), X, Y, cv=folds))
        assert r2[period] == pytest.approx(expected, abs=1e-9)


def test_sweep_in_parallel_gives_the_same_table():
    layers = {layer: make_fourier_data(noise=layer)[0] for layer in (3, 1, 2)}
    values = pd.DataFrame({"total": make_fourier_data()[1], "other": np.arange(300) % 23})
    expected = tc.sweep(layers, values, range(2, 12)).table
    assert_frame_equal(tc.sweep(layers, values, range(2, 12), n_jobs=2).table, expected)
    with parallel_config("threading", n_jobs=3):
        assert_frame_equal(tc.sweep(layers, values, range(2, 12)).table, expected)


def test_sweep_peak_memory_is_near_one_copy_of_a_tall_layer():
    X, values, _ = make_fourier_data(n_rows=20_000, width=300)
    tracemalloc.start()
    tc.sweep(X, values % 20, [2, 5, 10], n_permutations=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.6 * X.nbytes


def test_sweep_peak_memory_is_bounded_for_many_distinct_values():
    X = np.random.default_rng(0).standard_normal((20_000, 128), dtype=np.float32)
    tracemalloc.start()
    tc.sweep(X, np.arange(len(X)) % 500, range(2, 12), n_permutations=99)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * X.nbytes
