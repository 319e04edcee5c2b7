"""Lay a prefix tree out as batches, with an attention mask that admits only ancestors.

The nodes are split into short rows, so that attention stays cheap. A row's keys are gathered from
the whole tree, including other rows of the same batch, so that no node is computed twice.

A *chain* is a run of consecutive nodes in which each is the parent of the next. A batch of long
chains with short prefixes also has a layout for causal attention, which needs no mask.
"""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .prefix_tree import ROOT, PerNode, TreeTopology
from .sequences import concatenate_ranges
from .tensors import DeviceCachedArray

_MIN_ROW_LENGTH = 32
_MIN_UNCUT_CHAIN_LENGTH = 128  # a batch ends inside a longer chain only if the chain cannot fit
_GROUPS_PER_OCTAVE = 4  # of chain lengths; this bounds the padding of a group
# The costs of attention, in units of one pair of a query and a key.
_GATHER_COST = 8  # of one token's queries, or of its keys and values
_CALL_COST = 1024


class CausalLayout(NamedTuple):
    """Each chain of a batch after its ancestors, right-padded to the longest in its group.

    Attributes:
        group_shapes: The number of chains and the padded length of each group.
        query_indices: The slot of each token, in the flattened batch. Ancestors get any slot.
        kv_indices: The index of each token, as in `PackedBatch.kv_indices`.
        output_indices: The token of each slot, `[row, slot]`.
    """

    group_shapes: list[tuple[int, int]]
    query_indices: DeviceCachedArray
    kv_indices: DeviceCachedArray
    output_indices: DeviceCachedArray


