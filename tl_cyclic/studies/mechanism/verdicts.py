"""The table of verdicts of a mechanism study."""

from collections.abc import Iterator

import pandas as pd

from tl_cyclic.results import CANNOT_TELL, Verdict, join_with_and
from tl_cyclic.studies.attribution import LEADING, RANDOM, Attribution
from tl_cyclic.studies.scoring import compute_chance_accuracy
from tl_cyclic.studies.subspaces import N_TEST_PAIRS, Subspace, estimate_interchange_accuracy

from .subspace_prompts import estimate_accuracy
lazy from .result import MechanismStudy


def judge_study(study: MechanismStudy) -> Iterator[Verdict]:
    """Yield the verdicts on the task, the subspace, its components, periods and neurons."""
    subspace = study.subspace
    prompt_count = len(subspace.train) + len(subspace.test)
    yield Verdict(
        "accuracy",
        *estimate_accuracy(study.accuracy, prompt_count),
        compute_chance_accuracy(subspace.train),
        "solved",  # the study rejects any other task
        f"Accuracy on {prompt_count:,} prompts, against the majority-class baseline.",
    )
    yield _judge_subspace(subspace)
    for operand, attribution in study.movers.items():
        yield _judge_components(f"{operand} movers", attribution, f"the {operand}'s readout")
    yield _judge_components("writers", study.writers, "the subspace's variance")
    if study.periods is not None:
        unedited, removed, _ = study.periods.itertuples()
        scores = (unedited.accuracy, removed.accuracy, removed.placebo)
        edit = "the Fourier planes removed, against as many random directions"
        yield _judge_ablation("periods", subspace, *scores, edit)
    if study.neurons is None:
        yield Verdict("neurons", detail=study.why_no_neurons)
        return
    ablations = study.neurons.ablations.set_index("ablation")
    scores = (ablations["accuracy"]["none"], *ablations.loc["zero", ["accuracy", "random"]])
    edit = f"{len(study.neurons.table)} neurons zeroed, against as many random ones, if any remain"
    yield _judge_ablation("neurons", subspace, *scores, edit)


def _judge_subspace(subspace: Subspace) -> Verdict:
    """Return whether a swap gains half of what it could over no edit, and beats a random one."""
    scores = subspace.scores
    estimate = estimate_interchange_accuracy(subspace.accuracy, N_TEST_PAIRS, len(subspace.test))
    if "low" in scores:  # an older file lacks the bounds, and the number of pairs behind them
        estimate = estimate._replace(low=scores["low"], high=scores["high"])
    midpoint = (scores["no_edit"] + 1) / 2
    verdict = CANNOT_TELL
    if estimate.low > max(midpoint, scores["random"]):
        verdict = "sufficient"
    elif estimate.high < midpoint:
        verdict = "not sufficient"
    return Verdict(
        "subspace",
        *estimate,
        scores["random"],
        verdict,
        f"Interchange accuracy of the {subspace.variable} in {subspace.rank} dimensions of layer "
        f"{subspace.layer}, on pairs of {len(subspace.test):,} held-out prompts, against a random "
        "subspace of that rank.",
    )


def _judge_components(question: str, attribution: Attribution | None, readout: str) -> Verdict:
    """Return whether mean ablation confirms a component, with the effect of the strongest."""
    if attribution is None or attribution.effects is None:
        return Verdict(question, detail="The result has no attribution to heads and MLPs.")
    effects = attribution.effects
    singles = effects[effects["component"].isin(attribution.table["component"])]
    row = singles[singles["group"] == LEADING].sort_values("ablated_low").iloc[-1]
    return Verdict(
        question,
        row["ablated"],
        row["ablated_low"],
        row["ablated_high"],
        singles["ablated"][singles["group"] == RANDOM].median(),
        "confirmed" if attribution.confirmed else CANNOT_TELL,
        f"The share of {readout} that mean ablation of {row['component']} removes, against the "
        "median of random components. "
        f"Confirmed: {join_with_and(attribution.confirmed) or 'none'}.",
    )


def _judge_ablation(
    question: str, subspace: Subspace, unedited: float, ablated: float, control: float, edit: str
) -> Verdict:
    """Return whether an ablation takes accuracy at least halfway to chance, and its control not."""
    estimate = estimate_accuracy(ablated, len(subspace.test))
    midpoint = (unedited + compute_chance_accuracy(subspace.test)) / 2
    verdict = CANNOT_TELL
    if pd.notna(control) and estimate.high < midpoint < control:
        verdict = "needed"
    elif estimate.low > midpoint:
        verdict = "not needed"
    detail = f"Held-out accuracy with {edit}. It is {unedited:.2f} with no edit."
    return Verdict(question, *estimate, control, verdict, detail)
