"""Jobs that are sharded across processes, and models with offloaded layers."""

import json
import os
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.engine.failing_script import SCENARIOS
from tests.engine.sharing_script import COMMAND_TABLES, TASK
from tests.model_factories import (
    TL_VERSION,
    assert_close,
    build_tiny_model,
    build_tiny_tokenizer,
    build_tiny_transformer,
)
from tl_cyclic.cli import app
from tl_cyclic.models import get_mlp_output_weights, load_model


def launch_two_processes(script_name, *arguments):
    """Run a script of this directory on two ranks, and assert that it succeeds."""
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as server:  # concurrent tests need distinct ports
        port = server.getsockname()[1]
    script = ["-m", f"tests.engine.{script_name}", *arguments]
    command = [sys.executable, *launcher.split(), f"--master-port={port}", *script]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # two processes cannot share one GPU
    with subprocess.Popen(command, env=environment) as process:
        try:
            assert process.wait(timeout=240) == 0
        finally:
            process.terminate()  # unlike SIGKILL, this lets the launcher stop its workers


@pytest.mark.slow
def test_record_and_commands_raise_the_error_of_one_rank_on_both(model_directory, tmp_path):
    launch_two_processes("failing_script", model_directory, tmp_path)
    for rank in (0, 1):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        for name, (call, _, _, error_type) in SCENARIOS.items():
            assert f"failure in {name}" in outcomes[name]
            assert call == "command" or error_type.__name__ in outcomes[name]
        assert outcomes["retry"] is None


@pytest.mark.slow
def test_record_and_commands_shard_work_and_match_a_single_process(model_directory, tmp_path):
    launch_two_processes("sharing_script", model_directory, tmp_path)
    expected = tc.record(build_tiny_model("llama"), TASK, 2)[2]
    results = [tc.load(tmp_path / f"{rank}.safetensors") for rank in (0, 1)]
    assert results[0]["prompt_count"] + results[1]["prompt_count"] == len(TASK)
    for rank, result in enumerate(results):
        assert result["prompt_count"] > len(TASK) / 3
        assert_close(result["same_job"][2], expected)
        assert_close(result["on_disk"][2], expected)
        assert_close(result["rank_prompts"][2], expected[rank::2])
    assert_close(results[0]["unshared"][2], expected)
    assert_close(results[0]["rank_weights"][2], expected)
    assert (results[1]["rank_weights"][2] - expected).norm(dim=1).min() > 0.1
    for command, table_name in COMMAND_TABLES.items():
        options = ["--model", str(model_directory), "--out", str(tmp_path / "single")]
        assert CliRunner().invoke(app, [*command.split(), *options]).exit_code == 0
        actual_table = pd.read_csv(tmp_path / command.split()[0] / table_name)
        assert_frame_equal(actual_table, pd.read_csv(tmp_path / "single" / table_name), atol=1e-4)


@pytest.mark.skipif(TL_VERSION < (4,), reason="earlier versions refuse to offload")
@pytest.mark.parametrize("embedding_device", ["cpu", "disk"])
def test_record_and_intervene_support_offloaded_layers(tmp_path, embedding_device):
    from transformer_lens.model_bridge import TransformerBridge

    build_tiny_transformer("llama").save_pretrained(tmp_path)
    build_tiny_tokenizer().save_pretrained(tmp_path)
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], embedding_device)
    device_map |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    device_map["model.rotary_emb"] = "cpu"
    offloaded = TransformerBridge.boot_transformers(
        str(tmp_path), device_map=device_map, offload_folder=str(tmp_path / "offload")
    )
    in_memory = load_model(str(tmp_path), device="cpu")
    assert any(parameter.is_meta for parameter in offloaded.original_model.parameters())
    for site in ("neurons", "resid_post"):
        actual = tc.record(offloaded, TASK, site=site)
        expected = tc.record(in_memory, TASK, site=site)
        assert_close(torch.stack(list(actual.values())), torch.stack(list(expected.values())))
    assert not expected.source.describe_differences(actual.source)

    edit = tc.FourierEdit(tc.FourierProbe(alphas=[1e-3]).fit(actual[1], TASK.table["total"]), by=1)
    assert_close(*(tc.intervene(model, TASK, edit, layer=1) for model in (offloaded, in_memory)))
    with offloaded.hooks(tc.edit_hooks(offloaded, edit, 1)), torch.no_grad():
        log_probs = offloaded(in_memory.to_tokens(TASK.prompts[0]))[0, -1].log_softmax(-1)
    assert_close(log_probs, tc.intervene(in_memory, TASK.prompts[0], edit, layer=1)[0, 0])
    assert_close(get_mlp_output_weights(offloaded, 1), get_mlp_output_weights(in_memory, 1))
