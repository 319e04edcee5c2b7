"""Packed runs past an attention window or chunk, and the parity check that covers them."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    CONTEXT_LENGTH,
    PACKED_FAMILIES,
    TL_VERSION,
    WINDOW,
    assert_close,
    build_tiny_model,
    build_tiny_transformer,
    wrap_in_bridge,
)
from tl_cyclic.engine import Job, parity_check, scheduler
from tl_cyclic.engine.budget import TokenBudget
from tl_cyclic.models import architectures

SHORT_WINDOW = 6  # below the length up to which the tiny Phi-3 is packed
LAYER_TYPES = ["full_attention", "sliding_attention"] * 2
WINDOW_OPTIONS = {
    "window": {"sliding_window": SHORT_WINDOW},
    "window and layer types": {"sliding_window": SHORT_WINDOW, "layer_types": LAYER_TYPES},
}


def make_prompts(*lengths):
    token_ids = np.random.default_rng(0).integers(1, 250, max(lengths)).tolist()
    return [token_ids[:length] for length in lengths]


def get_packed_indices(model, prompts):
    job = Job.from_prompts(model, prompts)
    chunks = scheduler.schedule_batches(job, TokenBudget.from_job(job))
    return sorted(index for is_packed, indices in chunks if is_packed for index in indices)


@torch.no_grad()
def assert_equals_transformers(family, prompts, **options):
    """Compare a prefill and a resumed run with transformers, and return the bridge."""
    module = build_tiny_transformer(family, **options).eval()
    logits = [module(torch.tensor([prompt]), use_cache=False).logits[0, -1] for prompt in prompts]
    model = wrap_in_bridge(module).eval()
    identity = tc.Intervention(torch.clone, 0, position=0)
    for actual in tc.intervene(model, prompts, [None, identity]):
        assert_close(actual, torch.stack(logits).log_softmax(-1))
    return model


@pytest.fixture
def checked_lengths(monkeypatch):
    """Return a list that receives the sequence length of each parity check."""
    lengths = []
    check = parity_check.check_logit_parity

    def record_length(model, length):
        lengths.append(length)
        return check(model, length)

    monkeypatch.setattr(parity_check, "check_logit_parity", record_length)
    return lengths


@pytest.mark.parametrize("config_name", WINDOW_OPTIONS)
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_intervene_matches_transformers_past_the_window(family, config_name, monkeypatch):
    # A fallback to plain batches would hide a wrong mask.
    monkeypatch.setattr(parity_check, "check_logit_parity", lambda *_: True)
    options = WINDOW_OPTIONS[config_name]
    if family.startswith(("qwen", "smollm")):
        options = options | {"use_sliding_window": True, "max_window_layers": 2}
    prompts = make_prompts(SHORT_WINDOW + 1, 20)
    model = assert_equals_transformers(family, prompts, **options)
    assert get_packed_indices(model, prompts) == [0, 1]


def test_parity_check_is_long_only_for_jobs_past_the_window(checked_lengths):
    model = build_tiny_model("mistral")
    tc.record(model, make_prompts(WINDOW), 1)
    assert checked_lengths == [5]
    for length in (WINDOW + 1, WINDOW + 2, CONTEXT_LENGTH - 1, CONTEXT_LENGTH):
        assert get_packed_indices(model, make_prompts(length)) == [0]
    assert checked_lengths == [5, WINDOW + WINDOW // 8, 2 * WINDOW]


def test_parity_check_counts_answer_tokens(checked_lengths):
    tc.intervene(build_tiny_model("mistral"), "x" * (WINDOW - 2), None, answers=["abcd", "e"])
    assert max(checked_lengths) > WINDOW


@pytest.mark.skipif(TL_VERSION < (4,), reason="needs the Llama 4 bridge")
def test_parity_check_limits_packing_to_an_attention_chunk(monkeypatch):
    monkeypatch.setattr(
        architectures,
        "PACKABLE_ARCHITECTURES",
        architectures.PACKABLE_ARCHITECTURES | {"llama4_text"},
    )
    options = {"attention_chunk_size": 16, "head_dim": 8, "intermediate_size_mlp": 48}
    prompts = make_prompts(16, 17, 40)
    with pytest.warns(parity_check.PlainBatchesWarning, match="only up to 16 tokens"):
        model = assert_equals_transformers("llama4_text", prompts, num_local_experts=2, **options)
    assert get_packed_indices(model, prompts) == [0]


OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("MPS backend out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    MemoryError(),
]


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=repr)
def test_parity_check_does_not_cache_an_out_of_memory_error(error, monkeypatch, checked_lengths):
    def raise_error(*_):
        raise error

    model = build_tiny_model("mistral")
    with monkeypatch.context() as patch:
        patch.setattr(parity_check, "BatchedRunner", raise_error)
        with pytest.raises(type(error)):
            tc.record(model, make_prompts(8), 1)
    assert get_packed_indices(model, make_prompts(8)) == [0]

    with monkeypatch.context() as patch:
        patch.setattr(parity_check, "BatchedRunner", raise_error)
        with pytest.warns(UserWarning, match="ran out of memory"):
            assert get_packed_indices(model, make_prompts(CONTEXT_LENGTH)) == [0]
    assert get_packed_indices(model, make_prompts(CONTEXT_LENGTH)) == [0]
    assert checked_lengths == [5, 5, 2 * WINDOW, 2 * WINDOW]
