"""Period selection, on handcrafted models whose periods are unrelated to base ten."""

import pandas as pd
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    NEURONS,
    build_letter_reader,
    build_letter_task,
    build_zeroed_model,
    get_token_id,
)
from tests.model_factories import N_LAYERS
from tests.synthetic_data import compute_circle_features

LETTERS = [chr(code) for code in range(48, 48 + 62)]
PERIODS = [31 / 7, 31 / 3]
ROWS = [
    (f"{prefix}{letter}", LETTERS[total % 31], total)
    for prefix in "!#$%"
    for total, letter in enumerate(LETTERS)
]
TASK = tc.Task(
    pd.DataFrame(ROWS, columns=["prompt", "answer", "total"]),
    cycle=tc.Cycle(LETTERS[:31], origin=0),
)


@pytest.fixture
@torch.no_grad()
def clock_model(model):
    """A model whose embedding and unembedding encode each letter with two harmonics of 31."""
    model = build_zeroed_model(model)
    generator = torch.Generator().manual_seed(0)
    features = torch.tensor(compute_circle_features(range(62), PERIODS)).float()
    token_ids = [get_token_id(model, letter) for letter in LETTERS]
    model.W_E.normal_(std=0.03, generator=generator)
    model.W_E[token_ids] = torch.nn.functional.pad(features, (0, 28))
    model.W_E[token_ids[31:], 4] = 0.1
    model.W_U[:4, token_ids[:31]] = 5 * features[:31].T
    attention = model.blocks[0].attn  # Weak attention makes activations depend on the prefix.
    getattr(attention, "_W_V", attention.W_V).normal_(std=0.02, generator=generator)
    attention.W_O.normal_(std=0.02, generator=generator)
    return model


def test_fourier_study_steers_with_detected_periods(clock_model):
    study = tc.studies.fourier_study(clock_model, TASK, layers=[1 - N_LAYERS])
    assert (study.reading_layer, study.layer) == (1, 1)
    assert study.periods == PERIODS
    assert study.table["top1"][0] > 0.95
    assert study.table["shift"][0] < 2


def test_fourier_study_drops_unreadable_periods(clock_model, tmp_path):
    study = tc.studies.fourier_study(clock_model, TASK, layers=[1], periods=[2, *PERIODS])
    assert study.periods == PERIODS
    assert "Periods 2 are not decodable" in study.summary()
    unsteered = tc.studies.fourier_study(clock_model, TASK, layers=[1], periods=[2, 7, 50])
    assert unsteered.steering is None
    assert "Nothing was steered" in tc.report.write(unsteered, tmp_path).read_text("utf-8")
    with pytest.raises(ValueError, match="has no transfer"):
        unsteered.transfer_finding()


@pytest.mark.parametrize("variable", ["answer", "start"])
def test_find_neurons_reports_period_of_subspace_variable(model, variable):
    model = build_letter_reader(model)
    letter_task = build_letter_task()
    starts = letter_task.table["total"]
    offsets = starts.index // 20 % 2 * 5
    totals = starts + offsets if variable == "start" else starts
    table = letter_task.table.assign(start=starts, offset=offsets, total=totals)
    task = tc.Task(table, cycle=letter_task.cycle)
    subspace = tc.find_subspace(model, task, layer=1, rank=2, steps=40, variable=variable)
    neurons = tc.find_neurons(model, subspace, threshold=0.9)
    assert neurons.table["neuron"].tolist() == NEURONS
    assert neurons.table["period"].tolist() == [5] * 5
    assert neurons.tuning.index.name == ("total" if variable == "answer" else "start")
    probe = tc.FourierProbe([5, 10, 20]).fit(subspace.activations, subspace.train.table["start"])
    periods = tc.find_neurons(model, subspace, threshold=0.9, probe=probe).table["period"]
    assert set(periods.dropna()) <= {5}