class PackedBatch:
    """The inputs of one forward pass over a range of nodes.

    A row's keys are the ancestors of its nodes that lie outside it, then its own slots in order.

    Args:
        topology: The tree.
        chain_starts: The first node of the chain of each node.
        node_range: The nodes that the pass computes.
        max_keys: The most keys in a row. The length of the rows is halved until they fit.

    Attributes:
        is_one_sequence: Whether the batch is a single row that holds one chain from the root.
        node_ids: The node in each slot. Padding slots repeat the last node.
        token_ids, position_ids: The token and the depth of each slot's node, `[row, slot]`.
        cached_node_ids: The nodes of earlier batches that are among the keys.
    """

    def __init__(
        self, topology: TreeTopology, chain_starts: PerNode, node_range: range, max_keys: int
    ) -> None:
        self.node_range = node_range
        self._topology = topology
        self._chain_starts = chain_starts
        start = node_range.start
        stop = node_range.stop
        # Shorter rows waste less attention, but gather more keys for each node.
        self.max_position = int(topology.depths[start:stop].max())
        row_length = max(_MIN_ROW_LENGTH, self.max_position // 4)
        if topology.parents[start] == ROOT and chain_starts[stop - 1] <= start:
            row_length = len(node_range)
        while True:
            row_count = ceil(len(node_range) / row_length)
            slots = np.arange(row_count * ceil(len(node_range) / row_count)).reshape(row_count, -1)
            self.node_ids = np.minimum(start + slots, stop - 1)
            self._external_keys = self._find_external_keys()
            if self._external_keys.shape[1] + slots.shape[1] <= max_keys or row_length == 1:
                break
            row_length //= 2
        self.is_one_sequence = row_count == 1 and self.max_position + 1 == len(node_range)
        self.is_one_sequence &= not self._external_keys.size
        self.token_ids = DeviceCachedArray(topology.tokens[self.node_ids])
        self.position_ids = DeviceCachedArray(topology.depths[self.node_ids])
        is_key = np.zeros(stop + 1, dtype=bool)  # the last entry stands for ROOT
        is_key[self._external_keys] = True
        self.cached_node_ids = DeviceCachedArray(np.flatnonzero(is_key[:start]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node_ids.shape

    @cached_property
    def kv_indices(self) -> DeviceCachedArray:
        """Each key's index in `cached_node_ids` followed by `node_range`, `[row, key]`."""
        return DeviceCachedArray(self._get_kv_indices(self._key_ids))

    @cached_property
    def key_position_ids(self) -> DeviceCachedArray:
        """The depth of each key's node, `[row, key]`."""
        return DeviceCachedArray(self._topology.depths[self._key_ids] * (self._key_ids != ROOT))

    @cached_property
    def causal_layout(self) -> CausalLayout | None:
        """The layout for causal attention, or None if masked attention over the rows is cheaper."""
        start = self.node_range.start
        nodes = np.arange(start, self.node_range.stop)
        heads = nodes[np.maximum(self._chain_starts[nodes], start) == nodes]
        node_counts = np.diff(heads, append=self.node_range.stop)
        lengths = self._topology.depths[heads] + node_counts
        size_classes = np.ceil(_GROUPS_PER_OCTAVE * np.log2(np.maximum(lengths, _MIN_ROW_LENGTH)))
        _, groups, chain_counts = np.unique(size_classes, return_inverse=True, return_counts=True)
        padded_lengths = np.zeros_like(chain_counts)
        np.maximum.at(padded_lengths, groups, lengths)
        token_counts = chain_counts * padded_lengths
        causal_cost = (token_counts * (padded_lengths / 2 + 3 * _GATHER_COST) + _CALL_COST).sum()
        row_count, slot_count = self.shape
        key_count = row_count * (self._external_keys.shape[1] + slot_count)
        if causal_cost > key_count * (slot_count + _GATHER_COST) + _CALL_COST:
            return None

        order = groups.argsort(kind="stable")
        offsets = np.empty_like(order)
        offsets[order] = padded_lengths[groups[order]].cumsum() - padded_lengths[groups[order]]
        output_indices = concatenate_ranges(offsets + lengths - node_counts, node_counts)
        chains, ancestors = self._find_ancestors(np.arange(len(heads)), heads)
        node_ids = np.full(token_counts.sum(), start)
        node_ids[offsets[chains] + self._topology.depths[ancestors]] = ancestors
        node_ids[output_indices] = nodes
        return CausalLayout(
            list(zip(chain_counts.tolist(), padded_lengths.tolist(), strict=True)),
            DeviceCachedArray(np.maximum(node_ids - start, 0)),
            DeviceCachedArray(self._get_kv_indices(node_ids)),
            DeviceCachedArray(output_indices[self.node_ids - start]),
        )

    def build_attention_mask(
        self, device: torch.device, window: int | None = None
    ) -> Bool[Tensor, "row slot key"]:
        """Return whether each key is a slot or its ancestor, fewer than `window` tokens back."""
        starts, stops = self._key_intervals.to(device)[:, :, None]
        slots = starts[:, :, -self.shape[1] :].mT
        mask = (starts <= slots) & (slots < stops)
        if window:
            positions = self.position_ids.to(device)[:, :, None]
            mask &= positions - window < self.key_position_ids.to(device)[:, None]
        return mask

    def unpack(self, packed: Float[Tensor, "row slot *rest"]) -> Float[Tensor, "node *rest"]:
        """Flatten the rows of `packed`, and drop the padding slots."""
        return packed.flatten(0, 1)[: len(self.node_range)]

    def contains(self, node_ids: PerNode) -> Bool[np.ndarray, " node"]:
        return (self.node_range.start <= node_ids) & (node_ids < self.node_range.stop)

    @cached_property
    def _key_ids(self) -> Int[np.ndarray, "row key"]:
        return np.hstack([self._external_keys, self.node_ids])

    @cached_property
    def _key_intervals(self) -> DeviceCachedArray:
        """The start and the stop of each key's subtree in preorder, `[2, row, key]`."""
        nodes = np.r_[self.cached_node_ids.array, self.node_range.start : self.node_range.stop]
        parents = self._topology.parents[nodes]
        local_parents = np.where(parents == ROOT, ROOT, self._get_kv_indices(parents))
        starts, sizes = _compute_preorder(local_parents)[:, self.kv_indices.array]
        sizes[np.diff(self._key_ids, prepend=ROOT) == 0] = 0  # padding keys and padding slots
        return DeviceCachedArray(np.stack([starts, starts + sizes]))

    def _get_kv_indices(self, node_ids: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Return each node's index in `cached_node_ids` followed by `node_range`; 0 for ROOT."""
        cached = self.cached_node_ids.array
        indices = np.zeros(self.node_range.stop + 1, dtype=np.int64)
        indices[cached] = np.arange(len(cached))
        indices[self.node_range.start : -1] = len(cached) + np.arange(len(self.node_range))
        return indices[node_ids]

    def _find_external_keys(self) -> Int[np.ndarray, "row key"]:
        """Return each row's ancestors that precede it, sorted and left-padded with ROOT."""
        node_ids = self.node_ids
        rows, slots = np.nonzero(self._topology.parents[node_ids] < node_ids[:, :1])
        rows, ancestors = self._find_ancestors(rows, node_ids[rows, slots])
        counts = np.bincount(rows, minlength=len(node_ids))
        table = np.full((len(node_ids), counts.max()), ROOT)
        table[rows, np.arange(len(rows)) - counts.cumsum()[rows]] = ancestors
        return table

    def _find_ancestors(self, groups: PerNode, nodes: PerNode) -> tuple[PerNode, PerNode]:
        """Return the sorted, distinct pairs of a group and an ancestor of any of its `nodes`."""
        stride = len(self._topology)
        levels = [np.empty(0, dtype=np.int64)]  # pairs, encoded as group * stride + node
        while len(nodes):  # each step skips a whole chain
            parents = self._topology.parents[nodes]
            levels.append(np.unique((groups * stride + parents)[parents != ROOT]))
            groups = levels[-1] // stride
            nodes = self._chain_starts[levels[-1] % stride]
        groups, last_nodes = np.divmod(np.sort(np.concatenate(levels)), stride)
        first_nodes = self._chain_starts[last_nodes]
        is_deepest = np.diff(groups * stride + first_nodes, append=-1) != 0
        counts = (last_nodes + 1 - first_nodes) * is_deepest
        return np.repeat(groups, counts), concatenate_ranges(first_nodes, counts)


def iter_packed_batches(
    topology: TreeTopology, max_nodes: int, max_keys: int, first_node: int = 0
) -> Iterator[PackedBatch]:
    """Yield batches of similar size that cover the nodes from `first_node` on."""
    node_count = len(topology)
    nodes = np.arange(node_count)
    chain_starts = np.maximum.accumulate(np.where(topology.parents == nodes - 1, 0, nodes))
    start = first_node
    while start < node_count:
        stop = start + ceil((node_count - start) / ceil((node_count - start) / max_nodes))
        chain_start = int(chain_starts[stop - 1])
        if stop - chain_start > _MIN_UNCUT_CHAIN_LENGTH:
            chain_stop = int(chain_starts.searchsorted(chain_start, side="right"))
            if chain_stop - start <= max_nodes:
                stop = chain_stop
            elif chain_stop - chain_start <= max_nodes and chain_start > start:
                stop = chain_start
        yield PackedBatch(topology, chain_starts, range(start, stop), max_keys)
        start = stop


def _compute_preorder(parents: PerNode) -> Int[np.ndarray, "2 node"]:
    """Return each node's index in preorder, and the size of its subtree, by pointer jumping."""
    parents = np.append(0, parents + 1)  # node 0 stands for ROOT
    jumps = [parents]  # the ancestors at distances 1, 2, 4 and so on
    sizes = np.ones(len(parents))
    while jumps[-1].any():
        sizes += np.bincount(jumps[-1], sizes, len(parents))
        jumps.append(jumps[-1][jumps[-1]])
    sizes[0] = 0
    order = parents.argsort(kind="stable")
    totals = sizes[order].cumsum() - sizes[order]
    is_first_child = np.diff(parents[order], prepend=ROOT) != 0
    starts = np.empty_like(sizes)  # at first, relative to the parent's
    starts[order] = 1 + totals - np.maximum.accumulate(totals * is_first_child)
    starts[0] = 0
    for ancestors in jumps[:-1]:
        starts += starts[ancestors]
    return np.array([starts[1:], sizes[1:]], dtype=np.int32)
