"""Collect the activations of some nodes of a tree, over the packed batches that compute them."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from tl_cyclic.models import Activation, Hook, flatten_tokens
from tl_cyclic.packing import DeviceCachedArray, PackedBatch, TensorBuffer

from .runner import LayerRows


class NodeReader:
    """A buffer for the activations of `node_ids`, which may repeat, at each layer's hook."""

    def __init__(self, hook_names: Mapping[int, str], node_ids: Int[np.ndarray, " token"]) -> None:
        self._hook_names = hook_names
        self._buffers = {layer: TensorBuffer() for layer in hook_names}
        self._node_ids, self._inverse = np.unique(node_ids, return_inverse=True)

    def get_rows(self, batch: PackedBatch) -> DeviceCachedArray:
        """Return the rows of `batch` that are read."""
        node_ids = self._node_ids[batch.contains(self._node_ids)]
        return DeviceCachedArray(node_ids - batch.node_range.start)

    def build_hooks(self, batch: PackedBatch) -> list[Hook]:
        """Return the hooks for `batch`. Batches must run in the order of their nodes."""
        rows = self.get_rows(batch)
        return [
            build_store_hook(name, self._buffers[layer], batch, rows)
            for layer, name in self._hook_names.items()
        ]

    def collect(self) -> LayerRows:
        """Return each layer's activations, in the order of `node_ids`."""
        rows = DeviceCachedArray(self._inverse)
        buffers = self._buffers.items()
        return {layer: rows.gather_rows(buffer.concatenate()) for layer, buffer in buffers}


def build_store_hook(
    name: str, buffer: TensorBuffer, batch: PackedBatch, rows: DeviceCachedArray | None = None
) -> Hook:
    """Return a hook that appends the activations of `rows`, or of all nodes, to `buffer`."""

    def store_activation(activation: Activation) -> None:
        node_rows = flatten_tokens(activation)[: len(batch.node_range)]
        buffer.append(rows.gather_rows(node_rows) if rows else node_rows)

    return name, store_activation
