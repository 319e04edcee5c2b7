"""Benchmark `compute_loss` and `record(edits=)` against transformers with hand-written hooks."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from pydoc_data.topics import topics

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

import tl_cyclic as tc
from tl_cyclic.models import Model

from .baselines import TRANSFORMERS, TransformersBaseline, build_runs, select_matmul_backend
from .harness import BenchmarkResult, compare_speed
from .workloads import BenchmarkConfig, get_middle_layer, make_month_task

_LINE_WIDTH = 80


def _make_additions(model: Model, count: int) -> list[tc.edits.Add]:
    generator = torch.Generator().manual_seed(0)
    return list(map(tc.edits.Add, torch.randn(count, model.cfg.d_model, generator=generator)))


def _make_documents(model: Model, count: int, token_count: int) -> list[str]:
    """Return wrapped prose of about equal length, so that the baseline needs little padding."""
    texts = sorted(topics.values(), key=len, reverse=True)[:count]
    wrapped = [textwrap.fill(" ".join(text.split()), _LINE_WIDTH) for text in texts]
    options = {"add_special_tokens": False, "truncation": True, "max_length": token_count}
    return model.tokenizer.batch_decode(model.tokenizer(wrapped, **options)["input_ids"])


def _to_mask(tokens: tc.TokenTable, shape: Sequence[int]) -> Bool[Tensor, "document position"]:
    mask = torch.zeros(*shape, dtype=torch.bool)
    mask[tokens.table["document"].tolist(), tokens.table["position"].tolist()] = True
    return mask


@torch.no_grad()
def _compute_baseline_loss(
    baseline: TransformersBaseline,
    documents: list[str],
    edited: tc.TokenTable,
    scored: tc.TokenTable,
    edits: Sequence[Callable],
    *,
    unembeds_all: bool,
) -> Float[Tensor, "edit row"]:
    """Run one batch of all documents for each edit."""
    (batch,) = baseline.build_batches(documents)
    ids = batch.tokens[batch.indices.argsort()]
    is_edited = _to_mask(edited, ids.shape).to(ids.device)
    is_scored = _to_mask(scored, ids.shape).to(ids.device)
    module = baseline.module

    def apply_edit(edit: Callable, block: object, args: tuple, hidden: Tensor) -> None:
        hidden[is_edited] = edit(hidden[is_edited]).to(hidden)

    losses = []
    for edit in edits:
        block = baseline.blocks[get_middle_layer(baseline.model)]
        with (
            block.register_forward_hook(partial(apply_edit, edit)),
            select_matmul_backend(baseline.model),
        ):
            if unembeds_all:
                logits = module(ids, use_cache=False).logits[is_scored]
            else:
                hidden = module.base_model(ids, use_cache=False).last_hidden_state
                logits = module.get_output_embeddings()(hidden[is_scored])
        losses.append(cross_entropy(logits.float(), ids.roll(-1)[is_scored], reduction="none"))
    return torch.stack(losses).cpu()


def benchmark_loss(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the loss on line breaks, under edits of most tokens at the middle layer."""
    model = config.get_model()
    sizes = (16, 1000) if config.is_gpu else config.select((4, 128), (4, 400), check=(2, 40))
    documents = _make_documents(model, *sizes)
    tokens = tc.label_tokens(model, documents, count=tc.tasks.count_line_characters)
    edited = tokens.query("count >= 20")
    # tl_cyclic would skip an unscored last line, so the end of each document is scored too.
    is_end = tokens.table.groupby("document").cumcount(ascending=False) == 1
    scored = tokens[is_end | (tokens.table["next_token"] == "\n")]
    edits = _make_additions(model, config.select(10, 10, check=2))
    baseline = TransformersBaseline(model, config.get_module())
    run_baseline = partial(_compute_baseline_loss, baseline, documents, edited, scored, edits)
    yield from compare_speed(
        f"compute_loss, {len(tokens):,} tokens × {len(edits)} edits",
        partial(
            tc.compute_loss, model, scored, edits, layer=get_middle_layer(model), position=edited
        ),
        {
            f"{TRANSFORMERS} with logits for the scored tokens": partial(
                run_baseline, unembeds_all=False
            ),
            f"{TRANSFORMERS} with all logits": partial(run_baseline, unembeds_all=True),
        },
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-4),
    )


def benchmark_record_edits(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the last layer's activations, under edits of the last token at the middle layer."""
    model = config.get_model()
    table = make_month_task(few_shot=True).table
    prompts = table["prompt"].tolist()[:: 1 if config.is_gpu else 12][: config.select(300, 300, 2)]
    edit_layer = get_middle_layer(model)
    layer = model.cfg.n_layers - 1
    edits = _make_additions(model, config.select(50, 50, check=3))
    interventions = [tc.Intervention(edit, edit_layer) for edit in edits]
    variants = config.get_baselines()[TRANSFORMERS]
    assert isinstance(variants, dict)
    baselines = {f"{TRANSFORMERS} ({name})": baseline for name, baseline in variants.items()}
    yield from compare_speed(
        f"record, {len(prompts)} two-shot months × {len(edits)} edits",
        lambda: tc.record(model, prompts, layer, edits=interventions)[layer],
        build_runs(baselines, methodcaller("record_edited", prompts, edits, edit_layer, layer)),
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-4),
        target=20,
    )
