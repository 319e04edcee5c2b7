"""Measure whether steering one cycle changes the answer for another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from sklearn.model_selection import GroupKFold

from tl_cyclic.edits import Intervention, ManifoldEdit, ManifoldMethod, Placebo, Site
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.geometry import CyclicManifold, compare_cycles
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Model
from tl_cyclic.settings import attach_settings
from tl_cyclic.stats import estimate_proportion
from tl_cyclic.studies.scoring import (
    StudyContext,
    Trials,
    restrict_to_label_tokens,
    solve_on_model_device,
)
from tl_cyclic.tasks import CONTEXT_SLOT, ChatOption, Indices, Task
from tl_cyclic.tokenization import check_one_token

from .result import CrossTalk

_MAX_FOLDS = 5

type LabelIndices = Int[np.ndarray, "2 prompt"]


@attach_settings
@solve_on_model_device
def measure_cross_talk(
    model: Model,
    tasks: Mapping[str, Task],
    *,
    layer: int,
    method: ManifoldMethod | None = None,
    site: Site = "resid_post",
    position: int | str | None = None,
    max_prompts: int = 500,
    min_accuracy: float = 0.5,
    max_change: float = 0.1,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> CrossTalk:
    """Steer each of two cycles to a random other label, and score the answers for both cycles.

    Each prompt is edited with a manifold that was fitted without its template or, if there is only
    one template, without its pair of labels. Intervals treat a pair of labels as one sampling unit.

    Args:
        model: A TransformerLens model.
        tasks: One task for each cycle, by name, such as the result of `tc.tasks.cross_cycles`. Row
            `i` of both tasks must have the same tokens up to `position`.
        layer: The layer to edit. A negative layer counts from the end.
        method: The method of `ManifoldEdit`, by default its own default.
        site: The site to read and edit, as in `Intervention`.
        position: The one token to read and edit. The default is the slot "context" if the tasks
            have it, and otherwise the last token.
        max_prompts: The maximum number of prompts to steer. All prompts are used for fitting.
        min_accuracy: The fraction of trials that must give the target, for the verdict "steered".
        max_change: The fraction of the other cycle's answers that may change, for "spared".
        seed: The seed of the targets, the sample of prompts and the placebo.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> cycles = {"day": tc.tasks.WEEKDAYS, "season": tc.Cycle(["spring", "summer", "fall"])}
        >>> tasks = tc.tasks.cross_cycles(cycles, "One {season} {day}, that")
        >>> tc.studies.measure_cross_talk(model, tasks, layer=9).matrix.shape
        (2, 2)
    """
    reject_per_prompt_edits(model, "`measure_cross_talk` runs the prompts of two tasks")
    _check_tasks(tasks)
    if max_prompts < 1:
        raise InvalidValueError(f"`max_prompts` must be at least 1; got {max_prompts}.")
    for name, threshold in {"min_accuracy": min_accuracy, "max_change": max_change}.items():
        if not 0 < threshold < 1:
            raise InvalidValueError(f"`{name}` must be between 0 and 1; got {threshold}.")
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    layer = context.resolve_layer(layer)
    tasks = {name: context.apply_chat_template(task) for name, task in tasks.items()}
    if position is None:
        position = (
            CONTEXT_SLOT if all(CONTEXT_SLOT in task.slots for task in tasks.values()) else -1
        )
    check_one_token(position, "`measure_cross_talk`")
    rows = _find_distinct_rows(context, tasks, position)
    tasks = {name: context.resolve_leading_space(task.take(rows)) for name, task in tasks.items()}
    first_task = next(iter(tasks.values()))
    answers = np.array([task.answer_indices for task in tasks.values()])
    templates = pd.factorize(first_task.table.get("template", np.zeros(len(rows))))[0]
    folds = _split_folds(answers, templates, list(tasks))
    rng = context.create_rng()
    targets = np.array([_draw_targets(indices, rng) for indices in answers])
    steered_rows = first_task.sample_rows(max_prompts, seed=seed)
    options: dict[str, Any] = {} if method is None else {"method": method}

    recordings: dict[int | str | None, Any] = {}
    trial_tables = []
    rewritten_rows = _find_rewritten_rows(answers, targets, templates)
    for scored, task in tasks.items():
        # The tasks' activations are equal. They are recorded twice only if the token ends just one
        # task's prompts, because an edit rejects a manifold that was fitted at another position.
        token = context.build_job(task).prompts.get_location(layer, site, position).token
        if token not in recordings:
            recordings[token] = context.record(task, layer, site, position)[layer]
        activations = recordings[token]
        for fold_index, (train, test) in enumerate(folds):
            test = np.intersect1d(test, steered_rows)
            if not test.size:
                continue
            interventions: list[Intervention | None] = [None]
            for index, steered_task in enumerate(tasks.values()):
                labels = np.array(steered_task.labels)
                manifold = CyclicManifold(
                    labels=steered_task.labels, closed=steered_task.period is not None
                )
                nuisance = np.column_stack([answers[1 - index], templates])
                manifold.fit(activations[train], labels[answers[index, train]], nuisance[train])
                edit = ManifoldEdit(manifold, to=labels[targets[index, test]], **options)
                interventions += [
                    Intervention(part, layer, site=site, position=position)
                    for part in (edit, Placebo(edit, seed * _MAX_FOLDS + fold_index))
                ]
            job = restrict_to_label_tokens(context.build_scoring_job(task.take(test)))
            trials = Trials(job.with_interventions(interventions), 0).run("Steering")
            predicted = np.array(task.labels)[trials.predicted]
            for index, steered in enumerate(tasks):
                expected = targets[index] if steered == scored else task.answer_indices
                columns = {
                    "steered": steered,
                    "scored": scored,
                    "prompt": rows[test],
                    "expected": np.array(task.labels)[expected[test]],
                    "unedited": predicted[0],
                    "edited": predicted[1 + 2 * index],
                    "placebo": predicted[2 + 2 * index],
                    "rewritten": np.r_[rows, -1][rewritten_rows[index, test]],
                }
                trial_tables.append(pd.DataFrame(columns))

    trial_table = pd.concat(trial_tables).sort_values("prompt", kind="stable", ignore_index=True)
    unedited = trial_table.groupby(["scored", "prompt"])["unedited"].first()
    rewritten_keys = pd.MultiIndex.from_frame(trial_table[["scored", "rewritten"]])
    trial_table["rewritten"] = unedited.reindex(rewritten_keys).array
    cells = pd.Series(np.unique(answers, axis=1, return_inverse=True)[1], rows)
    entries = trial_table.groupby(["steered", "scored"])
    table = pd.DataFrame(
        {"steered": steered, "scored": scored}
        | _score_trials(entries.get_group((steered, scored)), cells)
        for steered in tasks
        for scored in tasks
    )
    groups = templates if templates.any() else None
    geometry = compare_cycles(
        activations, dict(zip(tasks, answers, strict=True)), groups=groups, seed=seed
    )
    source = job.prompts.get_model_fingerprint(site)
    return CrossTalk(
        table, trial_table, geometry, layer, edit.method, min_accuracy, max_change, source
    )


def _check_tasks(tasks: Mapping[str, Task]) -> None:
    """Raise unless `tasks` has two tasks of equal length, whose labels are those of a cycle."""
    if not isinstance(tasks, Mapping) or not all(isinstance(task, Task) for task in tasks.values()):
        raise InvalidTypeError(
            "`tasks` must be a dict with a Task for each cycle, as from tc.tasks.cross_cycles; "
            f"got {tasks!r:.80}."
        )
    lengths = [len(task) for task in tasks.values()]
    if len(lengths) != 2 or lengths[0] != lengths[1]:
        raise InvalidValueError(
            f"`tasks` must be two tasks of equal length; got lengths {lengths}."
        )
    for name, task in tasks.items():
        if task.cycle is None or task.labels != task.cycle.labels:
            raise InvalidValueError(
                f"tasks[{name!r}] must have a cycle that lists its labels; got cycle={task.cycle}."
            )


def _find_distinct_rows(
    context: StudyContext, tasks: Mapping[str, Task], position: int | str
) -> Indices:
    """Check that the tasks share their tokens up to `position`, and return the distinct rows."""
    prefixes = []
    for task in tasks.values():
        prompts = context.build_job(task).prompts
        ends = prompts.resolve_positions(position).start_positions + 1
        prefixes.append([tuple(ids[:end]) for ids, end in zip(prompts.tokens, ends, strict=True)])
    for row, (first, second) in enumerate(zip(*prefixes, strict=True)):
        if first != second:
            raise InvalidValueError(
                f"Both `tasks` must have the same tokens up to position={position!r}; row {row} "
                f"has the prompts {[task.prompts[row] for task in tasks.values()]!r:.200}."
            )
    return np.union1d(*(task.get_distinct_rows() for task in tasks.values()))


def _split_folds(
    answers: LabelIndices, templates: Indices, names: list[str]
) -> list[tuple[Indices, Indices]]:
    """Hold out templates or, if there is only one, diagonals of the grid of label pairs."""
    groups = templates
    if not templates.any():
        groups = answers.sum(axis=0) % min(_MAX_FOLDS, np.ptp(answers, axis=1).min() + 1)
    fold_count = min(_MAX_FOLDS, len(np.unique(groups)))
    if fold_count < 2:
        raise InvalidValueError(
            f"`tasks` must vary both {names[0]!r} and {names[1]!r}, so that prompts can be held "
            f"out; got {np.unique(answers, axis=1).shape[1]} distinct pairs of answers."
        )
    return list(GroupKFold(fold_count).split(groups, groups=groups))


def _draw_targets(answers: Indices, rng: np.random.Generator) -> Indices:
    """Draw another label for each prompt, uniformly from the labels that are answers."""
    labels, ranks = np.unique(answers, return_inverse=True)
    return labels[(ranks + rng.integers(1, max(len(labels), 2), len(ranks))) % len(labels)]


def _find_rewritten_rows(
    answers: LabelIndices, targets: LabelIndices, templates: Indices
) -> LabelIndices:
    """Return the row that has each prompt's template and other label with the target, or -1."""
    keys = pd.MultiIndex.from_arrays([templates, *answers])
    if not keys.is_unique:
        return np.full_like(answers, -1)
    pairs = [(targets[0], answers[1]), (answers[0], targets[1])]
    return np.array(
        [keys.get_indexer(pd.MultiIndex.from_arrays([templates, *pair])) for pair in pairs]
    )


def _score_trials(trials: pd.DataFrame, cells: pd.Series) -> dict[str, float]:
    """Return one row of `CrossTalk.table`. `cells` numbers each prompt's pair of labels."""
    groups = cells[trials["prompt"]].to_numpy()
    accuracy = estimate_proportion(trials["edited"] == trials["expected"], groups)
    changed = estimate_proportion(trials["edited"] != trials["unedited"], groups)
    return {
        **dict(zip(["accuracy", "low", "high"], accuracy, strict=True)),
        "unedited": (trials["unedited"] == trials["expected"]).mean(),
        "chance": trials["expected"].value_counts(normalize=True).max(),
        **dict(zip(["changed", "changed_low", "changed_high"], changed, strict=True)),
        "placebo": (trials["placebo"] != trials["unedited"]).mean(),
        "rewritten": (trials["rewritten"] != trials["unedited"])[
            trials["rewritten"].notna()
        ].mean(),
    }
