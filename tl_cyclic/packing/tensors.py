"""Containers that avoid copying the same data at every layer."""

import numpy as np
import torch
from torch import Tensor


class DeviceCachedArray:
    """A NumPy array that is transferred to each device at most once."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._tensors: dict[torch.device, Tensor] = {}

    def to(self, device: torch.device) -> Tensor:
        """Return the array as a tensor on `device`."""
        if device not in self._tensors:
            tensor = torch.from_numpy(self.array)
            is_cuda = device.type == "cuda"
            # A copy from pageable memory would wait for every kernel that is queued.
            source = tensor.contiguous().pin_memory() if is_cuda else tensor
            self._tensors[device] = source.to(device, non_blocking=is_cuda)
        return self._tensors[device]

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Return `rows[self.array]`."""
        indices = self.to(rows.device)
        if indices.ndim == 1:
            return rows.index_select(0, indices)
        return rows.index_select(0, indices.flatten()).unflatten(0, indices.shape)


class TensorBuffer(list[Tensor]):
    """A tensor that grows along its first dimension, stored as a list of chunks."""

    def concatenate(self) -> Tensor:
        """Merge the chunks in place, and return the result."""
        if len(self) > 1:
            self[:] = [torch.cat(self)]
        return self[0]

    def fork(self) -> TensorBuffer:
        """Return a buffer that shares this one's storage and grows independently."""
        return TensorBuffer([self.concatenate()])
