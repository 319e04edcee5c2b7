"""Use: does the answer follow the first harmonics of the curve, and does it need them?"""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.linalg import orth

from tl_cyclic.edits import Add, Intervention, sample_matched_bases, use_prompt_subset
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_mean, estimate_proportion
from tl_cyclic.studies.scoring import Trials, restrict_to_label_tokens
from tl_cyclic.tasks import Indices, Task
from tl_cyclic.tokenization import encode_texts

from .context import (
    AuditContext,
    Evidence,
    InsufficientDataError,
    Rows,
    build_harmonic_basis,
    sample_shuffled_order,
)

HARMONICS = "harmonics"
RANDOM_PLANES = "random planes"
SHUFFLED_ORDER = "shuffled order"

_RANK_TOLERANCE = 1e-6

type Condition = tuple[str, str, str]  # the harmonics, the edit and the subspace
type Run = tuple[Rows, Indices]  # what is added to each prompt, and the index of its expected label
Targets = Int[np.ndarray, "draw prompt"]


def audit_use(audit: AuditContext) -> Evidence:
    """Steer and remove the first harmonic, the first two and all, on correctly answered prompts."""
    task = audit.study.resolve_leading_space(audit.task)
    rows = _select_rows(audit, task)
    rng = audit.study.create_rng()
    fold_runs = []
    fold_rows = []
    for manifold, test in audit.fold_manifolds:
        test = np.intersect1d(test, rows)
        if test.size:
            fold_rows.append(test)
            fold_runs.append(_build_runs(audit, manifold.centroids_, test, rng))
    runs = [
        tuple(map(np.concatenate, zip(*parts, strict=True)))
        for condition in fold_runs[0]
        for parts in zip(*(fold[condition] for fold in fold_runs), strict=True)
    ]
    deltas, expected = zip(*runs, strict=True)
    is_expected = _score_deltas(audit, task, np.concatenate(fold_rows), deltas, np.array(expected))
    run_counts = [len(condition_runs) for condition_runs in fold_runs[0].values()]
    effects = {}  # by prompt: the fraction of answers that move to the target, or that are lost
    for condition, values in zip(
        fold_runs[0], np.split(is_expected, np.cumsum(run_counts)[:-1]), strict=True
    ):
        effects[condition] = (values if condition[1] == "steered" else ~values).mean(axis=0)

    estimates = {condition: estimate_proportion(values) for condition, values in effects.items()}
    steered = estimates["first", "steered", HARMONICS]
    controls = {
        name: estimates["first", "steered", name] for name in (RANDOM_PLANES, SHUFFLED_ORDER)
    }
    detail = (
        f"Fraction of {len(rows)} correct answers that move to a random target with the first "
        f"harmonic, at {audit.location}; the control has random planes of equal variance. The "
        f"first two move {estimates['first two', 'steered', HARMONICS].statistic:.0%}, all "
        f"{estimates['all', 'steered', HARMONICS].statistic:.0%}, and the first of a shuffled "
        f"order {controls[SHUFFLED_ORDER].statistic:.0%}. Removing the first loses "
        f"{estimates['first', 'removed', HARMONICS].statistic:.0%}, and removing a random plane "
        f"{estimates['first', 'removed', RANDOM_PLANES].statistic:.0%}."
    )
    table = pd.DataFrame(
        [(*condition, *estimate) for condition, estimate in estimates.items()],
        columns=["harmonics", "edit", "subspace", "effect", "low", "high"],
    )
    verdict = _classify_effects(audit, effects)
    obstacle = _find_obstacle(audit)
    steers = estimates["all", "steered", HARMONICS].statistic >= audit.config.min_majority
    if verdict == "unused" and obstacle and not steers:
        verdict = CANNOT_TELL
        detail += f" No edit here can be expected to move the answer, because {obstacle}."
    row = Verdict("use", *steered, controls[RANDOM_PLANES].statistic, verdict, detail)
    return Evidence(row, controls, table)


def _find_obstacle(audit: AuditContext) -> str:
    """Return why an edit of the audited token may not reach the answer, or ""."""
    model = audit.study.model
    if audit.position == -1:
        return ""
    if audit.layer == model.cfg.n_layers - 1:
        return "no later layer reads this token"
    if audit.task.is_text and isinstance(audit.position, str):
        for label in audit.cycle.labels:
            if min(map(len, encode_texts(model, [label, f" {label}"]))) > 1:
                return f"{label!r} has several tokens, and only its last is edited"
    return ""


def _select_rows(audit: AuditContext, task: Task) -> Indices:
    """Sample the held-out prompts that the model answers correctly and that have a target."""
    test_rows = [test for _, test in audit.fold_manifolds]
    rows = np.concatenate([np.empty(0, dtype=int), *test_rows])
    rows = rows[np.isin(audit.label_indices[rows], audit.label_indices[audit.train_rows])]
    if not rows.size:
        raise InsufficientDataError("No training fold has prompts for every label.")
    rows = np.sort(audit.study.create_rng().permutation(rows)[: audit.max_prompts])
    is_correct = _score_deltas(audit, task, rows, [None], task.answer_indices[rows])[0]
    if not estimate_proportion(is_correct).low > 1 / audit.cycle.period:
        raise InsufficientDataError(
            f"The model answers {is_correct.sum()} of {len(rows)} prompts correctly, which is not "
            "significantly above chance."
        )
    return rows[is_correct]


