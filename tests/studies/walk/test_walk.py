"""Walks along a manifold, compared with hand-computed scores and unbatched forward passes."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader, build_letter_task
from tests.model_factories import N_LAYERS, compute_reference_answer_log_prob
from tl_cyclic.studies.walk.path_scores import BehaviorManifold, score_paths
from tl_cyclic.tasks import get_default_word_lists
from tl_cyclic.tasks.builtin import _SEQUENCE_TEMPLATES

LETTERS = tc.Cycle(["a", "b", "xy", "d", "e", "f"])
TASK = tc.Task.from_cycle(LETTERS, ["{start-1} {start}", "go {start},", "{start}?"])


def make_path_log_probs(*predicted_labels):
    """Return `[path, step, label]` log-probabilities with the given argmax at each step."""
    return log_softmax(5.0 * np.eye(7)[list(predicted_labels)], axis=-1)


def test_score_paths_matches_manual_counts():
    log_probs = make_path_log_probs([5, 6, 0, 1], [5, 5, 1, 1], [4, 6, 6, 0], [5, 0, 5, 1])
    scores = score_paths(log_probs, np.full(4, 5), 3, wraps=True)
    assert scores["coverage"].tolist() == [1, 0, 1, 0.5]
    assert scores["jumps"].tolist() == [0, 1, 1, 3]
    assert scores["start"].tolist() == [True, True, False, True]
    assert scores["end"].tolist() == [True, True, False, True]


def test_behavior_manifold_energy_is_zero_only_on_curve():
    natural = make_path_log_probs(range(7))
    mixture = np.logaddexp(natural[:, [0, 0]], natural[:, [3, 3]]) - np.log(2)
    behavior = BehaviorManifold(natural[0], np.arange(7), wraps=True)
    assert behavior.compute_energy(natural) == pytest.approx(0, abs=1e-9)
    assert behavior.compute_energy(mixture) > 0.2
    assert behavior.compute_isometry(behavior.curve, is_linear=False) == pytest.approx(1)


@pytest.mark.parametrize("label", ["answer", "start"])
@pytest.mark.usefixtures("small_token_budget")
def test_walk_matches_forward_passes_on_out_of_fold_manifolds(model, label):
    result = tc.walk(model, TASK, layer=[1, 2], by=2, steps=3, label=label, methods=["rotate"])
    activations = tc.record(model, TASK, 2)[2]
    templates = TASK.table["template"]
    indices = TASK.answer_indices if label == "answer" else TASK.table["start"].to_numpy() - 1
    probabilities = []
    for template in templates.unique():
        is_train = (templates != template).to_numpy(copy=True)
        manifold = tc.CyclicManifold()
        manifold.fit(activations[is_train], indices[is_train], templates[is_train])
        for row in np.flatnonzero(~is_train):
            edit = tc.ManifoldEdit(manifold, to=indices[row] + 2, fraction=0.5, method="rotate")
            edits = [(edit, 2, "resid_post", -1)]
            log_probs = [
                compute_reference_answer_log_prob(model, TASK.prompts[row], choice, edits)
                for choice in TASK.choices[row]
            ]
            next_label = (TASK.answer_indices[row] + 1) % 6
            probabilities.append(torch.stack(log_probs).softmax(dim=0)[next_label])
    midpoint = result.curves.query("layer == 2 and steps == 1 and fraction == 0.5")
    assert midpoint["probability"].item() == pytest.approx(np.mean(probabilities), rel=1e-3)


def test_walk_never_fits_on_test_only_prompts(model):
    table = TASK.table.assign(test_only=TASK.table["template"] == "{start}?")
    options = {"layer": 1, "steps": 4, "by": -3}
    result = tc.walk(model, tc.Task(table, cycle=LETTERS), **options)
    expected = tc.walk(model, TASK.take(range(12)), **options)
    assert result.by == 3  # Half a period goes forward.
    assert set(result.table.query("prompts == 'test_only'")["n"]) == {6}
    pd.testing.assert_frame_equal(
        result.table.query("prompts != 'test_only'"), expected.table, atol=1e-3
    )
    plotted_curves = {tuple(line.get_ydata()) for line in result.plot().lines}
    for _, curve in result.curves.query("method == 'project' and steps >= 0").groupby("steps"):
        assert tuple(curve["probability"]) in plotted_curves
    assert len(result.plot_ring().get_legend().texts) == 2


def test_walk_accepts_negative_and_plural_layers(model):
    options = {"steps": 2, "methods": "linear"}
    expected = tc.walk(model, TASK, layer=[1, N_LAYERS - 1], **options)
    result = tc.walk(model, TASK, layers=[1, -1], **options)
    pd.testing.assert_frame_equal(result.table, expected.table)
    assert list(result.manifolds) == [1, N_LAYERS - 1]
    assert_allclose(
        result.plot(layer=-1).lines[0].get_ydata(),
        expected.plot(layer=N_LAYERS - 1).lines[0].get_ydata(),
    )
    with pytest.raises(ValueError, match=r"`layer` must be one of \[1, 3\]; got 2"):
        result.plot(layer=-2)


def test_walk_stops_at_end_of_non_wrapping_cycle(model):
    ranks = tc.Cycle(list("abcde"), wraps=False)
    task = tc.Task.from_cycle(ranks, "{start}+{offset}:", offsets=range(-2, 3), spelling="digits")
    result = tc.walk(model, task, layer=1, by=3, steps=3)
    assert set(task.table["answer"][result.paths["prompt"]]) == {" a", " b"}
    assert "rotate" not in set(result.table["method"])
    with pytest.raises(ValueError, match="by=5 moves every prompt outside"):
        tc.walk(model, task, layer=1, by=5)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (tc.Task(TASK.table), {}, "labels in order"),
        (tc.Task.from_cycle(tc.Cycle(["a", "b"]), "{start}"), {}, "at least 3 labels"),
        (TASK.take(TASK.answer_indices != 1), {}, "No prompt has the answer 'b'"),
        (TASK.take(range(6)), {}, "2 distinct training prompts per label; got 1"),
        (TASK, {"by": 6}, "another label"),
        (TASK, {"label": "template"}, "cycle's labels"),
        (TASK, {"layer": 0, "position": 0}, "coincide"),
        (TASK, {"layer": 1, "layers": [1]}, "not both"),
        (TASK, {"steps": 1}, "`steps` must be from 2"),
    ],
)
def test_walk_rejects_invalid_input(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        tc.walk(model, task, **options)


@pytest.mark.pretrained
@pytest.mark.slow
@pytest.mark.parametrize("task", [tc.tasks.weekday_sequence(), tc.tasks.month_sequence()])
def test_walk_on_gpt2_skips_labels_only_on_linear_path(gpt2, task):
    result = tc.walk(gpt2, task, layer=9, steps=16, methods=["project", "rotate", "linear"])
    scores = result.table.query("prompts == 'all'").set_index("method")
    assert scores.loc[["project", "rotate"], ["coverage", "end"]].min(axis=None) >= 0.95
    assert scores["jumps"][["project", "rotate"]].max() <= 0.05
    assert scores["jumps"]["linear"] >= 0.9
    assert scores["energy"]["linear"] > scores["energy"]["project"]


@pytest.mark.parametrize("label", ["answer", "start"])
def test_walk_stays_within_fitted_labels_of_non_wrapping_cycle(model, label):
    sizes = tc.Cycle(list("abcdefg"), wraps=False)
    task = tc.Task.from_cycle(sizes, ["{start-1} {start}", "{start-1}, {start},", "{start}:"])
    result = tc.walk(model, task, layer=1, by=2, steps=3, label=label)
    assert "".join(result.manifolds[1].classes_) == ("bcdefg" if label == "answer" else "abcdef")
    assert set(task.table["answer"][result.paths["prompt"]]) == {" c", " d", " e"}
    assert result.table["isometry"].notna().any()
    edit = tc.ManifoldEdit(result.manifolds[1], by=1)
    assert len(tc.steer_text(model, "a", edit, gate=task, layer=1, max_new_tokens=2).texts) == 1


def test_walk_reports_conflicting_answers(model):
    table = {"prompt": ["x", "y", "z"], "answer": [" août", " mai", " aout"], "total": [8, 5, 8]}
    with pytest.raises(ValueError, match="answers for total=8: 'août' after 'x', and 'aout'"):
        tc.walk(model, tc.Task(table))


def test_walk_selects_layer_on_validation_paths_only(model):
    model = build_letter_reader(model)
    result = tc.walk(
        model, build_letter_task(), layers=[0, 2], steps=5, max_prompts=30, methods="project"
    )
    assert result.best_layer == 2
    assert "20 prompts were walked. The layer was selected on 10 others" in result.findings()[2]
    result.paths.loc[~result.paths["chooses"], "end"] = result.paths["layer"] == 0
    assert result.best_layer == 2
    assert "endpoint accuracy 0.00 [" in result.findings()[-2]


@pytest.mark.parametrize("label", ["answer", "start"])
def test_walk_placebo_matches_walk_in_shuffled_order(model, label):
    options = {"steps": 3, "by": 2, "label": label}
    result = tc.walk(model, TASK, layer=[1, 2], **options)
    order = result.placebo.task.labels
    distances = np.diff([LETTERS.number(letter) for letter in (*order, order[0])]) % 6
    assert not {1, 5} & set(distances)
    table = TASK.table.assign(start=TASK.table["start"].map(LETTERS.label))
    shuffled_task = tc.Task(table, cycle=tc.Cycle(order))
    expected = tc.walk(model, shuffled_task, layer=result.best_layer, methods="project", **options)
    pd.testing.assert_frame_equal(result.placebo.paths.assign(chooses=False), expected.paths)
    pd.testing.assert_frame_equal(result.placebo.isometries, expected.isometries)


@pytest.mark.pretrained
def test_walk_on_gpt2_finds_ring_only_for_true_cycle_in_true_order(gpt2):
    options = {"layer": 9, "steps": 12, "methods": "project"}
    result = tc.walk(gpt2, tc.tasks.weekday_sequence(), **options)
    assert (result.verdict, result.placebo.verdict) == ("ring", "unordered")
    assert result.verdicts()["verdict"].tolist() == ["beats shuffled", "ring", "steers"]
    assert '"ring"' in result.findings()[0]
    ordinals = tc.Cycle(get_default_word_lists()["ordinals"])
    task = tc.Task.from_cycle(ordinals, ["{start-2}, {start-1}, {start},", "{start-1} {start}"])
    # The verdict depends only on the clean activations, so one short path is enough.
    assert tc.walk(gpt2, task, **options | {"steps": 2, "max_prompts": 1}).verdict == "line"


@pytest.mark.pretrained
def test_walk_on_gpt2_finds_no_ring_that_only_its_prompts_make(gpt2):
    animals = tc.Cycle(["dog", "cat", "horse", "cow", "sheep", "lion", "bear"])
    task = tc.Task.from_cycle(animals, _SEQUENCE_TEMPLATES)
    result = tc.walk(gpt2, task, layer=9, methods="project", steps=2, max_prompts=1)
    assert result.manifolds[9].verdict() == "ring"
    assert result.verdict == result.shapes["verdict"].item() == "unclear"
