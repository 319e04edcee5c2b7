"""Hooks and studies under generation modes, compilation, torch modes, threads and interrupts."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

import tl_cyclic as tc
from tests.handcrafted_models import (
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.hooks.test_user_hooks import OFFSET, PROBE, PROMPTS, add_offset, pad_prompts
from tests.model_factories import (
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
    parametrize_bridges,
)

REPETITIVE_PROMPTS = ["abcdabcdabcdab", "xyzxyzxy"]


def generate_tokens(model, prompts, hooks, **options):
    """Generate six tokens with transformers' `generate`, by default greedily."""
    options = {"do_sample": False, "stop_at_eos": False, "return_type": "tokens", **options}
    if torch.is_tensor(prompts):
        options["attention_mask"] = torch.ones_like(prompts)  # otherwise BOS counts as padding
    with model.hooks(fwd_hooks=hooks):
        return model.hf_generate(prompts, max_new_tokens=6, **options)


@parametrize_bridges("gpt2", "llama")
@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "another"},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"use_cache": False, "use_past_kv_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("generated", [False, True])
def test_edit_hooks_steer_identically_in_each_greedy_decoding_mode(model, options, generated):
    if "assistant_model" in options:
        options = {"assistant_model": build_tiny_model(model.family).original_model}
    token_ids = model.to_tokens(REPETITIVE_PROMPTS[0])
    recorder = tc.Recorder(model, 1)
    hooks = tc.edit_hooks(model, add_offset, 1, generated=generated)
    expected = generate_tokens(model, token_ids, hooks)
    assert not torch.equal(expected, generate_tokens(model, token_ids, []))
    assert torch.equal(
        generate_tokens(model, token_ids, [*hooks, *recorder.hooks], **options), expected
    )
    assert_close(
        recorder.activations[1][0],
        add_offset(compute_reference_activation(model, REPETITIVE_PROMPTS[0], 1)),
    )


@parametrize_bridges("llama")
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"num_return_sequences": 3, "do_sample": True}], ids=str
)
def test_edit_hooks_map_beams_and_samples_to_their_prompts(model, options):
    recorder = tc.Recorder(model, 1)
    edit = tc.FourierEdit(PROBE, to=[3, 8])
    generate_tokens(
        model, REPETITIVE_PROMPTS, [*tc.edit_hooks(model, edit, 1), *recorder.hooks], **options
    )
    token_ids = model.tokenizer(REPETITIVE_PROMPTS)["input_ids"]
    assert_close(recorder.activations[1], edit(tc.record(model, token_ids, 1)[1]))


