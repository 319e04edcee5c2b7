"""Test the ratio of two firing rates over pairs of texts, when the counts are overdispersed.

Let `π` be the first rate's fraction of the two rates' sum, so that the ratio is `π / (1 − π)`. A
jackknife over pairs gives the variance of `π`, and from it the effective sample size `n`:
`1/n = variance / π(1 − π)`. That variance omits bursts that were not observed, and is zero when
one version never fires, so `1/n` also includes the variance that one more discordant pair would
add. Intervals and p-values are then the exact binomial (Clopper-Pearson) ones for `n` trials.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from jaxtyping import Bool, Float, Int
from scipy.special import betainc, betaincinv, ndtri, stdtrit
from scipy.stats import false_discovery_control

from tl_cyclic.preprocessing import Array, move_to_device, to_numpy

DEPENDS = "depends"
INDEPENDENT = "independent"
UNCLEAR = "unclear"
MORE = "more"
LESS = "less"
VERSIONS = ("original", "transformed")
_TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
_ELEMENTS_PER_CHUNK = 2**17  # its float64 temporaries fit in the CPU cache
_ELEMENTS_PER_DEVICE_CHUNK = 2**22

UnitValues = Float[np.ndarray, " unit"]


@dataclass(frozen=True, eq=False)
class Counts:
    """The firing and token counts of the original and the transformed text of each pair."""

    firings: Int[np.ndarray, "2 pair unit"]
    tokens: Int[np.ndarray, "2 pair"]

    def compute_table(
        self,
        margin: float,
        fdr: float,
        density: Float[np.ndarray, " pair"] | None = None,
        device: str | None = None,
    ) -> pd.DataFrame:
        """Return the statistics of `Comparison.table`, with one row for each unit.

        The sums over pairs run on `device`, which must be a CUDA device or None.
        """
        sums = self._reduce_pairs(density, device)
        total_tokens = self.tokens.sum(axis=1)
        total_firings = np.stack([sums[version] for version in VERSIONS])
        rates = divide_rates(total_firings, total_tokens[:, None])
        ratios = divide_rates(*rates)
        sample_sizes = _estimate_sample_size(
            _compute_proportion(rates), sums["variance"], sums["effective_pairs"]
        )
        columns = {"ratio": ratios, **_test_ratios(ratios, sample_sizes, margin, fdr)}
        for index, version in enumerate(VERSIONS):
            columns[f"tokens_{version}"] = total_tokens[index]
            columns[f"firings_{version}"] = total_firings[index].astype(int)
            columns[f"rate_{version}"] = 1e6 * rates[index]
        columns |= {name: sums[name].astype(int) for name in ("up", "down", "tied")}
        if density is not None:
            columns["correlation"] = sums["correlation"]
        return pd.DataFrame(columns)

    def _reduce_pairs(
        self, density: Float[np.ndarray, " pair"] | None, device: str | None
    ) -> dict[str, UnitValues]:
        """Return the result of `_reduce_chunk` for all units, with one transfer back per chunk."""
        chunk_size = _ELEMENTS_PER_DEVICE_CHUNK if device else _ELEMENTS_PER_CHUNK
        chunk_count = min(1 + self.firings[0].size // chunk_size, self.firings.shape[2])
        tokens = move_to_device(self.tokens.astype(float), device)
        if density is not None:
            density = move_to_device(density - density.mean(), device)
        xp = array_namespace(tokens)
        chunks = []
        for firings in np.array_split(self.firings, chunk_count, axis=2):
            firings = xp.astype(move_to_device(firings, device), xp.float64)
            columns = _reduce_chunk(firings, tokens, density)
            stacked = xp.stack([xp.astype(column, xp.float64) for column in columns.values()])
            chunks.append(to_numpy(stacked))
        return dict(zip(columns, np.hstack(chunks), strict=True))


def divide_rates(numerator: Array, denominator: Array | float) -> Array:
    """Divide arrays without a warning, giving infinity for x/0 and NaN for 0/0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return numerator / denominator


