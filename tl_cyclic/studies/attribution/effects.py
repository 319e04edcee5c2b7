"""Total effects of components, by mean ablation and activation patching."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import add
from typing import cast

import numpy as np
import pandas as pd
import torch

from tl_cyclic.activations import get_cached_activations
from tl_cyclic.edits import ActivationMatrix, Intervention, PromptEdit, Swap
from tl_cyclic.engine import CachedPrefill
from tl_cyclic.signals import Component, parse_component_name
from tl_cyclic.stats import estimate_ratio
from tl_cyclic.studies.scoring import StudyContext, Trials, restrict_to_label_tokens
from tl_cyclic.studies.subspaces import bind_edit
from tl_cyclic.tasks import Indices, Task

from .readout import Readout

LEADING = "leading"
RANDOM = "random"
_MIN_DENOMINATOR = 1e-30


def compute_total_effects(
    context: StudyContext, task: Task, readout: Readout, groups: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """Return one row for each component in `groups`, and one for each group as a whole.

    An ablation sets a component's output to its mean. A patch sets it to its output on a prompt
    with another answer. Each acts at the readout's token, and is scored as a share of the readout.
    """
    job = restrict_to_label_tokens(context.build_scoring_job(task))
    hook_sites = []
    for name in chain(*groups.values()):
        component = cast(Component, parse_component_name(name))
        for site in component.list_sites(context.model):
            hook_sites.append((name, replace(readout.hook_site, layer=component.layer, site=site)))
    for hook_site in [*(hook_site for _, hook_site in hook_sites), readout.hook_site]:
        job = job.with_cached_sites(hook_site.layer, hook_site.site)
    prefill = CachedPrefill(job)

    rng = context.create_rng()
    answers = task.answer_indices
    has_other_answer = answers[:, None] != answers
    source_indices = (rng.random((len(task), len(task))) + has_other_answer).argmax(axis=1)
    ablations = defaultdict(list)
    patches = defaultdict(list)
    for name, hook_site in hook_sites:
        outputs = get_cached_activations(prefill, job, hook_site)
        ablations[name].append(bind_edit(Swap(None, outputs.mean(dim=0)), hook_site))
        patches[name].append(bind_edit(Swap(None, outputs[source_indices]), hook_site))

    # The runs are the clean one, and then an ablation and a patch for each component set.
    component_sets = _list_component_sets(groups)
    runs: list[list[Intervention]] = [[]]
    for _, _, names in component_sets:
        runs.append([edit for name in names for edit in ablations[name]])
        runs.append([edit for name in names for edit in patches[name]])
    captures = [_ActivationCapture(readout.directions, len(task)) for _ in runs]
    job = job.with_interventions(
        reduce(add, [*edits, bind_edit(capture, readout.hook_site)])
        for edits, capture in zip(runs, captures, strict=True)
    )
    trials = Trials(job, answers)
    with torch.no_grad():
        trials.add(*prefill.run_interventions(job, range(len(task))))

    clean, *edited = (readout.evaluate(capture.activations) for capture in captures)
    centered = clean - clean.mean(axis=0)
    source_differences = clean[source_indices] - clean
    rows = []
    for index, (group, label, _) in enumerate(component_sets):
        losses = clean - edited[2 * index]
        shifts = edited[2 * index + 1] - clean
        accuracy_drops = trials.correct[0].astype(float) - trials.correct[1 + 2 * index]
        ratios = {
            "ablated": (((losses - losses.mean(axis=0)) * centered).sum(1), (centered**2).sum(1)),
            "patched": ((shifts * source_differences).sum(1), (source_differences**2).sum(1)),
            "accuracy_lost": (accuracy_drops, np.ones(len(task))),
        }
        row: dict[str, str | float] = {"component": label, "group": group}
        for column, (numerators, denominators) in ratios.items():
            estimate, low, high = estimate_ratio(numerators, denominators.clip(_MIN_DENOMINATOR))
            row |= {column: estimate, f"{column}_low": low, f"{column}_high": high}
        rows.append(row)
    return pd.DataFrame(rows)


def _list_component_sets(
    groups: Mapping[str, Sequence[str]],
) -> list[tuple[str, str, Sequence[str]]]:
    """Return the group, label and components of each row: single components, then whole groups."""
    singles = [(group, name, [name]) for group, names in groups.items() for name in names]
    unions = [
        (group, f"all {len(names)}", names) for group, names in groups.items() if len(names) > 1
    ]
    return [*singles, *unions]


class _ActivationCapture(PromptEdit):
    """An identity edit that stores each prompt's activation."""

    def __init__(self, directions: ActivationMatrix, n_prompts: int) -> None:
        self.activations = directions.new_zeros(n_prompts, directions.shape[1])

    def __call__(self, rows: ActivationMatrix, prompts: Indices | None = None) -> ActivationMatrix:
        self.activations[prompts] = rows.cpu().float()
        return rows
