"""Detection of reduced matmul precision, under both of torch's APIs."""

from types import SimpleNamespace

import pytest
import torch

from tl_cyclic.models import uses_reduced_precision

BACKENDS = {
    "global": torch.backends,
    "cuda": torch.backends.cuda.matmul,
    "onednn": torch.backends.mkldnn.matmul,
}


@pytest.fixture(autouse=True)
def restore_precision():
    previous = {backend: backend.fp32_precision for backend in BACKENDS.values()}
    yield
    torch.set_float32_matmul_precision("highest")
    for backend, precision in previous.items():
        backend.fp32_precision = precision


def get_reduced_precision_devices(monkeypatch, has_cpu_tf32=False):
    monkeypatch.setattr(torch.cpu, "_is_amx_fp16_supported", lambda: has_cpu_tf32)
    configs = [SimpleNamespace(device=name, dtype=torch.float32) for name in ("cpu", "cuda", "xpu")]
    return [
        config.device for config in configs if uses_reduced_precision(SimpleNamespace(cfg=config))
    ]


@pytest.mark.parametrize(
    ("backend", "precision", "has_cpu_tf32", "expected"),
    [
        ("global", "ieee", True, []),
        ("global", "tf32", False, ["cuda", "xpu"]),
        ("global", "tf32", True, ["cpu", "cuda", "xpu"]),
        ("cuda", "tf32", True, ["cuda", "xpu"]),
        ("onednn", "bf16", False, ["cpu", "xpu"]),
    ],
)
def test_uses_reduced_precision_follows_fp32_precision(
    backend, precision, has_cpu_tf32, expected, monkeypatch
):
    BACKENDS[backend].fp32_precision = precision
    assert get_reduced_precision_devices(monkeypatch, has_cpu_tf32) == expected


@pytest.mark.parametrize(
    ("precision", "expected"),
    [("highest", []), ("high", ["cuda", "xpu"]), ("medium", ["cpu", "cuda", "xpu"])],
)
def test_uses_reduced_precision_follows_set_float32_matmul_precision(
    precision, expected, monkeypatch
):
    torch.set_float32_matmul_precision(precision)
    assert get_reduced_precision_devices(monkeypatch) == expected


def test_uses_reduced_precision_follows_allow_tf32(monkeypatch):
    torch.backends.cuda.matmul.allow_tf32 = True
    assert "cuda" in get_reduced_precision_devices(monkeypatch)


def test_uses_reduced_precision_prefers_a_backend_setting_to_the_global_one(monkeypatch):
    torch.backends.fp32_precision = "tf32"
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert "cuda" not in get_reduced_precision_devices(monkeypatch)
