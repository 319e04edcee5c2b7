"""Run test_accelerators.py on the simulated device, in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARD_COUNT = 3


@pytest.mark.slow
@pytest.mark.parametrize("shard_index", range(SHARD_COUNT))
def test_accelerator_tests_pass_on_the_simulated_device(shard_index):
    path = Path(__file__).with_name("test_accelerators.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path],
        cwd=path.parents[2],
        env=os.environ | {"TL_CYCLIC_SIMULATE": f"{shard_index}/{SHARD_COUNT}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert " passed" in result.stdout
