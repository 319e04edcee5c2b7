"""Benchmark each job at ten times its usual input size, against linear scaling."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike

import tl_cyclic as tc

from .harness import BenchmarkResult, compute_relative_error, measure_time, sample_memory
from .kernel import make_planted_data
from .workloads import (
    BenchmarkConfig,
    fit_month_probe,
    get_label_token_ids,
    get_middle_layer,
    make_month_task,
    make_unrelated_texts,
)

_LINES_PER_PROMPT = 3


def _measure_scaling(
    job: str, run: Callable[[int], ArrayLike], size: int, tolerance: float = 1e-4
) -> BenchmarkResult:
    """Compare `run(size)` with `run(size // 10)`, whose output must be a prefix of its output.

    The result's memory is the large run's peak increase in resident memory.
    """
    small_seconds, expected = measure_time(lambda: np.asarray(run(size // 10)))
    with sample_memory() as memory_samples:
        seconds, output = measure_time(lambda: np.asarray(run(size)))
    return BenchmarkResult(
        job,
        f"ten runs of {size // 10:,}",
        error=compute_relative_error(output[: len(expected)], expected),
        tolerance=tolerance,
        seconds=seconds,
        baseline_seconds=10 * small_seconds,
        target=0.8,
        gigabytes=max(memory_samples) - memory_samples[0],
    )


def benchmark_scaling(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Measure the scaling of sweeps, recordings, file I/O, interventions and firing counts."""
    model = config.get_model()
    layer = get_middle_layer(model)
    tolerance = config.get_tolerance(1e-4)
    additions = tc.tasks.addition(range(200), shots=[(201, 15), (243, 21)])
    row_count = config.select(2000, 40_000)
    prompt_count = config.select(2000, 40_000, check=200)
    edit_count = config.select(50, 1000, check=10)
    pair_count = config.select(50, 1000, check=10)

    X, values = make_planted_data(row_count, config.select(256, 4096))
    X = X.astype(np.float32)
    shape = f"{row_count:,} × {X.shape[1]}"
    yield _measure_scaling(
        f"sweep with its verdict, {shape}",
        lambda size: tc.sweep(X[:size], values[:size], device=config.device).present(),
        row_count,
    )
    yield _measure_scaling(
        f"record, {prompt_count:,} two-shot additions",
        lambda size: tc.record(model, additions.prompts[:size], layer)[layer],
        prompt_count,
        tolerance,
    )
    with TemporaryDirectory() as directory:
        csv_path = Path(directory, "additions.csv")
        additions.table.to_csv(csv_path, index=False)
        lines = csv_path.read_text("utf-8").split("\n")

        def read_totals(size: int) -> ArrayLike:
            csv_path.write_text("\n".join(lines[: 1 + _LINES_PER_PROMPT * size]), "utf-8")
            return tc.tasks.read_task(csv_path).table["total"]

        def save_and_load(size: int) -> ArrayLike:
            path = Path(directory, "saved.safetensors")
            tc.save(X[:size], path)
            return tc.load(path)[:, :64]

        def record_to_disk(size: int) -> ArrayLike:
            output_directory = Path(directory, str(size))
            return tc.record(model, additions.prompts[:size], [0, 1], folder=output_directory)[1]

        yield _measure_scaling(f"read_task, {prompt_count:,} prompts", read_totals, prompt_count)
        yield _measure_scaling(f"save and load, {shape}", save_and_load, row_count)
        yield _measure_scaling(
            f"record to disk, 2 layers, {prompt_count:,} two-shot additions",
            record_to_disk,
            prompt_count,
            tolerance,
        )

    task = make_month_task(few_shot=True).sample(23)
    probe = fit_month_probe(model)
    edits = [tc.FourierEdit(probe, to=value) for value in range(edit_count)]
    token_ids = get_label_token_ids(model, task)
    yield _measure_scaling(
        f"intervene, 23 prompts × {edit_count:,} edits",
        lambda size: tc.intervene(model, task, edits[:size], layer=layer, tokens=token_ids),
        edit_count,
        tolerance,
    )
    texts = make_unrelated_texts(model, pair_count, 400, 400)

    def count_firings(size: int) -> ArrayLike:
        pairs = tc.minimal_pairs(texts[:size], tc.strip_digits)
        return tc.compare_pairs(model, pairs, tc.Neurons(0)).counts.firings[0]

    yield _measure_scaling(
        f"compare_pairs, one layer, {pair_count:,} pairs of 400 words",
        count_firings,
        pair_count,
        config.get_tolerance(0.01),
    )
