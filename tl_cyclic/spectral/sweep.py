"""The period sweep: the held-out R² and a permutation test for each layer and period."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from joblib import Parallel, delayed
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import (
    Array,
    as_activations,
    as_alphas,
    as_groups,
    as_layer_mapping,
    as_values,
    find_duplicate_groups,
    find_target_outliers,
    has_duplicates,
    move_to_device,
    outliers,
    project_rows,
    use_solver_device,
)
from tl_cyclic.probes import Groups, Splits, as_periods, format_period, make_splits
from tl_cyclic.progress import create_progress_bar
from tl_cyclic.provenance import find_document_groups
from tl_cyclic.settings import attach_settings

from .detection import MAX_VALUES, DetectionResult, PeriodDetector, build_detection_table
from .layer_sweep import LayerScores, LayerSweep
from .layers import get_model_depth
from .peaks import MAX_UNCERTAINTY
from .significance import DetectionConfig
from .spectrum import Spectrum
from .variable import Periods, Variable

N_PERMUTATIONS = 499
MIN_PERMUTATIONS = 99
MAX_PERMUTATIONS = 100_000
DEFAULT_PERIODS = range(2, 25)


@attach_settings
def sweep(
    activations: Mapping[int, ArrayLike] | ArrayLike,
    values: ArrayLike | Mapping[str, ArrayLike] | pd.DataFrame,
    periods: Iterable[float] | None = None,
    *,
    search: bool | None = None,
    cv: Any = 5,
    groups: ArrayLike | None = None,
    alphas: ArrayLike | None = None,
    n_permutations: int = N_PERMUTATIONS,
    thresholds: DetectionConfig | None = None,
    cycle: float | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    device: str | None = None,
) -> Spectrum:
    """Find the periods with which each layer represents a number.

    For each layer and period, a ridge probe predicts the number's cosine and sine, and is scored by
    held-out R². Its penalty is selected inside each training fold, never on the test rows. A high
    R² can also come from a trend, a nearby period or a lookup table, so a permutation test then
    gives a verdict on which periods are present.

    Args:
        activations: A mapping from layer to an array of shape `[row, width]`, such as the result
            of `record`. A single array is listed as layer 0. An `ActivationCache` is read at each
            prompt's last token, as by `from_cache`.
        values: The number that each row represents. A data frame or a mapping gives several named
            variables, and each is swept.
        periods: The periods of the table's rows. The default is every integer from 2 to 24.
        search: Whether to add a row for a peak at any period that the values can resolve. If
            false, a peak outside the table is only mentioned in the notes. The default is true
            unless `periods` is given.
        cv: The folds that score the probes: a number of shuffled folds, a scikit-learn splitter,
            or (train, test) pairs of row indices.
        groups: A label for each row. Rows with one label stay in one fold, in scoring and in
            penalty selection. By default, the rows of a token table are grouped by document, and
            otherwise only duplicate rows are.
        alphas: The positive candidate penalties. The default is twelve, scaled to each training
            fold.
        n_permutations: The number of permutations of the phases among the distinct values. With 0
            the test is skipped, and the result has no verdict.
        thresholds: The thresholds of the test. The default is `DetectionConfig()`, which
            `tl_cyclic.spectral` exports.
        cycle: The task's period, such as 12 for months. Its harmonics `cycle / k` are added to the
            table, and plots mark it.
        seed: The seed of the folds and the permutations.
        n_jobs: The number of layers to sweep in parallel. The default follows
            `joblib.parallel_config`.
        device: The device that each layer is moved to in turn, such as "cuda". By default CUDA
            tensors stay on their device, the result of `record` is solved on its model's GPU if it
            is large and `n_jobs` is 1, and everything else is solved on the CPU.

    Example:
        >>> rng, n = np.random.default_rng(0), np.arange(200) % 50
        >>> circle = np.c_[np.cos(2 * np.pi * n / 10), np.sin(2 * np.pi * n / 10)]
        >>> X = circle @ rng.normal(size=(2, 16)) + 0.1 * rng.normal(size=(200, 16))
        >>> tc.sweep(X, n).present()
        [10]

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148), sweep probes over periods.
        Fu et al. 2026 (arXiv 2604.20817) show that a period with power need not be readable.
    """
    layers = as_layer_mapping(activations)
    if not layers:
        raise InvalidValueError("`activations` is empty, so there are no layers to sweep.")
    if thresholds is not None and not (isinstance(thresholds, DetectionConfig) and n_permutations):
        raise InvalidValueError(
            "thresholds must be a DetectionConfig, and needs n_permutations above 0, "
            f"got {thresholds!r} and n_permutations={n_permutations}."
        )
    named_values = as_named_variables(values)
    harmonics = get_harmonic_periods(cycle)
    user_periods = np.empty(0) if periods is None else as_periods(periods)
    is_outlier = np.any(list(map(find_target_outliers, named_values.values())), axis=0)
    inliers = {name: numbers[~is_outlier] for name, numbers in named_values.items()}
    check_detection_limits(inliers, n_permutations)
    if search is None:
        search = periods is None
    required_periods = user_periods
    optional_periods = np.r_[harmonics, DEFAULT_PERIODS if periods is None else ()]
    if search:  # the table is then only a guide, so a variable may be constant modulo a period
        required_periods = np.empty(0)
        optional_periods = np.r_[user_periods, optional_periods]
    variables = [
        Variable(name, numbers, ~is_outlier, required_periods, optional_periods)
        for name, numbers in named_values.items()
    ]
    row_count = len(is_outlier)
    grid = as_alphas(alphas)
    splits, group_labels = _split_rows(layers, next(iter(named_values.values())), cv, groups, seed)

    requested_periods = np.r_[user_periods, harmonics]
    detector = PeriodDetector(
        thresholds or DetectionConfig(), n_permutations, seed, requested_periods, search
    )
    sweep_layer = delayed(
        LayerSweep(variables, splits, group_labels, grid, detector if n_permutations else None)
    )
    progress = create_progress_bar("Sweeping", len(layers), "layer", iterable=layers)
    model_device = None if device else getattr(activations, "model_device", None)
    with use_solver_device(model_device) if model_device else nullcontext():
        # joblib's memory maps would keep a copy of every layer until the end.
        outputs = Parallel(n_jobs, max_nbytes=None, batch_size=1)(
            sweep_layer(move_to_device(_load_layer(layers, layer, row_count), device))
            for layer in progress
        )
    layer_scores, massive_rows = zip(*outputs, strict=True)

    tables = []
    detections = {}
    for variable, scores in zip(variables, zip(*layer_scores, strict=True), strict=True):
        scores_by_layer = dict(zip(layers, scores, strict=True))
        uncorrected = [score.detection for score in scores if score.detection]
        corrected = detector.combine_layers(uncorrected, variable.band)
        for layer, detection in zip(layers, corrected, strict=bool(uncorrected)):
            scores_by_layer[layer] = LayerScores(scores_by_layer[layer].columns, detection)
            detections[variable.name, layer] = detection
        tables.append(_build_variable_table(variable, scores_by_layer, requested_periods))
    table = pd.concat(tables).reset_index(drop=True)
    if cycle is not None:
        table.insert(3, "harmonic", get_harmonic_numbers(table["period"], cycle))
    if (table["period"] % 1 == 0).all():
        table = table.astype({"period": int})
    massive_by_layer = dict(zip(layers, massive_rows, strict=True))
    return Spectrum(
        table,
        cycle,
        _tabulate_curves(detections),
        _tabulate_remarks(detections),
        outliers.tabulate_set_aside(massive_by_layer, np.flatnonzero(is_outlier)),
        get_model_depth(activations),
    )


def _split_rows(
    layers: Mapping[int, ArrayLike],
    values: Float[np.ndarray, " row"],
    cv: Any,
    groups: ArrayLike | None,
    seed: int,
) -> tuple[Splits, Groups]:
    """Return the outer splits and the group labels. Without `groups`, duplicates form groups."""
    if groups is None and isinstance(cv, Integral):
        groups = find_document_groups(_load_layer(layers, max(layers), len(values)))
    if groups is not None:
        labels = as_groups(groups, len(values))
        return make_splits(cv, values, labels, seed=seed), labels
    projections = (project_rows(_load_layer(layers, layer, len(values))) for layer in layers)
    duplicates = find_duplicate_groups(projections, values)
    if not has_duplicates(duplicates):
        return make_splits(cv, values, None, seed=seed), None
    splitter_groups = duplicates if isinstance(cv, Integral) else None
    return make_splits(cv, values, splitter_groups, duplicates, seed), duplicates


def _tabulate_curves(detections: dict[tuple[str, int], DetectionResult]) -> pd.DataFrame | None:
    if not detections:
        return None
    curves = {key: detection.curve for key, detection in detections.items()}
    return pd.concat(curves, names=["variable", "layer"]).droplevel(-1).reset_index()


def _tabulate_remarks(detections: dict[tuple[str, int], DetectionResult]) -> pd.DataFrame:
    rows = [
        (*key, text, text in detection.doubts)
        for key, detection in detections.items()
        for text in detection.doubts + detection.remarks
    ]
    return pd.DataFrame(rows, columns=["variable", "layer", "text", "is_doubt"])


def get_harmonic_periods(cycle: float | None) -> Periods:
    """Return the periods `cycle / k`, down to 2."""
    if cycle is None:
        return np.empty(0)
    if not 0 < cycle < np.inf:
        raise InvalidValueError(f"cycle must be a positive number, not {cycle}.")
    return as_periods(cycle / k for k in range(1, max(int(cycle) // 2, 1) + 1))


def get_harmonic_numbers(periods: ArrayLike, cycle: float) -> pd.arrays.IntegerArray:
    """Return `k` for a period of `cycle / k`, and a missing value for any other."""
    k = cycle / pd.Series(np.asarray(periods))
    return k.round().where((k - k.round()).abs() < 1e-9).astype("Int64").array


def _build_variable_table(
    variable: Variable, scores_by_layer: dict[int, LayerScores], requested_periods: Periods
) -> pd.DataFrame:
    """Tabulate the same periods at every layer: the fitted ones, and the peaks of any layer."""
    span = variable.band.span
    detections = [scores.detection for scores in scores_by_layer.values() if scores.detection]
    canonical = _unify_periods(detections, span, requested_periods)
    added_periods = np.setdiff1d(list(canonical.values()), variable.features.periods)
    tables = {}
    for layer, scores in scores_by_layer.items():
        rows = pd.DataFrame(scores.columns)
        detection = scores.detection
        if detection and added_periods.size:
            r2_stds = {canonical[period]: detection.r2_stds[period] for period in detection.present}
            errors = detection.covariance.compute_residuals(1 / added_periods).mean
            added_rows = {
                "period": added_periods,
                "r2": 1 - errors.clip(max=1),
                "r2_std": [r2_stds.get(period, np.nan) for period in added_periods],
                "alpha": detection.alpha,
                "trend_r2": rows["trend_r2"][0],
                "power": detection.covariance.compute_power(1 / added_periods),
            }
            rows = pd.concat([rows, pd.DataFrame(added_rows)])
            rows = rows.sort_values("period", ignore_index=True)
        if detection:
            present = {canonical[period]: peak for period, peak in detection.present.items()}
            periods = rows["period"].to_numpy()
            rows = rows.join(build_detection_table(detection, periods, present, span))
        tables[layer] = rows
    table = pd.concat(tables, names=["layer"]).droplevel(-1).reset_index()
    table.insert(0, "variable", variable.name)
    return table


def _unify_periods(
    detections: Iterable[DetectionResult], span: float, requested_periods: Periods
) -> dict[float, float]:
    """Map each detected period to the simplest one that any layer gives the same peak."""
    peaks = [item for detection in detections for item in detection.present.items()]
    peaks.sort(key=lambda item: (item[0] not in requested_periods, len(format_period(item[0]))))
    tolerance = MAX_UNCERTAINTY / span
    canonical: dict[float, float] = {}
    for period, peak in peaks:
        matches = (
            other for other in canonical.values() if peak.compute_distance(other) <= tolerance
        )
        canonical.setdefault(
            period, period if period in requested_periods else next(matches, period)
        )
    return canonical


def as_named_variables(values: Any) -> dict[str, Float[np.ndarray, " row"]]:
    """Convert `values` to a mapping from variable name to a validated array."""
    if not isinstance(values, Mapping | pd.DataFrame):
        name = getattr(values, "name", None)
        values = {name if isinstance(name, str) else "value": values}
    numbers = {name: as_values(values[name]) for name in values}
    if len(set(map(len, numbers.values()))) != 1:
        lengths = {name: len(column) for name, column in numbers.items()}
        raise InvalidValueError(
            f"`values` must hold one or more variables of equal length, got lengths {lengths}."
        )
    return numbers


def check_detection_limits(
    values: Mapping[str, ArrayLike], n_permutations: int = N_PERMUTATIONS
) -> None:
    """Raise if `n_permutations` or a variable's distinct value count is out of range."""
    if n_permutations and not MIN_PERMUTATIONS <= n_permutations <= MAX_PERMUTATIONS:
        raise InvalidValueError(
            f"n_permutations must be 0 or from {MIN_PERMUTATIONS} to {MAX_PERMUTATIONS:,}, "
            f"got {n_permutations}."
        )
    for name, numbers in values.items():
        n_distinct = len(np.unique(numbers))
        if n_permutations and n_distinct > MAX_VALUES:
            raise InvalidValueError(
                f"The permutation test takes at most {MAX_VALUES:,} distinct values, but {name} "
                f"has {n_distinct:,}. Round them, or pass n_permutations=0."
            )


def _load_layer(
    layers: Mapping[int, ArrayLike], layer: int, n_rows: int
) -> Float[Array, "row width"]:
    name = f"The activations of layer {layer}"
    return as_activations(layers[layer], n_rows, name, keep_on_device=True)