def _score_deltas(
    audit: AuditContext, task: Task, rows: Indices, deltas: tuple | list, expected: np.ndarray
) -> np.ndarray:
    """Return `[edit, prompt]`: whether the most probable label is `expected` after each delta."""
    interventions = [
        None
        if delta is None
        else Intervention(Add(torch.tensor(delta).float()), audit.layer, position=audit.position)
        for delta in deltas
    ]
    job = audit.study.build_scoring_job(task.take(rows)).with_interventions(interventions)
    with use_prompt_subset(rows, len(task)):
        return Trials(restrict_to_label_tokens(job), expected).run("Steering").correct


def _build_runs(
    audit: AuditContext, centroids: Rows, rows: Indices, rng: np.random.Generator
) -> dict[Condition, list[Run]]:
    """Build each condition's edits of `rows`, from `centroids` that were fitted without them."""
    label_count = len(centroids)
    wraps = audit.cycle.wraps
    knots = audit.label_indices[rows] - audit.label_indices[audit.train_rows].min()
    answers = audit.task.answer_indices[rows]
    mean = centroids.mean(axis=0)
    centered = audit.activations[rows] - mean
    targets = _sample_targets(audit, knots, answers, label_count, rng)
    runs = defaultdict(list)

    def steer(curve: Rows, target_knots: Indices) -> Run:
        expected = (answers + target_knots - knots) % audit.cycle.period
        return curve[target_knots] - curve[knots], expected

    for name, harmonic_count in {"first": 1, "first two": 2, "all": label_count}.items():
        basis = build_harmonic_basis(label_count, wraps, harmonic_count)
        curve = basis @ (basis.T @ (centroids - mean))
        plane = orth(curve.T, _RANK_TOLERANCE)
        random_planes = sample_matched_bases(
            audit.activations[audit.train_rows], plane, len(targets), rng
        )
        runs[name, "removed", HARMONICS].append((-centered @ plane @ plane.T, answers))
        for target_knots, random_plane in zip(targets, random_planes, strict=True):
            delta, expected = steer(curve, target_knots)
            runs[name, "steered", HARMONICS].append((delta, expected))
            random_delta = _map_to_plane(delta @ plane, random_plane, rng)
            runs[name, "steered", RANDOM_PLANES].append((random_delta, expected))
            removal = -centered @ random_plane @ random_plane.T
            runs[name, "removed", RANDOM_PLANES].append((removal, answers))

    # An orthogonal code for each label has a first harmonic in every order, which moves as many
    # answers. On a ring the control takes steps of the same size, so that the two are paired.
    first_harmonic = build_harmonic_basis(label_count, wraps, 1)
    for target_knots in targets:
        order = sample_shuffled_order(label_count, rng)
        ranks = order.argsort()
        curve = first_harmonic[ranks] @ (first_harmonic.T @ centroids[order])
        paired_knots = order[(ranks[knots] + target_knots - knots) % label_count]
        runs["first", "steered", SHUFFLED_ORDER].append(
            steer(curve, paired_knots if wraps else target_knots)
        )
    return runs


def _sample_targets(
    audit: AuditContext,
    knots: Indices,
    answers: Indices,
    label_count: int,
    rng: np.random.Generator,
) -> Targets:
    """Sample other knots for each prompt. On a line, the moved answer must be a label too."""
    shifts = np.arange(label_count) - knots[:, None]
    moved_answers = answers[:, None] + shifts
    has_label = audit.cycle.wraps | ((moved_answers >= 0) & (moved_answers < audit.cycle.period))
    is_valid = has_label & (shifts != 0)
    if not is_valid.any(axis=1).all():
        raise InsufficientDataError("Every target moves some answer past the end of the line.")
    return (rng.random((audit.config.target_count, *shifts.shape)) * is_valid).argmax(axis=-1)


def _map_to_plane(
    coordinates: Float[np.ndarray, "row rank"],
    plane: Float[np.ndarray, "width other_rank"],
    rng: np.random.Generator,
) -> Rows:
    """Map `coordinates` into `plane` at random, and keep each row's norm."""
    rows = coordinates @ rng.normal(size=(coordinates.shape[1], plane.shape[1])) @ plane.T
    norms = np.linalg.norm(rows, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
    return rows / norms * np.linalg.norm(coordinates, axis=1, keepdims=True)


def _classify_effects(audit: AuditContext, effects: dict[Condition, np.ndarray]) -> str:
    """Return the verdict on the first harmonic, from its paired differences with the controls."""
    config = audit.config

    def estimate_excess(edit: str, control: str) -> tuple[float, float]:
        return estimate_mean(effects["first", edit, HARMONICS] - effects["first", edit, control])[
            1:
        ]

    steering_low, steering_high = np.min(
        [estimate_excess("steered", control) for control in (RANDOM_PLANES, SHUFFLED_ORDER)], axis=0
    )
    removal_low = estimate_excess("removed", RANDOM_PLANES)[0]
    steered = estimate_proportion(effects["first", "steered", HARMONICS])
    removed = estimate_proportion(effects["first", "removed", HARMONICS])
    if steering_low > 0 and steered.low >= config.min_majority:
        return "used"
    # The loss is not relative to the control here, since a random plane can be needed too.
    if max(steering_high, removed.high) <= config.max_negligible_effect:
        return "unused"
    return "partly used" if max(steering_low, removal_low) > 0 else CANNOT_TELL
