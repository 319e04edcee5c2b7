"""The device on which `sweep` solves a recording."""

import pytest

import tl_cyclic as tc
from tests.synthetic_data import make_fourier_data
from tl_cyclic.preprocessing import solver_device


class GpuRecording(dict):
    model_device = "cuda:1"


@pytest.mark.parametrize(
    ("mapping_type", "device", "expected"),
    [(GpuRecording, None, "cuda:1"), (GpuRecording, "cpu", None), (dict, None, None)],
)
def test_sweep_defaults_to_device_of_model(mapping_type, device, expected, monkeypatch):
    devices = set()
    monkeypatch.setattr(solver_device, "_MIN_ELEMENT_COUNT", 0)
    monkeypatch.setattr(solver_device, "move_to_device", lambda X, name: devices.add(name) or X)
    X, values, _ = make_fourier_data(n_rows=40, width=8)
    tc.sweep(mapping_type({0: X}), values, [5], n_permutations=0, device=device)
    assert devices == {expected}
