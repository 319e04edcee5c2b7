"""Describe the results of a Fourier study in sentences, each with its control."""

from collections.abc import Iterator, Sequence

import numpy as np

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import format_period
from tl_cyclic.results import join_with_and
from tl_cyclic.studies.scoring import LOW_ACCURACY_NOTICE, describe_accuracy

from .layer_scan import describe_onsets
from .steering_result import PLACEBO, SteeringMatrix, describe_mass
lazy from .study import FourierStudy

_RECOMMENDED_PROMPT_COUNT = 30
_MIN_DISTINCT_TOTALS = 6
_PUBLISHED_SOURCES = {"readout": "Feucht et al. 2026", "unit_readout": "nnsight's tutorial"}


def describe_study(study: FourierStudy) -> Iterator[str]:
    """Yield every finding, in report order."""
    accuracy = study.unedited
    if not accuracy.is_able:
        yield LOW_ACCURACY_NOTICE
    yield describe_accuracy(study.model_name, accuracy.table["correct"], accuracy.task)
    yield _describe_spectrum(study)
    yield from study.spectrum.cautions(study.reading_layer)
    if study.steering:
        yield from _describe_steering(study, study.steering)
    if study.transfer:
        yield describe_transfer(study)
    yield from study.remarks
    yield from _describe_limitations(study)


def describe_transfer(study: FourierStudy) -> str:
    """Describe whether the transferred features are read, steer and are needed."""
    if study.transfer is None or study.probe is None:
        raise InvalidValueError(
            "The study has no transfer. Pass `transfer_to` or `transfer_from` to `fourier_study`."
        )
    if np.array_equal(study.transfer.probe.coef_, study.probe.coef_):
        subject = "The same probes were applied to another task."
    else:
        subject = "Probes from another task were applied to this one."
    return " ".join([subject, *study.transfer.findings()])


def _describe_spectrum(study: FourierStudy) -> str:
    """Describe the periods of the total at the layer where they are computed."""
    layer = study.reading_layer
    r2 = study.spectrum.r2.loc[layer]
    periods = study.spectrum.strongest(layer)
    if not periods:
        period = study.unedited.task.period
        if not period or period not in r2.index:
            period = r2.idxmax()
        return (
            "No period was detected for the total, the number that determines each answer. At "
            f"layer {layer}, where decoding is best, period {format_period(period)} has held-out "
            f"R² {r2[period]:.2f} (1 is perfect). A high R² alone does not show a circle: a trend "
            "or a lookup table can also produce it."
        )
    r2_range = " to ".join(
        dict.fromkeys(f"{score:.2f}" for score in r2[periods].agg(["min", "max"]))
    )
    lookup_r2 = study.spectrum["total"].table.query("layer == @layer")["lookup_r2"].iloc[0]
    control_r2 = "0.00 or less" if lookup_r2 < 0 else f"{lookup_r2:.2f}"
    ordering = ", strongest first" if len(periods) > 1 else ""
    strongest = format_period(periods[0])
    return (
        f"The total, the number that determines each answer, is linearly decodable at layer "
        f"{layer} at {_describe_periods(periods)}{ordering}. A feature of period {strongest} "
        f"repeats when the total increases by {strongest}. Held-out R² is {r2_range} (1 is "
        f"perfect); a control task with an arbitrary relabeling of the totals scores {control_r2}."
    )


def _describe_steering(study: FourierStudy, steering: SteeringMatrix) -> Iterator[str]:
    """Describe the edit, its placebo and the published baselines."""
    scores = steering.table.set_index("method")
    top1 = scores["top1"]
    is_broken = scores["breaks_model"]
    detected_periods = study.spectrum.present(study.layer)
    undetected_periods = [period for period in study.periods if period not in detected_periods]
    if undetected_periods:
        yield (
            f"Steering also uses {_describe_periods(undetected_periods)}, which can be decoded but "
            "did not pass the detection test."
        )
    yield (
        f"Editing layer {study.layer} to encode a target total, at "
        f"{_describe_periods(study.periods)}, makes the model generate that total's answer in "
        f"{top1['pattern']:.1%} of trials, against {top1[PLACEBO]:.1%} for a random edit of the "
        f"same norm. The trials steer {steering.prompts} to each of "
        f"{scores['targets']['pattern']:.0f} targets, and the edit "
        f"{describe_mass(scores.loc['pattern'])}."
    )
    if study.onsets is not None:
        yield describe_onsets(study.onsets)
    published_scores = join_with_and(
        f"{top1[method]:.1%} ({source}{'; it breaks the model' if is_broken[method] else ''})"
        for method, source in _PUBLISHED_SOURCES.items()
    )
    yield (
        "Two published edits, which move activations along the probe's weights instead, reach "
        f"{published_scores}."
    )


def _describe_limitations(study: FourierStudy) -> Iterator[str]:
    """Describe what the task is too small to show, and how to extend it."""
    task = study.unedited.task
    prompt_count = task.table["prompt"].nunique()
    if prompt_count < _RECOMMENDED_PROMPT_COUNT:
        yield (
            f"The test set has only {len(study.test)} of the {prompt_count} prompts, so the "
            f"estimates are imprecise. Add templates to reach at least {_RECOMMENDED_PROMPT_COUNT} "
            "prompts."
        )
    total_count = task.table["total"].nunique()
    if (
        task.period
        and total_count <= task.period
        and not study.spectrum.present(study.reading_layer)
    ):
        finding = (
            "The totals span only one period, so periodicity is not identifiable. Add prompts with "
            f"offsets from 1 to {max(2 * task.period, _MIN_DISTINCT_TOTALS)}."
        )
        if task.period >= _MIN_DISTINCT_TOTALS:
            finding += " `tl-cyclic walk` can test the ring on the current prompts."
        yield finding


def _describe_periods(periods: Sequence[float]) -> str:
    """Return a phrase such as "periods 2, 5 and 10"."""
    noun = "periods" if len(periods) > 1 else "period"
    return f"{noun} {join_with_and(map(format_period, periods))}"
