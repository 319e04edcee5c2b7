"""Score a probe's readouts on a task that it was not fitted on."""

from fractions import Fraction
from functools import partial
from itertools import combinations
from math import lcm

import numpy as np
import pandas as pd
from jaxtyping import Bool, Complex, Float
from scipy.linalg import orth
from scipy.stats import beta

from tl_cyclic.probes import FourierProbe, compute_phase_features
from tl_cyclic.studies.targets import get_totals
from tl_cyclic.tasks import Task

_MAX_SHIFT_COUNT = 1000
_NULL_PLANE_COUNT = 1999
_MIN_NORM = 1e-6  # below this, the phases are constant or a function of the covariates


def estimate_shift(
    probe: FourierProbe,
    activations: Float[np.ndarray, "row width"],
    totals: Float[np.ndarray, " row"],
) -> int:
    """Return the integer shift of `totals` that best aligns them with the probe's readouts.

    The search covers one common multiple of the periods. Ties go to the smallest absolute shift.
    """
    features = probe.features_
    readouts = np.asarray(probe.transform(activations))
    readouts = readouts - readouts.mean(axis=0)
    numerators = (Fraction(period).limit_denominator(100).numerator for period in features.periods)
    max_shift = min(lcm(*numerators), _MAX_SHIFT_COUNT) // 2
    shifts = sorted(range(-max_shift, max_shift + 1), key=abs)
    return max(shifts, key=lambda shift: np.vdot(readouts, features(totals + shift)).round(6))


def find_operands(task: Task) -> Float[np.ndarray, "row operand"]:
    """Return the total's two operands, or no columns unless two are known and both vary.

    They are `start` and `offset`, or else two numeric columns that add up to the total. One operand
    determines the other.
    """
    totals = get_totals(task)
    table = task.table.drop(columns="total").select_dtypes("number").dropna(axis="columns")
    addends = (
        pair
        for pair in combinations(table, 2)
        if not np.ptp(totals - table[list(pair)].sum(axis=1))
    )
    names = table.columns.intersection(["start", "offset"]).tolist() or list(next(addends, []))
    operands = table[names].to_numpy(dtype=float)
    if len(names) == 1:
        operands = np.c_[operands, totals - operands[:, 0]]
    return operands if np.ptp(operands, axis=0).all() else operands[:, :0]


def score_readouts(
    probe: FourierProbe,
    activations: Float[np.ndarray, "row width"],
    task: Task,
    shift: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return each period's R², coherence and p-value, for the totals of `task` plus `shift`.

    The null hypothesis is that the probe's plane follows the total's phase no better than a random
    plane of the same activations. That keeps every code that the task has for its operands, its
    magnitude or its answer. A probe can also read an operand at its own period, which a random
    plane does not, so the test regresses the operands' phases out of both. What remains of the
    probe's readouts must also beat white noise, and the p-value is the larger of the two.
    """
    features = probe.features_
    totals = get_totals(task) + shift
    readouts = np.asarray(probe.transform(activations))
    centered_readouts = readouts - (readouts - features(totals)).mean(axis=0)
    operands = find_operands(task)
    centered = activations - activations.mean(axis=0)
    directions = rng.standard_normal((centered.shape[1], _NULL_PLANE_COUNT + 1), dtype=np.float32)
    random_readouts = (centered @ directions).astype(np.float64)

    planes = features.split_planes(readouts)
    phases = compute_phase_features(totals, features.periods) @ [1, 1j]
    operand_phases = compute_phase_features(operands, features.periods)
    constant = np.full((len(task), 1), len(task) ** -0.5)
    coherences: list[float] = []
    p_values = []
    for index, varies in enumerate(features.varies):
        compute_coherence = partial(_compute_coherence, phases[:, index], varies)
        covariates = np.hstack([constant, operand_phases[:, :, index].reshape(len(task), -1)])
        basis = orth(covariates, rcond=_MIN_NORM)
        (statistic,) = compute_coherence(planes[:, index], basis)
        null_statistics = compute_coherence(random_readouts, basis)
        plane_p_value = (1 + np.sum(null_statistics >= statistic)) / (1 + _NULL_PLANE_COUNT)
        # The squared correlation of white noise with a real signal. A complex one has less tail.
        residual_count = max(len(task) - basis.shape[1] - 1, _MIN_NORM)
        noise_p_value = beta.sf(statistic, 0.5, residual_count / 2)
        p_values.append(max(plane_p_value, noise_p_value))
        coherences.extend(compute_coherence(planes[:, index], constant))
    return pd.DataFrame(
        {
            "period": features.periods,
            "r2": features.compute_r2(totals, readouts),
            "r2_centred": features.compute_r2(totals, centered_readouts),
            "coherence": coherences,
            "p_value": p_values,
        }
    )


def _compute_coherence(
    phases: Complex[np.ndarray, " row"],
    varies: Bool[np.ndarray, " 2"],
    readouts: Float[np.ndarray, "row readout"],
    basis: Float[np.ndarray, "row covariate"],
) -> Float[np.ndarray, " readout-1"]:
    """Compute `|⟨e, z⟩|² / (‖e‖²‖z‖²)` for each pair of adjacent readouts `z = x + iy`.

    The orthonormal `basis` is regressed out of the phases `e` and of `z`. `varies` selects which of
    `x` and `y` count, because period 2 has no sine.
    """
    phases = phases - basis @ (basis.T @ phases)
    phase_power = np.vdot(phases, phases).real
    if phase_power < _MIN_NORM**2:
        return np.zeros(readouts.shape[1] - 1)
    residuals = readouts - basis @ (basis.T @ readouts)
    products = phases.real @ residuals - 1j * (phases.imag @ residuals)
    powers = np.square(residuals).sum(axis=0)
    plane_products = varies[0] * products[:-1] + 1j * varies[1] * products[1:]
    plane_powers = varies[0] * powers[:-1] + varies[1] * powers[1:]
    return np.square(np.abs(plane_products)) / plane_powers.clip(min=_MIN_NORM**2) / phase_power
