"""Coherence equals its definition, and its test separates reuse from the codes that resemble it."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import tl_cyclic as tc
from tests.synthetic_data import compute_circle_features
from tl_cyclic.studies.fourier import score_readouts

WIDTH = 64
PERIODS = (2, 5, 10)
SEED_COUNT = 40


def make_task(offset_count=12):
    start, offset = np.mgrid[1:13, 1 : offset_count + 1].reshape(2, -1)
    table = pd.DataFrame({"start": start, "offset": offset, "total": start + offset})
    return tc.Task(table.assign(prompt=table.index.astype(str), answer="a"))


def score_case(case, seed, task):
    """Fit a probe on planted sums, and score it on activations that encode `task` as `case`."""
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(5, WIDTH))

    def encode(values):
        return compute_circle_features(values, PERIODS) @ directions

    def project(features):
        return features @ rng.normal(size=(features.shape[1], WIDTH))

    sums = rng.integers(0, 100, 200)
    probe = tc.FourierProbe(PERIODS, [1.0]).fit(encode(sums) + rng.normal(size=(200, WIDTH)), sums)
    start, offset, total = task.table[["start", "offset", "total"]].to_numpy().T
    codes = {
        "reuse": encode(total + 3) / 2,
        "operands": encode(start) + encode(offset),
        "own circle": project(compute_circle_features(total, [12])),
        "other planes": project(compute_circle_features(total, PERIODS)),
        "lookup table": project(np.eye(total.max() + 1)[total]),
    }
    activations = codes[case] + project(np.eye(13)[start]) + rng.normal(size=(len(task), WIDTH))
    return probe, activations, score_readouts(probe, activations, task, 0, rng)


def test_score_readouts_coherence_matches_definition():
    task = make_task()
    probe, activations, table = score_case("reuse", 0, task)
    readouts = probe.transform(activations)
    plane = readouts[:, 3] + 1j * readouts[:, 4]
    phases = np.exp(2j * np.pi * task.table["total"].to_numpy() / 10)
    assert table["coherence"][2] == pytest.approx(abs(np.corrcoef(plane, phases)[0, 1]) ** 2)
    parity = (-1.0) ** task.table["total"]
    assert table["coherence"][0] == pytest.approx(np.corrcoef(readouts[:, 0], parity)[0, 1] ** 2)


@pytest.mark.parametrize("offset_count", [1, 12])
def test_score_readouts_detects_reuse_at_any_scale_and_origin(offset_count):
    task = make_task(offset_count)
    task = task.take(np.resize(np.arange(len(task)), 144))
    p_values = [score_case("reuse", seed, task)[2]["p_value"] for seed in range(5)]
    assert np.median(p_values) <= 0.02


@pytest.mark.parametrize("case", ["operands", "own circle", "other planes", "lookup table"])
def test_score_readouts_p_value_is_calibrated(case):
    task = make_task(3 if case == "operands" else 12)  # few offsets make the total follow the start
    tables = pd.concat(score_case(case, seed, task)[2] for seed in range(SEED_COUNT))
    assert (tables["p_value"] <= 0.05).sum() <= binom.isf(0.001, len(tables), 0.05)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.rename(columns={"start": "a", "offset": "b"}).assign(weight=1.5),
        lambda table: table.drop(columns="offset"),
        lambda table: table.astype({"offset": str}),
        lambda table: table.assign(start=table["start"].where(table.index > 0)),
    ],
)
def test_score_readouts_finds_operands_in_any_form(change):
    task = make_task(3)
    probe, activations, _ = score_case("operands", 0, task)
    expected, actual = (
        score_readouts(probe, activations, variant, 0, np.random.default_rng(0))
        for variant in (task, tc.Task(change(task.table)))
    )
    pd.testing.assert_frame_equal(actual, expected)
