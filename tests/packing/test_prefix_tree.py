"""Prefix trees and their packed batches, against plain Python on random inputs."""

import numpy as np
import pytest
import torch

from tl_cyclic.packing import PrefixTree, TokenSequences, iter_packed_batches, packed_batch
from tl_cyclic.packing.prefix_tree import ROOT, TreeTopology

SUFFIXES = [(), (7,), (7, 8), (7, 8, 9), (7, 9), (8,)]
parametrize_seeds = pytest.mark.parametrize("seed", range(12))


def get_path(topology, node):
    return [] if node == ROOT else [*get_path(topology, topology.parents[node]), node]


def get_tokens(topology, node):
    path = get_path(topology, node)
    assert topology.depths[path].tolist() == list(range(len(path)))
    return tuple(topology.tokens[path].tolist())


def sample_prompts(rng):
    """Return prompts with duplicates and prefixes of one another. Ids span more than one byte."""
    return [tuple(rng.choice([1, 256, 70_000], rng.integers(1, 7)).tolist()) for _ in range(60)]


def build_tree(prompts, *args):
    return PrefixTree(TokenSequences.from_lists(prompts), np.arange(len(prompts)), *args)


def sample_batches(seed):
    """Return a random tree whose chains grow with `seed`, and its batches."""
    rng = np.random.default_rng(seed)
    parents = []
    depths = []
    for node in range(300):
        parent = node - 1 if rng.random() < seed / 11 else int(rng.integers(ROOT, node))
        parents.append(parent)
        depths.append(0 if parent == ROOT else depths[parent] + 1)
    topology = TreeTopology(*map(np.array, (parents, depths, [0] * 300, [0] * 300)))
    max_nodes = int(rng.integers(1, 200))
    first_node = int(rng.integers(100))
    batches = list(iter_packed_batches(topology, max_nodes, 400, first_node))
    assert [node for batch in batches for node in batch.node_range] == list(range(first_node, 300))
    assert max(len(batch.node_range) for batch in batches) <= max_nodes
    return topology, batches


@parametrize_seeds
def test_token_sequences_argsort_matches_sorted(seed):
    prompts = sample_prompts(np.random.default_rng(seed))
    expected = sorted(range(len(prompts)), key=prompts.__getitem__)
    assert TokenSequences.from_lists(prompts).argsort().tolist() == expected


@parametrize_seeds
def test_prefix_tree_stores_each_prefix_once(seed):
    prompts = sample_prompts(np.random.default_rng(seed))
    tree = build_tree(prompts, SUFFIXES)
    prefixes = set()
    for index, prompt in enumerate(prompts):
        expected = [prompt[:length] for length in range(1, len(prompt))]
        expected += [prompt + suffix for suffix in SUFFIXES]
        nodes = tree.find_nodes(np.full(len(expected), index), np.arange(len(expected)))
        assert [get_tokens(tree.topology, node) for node in nodes] == expected
        prefixes.update(expected)
    assert len(tree.topology) == len(prefixes)


@parametrize_seeds
def test_prefix_tree_shares_a_node_only_between_equal_extra_keys(seed):
    rng = np.random.default_rng(seed)
    prompts = sample_prompts(rng)
    lengths = list(map(len, prompts))
    extra_keys = [(rng.integers(lengths), rng.integers(2, size=len(prompts))) for _ in range(2)]
    tree = build_tree(prompts, [()], extra_keys)
    pairs = set()
    for index, prompt in enumerate(prompts):
        keyed = [(token,) for token in prompt]
        for key_index, (positions, keys) in enumerate(extra_keys):
            keyed[positions[index]] += ((key_index, keys[index]),)
        nodes = tree.find_nodes(np.full(len(prompt), index), np.arange(len(prompt)))
        assert get_tokens(tree.topology, nodes[-1]) == prompt
        pairs.update((node, tuple(keyed[: depth + 1])) for depth, node in enumerate(nodes))
    assert len(pairs) == len({prefix for _, prefix in pairs}) == len(tree.topology)


@parametrize_seeds
def test_copy_branches_shares_only_the_tokens_before_the_first_column(seed):
    rng = np.random.default_rng(seed)
    prompts = sample_prompts(rng)
    tree = build_tree(prompts, SUFFIXES)
    sequences = rng.integers(len(prompts), size=20)
    first_columns = rng.integers([len(prompts[index]) for index in sequences])
    topology, _, stops = tree.copy_branches(sequences, first_columns)
    starts = [len(tree.topology), *stops[:-1]]
    for index, column, start, stop in zip(sequences, first_columns, starts, stops, strict=True):
        for suffix, node in zip(SUFFIXES, range(stop - len(SUFFIXES), stop), strict=True):
            path = get_path(topology, node)
            assert get_tokens(topology, node) == prompts[index] + suffix
            assert max(path[:column], default=0) < len(tree.topology)
            assert min(path[column:]) == start


@parametrize_seeds
@pytest.mark.parametrize("window", [None, 5])
def test_iter_packed_batches_attends_to_each_ancestor_exactly_once(seed, window):
    topology, batches = sample_batches(seed)
    for batch in batches:
        key_nodes = np.r_[batch.cached_node_ids.array, batch.node_range][batch.kv_indices.array]
        mask = batch.build_attention_mask(torch.device("cpu"), window).numpy()
        for (row, slot), node in np.ndenumerate(batch.node_ids):
            expected = get_path(topology, node)[-(window or 0) :]
            assert key_nodes[row][mask[row, slot]].tolist() == expected


@pytest.mark.parametrize("seed", range(11))
def test_causal_layout_puts_each_node_after_its_ancestors(seed, monkeypatch):
    monkeypatch.setattr(
        packed_batch, "_GATHER_COST", -(10**6)
    )  # favors the layout with more tokens
    topology, batches = sample_batches(seed)
    for batch in batches:
        layout = batch.causal_layout
        key_nodes = np.r_[batch.cached_node_ids.array, batch.node_range][layout.kv_indices.array]
        lengths = [length for count, length in layout.group_shapes for _ in range(count)]
        row_starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        for node, index in zip(batch.node_ids.flat, layout.output_indices.array.flat, strict=True):
            assert batch.node_ids.flat[layout.query_indices.array[index]] == node
            assert key_nodes[row_starts[index] : index + 1].tolist() == get_path(topology, node)


def test_iter_packed_batches_uses_causal_attention_for_long_unrelated_prompts_only():
    rng = np.random.default_rng(0)
    unrelated = [[0, *rng.integers(1000, size=length)] for length in (300, 400, 500, 600)]
    batches = list(iter_packed_batches(build_tree(unrelated).topology, 1024, 1024))
    assert all(batch.causal_layout for batch in batches)
    assert max(len(batch.cached_node_ids.array) for batch in batches) == 1  # no prompt is cut
    few_shot = [[*range(100), token] for token in range(200)]
    (batch,) = iter_packed_batches(build_tree(few_shot).topology, 1024, 1024)
    assert batch.causal_layout is None
