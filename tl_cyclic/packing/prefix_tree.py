"""A trie of token sequences, in which each common prefix is stored once.

The trie is built with array operations. In sorted order, each sequence adds the tokens that follow
its common prefix with the previous one, so the nodes are numbered in depth-first order.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from .sequences import PerSequence, TokenSequences, concatenate_ranges

ROOT = -1

PerNode = Int[np.ndarray, " node"]


@dataclass(frozen=True, eq=False)
class TreeTopology:
    """The nodes of a tree, numbered so that each parent precedes its children.

    Attributes:
        parents: The parent of each node, or `ROOT`.
        depths: The position of each node's token in its sequence.
        tokens: The token id of each node.
        prompt_indices: The first prompt that passes through each node.
    """

    parents: PerNode
    depths: PerNode
    tokens: PerNode
    prompt_indices: PerNode

    def with_nodes(self, *columns: PerNode) -> TreeTopology:
        """Return a topology with more nodes, given as one array for each attribute."""
        return TreeTopology(*map(np.concatenate, zip(vars(self).values(), columns, strict=True)))

    def drop_nodes(self, count: int) -> TreeTopology:
        """Return the nodes after the first `count`, none of which may be their parent."""
        parents, *columns = (column[count:] for column in vars(self).values())
        return TreeTopology(np.maximum(parents - count, ROOT), *columns)

    def __len__(self) -> int:
        return len(self.parents)


class PrefixTree:
    """Prompts that share one node for each common prefix, each followed by a subtree of suffixes.

    A token is addressed by the index of its sequence and by a column. The columns of a sequence are
    its positions, and then the last token of each nonempty suffix.

    Args:
        sequences: The tokens of the prompts.
        prompt_indices: The prompt index of each sequence.
        suffixes: The continuations of every prompt. They are sorted, and include their prefixes.
        extra_keys: Pairs of a position and a key for each sequence. A token with a key shares its
            node only with tokens that have an equal key from the same pair.

    Attributes:
        topology: The nodes.
        column_counts: The number of columns of each sequence.
    """

    def __init__(
        self,
        sequences: TokenSequences,
        prompt_indices: PerSequence,
        suffixes: Sequence[tuple[int, ...]] = ((),),
        extra_keys: Iterable[tuple[PerSequence, PerSequence]] = (),
    ) -> None:
        keyed = sequences
        for positions, keys in extra_keys:
            keyed = keyed.with_extra_keys(positions, keys)
        order = keyed.argsort()
        match_lengths = np.empty_like(order)
        match_lengths[order] = keyed.select(order).count_common_prefixes()
        self._prompt_indices = prompt_indices
        self._lengths = sequences.lengths
        self._generated_nodes: dict[tuple[int, int, Hashable], int] = {}
        suffix_count = len(suffixes) - 1
        self.column_counts = self._lengths + suffix_count

        new_counts = self._lengths - match_lengths  # 0 only for a duplicate of the previous prompt
        node_counts = np.where(new_counts, new_counts + suffix_count, 0)[order]
        node_count = int(node_counts.sum())
        self._last_nodes = np.empty_like(order)
        self._last_nodes[order] = node_counts.cumsum() - suffix_count - 1
        first_nodes = self._last_nodes + 1 - new_counts
        parents = np.arange(-1, node_count - 1)
        depths = np.empty_like(parents)
        tokens = np.empty_like(parents)
        nodes = concatenate_ranges(first_nodes, new_counts)
        depths[nodes] = concatenate_ranges(match_lengths, new_counts)
        tokens[nodes] = sequences.tokens[depths[nodes] + np.repeat(sequences.starts, new_counts)]
        self._stride = node_count
        self._sorted_nodes = np.sort(depths[nodes] * node_count + nodes)  # by depth, then by id
        distinct = np.flatnonzero(new_counts)
        parents[first_nodes[distinct]] = self.find_nodes(distinct, match_lengths[distinct] - 1)

        if suffix_count:
            suffix_indices = {suffix: index for index, suffix in enumerate(suffixes)}
            last_nodes = self._last_nodes[distinct, None]
            nodes = last_nodes + np.arange(1, len(suffixes))
            parents[nodes] = last_nodes + [suffix_indices[suffix[:-1]] for suffix in suffixes[1:]]
            depths[nodes] = depths[last_nodes] + [len(suffix) for suffix in suffixes[1:]]
            tokens[nodes] = [suffix[-1] for suffix in suffixes[1:]]
        node_prompts = np.repeat(prompt_indices[order], node_counts)
        self.topology = TreeTopology(parents, depths, tokens, node_prompts)

    def find_nodes(self, sequences: PerNode, columns: PerNode) -> PerNode:
        """Return the node at each pair of a sequence and a column, or `ROOT` at column -1."""
        last_nodes = self._last_nodes[sequences]
        suffix_indices = columns + 1 - self._lengths[sequences]
        # In depth-first order, a node's ancestor at some depth is the last earlier node there.
        offsets = columns * self._stride
        indices = self._sorted_nodes.searchsorted(offsets + last_nodes, side="right") - 1
        ancestors = np.where(columns < 0, ROOT, self._sorted_nodes[indices] - offsets)
        return np.where(suffix_indices < 0, ancestors, last_nodes + suffix_indices)

    def copy_branches(
        self, sequences: PerSequence, first_columns: PerSequence
    ) -> tuple[TreeTopology, PerNode, PerSequence]:
        """Copy the nodes of each of `sequences`, from its first column on, as a separate branch.

        Returns:
            A topology with the branches after the tree's nodes, the node of which each new node is
            a copy, and the id after each branch's last node.
        """
        tree = self.topology
        counts = self.column_counts[sequences] - first_columns
        node_sequences = np.repeat(sequences, counts)
        columns = concatenate_ranges(first_columns, counts)
        sources = self.find_nodes(node_sequences, columns)
        # A suffix's nodes directly follow its prompt's, so their distances are those of the copies.
        is_suffix = columns >= self._lengths[node_sequences]
        distances = np.where(is_suffix, sources - tree.parents[sources], 1)
        parents = len(tree) + np.arange(len(sources)) - distances
        stops = counts.cumsum()
        parents[stops - counts] = tree.parents[sources[stops - counts]]
        topology = tree.with_nodes(
            parents,
            tree.depths[sources],
            tree.tokens[sources],
            self._prompt_indices[node_sequences],
        )
        return topology, sources, len(tree) + stops

    def insert_continuations(
        self, continuations: Sequence[tuple[int, Sequence[int], int, Hashable]]
    ) -> list[list[int]]:
        """Insert each (sequence, tokens, position, key), whose tokens start with that sequence's.

        Unless the key is None, the token at the position shares its node only with tokens that have
        an equal key.

        Returns:
            The nodes of each continuation, up to its last token. They include the keyed token.
        """
        sequences = np.array([continuation[0] for continuation in continuations])
        starts = self._lengths[sequences]
        for index, (_, _, position, key) in enumerate(continuations):
            if key is not None:
                starts[index] = min(starts[index], position)
        paths = self.find_nodes(sequences, starts - 1)[:, None].tolist()
        new_nodes: list[tuple[int, int, int, int]] = []
        for path, start, continuation in zip(paths, starts.tolist(), continuations, strict=True):
            sequence, tokens, position, key = continuation
            for depth in range(start, len(tokens)):
                edge = (path[-1], tokens[depth], key if depth == position else None)
                if edge not in self._generated_nodes:
                    self._generated_nodes[edge] = len(self.topology) + len(new_nodes)
                    prompt_index = self._prompt_indices[sequence]
                    new_nodes.append((path[-1], depth, tokens[depth], prompt_index))
                path.append(self._generated_nodes[edge])
        if new_nodes:
            self.topology = self.topology.with_nodes(*np.array(new_nodes).T)
        return paths
