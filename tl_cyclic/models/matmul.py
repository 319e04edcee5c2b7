"""Route CPU matmuls around the two cases where torch's default kernel is slow.

- torch sends float32 matmuls to MKL, which does not use AVX-512 on AMD processors. Its bundled
  oneDNN does.
- On a processor without half-precision instructions, a half-precision matmul is several times
  slower than converting its operands to float32.

The choice depends only on the processor and the sizes, never on a timing, so results are
reproducible.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .hooks import eval_mode
from .interface import Model, get_input_device
from .weights import uses_reduced_precision

_MIN_MODEL_WIDTH = 256  # in a narrower model, intercepting every call costs more than it saves
_MIN_WEIGHT_COUNT = 2**17
_MIN_UPCAST_ROWS = 4  # with fewer, torch's dot-product kernel is faster than the conversion
_UPCAST_BLOCK_WIDTH = 512  # output features converted at a time, so that the copy stays small
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_BATCHED_PRODUCTS = {
    torch.matmul,
    torch.bmm,
    torch.baddbmm,
    torch.einsum,
    Tensor.matmul,
    Tensor.__matmul__,
    nn.functional.scaled_dot_product_attention,
}


@contextmanager
def inference_context(model: Model, is_large_batch: bool = False) -> Iterator[None]:
    """Set up a forward pass of the engine: `eval_mode`, and the faster matmul route, if any."""
    mode = select_matmul_mode(model, is_large_batch)
    _raise_malloc_trim_threshold()
    with eval_mode(model) as manager, manager.open_scope():
        if mode is None:
            yield
            return
        manager.register_cleanup(mode.disable)  # Ctrl-C can leave it on torch's stack
        with mode:
            yield


def select_matmul_mode(model: Model, is_large_batch: bool = False) -> MatmulMode | None:
    """Return a new mode that speeds up the model's matmuls, or None if the default is fastest.

    With `is_large_batch`, smaller matrices are routed too.
    """
    min_width = _MIN_MODEL_WIDTH // 2 if is_large_batch else _MIN_MODEL_WIDTH
    min_weight_count = _MIN_WEIGHT_COUNT // 16 if is_large_batch else _MIN_WEIGHT_COUNT
    if model.cfg.d_model < min_width or get_input_device(model).type != "cpu":
        return None
    if should_upcast(model.cfg.dtype):
        return UpcastMatmulMode(model.cfg.dtype)
    if should_use_onednn() and not uses_reduced_precision(model):
        return OneDNNMatmulMode(min_weight_count)
    return None


def should_upcast(dtype: torch.dtype) -> bool:
    """Return whether `dtype` is a half-precision type for which the CPU has no instructions."""
    capabilities = torch.cpu.get_capabilities()
    return (
        dtype in _NATIVE_INSTRUCTIONS
        and not any(capabilities.get(name) for name in _NATIVE_INSTRUCTIONS[dtype])
        and not torch.is_autocast_enabled("cpu")
    )


def should_use_onednn() -> bool:
    """Return whether torch has both MKL and oneDNN, on an AMD processor with AVX-512."""
    backends = torch.backends
    return (
        backends.mkl.is_available()
        and backends.mkldnn.is_available()
        and bool(backends.mkldnn.enabled)
        and backends.cpu.get_cpu_capability() == "AVX512"
        and _is_amd()
    )


class MatmulMode(TorchFunctionMode):
    """A thread-local mode that computes products with a weight matrix by `apply_linear`."""

    def __init__(self, dtype: torch.dtype, min_weight_count: int = 1) -> None:
        super().__init__()
        self.dtype = dtype
        self._min_weight_count = min_weight_count
        self._is_grad_enabled = torch.is_grad_enabled()
        self._is_enabled = True

    def disable(self) -> None:
        """Pass every later call through unchanged."""
        self._is_enabled = False

    def apply_linear(self, rows: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear(rows, weights, bias)`."""
        raise NotImplementedError

    def apply_other(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Call a function that is not a product with a weight matrix."""
        return function(*args, **kwargs)

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if types or not self._is_enabled:
            return function(*args, **kwargs or {})
        convert = _LINEAR_CONVERTERS.get(function)
        if convert and not kwargs:
            rows, weights, bias = convert(*args)
            if self._is_supported(rows, weights, bias):
                if not torch.is_grad_enabled():
                    return self.apply_linear(rows, weights, bias)
                if self._is_grad_enabled:  # otherwise a user's hook enabled it, to train something
                    return _FrozenLinear.apply(rows, weights, bias, self.apply_linear)
        return self.apply_other(function, args, kwargs or {})

    def _is_supported(self, rows: Tensor, weights: Tensor | None, bias: Tensor | None) -> bool:
        """Return whether `weights` is a large leaf matrix, and all operands have `self.dtype`."""
        return (
            weights is not None
            and weights.ndim == 2
            and (weights._base if weights._base is not None else weights).is_leaf
            and weights.numel() >= self._min_weight_count
            and rows.ndim >= 2
            and rows.numel() > 0
            and rows.shape[-1] == weights.shape[1]
            and (bias is None or bias.shape == weights.shape[:1])
            and all(map(self._is_dense, (rows, weights, rows if bias is None else bias)))
        )

    def _is_dense(self, operand: Tensor) -> bool:
        return operand.is_cpu and operand.dtype == self.dtype and operand.layout == torch.strided


class OneDNNMatmulMode(MatmulMode):
    """A mode that dispatches matmuls with a large float32 weight to oneDNN."""

    def __init__(self, min_weight_count: int = _MIN_WEIGHT_COUNT) -> None:
        super().__init__(torch.float32, min_weight_count)

    def apply_linear(self, rows: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        # oneDNN is very slow on a slice of a matrix, so a slice is copied in its own memory order.
        weights = weights.mT.contiguous().mT if weights.stride(0) == 1 else weights.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, weights, bias, "none", [], "")


class UpcastMatmulMode(MatmulMode):
    """A mode that computes half-precision products in float32, and rounds their results.

    The default kernels accumulate in float32 too, so the error is the same.
    """

    def apply_linear(self, rows: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        output_width, input_width = weights.shape
        if rows.numel() < _MIN_UPCAST_ROWS * input_width and weights.is_contiguous():
            return nn.functional.linear(rows, weights, bias)
        output = rows.new_empty(*rows.shape[:-1], output_width)
        rows = rows.float()
        for start in range(0, output_width, _UPCAST_BLOCK_WIDTH):
            block = slice(start, start + _UPCAST_BLOCK_WIDTH)
            block_bias = None if bias is None else bias[block].float()
            output[..., block] = nn.functional.linear(rows, weights[block].float(), block_bias)
        return output

    def apply_other(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        if function not in _BATCHED_PRODUCTS or "out" in kwargs:
            return function(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        operands = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not operands or not all(map(self._is_dense, operands)):
            return function(*args, **kwargs)
        upcast_kwargs = {name: _upcast(value) for name, value in kwargs.items()}
        return function(*map(_upcast, args), **upcast_kwargs).to(self.dtype)


class _FrozenLinear(torch.autograd.Function):
    """A linear map with a gradient for `rows` only, because the engine never trains a model."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weights: Tensor, bias: Tensor | None, apply_linear: Callable
    ) -> Tensor:
        context.weights = weights
        context.apply_linear = apply_linear
        return apply_linear(rows, weights, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.apply_linear(gradient, context.weights.detach().mT), None, None, None


def _upcast(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@cache
def _raise_malloc_trim_threshold() -> None:
    """Stop glibc from returning freed memory to the system, which causes faults at every layer.

    glibc retains twice the size of the largest block that has been freed, up to this size.
    """
    torch.empty(2**25 - 2**14, dtype=torch.uint8, device="cpu")


@cache
def _is_amd() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def _convert_matmul(rows: Tensor, matrix: Any, bias: Tensor | None = None) -> tuple:
    return rows, matrix.mT if getattr(matrix, "ndim", 0) == 2 else None, bias


# Each converts a function's arguments to those of `F.linear`.
_LINEAR_CONVERTERS: dict[Callable, Callable[..., tuple]] = {
    nn.functional.linear: lambda rows, weights, bias=None: (rows, weights, bias),
    torch.addmm: lambda bias, rows, matrix: _convert_matmul(rows, matrix, bias),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__], _convert_matmul),
}
