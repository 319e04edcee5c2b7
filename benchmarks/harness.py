"""Time a job against its baselines, and check that their outputs agree."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event, Thread
from time import perf_counter
from typing import Any, Literal, Self

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike

BUDGET = "time budget"  # the `baseline` of a job that has a fixed budget
_MAX_REPEATED_SECONDS = 12  # a longer run has little variance, and is timed once
_MAX_LOSING_VARIANT_SECONDS = 4  # a longer run of a variant far behind another is timed once
_LOSING_VARIANT_RATIO = 1.5
_MEMORY_SAMPLE_SECONDS = 0.02

type Run = Callable[[], Any]


@dataclass(frozen=True)
class BenchmarkResult:
    """One comparison of a job with a baseline.

    Attributes:
        job: A description of the workload.
        baseline: The baseline's name, `BUDGET`, or a summary of an untimed result.
        error: The error of the job's output.
        tolerance: The largest error of a correct output.
        seconds: The job's time.
        baseline_seconds: The baseline's time, or the budget.
        target: The speedup below which the outcome is SLOW.
        lower_bound_seconds: The time of the work that every method needs.
        gigabytes: The job's peak memory.
        target_efficiency: The share of the lower bound in the time, below which it is SLOW.
        variant_seconds: The time of each variant of the baseline. The fastest is the baseline.
        meets_target: For a target that is not a time, False if the outcome is MISS.
    """

    job: str
    baseline: str
    error: float
    tolerance: float
    seconds: float | None = None
    baseline_seconds: float | None = None
    target: float | None = None
    lower_bound_seconds: float | None = None
    gigabytes: float | None = None
    target_efficiency: float | None = None
    variant_seconds: Mapping[str, float] = field(default_factory=dict)
    meets_target: bool = True

    @property
    def is_correct(self) -> bool:
        return bool(self.error <= self.tolerance)

    @property
    def speedup(self) -> float | None:
        if self.seconds and self.baseline_seconds:
            return self.baseline_seconds / self.seconds
        return None

    @property
    def efficiency(self) -> float | None:
        if self.seconds and self.lower_bound_seconds:
            return self.lower_bound_seconds / self.seconds
        return None

    @property
    def outcome(self) -> Literal["PASS", "SLOW", "MISS", "FAIL"]:
        if not self.is_correct:
            return "FAIL"
        comparisons = [(self.speedup, self.target), (self.efficiency, self.target_efficiency)]
        if any(value and target and value < target for value, target in comparisons):
            return "SLOW"
        return "PASS" if self.meets_target else "MISS"

    def drop_timings(self) -> Self:
        """Return a copy without times, memory or targets, whose outcome is PASS or FAIL."""
        return type(self)(self.job, self.baseline, self.error, self.tolerance)

    def __str__(self) -> str:
        parts = [f"{self.job}:"]
        if self.speedup and self.baseline == BUDGET:
            parts.append(f"{self.seconds:.3g} s, with a budget of {self.baseline_seconds:.3g} s.")
        elif self.speedup:
            target = f"; the target is {self.target:.3g}×" if self.target else ""
            parts.append(
                f"{self.speedup:.3g}× the speed of {self.baseline} "
                f"({self.seconds:.3g} s against {self.baseline_seconds:.3g} s{target})."
            )
        elif self.seconds:
            parts.append(f"{self.seconds:.3g} s.")
        elif self.baseline != BUDGET:
            parts.append(f"{self.baseline}.")
        if len(self.variant_seconds) > 1:
            times = (f"{name}, {seconds:.3g} s" for name, seconds in self.variant_seconds.items())
            parts.append(f"Variants: {'; '.join(times)}.")
        if self.efficiency:
            target = (
                f"; the target is {self.target_efficiency:.0%}" if self.target_efficiency else ""
            )
            parts.append(f"Efficiency is {self.efficiency:.0%}{target}.")
        if self.gigabytes is not None:
            parts.append(f"Peak memory is {self.gigabytes:.2f} GB.")
        if self.tolerance:
            parts.append(f"The error is {self.error:.2g}, with a tolerance of {self.tolerance:g}.")
        elif not self.is_correct:
            parts.append("The result is incorrect.")
        return " ".join(parts)


def _to_numpy(values: ArrayLike) -> np.ndarray:
    """Convert `values`, upcasting half-precision tensors: NumPy has no bfloat16."""
    if isinstance(values, torch.Tensor):
        is_half = values.dtype in (torch.bfloat16, torch.float16)
        return (values.float() if is_half else values).numpy(force=True)
    return np.asarray(values)


def compute_row_errors(actual: ArrayLike, expected: ArrayLike) -> np.ndarray:
    """Return the error of each row, relative to the norm of that row of `expected`."""
    actual = _to_numpy(actual)
    expected = _to_numpy(expected)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def compute_relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return the largest of `compute_row_errors`."""
    return float(compute_row_errors(actual, expected).max())


