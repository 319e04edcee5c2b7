"""An accelerator that computes on the CPU and enforces the constraints of CUDA or MPS.

Its tensors cannot be mixed with host tensors or read by NumPy, and every transfer is counted.
Importing this module registers the device with torch permanently, so use a separate process.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE_NAME = "simulated"
# Initialize autograd first, or it starts a thread for the device that cannot run Python.
torch.ones(1, requires_grad=True).sum().backward()
_setup_privateuseone_for_python_backend(DEVICE_NAME)
DEVICE = torch.device(DEVICE_NAME, 0)
_HOST = torch.device("cpu")
_ATEN = torch.ops.aten
_INDEXING_OPERATORS = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}
_SYNCHRONIZING_OPERATORS = {_ATEN._local_scalar_dense, _ATEN.nonzero, _ATEN.equal}


@dataclass
class SimulationState:
    """The constraints of the device, and its transfer log.

    Attributes:
        is_mps: Whether the constraints are those of MPS instead of CUDA.
        free_bytes: The free memory that the device reports.
        max_tensor_bytes: The size above which an allocation raises an out-of-memory error.
        transfers: The source location of each transfer between the host and the device.
    """

    is_mps: bool = False
    free_bytes: int = 2**36
    max_tensor_bytes: float = np.inf
    transfers: list[str] = field(default_factory=list)


_state = SimulationState()
_backend = getattr(torch, DEVICE_NAME)
_backend.mem_get_info = lambda device: (_state.free_bytes, _state.free_bytes)
_backend.memory_reserved = lambda device: 0
_backend.memory_allocated = lambda device: 0


def _record_transfer():
    """Log the innermost calling frame outside torch and this module."""
    frame = sys._getframe()
    while "/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
        frame = frame.f_back
    _state.transfers.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


class DeviceTensor(torch.Tensor):
    """A tensor on the simulated device, whose data is in `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        dtype = host_tensor.dtype
        if _state.is_mps and dtype in (torch.float64, torch.complex128):
            raise TypeError(f"MPS does not support {dtype}.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host_tensor.shape, strides=host_tensor.stride(), dtype=dtype, device=DEVICE
        )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})

    @property
    def is_cuda(self):
        return not _state.is_mps

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the device cannot be read by NumPy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.host_tensor})"


def _map_tensors(function, value):
    """Apply `function` to the tensors in nested sequences. This is faster than torch's pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _check_devices(operator, args, host_inputs):
    """Reject host inputs to an operator with device inputs, except in a copy or as indices."""
    if operator.overloadpacket in _INDEXING_OPERATORS and isinstance(args[0], DeviceTensor):
        is_valid = all(any(tensor is index for index in args[1]) for tensor in host_inputs)
    else:
        is_valid = operator.overloadpacket is _ATEN.copy_
    if not is_valid:
        raise RuntimeError(f"{operator} received tensors on two devices.")


def _dispatch_operator(operator, args, kwargs):
    """Run an ATen operator on the host, and enforce the device's constraints."""
    device_inputs = []
    host_inputs = []

    def unwrap_tensor(tensor):
        if isinstance(tensor, DeviceTensor):
            device_inputs.append(tensor)
            return tensor.host_tensor
        if tensor.ndim:  # a scalar tensor is valid on any device
            host_inputs.append(tensor)
        return tensor

    host_args = _map_tensors(unwrap_tensor, args)
    host_kwargs = {name: _map_tensors(unwrap_tensor, value) for name, value in kwargs.items()}
    is_input_on_device = bool(device_inputs)
    is_output_on_device = is_input_on_device
    if kwargs.get("device") is not None:
        is_output_on_device = torch.device(kwargs["device"]).type == DEVICE_NAME
        host_kwargs["device"] = _HOST
    if not is_input_on_device and not is_output_on_device:
        return operator(*args, **kwargs)

    if is_input_on_device and host_inputs:
        _check_devices(operator, args, host_inputs)
    packet = operator.overloadpacket
    is_copy_across = packet is _ATEN._to_copy and is_output_on_device != is_input_on_device
    if host_inputs or is_copy_across or packet in _SYNCHRONIZING_OPERATORS:
        _record_transfer()
    if packet is _ATEN.histc:  # it accepts integers only on a GPU
        host_args = (host_args[0].float(), *host_args[1:])
    result = operator(*host_args, **host_kwargs)
    if operator._schema.is_mutable:
        return kwargs.get("out", args[0] if result is not None else None)
    if not is_output_on_device:
        return result
    if not operator.is_view and getattr(result, "nbytes", 0) > _state.max_tensor_bytes:
        error_type = RuntimeError if _state.is_mps else torch.OutOfMemoryError
        raise error_type("The backend is out of memory.")
    return _map_tensors(DeviceTensor, result)


class _OperatorMode(TorchDispatchMode):
    """A mode for operators that have no `DeviceTensor` input, such as factory functions."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})


class _PythonDataMode(TorchFunctionMode):
    """A mode for lists and arrays, which torch copies to a device without dispatching."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], DeviceTensor)
        if function is torch.autograd.grad:
            with torch.autograd.set_multithreading_enabled(False):
                return function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and not is_on_device:
            if DEVICE_NAME in str(kwargs.get("device")):
                return function(*args, **kwargs | {"device": _HOST}).to(DEVICE)
        elif is_on_device and function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        elif is_on_device and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(map(_convert_index, indices)), *args[2:])
        return function(*args, **kwargs)


def _convert_index(index):
    return torch.tensor(np.array(index)) if isinstance(index, (list, range, np.ndarray)) else index


@contextmanager
def simulate_device(is_mps):
    """Enable the device in this context, and yield its reset `SimulationState`."""
    vars(_state).update(vars(SimulationState(is_mps)))
    with _PythonDataMode(), _OperatorMode():
        yield _state


def move_model(model):
    """Move `model` to the device in place, keeping tied weights tied, and return it."""
    device_tensors = {}
    for module in {*model.modules(), *getattr(model, "original_model", model).modules()}:
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is None or isinstance(tensor, DeviceTensor):
                    continue
                device_tensor = DeviceTensor(tensor.detach())
                if tensors is module._parameters:
                    device_tensor = torch.nn.Parameter(device_tensor)
                tensors[name] = device_tensors.setdefault(tensor, device_tensor)
    model.cfg.device = str(DEVICE)
    return model
