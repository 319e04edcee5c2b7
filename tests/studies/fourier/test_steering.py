"""The steering matrix, compared with unbatched forward passes."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
    parametrize_models,
)
from tl_cyclic.studies.targets import resolve_target_labels

TASK = tc.tasks.addition(place="units", shots=0).sample(120)
TRAIN, TEST = TASK.split(0.05)


def fit_probe(model, task, layer, periods=(2, 5, 10)):
    activations = tc.record(model, task.prompts, [layer])[layer]
    return tc.FourierProbe(periods, alphas=[1.0]).fit(activations, task.table["total"])


def get_digit_token_ids(model):
    return [model.to_single_token(digit) for digit in "0123456789"]


@pytest.mark.usefixtures("small_token_budget")
@parametrize_models("llama", "bloom")
def test_steering_matrix_matches_unbatched_forward_passes(model):
    probe = fit_probe(model, TRAIN, 2)
    result = tc.steering_matrix(model, TEST, probe, layer=2, beside={"readout": 10})
    token_ids = get_digit_token_ids(model)
    clean = torch.stack([compute_reference_activation(model, prompt, 2) for prompt in TEST.prompts])
    table = result.table.set_index("method")
    for method, strength in {"pattern": 1, "readout": 10}.items():
        edits = [
            tc.FourierEdit(probe, to=target, method=method, strength=strength)
            for target in range(10)
        ]
        trials = [
            compute_reference_log_probs(model, prompt, [(edit, 2, "resid_post", -1)])
            for edit in edits
            for prompt in TEST.prompts
        ]
        log_probs = torch.cat(trials).detach().unflatten(0, (10, -1))
        matrix = log_probs[..., token_ids].softmax(-1).mean(1).numpy()
        is_top1 = log_probs.argmax(-1) == torch.tensor(token_ids)[:, None]
        shifts = [(edit(clean) - clean).norm(dim=1) / clean.norm(dim=1) for edit in edits]
        expected = {
            "probability": np.diag(matrix).mean(),
            "ratio": np.diag(matrix).mean() / matrix[~np.eye(10, dtype=bool)].mean(),
            "rows": (matrix.argmax(1) == np.arange(10)).sum(),
            "top1": is_top1.float().mean().item(),
            "mass": log_probs[..., token_ids].exp().sum(-1).mean().item(),
            "shift": torch.cat(shifts).mean().item(),
        }
        assert_allclose(result.matrix(method), matrix, atol=1e-4)
        assert_allclose(result.plot(method=method).images[0].get_array(), matrix, atol=1e-4)
        assert table.loc[method, list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)
    assert table["shift"]["placebo"] == pytest.approx(table["shift"]["pattern"])


def test_steering_matrix_separates_planted_circle_from_placebo(model):
    """The probe is fitted to the model's unembedding directions for the digits."""
    model = build_tiny_model(model.family, width=128)
    digits = np.arange(200) % 10
    directions = 400 * model.W_U.detach()[:, get_digit_token_ids(model)].T[digits].numpy()
    probe = tc.FourierProbe((2, 5, 10, 10 / 3, 10 / 4))
    probe.fit(directions - directions.mean(axis=0), digits)
    table = tc.steering_matrix(model, TEST, probe, layer=N_LAYERS - 1).table.set_index("method")
    assert table.loc["pattern", ["rows", "top1"]].tolist() == [10, 1]
    assert table["top1"]["placebo"] < 0.2


def test_steering_matrix_excludes_training_prompts(model):
    probe = fit_probe(model, TRAIN, 2)
    mixed = tc.steering_matrix(model, TASK, probe, layer=2)
    held_out = tc.steering_matrix(model, TEST, probe, layer=2)
    assert (mixed.n_prompts, mixed.n_left_out) == (len(TEST), len(TRAIN))
    pd.testing.assert_frame_equal(mixed.table[:1], held_out.table[:1], rtol=1e-3)
    with pytest.raises(ValueError, match="no held-out prompts"):
        tc.steering_matrix(model, TRAIN, probe, layer=2)
    unfiltered = tc.steering_matrix(model, TRAIN, probe, layer=2, held_out_only=False)
    assert (unfiltered.n_left_out, unfiltered.is_held_out) == (0, False)


def test_steering_matrix_rejects_inseparable_targets(model):
    months = tc.tasks.months().sample(2)
    with pytest.raises(ValueError, match=r"1 from 11.*period 20"):
        tc.steering_matrix(model, months, fit_probe(model, TRAIN, 2), layer=2)
    result = tc.steering_matrix(model, months, fit_probe(model, TRAIN, 2, (2, 5, 10, 20)), layer=2)
    assert result.matrix().columns.tolist() == list(months.labels)
    assert result.matrix().index.tolist() == list(range(1, 13))


