"""The verdict on base 10, for handcrafted models whose code is known."""

import pytest

import tl_cyclic as tc
from tests.handcrafted_adder import TASK, TRUE_ORIGIN, build_adder
from tests.model_factories import N_LAYERS
from tl_cyclic.studies.published.cycle_prompts import CyclePrompts
from tl_cyclic.studies.published.reuse import evaluate_reuse
from tl_cyclic.studies.published.reuse_result import judge_reuse
from tl_cyclic.studies.scoring import StudyContext


def run_reuse(model, code):
    adder = build_adder(model.family, code, (2, 5, 10, 20, 50), decoding_layer=N_LAYERS - 1)
    context = StudyContext(adder)
    sums = tc.tasks.addition(range(40)).sample(200)
    recording = context.score_and_record(TASK.take(TASK.table["offset"] <= 7), None)
    prompts = CyclePrompts.from_recording(*recording, default_origin=1, seed=0)
    return prompts, evaluate_reuse(
        context, sums, tc.record(adder, sums), {"letters": prompts}, None
    )


def test_evaluate_reuse_finds_base_10_with_its_layer_and_origin(model, tmp_path):
    prompts, reuse = run_reuse(model, "shared")
    assert reuse.findings()[0].endswith(" computes letters with addition's base-10 features.")
    transfer = reuse.transfers["letters"]
    assert (reuse.layer, transfer.origin) == (1, TRUE_ORIGIN)
    assert reuse.table["base_10_from"].tolist() == [1]
    assert reuse.table["own_from"].isna().all()
    assert reuse.onsets.set_index("period").loc[[2, 5, 10]].eq(1).all(axis=None)
    assert not set(transfer.task.prompts) & set(prompts.task.take(prompts.validation).prompts)
    verdict = judge_reuse(reuse, "letters")
    assert verdict.verdict == "base 10"
    assert verdict.control < 0.4 < verdict.low <= verdict.statistic <= verdict.high
    tc.save(reuse, tmp_path / "reuse")
    assert tc.load(tmp_path / "reuse").findings() == reuse.findings()


@pytest.mark.parametrize(("code", "verdict"), [("own", "own"), ("unused", "unclear")])
def test_evaluate_reuse_rejects_base_10_that_does_no_work(model, code, verdict):
    _, reuse = run_reuse(model, code)
    assert reuse.table["verdict"].tolist() == [verdict]
    expected = {"own": "own period", "unused": "cannot tell"}[code]
    assert judge_reuse(reuse, "letters").verdict == expected
