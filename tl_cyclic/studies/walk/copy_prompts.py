"""Copy prompts, which mention one label each and so impose no order on the labels."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tl_cyclic.activations import Recording
from tl_cyclic.engine import execute_job
from tl_cyclic.geometry import ORDERED_VERDICTS, CyclicManifold, OrderVerdict
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.tasks import Cycle, Task, build_label_pattern

from .folds import get_cycle, get_cycle_indices

# Each label is near the end, so an edit of its token reruns few tokens.
COPY_TEMPLATES = (
    "Repeat each word. table: table, river: river, window: window, {start}:",
    "paper = paper; music = music; bridge = bridge; idea = idea; {start} =",
    "Echo test: stone -> stone | cloud -> cloud | letter -> letter | {start} ->",
    "Copy the word. In: garden Out: garden. In: engine Out: engine. In: {start} Out:",
    "He said candle, I said candle. He said forest, I said forest. He said {start}, I said",
)


def build_copy_task(cycle: Cycle) -> Task:
    """Build the task whose answer is the one label in the prompt, which is in the slot `start`."""
    return Task.from_cycle(cycle, COPY_TEMPLATES, offsets=[0])


def get_default_label_layer(layer_count: int) -> int:
    """Return the layer at which a label's own token is read, before later tokens copy from it."""
    return layer_count // 3


def fit_isolated_labels(context: StudyContext, cycle: Cycle) -> CyclicManifold:
    """Fit the labels' own tokens in copy prompts, without any edits from `edit_hooks`."""
    task = build_copy_task(cycle)
    layer = get_default_label_layer(context.model.cfg.n_layers)
    job = replace(context.build_job(task), attached_edits=None)
    job = job.with_recording(layer, position="start")
    recording = Recording(job)
    execute_job(job, "Recording", on_clean=recording.add)
    manifold = CyclicManifold(labels=cycle.labels, closed=cycle.wraps)
    return manifold.fit(recording.layers[layer], task.answer_labels, task.table["template"])


def qualify_verdict(verdict: OrderVerdict, isolated: CyclicManifold | None) -> OrderVerdict:
    """Return `verdict`, or "unclear" if it is an order that the `isolated` labels lack."""
    if isolated is None or verdict not in ORDERED_VERDICTS:
        return verdict
    isolated_verdict = isolated.verdict()
    reason = (
        f"{verdict.reason} The prompts list consecutive labels, which can order any words. Alone "
        f'in a prompt, the labels have the verdict "{isolated_verdict}".'
    )
    is_confirmed = isolated_verdict in ORDERED_VERDICTS
    return OrderVerdict.from_reason(verdict if is_confirmed else "unclear", reason)


def has_label_sequences(task: Task) -> bool:
    """Return whether a template lists labels at fixed distances, as "Monday, Tuesday," does.

    Any mixture of consecutive labels lies on a ring, whether or not the model knows their order.
    """
    if not task.is_text:
        return False
    cycle = get_cycle(task)
    pattern = build_label_pattern(cycle.spellings)
    indices = get_cycle_indices(task, "start" if "start" in task.slots else "answer")
    distances = []
    for prompt, index in zip(task.prompts, indices, strict=True):
        text = "\n".join(turn["content"] for turn in prompt) if task.is_chat else prompt
        numbers = map(cycle.number, pattern.findall(text))
        distances.append({(number - index) % cycle.period for number in numbers})
    templates = task.table.get("template", np.zeros(len(task)))
    return any(
        len(set(indices[rows.index])) > 2 and len(set.intersection(*rows)) > 1
        for _, rows in pd.Series(distances).groupby(templates)
    )
