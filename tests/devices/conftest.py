"""The `device` fixture: each real accelerator, or a simulated one if TL_CYCLIC_SIMULATE is set.

Its value is "1" for all tests, or "index/count" for one shard of them.
"""

import os
from types import SimpleNamespace

import pytest
import torch

SIMULATION_SHARD = os.environ.get("TL_CYCLIC_SIMULATE", "")
REAL_DEVICES = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]


def pytest_collection_modifyitems(items):
    if "/" in SIMULATION_SHARD:
        shard_index, shard_count = map(int, SIMULATION_SHARD.split("/"))
        items[:] = items[shard_index::shard_count]


@pytest.fixture(params=["simulated cuda", "simulated mps"] if SIMULATION_SHARD else REAL_DEVICES)
def device(request):
    """Yield the device's `name`, its `move_model` function and its `simulation` state, if any."""
    if not SIMULATION_SHARD:
        name = request.param
        yield SimpleNamespace(name=name, move_model=lambda model: model.to(name), simulation=None)
        return
    from tests.devices.simulated import DEVICE_NAME, move_model, simulate_device

    with simulate_device(is_mps=request.param == "simulated mps") as simulation:
        yield SimpleNamespace(name=DEVICE_NAME, move_model=move_model, simulation=simulation)
