"""Tests of how the modular command reads checkpoint paths and infers the prompt format."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.toy_models import CONFIG, MODULUS, build_pizza_weights
from tl_cyclic.cli import app
from tl_cyclic.studies.modular import infer_addition_task, sort_checkpoints


def build_adder(has_equals, d_vocab, d_vocab_out):
    """Return the config and weights of a model that adds modulo MODULUS, with n_ctx=8."""
    weights = build_pizza_weights()
    weights["pos_embed.W_pos"] = torch.zeros(8, 16)
    weights["embed.W_E"] = weights["embed.W_E"][:d_vocab].clone()
    weights["unembed.W_U"] = torch.nn.functional.pad(
        weights["unembed.W_U"], (0, d_vocab_out - MODULUS)
    )
    # At the position that does not answer, every neuron is off.
    weights["pos_embed.W_pos"][1 if has_equals else 2, 15] = 1
    weights["blocks.0.mlp.W_in"][15] = -100
    return CONFIG | {"n_ctx": 8, "d_vocab": d_vocab, "d_vocab_out": d_vocab_out}, weights


@pytest.mark.parametrize(
    "expected",
    [
        {"step1000": 1000, "init": 0, "step200": 200},
        {"step1000_seed7": 1000, "step200_seed7": 200},
        {"checkpoint-1000/model": 1000, "checkpoint-200/gpt2": 200, "initial": 0},
        {"run/checkpoint-30/weights/model": 30},
        {"run/1000/model": 1000, "run/200/model": 200},
        {"epoch900/p113_20": 20, "epoch900/p113_3": 3},
        {"epoch=2-step=500": 500, "Step2k": 2000, "ckpt_7_v2": 7},
        {"100_acc0.91": 100, "20_lr1e-3_seed4": 20, "model5": 5},
    ],
)
def test_sort_checkpoints_reads_steps_from_paths(expected):
    paths = {Path(f"{name}.safetensors"): step for name, step in expected.items()}
    assert sort_checkpoints(list(paths)) == sorted((step, path) for path, step in paths.items())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["run3/step5", "run3/best"], "best.safetensors has no training step"),
        (["run3/model_seed1"], "model_seed1.safetensors has no training step"),
        (["step1.5k"], "has no training step"),
        (["a/step5", "b/step05"], "step05.safetensors both have step 5"),
    ],
)
def test_sort_checkpoints_rejects_missing_or_repeated_step(names, message):
    with pytest.raises(ValueError, match=message):
        sort_checkpoints([Path(f"{name}.safetensors") for name in names])


@pytest.mark.parametrize("modulus", [None, MODULUS])
@pytest.mark.parametrize(
    ("has_equals", "d_vocab", "d_vocab_out"),
    [
        (False, MODULUS, MODULUS),
        (False, MODULUS + 1, MODULUS),
        (True, MODULUS + 1, MODULUS),
        (True, MODULUS + 1, MODULUS + 1),
    ],
)
def test_infer_addition_task_finds_prompt_format(has_equals, d_vocab, d_vocab_out, modulus):
    model = tc.lens.toy_model(*build_adder(has_equals, d_vocab, d_vocab_out))
    task = infer_addition_task(model, modulus)
    assert (
        task.prompts == tc.tasks.modular_addition(MODULUS, MODULUS if has_equals else None).prompts
    )


def test_infer_addition_task_needs_modulus_for_untrained_model():
    model = tc.lens.toy_model(CONFIG | {"d_vocab": MODULUS, "seed": 0})
    with pytest.raises(ValueError, match=f"--modulus {MODULUS} or --modulus {MODULUS - 1}"):
        infer_addition_task(model)
    assert infer_addition_task(model, MODULUS).prompts[0] == (0, 0)
    assert infer_addition_task(model, MODULUS - 1).prompts[0] == (0, 0, MODULUS - 1)


def test_modular_command_reads_model_without_equals_and_checkpoint_directories(tmp_path):
    config, weights = build_adder(False, MODULUS, MODULUS)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "final.safetensors")
    arguments = ["--weights", tmp_path / "final.safetensors", "--out", tmp_path / "out"]
    for step in (1000, 200):
        path = tmp_path / f"checkpoint-{step}" / "model.safetensors"
        path.parent.mkdir()
        save_file(weights | {"unembed.W_U": weights["unembed.W_U"] * step / 1e5}, path)
        arguments += ["--checkpoint", path]
    result = CliRunner().invoke(app, ["modular", *map(str, arguments)])
    assert result.output.splitlines()[1].split()[:3] == ["accuracy", "solved", "1.00"]
    progress = pd.read_csv(tmp_path / "out" / "progress.csv")
    assert progress["step"].tolist() == [200, 1000]
    assert progress["loss"][0] > progress["loss"][1]
