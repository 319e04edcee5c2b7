"""Run benchmark suites and print their results. The exit status is 1 if any result is incorrect."""

import json
import os
import platform
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any

import torch
import typer

import tl_cyclic as tc
from tl_cyclic.cli.options import GPT2

from . import (
    attribution,
    audit,
    calibration,
    calls,
    commands,
    edited_runs,
    host,
    kernel,
    modular,
    orders,
    probes,
    random_spectra,
    runs,
    scale,
    simulations,
    studies,
    subspace,
    sweeps,
    targets,
    text,
    verdicts,
)
from .workloads import SHAPES, BenchmarkConfig

SUITES = {
    "kernel": (kernel.benchmark_correctness, "The ridge solver, against independent solutions"),
    "sweep": (sweeps.benchmark_speed, "A period sweep, against other ridge solvers"),
    "grouped-sweep": (sweeps.benchmark_grouped_speed, "A sweep with group folds, against none"),
    "probes": (probes.benchmark_estimators, "The estimators, against scikit-learn and SciPy"),
    "verdict-cost": (verdicts.benchmark_detection_cost, "The overhead of period detection"),
    "verdicts": (verdicts.benchmark_planted_cases, "Period detection on planted data"),
    "random-spectra": (random_spectra.benchmark_random_cases, "Period detection on random cases"),
    "calibration": (calibration.benchmark_error_rates, "Both error rates of period detection"),
    "orders": (orders.benchmark_orders, "Order verdicts on synthetic shapes and word lists"),
    "intervals": (simulations.benchmark_intervals, "Coverage of the minimal-pair intervals"),
    "record": (runs.benchmark_record, "Recording, against transformers and TransformerLens"),
    "under-hooks": (runs.benchmark_record_under_hooks, "Recording under edit hooks, against none"),
    "experts": (runs.benchmark_experts, "Recording a mixture of experts"),
    "hybrid": (runs.benchmark_hybrid, "Recording a hybrid model, against plain batches"),
    "precision": (runs.benchmark_precision, "The error of half precision, against float32"),
    "host": (host.benchmark_host_overhead, "Host overhead, on a model of negligible width"),
    "intervene": (runs.benchmark_intervene, "Many edits, against batches with hooks"),
    "loss": (edited_runs.benchmark_loss, "The loss under many edits, against batches with hooks"),
    "record-edits": (edited_runs.benchmark_record_edits, "Recording under many edits"),
    "hooks": (runs.benchmark_hook_overhead, "The overhead of the hooks in a forward pass"),
    "steering": (studies.benchmark_steering, "Steering to every target, against plain hooks"),
    "walk": (studies.benchmark_walk, "A walk around a cycle, against batches with hooks"),
    "free-text": (studies.benchmark_steer_text, "Steered generation, against generate"),
    "pairs": (studies.benchmark_compare_pairs, "Firing counts, against bare forward passes"),
    "subspace": (subspace.benchmark_das, "Learning a subspace, against fit_das and transformers"),
    "attribute": (attribution.benchmark_attribute, "Head attribution, against plain hooks"),
    "heads": (attribution.benchmark_head_ablations, "Head ablations, against batches with hooks"),
    "modular": (modular.benchmark_modular_study, "The modular study, against dense matrices"),
    "streaming": (text.benchmark_streaming, "Fitting a curve to a streamed corpus"),
    "audit": (audit.benchmark_audit_verdicts, "The audit's verdicts on known circuits and words"),
    "audit-scan": (audit.benchmark_sensitivity_scan, "The audit's scan, against run_with_cache"),
    "calls": (calls.benchmark_calls, "Calls that have no baseline"),
    "scale": (scale.benchmark_scaling, "Scaling to ten times the input size"),
    "commands": (commands.benchmark_commands, "Each command from a cold start"),
    "targets": (targets.benchmark_targets, "The main speed targets of this device"),
}
DEFAULT_SUITES = [name for name in SUITES if name != "targets"]  # it repeats other suites
# `experts` downloads a large model, and `commands` only repeats the CLI tests from a cold start.
CHECK_SUITES = [name for name in DEFAULT_SUITES if name not in ("experts", "commands")]
_PACKAGES = ("transformer-lens", "transformers", "torch", "numpy", "scikit-learn")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _describe_environment(device: str) -> dict[str, Any]:
    """Return the hardware and the package versions."""
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "versions": {"tl-cyclic": tc.__version__} | {name: version(name) for name in _PACKAGES},
    }


@app.command()
def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of {list(SUITES)}.")] = None,
    full: Annotated[bool, typer.Option("--full/--quick", help="Every case, or a few.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Check correctness only: small inputs, one repetition.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            help="By default GPT-2, or SmolLM2-360M for tasks that need addition. "
            f"{list(SHAPES)} have random weights."
        ),
    ] = None,
    device: str = "cpu",
    dtype: str = "float32",
    tokenizer: Annotated[
        str, typer.Option(help="The name or directory of GPT-2's tokenizer, for random weights.")
    ] = GPT2,
    out: Annotated[Path, typer.Option(help="The JSON file.")] = Path("results/benchmarks.json"),
) -> None:
    """Run benchmark suites. The exit status is 1 if any result is incorrect."""
    unknown_suites = set(suites or ()) - set(SUITES)
    if unknown_suites:
        raise typer.BadParameter(f"SUITES must be in {list(SUITES)}; got {min(unknown_suites)!r}.")
    if check and full:
        raise typer.BadParameter("--check uses small inputs, so it conflicts with --full.")
    config = BenchmarkConfig(full, check, model, device, dtype, tokenizer)
    metadata = asdict(config) | _describe_environment(device)
    rows = []
    outcome_counts = Counter[str]()
    out.parent.mkdir(parents=True, exist_ok=True)
    for name in suites or (CHECK_SUITES if check else DEFAULT_SUITES):
        run_suite, title = SUITES[name]
        typer.secho(f"\n{title} ({name})", bold=True)
        for result in run_suite(config):
            if check:
                result = result.drop_timings()
            prefix = f"  {result.outcome}  "
            typer.echo(fill(str(result), 100, initial_indent=prefix, subsequent_indent=8 * " "))
            rows.append({"suite": name, **asdict(result), "is_correct": result.is_correct})
            outcome_counts[result.outcome] += 1
            out.write_text(json.dumps(metadata | {"rows": rows}, indent=1, default=float), "utf-8")
        if not rows or rows[-1]["suite"] != name:
            typer.echo("  Skipped: the suite does not support these options or versions.")
    miss_count = outcome_counts["SLOW"] + outcome_counts["MISS"]
    typer.echo(
        f"\n{outcome_counts['PASS']} passed, {miss_count} missed a target, and "
        f"{outcome_counts['FAIL']} had an incorrect result. The results are in {out}."
    )
    raise typer.Exit(1 if outcome_counts["FAIL"] else 0)


if __name__ == "__main__":
    app()
