"""A worker for test_distributed.py that saves its recordings and how many prompts it ran."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import tl_cyclic as tc
from tests.model_factories import build_tiny_model
from tl_cyclic.cli import app
from tl_cyclic.engine import budget, scheduler

TASK = tc.tasks.weekdays()
COMMAND_TABLES = {"walk --steps 3": "curves.csv", "pairs --layers 0": "units.csv"}


def save_recordings(output_directory):
    """Record with identical jobs, on one rank only, and with different prompts or weights."""
    rank = int(os.environ["RANK"])
    model = build_tiny_model("llama")
    with patch.object(scheduler, "create_runner", wraps=scheduler.create_runner) as create_runner:
        results = {"same_job": tc.record(model, TASK, 2, share=True)}
    results["prompt_count"] = sum(len(call.args[3]) for call in create_runner.call_args_list)
    if rank == 0:  # this call must not wait for the other rank
        results["unshared"] = tc.record(model, TASK, 2, folder=output_directory / "unshared")
    results["rank_prompts"] = tc.record(model, TASK.prompts[rank::2], 2, share=True)
    results["on_disk"] = tc.record(model, TASK, 2, folder=output_directory / "shared", share=True)
    model.blocks[1].mlp.W_out.data.mul_(1 - rank)
    results["rank_weights"] = tc.record(model, TASK, 2, share=True)
    tc.save(results, output_directory / f"{rank}.safetensors")


def run_commands(model_directory, output_directory):
    for command in COMMAND_TABLES:
        name, *options = command.split()
        options += ["--model", model_directory, "--out", str(output_directory / name)]
        assert not app([name, *options], standalone_mode=False)


if __name__ == "__main__":
    budget.CPU_BATCH_TOKENS = 100
    save_recordings(Path(sys.argv[2]))
    run_commands(sys.argv[1], Path(sys.argv[2]))
