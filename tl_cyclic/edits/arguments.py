"""Validate the arguments and inputs of edits, and cache their constants on each device."""

from math import prod

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidValueError, ProvenanceError
from tl_cyclic.preprocessing import to_numpy

from .spaces import ActivationMatrix


class PerPromptScalar:
    """An argument of an edit: one number, or one for each prompt."""

    def __init__(self, name: str, values: ArrayLike | None) -> None:
        array = np.array(to_numpy(values))
        if array.dtype.kind not in "iuf" or array.ndim > 1 or not np.isfinite(array).all():
            raise InvalidValueError(
                f"`{name}` must be one finite number, or one for each prompt, not {values!r:.60}."
            )
        self.name = name
        self.values = array.astype(np.float64)

    def check_prompt_count(self, prompt_count: int) -> None:
        """Raise `InvalidValueError` unless there is one value, or `prompt_count` values."""
        if self.values.ndim and len(self.values) != prompt_count:
            raise InvalidValueError(
                f"`{self.name}` has {len(self.values)} numbers, one for each prompt, "
                f"but there are {prompt_count} prompts."
            )

    def get_row_values(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None
    ) -> Float[np.ndarray, "*row"]:
        """Return the scalar, or each row's value. Without `prompts`, row `i` is prompt `i`."""
        if prompts is None:
            self.check_prompt_count(len(rows))
            return self.values
        return self.values[prompts] if self.values.ndim else self.values

    def __repr__(self) -> str:
        value = f"[{self.values.size} numbers]" if self.values.ndim else f"{self.values:g}"
        return f"{self.name}={value}"


class DeviceConstants:
    """The constant arrays of an edit, cached for each device and dtype after one transfer."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self._shapes = [array.shape for array in arrays]
        self._buffer = np.hstack([array.ravel() for array in arrays])
        self._cache: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def to(self, rows: Tensor) -> list[Tensor]:
        """Return the arrays as tensors with the device and dtype of `rows`."""
        key = (rows.device, rows.dtype)
        if key not in self._cache:
            with torch.inference_mode(False):  # autograd cannot save inference tensors
                buffer = torch.tensor(self._buffer, dtype=rows.dtype, device="cpu").to(rows.device)
                parts = buffer.split(list(map(prod, self._shapes)))
                self._cache[key] = list(map(torch.reshape, parts, self._shapes, strict=True))
        return self._cache[key]


def as_tensor(values: ArrayLike | Tensor) -> Tensor:
    """Convert `values` to a CPU tensor, whatever the default device. A tensor is not moved."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def as_rows(rows: ActivationMatrix | ArrayLike) -> ActivationMatrix:
    """Convert an edit's input to a floating-point tensor, so that the result is not truncated."""
    tensor = rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    return tensor if tensor.is_floating_point() else tensor.float()


def check_width(rows: ActivationMatrix, width: int, subject: str) -> None:
    """Raise `ProvenanceError` unless `rows` have the `width` that `subject` was fitted on."""
    if rows.shape[-1] != width:
        raise ProvenanceError(
            f"The {subject} was fitted on activations of width {width}, but these have "
            f"width {rows.shape[-1]}. It comes from another model or site."
        )
