"""Steering at hook sites other than the last token's residual stream."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import compute_reference_answer_log_prob, is_bridge, parametrize_models


def fit_start_probe(model, task):
    activations = tc.record(model, task, 1, position="start")[1]
    return tc.FourierProbe([5]).fit(activations, task.table["start"])


def test_steering_matrix_steers_operand_at_its_token(model):
    model = build_letter_mover(model)
    train, test = build_moved_letter_task().split()
    tc.record(model, test, 1, position="start")[1]  # These rows are identical to those of `train`.
    probe = fit_start_probe(model, train)
    result = tc.steering_matrix(model, test, probe, layer=1, position="start")
    scores = result.table.set_index("method")
    assert result.variable == "start"
    assert scores.loc["pattern", ["top1", "rows"]].tolist() == [1, 5]
    assert scores["top1"]["placebo"] < 0.4
    assert result.matrix().idxmax(axis=1).tolist() == list("12340")
    assert "start" in result.plot().get_xlabel()
    with pytest.raises(ValueError, match="was fitted on activations of"):
        tc.steering_matrix(model, test, probe, layer=1)


@parametrize_models("llama", "bloom")
def test_steering_matrix_expects_target_plus_prompt_offset(model):
    cycle = tc.Cycle(list("abcde"))
    task = tc.Task.from_cycle(cycle, "{offset} + {start}:", spelling="digits", space=False)
    probe = fit_start_probe(model, task)
    sample = task.sample(6)
    result = tc.steering_matrix(
        model, sample, probe, layer=1, position="start", held_out_only=False
    )

    def compute_label_probabilities(prompt, target):
        edits = [(tc.FourierEdit(probe, to=target), 1, "resid_post", -2)]
        log_probs = [
            compute_reference_answer_log_prob(model, prompt, label, edits) for label in cycle.labels
        ]
        return torch.stack(log_probs).softmax(0).numpy()

    reference = np.array(
        [
            [compute_label_probabilities(prompt, target) for prompt in sample.prompts]
            for target in cycle.numbers
        ]
    )
    label_indices = (np.arange(5)[:, None] + sample.table["offset"].to_numpy()) % 5
    expected = np.take_along_axis(reference, label_indices[..., None], axis=2).mean()
    assert result.table["probability"][0] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(result.matrix(), reference.mean(axis=1), atol=1e-4)


def test_fourier_study_steers_and_transfers_at_mlp_output(model):
    model = build_letter_reader(model)
    second_task = build_letter_task("x", 15)
    attention = model.blocks[0].attn  # Weak attention gives each prompt a distinct activation.
    with torch.no_grad():
        model.W_E[:, 8:] += torch.randn_like(model.W_E[:, 8:]) / 100
        for weights in (attention.W_V if is_bridge(model) else attention._W_V, attention.W_O):
            weights.normal_(std=0.01)
    study = tc.studies.fourier_study(
        model, build_letter_task(), site="mlp_out", periods=[5], transfer_to=second_task
    )
    assert (study.layer, study.steering.source.site) == (1, "mlp_out")
    assert study.table["top1"][0] == study.transfer.steering.table["top1"][0] == 1
    assert study.transfer.table["r2"][0] > 0.9
    assert study.transfer_finding().startswith("The same probes were applied")
