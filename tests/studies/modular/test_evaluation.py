"""Tests of the batched statistics of one model on an operand grid."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import tl_cyclic as tc
from tests.toy_models import CONFIG, MODULUS, TASK, build_pizza_model
from tl_cyclic.engine import Job
from tl_cyclic.studies.modular.evaluation import Evaluation
from tl_cyclic.studies.modular.grid import OperandGrid


def limit_memory(monkeypatch, element_count):
    for name in (
        "grid.CHUNK_ELEMENTS",
        "evaluation.MAX_CACHED_LOGITS",
        "evaluation.MAX_BUFFERED_ACTIVATIONS",
    ):
        monkeypatch.setattr(f"tl_cyclic.studies.modular.{name}", element_count)
    monkeypatch.setattr("tl_cyclic.engine.batched_runner.LAST_TOKEN_BATCH_SIZE", 500)


def test_modular_study_results_do_not_depend_on_chunk_sizes(monkeypatch):
    model = build_pizza_model()
    checkpoint = tc.lens.toy_model(CONFIG | {"seed": 0}).state_dict()
    options = {"train": TASK.split(0.5)[0], "checkpoints": [checkpoint]}
    expected = tc.studies.modular_study(model, TASK, **options)
    limit_memory(monkeypatch, 20 * MODULUS * MODULUS)
    actual = tc.studies.modular_study(model, TASK, **options)
    assert actual.frequencies == expected.frequencies != []
    assert actual.measures == pytest.approx(expected.measures, rel=1e-5)
    for name in ("table", "neurons", "progress"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), atol=1e-6)


def test_evaluation_matches_least_squares_for_unequal_answer_counts(monkeypatch):
    task = tc.tasks.modular_arithmetic(
        MODULUS, lambda a, b: a * a + b * b if a else None, equals=MODULUS
    )
    model = tc.lens.toy_model(CONFIG | {"n_layers": 2, "initializer_range": 0.5, "seed": 0})
    expected_neurons = Evaluation(Job.from_prompts(model, task), OperandGrid(task)).neurons
    limit_memory(monkeypatch, 20 * len(task))
    evaluation = Evaluation(Job.from_prompts(model, task), OperandGrid(task))
    pd.testing.assert_frame_equal(evaluation.neurons, expected_neurons, atol=1e-5)

    with torch.no_grad():
        logits = model(torch.tensor(task.prompts))[:, -1].double().numpy()
    answers = task.answer_indices
    angles = 2 * np.pi * 3 * answers / MODULUS
    basis = np.column_stack([np.cos(angles), np.sin(angles)])

    def project(rows, design):
        design = design - design.mean(axis=0)
        return design @ np.linalg.lstsq(design, rows, rcond=1e-9)[0]

    centered = logits - logits.mean(axis=1, keepdims=True)
    explained = np.square(project(centered, np.eye(MODULUS)[answers])).sum()
    power = np.square(project(centered, basis)).sum() / explained
    assert evaluation.logit_power[2] == pytest.approx(power, rel=1e-4)
    projection = project(logits, basis)
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(rows), torch.tensor(answers)).item()
        for rows in (projection + logits.mean(axis=0), logits - projection)
    ]
    assert evaluation.ablate_harmonics([[3]])[0][:2] == pytest.approx(losses, rel=1e-5)


def test_evaluation_holds_no_array_of_all_logits_or_neurons(monkeypatch):
    modulus = 101
    task = tc.tasks.modular_addition(modulus)
    model = tc.lens.toy_model(CONFIG | dict.fromkeys(["d_vocab", "d_vocab_out", "d_mlp"], modulus))
    job = Job.from_prompts(model, task)
    grid = OperandGrid(task)
    Evaluation(job, grid)  # fills the caches of the job and the grid
    limit_memory(monkeypatch, modulus**3 // 8)
    tracemalloc.start()  # it traces NumPy's allocations, but not torch's
    try:
        evaluation = Evaluation(job, grid)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * modulus**3
    assert not evaluation._cached_logits
