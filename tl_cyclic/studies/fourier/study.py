"""Detect the Fourier features of a task's total, and steer the model's answer with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic import plots
from tl_cyclic.activations import Activations
from tl_cyclic.edits import HookSite, Site
from tl_cyclic.errors import InsufficientPeriodsError, InvalidValueError
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Layers, Model
from tl_cyclic.probes import FourierProbe, as_periods, check_separable, format_periods
from tl_cyclic.results import Result, tabulate_verdicts
from tl_cyclic.settings import attach_settings
from tl_cyclic.spectral import (
    DEFAULT_PERIODS,
    Helix,
    Spectrum,
    check_detection_limits,
    helix,
    sweep,
)
from tl_cyclic.studies.scoring import (
    Accuracy,
    Split,
    StudyContext,
    solve_on_model_device,
    split_train_validation_test,
)
from tl_cyclic.studies.targets import (
    get_fallback_periods,
    get_totals,
    get_variables,
    group_duplicate_prompts,
    resolve_target_labels,
    select_periods,
    select_readable_periods,
)
from tl_cyclic.tasks import ChatOption, Indices, Task
from tl_cyclic.tokenization import check_one_token

from .findings import describe_study, describe_transfer
from .layer_scan import (
    MIN_GAIN_FRACTION,
    SCAN_STRENGTHS,
    SampleSteerer,
    compute_steering_gain,
    fit_readable_probes,
    select_scanned_layers,
    select_steering_layer,
    tabulate_onsets,
)
from .steering import build_steering_configs
from .steering_evaluator import SteeringMethod
from .steering_result import SteeringMatrix
from .transfer_result import Transfer
from .transfer_study import run_transfer
from .verdicts import judge_study

PUBLISHED_STRENGTHS: dict[SteeringMethod, float] = {"readout": 10.0, "unit_readout": 10.0}
MIN_PROMPTS = 8
_VALIDATION_FRACTION = 0.1
_MIN_OFFSETS = 10  # for cross-validation with entire offsets held out
# The budgets count prompts × targets.
_VALIDATION_TRIALS = 2000  # over all scanned layers
_TEST_TRIALS = 1600


@dataclass(frozen=True, eq=False, repr=False)
class FourierStudy(Result):
    """The result of `fourier_study`.

    If nothing could be steered, the attributes from `shortlist` to `transfer` are None, except for
    `test`.

    Attributes:
        model_name: The name of the model.
        unedited: The accuracy of the unedited model on every prompt.
        spectrum: The spectra of the total, its operands and the wrapped answer, on the training
            prompts.
        reading_layer: The layer where the periods are computed. It can differ from `layer`.
        new_offsets: The total's spectrum at `reading_layer` with entire offsets held out, or None
            if there are fewer than ten offsets.
        helix: The variance that the trend and the detected periods explain at `reading_layer`.
        shortlist: The steering scores of the layers from the first at which a period is present,
            on a validation subset of the training prompts.
        period_scan: For each `layer` of the shortlist and each `period`, the `ratio` by which
            rewriting that period alone multiplies the target's probability.
        layer: The earliest layer of the shortlist that steers almost as well as the best.
        probe: The probe that was fitted at `layer` on all training prompts.
        test, test_activations: The prompts that were held out from every selection step, and their
            activations at `layer`.
        steering: The scores of the edit, the published methods and a placebo on the test prompts.
        transfer: The transfer at `layer` to or from another task, if one was passed.
        remarks: Sentences that state what was not steered or transferred, and why.
    """

    default_thresholds: ClassVar = {"min_gain_fraction": MIN_GAIN_FRACTION}

    model_name: str
    unedited: Accuracy
    spectrum: Spectrum
    reading_layer: int
    new_offsets: Spectrum | None
    helix: Helix
    shortlist: SteeringMatrix | None
    period_scan: pd.DataFrame | None
    layer: int | None
    probe: FourierProbe | None
    test: Task
    test_activations: Float[Tensor, "prompt width"] | None
    steering: SteeringMatrix | None
    transfer: Transfer | None
    remarks: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """The steering table, or the spectrum's table if nothing was steered."""
        return (self.steering or self.spectrum).table

    @property
    def periods(self) -> list[float]:
        """The periods of the steering edit."""
        return self.probe.features_.periods.tolist() if self.probe else []

    @property
    def onsets(self) -> pd.DataFrame | None:
        """The layers at which each `period` of the edit is `first_present` and `first_steers`."""
        if self.period_scan is None:
            return None
        return tabulate_onsets(self.spectrum, self.period_scan, self.periods)

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the steering matrix, or the spectrum if nothing was steered."""
        return (self.steering or self.spectrum).plot(ax)

    def _get_display_table(self) -> pd.DataFrame:
        return self.steering.table if self.steering else self.spectrum._get_display_table()

    def verdicts(self) -> pd.DataFrame:
        """Return a row for the accuracy, the periods, steering, and each test of a transfer."""
        return tabulate_verdicts(judge_study(self))

    def findings(self) -> list[str]:
        """Return the findings, each as a sentence or two with its control."""
        return list(describe_study(self))

    def transfer_finding(self) -> str:
        """Return whether the transferred features are read, steer and are needed."""
        return describe_transfer(self)

    def summary(self) -> str:
        return "\n".join(self.findings())


@attach_settings
@solve_on_model_device
def fourier_study(
    model: Model,
    task: Task,
    *,
    periods: Sequence[float] | None = None,
    layers: Layers = None,
    site: Site = "resid_post",
    position: int | str = -1,
    swept: Iterable[float] = DEFAULT_PERIODS,
    transfer_to: Task | None = None,
    transfer_from: Task | None = None,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> FourierStudy:
    """Detect the periods that encode a task's total, and steer the model's answer with them.

    The study scores the task, sweeps each layer, and steers a validation set at the layers that
    have the periods. At the earliest that steers well, it reports steering on a held-out test set.

    Args:
        model: A TransformerLens model.
        task: A task with a `total` column and at least 8 distinct prompts; 30 are recommended.
        periods: The periods of the edit. Unreadable ones are dropped. The default is those that are
            detected on the training prompts.
        layers: The layers to sweep, by default all. Negative layers count from the end.
        site, position: The site and the single token to read and edit.
        swept: The periods that the spectrum scores, in addition to `periods` and any detected peak.
        transfer_to: A second task to decode and steer with the study's probe.
        transfer_from: A second task to fit a probe on, which then decodes and steers the study's
            task. It cannot be combined with `transfer_to`.
        seed: The seed of the splits, the folds and the placebo.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> study = tc.studies.fourier_study(model, tc.tasks.weekday_sequence(), layers=[-1])
        >>> study.reading_layer, len(study.test)
        (11, 7)

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    transfer_to = transfer_to and context.apply_chat_template(transfer_to)
    transfer_from = transfer_from and context.apply_chat_template(transfer_from)
    distinct_count = task.table["prompt"].nunique()
    if distinct_count < MIN_PROMPTS:
        raise InvalidValueError(
            f"`task` must have at least {MIN_PROMPTS} distinct prompts; got {distinct_count}. "
            "Add templates or offsets."
        )
    if transfer_to and transfer_from:
        raise InvalidValueError("Pass `transfer_to` or `transfer_from`, not both.")
    if transfer_to or transfer_from:
        reject_per_prompt_edits(model, "`transfer_to` or `transfer_from` adds a second task")
    totals = get_totals(task)
    targets = resolve_target_labels(task)
    target_sets = [targets, resolve_target_labels(transfer_to)] if transfer_to else [targets]
    user_periods = None if periods is None else as_periods(periods).tolist()
    if user_periods:
        for target_set in target_sets:
            check_separable(target_set, user_periods)
    fallback_periods = get_fallback_periods(task, targets)
    swept = as_periods([*as_periods(swept), *(user_periods or fallback_periods)]).tolist()
    check_detection_limits({"total": totals})
    check_one_token(position, "The study")

    layers = context.resolve_layers(layers)
    accuracy, activations = context.score_and_record(task, layers, site, position)
    task = accuracy.task
    split = split_train_validation_test(task, _VALIDATION_FRACTION, seed)
    train = task.take(split.train_and_validation)
    train_activations = {
        layer: activations[layer][split.train_and_validation] for layer in activations
    }
    run_sweep = partial(sweep, periods=swept, search=True, cycle=task.period, seed=seed)
    spectrum = run_sweep(
        train_activations, get_variables(train), groups=group_duplicate_prompts(train)
    )
    periods_by_layer = {}
    for layer in spectrum.r2.index:
        periods = user_periods or select_periods(spectrum, layer, fallback_periods, target_sets)
        periods_by_layer[layer] = select_readable_periods(spectrum, layer, periods)
    reading_layer = _select_reading_layer(spectrum, periods_by_layer)
    offsets = train.table.get("offset", pd.Series())
    new_offsets = None
    if offsets.nunique() >= _MIN_OFFSETS:
        new_offsets = run_sweep(
            {reading_layer: train_activations[reading_layer]},
            train.table["total"],
            periods=np.union1d(swept, spectrum.present(reading_layer)),
            groups=offsets,
        )
    study = FourierStudy(
        model_name=model.cfg.model_name,
        unedited=accuracy,
        spectrum=spectrum,
        reading_layer=reading_layer,
        new_offsets=new_offsets,
        helix=helix(
            train_activations[reading_layer], get_totals(train), spectrum.strongest(reading_layer)
        ),
        shortlist=None,
        period_scan=None,
        layer=None,
        probe=None,
        test=task.take(split.test),
        test_activations=None,
        steering=None,
        transfer=None,
        remarks=[],
    )

    steerer = SampleSteerer(context, task, targets, site=site, position=position)
    study = _add_steering(study, steerer, activations, split, periods_by_layer)
    if study.probe is None or study.layer is None:
        return study
    dropped_periods = [period for period in user_periods or () if period not in study.periods]
    if dropped_periods:
        study.remarks.append(
            f"Periods {format_periods(dropped_periods)} are not decodable, and were excluded from "
            "the edit."
        )
    transfer_probe = partial(
        run_transfer,
        context,
        hook_site=HookSite(study.layer, site, position),
        max_prompts=steerer.get_max_prompts(_TEST_TRIALS),
    )
    try:
        if transfer_to:
            return replace(study, transfer=transfer_probe(study.probe, transfer_to))
        if transfer_from:
            transfer = transfer_probe(transfer_from, study.test, periods=user_periods)
            return replace(study, transfer=transfer)
    except InsufficientPeriodsError as error:
        study.remarks.append(f"The transfer between tasks was skipped. {error}")
    return study


