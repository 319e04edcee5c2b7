"""Both error rates of the sweep's verdict, on Gaussian noise and on a model's activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

import tl_cyclic as tc
from tl_cyclic.models import Model
from tl_cyclic.spectral.band import Band

from .harness import BenchmarkResult
from .kernel import compute_phase_targets
from .workloads import BenchmarkConfig

NULL_CODES = (
    "process over n",
    "process over log n",
    "rough process",
    "saturating",
    "bumps",
    "steps",
    "operands",
    "lookup",
)
MIN_R2 = 0.6
MIN_TURNS = 3
TOLERANCE = 0.25  # between a detected and a planted frequency, in main lobe widths
LAYER_COUNT = 12
FIRST_SEED = 2_000_000


@dataclass(frozen=True)
class Background:
    """Activations to which features are added, with the operands whose sum is the value."""

    X: np.ndarray
    operands: np.ndarray


def record_backgrounds(model: Model) -> list[Background]:
    """Record three layers of `model` on months, on weekdays and on sums."""
    layers = [model.cfg.n_layers * quarter // 4 for quarter in (1, 2, 3)]
    tasks = [tc.tasks.months(), tc.tasks.weekdays(), tc.tasks.addition().sample(500)]
    return [
        Background(np.asarray(X, dtype=float), task.table[["start", "offset"]].to_numpy().T)
        for task in tasks
        for X in tc.record(model, task, layers).values()
    ]


def sample_gaussian_background(rng: np.random.Generator) -> Background:
    """Sample unit noise on the months grid, on random pairs, or on uniformly distributed values."""
    size = rng.integers(15, 101)
    layouts = [
        np.mgrid[0:12, 1:25].reshape(2, -1),
        rng.integers(1, size + 1, (2, rng.integers(300, 700))),
        np.stack([np.arange(rng.integers(300, 700)) % (2 * size)]),
    ]
    operands = layouts[rng.integers(len(layouts))]
    return Background(rng.normal(size=(operands.shape[1], rng.choice([64, 128, 256]))), operands)


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sample_code(kind: str, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample 2 to 200 aperiodic features of `values`, with a total variance of 1."""
    levels, indices = np.unique(values - values.min(), return_inverse=True)
    is_logarithmic = kind == "process over log n" or ("process" not in kind and rng.random() < 0.3)
    position = np.log(levels + 2) - np.log(2) if is_logarithmic else levels
    position = position / position.max()
    rank = round(_sample_log_uniform(2, 200, rng))
    length = _sample_log_uniform(0.03, 0.5, rng)
    count = min(rank + 1, 24)
    centers = np.linspace(0, 1, count) if rng.random() < 0.5 else rng.uniform(0, 1, count)
    offsets = position[:, None] - centers
    if "process" in kind:
        distances = np.abs(position[:, None] - position) / length
        kernel = np.exp(-distances if kind == "rough process" else -0.5 * distances**2)
        variances, axes = np.linalg.eigh(kernel)
        features = axes * np.sqrt(variances.clip(min=0)) @ rng.normal(size=(len(levels), rank))
    elif kind == "saturating":
        features = np.tanh(offsets / length)
    elif kind == "bumps":
        features = np.exp(-0.5 * (offsets * count / rng.uniform(0.5, 2)) ** 2)
    elif kind == "steps":
        features = np.eye(count)[np.abs(offsets).argmin(axis=1)]
    else:
        features = rng.normal(size=(len(levels), rank))
    features = features[indices] - features[indices].mean(axis=0)
    return features / max(np.sqrt(features.var(axis=0).sum()), 1e-12)


