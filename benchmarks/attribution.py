"""Benchmark `attribute` and head ablations against transformers and TransformerLens."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import tl_cyclic as tc
from tl_cyclic.models import Model

from .baselines import (
    LENS,
    TRANSFORMERS,
    Baseline,
    Batch,
    LensBaseline,
    build_runs,
    compute_log_probs,
    merge_outputs,
    select_matmul_backend,
)
from .harness import BenchmarkResult, Run, compare_speed
from .workloads import BenchmarkConfig, get_label_token_ids, make_month_task

_CACHED_HOOKS = ("attn.hook_z", "hook_mlp_out", "hook_embed", "hook_pos_embed")


@torch.no_grad()
def _attribute_with_cache(
    model: Model, prompts: list[str], layer: int, directions: Float[Tensor, "direction width"]
) -> Float[Tensor, "prompt head*direction"]:
    """Project each head's output at the last token onto `directions`."""
    contributions = torch.empty(len(prompts), (layer + 1) * model.cfg.n_heads * len(directions))
    for indices, tokens, last_positions, _ in LensBaseline(model).build_batches(prompts):
        with select_matmul_backend(model):
            _, cache = model.run_with_cache(
                tokens,
                names_filter=lambda name: name.endswith(_CACHED_HOOKS),
                stop_at_layer=layer + 1,
            )
        last_token_cache = {
            name: activation[range(len(indices)), last_positions][:, None]
            for name, activation in cache.cache_dict.items()
        }
        # The decomposition requires the later layers' entries, although it omits them.
        placeholder = last_token_cache["blocks.0.attn.hook_z"]
        for later_layer in range(layer + 1, model.cfg.n_layers):
            last_token_cache[f"blocks.{later_layer}.attn.hook_z"] = placeholder
        components, labels = type(cache)(last_token_cache, model).get_full_resid_decomposition(
            layer + 1, expand_neurons=False, pos_slice=-1, return_labels=True
        )
        projections = components[["H" in label for label in labels]] @ directions.to(components).T
        contributions[indices] = projections.transpose(0, 1).flatten(1).float().cpu()
    return contributions


@torch.no_grad()
def _attribute_with_hooks(
    baseline: Baseline, prompts: list[str], layer: int, directions: Float[Tensor, "direction width"]
) -> Float[Tensor, "prompt head*direction"]:
    """Project each head's output at the last token inside a hook, and cache nothing."""
    output_weights = [block.attn.W_O for block in baseline.model.blocks[: layer + 1]]
    readouts = [weights @ directions.to(weights).T for weights in output_weights]
    projections: list[Tensor] = []

    def project_heads(batch: Batch, readout: Tensor, z: Tensor) -> None:
        projections.append(torch.einsum("bhd,hdk->bhk", batch.select_last(z), readout).flatten(1))

    batches = list(baseline.build_batches(prompts, layer))
    outputs = []
    for batch in batches:
        hooks = [
            (index, "z", partial(project_heads, batch, readout))
            for index, readout in enumerate(readouts)
        ]
        baseline.run(batch, hooks, layer)
        outputs.append(torch.cat(projections, dim=1))
        projections.clear()
    return merge_outputs(batches, outputs)


def _measure_peak_gigabytes(run: Run) -> float:
    """Return the peak of torch's CPU allocations during `run`, above the level at its start."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max() / 1e9


def benchmark_attribute(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `attribute` against hooks on transformers, a cache's decomposition and `record`."""
    model = config.get_model()
    task = make_month_task(few_shot=True)
    if config.is_check:
        task = task.sample(24)
    layer = model.cfg.n_layers * 3 // 4
    probe = tc.FourierProbe([12]).fit(tc.record(model, task, layer)[layer], task.table["total"])

    def run_attribute() -> np.ndarray:
        result = tc.attribute(model, task, probe)
        return result.parts[:, result.table["head"].notna()].reshape(len(task), -1)

    arguments = (task.prompts, layer, torch.tensor(probe.coef_))
    baseline = partial(_attribute_with_cache, model, *arguments)
    runs = build_runs(config.get_baselines(), lambda item: _attribute_with_hooks(item, *arguments))
    job = f"attribute, {len(task)} two-shot months"
    if not config.is_check:
        job += f", in {_measure_peak_gigabytes(run_attribute):.2f} GB"
        job += f" against {_measure_peak_gigabytes(baseline):.2f}"
    yield from compare_speed(
        job,
        run_attribute,
        runs | {LENS: baseline, "record": partial(tc.record, model, task, layer)},
        repeats=config.repeats,
        expected={"record": baseline()},
        tolerance=config.get_tolerance(1e-3),
        target={TRANSFORMERS: 2, LENS: 10, "record": 1 / 1.5},
    )


def benchmark_head_ablations(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the zero ablation of each head against one forward pass per head."""
    model = config.get_model()
    task = tc.tasks.weekday_sequence().sample(config.select(7, 35))
    heads = list(product(range(model.cfg.n_layers), range(model.cfg.n_heads)))
    if config.is_check:
        heads = heads[:: model.cfg.n_heads + 1]
    token_ids = get_label_token_ids(model, task)
    edits = [tc.Intervention(torch.zeros_like, layer, site=tc.Heads(head)) for layer, head in heads]

    def zero_head(batch: Batch, head: int, z: Tensor) -> Tensor:
        z[range(len(z)), batch.last_positions, head] = 0
        return z

    @torch.no_grad()
    def ablate_with_hooks(baseline: Baseline) -> Tensor:
        batch = next(baseline.build_batches(task.prompts))
        outputs = []
        for layer, head in heads:
            logits = baseline.run(batch, [(layer, "z", partial(zero_head, batch, head))])
            outputs.append(compute_log_probs(logits, token_ids))
        return merge_outputs([batch], [torch.stack(outputs, dim=1)]).transpose(0, 1)

    yield from compare_speed(
        f"ablate each of {len(heads)} heads on {len(task)} prompts",
        partial(tc.intervene, model, task, edits, tokens=token_ids),
        build_runs(config.get_baselines(), ablate_with_hooks),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-4),
        target={TRANSFORMERS: 4, LENS: 15},
    )
