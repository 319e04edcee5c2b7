"""Benchmark the audit: its verdicts where the answer is known, and the speed of its scan.

`UNRELATED_LISTS` are model-written, after the test of shape was fixed. None has a natural order.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import tl_cyclic as tc
from tests.handcrafted_models import build_zeroed_model
from tests.handcrafted_rings import EXPECTED_VERDICTS, audit_ring_circuit
from tl_cyclic.models import Model
from tl_cyclic.studies.audit import AuditConfig, AuditContext, SensitivityScan, build_scan
from tl_cyclic.studies.scoring import StudyContext

from .baselines import get_resid_hook_name, select_matmul_backend
from .harness import BenchmarkResult, compare_speed
from .workloads import BenchmarkConfig

FIRST_SEED = 29_000_000
MAX_ERROR_RATE = 0.05
UNRELATED_LISTS = (
    "hammer pillow ocean ticket butter ladder violin",
    "anchor carpet thunder wallet onion mirror saddle pencil",
    "engine feather castle pepper button glacier trumpet basket needle",
    "jacket volcano spoon library magnet turtle ribbon cement lantern orchard",
    "compass noodle curtain falcon battery meadow kettle statue helmet pebble tunnel",
    "blanket rocket cherry museum shovel dolphin envelope chimney marble bicycle sponge harbor",
    "borrow whisper climb polish refuse wander melt",
    "fragile noisy purple honest sticky ancient hollow clever",
    "justice boredom luck theory custom mercy chaos debt irony",
    "plumber lawyer baker pilot nurse farmer actor judge tailor chemist",
    "Peru Norway Kenya Vietnam Canada Greece Nepal Cuba Jordan Poland Fiji",
    "Maria Kevin Ahmed Susan Pedro Nina Oscar Grace Ivan Chloe Derek Priya",
    "mango carrot garlic walnut cabbage peach celery",
    "tennis rugby boxing hockey golf rowing cricket fencing",
    "Toyota Nike Samsung Pepsi Boeing Lego Visa Canon Shell",
    "oak tulip fern cactus maple bamboo moss ivy rose wheat",
    "guitar flute drum cello banjo organ harp tuba clarinet accordion saxophone",
    "Lisbon Osaka Denver Cairo Perth Quito Dublin Mumbai Toronto Lagos Vienna Havana",
    "quickly under because yellow seventeen banana sing although",
    "velvet granite rubber glass leather clay nylon cork plaster",
)


def benchmark_audit_verdicts(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Count the correct verdicts on handcrafted circuits, and the ordered shapes of word lists."""
    handcrafted_model = build_zeroed_model(SimpleNamespace(family="llama"))
    seeds = range(FIRST_SEED, FIRST_SEED + config.select(20, 100, check=2))
    for circuit, expected_verdicts in EXPECTED_VERDICTS.items():
        tables = [audit_ring_circuit(handcrafted_model, circuit, seed).table for seed in seeds]
        for question, expected in expected_verdicts.items():
            counts = Counter(table.set_index("question")["verdict"][question] for table in tables)
            outcome = f"{counts.pop(expected, 0)}/{len(seeds)} {expected} {dict(counts) or ''}"
            error_rate = counts.total() / len(seeds)
            yield BenchmarkResult(f"{circuit}, {question}", outcome, error_rate, MAX_ERROR_RATE)

    def get_shape(labels: tc.Cycle | list[str]) -> str:
        audit = tc.studies.audit_manifold(config.get_model(), labels, questions="shape")
        return audit.table.set_index("question")["verdict"]["shape"]

    for name, cycle in {"days": tc.tasks.WEEKDAYS, "months": tc.tasks.MONTHS}.items():
        verdict = get_shape(cycle)
        yield BenchmarkResult(f"{name}, shape", verdict, verdict != "ring", 0)
    word_lists = config.select(UNRELATED_LISTS, UNRELATED_LISTS, check=UNRELATED_LISTS[:2])
    counts = Counter(get_shape(words.split()) for words in word_lists)
    ordered_count = counts["ring"] + counts["line"]
    outcome = f"{ordered_count}/{len(word_lists)} false positives {dict(counts)}"
    error_rate = ordered_count / len(word_lists)
    yield BenchmarkResult("unrelated words, shape", outcome, error_rate, MAX_ERROR_RATE)


def benchmark_sensitivity_scan(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the continuity scan of `tl-cyclic audit`, against the same edits in `run_with_cache`."""
    model = config.get_model()
    study = StudyContext(model)
    layers = (min(2, model.cfg.n_layers // 6), model.cfg.n_layers - 1)
    audit = AuditContext(
        study=study,
        config=AuditConfig(),
        task=tc.tasks.weekday_sequence(),
        layer=layers[1],
        position=-1,
        label="answer",
        max_prompts=config.select(7, 60, check=1),
    )
    scan = build_scan(audit, layers[0])
    batch_sizes = config.select([64], [32, 256])
    variants = {
        f"batches of {size}": partial(_scan_with_cache, model, scan, *layers, size)
        for size in ([1024] if config.is_gpu else batch_sizes)
    }
    yield from compare_speed(
        f"sensitivity scan, {len(scan.deltas)} edits × {len(scan.task)} prompts",
        partial(scan.run, study, *layers),
        {"run_with_cache": variants},
        repeats=config.repeats,
        tolerance=config.get_tolerance(1e-4),
        target=5,
    )


@torch.no_grad()
def _scan_with_cache(
    model: Model, scan: SensitivityScan, edit_layer: int, read_layer: int, batch_size: int
) -> Float[Tensor, "edit prompt width"]:
    """Batch all pairs of an edit and a prompt by length, cache one hook, and skip the logits."""
    prompts = StudyContext(model).build_job(scan.task).prompts
    positions = prompts.resolve_positions("start").start_positions
    deltas = torch.from_numpy(scan.deltas).float()
    outputs = torch.empty_like(deltas)
    read_name = get_resid_hook_name(read_layer)

    def add_deltas(rows: Tensor, hook: object, pairs: np.ndarray) -> Tensor:
        edit_indices, prompt_indices = pairs.T
        cells = (np.arange(len(pairs)), positions[prompt_indices])
        edited = rows[cells].float() + deltas[edit_indices, prompt_indices].to(rows.device)
        rows[cells] = edited.to(rows.dtype)
        return rows

    for length in np.unique(prompts.lengths):
        all_pairs = np.argwhere(np.broadcast_to(prompts.lengths == length, deltas.shape[:2]))
        for pairs in np.array_split(all_pairs, -(-len(all_pairs) // batch_size)):
            tokens = torch.tensor([prompts.tokens[index] for index in pairs[:, 1]])
            hooks = [(get_resid_hook_name(edit_layer), partial(add_deltas, pairs=pairs))]
            with select_matmul_backend(model), model.hooks(fwd_hooks=hooks):
                _, cache = model.run_with_cache(
                    tokens.to(model.W_E.device),
                    names_filter=read_name,
                    stop_at_layer=read_layer + 1,
                )
            outputs[*pairs.T] = cache[read_name][:, -1].float().cpu()
    return outputs
