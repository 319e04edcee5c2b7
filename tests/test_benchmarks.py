"""Check the benchmark harness, and the correctness (never the speed) of each suite's results."""

import json

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.__main__ import CHECK_SUITES, SUITES, app
from benchmarks.harness import BenchmarkResult, compare_speed, compute_relative_error
from benchmarks.workloads import IS_HOOKED, BenchmarkConfig

BRIDGE_ONLY_SUITES = ("host", "hybrid", "subspace")


def run_check(suite, tmp_path):
    """Return the CLI result and the saved rows of `python -m benchmarks --check suite`."""
    path = tmp_path / "benchmarks.json"
    arguments = ["--check", "--out", str(path), suite]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result, json.loads(path.read_text("utf-8"))["rows"]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("suite", CHECK_SUITES)
def test_suite_results_are_correct(suite, tmp_path):
    if IS_HOOKED and suite in BRIDGE_ONLY_SUITES:
        pytest.skip("The suite needs TransformerLens 4.")
    result, rows = run_check(suite, tmp_path)
    assert rows
    assert all(row["is_correct"] for row in rows), result.output
    assert result.exit_code == 0


@pytest.mark.parametrize(("error", "outcome", "exit_code"), [(0, "PASS", 0), (1, "FAIL", 1)])
def test_check_ignores_speed_and_reports_errors(error, outcome, exit_code, tmp_path, monkeypatch):
    slow_result = BenchmarkResult("job", "baseline", error, 0.5, 9, 1, target=2)
    monkeypatch.setitem(SUITES, "kernel", (lambda config: [slow_result], "Title"))
    result, rows = run_check("kernel", tmp_path)
    assert f"{outcome}  job" in result.output
    assert result.exit_code == exit_code
    assert rows[0]["seconds"] is None


def test_check_conflicts_with_full():
    assert CliRunner().invoke(app, ["--check", "--full"]).exit_code == 2


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", 1e-4), ("float16", 2**-6), ("bfloat16", 2**-3)]
)
def test_get_tolerance_follows_dtype(dtype, expected):
    config = BenchmarkConfig(False, False, None, "cpu", dtype)
    assert config.get_tolerance(1e-4) == expected


def test_compute_relative_error_accepts_bfloat16():
    expected = torch.tensor([[3.0, 4.0], [6.0, 8.0]], dtype=torch.bfloat16)
    assert compute_relative_error([[3, 5], [6, 8]], expected) == pytest.approx(0.2)


def test_compare_speed_checks_each_baseline():
    baselines = {"equal": lambda: [1.0], "different": lambda: [2.0]}
    results = compare_speed("job", lambda: [1.0], baselines, repeats=1, tolerance=0.1)
    assert [result.is_correct for result in results] == [True, False]


def test_compare_speed_quotes_fastest_variant_and_checks_all(monkeypatch):
    monkeypatch.setattr("benchmarks.harness.measure_time", lambda run: run())
    variants = {"slow": lambda: (3.0, [2.0]), "fast": lambda: (2.0, [1.0])}
    options = {"repeats": 2, "tolerance": 0.1}
    (result,) = compare_speed("job", lambda: (1.0, [1.0]), {"baseline": variants}, **options)
    assert result.speedup == 2
    assert result.variant_seconds == {"slow": 3, "fast": 2}
    assert not result.is_correct


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target_efficiency": 0.5}, "PASS"),
        ({"target_efficiency": 0.75}, "SLOW"),
        ({"meets_target": False}, "MISS"),
    ],
)
def test_outcome_follows_each_target(options, expected):
    result = BenchmarkResult("job", "baseline", 0, 0, 10, 20, lower_bound_seconds=6, **options)
    assert result.outcome == expected
