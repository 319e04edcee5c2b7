"""`measure_cross_talk` on a handcrafted torus."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.linalg import subspace_angles

import tl_cyclic as tc
from tests.handcrafted_torus import build_torus_model, build_torus_tasks, sample_torus_planes
from tl_cyclic.studies import measure_cross_talk


@cache
def measure_torus(model, entanglement=0.0, **options):
    torus = build_torus_model(model, entanglement=entanglement)
    return measure_cross_talk(torus, build_torus_tasks(), **{"layer": 1} | options)


def get_verdicts(result):
    return result.verdicts()["verdict"].tolist()


def test_measure_cross_talk_default_edit_spares_the_other_cycle(model):
    result = measure_torus(model)
    assert result.matrix.loc["lower", "upper"] <= 0.02
    assert result.matrix.loc["upper", "lower"] <= 0.02
    assert result.table["accuracy"].min() >= 0.98
    assert result.table["unedited"].tolist() == [0, 1, 1, 0]
    assert result.table["rewritten"].tolist() == [1, 0, 0, 1]
    assert get_verdicts(result) == ["steered", "spared", "spared", "steered"]
    planes = sample_torus_planes().numpy()
    expected = np.degrees(subspace_angles(planes[:2].T, planes[2:].T))[::-1]
    assert_allclose(result.geometry.angles["degrees"], expected, atol=0.1)


def test_measure_cross_talk_finds_the_direction_of_an_entanglement(model):
    result = measure_torus(model, entanglement=0.8)
    assert result.matrix.loc["lower", "upper"] > 0.4
    assert result.matrix.loc["upper", "lower"] <= 0.02
    assert get_verdicts(result)[1] == "cross-talk"
    assert_allclose(result.table["rewritten"], result.table["changed"], atol=0.1)


def test_measure_cross_talk_finds_that_projection_erases_the_other_cycle(model):
    verdicts = get_verdicts(measure_torus(model, method="project"))
    assert verdicts == ["steered", "cross-talk", "cross-talk", "steered"]


def test_measure_cross_talk_does_not_call_an_ineffective_edit_sparing(model):
    result = measure_torus(model, layer=-1)  # after the only layer that reads the edited token
    assert not result.matrix.to_numpy().any()
    assert get_verdicts(result) == ["not steered", "cannot tell", "cannot tell", "not steered"]


def test_cross_talk_verdicts_do_not_call_a_constant_answer_spared(model):
    result = measure_torus(model)
    assert get_verdicts(replace(result, table=result.table.assign(chance=1.0)))[1] == "cannot tell"


def test_measure_cross_talk_unedited_answers_match_a_forward_pass(model):
    tasks = build_torus_tasks(1, questions={"upper": "!"})
    result = measure_cross_talk(model, tasks, layer=1, max_prompts=6)
    assert len(result.trials) == 4 * 6
    for row in result.trials.query("steered == scored").itertuples():
        task = tasks[row.scored]
        with torch.no_grad():
            logits = model(task.prompts[row.prompt])[0, -1]
        token_ids = model.tokenizer.convert_tokens_to_ids(list(task.labels))
        assert row.unedited == task.labels[logits[token_ids].argmax()]
        assert row.expected != task.answer_labels[row.prompt]


@pytest.mark.parametrize("template_count", [1, 2])
def test_measure_cross_talk_steers_only_held_out_prompts(model, template_count, monkeypatch):
    row_counts = []
    fit = tc.CyclicManifold.fit
    monkeypatch.setattr(
        tc.CyclicManifold,
        "fit",
        lambda self, X, *args: row_counts.append(len(X)) or fit(self, X, *args),
    )
    tasks = build_torus_tasks(template_count)
    result = measure_cross_talk(build_torus_model(model), tasks, layer=1)
    assert set(row_counts) == {{1: 28, 2: 35}[template_count]}
    assert result.trials["prompt"].value_counts().tolist() == [4] * 35 * template_count
    assert result.table["accuracy"].min() >= 0.98


def test_measure_cross_talk_result_plots_saves_and_loads(model, tmp_path):
    result = measure_torus(model)
    assert_allclose([bar.get_width() for bar in result.plot().patches], result.table["changed"])
    tc.save(result, tmp_path / "result.safetensors")
    loaded = tc.load(tmp_path / "result.safetensors")
    assert repr(loaded) == repr(result)
    assert_frame_equal(loaded.trials, result.trials)
    assert loaded.settings == result.settings
    assert loaded.settings["function"] == "measure_cross_talk"


def test_measure_cross_talk_rejects_invalid_arguments(model):
    tasks = build_torus_tasks(1)
    lower, upper = tasks.values()
    with pytest.raises(tc.InvalidTypeError, match="a Task for each cycle"):
        measure_cross_talk(model, lower, layer=1)
    for changes, options, message in [
        ({"upper": upper.take(range(5))}, {}, "equal length"),
        ({"upper": tc.Task(upper.table)}, {}, "must have a cycle"),
        ({"upper": upper.take(np.arange(35)[::-1])}, {}, "same tokens"),
        ({"lower": lower.take(range(7)), "upper": upper.take(range(7))}, {}, "vary both"),
        ({}, {"position": -1}, "same tokens"),
        ({}, {"position": "all"}, "one token"),
        ({}, {"max_change": 2}, "max_change"),
        ({}, {"max_prompts": 0}, "max_prompts"),
    ]:
        with pytest.raises(tc.InvalidValueError, match=message):
            measure_cross_talk(model, tasks | changes, layer=1, **options)
