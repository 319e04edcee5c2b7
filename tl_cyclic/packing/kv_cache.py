"""The KV cache of a prefix tree."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .packed_batch import PackedBatch
from .tensors import DeviceCachedArray, TensorBuffer

PackedHeads = Float[Tensor, "row slot head d_head"]


class KVCache:
    """Each layer's keys and values, for the nodes of one tree that have been computed.

    Args:
        final_batches: If given, no other batch will run, so the cache stores only the nodes that
            these batches read from one another.
    """

    def __init__(self, final_batches: Sequence[PackedBatch] | None = None) -> None:
        self._layers: dict[int, tuple[TensorBuffer, TensorBuffer]] = defaultdict(
            lambda: (TensorBuffer(), TensorBuffer())
        )
        # For each final batch: the cache rows that it reads, and its own rows that are stored.
        self._indices: dict[PackedBatch, tuple[DeviceCachedArray, DeviceCachedArray]] = {}
        if final_batches:
            cached_ids = [batch.cached_node_ids.array for batch in final_batches]
            required = np.unique(np.hstack(cached_ids))
            for batch in final_batches:
                self._indices[batch] = (
                    DeviceCachedArray(required.searchsorted(batch.cached_node_ids.array)),
                    DeviceCachedArray(required[batch.contains(required)] - batch.node_range.start),
                )

    def copy(self) -> KVCache:
        """Return a cache that shares this one's tensors and grows independently."""
        other = KVCache()
        for layer, (keys, values) in self._layers.items():
            other._layers[layer] = (keys.fork(), values.fork())
        return other

    def drop_below(self, first_layer: int) -> None:
        """Free the layers before `first_layer`, which no resumed run reads."""
        for layer in range(first_layer):
            self._layers.pop(layer, None)

    def is_stored(self, batch: PackedBatch) -> bool:
        """Return whether a later batch may read any node of `batch`."""
        return batch not in self._indices or bool(self._indices[batch][1].array.size)

    def extend(
        self, layer: int, batch: PackedBatch, keys: PackedHeads, values: PackedHeads
    ) -> list[Float[Tensor, "row key head d_head"]]:
        """Store the keys and values of `batch`, and return those that its rows attend to."""
        return [
            batch.kv_indices.gather_rows(rows) for rows in self.store(layer, batch, keys, values)
        ]

    def store(
        self, layer: int, batch: PackedBatch, keys: PackedHeads, values: PackedHeads
    ) -> list[Float[Tensor, "node head d_head"]]:
        """Store the keys and values of `batch`, and return them after its `cached_node_ids`'."""
        read_indices, store_indices = self._indices.get(batch, (batch.cached_node_ids, None))
        outputs = []
        for buffer, packed in zip(self._layers[layer], (keys, values), strict=True):
            new_rows = batch.unpack(packed)
            all_rows = new_rows
            if read_indices.array.size:
                all_rows = torch.cat([read_indices.gather_rows(buffer.concatenate()), new_rows])
            outputs.append(all_rows)
            if store_indices is None:
                buffer.append(new_rows.contiguous())  # a view could also retain the queries
            elif store_indices.array.size:
                buffer.append(store_indices.gather_rows(new_rows))
        return outputs
