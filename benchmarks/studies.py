"""Benchmark the studies against implementations with transformers and TransformerLens."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import tl_cyclic as tc
from tl_cyclic.edits import CENTROID_METHODS, MANIFOLD_METHODS
from tl_cyclic.models import is_gated
from tl_cyclic.studies.walk.path_scores import compute_mean_curves

from .baselines import (
    LENS,
    TRANSFORMERS,
    Baseline,
    LensBaseline,
    apply_edits,
    build_runs,
    compute_log_probs,
    select_matmul_backend,
)
from .harness import BenchmarkResult, compare_speed
from .workloads import (
    BenchmarkConfig,
    fit_month_probe,
    get_label_token_ids,
    get_middle_layer,
    make_month_task,
    make_unrelated_texts,
)


def benchmark_steering(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `accuracy` and `steering_matrix`."""
    model = config.get_model()
    task = make_month_task(few_shot=True).sample(config.select(40, 274, check=8))
    probe = fit_month_probe(model)
    layer = get_middle_layer(model)
    token_ids = get_label_token_ids(model, task)

    def compute_answer_probabilities(baseline: Baseline) -> Tensor:
        log_probs = baseline.intervene(task.prompts, [torch.clone], layer, token_ids)[0]
        return log_probs.exp()[range(len(task)), task.answer_indices]

    yield from compare_speed(
        f"accuracy, {len(task)} two-shot months",
        lambda: tc.accuracy(model, task).table["probability"],
        build_runs(config.get_baselines(), compute_answer_probabilities),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-4),
    )
    subset = task.sample(config.select(4, 16, check=2))
    edits = [tc.FourierEdit(probe, to=value) for value in task.cycle.numbers]

    def steer_with_hooks(baseline: Baseline) -> Tensor:
        all_edits = [*edits, *map(tc.Placebo, edits)]
        log_probs = baseline.intervene(subset.prompts, all_edits, layer, token_ids)
        return log_probs[: len(edits)].softmax(-1).mean(1)

    yield from compare_speed(
        f"steering_matrix, {len(subset)} two-shot months",
        lambda: tc.steering_matrix(model, subset, probe, layer=layer, held_out_only=False).matrix(),
        build_runs(config.get_baselines(), steer_with_hooks),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-3),
    )


@torch.no_grad()
def _walk_with_hooks(baseline: Baseline, task: tc.Task, layer: int, steps: int) -> np.ndarray:
    """Return a walk's mean probabilities, with one batch of all prompts per method and step."""
    X = baseline.record(task.prompts, layer)
    labels = task.answer_indices
    folds = task.table["template"].factorize()[0]
    token_ids = get_label_token_ids(baseline.model, task)
    train_masks = (folds != fold for fold in np.unique(folds))
    manifolds = [
        tc.CyclicManifold().fit(X[mask], labels[mask], folds[mask]) for mask in train_masks
    ]
    batch = next(baseline.build_batches(task.prompts, batch_size=len(task)))
    folds = folds[batch.indices]
    labels = labels[batch.indices]
    log_probs = []
    for method, fraction in product(MANIFOLD_METHODS, np.linspace(0, 1, steps)):
        edits = [
            tc.ManifoldEdit(
                manifold,
                to=(labels[folds == fold] + 3) % 7,
                start=labels[folds == fold] if method in CENTROID_METHODS else None,
                fraction=fraction,
                method=method,
            )
            for fold, manifold in enumerate(manifolds)
        ]
        edit = partial(apply_edits, edits, torch.tensor(folds), batch.last_positions)
        logits = baseline.run(batch, [(layer, "resid_post", edit)])
        log_probs.append(compute_log_probs(logits, token_ids))
    paths_by_method = torch.stack(log_probs).cpu().unflatten(0, (-1, steps)).transpose(1, 2).numpy()
    curves = [compute_mean_curves(paths, labels, wraps=True) for paths in paths_by_method]
    return np.hstack([curve["probability"] for curve in curves])


