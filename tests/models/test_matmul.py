"""Matrix multiplications through oneDNN or float32 match torch's, alone and in model runs."""

import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
    parametrize_models,
)
from tl_cyclic.models import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
CALLS = {
    "linear": lambda inputs, weight, bias: torch.nn.functional.linear(
        inputs, weight.T.contiguous(), bias
    ),
    "addmm": lambda inputs, weight, bias: torch.addmm(bias, inputs[0], weight),
    "a slice": lambda inputs, weight, bias: inputs @ weight[:, :300],
    "a scaled addmm": lambda inputs, weight, bias: torch.addmm(bias, inputs[0], weight, alpha=2),
}


@pytest.fixture
def onednn_calls(monkeypatch):
    """Enable oneDNN on any CPU, and return a list with one entry for each of its calls."""
    calls = []
    linear = matmul.OneDNNMatmulMode.apply_linear
    monkeypatch.setattr(matmul, "should_use_onednn", lambda: True)
    monkeypatch.setattr(
        matmul.OneDNNMatmulMode, "apply_linear", lambda *args: calls.append(1) or linear(*args)
    )
    return calls


@pytest.mark.parametrize("call", CALLS)
def test_onednn_matmul_mode_matches_values_and_gradients(call, onednn_calls):
    torch.manual_seed(0)
    inputs = torch.randn(2, 5, 512, requires_grad=True)
    weight = torch.randn(512, 600)
    bias = torch.randn(600)
    expected = CALLS[call](inputs, weight, bias)
    with matmul.OneDNNMatmulMode():
        actual = CALLS[call](inputs, weight, bias)
    assert bool(onednn_calls) == (call != "a scaled addmm")
    assert_close(actual, expected, 1e-5)
    assert_close(
        *(
            torch.autograd.grad(output.square().sum(), inputs)[0][0]
            for output in (actual, expected)
        ),
        1e-5,
    )


@parametrize_models("llama", "gpt2", "granitemoe")
def test_record_and_intervene_use_onednn_only_for_wide_models(model, onednn_calls):
    prompts = ["one two", "one too", "a"]
    tc.record(model, prompts)
    assert not onednn_calls
    wide = build_tiny_model(model.family, width=512)
    expected = torch.stack([compute_reference_activation(wide, prompt, 1) for prompt in prompts])
    assert not onednn_calls
    assert_close(tc.record(wide, prompts, 1)[1], expected, 1e-3)
    edits = [(torch.neg, 2, "resid_post", -1)]
    expected = torch.cat([compute_reference_log_probs(wide, prompt, edits) for prompt in prompts])
    assert_close(tc.intervene(wide, prompts, torch.neg, layer=2)[0], expected, 1e-3)
    assert onednn_calls or model.family.startswith(
        "hooked"
    )  # its matrices are below the size threshold


def test_onednn_matmul_mode_propagates_weight_gradients(onednn_calls):
    weights = torch.randn(512, 512, requires_grad=True)
    with torch.no_grad(), matmul.OneDNNMatmulMode(), torch.enable_grad():
        (torch.ones(2, 512) @ weights).sum().backward()
    assert torch.equal(weights.grad, torch.full((512, 512), 2.0))


HALF_CALLS = CALLS | {
    "one row": lambda inputs, weight, bias: torch.nn.functional.linear(
        inputs[0, :1], weight.T.contiguous(), bias
    ),
    "batched": lambda inputs, weight, bias: inputs @ inputs.mT,
    "einsum": lambda inputs, weight, bias: torch.einsum("bpd,dn->bpn", inputs, weight),
    "attention": lambda inputs, weight, bias: torch.nn.functional.scaled_dot_product_attention(
        inputs / 8, inputs / 8, inputs, attn_mask=torch.ones(5, 5, dtype=torch.bool).tril()
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("call", HALF_CALLS)
def test_upcast_matmul_mode_matches_float64_within_rounding(call, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_UPCAST_BLOCK_WIDTH", 250)  # three blocks, the last partial
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(dtype) for shape in [(2, 5, 512), (512, 600), 600]]
    exact_operands = [operand.double() for operand in operands]
    inputs = operands[0].requires_grad_()
    exact_inputs = exact_operands[0].requires_grad_()
    with matmul.UpcastMatmulMode(dtype):
        actual = HALF_CALLS[call](*operands)
    expected = HALF_CALLS[call](*exact_operands)
    assert actual.dtype == dtype
    (gradient,) = torch.autograd.grad(actual.sum(), inputs)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), exact_inputs)
    for value, exact in [(actual, expected), (gradient, expected_gradient)]:
        assert (value - exact).norm() < torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    ("capabilities", "dtype", "expected"),
    [
        ({"avx2": True, "avx512_bf16": False}, torch.bfloat16, True),
        ({"avx512_bf16": True}, torch.bfloat16, False),
        ({"avx512_bf16": True}, torch.float16, True),
        ({"amx_fp16": True}, torch.float16, False),
        ({}, torch.float32, False),
    ],
)
def test_should_upcast_only_without_native_instructions(capabilities, dtype, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert matmul.should_upcast(dtype) == expected


@parametrize_models("llama", "gpt2")
def test_record_upcasts_half_precision_without_adding_error(model, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    calls = []
    linear = matmul.UpcastMatmulMode.apply_linear
    monkeypatch.setattr(
        matmul.UpcastMatmulMode, "apply_linear", lambda *args: calls.append(1) or linear(*args)
    )
    prompts = ["one two", "one too", "a three"]
    wide = build_tiny_model(model.family, width=256)

    def compute_reference():
        return torch.stack([compute_reference_activation(wide, prompt, 1) for prompt in prompts])

    expected = compute_reference()
    wide.to(torch.bfloat16)
    default_error = (compute_reference() - expected).norm()
    assert not calls
    assert (tc.record(wide, prompts, 1)[1] - expected).norm() < 1.5 * default_error
    assert calls