def test_resolve_target_labels_assigns_number_to_each_answer():
    assert resolve_target_labels(tc.tasks.weekdays(), [1, 9]) == {1: "Monday", 9: "Tuesday"}
    assert resolve_target_labels(tc.tasks.addition([1, 2])) == {2: "2", 3: "3", 4: "4"}
    assert resolve_target_labels(tc.tasks.addition(place="tens"))[35] == "3"
    with pytest.raises(ValueError, match="Pass targets"):
        resolve_target_labels(tc.Task(TASK.table[["prompt", "answer"]]))


def test_steering_matrix_scan_matches_separate_calls(model):
    probes = {layer: fit_probe(model, TRAIN, layer) for layer in (1, 3)}
    scan = tc.steering_matrix(model, TEST, probes, strength=(1, 3))
    assert len(scan.table) == 2 * 2 * 2
    for layer, strength in [(1, 3), (3, 1)]:
        expected = tc.steering_matrix(model, TEST, probes[layer], layer=layer, strength=strength)
        rows = scan.table.query("layer == @layer and strength == @strength")
        pd.testing.assert_frame_equal(rows.reset_index(drop=True), expected.table, atol=1e-4)
        assert_allclose(scan.matrix("pattern", layer, strength), expected.matrix(), atol=1e-4)
    assert_allclose(scan.plot_scan().lines[0].get_ydata(), scan.table["top1"][:2])


def test_steering_matrix_accepts_negative_plural_and_omitted_layers(model):
    last_layer = N_LAYERS - 1
    probe = fit_probe(model, TRAIN, last_layer)
    probes = {1: fit_probe(model, TRAIN, 1), -1: probe}
    expected = tc.steering_matrix(model, TEST, probe, layer=last_layer)
    for result in (
        tc.steering_matrix(model, TEST, probe),
        tc.steering_matrix(model, TEST, probe, layer=-1),
        tc.steering_matrix(model, TEST, probe, layers=[-1]),
        tc.steering_matrix(model, TEST, {-1: probe}),
        tc.steering_matrix(model, TEST, probes, layers=[last_layer]),
    ):
        pd.testing.assert_frame_equal(result.table, expected.table)
    scan = tc.steering_matrix(model, TEST, probe.anywhere(), layers=[1, -1])
    assert scan.table["layer"].tolist() == [1, last_layer] * 2
    assert_allclose(scan.matrix(layer=-1), expected.matrix(), atol=1e-4)


def test_steering_matrix_rejects_ambiguous_layers(model):
    probe = fit_probe(model, TRAIN, 2)
    for probes, options, message in [
        (probe, {"layer": 2, "layers": [2]}, "not both"),
        (probe.anywhere(), {}, "`layer` is required"),
        ({2: probe}, {"layer": 2}, "Omit `layer`"),
        ({2: probe}, {"layers": [1]}, r"among the keys of `probe`, \[2\]; got \[1\]"),
        ({2: probe, 2 - N_LAYERS: probe}, {}, "distinct layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            tc.steering_matrix(model, TEST, probes, **options)


def test_steering_matrix_interval_matches_normal_approximation_over_prompts(model):
    train, test = TASK.split(0.5)
    probe = fit_probe(model, train, 2)
    row = tc.steering_matrix(model, test, probe, layer=2).table.iloc[0]
    edits = [tc.FourierEdit(probe, to=target) for target in range(10)]
    probabilities = tc.intervene(model, test, edits, layer=2, answers=TASK.labels).softmax(-1)
    prompt_means = probabilities.diagonal(dim1=0, dim2=2).mean(dim=1).numpy()
    expected_width = 2 * 1.96 * prompt_means.std() / len(test) ** 0.5
    assert row["probability_low"] < prompt_means.mean() < row["probability_high"]
    width = row["probability_high"] - row["probability_low"]
    assert width == pytest.approx(expected_width, rel=0.15)


def test_steering_matrix_skips_layer_without_readable_periods(model):
    activations = tc.record(model, TRAIN.prompts, [1])[1]
    unreadable_probe = tc.FourierProbe(alphas=[1e12]).fit(activations, TRAIN.table["total"])
    scan = tc.steering_matrix(model, TEST, {1: unreadable_probe, 2: fit_probe(model, TRAIN, 2)})
    assert (scan.table["shift"] > 0).tolist() == (scan.table["layer"] == 2).tolist()
    assert scan.summary().endswith("no edit at layer 1, whose probe has no readable period)")
    assert_allclose(scan.matrix(layer=1).std(), 0, atol=1e-6)
