"""The device on which the ridge kernel solves activations that are on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

from jaxtyping import Float

from .validation import Array, is_cuda_tensor, move_to_device

_MIN_ELEMENT_COUNT = 2**18  # a smaller problem is solved on the host before a GPU has started
_solver_device: ContextVar[str | None] = ContextVar("solver_device", default=None)


@contextmanager
def use_solver_device(device: str | None) -> Iterator[None]:
    """Solve large ridge problems on `device` in this context. None keeps them where they are."""
    with _solver_device.set(device):
        yield


def move_to_solver_device(X: Float[Array, "row width"]) -> Float[Array, "row width"]:
    """Move `X` to the device of `use_solver_device`, unless it is small or already on a GPU."""
    if is_cuda_tensor(X) or prod(X.shape) < _MIN_ELEMENT_COUNT:
        return X
    return move_to_device(X, _solver_device.get())
