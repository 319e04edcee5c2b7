"""Task accuracy, compared with unbatched forward passes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tl_cyclic as tc
from tests.model_factories import (
    compute_reference_answer_log_prob,
    compute_reference_log_probs,
    parametrize_models,
)

TASK = tc.Task.from_cycle(
    tc.Cycle(["ab", "ac", "d"]), ["{start}+{offset} is", "${start}^^{offset}$="], spelling="digits"
)


def compute_reference_probability(model, prompt, answer):
    return compute_reference_answer_log_prob(model, prompt, answer).exp().item()


@parametrize_models("llama", "bloom")
def test_accuracy_matches_unbatched_forward_passes(model):
    result = tc.accuracy(model, TASK)
    for row in result.table.itertuples():
        space = " " if row.prompt.endswith("is") else ""
        probabilities = {
            label: compute_reference_probability(model, row.prompt, space + label)
            for label in TASK.labels
        }
        assert row.predicted == max(probabilities, key=probabilities.get)
        assert row.correct == (row.predicted == row.answer.strip())
        expected = [probabilities[row.answer.strip()], sum(probabilities.values())]
        assert_allclose([row.probability, row.mass], expected, rtol=1e-4)


def test_accuracy_top1_is_greedy_decoding_over_full_vocabulary(model):
    rows = []
    for index in range(60):
        prompt = f"{index}{chr(65 + index)}"
        top_token_ids = compute_reference_log_probs(model, prompt)[0].topk(2).indices
        rank = index % 2
        rows.append((prompt, model.tokenizer.decode(top_token_ids[rank]), rank == 0))
    table = pd.DataFrame(rows, columns=["prompt", "answer", "is_argmax"])
    scored = tc.accuracy(model, tc.Task(table[table["answer"].str.fullmatch("[!-~]")])).table
    assert scored["is_argmax"].nunique() == 2
    assert scored["top1"].equals(scored["is_argmax"])


def test_accuracy_summaries_and_plot_match_table(model):
    result = tc.accuracy(model, TASK)
    by_offset = result.by("template", "offset")
    assert len(by_offset) == 2 * 6
    weighted_mean = np.average(by_offset["correct"], weights=by_offset["prompts"])
    assert weighted_mean == pytest.approx(result.overall)
    assert result.in_cycle == result.table.query("offset <= 3")["correct"].mean()
    assert result.chance == pytest.approx(1 / 3)
    ax = result.plot()
    ax.figure.canvas.draw()  # This fails if the template with dollar signs is parsed as mathtext.
    expected = by_offset["correct"].to_numpy().reshape(2, 6)
    assert_allclose([line.get_ydata() for line in ax.lines[:2]], expected)


def test_accuracy_intervals_match_scipy(model):
    result = tc.accuracy(model, TASK)
    result.table["correct"] = np.arange(len(TASK)) % 5 < 2
    correct = result.table["correct"]
    low, high = stats.binomtest(correct.sum(), len(TASK)).proportion_ci(method="wilson")
    assert result.estimate() == pytest.approx((correct.mean(), low, high))
    assert f"{correct.mean():.3f} [{low:.3f}, {high:.3f}] on 36 prompts" in result.summary()
    for row in result.by("template").itertuples():
        rows = result.table[result.table["template"] == row.template]
        wilson = stats.binomtest(rows["correct"].sum(), len(rows)).proportion_ci(method="wilson")
        assert (row.correct_low, row.correct_high) == pytest.approx(wilson)
        t_interval = stats.ttest_1samp(rows["mass"], 0).confidence_interval()
        assert (row.mass_low, row.mass_high) == pytest.approx(t_interval)
    vertices = result.plot().collections[0].get_paths()[0].vertices
    for row in result.by("offset").itertuples():
        assert set(vertices[vertices[:, 0] == row.offset, 1]) == {row.correct_low, row.correct_high}
    with pytest.raises(ValueError, match=r"`metric` must be one of .*; got 'answer'"):
        result.estimate("answer")


def test_accuracy_interval_does_not_shrink_with_duplicate_prompts(model):
    _, low, high = tc.accuracy(model, TASK).estimate()
    duplicated = tc.accuracy(model, TASK.take(np.arange(len(TASK)).repeat(4))).estimate()
    assert duplicated.high - duplicated.low == pytest.approx(high - low, rel=0.15)


def test_accuracy_rejects_task_with_one_label(model):
    with pytest.raises(ValueError, match="at least 2 labels; got only 'b'"):
        tc.accuracy(model, tc.Task(pd.DataFrame({"prompt": ["a"], "answer": ["b"]})))


def test_accuracy_sums_probability_over_aliases(model):
    cycle = tc.Cycle(["up", "down"], aliases={"up": ["high", "^"]})
    table = tc.accuracy(model, tc.Task.from_cycle(cycle, "After {start}:")).table
    prompt, probability = table.query("answer == ' up'")[["prompt", "probability"]].iloc[0]
    expected = sum(
        compute_reference_probability(model, prompt, text) for text in (" up", " high", " ^")
    )
    assert probability == pytest.approx(expected, rel=1e-3, abs=0)
