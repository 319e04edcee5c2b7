"""`compare_cycles` against a two-way ANOVA, and against planes at known angles."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles
from scipy.stats import binom

import tl_cyclic as tc


def make_torus(rng, repeats=3, degrees=(40, 75), noise=0.3, interaction=0.3):
    """Return activations of 5 days and 6 hours on planes `degrees` apart, labels and repeats."""
    repeat, day, hour = np.indices((repeats, 5, 6)).reshape(3, -1)
    day_points = np.exp(2j * np.pi * day[:, None] / 5).view(float)
    hour_points = np.exp(2j * np.pi * hour[:, None] / 6).view(float)
    angles = np.radians(degrees)
    X = np.column_stack(
        [
            2 * day_points + hour_points * np.cos(angles),
            hour_points * np.sin(angles),
            interaction * day_points * hour_points,
        ]
    )
    X += 10 + noise * rng.standard_normal(X.shape)
    return X, pd.DataFrame({"day": day, "hour": hour}), repeat


def test_compare_cycles_shares_equal_a_two_way_anova():
    X, labels, _ = make_torus(np.random.default_rng(0))
    day, hour = (np.eye(6)[labels[name]] for name in labels)
    cells = np.eye(30)[6 * labels["day"] + labels["hour"]]
    designs = [np.ones((len(X), 1)), day, np.hstack([day, hour]), cells, np.eye(len(X))]
    errors = [np.square(X - design @ np.linalg.lstsq(design, X)[0]).sum() for design in designs]
    table = tc.compare_cycles(X, labels).table
    assert table["source"].tolist() == ["day", "hour", "interaction", "remainder"]
    assert_allclose(table["share"], -np.diff(errors) / errors[0], atol=1e-10)


def test_compare_cycles_recovers_angles_and_has_no_intervals_without_repeats():
    X, labels, _ = make_torus(np.random.default_rng(0), repeats=1, noise=0)
    result = tc.compare_cycles(np.pad(X, ((0, 0), (0, 94))), labels.astype(str))
    assert_allclose(result.angles["degrees"], [40, 75])
    assert result.table[["low", "high", "noise"]].isna().all(axis=None)
    planes = np.random.default_rng(1).standard_normal((400, 2, 100, 2))
    random_degrees = np.degrees([subspace_angles(*pair)[::-1] for pair in planes])
    assert_allclose(result.angles["random"], np.median(random_degrees, axis=0), atol=1.2)


def test_compare_cycles_weights_unbalanced_cells_equally():
    rng = np.random.default_rng(0)
    X, labels, _ = make_torus(rng)
    copy_counts = rng.integers(1, 9, (5, 6))[labels["day"], labels["hour"]]
    rows = np.arange(len(X)).repeat(copy_counts)
    actual = tc.compare_cycles(X[rows], labels.iloc[rows], groups=rows)
    expected = tc.compare_cycles(X, labels)
    pd.testing.assert_frame_equal(actual.table, expected.table)
    assert_allclose(actual.angles, expected.angles)


def test_compare_cycles_recovers_additive_effects_with_empty_cells():
    X, labels, _ = make_torus(np.random.default_rng(0), noise=0, interaction=0)
    is_included = (labels["day"] - labels["hour"]).abs() <= 2
    result = tc.compare_cycles(X[is_included], labels[is_included])
    assert_allclose(result.table["share"], [0.8, 0.2, 0, 0], atol=1e-10)
    assert_allclose(result.angles["degrees"], [40, 75])


def test_compare_cycles_intervals_cover_and_noise_matches_an_absent_interaction():
    rng = np.random.default_rng(0)
    tables = []
    for _ in range(60):
        X, labels, templates = make_torus(rng, repeats=8, interaction=0)
        X += 0.3 * rng.standard_normal((8, X.shape[1]))[templates]
        tables.append(tc.compare_cycles(X, labels, groups=templates).table.set_index("source"))
    table = pd.concat(tables)
    means = table.groupby("source").transform("mean")
    is_covered = means["share"].between(table["low"], table["high"])
    assert is_covered.groupby("source").sum().min() >= binom.ppf(0.001, 60, 0.93)
    assert_allclose(means["noise"]["interaction"], means["share"]["interaction"], rtol=0.1)


def test_compare_cycles_has_no_angles_for_a_cycle_that_is_not_encoded():
    X, labels, _ = make_torus(np.random.default_rng(0), degrees=(90, 90), noise=0)
    result = tc.compare_cycles(X[:, :2], labels)
    assert result.angles["degrees"].isna().all()
    assert "span no plane" in result.summary()


def test_compare_cycles_excludes_massive_rows_and_its_result_plots_and_saves(tmp_path):
    X, labels, _ = make_torus(np.random.default_rng(0))
    X[0, 0] = 1e4
    result = tc.compare_cycles(X, labels)
    assert result.set_aside.tolist() == [0]
    assert_allclose(result.table["share"], tc.compare_cycles(X[1:], labels[1:]).table["share"])
    assert_allclose([bar.get_width() for bar in result.plot().patches], result.table["share"])
    tc.save(result, tmp_path / "result.safetensors")
    assert repr(tc.load(tmp_path / "result.safetensors")) == repr(result)


def test_compare_cycles_rejects_invalid_labels():
    X, labels, _ = make_torus(np.random.default_rng(0))
    for invalid_labels, message in [
        (labels["day"], "two named columns"),
        (labels.assign(hour=labels["day"]), "confounds 'day' with 'hour'"),
        (labels % 2, "at least 3 labels"),
        (labels.where(labels > 0), "none missing"),
        (labels[1:], "89 values"),
    ]:
        with pytest.raises(tc.InvalidValueError, match=message):
            tc.compare_cycles(X, invalid_labels)
