"""Fit a curve to a streamed corpus, and compare the time with that of its forward passes."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import tl_cyclic as tc
from tl_cyclic.activations import stream_activations
from tl_cyclic.cli.options import GPT2
from tl_cyclic.models import Model
from tl_cyclic.studies.text import streaming
from tl_cyclic.studies.text.command import PYTHIA
from tl_cyclic.studies.text.documents import load_python_topics

from .harness import BenchmarkResult, measure_time, sample_memory
from .workloads import BenchmarkConfig

_LAYER = 1
_MAX_GIGABYTES = 1.5
_MAX_TIME_RATIO = 1.2  # to the forward passes, and to linear scaling
_MIN_TARGET_TOKENS = 10**6  # below this, the fit's fixed cost is not amortized
_MAX_MASSIVE_FRACTION = 0.02


class _Measurement(NamedTuple):
    token_count: int
    seconds: float
    forward_seconds: float
    gigabytes: float
    omitted_fraction: float


def benchmark_streaming(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Label, stream and fit two corpora, of which one has a tenth of the other's tokens."""
    model = config.get_model(GPT2 if config.is_check else PYTHIA)
    large_count = config.select(100_000, 1_000_000, check=4_000)
    warm_up = tc.label_tokens(model, _sample_documents(model, 1_000))
    tc.record(model, warm_up, _LAYER)  # pages in the weights, and runs the parity check
    with sample_memory() as samples:
        model_gigabytes = samples[0]
    small, large = (
        _measure_fit(model, _sample_documents(model, count), model_gigabytes)
        for count in (large_count // 10, large_count)
    )
    for run in (small, large):
        has_target = run.token_count >= 0.9 * _MIN_TARGET_TOKENS
        yield BenchmarkResult(
            f"Label, stream and fit {run.token_count:,} tokens at layer {_LAYER} (the memory is "
            "above the model's, and the error is the fraction of rows omitted)",
            "the forward passes",
            run.omitted_fraction,
            _MAX_MASSIVE_FRACTION,
            seconds=run.seconds,
            baseline_seconds=run.forward_seconds,
            target=1 / _MAX_TIME_RATIO if has_target else None,
            gigabytes=run.gigabytes,
            meets_target=run.gigabytes <= _MAX_GIGABYTES,
        )
    yield BenchmarkResult(
        f"The same for {small.token_count:,} tokens",
        f"linear scaling from {large.token_count:,}",
        0,
        0,
        seconds=small.seconds,
        baseline_seconds=large.seconds * small.token_count / large.token_count,
        target=1 / _MAX_TIME_RATIO if config.is_full else None,
    )


def _sample_documents(model: Model, token_count: int) -> list[str]:
    """Return four or more distinct documents of random wrapped lines, of about `token_count`."""
    lines = "\n".join(load_python_topics(150)["text"]).split("\n")
    tokens_per_line = len(model.tokenizer.encode("\n".join(lines), verbose=False)) / len(lines)
    line_count = round(token_count / tokens_per_line)
    sample = np.random.default_rng(token_count).choice(np.array(lines, object), max(line_count, 8))
    return ["\n".join(part) for part in np.array_split(sample, max(line_count // 16, 4))]


def _measure_fit(model: Model, documents: list[str], model_gigabytes: float) -> _Measurement:
    """Run the corpus once. The forward passes are the stream's time outside its callback."""
    forward_seconds = 0.0

    def stream_with_timer(
        model: Model, tokens: tc.TokenTable, layers: list[int], consume: Callable, site: str
    ) -> None:
        def consume_with_timer(*arguments: Any) -> None:
            nonlocal forward_seconds
            forward_seconds -= measure_time(lambda: consume(*arguments))[0]

        nonlocal forward_seconds
        start = perf_counter()
        stream_activations(model, tokens, layers, consume_with_timer, site)
        forward_seconds += perf_counter() - start

    def fit_corpus() -> tuple[int, int]:
        tokens = tc.label_tokens(model, documents, count=tc.tasks.count_line_characters)
        sums = tc.studies.accumulate_sums(model, tokens, "count", _LAYER)[_LAYER]
        tc.CurveProbe().fit_sums(sums)
        return len(tokens), int(sums.counts.sum())

    timed_stream = patch.object(streaming, "stream_activations", stream_with_timer)
    with timed_stream, sample_memory() as samples:
        seconds, (token_count, row_count) = measure_time(fit_corpus)
    omitted_fraction = abs(1 - row_count / token_count)
    gigabytes = max(samples) - model_gigabytes
    return _Measurement(token_count, seconds, forward_seconds, gigabytes, omitted_fraction)
