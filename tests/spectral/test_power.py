"""Power spectra, against the Fourier transform and the analysis of variance."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(5, 16), st.integers(0, 99))
def test_power_spectrum_equals_2d_fft_on_a_full_grid(p, seed):
    X = np.random.default_rng(seed).normal(size=(p * p, 3))
    a, b = np.divmod(np.arange(p * p), p)
    power = (np.abs(np.fft.fft2((X - X.mean(0)).reshape(p, p, 3), axes=(0, 1))) ** 2).sum(2)
    result = tc.power_spectrum(X, {"a": a, "b": b}, cycle=p)
    shares = result.table.set_index(["term", "harmonic"])["share"]
    for k in range(1, (p + 1) // 2):
        cells = {"a": (k, 0), "b": (0, k), "sum": (k, k), "difference": (k, -k)}
        for term, cell in cells.items():
            assert shares[term, k] == pytest.approx(2 * power[cell] / power.sum())
    if p % 2 == 0:
        assert shares["sum or difference", p // 2] == pytest.approx(
            power[p // 2, p // 2] / power.sum()
        )
    assert result.shares.loc[0].sum() == pytest.approx(1)


def test_power_spectrum_recovers_planted_terms_from_a_sample():
    rng = np.random.default_rng(0)
    a, b = np.divmod(rng.permutation(1600)[:800], 40)
    layers = {
        0: np.c_[compute_circle_features(a, [10]), compute_circle_features(b, [5])],
        1: np.c_[a + b, a - b] / 10,
        2: np.c_[compute_circle_features(a + b, [10 / 3]), compute_circle_features(a - b, [7]) / 2],
        3: rng.normal(size=(800, 64)),
        4: (-1.0) ** (a + b)[:, None],
    }
    result = tc.power_spectrum(layers, {"a": a, "b": b})
    expected = [[0.5, 0.5, 0, 0, 0], [0.5, 0.5, 0, 0, 0], [0, 0, 0.8, 0.2, 0]]
    assert result.shares.to_numpy()[:3, :5] == pytest.approx(np.array(expected), abs=0.04)
    # Noise has this much on the whole grid too; an uncorrected fit would find twice as much.
    assert result.shares["sum"][3] == pytest.approx(76 / 1600, abs=0.01)
    assert result.shares["sum or difference"][4] == pytest.approx(1, abs=0.02)
    top = result.strongest(layer=2).groupby("term")["period"].first()
    assert top[["sum", "difference"]].tolist() == pytest.approx([10 / 3, 7])
    drawn = [line.get_ydata() for line in result.plot(Figure().subplots()).lines]
    for term in ("a", "b", "sum", "difference"):
        assert any(np.allclose(shares, result.shares[term]) for shares in drawn)
    assert "of variance" in result.plot(Figure().subplots(), layer=2).get_ylabel()


def test_power_spectrum_matches_sweep_and_gives_unit_periods():
    n = np.arange(240) % 12
    X = np.c_[
        compute_circle_features(n, [4]), 2 * compute_circle_features(n, [12]), np.ones((240, 2))
    ]
    result = tc.power_spectrum(X, n, cycle=12)
    swept = tc.sweep(X + 1e-3 * np.random.default_rng(0).normal(size=X.shape), n, cycle=12).power
    assert result.table["power"].to_numpy() == pytest.approx(swept.loc[0, result.periods], abs=1e-3)
    assert result.units()["harmonic"].fillna(0).tolist() == [3, 3, 1, 1, 0, 0]
    assert result.units(size=2)["share"].fillna(0).tolist() == pytest.approx([1, 1, 0])


def test_power_spectrum_rejects_unidentifiable_terms_and_periods():
    a = np.arange(30)
    X = np.random.default_rng(0).normal(size=(30, 4))
    with pytest.raises(ValueError, match="30 distinct pairs are too few"):
        tc.power_spectrum(X, {"a": a, "b": a[::-1]})
    with pytest.raises(ValueError, match="Modulo 10 there is no period 3"):
        tc.power_spectrum(X, a, [3], cycle=10)


def compute_anova_shares(grid):
    """Return the main effects' shares of the variance of a `[a, b, replicate, unit]` array."""
    centered = grid - grid.mean(axis=(0, 1, 2))
    effects = centered.mean(axis=(1, 2)), centered.mean(axis=(0, 2))
    return [np.square(effect).mean() / np.square(centered).mean() for effect in effects]


def build_indicators(values):
    return (values[:, None] == np.unique(values)).astype(float)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(2, 9), st.integers(2, 24), st.integers(1, 2)),
    st.sampled_from([None, 24]),
    st.sampled_from([1, 1 / 3]),
    st.integers(0, 99),
)
def test_power_spectrum_equals_anova_on_a_full_grid(shape, cycle, step, seed):
    rng = np.random.default_rng(seed)
    # Cumulative sums are smooth, which makes the sum and the difference strongly correlated.
    grid = rng.normal(size=(*shape, 3)).cumsum(axis=0).cumsum(axis=1)
    a, b, _ = np.indices(shape).reshape(3, -1)
    X = grid.reshape(len(a), -1)
    order = rng.permutation(len(a))
    operands = {"a": step * a[order], "b": step * b[order]}
    shares = tc.power_spectrum(X[order], operands, cycle=cycle).shares.loc[0]
    assert shares[["a", "b"]].tolist() == pytest.approx(compute_anova_shares(grid), abs=1e-8)

    modulus = round(cycle / step) if cycle else 1000
    design = np.hstack([build_indicators(term % modulus) for term in (a, b, a + b, a - b)])
    residuals = X - design @ np.linalg.lstsq(design, X, rcond=1e-9)[0]
    expected_rest = np.square(residuals).mean() / X.var(axis=0).mean()
    assert shares["rest"] == pytest.approx(expected_rest, abs=1e-8)
    assert shares.sum() == pytest.approx(1)
    assert (shares >= 0).all()


