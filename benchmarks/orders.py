"""Benchmark the accuracy and the run time of the verdict on an order.

The lists in `unordered_words.txt` are model-written, and none has a natural order.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

import tl_cyclic as tc
from tests.synthetic_orders import (
    EXPECTED_VERDICTS,
    make_centroids,
    sample_line,
    sample_ring,
    sample_saturating_line,
)

from .harness import BUDGET, BenchmarkResult, measure_time
from .workloads import BenchmarkConfig

FIRST_SEED = 6_000_000
ORDERED_VERDICTS = ("ring", "line")
MIN_RECOVERED_TAU = 0.85


def _classify_centroids(centroids: np.ndarray, seed: int = 0) -> str:
    """Return the verdict of `find_order` on `centroids` with shuffled labels."""
    labels = np.random.default_rng(0).permutation(len(centroids))
    return tc.find_order(centroids, labels, seed=seed).verdict


def benchmark_orders(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `find_order`, and measure error rates on synthetic shapes, word lists and walks."""
    for label_count, time_budget in {12: 1, 100: 20, **config.select({}, {500: None})}.items():
        centroids = make_centroids(sample_ring, FIRST_SEED, label_count)
        # A distinct seed ensures that the null distribution is not cached.
        seconds, verdict = measure_time(partial(_classify_centroids, centroids, seed=label_count))
        name = f"find_order, {label_count} labels"
        yield BenchmarkResult(name, BUDGET, verdict != "ring", 0, seconds, time_budget, 1)

    lines = (Path(__file__).parent / "unordered_words.txt").read_text("utf-8").splitlines()
    word_lists = {line[:20]: line.split() for line in config.select(lines[:4], lines)}
    discovery = tc.studies.discover(config.get_model(), word_lists)
    table = discovery.table
    false_positives = table["list"][table["verdict"].isin(ORDERED_VERDICTS)].tolist()
    outcome = f"{len(false_positives)}/{len(word_lists)} false positives {false_positives or ''}"
    yield BenchmarkResult("unordered words", outcome, len(false_positives) / len(word_lists), 0.05)

    # The centroids of unrelated words are noise with a real spectrum, clusters and outliers.
    layer = config.get_model().cfg.n_layers // 2
    words = [word for word_list in word_lists.values() for word in word_list]
    prompts = [context.format(word=word) for context in discovery.contexts for word in words]
    activations = tc.record(config.get_model(), prompts, layer)[layer].double().numpy()
    word_centroids = activations.reshape(len(discovery.contexts), len(words), -1).mean(axis=0)
    yield from measure_shapes(config, "Gaussian noise", config.select(10, 200), None)
    yield from measure_shapes(config, "real noise", config.select(10, 50), word_centroids)
    yield from measure_noisy_lines(config, "Gaussian noise", config.select(10, 150), None)
    if config.is_full:  # the other modes have too few words
        yield from measure_noisy_lines(config, "real noise", 100, word_centroids)

    for task in (tc.tasks.weekday_sequence(), tc.tasks.month_sequence()):
        seeds = range(config.select(1, 20))
        ring_count = sum(_classify_walk(config, task, seed) == "ring" for seed in seeds)
        name = f"walk, {len(task.labels)} labels"
        is_missed = _classify_walk(config, task, None) != "ring"
        yield BenchmarkResult(name, "the true order must be a ring", is_missed, 0)
        outcome = f"{ring_count}/{len(seeds)} permutations are rings"
        yield BenchmarkResult(name, outcome, ring_count / len(seeds), 0.05)


def measure_shapes(
    config: BenchmarkConfig, noise_name: str, seed_count: int, noise_rows: np.ndarray | None
) -> Iterator[BenchmarkResult]:
    """Measure each ring's or line's miss rate, and how often another shape is called one."""
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    for sample_shape, expected in EXPECTED_VERDICTS.items():
        counts = Counter(
            str(_classify_centroids(make_centroids(sample_shape, seed, noise_rows=noise_rows)))
            for seed in seeds
        )
        is_ordered = expected in ORDERED_VERDICTS
        ordered_count = sum(counts[verdict] for verdict in ORDERED_VERDICTS)
        yield BenchmarkResult(
            f"{_get_shape_name(sample_shape)}, {noise_name}",
            ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()),
            (seed_count - counts[expected] if is_ordered else ordered_count) / seed_count,
            config.select(0.2, 0.05 if is_ordered else 0.02),
        )


def measure_noisy_lines(
    config: BenchmarkConfig, noise_name: str, seed_count: int, noise_rows: np.ndarray | None
) -> Iterator[BenchmarkResult]:
    """Measure the miss rate on lines in heavy noise, among those whose order is recovered."""
    for sample_shape in (sample_line, sample_saturating_line):
        verdicts = []
        for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
            labels = np.random.default_rng(seed).permutation(10 + seed % 51)
            centroids = make_centroids(sample_shape, seed, len(labels), (0.5, 6), noise_rows)
            result = tc.find_order(centroids, labels)
            tau = kendalltau(labels.argsort()[result.order], range(len(labels))).statistic
            if abs(tau) > MIN_RECOVERED_TAU:
                verdicts.append(result.verdict)
        line_count = verdicts.count("line")
        yield BenchmarkResult(
            f"{_get_shape_name(sample_shape)}, heavy {noise_name}",
            f"{line_count} lines of {len(verdicts)} recovered orders",
            1 - line_count / max(len(verdicts), 1),
            config.select(0.2, 0.05),
        )


def _get_shape_name(sample_shape: Callable) -> str:
    return sample_shape.__name__.removeprefix("sample_").replace("_", " ")


def _classify_walk(config: BenchmarkConfig, task: tc.Task, seed: int | None) -> str:
    """Return a walk's verdict, with the labels permuted by `seed`, or in order for None."""
    labels = task.labels if seed is None else np.random.default_rng(seed).permutation(task.labels)
    task = tc.Task(task.table, cycle=tc.Cycle(labels))
    model = config.get_model()
    layer = model.cfg.n_layers * 3 // 4
    return tc.walk(model, task, layer=layer, steps=2, methods="project", max_prompts=1).verdict
