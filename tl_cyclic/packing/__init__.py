"""Prefix trees, their layout as packed batches, and their KV cache."""

from .kv_cache import KVCache, PackedHeads
from .packed_batch import CausalLayout, PackedBatch, iter_packed_batches
from .prefix_tree import PrefixTree, TreeTopology
from .sequences import TokenSequences, concatenate_ranges
from .tensors import DeviceCachedArray, TensorBuffer