def _embed_features(features: np.ndarray, X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Map each feature to a Gaussian direction with the covariance of `X`."""
    weights = rng.normal(size=(features.shape[1], len(X))) / np.sqrt(len(X))
    return features @ (weights @ (X - X.mean(axis=0)))


def make_null_case(
    seed: int, backgrounds: Sequence[Background] = (), layer_count: int = 1
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return layers with independently drawn aperiodic codes and noise, and the values.

    The rows of a recorded background are shuffled, because the model may have periods.
    """
    rng = np.random.default_rng(seed)
    background = _select_background(backgrounds, rng)
    values = background.operands.sum(axis=0)
    kind = NULL_CODES[seed % len(NULL_CODES)]
    layers = {}
    for layer in range(layer_count):
        noise = rng.permutation(background.X)
        features = [] if kind == "operands" else [_sample_code(kind, values, rng)]
        if kind == "operands" or rng.random() < 0.5:
            for operand in background.operands:
                features.append(_sample_code(str(rng.choice(NULL_CODES)), operand, rng))
        signal = _sample_log_uniform(0.2, 5, rng) * np.hstack(features)
        layers[layer] = noise + _embed_features(signal, noise, rng)
    return layers, values


def make_periodic_case(
    seed: int, backgrounds: Sequence[Background] = ()
) -> tuple[np.ndarray, np.ndarray, list[float], float]:
    """Return activations with planted periods, the values, the periods, and the main lobe width.

    A recorded background keeps its row order, and so the model's own code for magnitude.
    """
    rng = np.random.default_rng(seed)
    background = _select_background(backgrounds, rng)
    values = background.operands.sum(axis=0)
    band = Band.from_values(*np.unique(values, return_counts=True))
    lobe_width = band.main_lobe_width
    periods: list[float] = []
    for frequency in rng.uniform(MIN_TURNS / band.span, 0.5, rng.integers(1, 5)):
        period = round(1 / frequency) if rng.random() < 0.5 else 1 / frequency
        period = 2 if 1 / period > 0.5 - lobe_width / 2 else period
        if all(abs(1 / period - 1 / other) >= lobe_width for other in periods):
            periods.append(period)
    features = [
        _sample_log_uniform(0.15, 1, rng) * compute_phase_targets(values, period)
        for period in periods
    ]
    if not backgrounds:
        features.append(_sample_code(str(rng.choice(NULL_CODES[:6])), values, rng))
    X = background.X + _embed_features(np.hstack(features), background.X, rng)
    return X, values, periods, lobe_width


def _select_background(backgrounds: Sequence[Background], rng: np.random.Generator) -> Background:
    if backgrounds:
        return backgrounds[rng.integers(len(backgrounds))]
    return sample_gaussian_background(rng)


def score_periodic_case(seed: int, backgrounds: Sequence[Background] = ()) -> pd.DataFrame:
    """Tabulate each planted period's held-out `r2`, and whether it `is_detected`."""
    X, values, periods, lobe_width = make_periodic_case(seed, backgrounds)
    detected = np.array(tc.sweep(X, values).present())
    r2 = tc.sweep(X, values, periods, n_permutations=0).r2.iloc[0]
    distances = np.abs(1 / r2.index.to_numpy()[:, None] - 1 / detected) / lobe_width
    return pd.DataFrame({"r2": r2, "is_detected": (distances < TOLERANCE).any(axis=1)})


def _measure_false_positives(
    name: str, seeds: range, backgrounds: Sequence[Background], layer_count: int, limit: float
) -> BenchmarkResult:
    cases = (make_null_case(seed, backgrounds, layer_count) for seed in seeds)
    count = sum(bool(tc.sweep(*case).present()) for case in cases)
    return BenchmarkResult(
        name, f"{count} of {len(seeds)} name a period", count / len(seeds), limit
    )


def benchmark_error_rates(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Measure the false positive rate on null cases, and the miss rate on planted periods."""
    seeds = range(FIRST_SEED, FIRST_SEED + config.select(40, 600, check=8))
    sources: dict[str, list[Background]] = {"Gaussian noise": []}
    if not config.is_check:
        sources["recorded activations"] = record_backgrounds(config.get_model())
    for name, backgrounds in sources.items():
        limit = config.select(0.05, 0.01, check=0.125)
        yield _measure_false_positives(f"{name}: null cases", seeds, backgrounds, 1, limit)
        scores = pd.concat(score_periodic_case(seed, backgrounds) for seed in seeds[::2])
        is_detected = scores["is_detected"][scores["r2"] >= MIN_R2]
        yield BenchmarkResult(
            f"{name}: planted periods with R² of {MIN_R2} or more",
            f"{is_detected.sum()} of {len(is_detected)} detected",
            1 - is_detected.mean(),
            config.select(0.15, 0.05, check=0.3),
        )
    if not config.is_check:
        sweep_seeds = range(seeds.stop, seeds.stop + config.select(8, 104))
        name = f"null sweeps of {LAYER_COUNT} independent layers"
        yield _measure_false_positives(
            name, sweep_seeds, [], LAYER_COUNT, config.select(0.25, 0.05)
        )