@pytest.mark.parametrize("cycle", [(7, 24), np.array([7, 24]), {"hour": 24, "day": 7}])
def test_power_spectrum_takes_a_cycle_for_each_operand(cycle):
    day, hour = np.divmod(np.arange(14 * 24), 24)
    X = np.c_[compute_circle_features(day, [7]), 2 * compute_circle_features(hour, [8])]
    result = tc.power_spectrum(X, {"day": day, "hour": hour}, cycle=cycle)
    assert result.shares.loc[0].to_dict() == pytest.approx({"day": 0.2, "hour": 0.8, "rest": 0})
    shares = result.table.set_index(["term", "harmonic"])["share"]
    expected = {("day", k): 0.0 for k in range(1, 4)} | {("hour", k): 0.0 for k in range(1, 13)}
    assert shares.to_dict() == pytest.approx(expected | {("day", 1): 0.2, ("hour", 3): 0.8})
    assert result.units()["period"].tolist() == [7, 7, 8, 8]
    assert result.units()["share"].tolist() == pytest.approx([1] * 4)
    heights = [bar.get_height() for bar in result.plot(Figure().subplots()).patches]
    assert sum(heights) == pytest.approx(1)


def test_power_spectrum_takes_the_sum_modulo_the_cycles_common_divisor():
    a, b = np.divmod(np.arange(10 * 15), 15)
    top = tc.power_spectrum(compute_circle_features(a + b, [2.5]), {"a": a, "b": b}, cycle=(10, 15))
    assert top.strongest().loc[0, ["term", "harmonic"]].tolist() == ["sum", 2]
    assert top.strongest().loc[0, "share"] == pytest.approx(1)
    incommensurate = tc.power_spectrum(a[:, None], {"a": a, "b": b}, cycle=(10, 15 * np.e))
    assert incommensurate.shares.loc[0].to_dict() == pytest.approx({"a": 1, "b": 0, "rest": 0})


@pytest.mark.parametrize("cycle", [(7,), (7, 0), (7, None), {"a": 7}, "7", np.nan])
def test_power_spectrum_rejects_an_invalid_cycle(cycle):
    a, b = np.divmod(np.arange(49), 7)
    with pytest.raises(ValueError, match=r"cycle must be .* one for each of \['a', 'b'\]"):
        tc.power_spectrum(np.eye(49), {"a": a, "b": b}, cycle=cycle)


@pytest.mark.parametrize(
    ("dtype", "scale", "mean"),
    [
        (bool, 0.6, 0),
        (np.int8, 20, 0),
        (np.uint8, 20, 128),
        (np.int64, 1, 10**12),
        (np.float16, 3000, 0),
        (np.float32, 1, 10**7),
        (np.float32, 1e25, 0),
    ],
)
def test_power_spectrum_equals_anova_in_any_dtype(dtype, scale, mean):
    grid = (
        (mean + scale * np.random.default_rng(0).normal(size=(7, 12, 1, 5))).round().astype(dtype)
    )
    a, b = np.divmod(np.arange(7 * 12), 12)
    actual, expected = (
        tc.power_spectrum(vectors.reshape(len(a), -1), {"a": a, "b": b})
        for vectors in (grid, grid.astype(float) - mean)
    )
    anova = compute_anova_shares(grid.astype(float) - mean)
    assert actual.shares.loc[0, ["a", "b"]].tolist() == pytest.approx(anova, abs=1e-7)
    assert actual.units()["share"].tolist() == pytest.approx(expected.units()["share"].tolist())


def test_power_spectrum_converts_one_chunk_at_a_time():
    values = np.arange(40_000) % 10
    X = np.random.default_rng(0).standard_normal((len(values), 600), dtype=np.float32)
    tc.power_spectrum(X[:20], values[:20], cycle=10)  # imports are not measured
    tracemalloc.start()
    result = tc.power_spectrum(X, values, cycle=10)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.6 * X.nbytes
    means = X.reshape(-1, 10, 600).mean(axis=0, dtype=float)
    expected = means.var(axis=0).sum() / X.var(axis=0).sum(dtype=float)
    assert result.shares.loc[0, "value"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.pretrained
def test_power_spectrum_finds_base_ten_in_gpt2_embeddings(gpt2):
    texts = [f" {n}" for n in range(100)]
    rows = tc.lens.embeddings(gpt2, texts)
    assert (rows[7] == gpt2.W_E[gpt2.to_single_token(" 7")]).all()
    assert {2, 5, 10} <= set(tc.power_spectrum(rows, range(100)).strongest()["period"][:12])
    with pytest.raises(ValueError, match="is 2 tokens"):
        tc.lens.unembeddings(gpt2, " 7 8")
