"""Probe a number's Fourier features, steer with them, and test their transfer across tasks."""

lazy from .layer_scan import (
    MIN_GAIN_FRACTION,
    SCAN_STRENGTHS,
    SampleSteerer,
    compute_steering_gain,
    describe_onsets,
    fit_readable_probes,
    select_scanned_layers,
    select_steering_layer,
    tabulate_onsets,
)
lazy from .readouts import estimate_shift, score_readouts
lazy from .steering import steering_matrix
lazy from .steering_evaluator import SteeringConfig
lazy from .steering_result import (
    METHOD_DESCRIPTIONS,
    SteeringMatrix,
    get_edit_and_placebo,
    is_model_broken,
    is_steering_effective,
)
lazy from .study import FourierStudy, fourier_study
lazy from .transfer_result import Transfer, select_read_periods
lazy from .transfer_study import run_transfer, transfer
lazy from .verdicts import judge_accuracy, judge_steering
