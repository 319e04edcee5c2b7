"""The table of verdicts of a Fourier study."""

from collections.abc import Iterator

import numpy as np

from tl_cyclic.probes import format_period, format_periods
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_proportion
from tl_cyclic.studies.scoring import Accuracy, compute_chance_accuracy

from .steering_result import (
    MIN_STEERING_RATIO,
    SteeringMatrix,
    get_edit_and_placebo,
    is_steering_effective,
)
from .transfer_result import MIN_COHERENCE, Transfer, select_read_periods
lazy from .study import FourierStudy


def judge_study(study: FourierStudy) -> Iterator[Verdict]:
    """Yield the verdicts on the task, the periods, steering and any transfer."""
    yield judge_accuracy("accuracy", study.unedited)
    yield _judge_periods(study)
    if study.steering:
        yield judge_steering("steering", study.steering)
    else:
        yield Verdict("steering", detail=" ".join(study.remarks) or "Nothing was steered.")
    if study.transfer:
        yield _judge_reading(study.transfer)
        yield judge_steering("transfer: steering", study.transfer.steering)
        yield _judge_removal(study.transfer)


def judge_accuracy(question: str, accuracy: Accuracy) -> Verdict:
    """Return whether the model solves a task, on the prompts that decide `Accuracy.is_able`."""
    task = accuracy.task
    rows = np.arange(len(task))
    subset = ""
    if accuracy.in_cycle is not None:
        rows = rows[task.table["offset"].abs() <= task.period]
        subset = " with an offset of at most one period"
    return Verdict(
        question,
        *estimate_proportion(
            *(accuracy.table[column].iloc[rows] for column in ("correct", "prompt"))
        ),
        compute_chance_accuracy(task.take(rows)),
        "solved" if accuracy.is_able else "not solved",
        f"Accuracy on {len(rows):,} prompts{subset}, against the majority-class baseline.",
    )


def judge_steering(question: str, steering: SteeringMatrix) -> Verdict:
    """Return whether the first edit of `steering` changes the answer to its target's."""
    run, placebo = get_edit_and_placebo(steering.table)
    verdict = CANNOT_TELL
    if is_steering_effective(run, placebo):
        verdict = "steers"
    elif run["breaks_model"]:
        verdict = "breaks the model"
    elif run["ratio"] * run["probability_high"] < MIN_STEERING_RATIO * run["probability"]:
        verdict = "does not steer"
    return Verdict(
        question,
        run["probability"],
        run["probability_low"],
        run["probability_high"],
        placebo["probability"],
        verdict,
        f"The probability of the target's answer under the edit at layer {run['layer']}, on "
        f"{steering.prompts}, against a random edit of the same norm; top-1 accuracy is "
        f"{run['top1']:.2f} [{run['top1_low']:.2f}, {run['top1_high']:.2f}], against "
        f"{placebo['top1']:.2f}.",
    )


def _judge_periods(study: FourierStudy) -> Verdict:
    """Return whether the total has a period. A permutation test cannot show that it has none."""
    layer = study.reading_layer
    periods = study.spectrum.strongest(layer)
    table = study.spectrum[study.spectrum.variables[0]].table
    rows = table[table["layer"] == layer].set_index("period")
    period = periods[0] if periods else rows["r2"].idxmax()
    row = rows.loc[period]
    finding = f"Present: {format_periods(periods)}" if periods else "No period was detected"
    return Verdict(
        "periods",
        row["r2"],
        control=row["lookup_r2"],
        verdict="present" if periods else CANNOT_TELL,
        detail=f"{finding}. Held-out R² of period {format_period(period)} at layer {layer}, "
        "against an arbitrary relabeling of the totals. In place of an interval, the standard "
        f"deviation over folds is {row['r2_std']:.2f}, and the permutation test gives "
        f"p = {row['p_value']:.2g}.",
    )


def _judge_reading(transfer: Transfer) -> Verdict:
    """Return whether the source's probe follows the total of the other task."""
    question = "transfer: reading"
    table = transfer.table
    if table["coherence"].isna().all():
        return Verdict(question, detail="The result was saved without coherence. Run it again.")
    read_rows = select_read_periods(table)
    row = (table if read_rows.empty else read_rows).sort_values("coherence").iloc[-1]
    verdict = "read"
    if read_rows.empty:
        verdict = "not read" if row["coherence"] < MIN_COHERENCE else CANNOT_TELL
    return Verdict(
        question,
        row["coherence"],
        verdict=verdict,
        detail=f"The coherence of period {format_period(row['period'])} with the other task's "
        f"total. In place of an interval, p = {row['p_value']:.2g} against random planes.",
    )


def _judge_removal(transfer: Transfer) -> Verdict:
    """Return whether the planes are needed, or most of the gain over chance survives removal."""
    question = "transfer: removal"
    if transfer.removal is None:
        return Verdict(question, detail="The result was saved without a removal. Run it again.")
    unedited, planes, control = (row for _, row in transfer.removal.iterrows())
    if not planes["rank"]:
        return Verdict(question, detail="The probe has no readable period to remove.")
    remaining = estimate_proportion(np.full(planes["prompts"], planes["accuracy"]))
    verdict = CANNOT_TELL
    if transfer.is_needed:
        verdict = "needed"
    elif remaining.low > (unedited["accuracy"] + compute_chance_accuracy(transfer.task)) / 2:
        verdict = "not needed"
    return Verdict(
        question,
        unedited["accuracy"] - planes["accuracy"],
        unedited["advantage_low"],
        unedited["advantage_high"],
        unedited["accuracy"] - control["accuracy"],
        verdict,
        f"The accuracy that mean ablation of the planes costs on {planes['prompts']} prompts, "
        f"against random planes with {control['variance']:.0%} of the variance, where the probe's "
        f"have {planes['variance']:.0%}.",
    )
