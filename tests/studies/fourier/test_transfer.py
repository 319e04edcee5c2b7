"""Transfer, on a model that adds in base ten and then maps the sum onto a cycle."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import tl_cyclic as tc
from tests.handcrafted_adder import LETTERS, PERIODS, SUMS, TASK, TRUE_ORIGIN, build_adder
from tests.model_factories import N_LAYERS
from tests.storage.samples import FIXTURES
from tl_cyclic.engine import scheduler

IN_RANGE_TASK = TASK.take(TASK.table["total"] <= 10)  # the totals that periods 2, 5 and 10 separate


@cache
def load_fourier_study():
    return tc.load(FIXTURES / "format_4.safetensors")["fourier"]


@pytest.fixture
def adder(model):
    return build_adder(model.family)


@pytest.mark.parametrize("origin", [TRUE_ORIGIN, "estimate"])
def test_transfer_decodes_and_steers_cycle_with_addition_probe(adder, origin):
    result = tc.transfer(adder, SUMS, TASK, layer=1, origin=origin, max_prompts=20)
    assert result.origin == TRUE_ORIGIN
    assert result.table[["r2", "r2_centred"]].min(axis=None) > 0.99
    steering = result.steering.table.set_index("method")
    assert steering.loc["pattern", ["top1", "rows"]].tolist() == [1, 7]
    assert steering["top1"]["placebo"] < 0.3
    assert len(result.task) == (len(TASK) if origin == TRUE_ORIGIN else 68)


def test_transfer_fails_with_wrong_origin(adder):
    result = tc.transfer(adder, SUMS, TASK, layer=1, max_prompts=20)
    assert result.origin == 1
    assert result.table.set_index("period")["r2"][[5, 10]].max() < 0
    assert result.steering.table["top1"][0] == 0
    bar_heights = [bar.get_height() for bar in result.plot().patches[:3]]
    assert bar_heights == result.table["r2"].clip(lower=-1).tolist()


def test_transfer_rejects_source_task_as_target(adder):
    with pytest.raises(ValueError, match="no held-out prompts"):
        tc.transfer(adder, TASK, TASK, layer=1)


def test_transfer_detects_periods_in_source_task(adder):
    result = tc.transfer(adder, SUMS, TASK, layer=1, max_prompts=2)
    assert result.table["period"].tolist() == list(PERIODS)


def test_transfer_accepts_negative_plural_and_omitted_layers(adder):
    probe = tc.FourierProbe(PERIODS).fit(tc.record(adder, SUMS, 1)[1], SUMS.table["total"])
    task = TASK.sample(10)
    expected = tc.transfer(adder, probe, task, layer=1, max_prompts=2)
    for options in ({}, {"layer": 1 - N_LAYERS}, {"layers": [1]}):
        result = tc.transfer(adder, probe, task, max_prompts=2, **options)
        assert result.layer == 1
        pd.testing.assert_frame_equal(result.table, expected.table)
        pd.testing.assert_frame_equal(result.steering.table, expected.steering.table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`layer` is required when `probe` is a task"),
        ({"layer": 1, "layers": [1]}, "not both"),
        ({"layers": [1, 2]}, "exactly one layer"),
    ],
)
def test_transfer_rejects_ambiguous_layers(model, options, message):
    with pytest.raises(ValueError, match=message):
        tc.transfer(model, SUMS, TASK, **options)


@pytest.mark.parametrize(
    ("code", "expected_verdicts"),
    [("shared", [True] * 3), ("unused", [True, False, False]), ("own", [False] * 3)],
)
def test_transfer_reports_read_steers_and_needed(model, code, expected_verdicts):
    adder = build_adder(model.family, code)
    result = tc.transfer(adder, SUMS, IN_RANGE_TASK, layer=1, origin=TRUE_ORIGIN, max_prompts=30)
    assert [bool(result.read_periods), result.is_steerable, result.is_needed] == expected_verdicts
    phrases = ["are read:", "They steer:", "are needed:"]
    assert [phrase in result.summary() for phrase in phrases] == expected_verdicts

    study = replace(load_fourier_study(), transfer=result)
    # With the cycle's own code, some coherence is above 0.2, but random planes reach it too.
    assert result.table["coherence"].max() > 0.2
    names = [("cannot tell", "read"), ("does not steer", "steers"), ("not needed", "needed")]
    verdicts = study.verdicts()["verdict"].tolist()[-3:]
    assert verdicts == [pair[index] for pair, index in zip(names, expected_verdicts, strict=True)]
    incoherent = replace(result, table=result.table.assign(coherence=0.1))
    assert replace(study, transfer=incoherent).verdicts()["verdict"].iloc[-3] == "not read"


def test_transfer_removal_equals_plain_hook(adder):
    result = tc.transfer(adder, SUMS, IN_RANGE_TASK, layer=1, origin=TRUE_ORIGIN)
    activations = tc.record(adder, IN_RANGE_TASK, 1)[1]
    mean = activations.mean(0)
    basis = mean.new_tensor(np.linalg.qr(result.probe.patterns_.T).Q)

    def remove_planes(rows):
        return rows - (rows - mean) @ basis @ basis.T

    with adder.hooks(fwd_hooks=tc.edit_hooks(adder, remove_planes, layer=1)):
        expected_accuracy = tc.accuracy(adder, IN_RANGE_TASK).overall
    expected_variance = 1 - remove_planes(activations).var(0).sum() / activations.var(0).sum()
    removal = result.removal.set_index("edit")
    assert removal["accuracy"].tolist() == pytest.approx([1, expected_accuracy, 1])
    assert expected_accuracy < 0.3
    assert removal["variance"]["planes"] == pytest.approx(float(expected_variance), abs=1e-4)


def test_transfer_reports_edit_that_breaks_model(adder):
    options = {"layer": 1, "origin": TRUE_ORIGIN, "max_prompts": 5}
    result = tc.transfer(adder, SUMS, IN_RANGE_TASK, strength=20, **options)
    run = result.steering.table.iloc[0]
    assert run["rows"] == LETTERS.period  # normalized over the labels, the edit looks perfect
    assert run["mass"] < 0.01 < 0.99 < run["clean_mass"]
    assert not result.is_steerable
    assert "The edit breaks the model" in result.summary()
    assert "pattern at strength 20 breaks the model" in result.steering.summary()
    assert "breaks the model" in result.steering.plot().get_title()


def test_fourier_study_selects_first_layer_that_steers(model):
    adder = build_adder(model.family, decoding_layer=N_LAYERS - 1)
    study = tc.studies.fourier_study(adder, IN_RANGE_TASK, periods=PERIODS)
    top1 = study.shortlist.table.query("method == 'pattern' and strength == 1")
    assert top1.set_index("layer")["top1"][N_LAYERS - 1] > 0.9
    assert study.layer == 1
    assert study.onsets["first_steers"].tolist() == [1, 1, 1]
    verdicts = study.verdicts().set_index("question")
    assert verdicts["verdict"][["accuracy", "steering"]].tolist() == ["solved", "steers"]
    assert verdicts["control"]["steering"] < 0.4 < verdicts["low"]["steering"]


def test_transfer_samples_only_held_out_prompts(adder):
    train, _ = TASK.split(0.1)
    probe = tc.FourierProbe(PERIODS).fit(tc.record(adder, train, 1)[1], train.table["total"])
    result = tc.transfer(adder, probe, TASK, max_prompts=4)
    assert (result.steering.n_prompts, result.steering.n_left_out) == (4, len(train))
    assert not result.is_needed  # four prompts are too few


def test_transfer_prefills_each_prompt_once(model, monkeypatch):
    probe = tc.FourierProbe(PERIODS).fit(tc.record(model, SUMS, 1)[1], SUMS.table["total"])
    task = TASK.sample(12).with_space(False)
    tc.transfer(model, probe, task, max_prompts=5)  # runs the engine's parity check
    create_runner = scheduler.create_runner
    prompt_counts = []

    def count_prompts(job, budget, is_packed, prompt_indices):
        prompt_counts.append(len(prompt_indices))
        return create_runner(job, budget, is_packed, prompt_indices)

    monkeypatch.setattr(scheduler, "create_runner", count_prompts)
    tc.transfer(model, probe, task, max_prompts=5)
    assert sum(prompt_counts) == len(task)


def test_transfer_resamples_after_matching_training_rows(adder):
    train, _ = TASK.split(0.1)
    probe = tc.FourierProbe(PERIODS).fit(tc.record(adder, train, 1)[1], train.table["total"])
    probe.provenance_ = replace(probe.provenance_, prompts=None)
    result = tc.transfer(adder, probe, TASK, max_prompts=4)
    assert (result.steering.n_prompts, result.steering.n_left_out) == (4, len(train))
    assert result.removal["prompts"][0] == 4