@parametrize_bridges("llama")
def test_recorder_supports_sampling_and_rejects_untrackable_decoding_modes(model):
    token_ids = model.to_tokens("abcab")
    recorder = tc.Recorder(model, 2, generated=True)
    sequences = generate_tokens(
        model, token_ids, recorder.hooks, num_return_sequences=3, do_sample=True
    )
    expected = tc.record(model, sequences.tolist(), 2, position="all")[2][
        :, token_ids.shape[1] - 1 : -1
    ]
    assert_close(recorder.activations[2], expected)
    for options, message in [
        ({"num_beams": 2}, "In beam search"),
        ({"prompt_lookup_num_tokens": 2}, "In assisted generation"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate_tokens(model, token_ids, recorder.hooks, **options)


def build_reference_hooks(name, positions):
    """Return a hook list that adds `OFFSET` at one position of each row."""

    def hook(activation, hook):
        activation = activation.clone()
        activation[range(len(positions)), positions] += OFFSET.to(activation)
        return activation

    return [(name, hook)]


@pytest.mark.slow
@torch.no_grad()
def test_edit_hooks_and_recorder_support_a_compiled_model(model):
    model = build_tiny_model(model.family)
    compiled = torch.compile(model, backend="eager")
    tokens, mask = pad_prompts(model, "right")
    with model.hooks(fwd_hooks=build_reference_hooks("blocks.1.hook_resid_post", [2, 6])):
        expected = model(tokens, attention_mask=mask)
    recorder = tc.Recorder(compiled, 0)
    with model.hooks(fwd_hooks=[*tc.edit_hooks(model, add_offset, 1), *recorder.hooks]):
        assert_close(compiled(tokens, attention_mask=mask), expected)
        assert_close(compiled(PROMPTS)[0, :3], expected[0, :3])
    assert_close(recorder.activations[0], tc.record(compiled, PROMPTS, 0)[0])
    torch.compiler.reset()


@parametrize_bridges("llama")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_edit_hooks_preserve_gradients_under_checkpointing(model, use_reentrant):
    model = build_tiny_model(model.family)
    name = "blocks.1.hook_attn_out"
    model.original_model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.original_model.train()
    edit_hooks = tc.edit_hooks(model, add_offset, 1, site="attn_out")
    recorder = tc.Recorder(model, 1, site="attn_out")

    def compute_gradient(batches):
        model.zero_grad()
        for hooks, sides in batches:
            with model.hooks(fwd_hooks=hooks):
                loss = 0
                for side in sides:
                    tokens, mask = pad_prompts(model, side)
                    loss += model(tokens, attention_mask=mask)[mask > 0].square().sum()
                loss.backward()
        return model.W_E.grad.flatten().clone()

    expected = compute_gradient(
        [
            (build_reference_hooks(name, [2, 6]), ["right"]),
            (build_reference_hooks(name, [6, 6]), ["left"]),
        ]
    )
    assert_close(compute_gradient([([*edit_hooks, *recorder.hooks], ["right", "left"])]), expected)
    assert recorder.activations[1].shape == (2, 32)


@contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference": torch.inference_mode,
    "float64": lambda: use_default_dtype(torch.float64),
    # Tensors created without a device then have no data, and cannot be mixed with the model's.
    "another default device": lambda: torch.device("meta"),
}


def run_studies(reader, mover):
    """Run each study on the handcrafted models, and return its main statistics."""
    task = build_letter_task()
    pairs = tc.minimal_pairs([f"{digit}" + 131 * "a" for digit in range(3)], tc.strip_digits)
    subspace = tc.find_subspace(reader, task, layer=1, rank=2, steps=20, max_prompts=100)
    train = task.split(by="total")[0]
    probe = tc.FourierProbe([5]).fit(tc.record(reader, train, 2)[2], train.table["total"])
    steering = tc.steering_matrix(reader, task.sample(10), probe, layer=2, held_out_only=False)
    walk = tc.walk(reader, task, layer=2, steps=3, max_prompts=5)
    generation = tc.steer_text(reader, "a", torch.neg, gate=task.cycle, layer=2, max_new_tokens=1)
    attribution = tc.attribute(mover, build_moved_letter_task().sample(60), confirm=2)
    return [
        *attribution.effects["ablated"][:1],
        attribution.tokens["share"][0],
        tc.find_neurons(reader, subspace).curve["accuracy"][0],
        tc.accuracy(reader, task).overall,
        subspace.accuracy,
        *tc.find_neurons(reader, subspace, threshold=0.9).ablations["accuracy"][:2],
        steering.table["top1"][0],
        walk.table["end"][0],
        len(generation.table),
        tc.compare_pairs(reader, pairs, tc.Neurons(1)).counts.firings.sum(),
    ]


@cache
def run_baseline_studies(model):
    """Return the handcrafted models, and their statistics in torch's default mode."""
    reader = build_letter_reader(model)
    mover = build_letter_mover(model)
    return reader, mover, run_studies(reader, mover)


@pytest.mark.parametrize("mode", MODES)
def test_studies_match_in_each_torch_mode(model, mode):
    reader, mover, expected = run_baseline_studies(model)
    with MODES[mode]():
        assert_allclose(run_studies(reader, mover), expected, atol=0.11)


def test_intervene_keeps_edit_precision_under_autocast(model):
    captured = []
    edit = tc.FourierEdit(PROBE, to=3)
    capture = tc.Intervention(lambda rows: captured.append(rows) or rows, 1)
    with torch.autocast("cpu", torch.bfloat16):
        tc.intervene(model, "ab", capture + tc.Intervention(edit, 1) + capture)
    assert_close(captured[1], edit(captured[0]), 1e-5)


def test_intervene_hooks_do_not_affect_other_threads(model):
    expected = compute_reference_log_probs(model, "xyz")
    captured = []
    tokens = model.to_tokens("xyz")

    def run_in_thread(rows):
        with ThreadPoolExecutor() as pool:
            captured.append(pool.submit(model, tokens).result()[:, -1].log_softmax(-1))
        return -rows

    tc.intervene(model, PROMPTS, run_in_thread, layer=1)
    assert_close(captured[0], expected)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_record_leaks_no_hooks_when_interrupted(model):
    """Use a subprocess, because the interrupts can leave other libraries' locks held."""
    script = [sys.executable, "-m", "tests.engine.interrupting_script", model.family]
    result = subprocess.run(script, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert result.stdout.split()[-1] == b"0"


def test_recorder_rejects_a_forward_without_attention_mask(model, monkeypatch):
    model_class = type(getattr(model, "original_model", model))
    forward = model_class.forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    names = tuple(name.replace("attention_mask", "mask") for name in forward.__code__.co_varnames)
    monkeypatch.setattr(forward, "__code__", forward.__code__.replace(co_varnames=names))
    with pytest.raises(RuntimeError, match="has no `attention_mask`"):
        model.run_with_hooks("ab", fwd_hooks=tc.Recorder(model, 1).hooks)
