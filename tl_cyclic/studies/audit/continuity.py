"""Continuity: does a later layer change evenly along the curve, or only between the labels?

The scan moves the label's own token, at an early layer, half an arc in each direction, and keeps
the prompt's offset from the curve. It reads a late layer at the last token, which receives the
label only through attention. The edited token would instead carry the edit in its residual stream.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from tl_cyclic.activations import record
from tl_cyclic.edits import Add, Intervention
from tl_cyclic.geometry import Curve
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import Estimate, estimate_mean, estimate_ratio
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.walk import build_copy_task, get_cycle_indices, has_label_sequences
from tl_cyclic.tasks import Indices, Task

from .config import AuditConfig
from .context import (
    AuditContext,
    Evidence,
    InsufficientDataError,
    Rows,
    fit_manifold,
    sample_shuffled_order,
)

TRUE_ORDER = "true order"
SHUFFLED_ORDERS = "shuffled orders"
UNRELATED_WORDS = "unrelated words"

# A step is a sixth of an arc. A smaller one would be lost in the rounding error of bfloat16.
_OFFSETS = np.linspace(-0.5, 0.5, 7)
_LABEL_STEPS = [2, 3]
_MID_ARC_STEPS = [0, 5]
_MAX_RATIO = 1000
_ROUNDING_ERROR = 0.3  # of the difference of two rounded vectors, in epsilons of their norm
_UNRELATED_WORDS = (
    "dog cat horse cow sheep lion bear salt coin lamp boat piano shirt lemon chair radio"
)
_UNRELATED_WORD_COUNT = 7
_WORD_PREFIXES = ("The word is ", "She wrote down ")

Gains = Float[np.ndarray, "prompt step"]


@dataclass(frozen=True, eq=False, kw_only=True)
class SensitivityScan:
    """The edits of a continuity scan.

    Attributes:
        task: The scanned prompts. The edits act on their slot `start`.
        label_indices: The index in the cycle of each prompt's start.
        paths: The name of each path, and what it adds to each prompt at each of its points.
        jitter: A perturbation of each prompt, of the size of the model's rounding error.
    """

    task: Task
    label_indices: Indices
    paths: list[tuple[str, Float[np.ndarray, "point prompt width"]]]
    jitter: Rows

    @property
    def deltas(self) -> Float[np.ndarray, "edit prompt width"]:
        """The points of all paths, and then the jitter."""
        return np.concatenate([*(points for _, points in self.paths), self.jitter[None]])

    def run(
        self, study: StudyContext, edit_layer: int, read_layer: int
    ) -> Float[torch.Tensor, "edit prompt width"]:
        """Record the last token at `read_layer`, with each of `deltas` added at `edit_layer`."""
        deltas = torch.from_numpy(self.deltas).float()
        edits = [Intervention(Add(delta), edit_layer, position="start") for delta in deltas]
        outputs = record(
            study.model, self.task, read_layer, edits=edits, prepend_bos=study.prepend_bos
        )
        return outputs[read_layer]


def audit_continuity(audit: AuditContext, edit_layer: int, read_layer: int) -> Evidence:
    """Compare the readout's gain in the middle third of each arc with its gain at the labels."""
    scan = build_scan(audit, edit_layer)
    outputs = scan.run(audit.study, edit_layer, read_layer).double().numpy()
    path_outputs = outputs[:-1].reshape(len(scan.paths), len(_OFFSETS), *outputs.shape[1:])
    output_steps = np.linalg.norm(np.diff(path_outputs, axis=1), axis=-1)
    path_gains: dict[str, list[Gains]] = {}
    for (name, points), steps in zip(scan.paths, output_steps, strict=True):
        input_steps = np.linalg.norm(np.diff(points, axis=0), axis=-1)
        path_gains.setdefault(name, []).append((steps / input_steps).T)
    gains = {name: np.mean(values, axis=0) for name, values in path_gains.items()}
    ratios = {name: _estimate_gain_ratio(gains[name], scan.label_indices) for name in gains}

    clean = path_outputs[0, len(_OFFSETS) // 2]
    noise = max(
        np.linalg.norm(outputs[-1] - clean, axis=-1).mean(),
        _ROUNDING_ERROR * _get_epsilon(audit) * np.linalg.norm(clean, axis=-1).mean(),
    )
    if output_steps[0].mean() > audit.config.min_signal_to_noise * noise:
        # The length of the readout's path in shuffled orders, relative to that in the true order.
        lengths = output_steps.sum(axis=1)
        shuffled_lengths = lengths[1 : 1 + audit.config.shuffle_count].mean(axis=0)
        length_ratio = estimate_ratio(shuffled_lengths, lengths[0], scan.label_indices)
        verdict, reason = _classify_gains(gains, ratios, length_ratio, audit.config)
    else:
        verdict = CANNOT_TELL
        reason = (
            f" A step changes the readout by {output_steps[0].mean():.2g}, and rounding error in "
            f"{audit.study.model.cfg.dtype} by {noise:.2g}."
        )
    ratio = ratios.pop(TRUE_ORDER)
    if UNRELATED_WORDS in ratios:
        reason = f" Unrelated words give {ratios[UNRELATED_WORDS].statistic:.2f}.{reason}"
    detail = (
        f"Gain at mid-arc over gain at the labels, from the label's token at layer {edit_layer} to "
        f"the last token at layer {read_layer}, in {len(scan.task)} prompts such as "
        f"{_format_prompt(scan.task)!r}; the control has shuffled orders.{reason}"
    )
    row = Verdict("continuity", *ratio, ratios[SHUFFLED_ORDERS].statistic, verdict, detail)
    return Evidence(row, ratios, _tabulate_gains(gains, scan.label_indices))


def build_scan(audit: AuditContext, edit_layer: int) -> SensitivityScan:
    """Select the prompts, fit their curve at `edit_layer`, and build the paths along it."""
    rng = audit.study.create_rng()
    task, context_ids = _select_prompts(audit)
    activations = audit.record_rows(task, edit_layer, "start")
    label_indices = get_cycle_indices(task, "start")
    centroids = fit_manifold(audit.cycle, activations, label_indices, context_ids).centroids_
    knots = label_indices - label_indices.min()
    wraps = audit.cycle.wraps
    # A line has no arc beyond its ends.
    rows = np.flatnonzero(wraps | ((knots > 0) & (knots < len(centroids) - 1)))
    rows = np.sort(rng.permutation(rows)[: audit.max_prompts])
    knots = knots[rows]

    def build_path(curve: Curve, start_knots: Indices) -> np.ndarray:
        return curve(start_knots + _OFFSETS[:, None]) - centroids[knots]

    paths = [(TRUE_ORDER, build_path(Curve(centroids, wraps), knots))]
    for _ in range(audit.config.shuffle_count):
        order = sample_shuffled_order(len(centroids), rng)
        paths.append((SHUFFLED_ORDERS, build_path(Curve(centroids[order]), order.argsort()[knots])))
    if task.is_text:
        words = centroids.mean(axis=0) + _record_unrelated_words(audit, edit_layer)
    else:
        words = _record_unused_tokens(audit, task, edit_layer)
    words = words[np.sort(np.unique(words, axis=0, return_index=True)[1])]
    if len(words) >= 3:
        curve = Curve(words)
        paths.append((UNRELATED_WORDS, build_path(curve, knots % len(words))))
    jitter = _get_epsilon(audit) * activations[rows] * rng.uniform(-1, 1, activations[rows].shape)
    return SensitivityScan(
        task=task.take(rows), label_indices=label_indices[rows], paths=paths, jitter=jitter
    )


def _select_prompts(audit: AuditContext) -> tuple[Task, Indices]:
    """Return the prompts of a few contexts, and the id of each one's context.

    They are the task's own if its `start` precedes the last token and no neighbor of it is listed,
    since a listed neighbor would contradict the edit. Otherwise they are copy prompts.
    """
    task = audit.task.take(audit.train_rows)
    is_usable = "start" in task.slots and "start" in task.table and not has_label_sequences(task)
    if is_usable:
        prompts = audit.study.build_job(task).prompts
        positions = prompts.resolve_positions("start").start_positions
        is_usable = bool(((positions > 0) & (positions < prompts.lengths - 1)).all())
    if not is_usable and not task.is_text:
        raise InsufficientDataError(
            "A task of token ids needs the column `start`, and a `start_token` between its first "
            "and last tokens."
        )
    task = task if is_usable else build_copy_task(audit.cycle)
    keys = task.table.filter(["template", "offset"]).assign(start=get_cycle_indices(task, "start"))
    keys["start"] = keys.groupby(list(keys), dropna=False).cumcount()
    context_ids = keys.groupby(list(keys), sort=False, dropna=False).ngroup().to_numpy()
    largest_contexts = np.argsort(-np.bincount(context_ids), kind="stable")
    is_selected = np.isin(context_ids, largest_contexts[: audit.config.context_count])
    # A few-shot example is absent from its context, so its label needs a prompt of another.
    starts = get_cycle_indices(task, "start")
    is_selected |= ~np.isin(starts, starts[is_selected]) & ~pd.Index(starts).duplicated()
    return task.take(is_selected), context_ids[is_selected]


def _record_unrelated_words(audit: AuditContext, layer: int) -> Rows:
    """Return the centroids of unrelated words, relative to the mean of some labels."""
    labels = audit.cycle.labels
    words = [word for word in _UNRELATED_WORDS.split() if word not in labels]
    words = words[:_UNRELATED_WORD_COUNT]
    texts = [*words, *labels[:: max(len(labels) // _UNRELATED_WORD_COUNT, 1)]]
    prompts = [prefix + text for prefix in _WORD_PREFIXES for text in texts]
    rows = audit.record_rows(prompts, layer, -1).reshape(len(_WORD_PREFIXES), len(texts), -1)
    centroids, label_centroids = np.split(rows.mean(axis=0), [len(words)])
    return centroids - label_centroids.mean(axis=0)


def _record_unused_tokens(audit: AuditContext, task: Task, layer: int) -> Rows:
    """Record random token ids that the task lacks, in the slot `start` of its first prompt."""
    unused_ids = np.setdiff1d(range(audit.study.model.cfg.d_vocab), np.hstack(audit.task.prompts))
    token_ids = audit.study.create_rng().permutation(unused_ids)[:_UNRELATED_WORD_COUNT].tolist()
    if not token_ids:
        return np.empty((0, audit.study.model.cfg.d_model))
    prefix = task.prompts[0][: task.get_slot_character_indices("start")[0]]
    return audit.record_rows([[*prefix, token_id] for token_id in token_ids], layer, -1)


def _estimate_gain_ratio(gains: Gains, label_indices: Indices) -> Estimate:
    """Estimate the ratio through its bounded odds, because a plateau's gain can be zero."""
    mid_arc = gains[:, _MID_ARC_STEPS].sum(axis=1)
    fractions = estimate_ratio(mid_arc, mid_arc + gains[:, _LABEL_STEPS].sum(axis=1), label_indices)
    clipped = np.clip(fractions, 0, _MAX_RATIO / (1 + _MAX_RATIO))
    return Estimate(*(clipped / (1 - clipped)))


def _classify_gains(
    gains: dict[str, Gains],
    ratios: dict[str, Estimate],
    length_ratio: Estimate,
    config: AuditConfig,
) -> tuple[str, str]:
    """Return the verdict, and a sentence if it needs one.

    A linear readout is even along any path, so a continuum must also differ from the controls.
    """
    ratio = ratios[TRUE_ORDER]
    if ratio.low >= config.min_separate_ratio:
        return "separate states", ""
    if not ratio.high <= config.max_even_ratio:
        if ratio.low > config.max_even_ratio:
            return "uneven", ""
        return CANNOT_TELL, " The interval includes both an even and an uneven gain."
    profile = gains[TRUE_ORDER].mean(axis=0)
    if profile.max() >= config.min_separate_ratio * profile.min():
        return "uneven", " The gain peaks outside the middle third of the arcs."
    if ratios[SHUFFLED_ORDERS].low > config.max_even_ratio:
        return "continuum", ""
    if not length_ratio.low > 1:
        return CANNOT_TELL, " The gain is even, but the readout treats shuffled orders alike."
    if UNRELATED_WORDS in gains and (
        ratios[UNRELATED_WORDS].low > config.max_even_ratio
        or profile.mean() >= config.min_selectivity * gains[UNRELATED_WORDS].mean()
    ):
        return "continuum", ""
    return CANNOT_TELL, " The gain is even, but the readout may be linear on any path."


def _tabulate_gains(gains: dict[str, Gains], label_indices: Indices) -> pd.DataFrame:
    """Return each path's mean gain by the fraction of the way from one label to the next."""
    fractions = (_OFFSETS[1:] + _OFFSETS[:-1]) / 2 % 1
    tables = []
    for name, values in gains.items():
        mean, low, high = estimate_mean(values, label_indices)
        columns = {"gain": mean, "low": np.maximum(low, 0), "high": high}
        table = pd.DataFrame({"path": name, "fraction": fractions} | columns)
        tables.append(table.sort_values("fraction"))
    return pd.concat(tables, ignore_index=True)


def _get_epsilon(audit: AuditContext) -> float:
    """Return the machine epsilon of the model's dtype, or of the float32 recordings if larger."""
    return max(torch.finfo(dtype).eps for dtype in (audit.study.model.cfg.dtype, torch.float32))


def _format_prompt(task: Task) -> str:
    prompt = task.prompts[0]
    text = prompt[-1]["content"] if task.is_chat else str(prompt)
    return text if len(text) <= 40 else f"…{text[-40:]}"
