"""Benchmark `record`, `intervene` and the hooks against transformers and TransformerLens."""

import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

import tl_cyclic as tc
from tl_cyclic.errors import PlainBatchesWarning
from tl_cyclic.models import Model
from tl_cyclic.tokenization.tokens import tokenize

from .baselines import (
    LENS,
    TRANSFORMERS,
    LensBaseline,
    TransformersBaseline,
    apply_edits,
    build_nnsight_recorder,
    build_runs,
    get_resid_hook_name,
)
from .flops import count_tree_flops, measure_peak_flop_rate
from .harness import BenchmarkResult, Run, compare_speed, compute_row_errors
from .workloads import (
    IS_HOOKED,
    BenchmarkConfig,
    copy_module,
    fit_month_probe,
    get_label_token_ids,
    get_middle_layer,
    make_addition_task,
    make_long_texts,
    make_month_task,
    make_unrelated_texts,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_GPU_TARGET_EFFICIENCY = 0.75


class RecordCase(NamedTuple):
    """The prompts of one recording, and its targets."""

    name: str
    prompts: list[str]
    target: float  # the speedup over the faster variant of transformers
    target_efficiency: float | None = None


def _list_record_cases(config: BenchmarkConfig, model: Model) -> list[RecordCase]:
    """Return the cases of this device and mode. Only large jobs can saturate a GPU."""
    months = make_month_task(few_shot=True).prompts
    long_name = f"unrelated texts of {min(2000, model.cfg.n_ctx):,} tokens"
    short_name = "unrelated texts of 10–40 words"
    medium_name = "unrelated texts of 400 words"
    if config.is_gpu:
        large_cases = [
            ("two-shot additions", make_addition_task(few_shot=True, prompt_count=9000).prompts, 2),
            (short_name, make_unrelated_texts(model, 4096, 10, 40), 1),
            (medium_name, make_unrelated_texts(model, 256, 400, 400), 1),
            (long_name, make_long_texts(model, 32, 2000), 1),
        ]
        cases = [RecordCase("two-shot months", months, 2)]
        cases += [RecordCase(*case, _GPU_TARGET_EFFICIENCY) for case in large_cases]
    else:
        cases = [
            RecordCase("two-shot months", months, 2.5),
            RecordCase(short_name, make_unrelated_texts(model, 128, 10, 40), 1.25),
            RecordCase(medium_name, make_unrelated_texts(model, 4, 400, 400), 1),
            RecordCase(long_name, make_long_texts(model, 2, 2000), 1),
        ]
    if config.is_full:
        cases += [
            RecordCase("two-shot additions", make_addition_task(few_shot=True).prompts, 2.5),
            RecordCase("zero-shot months", make_month_task(few_shot=False).prompts, 1.25),
            RecordCase("zero-shot additions", make_addition_task(few_shot=False).prompts, 1.25),
        ]
    for case in cases:
        random.Random(0).shuffle(case.prompts)
    if config.is_check:
        return [case._replace(prompts=case.prompts[:16]) for case in cases[:2]]
    return cases


def _record_on_cpu(model: Model, prompts: list[str], layer: int) -> Tensor:
    return tc.record(model, prompts, layer)[layer].cpu()


def benchmark_record(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the recording of the middle layer, on prompts with and without shared prefixes."""
    model = config.get_model()
    layer = get_middle_layer(model)
    record_with_nnsight = None
    if config.is_full and find_spec("nnsight"):
        baseline = TransformersBaseline(model, config.get_module())
        record_with_nnsight = build_nnsight_recorder(baseline, layer)
    for name, prompts, target, target_efficiency in _list_record_cases(config, model):
        lower_bound = None
        if not config.is_check:
            lower_bound = count_tree_flops(model, prompts, layer) / measure_peak_flop_rate(model)
        baselines = config.get_baselines(has_common_prefix="unrelated" not in name)
        runs = build_runs(baselines, methodcaller("record", prompts, layer))
        if record_with_nnsight:
            runs["nnsight"] = partial(record_with_nnsight, prompts)
        yield from compare_speed(
            f"record, {len(prompts)} {name}",
            partial(_record_on_cpu, model, prompts, layer),
            runs,
            repeats=config.repeats,
            tolerance=config.get_tolerance(1e-4),
            target={TRANSFORMERS: target},
            lower_bound=lower_bound,
            target_efficiency=target_efficiency,
        )
    prompts = make_month_task(few_shot=False).prompts[:1]
    baselines = config.get_baselines(has_common_prefix=False) | {LENS: LensBaseline(model)}
    yield from compare_speed(
        "record, one short prompt",
        partial(_record_on_cpu, model, prompts, layer),
        build_runs(baselines, methodcaller("record", prompts, layer)),
        repeats=config.select(15, 15, check=1),
        tolerance=config.get_tolerance(1e-4),
        target={LENS: 1 / 1.25},
    )


def benchmark_hybrid(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `record` at the last layer of a hybrid of recurrent and attention layers."""
    if IS_HOOKED:
        return
    config = replace(config, model_name="hybrid-shape", has_lens_baselines=False)
    model = config.get_model()
    prompts = make_month_task(few_shot=True).prompts[: 8 if config.is_check else None]
    layer = model.cfg.n_layers - 1
    run_record = partial(_record_on_cpu, model, prompts, layer)

    def record_in_plain_batches() -> Tensor:
        third_party_hook = (get_resid_hook_name(0), lambda activation, hook: None)
        with (
            model.hooks([third_party_hook]),
            warnings.catch_warnings(action="ignore", category=PlainBatchesWarning),
        ):
            return run_record()

    runs = build_runs(config.get_baselines(), methodcaller("record", prompts, layer))
    yield from compare_speed(
        f"record on Qwen3.5's blocks, {len(prompts)} two-shot months",
        run_record,
        {"plain batches": record_in_plain_batches, **runs},
        repeats=config.select(2, 3, check=1),
        tolerance=config.get_tolerance(1e-4),
        target={"plain batches": 3, TRANSFORMERS: 1},
    )


def benchmark_precision(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Compare the mean errors of tl_cyclic and TransformerLens in half precision.

    The reference is transformers on the same weights, upcast to float32.
    """
    config = replace(config, dtype="bfloat16") if config.dtype == "float32" else config
    model = config.get_model()
    layer = get_middle_layer(model)
    task = make_month_task(few_shot=True)
    prompt_count = 2 if config.is_check else 256 if config.is_gpu else 16
    months = task.prompts[:prompt_count]
    token_ids = get_label_token_ids(model, task)
    reference = TransformersBaseline(model, copy_module(config.get_module(), torch.float32))
    prompt_lists = {
        "two-shot months": months,
        "unrelated texts of 10–40 words": make_unrelated_texts(model, prompt_count, 10, 40),
    }
    if not config.is_check:
        prompt_lists["long texts"] = make_long_texts(model, 4 if config.is_gpu else 1, 2000)
    cases = {
        f"record, {len(prompts)} {name}": (
            _record_on_cpu(model, prompts, layer),
            methodcaller("record", prompts, layer),
        )
        for name, prompts in prompt_lists.items()
    }
    cases[f"intervene, {len(months)} two-shot months"] = (
        tc.intervene(model, months, [torch.neg], layer=layer, tokens=token_ids),
        methodcaller("intervene", months, [torch.neg], layer, token_ids),
    )
    for job, (output, run_baseline) in cases.items():
        expected = run_baseline(reference)
        error = float(compute_row_errors(output, expected).mean())
        lens_error = float(compute_row_errors(run_baseline(LensBaseline(model)), expected).mean())
        yield BenchmarkResult(
            f"{job}, against float32",
            f"the mean error is {error:.4g}, and the target is {LENS}'s {lens_error:.4g}",
            error,
            config.get_tolerance(0),
            meets_target=error <= lens_error,
        )


def benchmark_record_under_hooks(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `record` with an ablation hook on the model, against `record` with no hooks."""
    model = config.get_model()
    layer = get_middle_layer(model)
    prompts = make_month_task(few_shot=True).prompts
    if config.is_check:
        prompts = prompts[:16]
    ablation = tc.edits.Ablation(range(100))

    def run_under_hooks(run: Run, hooks: list) -> Tensor:
        with model.hooks(hooks):
            return run()

    def record_unbatched() -> Tensor:
        hook_name = get_resid_hook_name(layer)
        caches = [
            model.run_with_cache(model.to_tokens(prompt), names_filter=hook_name)[1]
            for prompt in prompts[:8]
        ]
        return torch.cat([cache[hook_name][:, -1] for cache in caches]).cpu()

    def run_record() -> Tensor:
        return tc.record(model, prompts, layer)[layer][:8]

    for position in (-1, "all"):
        hooks = tc.edit_hooks(model, ablation, layer - 1, site="neurons", position=position)
        yield from compare_speed(
            f"record under edit_hooks at position {position}",
            partial(run_under_hooks, run_record, hooks),
            {"no hooks": run_record},
            repeats=config.select(5, 5, check=1),
            expected=run_under_hooks(record_unbatched, hooks),
            tolerance=config.get_tolerance(1e-4),
            target=1 / 1.3,
        )


def benchmark_experts(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `record` on a mixture of experts in bfloat16."""
    config = replace(config, model_name=GRANITE, dtype="bfloat16")
    model = config.get_model()
    prompts = make_month_task(few_shot=True).prompts
    layer = get_middle_layer(model)
    yield from compare_speed(
        f"record on Granite, {len(prompts)} two-shot months",
        partial(_record_on_cpu, model, prompts, layer),
        build_runs(config.get_baselines(), methodcaller("record", prompts, layer)),
        repeats=config.repeats,
        tolerance=0.25,  # rounding routes some tokens to other experts
        target={TRANSFORMERS: 2},
    )


def benchmark_intervene(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `intervene` with many edits against batches with a row for each edit and prompt."""
    model = config.get_model()
    task = make_month_task(few_shot=True)
    probe = fit_month_probe(model)
    layer = get_middle_layer(model)
    token_ids = get_label_token_ids(model, task)
    table = task.table if config.is_gpu else task.table.query("start_label == 'March'")
    prompts = table["prompt"].tolist()[: 3 if config.is_check else None]
    for edit_count in config.select([12], [12, 50], check=[3]):
        edits = [tc.FourierEdit(probe, to=value) for value in range(edit_count)]
        arguments = (prompts, edits, layer, token_ids)
        runs = build_runs(config.get_baselines(), methodcaller("intervene", *arguments))
        if IS_HOOKED:
            runs["start_at_layer"] = partial(LensBaseline(model).intervene_from_layer, *arguments)
        yield from compare_speed(
            f"intervene, {len(prompts)} two-shot months × {edit_count} edits",
            partial(tc.intervene, model, prompts, edits, layer=layer, tokens=token_ids),
            runs,
            repeats=config.repeats,
            tolerance=config.get_tolerance(1e-4),
            target={TRANSFORMERS: 5 if config.is_gpu else 4, "start_at_layer": 2},
        )


@torch.no_grad()
def benchmark_hook_overhead(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time a forward pass with a `Recorder` and a `FourierEdit`, against one with no hooks."""
    model = config.get_model()
    prompts = make_addition_task(few_shot=False).prompts[:32]
    edit = tc.FourierEdit(fit_month_probe(model), to=7)
    layer = get_middle_layer(model)
    hooks = [*tc.edit_hooks(model, edit, layer=layer), *tc.Recorder(model, layer + 1).hooks]
    last_positions = torch.tensor([len(ids) - 1 for ids in tokenize(model, prompts, None)])

    def apply_reference_edit(activation: Tensor, hook: object) -> Tensor:
        return apply_edits([edit], torch.zeros_like(last_positions), last_positions, activation)

    def run_forward(fwd_hooks: list) -> Tensor:
        logits = model.run_with_hooks(prompts, fwd_hooks=fwd_hooks, padding_side="right")
        return logits[range(len(prompts)), last_positions].cpu()

    yield from compare_speed(
        f"forward pass of {len(prompts)} short prompts, with a Recorder and an edit",
        partial(run_forward, hooks),
        {"no hooks": partial(run_forward, [])},
        repeats=config.select(5, 40, check=1),
        expected=run_forward([(get_resid_hook_name(layer), apply_reference_edit)]),
        tolerance=config.get_tolerance(1e-4),
        target=0.97,
    )
