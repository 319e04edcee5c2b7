"""The main speed targets of a CPU or of a GPU, in one run of a few minutes."""

from collections.abc import Iterator
from dataclasses import replace

from tl_cyclic.cli.options import GPT2

from .harness import BenchmarkResult
from .host import benchmark_host_overhead
from .runs import benchmark_hybrid, benchmark_intervene, benchmark_precision, benchmark_record
from .studies import benchmark_steer_text
from .workloads import BenchmarkConfig

CPU_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", GPT2)
GPU_MODELS = ("llama-8b-shape", "llama-1b-shape")


def benchmark_targets(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Run this device's suites on two models, or on the one that `--model` names.

    On a CPU, the bulk jobs omit TransformerLens, which would double the time.
    """
    names = GPU_MODELS if config.is_gpu else CPU_MODELS
    last_suite = benchmark_precision if config.is_gpu else benchmark_steer_text
    for name in [config.model_name] if config.model_name else names:
        model_config = replace(config, model_name=name, has_lens_baselines=config.is_gpu)
        for run_suite in (benchmark_record, benchmark_intervene, last_suite):
            for result in run_suite(model_config):
                yield replace(result, job=f"{name.rpartition('/')[2]}, {result.job}")
    yield from benchmark_host_overhead(config)
    if not config.is_gpu:
        yield from benchmark_hybrid(config)
