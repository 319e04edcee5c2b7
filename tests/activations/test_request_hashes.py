"""Reuse of stored activations, and the hash of the model state that decides it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    TL_VERSION,
    WIDTH,
    assert_close,
    build_tiny_model,
    is_bridge,
    parametrize_models,
)
from tl_cyclic.activations import disk_recording
from tl_cyclic.activations.request_hashes import hash_model_state
from tl_cyclic.engine import Job

# Each prompt has a distinct last token.
PROMPTS = [[1, token] for token in range(100, 140)]
LAST_INDEX = len(PROMPTS) - 1


@pytest.fixture(autouse=True)
def disable_spot_check(monkeypatch):
    """Keep the sample from finding a difference by chance."""
    monkeypatch.setattr(disk_recording, "_SPOT_CHECK_SIZE", 0)


def hash_state(model):
    return hash_model_state(Job.from_prompts(model, PROMPTS).with_recording(1))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def mark_last_prompt_missing(directory):
    np.load(directory / "done.npy", mmap_mode="r+")[LAST_INDEX] = False


def build_hooks(model, kind, prompt_index):
    """Return hooks that change the activations of one prompt."""
    if kind == "built_in":
        X = np.random.default_rng(0).normal(size=(70, 32))
        probe = tc.FourierProbe([7], alphas=[1.0]).fit(10 * X, np.arange(70))
        edit = tc.FourierEdit(probe, by=np.eye(len(PROMPTS))[prompt_index])
        return tc.edit_hooks(model, edit, 0)
    embedding = model.W_E[PROMPTS[prompt_index][-1]].detach()

    def double_embedding(rows, hook=None):
        return rows * (1 + (rows == embedding).all(dim=-1, keepdim=True))

    if kind == "function":
        return tc.edit_hooks(model, double_embedding, 0, site="resid_pre")
    return [("blocks.0.hook_resid_pre", double_embedding)]


@pytest.mark.parametrize("kind", ["built_in", "function", "third_party"])
@pytest.mark.parametrize("is_partial", [False, True])
def test_record_rejects_edit_that_differs_on_one_prompt(model, kind, is_partial, tmp_path):
    def record(prompt_index, directory):
        with model.hooks(build_hooks(model, kind, prompt_index)):
            return tc.record(model, PROMPTS, 1, folder=directory)[1]

    record(3, tmp_path)
    if is_partial:
        mark_last_prompt_missing(tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match="weights or hooks differ"):
        record(4, tmp_path)
    assert read_files(tmp_path) == before
    assert_close(record(3, tmp_path), record(3, None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_record_rejects_weights_that_differ_for_one_prompt(model, dtype, tmp_path):
    model = build_tiny_model(model.family).to(dtype)
    tc.record(model, PROMPTS, 1, folder=tmp_path)
    model.W_E.data[PROMPTS[5][-1]] *= -1
    with pytest.raises(ValueError, match="weights or hooks differ"):
        tc.record(model, PROMPTS, 1, folder=tmp_path)


def test_record_forgets_model_state_that_did_not_write_every_row(model, tmp_path):
    tuned = build_tiny_model(model.family)
    tuned.W_E.data[PROMPTS[LAST_INDEX][-1]] *= -1
    tc.record(model, PROMPTS, 1, folder=tmp_path)
    mark_last_prompt_missing(tmp_path)
    actual = tc.record(tuned, PROMPTS, 1, folder=tmp_path)[1]
    assert_close(actual, tc.record(tuned, PROMPTS, 1)[1])
    with pytest.raises(ValueError, match="weights or hooks differ"):
        tc.record(model, PROMPTS, 1, folder=tmp_path)


def test_record_serves_concurrent_calls_with_one_request(model, tmp_path):
    expected = tc.record(model, PROMPTS, 1)[1]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(tc.record, model, PROMPTS, 1, folder=tmp_path) for _ in range(4)]
    for future in futures:
        assert_close(future.result()[1], expected)


@parametrize_models("gpt2", "llama", "mixtral", "native rotary")
def test_hash_model_state_survives_reload_and_forward_pass(model):
    reloaded = build_tiny_model(model.family)
    expected = hash_state(reloaded)
    assert expected is not None
    tc.record(reloaded, PROMPTS)
    assert hash_state(reloaded) == hash_state(build_tiny_model(model.family)) == expected


@parametrize_models("gpt2", "llama", "mixtral", "native rotary")
def test_hash_model_state_ignores_scratch_state_of_model_calls(model):
    model = build_tiny_model(model.family)
    expected = hash_state(model)
    tokens = torch.tensor(PROMPTS[:2])
    hooks = [("blocks.0.hook_resid_post", lambda activation, hook: activation)]
    calls = {
        "run_with_cache": lambda: model.run_with_cache(tokens),
        "run_with_hooks": lambda: model.run_with_hooks(tokens, fwd_hooks=hooks),
        "stop_at_layer": lambda: model.run_with_cache(tokens, stop_at_layer=1),
        "generate": lambda: model.generate(tokens, max_new_tokens=2, verbose=False),
        "backward": lambda: model(tokens, return_type="loss").backward(),
    }
    if TL_VERSION >= (4,) or not is_bridge(model):
        calls["start_at_layer"] = lambda: model(torch.ones(2, 2, WIDTH), start_at_layer=1)
    assert expected is not None
    for name, call in calls.items():
        call()
        assert hash_state(model) == expected, name


def test_hash_model_state_covers_private_settings(model):
    model = build_tiny_model(model.family)
    states = {hash_state(model)}
    for value in (True, 0, 1):
        model.blocks[0]._setting = value
        states.add(hash_state(model))
    assert len(states - {None}) == 4


@pytest.mark.parametrize("method", ["project", "rotate"])
def test_hash_model_state_identifies_manifold_edit_after_it_runs(model, method):
    rows = tc.record(model, PROMPTS, 0)[0]
    manifold = tc.CyclicManifold(period=5).fit(rows, np.arange(len(rows)) % 5)
    states = []
    for offset in (1, 1, 2):
        edit = tc.ManifoldEdit(manifold, by=offset, method=method)
        with model.hooks(tc.edit_hooks(model, edit, 0)):
            states.append(hash_state(model))
            tc.record(model, PROMPTS, 1)
            assert hash_state(model) == states[-1]
    assert None not in states
    assert states[0] == states[1] != states[2]


def test_hash_model_state_covers_lazily_loaded_decoder(model, tmp_path):
    states = set()
    for scale in (1, 2):
        encoder = {"W_enc_0": torch.eye(8, WIDTH), "b_enc_0": torch.zeros(8)}
        save_file(encoder, tmp_path / "W_enc_0.safetensors")
        decoder = {"W_dec_0": scale * torch.ones(8, N_LAYERS, WIDTH)}
        save_file(decoder, tmp_path / "W_dec_0.safetensors")
        transcoder = tc.edits.CrossLayerTranscoder(str(tmp_path), 0)
        edit = tc.Intervention(tc.edits.Swap(None, torch.zeros(8)), 0, site=transcoder)
        with model.hooks(tc.edit_hooks(model, edit)):
            states.add(hash_state(model))
    assert len(states - {None}) == 2


@parametrize_models("gpt2", "llama")
def test_hash_model_state_covers_every_weight_that_affects_recording(model):
    model = build_tiny_model(model.family)
    job = Job.from_prompts(model, PROMPTS[:1]).with_recording(0)
    original_state = hash_model_state(job)
    original_rows = tc.record(model, PROMPTS[:1], 0)[0]
    for name, parameter in model.named_parameters():
        if "blocks.2" in name or "blocks.3" in name:
            continue
        original_values = parameter.data.clone()
        parameter.data.mul_(2).add_(1)
        if not torch.equal(tc.record(model, PROMPTS[:1], 0)[0], original_rows):
            assert hash_model_state(job) != original_state, name
        parameter.data.copy_(original_values)
    assert hash_model_state(job) == original_state


def test_hash_model_state_identifies_built_in_edit(model):
    states = []
    for prompt_index in (3, 3, 4):
        with model.hooks(build_hooks(model, "built_in", prompt_index)):
            states.append(hash_state(model))
            tc.record(model, PROMPTS, 1)
            assert hash_state(model) == states[-1]
    assert None not in states
    assert states[0] == states[1] != states[2]


def test_hash_model_state_covers_settings_and_patches(model, monkeypatch):
    model = build_tiny_model(model.family)
    original = hash_state(model)
    model.cfg.eps *= 2
    assert hash_state(model) not in (original, None)
    monkeypatch.setattr(torch.nn.functional, "silu", lambda rows: rows)
    assert hash_state(model) is None