def _select_reading_layer(spectrum: Spectrum, periods_by_layer: Mapping[int, list[float]]) -> int:
    """Return the layer where the periods are computed or, if none is detected, best decoded."""
    if spectrum.present():
        return spectrum.best_layers()[0]
    r2 = spectrum.r2
    best_periods = max(periods_by_layer.items(), key=lambda item: r2.loc[item[0], item[1]].sum())[1]
    return spectrum.best_layers(best_periods or None)[0]


def _add_steering(
    study: FourierStudy,
    steerer: SampleSteerer,
    activations: Activations,
    split: Split,
    periods_by_layer: Mapping[int, list[float]],
) -> FourierStudy:
    """Return `study` with the steering results, or with a remark if no layer can be steered."""

    def fit_probes(rows: Indices, layers: Iterable[int]) -> dict[int, FourierProbe]:
        return fit_readable_probes(
            {layer: activations[layer][rows] for layer in layers},
            steerer.task.take(rows),
            {layer: periods_by_layer[layer] for layer in layers},
            steerer.targets,
        )

    scanned_layers = select_scanned_layers(study.spectrum, periods_by_layer, steerer.targets)
    final_probes = fit_probes(split.train_and_validation, scanned_layers)
    validation_probes = fit_probes(split.train, final_probes)
    if not validation_probes:
        reason = "no period is decodable"
        decodable = format_periods(periods_by_layer[study.reading_layer])
        if decodable:
            reason = f"the decodable periods ({decodable}) do not separate the answers"
        return replace(study, remarks=[f"Nothing was steered, because {reason}."])

    # A high R² does not imply a causal effect, so the layer is selected by steering.
    configs = build_steering_configs("pattern", SCAN_STRENGTHS, None)
    shortlist = steerer.steer(split.validation, _VALIDATION_TRIALS, validation_probes, configs)
    runs = shortlist.table.query("method == 'pattern' and strength == 1").set_index("layer")
    layer = select_steering_layer(compute_steering_gain(runs))
    probe = final_probes[layer]
    periods = validation_probes[layer].features_.periods
    configs = build_steering_configs("pattern", 1.0, PUBLISHED_STRENGTHS)
    return replace(
        study,
        shortlist=shortlist,
        period_scan=steerer.scan_single_periods(split.validation, validation_probes, periods),
        layer=layer,
        probe=probe,
        steering=steerer.steer(split.test, _TEST_TRIALS, {layer: probe}, configs),
        test_activations=activations[layer][split.test],
    )
