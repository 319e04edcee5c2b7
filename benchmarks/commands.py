"""Time each command from a cold start, with its default options."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

from tl_cyclic.cli.options import GPT2

from .harness import BUDGET, BenchmarkResult, measure_time, sample_memory
from .workloads import BenchmarkConfig

# Each command's time budget in seconds, on two cores.
COMMANDS = {
    "--help": 1,
    "pairs": None,
    "discover": 60,
    "walk": 60,
    "audit": 120,
    "text": 180,
    "fourier": 90,
    "mechanism": 180,
    "modular": 180,
    f"published --model {GPT2} --prompts 300": None,
}


def _build_options(command: str, output_directory: str, config: BenchmarkConfig) -> list[str]:
    """Return the options of `config` that `command` accepts."""
    if command == "--help":
        return []
    options = ["--out", output_directory]
    if command != "modular":
        options += ["--device", config.device]
        if config.model_name:
            options += ["--model", config.model_name]
    return options


def benchmark_commands(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Run each command in a subprocess. A result's error is the exit status."""
    program = which("tl-cyclic", path=Path(sys.executable).parent) or "tl-cyclic"
    for command in config.select(list(COMMANDS)[:2], list(COMMANDS)):
        with TemporaryDirectory() as output_directory:
            options = _build_options(command, output_directory, config)
            arguments = [program, *command.split(), *options]
            process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
            with sample_memory(process.pid) as memory_samples:
                seconds, exit_status = measure_time(process.wait)
        yield BenchmarkResult(
            f"tl-cyclic {command}",
            BUDGET,
            error=abs(exit_status),
            tolerance=0,
            seconds=seconds,
            baseline_seconds=COMMANDS[command],
            target=1,
            gigabytes=max(memory_samples),
        )
