"""A worker for test_distributed.py that injects failures and saves each outcome as JSON."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

import tl_cyclic as tc
from tests.model_factories import build_tiny_model
from tl_cyclic.cli import app

PROMPTS = [f"{number}+{number}=" for number in range(60)]


class UnpicklableError(Exception):
    def __reduce__(self):
        raise TypeError("This error cannot be pickled.")


# Each scenario has a call, the rank that fails, the function that fails there, and the error type.
SCENARIOS = {
    "allocating": ("memory", 1, "tl_cyclic.activations.recording.Recording", MemoryError),
    "checksums": (
        "memory",
        1,
        "tl_cyclic.engine.distributed.compute_weight_checksums",
        RuntimeError,
    ),
    "planning": ("memory", 0, "tl_cyclic.engine.scheduler.schedule_batches", KeyError),
    "forward pass": ("memory", 1, "tl_cyclic.engine.scheduler.create_runner", RuntimeError),
    "unpicklable": ("memory", 1, "tl_cyclic.engine.scheduler.create_runner", UnpicklableError),
    "collecting": ("memory", 1, "tl_cyclic.activations.recording.Recording.add", MemoryError),
    "creating": ("disk", 0, "tl_cyclic.activations.recording.DiskRecording.prepare", RuntimeError),
    "writing": ("disk", 0, "tl_cyclic.activations.recording.DiskRecording.add", TypeError),
    "output directory": ("command", 1, "tl_cyclic.cli.context.TemporaryFile", RuntimeError),
    "loading": ("command", 1, "tl_cyclic.cli.context.load_model", ValueError),
    "report": ("command", 0, "tl_cyclic.cli.context.write", OSError),
}


def run_call(call, model, model_directory, output_directory):
    """Return the error message of a shared call, or None if it succeeds."""
    if call == "command":
        options = ["--layers", "0", "--model", model_directory, "--out", str(output_directory)]
        result = CliRunner().invoke(app, ["pairs", *options])
        return result.output if result.exit_code else None
    directory = output_directory if call == "disk" else None
    try:
        tc.record(model, PROMPTS, 1, folder=directory, share=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def run_scenarios(model_directory, output_directory):
    """Run every scenario, then retry the recording that failed while writing."""
    rank = int(os.environ["RANK"])
    model = build_tiny_model("llama")
    outcomes = {}
    for name, (call, failing_rank, target, error_type) in SCENARIOS.items():
        failure = patch(target, side_effect=error_type(f"failure in {name}"))
        batch_tokens = 1024 if call == "command" else 28  # several chunks for each process
        with (
            patch("tl_cyclic.engine.budget.CPU_BATCH_TOKENS", batch_tokens),
            failure if rank == failing_rank else nullcontext(),
        ):
            outcomes[name] = run_call(call, model, model_directory, output_directory / name)
    outcomes["retry"] = run_call("disk", model, model_directory, output_directory / "writing")
    (output_directory / f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    run_scenarios(sys.argv[1], Path(sys.argv[2]))
