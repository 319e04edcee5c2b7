"""The verdicts of a modular study."""

from collections.abc import Iterator
from math import log, nan

import numpy as np

from tl_cyclic.results import CANNOT_TELL, Verdict, format_number
from tl_cyclic.stats import Estimate, estimate_proportion
from tl_cyclic.studies.fourier import judge_steering

from .algorithm import classify_algorithm
lazy from .result import ModularStudy

MAX_SOLVED_LOSS = log(2)  # at which the correct answer's geometric mean probability is 1/2


def compute_accuracy_threshold(modulus: int) -> float:
    """Return the accuracy halfway between chance and 1, from which a split counts as learned."""
    return (1 + 1 / modulus) / 2


def judge_study(study: ModularStudy, frequency_finding: str) -> Iterator[Verdict]:
    """Yield each verdict. `frequency_finding` lists the key frequencies, or why there are none."""
    yield _judge_accuracy(study)
    yield Verdict(
        "key frequencies",
        study.measures.get("key_power", nan),
        control=len(study.frequencies) / len(study.table) or nan,
        verdict="found" if study.frequencies else "none",
        detail=frequency_finding,
    )
    if study.frequencies:
        yield from _judge_ablations(study)
        yield _judge_steering(study)
    yield _judge_algorithm(study)


def _judge_accuracy(study: ModularStudy) -> Verdict:
    """Judge the held-out accuracy if the split is known, and otherwise that on all pairs."""
    measures = study.measures
    has_split = "test_accuracy" in measures
    accuracy = measures["test_accuracy" if has_split else "accuracy"]
    pair_count = study.n_pairs - (study.n_trained or 0) if has_split else study.n_pairs
    threshold = compute_accuracy_threshold(study.modulus)
    if accuracy >= threshold:
        verdict = "generalizes" if has_split else "solved"
    else:
        verdict = "memorizes" if measures.get("train_accuracy", 0) >= threshold else "not solved"
    estimate = Estimate(accuracy, nan, nan)
    sampling = "Every pair was scored, so there is no sampling error."
    if study.n_pairs < study.modulus**2:
        estimate = estimate_proportion(np.arange(pair_count) < round(accuracy * pair_count))
        sampling = "The interval is over pairs."
    pairs = "held-out pairs" if has_split else "pairs, which may include the training pairs"
    detail = f"The accuracy on {pair_count:,} {pairs}, against chance. {sampling}"
    return Verdict("accuracy", *estimate, 1 / study.modulus, verdict, detail)


def _judge_ablations(study: ModularStudy) -> Iterator[Verdict]:
    """Judge whether the key frequencies suffice for a low loss, and are necessary for it."""
    control_text = "against that for as many of the strongest other frequencies"
    control = study.measures.get("restricted_control", nan)
    is_sufficient = study.restricted_loss < np.fmin(MAX_SOLVED_LOSS, control)
    yield Verdict(
        "sufficiency",
        study.restricted_loss,
        control=control,
        verdict="sufficient" if is_sufficient else "not sufficient",
        detail=f"The loss with only the key frequencies in the logits, {control_text}.",
    )
    control = study.measures.get("excluded_control", nan)
    is_necessary = study.excluded_loss > np.fmax(MAX_SOLVED_LOSS, control)
    yield Verdict(
        "necessity",
        study.excluded_loss,
        control=control,
        verdict="necessary" if is_necessary else "not necessary",
        detail=f"The loss with the key frequencies ablated, {control_text}.",
    )


def _judge_steering(study: ModularStudy) -> Verdict:
    if study.steering is None:
        return Verdict("steering", detail="The key frequencies do not separate all the answers.")
    return judge_steering("steering", study.steering)


def _judge_algorithm(study: ModularStudy) -> Verdict:
    if not study.frequencies:
        return Verdict("algorithm", detail="“Clock” and “pizza” both need key frequencies.")
    algorithm, reason = classify_algorithm(study.measures)
    return Verdict(
        "algorithm",
        study.gradient_symmetricity,
        study.measures["gradient_symmetricity_low"],
        study.measures["gradient_symmetricity_high"],
        verdict=CANNOT_TELL if algorithm == "unclear" else algorithm,
        detail="Gradient symmetricity, with its interval over the sampled pairs. Distance "
        f"irrelevance is {format_number(study.distance_irrelevance)}, and circularity is "
        f"{study.circularity:.3f}. {reason}",
    )
