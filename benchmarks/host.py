"""The host's share of a run, which limits a GPU, on 32 layers of negligible width on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tl_cyclic as tc
from tl_cyclic.engine import budget
from tl_cyclic.models import Model

from .baselines import get_resid_hook_name
from .harness import BUDGET, BenchmarkResult, compute_relative_error, measure_time
from .workloads import IS_HOOKED, BenchmarkConfig

_LAST_LAYER = 31
_PROMPT_LENGTH = 16
_VOCABULARY_SIZE = 999
_MAX_SECONDS_PER_NODE = 1e-6
_MAX_SECONDS_PER_CALL = 0.025
_MAX_OPERATORS_PER_LAYER = 48
_TOLERANCE = 1e-3


class OperatorCounter(TorchDispatchMode):
    """Count the operators whose schema does not declare a view."""

    operator_count = 0

    def __torch_dispatch__(
        self, operator: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        self.operator_count += not operator.is_view
        return operator(*args, **kwargs or {})


def _build_narrow_llama() -> Model:
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=_LAST_LAYER + 1,
        hidden_size=4,
        intermediate_size=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=_VOCABULARY_SIZE,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    module = LlamaForCausalLM(config)
    return build_bridge_from_module(module, "LlamaForCausalLM", hf_config=config).eval()


def _count_operators(run: Callable[[], object]) -> int:
    with OperatorCounter() as counter:
        run()
    return counter.operator_count


def benchmark_host_overhead(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Measure the time for each node outside the layers, a small call, and a layer's operators."""
    if IS_HOOKED:
        return
    model = _build_narrow_llama()
    shape = (config.select(16384, 16384, check=64), _PROMPT_LENGTH)
    prompts = np.random.default_rng(0).integers(_VOCABULARY_SIZE, size=shape).tolist()
    node_count = len({tuple(ids[: end + 1]) for ids in prompts for end in range(_PROMPT_LENGTH)})

    def measure_record(inputs: list, layer: int, repeats: int) -> tuple[float, float]:
        """Return the best time of `record`, and the error of its first prompts."""
        run = partial(tc.record, model, inputs, layer)
        runs = [measure_time(run) for _ in range(1 if config.is_check else repeats)]
        with torch.no_grad():
            _, cache = model.run_with_cache(torch.tensor(inputs[:64]))
        expected = cache[get_resid_hook_name(layer)][:, -1]
        error = compute_relative_error(runs[-1][1][layer][:64], expected)
        return min(seconds for seconds, _ in runs), error

    seconds, error = measure_record(prompts[:1], _LAST_LAYER, 30)
    job = f"record, one prompt of {_PROMPT_LENGTH} tokens"
    yield BenchmarkResult(job, BUDGET, error, _TOLERANCE, seconds, _MAX_SECONDS_PER_CALL, target=1)

    with patch.object(budget, "CPU_BATCH_TOKENS", budget.MAX_BATCH_TOKENS):  # as on a GPU
        one_layer_seconds, _ = measure_record(prompts, 0, 5)
        all_layers_seconds, error = measure_record(prompts, _LAST_LAYER, 2)
    seconds = one_layer_seconds - (all_layers_seconds - one_layer_seconds) / _LAST_LAYER
    job = f"record, {node_count:,} nodes at {1e6 * seconds / node_count:.2f} µs outside the layers"
    max_seconds = _MAX_SECONDS_PER_NODE * node_count
    yield BenchmarkResult(job, BUDGET, error, _TOLERANCE, seconds, max_seconds, target=1)

    branches = [prompts[0][:12] + ids[12:] for ids in prompts[:32]]
    for name, inputs in {"one prompt": prompts[:1], "prompts that branch": branches}.items():
        _, error = measure_record(inputs, _LAST_LAYER, 1)
        first_count, last_count = (
            _count_operators(partial(tc.record, model, inputs, layer)) for layer in (0, _LAST_LAYER)
        )
        operator_count = (last_count - first_count) / _LAST_LAYER
        yield BenchmarkResult(
            f"record, {name}",
            f"{operator_count:.1f} non-view operators a layer; "
            f"the target is {_MAX_OPERATORS_PER_LAYER}",
            error,
            _TOLERANCE,
            meets_target=operator_count <= _MAX_OPERATORS_PER_LAYER,
        )
