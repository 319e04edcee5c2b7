"""A walk's intervals and verdicts, on models whose geometry is known by construction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import tl_cyclic as tc
from tests.handcrafted_models import NEURONS, build_letter_reader, build_letter_task, get_token_id
from tests.model_factories import WIDTH, build_tiny_model
from tl_cyclic.studies.walk.folds import shuffle_cycle
from tl_cyclic.studies.walk.path_scores import compute_mean_curves, estimate_count

TASK = build_letter_task().take(range(40))
OPTIONS = {"layer": 2, "steps": 12, "methods": ["project", "linear"]}


@pytest.fixture(scope="module")
def ring_model():
    return build_letter_reader(build_tiny_model("llama"))


@pytest.fixture(scope="module")
def ring_walk(ring_model):
    return tc.walk(ring_model, TASK, **OPTIONS)


@torch.no_grad()
def build_lookup_model():
    """Build a letter reader whose values are orthogonal, so that they have no order."""
    model = build_letter_reader(build_tiny_model("llama"))
    for value, direction in enumerate(torch.eye(WIDTH)[8:13]):
        model.blocks[1].mlp.W_out[NEURONS[value]] = direction
        model.W_U[:, get_token_id(model, str(value))] = 4 * direction
    return model


def get_verdicts(walk):
    return walk.verdicts().set_index("question")


def test_walk_verdicts_detect_order_of_ring(ring_walk):
    verdicts = get_verdicts(ring_walk)
    assert verdicts["verdict"][["order", "steering"]].tolist() == ["beats shuffled", "steers"]
    assert verdicts["control"]["steering"] == pytest.approx(1 / 5)
    jumps = ring_walk.shuffled_paths["jumps"].mean() - ring_walk.table["jumps"][0]
    assert verdicts["statistic"]["order"] == pytest.approx(jumps)


def test_walk_verdicts_detect_no_order_where_only_curve_beats_line():
    walk = tc.walk(build_lookup_model(), TASK, **OPTIONS)
    assert walk.table["jumps"][:2].tolist() == [0, 1]
    assert walk.table["coverage"][0] == 1
    verdicts = get_verdicts(walk)["verdict"]
    assert verdicts[["order", "steering"]].tolist() == ["not detected", "steers"]


def test_walk_verdicts_do_not_count_constant_answer_as_steering(ring_walk):
    paths = ring_walk.paths.assign(end=TASK.answer_indices[ring_walk.paths["prompt"]] == 0)
    assert get_verdicts(replace(ring_walk, paths=paths))["verdict"]["steering"] == "not detected"


def test_walk_order_interval_is_t_interval_over_answers(ring_walk):
    answers = TASK.answer_indices[ring_walk.shuffled_paths["prompt"]]
    differences = np.array([0, 0, 0, 1, 6])
    paths = ring_walk.shuffled_paths.assign(jumps=differences[answers])
    walk = replace(ring_walk, shuffled_paths=paths[::-1])
    order = get_verdicts(walk).loc["order"]
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert (order["low"], order["high"]) == pytest.approx(expected)
    assert order["verdict"] == "not detected"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 4}, "`steps` must be over twice `by`"),
        ({"methods": "linear"}, "follows the curve"),
        ({"max_prompts": 1}, "fewer than 2 distinct answers"),
    ],
)
def test_walk_verdicts_name_cause_of_untestable_order(ring_model, options, cause):
    walk = tc.walk(ring_model, TASK, **OPTIONS | {"max_prompts": 8} | options)
    order = get_verdicts(walk).loc["order"]
    assert order["verdict"] == "cannot tell"
    assert cause in order["detail"]
    assert "order: cannot tell;" in walk.summary()


@pytest.mark.parametrize("wraps", [True, False])
def test_walk_shuffled_paths_match_walks_in_their_orders(ring_model, wraps):
    table = TASK.table[:20].assign(template=np.arange(20) // 5)  # the same folds in every order
    task = tc.Task(table, cycle=tc.Cycle(TASK.labels, origin=0, wraps=wraps))
    options = {"layer": 2, "steps": 6, "methods": "project"}
    walk = tc.walk(ring_model, task, **options)
    shuffled = walk.shuffled_paths
    assert shuffled["prompt"].tolist() == walk.paths["prompt"].tolist()
    assert shuffled["order"].nunique() > 4
    order = shuffled["order"][shuffled["jumps"].idxmax()]
    paths = shuffled[shuffled["order"] == order]
    shuffled_task = shuffle_cycle(walk.task, "answer", 0, 10)[order]
    expected = tc.walk(ring_model, shuffled_task, **options).paths.set_index("prompt")["jumps"]
    assert paths["jumps"].any()
    assert paths["jumps"].tolist() == expected[paths["prompt"]].tolist()


def test_walk_summary_verdicts_and_table_count_same_prompts(ring_model):
    walk = tc.walk(ring_model, TASK, layers=[0, 2], steps=5, max_prompts=30, methods="project")
    assert set(walk.table["n"]) == set(walk.placebo.table["n"]) == {20}
    details = get_verdicts(walk)["detail"]
    for text in (walk.summary(), details["order"], details["steering"], walk.findings()[2]):
        assert " 20 prompts" in text


def test_walk_table_intervals_match_scipy(ring_walk):
    rng = np.random.default_rng(0)
    paths = ring_walk.paths.assign(end=rng.random(80) < 0.6, energy=1 + rng.random(80))
    row = replace(ring_walk, paths=paths).table.iloc[1]
    paths = paths.query("method == 'linear'")
    wilson = stats.binomtest(paths["end"].sum(), 40).proportion_ci(method="wilson")
    assert (row["end_low"], row["end_high"]) == pytest.approx(wilson)
    t_interval = stats.ttest_1samp(paths["energy"], 0).confidence_interval()
    assert (row["energy_low"], row["energy_high"]) == pytest.approx(t_interval)


def test_walk_energy_is_independent_of_step_count(ring_model):
    options = OPTIONS | {"max_prompts": 2}
    energies = [
        tc.walk(ring_model, TASK, **options | {"steps": steps}).table["energy"][:2]
        for steps in (10, 50, 200)
    ]
    assert energies[2][1] > 0.01
    assert_allclose(energies[:2], [energies[2]] * 2, rtol=0.05, atol=1e-4)


def test_walk_round_trip_keeps_table_and_settings(ring_walk, tmp_path):
    tc.save(ring_walk, tmp_path / "walk.safetensors")
    loaded = tc.load(tmp_path / "walk.safetensors")
    pd.testing.assert_frame_equal(loaded.table, ring_walk.table)
    pd.testing.assert_frame_equal(loaded.verdicts(), ring_walk.verdicts())
    assert loaded.settings["arguments"]["steps"] == 12


def test_estimate_count_has_margin_if_counts_are_equal():
    margin = stats.binomtest(0, 30).proportion_ci(method="wilson").high
    assert estimate_count([2] * 30) == pytest.approx((2, 2 - margin, 2 + margin))


def test_compute_mean_curves_bands_match_t_interval():
    logits = np.random.default_rng(0).normal(size=(40, 3, 4))
    answers = np.arange(40) % 4
    curves = compute_mean_curves(logits, answers, wraps=False)
    row = curves.query("steps == 1 and fraction == 0.5").iloc[0]
    probabilities = np.pad(softmax(logits[:, 1], axis=1), [(0, 0), (0, 1)])[range(40), answers + 1]
    expected = stats.ttest_1samp(probabilities, 0).confidence_interval()
    assert row["probability"] == pytest.approx(probabilities.mean())
    assert (row["probability_low"], row["probability_high"]) == pytest.approx(expected)


@pytest.mark.pretrained
@pytest.mark.slow
def test_walk_on_gpt2_steers_unrelated_words_but_detects_no_order(gpt2):
    words = ["cat", "horse", "bird", "dog", "fish", "lion", "bear"]
    templates = [" {0} {0} {0}", " {0}, {0}, {0},", " {0} and {0} and"]
    rows = [(text.format(word), f" {word}", text) for text in templates for word in words]
    table = pd.DataFrame(rows, columns=["prompt", "answer", "template"])
    walk = tc.walk(gpt2, tc.Task(table, cycle=tc.Cycle(words)), **OPTIONS | {"layer": 11})
    assert walk.table["jumps"][0] < 0.2 < 0.8 < walk.table["jumps"][1]
    assert walk.verdicts()["verdict"].tolist() == ["not detected", "unordered", "steers"]