def measure_time(run: Run) -> tuple[float, Any]:
    """Return the seconds and the output of `run`, including the work that it queues on a GPU."""
    start = perf_counter()
    output = run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter() - start, output


def compare_speed(
    job: str,
    run: Run,
    baselines: Mapping[str, Run | Mapping[str, Run]],
    *,
    repeats: int,
    tolerance: float | Mapping[str, float],
    target: float | Mapping[str, float | None] | None = 2,
    lower_bound: Run | float | None = None,
    target_efficiency: float | None = None,
    expected: ArrayLike | Mapping[str, ArrayLike] | None = None,
) -> Iterator[BenchmarkResult]:
    """Yield a result for each baseline, from the best time of each side.

    The runs are interleaved, so that a change in the machine's load affects all of them.

    Args:
        job: A description of the workload.
        run: The tl_cyclic implementation.
        baselines: The other implementations, by name. Of a mapping of variants, all are checked
            and the fastest is quoted.
        repeats: The maximum number of runs of each side.
        tolerance: The largest relative error, for all baselines or by name.
        target: The target speedup, for all baselines or for those that it names.
        lower_bound: The work that every method needs, or its time in seconds.
        target_efficiency: The target ratio of `lower_bound` to the time of `run`.
        expected: The reference for the output of `run`, for all baselines or for those that it
            names. By default, each baseline's output.
    """
    groups = {"tl_cyclic": run, **baselines}
    if callable(lower_bound):
        groups["lower bound"] = lower_bound
    seconds, outputs = _measure_interleaved(
        {name: {"": value} if callable(value) else value for name, value in groups.items()}, repeats
    )
    for name in baselines:
        reference = expected.get(name) if isinstance(expected, Mapping) else expected
        references = outputs[name].values() if reference is None else [reference]
        errors = [compute_relative_error(outputs["tl_cyclic"][""], item) for item in references]
        yield BenchmarkResult(
            job,
            name,
            error=float(np.max(errors)),
            tolerance=tolerance[name] if isinstance(tolerance, Mapping) else tolerance,
            seconds=seconds["tl_cyclic"][""],
            baseline_seconds=min(seconds[name].values()),
            target=target.get(name) if isinstance(target, Mapping) else target,
            lower_bound_seconds=seconds["lower bound"][""]
            if callable(lower_bound)
            else lower_bound,
            target_efficiency=target_efficiency,
            variant_seconds={} if callable(baselines[name]) else seconds[name],
        )


def _measure_interleaved(
    groups: Mapping[str, Mapping[str, Run]], repeats: int
) -> tuple[dict[str, dict[str, float]], dict[str, dict[str, Any]]]:
    """Return the best time and the last output of each run, by group and variant."""
    best_seconds = {name: dict.fromkeys(variants, np.inf) for name, variants in groups.items()}
    outputs: dict[str, dict[str, Any]] = {name: {} for name in groups}
    for repeat in range(repeats):
        for name, variants in groups.items():
            times = best_seconds[name]
            losing_seconds = _LOSING_VARIANT_RATIO * min(times.values())
            max_seconds = min(
                max(losing_seconds, _MAX_LOSING_VARIANT_SECONDS), _MAX_REPEATED_SECONDS
            )
            for variant, run in variants.items():
                if not repeat or times[variant] < max_seconds:
                    seconds, outputs[name][variant] = measure_time(run)
                    times[variant] = min(times[variant], seconds)
    return best_seconds, outputs


@contextmanager
def sample_memory(pid: int | None = None) -> Iterator[list[float]]:
    """Yield a list that collects samples of a process's resident memory, in gigabytes."""
    process = psutil.Process(pid)
    stop_event = Event()
    samples = [process.memory_info().rss / 1e9]

    def collect_samples() -> None:
        with suppress(psutil.NoSuchProcess):
            while not stop_event.wait(_MEMORY_SAMPLE_SECONDS):
                samples.append(process.memory_info().rss / 1e9)

    thread = Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()