def benchmark_walk(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `walk` on weekdays, with every method."""
    model = config.get_model()
    task = tc.tasks.weekday_sequence()
    steps = config.select(5, 50, check=3)
    layer = model.cfg.n_layers * 3 // 4
    run_baseline = partial(_walk_with_hooks, task=task, layer=layer, steps=steps)
    yield from compare_speed(
        f"walk, weekdays, 5 folds × {steps} steps × {len(MANIFOLD_METHODS)} methods",
        lambda: tc.walk(model, task, layer=layer, steps=steps).curves["probability"],
        build_runs(config.get_baselines(), run_baseline),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-3),
        target=config.select(2, 10),
    )


def benchmark_steer_text(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `steer_text` with an identity edit, whose tokens must equal those of `generate`."""
    model = config.get_model()
    token_count = config.select(20, 20, check=8)
    prompts = [f"On {day} I" for day in tc.tasks.WEEKDAYS.labels]
    if config.is_full:
        prompts += [f"In {month} we" for month in tc.tasks.MONTHS.labels]
    tokens = model.to_tokens(prompts)

    def run_steer_text() -> list[list[int]]:
        result = tc.steer_text(
            model, prompts, torch.clone, layer=0, gate=tc.tasks.WEEKDAYS, max_new_tokens=token_count
        )
        return [generated[:token_count] for generated in result.tokens]

    def run_generate(generator: Any, **options: Any) -> Tensor:
        with select_matmul_backend(model):
            output = generator.generate(
                tokens, do_sample=False, max_new_tokens=token_count, **options
            )
        return output[:, -token_count:].cpu()

    padding = {"attention_mask": torch.ones_like(tokens), "pad_token_id": 0}
    runs = {
        f"{TRANSFORMERS}' generate": partial(run_generate, config.get_module(), **padding),
        f"{LENS}'s generate": partial(run_generate, model, verbose=False),
    }
    yield from compare_speed(
        f"steer_text, {len(prompts)} × {token_count} tokens",
        run_steer_text,
        runs,
        repeats=config.repeats,
        tolerance=0,
        target=1 / 1.1,
    )


@torch.no_grad()
def _run_blocks(
    baseline: Baseline, texts: list[str], batch_size: int, *, count_firings: bool = False
) -> Float[Tensor, " neuron"]:
    """Run every block without the unembedding. Return the firings, or zeros if not counted."""
    model = baseline.model
    layer_count = model.cfg.n_layers
    firings = torch.zeros(layer_count, model.cfg.d_mlp)

    def add_firings(layer: int, token_mask: Tensor, activation: Tensor) -> None:
        magnitude = activation.abs() if is_gated(model, layer) else activation
        firings[layer] += (magnitude > 0.5)[token_mask].sum(dim=0).cpu()

    for batch in baseline.build_batches(texts, batch_size=batch_size):
        token_mask = torch.arange(batch.tokens.shape[1]) <= batch.last_positions[:, None]
        token_mask = token_mask.to(batch.tokens.device)
        token_mask &= batch.tokens != model.tokenizer.bos_token_id
        hooks = [
            (layer, "neurons", partial(add_firings, layer, token_mask))
            for layer in range(layer_count if count_firings else 0)
        ]
        baseline.run(batch, hooks, layer_count - 1)
    return firings.flatten()


def benchmark_compare_pairs(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time `compare_pairs` on every neuron against forward passes that count nothing."""
    model = config.get_model()
    # The name, the texts and the baseline's batch size.
    cases = [
        ("short texts", tc.tasks.sample_texts()["text"].tolist(), 32),
        ("texts of 400 words", make_unrelated_texts(model, 8, 400, 400), 2),
    ]

    def run_compare_pairs(pairs: object) -> np.ndarray:
        table = tc.compare_pairs(model, pairs, tc.Neurons()).table
        return table["firings_original"] + table["firings_transformed"]

    for name, texts, batch_size in config.select(cases[:1], cases):
        if config.is_check:
            texts = texts[::10]
        pairs = tc.minimal_pairs(texts, tc.strip_digits)
        all_texts = [*texts, *pairs.table["transformed"]]
        run_blocks = partial(_run_blocks, texts=all_texts, batch_size=batch_size)
        yield from compare_speed(
            f"compare_pairs, every neuron, {len(texts)} pairs of {name}",
            partial(run_compare_pairs, pairs),
            build_runs(config.get_baselines(has_common_prefix=False), run_blocks),
            repeats=config.repeats,
            expected=run_blocks(LensBaseline(model), count_firings=True),
            tolerance=config.get_tolerance(1e-3),
            target={TRANSFORMERS: 1, LENS: 1.3},
        )
