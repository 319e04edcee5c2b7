"""`find_neurons` and `mechanism_study`, on models with a handcrafted circuit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    NEURONS,
    PLANE,
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import WIDTH, build_tiny_model, parametrize_models

TASK = build_letter_task()
get_reader = cache(build_letter_reader)


@cache
def get_subspace(model):
    return tc.find_subspace(get_reader(model), TASK, layer=2, rank=2, steps=60)


def test_find_subspace_and_find_neurons_recover_the_circuit_and_leave_the_model_unchanged(model):
    reader = build_letter_reader(model)
    original_parameters = [parameter.clone() for parameter in reader.parameters()]
    with torch.inference_mode():
        subspace = tc.find_subspace(reader, TASK, steps=60)
    assert (subspace.layer, subspace.rank, subspace.accuracy) == (2, 2, 1)
    assert torch.linalg.svdvals(subspace.basis.T @ PLANE).min() > 0.95
    assert subspace.scores[["principal", "random", "no_edit"]].max() < 0.5
    assert not set(subspace.train.prompts) & set(subspace.test.prompts)

    neurons = tc.find_neurons(reader, subspace)
    assert set(neurons.table["layer"]) == {1}
    assert set(neurons.table["neuron"]) <= set(NEURONS)
    assert len(neurons.table) >= 3  # each is needed for a fifth of the prompts
    assert neurons.curve["accuracy"].is_monotonic_decreasing
    assert set(neurons.curve["random"]) == {1}
    plotted_curve = neurons.plot_curve().lines[0].get_xydata()
    np.testing.assert_array_equal(plotted_curve, neurons.curve[["n", "accuracy"]])
    ablations = neurons.ablations.set_index("ablation")
    assert ablations["accuracy"][["zero", "flip"]].max() < 0.45
    assert ablations["random"]["zero"] == 1

    thresholded = tc.find_neurons(reader, subspace, threshold=0.9)
    locations = thresholded.table[["layer", "neuron"]].to_numpy().tolist()
    assert locations == [[1, neuron] for neuron in NEURONS]
    accuracies = thresholded.ablations.set_index("ablation")["accuracy"]
    assert accuracies["mean"] < 0.4
    assert accuracies["keep_only"] == 1
    assert all(map(torch.equal, original_parameters, reader.parameters(), strict=True))
    for parameter in reader.parameters():
        assert parameter.grad is None
        assert parameter.requires_grad


def test_find_neurons_recovers_periods_and_residues(model):
    subspace = get_subspace(model)
    values = np.arange(100)
    angles = 2 * np.pi * values / 5
    X = np.random.default_rng(0).normal(size=(100, WIDTH)) / 100
    X += np.column_stack([np.cos(angles), np.sin(angles)]) @ PLANE.T.numpy()
    X[:, 0] += (-1) ** values
    probe = tc.FourierProbe((2, 5)).fit(X, values)
    neurons = tc.find_neurons(get_reader(model), subspace, probe=probe, threshold=0.9)
    assert set(neurons.table["period"]) == {5}
    assert neurons.table["residue"].tolist() == pytest.approx(range(5), abs=0.02)
    assert subspace.overlap(probe)["overlap"].tolist() == pytest.approx([0, 1], abs=0.1)

    endpoints = np.array([line.get_xydata()[-1] for line in neurons.plot_plane(5).lines[:5]])
    directions = np.exp(1j * np.arctan2(endpoints[:, 1], endpoints[:, 0]))
    np.testing.assert_allclose(directions, np.exp(1j * angles[:5]), atol=0.03)
    heatmap = neurons.plot_tuning().images[0].get_array()
    assert (neurons.tuning.index[heatmap.argmax(axis=1)] % 5).tolist() == [0, 1, 2, 3, 4]


def test_find_neurons_resolves_negative_layers(model):
    neurons = tc.find_neurons(get_reader(model), get_subspace(model), layers=[-3], threshold=0.9)
    assert set(neurons.table["layer"]) == set(neurons.means) == {1}


def test_find_neurons_omits_a_control_that_cannot_match_in_size(model):
    neurons = tc.find_neurons(get_reader(model), get_subspace(model), layers=1, threshold=0)
    assert len(neurons.table) == 48
    assert neurons.ablations["random"].isna().all()
    assert "too few neurons remain for a random control" in neurons.summary()


def test_find_neurons_rejects_a_probe_as_the_subspace(model):
    with pytest.raises(TypeError, match="result of `find_subspace`; got a FourierProbe"):
        tc.find_neurons(model, tc.FourierProbe())


def test_ablation_applies_each_method():
    activations = torch.tensor([[1.0, 2, 3]])
    mean = torch.tensor([7.0, 8, 9])
    expected = {"zero": [0, 2, 0], "mean": [7, 2, 9], "flip": [-1, 2, -3], "keep_only": [1, 0, 3]}
    for how, values in expected.items():
        assert tc.edits.Ablation([0, 2], how, mean=mean)(activations).tolist() == [values]
    with pytest.raises(ValueError, match="no unit 3"):
        tc.edits.Ablation([3])(activations)


def test_mechanism_study_traces_an_operand_through_a_head_without_neurons(model, tmp_path):
    study = tc.studies.mechanism_study(
        build_letter_mover(model), build_moved_letter_task(), layers=[1, -2], rank=2, steps=20
    )
    assert set(study.scan.table["layer"]) == {1, 2}
    assert study.movers["start"].confirmed == study.writers.confirmed == ["L2H1"]
    assert study.neurons is None
    findings = " ".join(study.findings())
    assert "first operand) is moved to the last token by head 1 of layer 2." in findings
    assert "Attention writes 100% of the variance" in findings
    assert study.periods["accuracy"][1] < 0.6 < study.periods["accuracy"][2]
    verdicts = study.verdicts().set_index("question")["verdict"]
    assert verdicts[["start movers", "writers"]].tolist() == ["confirmed"] * 2
    assert verdicts["neurons"] == "cannot tell"
    assert "L2H1" in tc.report.write(study, tmp_path).read_text("utf-8")


@parametrize_models("mixtral")
def test_mechanism_study_finds_a_subspace_but_no_neurons_in_a_mixture_of_experts(model):
    prompts = [f"{number}:{number * number}" for number in range(60)]
    token_ids = list(range(64, 90))  # lowercase letters
    predicted = tc.intervene(model, prompts, None, tokens=token_ids)[0].argmax(dim=1)
    answers = [model.tokenizer.decode(token_ids[index]) for index in predicted]
    task = tc.Task(pd.DataFrame({"prompt": prompts, "answer": answers}))
    study = tc.studies.mechanism_study(model, task, layers=[1], rank=2, steps=1)
    scores = study.subspace.scores
    assert scores["no_edit"] < scores["whole"] < 1
    assert study.verdicts()["verdict"][1] != "sufficient"
    assert "mixture of experts" in study.findings()[-1]
    with pytest.raises(ValueError, match="Layer 0 is a mixture of experts"):
        tc.find_neurons(model, study.subspace)
    with pytest.raises(ValueError, match="another model"):
        tc.find_neurons(build_tiny_model(model.family, width=16), study.subspace)


def test_mechanism_study_skips_unusable_periods_and_operands(model, tmp_path):
    table = TASK.table.assign(total=10 * TASK.table["total"], start=TASK.table.index % 2, offset=0)
    study = tc.studies.mechanism_study(
        get_reader(model), tc.Task(table), layers=[2], rank=2, steps=20
    )
    assert set(study.scan.table["variable"]) == {"answer"}
    assert set(study.neurons.table["neuron"]) <= set(NEURONS)
    verdicts = study.verdicts().set_index("question")
    assert verdicts["verdict"][["subspace", "neurons"]].tolist() == ["sufficient", "needed"]
    assert verdicts.eval("low <= statistic <= high").all()
    tc.report.write(study, tmp_path)
    assert not (tmp_path / "overlap.csv").exists()