def _reduce_chunk(
    firings: Float[Array, "2 pair unit"],
    tokens: Float[Array, "2 pair"],
    centered_density: Float[Array, " pair"] | None,
) -> dict[str, Array]:
    """Return every statistic that sums over the pairs, with one value for each unit."""
    xp = array_namespace(firings)
    pair_count = tokens.shape[1]
    total_firings = xp.sum(firings, axis=1)
    total_tokens = xp.sum(tokens, axis=1)[:, None]
    proportion = _compute_proportion(divide_rates(total_firings, total_tokens))
    # Without one pair, the proportion is a / (a + b·r): a and b are the other pairs' firings, and r
    # is the ratio of their token counts. In-place operators keep the temporaries in the CPU cache.
    other_original, denominators = xp.unstack(total_firings[:, None] - firings)
    with np.errstate(invalid="ignore"):
        denominators *= divide_rates(*(total_tokens - tokens))[:, None]
    denominators += other_original
    deviations = divide_rates(other_original, denominators)
    deviations -= proportion
    deviations = xp.where(xp.isnan(deviations), 0.0, deviations)
    pair_firings = firings[0] + firings[1]
    # Cross-multiplying gives the sign of each pair's rate difference with no division by zero.
    differences = firings[0] * tokens[1, :, None]
    differences -= firings[1] * tokens[0, :, None]
    up_counts = xp.sum(differences > 0, axis=0, dtype=xp.int32)
    down_counts = xp.sum(differences < 0, axis=0, dtype=xp.int32)
    columns = dict(zip(VERSIONS, xp.unstack(total_firings), strict=True)) | {
        "variance": _sum_squares(deviations) * (pair_count - 1) / pair_count,
        "effective_pairs": divide_rates(  # Kish's formula
            xp.square(xp.sum(total_firings, axis=0)), _sum_squares(pair_firings)
        ),
        "up": up_counts,
        "down": down_counts,
        "tied": pair_count - up_counts - down_counts,
    }
    if centered_density is not None:
        centered_rates = firings[0] / xp.clip(tokens[0, :, None], min=1.0)
        centered_rates -= xp.mean(centered_rates, axis=0)
        norms = xp.sqrt(_sum_squares(centered_rates))
        norms = norms * xp.linalg.vector_norm(centered_density)
        norms = xp.where(norms > 1e-12, norms, xp.nan)
        columns["correlation"] = divide_rates(centered_density @ centered_rates, norms)
    return columns


def _sum_squares(values: Float[Array, "pair unit"]) -> Float[Array, " unit"]:
    return array_namespace(values).einsum("pu,pu->u", values, values)


def _estimate_sample_size(
    proportion: UnitValues, variance: UnitValues, effective_pairs: UnitValues
) -> UnitValues:
    """Return each unit's effective sample size, `n` in the module docstring."""
    # With few pairs the variance is itself uncertain, so it is inflated by (t / z)².
    t_quantile = stdtrit(np.fmax(effective_pairs - 1, 1), _TAIL_PROBABILITY)
    inflation = np.square(t_quantile / ndtri(_TAIL_PROBABILITY))
    bernoulli_variance = proportion * (1 - proportion)
    observed_term = np.nan_to_num(divide_rates(inflation * variance, bernoulli_variance), posinf=0)
    unobserved_term = 1 / (effective_pairs * (1 + 4 * bernoulli_variance * effective_pairs))
    return 1 / (observed_term + unobserved_term)


def _compute_proportion(rates: Float[Array, "2 *batch"]) -> Float[Array, " *batch"]:
    return divide_rates(rates[0], rates[0] + rates[1])


def _test_ratios(
    ratios: UnitValues, sample_sizes: UnitValues, margin: float, fdr: float
) -> dict[str, np.ndarray]:
    """Return the intervals, and the verdicts of a minimum-effect test and an equivalence test."""
    original_counts = sample_sizes * (1 - 1 / (1 + ratios))
    transformed_counts = sample_sizes / (1 + ratios)
    forward = (original_counts, transformed_counts)
    backward = (transformed_counts, original_counts)
    effect_p_values = np.minimum(
        _compute_p_values(*forward, margin), _compute_p_values(*backward, margin)
    )
    equivalence_p_values = np.maximum(
        _compute_p_values(*forward, 1 / margin), _compute_p_values(*backward, 1 / margin)
    )
    has_fired = ~np.isnan(ratios)
    effect_q_values = _adjust_p_values(effect_p_values, has_fired)
    equivalence_q_values = _adjust_p_values(equivalence_p_values, has_fired)
    verdicts = np.select(
        [effect_q_values <= fdr, equivalence_q_values <= fdr], [DEPENDS, INDEPENDENT], UNCLEAR
    )
    return {
        "low": _compute_lower_bound(*forward),
        "high": divide_rates(np.ones(1), _compute_lower_bound(*backward)),
        "verdict": verdicts,
        "direction": classify_directions(verdicts, ratios),
        "q_value": effect_q_values,
    }


def _compute_lower_bound(successes: UnitValues, failures: UnitValues) -> UnitValues:
    """Return the Clopper-Pearson lower bound on the odds of success."""
    proportion = np.where(successes > 0, betaincinv(successes, failures + 1, _TAIL_PROBABILITY), 0)
    return proportion / (1 - proportion)


def _compute_p_values(successes: UnitValues, failures: UnitValues, null_odds: float) -> UnitValues:
    """Return the one-sided binomial p-values for odds of success above `null_odds`."""
    return np.where(successes > 0, betainc(successes, failures + 1, null_odds / (1 + null_odds)), 1)


def _adjust_p_values(p_values: UnitValues, is_tested: Bool[np.ndarray, " unit"]) -> UnitValues:
    """Double one-sided p-values, and apply Benjamini-Hochberg over the tested units."""
    q_values = np.ones_like(p_values)
    if is_tested.any():
        q_values[is_tested] = false_discovery_control((2 * p_values[is_tested]).clip(max=1))
    return q_values


def classify_directions(verdicts: np.ndarray, ratios: UnitValues) -> np.ndarray:
    """Return "more" or "less" (in the originals) for each "depends" verdict, or else a blank."""
    return np.where(verdicts != DEPENDS, "", np.where(ratios > 1, MORE, LESS))
