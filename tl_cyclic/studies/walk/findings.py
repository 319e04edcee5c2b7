"""The verdicts and findings of a walk, each with its control."""

from collections.abc import Iterator

import numpy as np

from tl_cyclic.edits import LINEAR_METHODS
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_proportion
from tl_cyclic.studies.scoring import (
    LOW_ACCURACY_NOTICE,
    describe_accuracy,
    format_estimate,
    is_task_solved,
)

from .path_scores import estimate_count, estimate_scores
lazy from .result import Walk

PATH_DESCRIPTIONS = {
    "project": "along the curve",
    "keep_offset": "parallel to the curve",
    "rotate": "parallel to the curve, rotating",
    "linear": "in a straight line",
    "spline": "along the curve, between centroids",
    "chord": "straight, between centroids",
}
_NOT_DETECTED = "not detected"
_MIN_ORDER_LABELS = 4  # Three labels have one cyclic order.


def judge_order(walk: Walk) -> Verdict:
    """Test whether the same prompts skip more labels in shuffled orders than in the true one."""
    paths = walk.get_scored_paths().merge(
        walk.shuffled_paths, on="prompt", suffixes=("", "_shuffled")
    )
    answers = walk.task.answer_indices[paths["prompt"]]
    cause = _find_untestable_cause(walk, len(set(answers)))
    if cause:
        return Verdict("order", detail=f"The order was not tested: {cause}.")
    difference = estimate_count(paths["jumps_shuffled"] - paths["jumps"], answers)
    detail = (
        f"Jumps per path in shuffled orders ({paths['jumps_shuffled'].mean():.2f}) minus those in "
        f"the true order ({paths['jumps'].mean():.2f}), paired over {len(paths):,} prompts. "
        "Prompts with the same answer share an arc, and count as one in the interval."
    )
    verdict = "beats shuffled" if difference.low > 0 else _NOT_DETECTED
    return Verdict("order", *difference, verdict=verdict, detail=detail)


def judge_shape(walk: Walk) -> Verdict:
    """Return the order test on the centroids, whose statistic is a p-value."""
    shape = walk.shapes.set_index("layer").loc[walk.best_layer]
    detail = (
        f"The p-value of the centroids' order at layer {walk.best_layer}. {walk.verdict.reason}"
    )
    verdict = CANNOT_TELL if walk.verdict == "unclear" else str(walk.verdict)
    return Verdict("shape", shape["order_p_value"], verdict=verdict, detail=detail)


def judge_steering(walk: Walk) -> Verdict:
    """Test whether paths end on their target more often than chance and the unedited model do."""
    paths = walk.get_scored_paths()
    labels = np.array(walk.task.labels)
    targets = labels[(walk.task.answer_indices[paths["prompt"]] + walk.by) % len(labels)]
    predicted = walk.task.table.iloc[paths["prompt"]].get("predicted")  # None in format 1
    unedited_rate = np.mean(np.asarray(predicted) == targets)
    # An edit that always gives one label reaches that label's share of the targets.
    constant_rate = np.unique_counts(targets).counts.max() / len(targets)
    control = float(max(unedited_rate, constant_rate))
    accuracy = estimate_proportion(paths["end"])
    detail = (
        f"The fraction of {len(paths):,} prompts whose path ends on the target label "
        f"({walk.main_method}, layer {walk.best_layer}), against the better of the unedited model "
        "and a constant answer. The interval is over prompts. This does not test the order."
    )
    verdict = Verdict("steering", *accuracy, control, detail=detail)
    if np.isnan(accuracy.low) or control == 1:
        return verdict
    return verdict._replace(verdict="steers" if accuracy.low > control else _NOT_DETECTED)


def describe_walk(walk: Walk) -> Iterator[str]:
    """Yield every finding, in report order."""
    layer = walk.best_layer
    correct = walk.task.table["correct"]
    labels = walk.task.labels
    order = ", ".join(labels if len(labels) < 5 else [*labels[:2], "…", labels[-1]])
    yield (
        f'At layer {layer}, the verdict on the order {order} is "{walk.verdict}". '
        + walk.verdict.reason
    )
    if not is_task_solved(correct, walk.task):
        yield LOW_ACCURACY_NOTICE
    yield describe_accuracy(walk.activations.source.model, correct, walk.task)
    excluded_count = len(walk.manifolds[layer].set_aside_)
    if excluded_count:
        yield f"The manifold excludes {excluded_count:,} rows with massive activations."
    yield from _describe_paths(walk)
    yield _describe_placebo(walk)


def _find_untestable_cause(walk: Walk, answer_count: int) -> str | None:
    """Return why the jumps cannot test the order. `answer_count` is that of the paired prompts."""
    step_count = walk.curves["fraction"].nunique()
    if len(walk.task.labels) < _MIN_ORDER_LABELS:
        return f"it needs {_MIN_ORDER_LABELS} labels, and the task has {len(walk.task.labels)}"
    if walk.main_method in LINEAR_METHODS:
        return "`methods` must include one that follows the curve, such as 'project'"
    if step_count <= 2 * abs(walk.by):
        return f"`steps` must be over twice `by` ({abs(walk.by)}), and is {step_count}"
    if answer_count < 2:
        return "the prompts with a shuffled path have fewer than 2 distinct answers"
    return None


def _describe_paths(walk: Walk) -> Iterator[str]:
    """Describe the procedure, and the scores of the main methods."""
    direction = "forward" if walk.by > 0 else "backward"
    procedure = (
        f"A walk interpolates a prompt's activation to the label {abs(walk.by)} {direction}, and "
        f"scores the model's answer at each step. {len(walk.get_scored_paths()):,} prompts were "
        "walked."
    )
    validation_count = walk.paths["prompt"][walk.paths["chooses"]].nunique()
    if validation_count:
        procedure += f" The layer was selected on {validation_count:,} others."
    yield f"{procedure} Brackets are 95% intervals over prompts."
    methods = walk.paths["method"].unique().tolist()
    for method in [name for name in methods if name in (walk.main_method, "linear")]:
        estimates = estimate_scores(walk.get_scored_paths(method))
        texts = {name: format_estimate(*estimate) for name, estimate in estimates.items()}
        coverage = f"coverage of the intermediate labels {texts['coverage']}; "
        yield (
            f"Interpolation {PATH_DESCRIPTIONS[method]}: {coverage if abs(walk.by) > 1 else ''}"
            f"{texts['jumps']} jumps per path; endpoint accuracy {texts['end']}."
        )


def _describe_placebo(walk: Walk) -> str:
    """Describe the verdict on the order, and what the other scores cannot show."""
    order = judge_order(walk)
    text = order.detail
    if not np.isnan(order.statistic):
        conclusion = "The order is not shown to beat shuffled ones"
        if order.verdict != _NOT_DETECTED:
            conclusion = "The order beats shuffled ones"
        text = (
            f"{conclusion}: with the labels shuffled, there are "
            f"{format_estimate(order.statistic, order.low, order.high)} more jumps per path."
        )
    return (
        f"{text} Coverage, endpoint accuracy and the contrast with a straight line do not test the "
        "order, because a curve can pass through unrelated labels in any order."
    )
