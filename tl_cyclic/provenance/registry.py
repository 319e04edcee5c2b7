"""The activation rows that this process has recorded, with their locations and prompts.

An array cannot carry metadata through slicing, `.numpy()` and scikit-learn's splitters. So each
recorded row is identified by a hash of its values, which an estimator looks up when it is fitted.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from math import prod
from threading import Lock
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64
from xxhash import xxh3_64_intdigest

from tl_cyclic.preprocessing import Array, RowMatcher, RowSketch, select_sample_columns, to_numpy

from .location import ActivationLocation

type Tensor = Any  # a torch tensor; this package does not import torch
type RowLoader = Callable[[], Float[Tensor, "prompt *token width"] | None]

RowHashes = UInt64[np.ndarray, " row"]
# Hashes of each prompt's tokens, and of its messages or text. Format 2 hashed a conversation's
# rendered text, which could contain the current date, so loading adds FORMAT_2_KEY to its hashes.
PromptKeys = UInt64[np.ndarray, "prompt key"]
FORMAT_2_KEY = np.uint64(0)
# The keys of a token table's row are a block of its document, from 1 to this count, and its hash.
DOCUMENT_BLOCK_COUNT = 5

_VALUES_PER_BATCH = 2**17
_KEY_COLUMNS = 128
_CASTS = ("float", "half", "bfloat16")  # the tensor methods after which a row is still identified


def mark_format_2_keys(keys: PromptKeys) -> PromptKeys:
    """Append `FORMAT_2_KEY` to the hashes of each prompt."""
    return np.pad(keys, ((0, 0), (0, 1)), constant_values=FORMAT_2_KEY)


def hash_rows(X: Float[Array, "row *rest"]) -> RowHashes:
    """Return a 64-bit hash of each row's values in float32."""
    with np.errstate(over="ignore"):
        batches = (np.ascontiguousarray(to_numpy(batch), np.float32) for batch in _split_rows(X))
        rows = (row for batch in batches for row in batch)
        return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(X))


def _compute_row_keys(X: Float[Array, "row width"], cast: str | None = None) -> RowHashes:
    """Hash each row's leading columns, or the whole row if too few of those are nonzero.

    Args:
        cast: The member of `_CASTS` that rounds the rows first. It requires a tensor.
    """

    def round_rows(rows: Float[Array, "batch column"]) -> Float[np.ndarray, "batch column"]:
        return to_numpy(getattr(rows, cast)().float() if cast else rows)

    prefixes = round_rows(X[:, :_KEY_COLUMNS])
    keys = hash_rows(prefixes)
    if X.shape[1] > _KEY_COLUMNS:
        sparse_indices = np.flatnonzero(np.count_nonzero(prefixes, axis=1) < _KEY_COLUMNS // 2)
        batch_size = max(1, _VALUES_PER_BATCH // X.shape[1])
        for start in range(0, len(sparse_indices), batch_size):
            indices = sparse_indices[start : start + batch_size]
            keys[indices] = hash_rows(round_rows(X[indices]))
    return keys


def _split_rows(X: Float[Array, "row *rest"]) -> Iterator[Float[Array, "batch *rest"]]:
    """Yield batches of rows that are small enough to stay in the CPU cache."""
    batch_size = max(1, _VALUES_PER_BATCH // max(1, prod(X.shape[1:])))
    for start in range(0, len(X), batch_size):  # `gen_batches` validates too slowly for this loop
        yield X[start : start + batch_size]


def _cast_rows(rows: Float[Tensor, "row width"]) -> list[Float[Tensor, "row width"]]:
    """Return `rows` rounded by each of `_CASTS`, in float32."""
    return [getattr(rows, cast)().float() for cast in _CASTS]


def _isin_sorted(hashes: RowHashes, sorted_hashes: RowHashes) -> Bool[np.ndarray, " row"]:
    """Return `np.isin(hashes, sorted_hashes)` by binary search."""
    return sorted_hashes[sorted_hashes.searchsorted(hashes) % len(sorted_hashes)] == hashes


@dataclass(frozen=True, eq=False)
class Match:
    """A registry entry that contains some of the queried rows.

    Attributes:
        location: The location at which the entry was recorded.
        prompts: The keys of the prompts that gave the matched rows, or None if they are unknown.
        row_mask: True for each queried row that the entry contains.
        is_whole_entry: True if the query is exactly the entry's rows, in the same order.
    """

    location: ActivationLocation
    prompts: PromptKeys | None
    row_mask: Bool[np.ndarray, " row"]
    is_whole_entry: bool = False


class RegistryEntry:
    """One layer of one recording, with its tokens flattened into rows.

    Attributes:
        hashes: The hash of each row after each of `_CASTS`.
        column_sample: A few columns of each row, which identify it after per-column scaling.
        has_documents: Whether `prompts` has the key of each row's document.
    """

    def __init__(
        self,
        layer: Float[Tensor, "prompt *token width"],
        location: ActivationLocation,
        prompts: PromptKeys | None,
    ) -> None:
        self.has_documents = prompts is not None and (prompts[:1, 0] <= DOCUMENT_BLOCK_COUNT).any()
        self.location = location
        self.prompts = prompts
        self.width = layer.shape[-1]
        rows = layer.detach().reshape(-1, self.width)
        self.row_count = len(rows)
        self.hashes = np.stack([_compute_row_keys(rows, cast) for cast in _CASTS])
        self.column_sample = rows[:, select_sample_columns(self.width).tolist()]

    def find_rows(self, X: Float[Array, "query width"]) -> Int[np.ndarray, " query"]:
        """Return the index of each row of `X` among this entry's, or -1."""
        hashes = _compute_row_keys(X)
        if any(np.array_equal(cast_hashes, hashes) for cast_hashes in self.hashes):
            return np.arange(len(X))
        all_hashes = self.hashes.ravel()
        order = all_hashes.argsort(kind="stable")
        indices = order[all_hashes.searchsorted(hashes, sorter=order) % len(order)]
        return np.where(all_hashes[indices] == hashes, indices % self.row_count, -1)

    def get_prompts(self, row_mask: Bool[np.ndarray, " row"]) -> PromptKeys | None:
        """Return the keys of the prompts that gave the selected rows, or None if unknown."""
        if self.prompts is None:
            return None
        return self.prompts[row_mask.reshape(len(self.prompts), -1).any(axis=1)]


@dataclass(eq=False)
class _Registration:
    entry: RegistryEntry
    sorted_hashes: RowHashes
    load_rows: RowLoader | None = None


class ActivationRegistry:
    """A least-recently-used index from recorded rows to their locations and prompts.

    It stores hashes and a few columns of each row, and never keeps a recording in memory.

    Args:
        max_rows, max_entries: The limits beyond which the oldest entries are evicted. The newest
            entry is never evicted.
    """

    def __init__(self, max_rows: int = 2**23, max_entries: int = 2**11) -> None:
        self.max_rows = max_rows
        self.max_entries = max_entries
        self._registrations: OrderedDict[Hashable, _Registration] = OrderedDict()
        self._lock = Lock()

    def register_activations(
        self,
        key: Hashable,
        build_entry: Callable[[], RegistryEntry],
        load_rows: RowLoader | None = None,
    ) -> RegistryEntry:
        """Make the entry for `key` the most recently used one, and return it.

        Args:
            build_entry: The entry's factory, which is called only if `key` is not registered.
            load_rows: A function that returns the entry's rows, or None once they are unavailable.
        """
        registration = self._registrations.get(key)
        if registration is None:
            entry = build_entry()
            registration = _Registration(entry, np.sort(entry.hashes, axis=None))
        registration.load_rows = load_rows or registration.load_rows
        with self._lock:
            self._registrations[key] = registration
            self._registrations.move_to_end(key)
            self._evict_entries()
        return registration.entry

    def clear(self) -> None:
        """Remove every entry."""
        with self._lock:
            self._registrations.clear()

    def find_matches(self, X: Float[Array, "row width"]) -> list[Match]:
        """Return the entries that contain a row of `X`, exactly or rounded to half precision."""
        matches = []
        hashes, entry_masks = self._search_hashes(X)
        sorted_hashes = np.sort(hashes) if entry_masks else hashes
        for entry, row_mask in entry_masks:
            entry_mask = _isin_sorted(entry.hashes, sorted_hashes).any(axis=0)
            is_whole_entry = any(
                np.array_equal(cast_hashes, hashes) for cast_hashes in entry.hashes
            )
            matches.append(
                Match(entry.location, entry.get_prompts(entry_mask), row_mask, is_whole_entry)
            )
        return matches

    def find_locations(
        self, X: Float[Array, "row width"]
    ) -> list[tuple[ActivationLocation, np.ndarray]]:
        """Return each location of a nonzero row of `X`, with a mask of the rows recorded there."""
        hashes, entry_masks = self._search_hashes(X)
        is_nonzero = hashes != _hash_zero_row(X.shape[1])
        return [(entry.location, row_mask & is_nonzero) for entry, row_mask in entry_masks]

    def list_document_entries(self, width: int) -> list[RegistryEntry]:
        """Return the entries that were recorded from a token table, the most recent first."""
        entries = (registration.entry for registration in self._get_registrations(width))
        return [entry for entry in entries if entry.has_documents][::-1]

    def find_projected_matches(self, sketch: RowSketch) -> list[Match]:
        """Return the entries that contain a row whose projection is one of `sketch.points`.

        This identifies rows of which only a linear transform is known. After per-column scaling,
        the column samples suffice. Any other transform needs rows that can still be loaded.
        """
        sample_sketch = sketch.restrict_to_sample_columns()
        matcher = RowMatcher(sample_sketch or sketch)
        matches = []
        for registration in self._get_registrations(len(sketch.directions)):
            entry = registration.entry
            if sample_sketch:
                rows = entry.column_sample
            else:
                rows = registration.load_rows() if registration.load_rows else None
            if rows is None:
                continue
            rows = rows.reshape(entry.row_count, -1)
            entry_mask, row_mask = _match_projections(matcher, rows)
            if rows[entry_mask].any():  # a row of zeros does not identify an entry
                matches.append(Match(entry.location, entry.get_prompts(entry_mask), row_mask))
        return matches

    def _search_hashes(
        self, X: Float[Array, "row width"]
    ) -> tuple[RowHashes, list[tuple[RegistryEntry, Bool[np.ndarray, " row"]]]]:
        """Return the hashes of `X`, and each entry that has a nonzero row of it, with a row mask.

        A row of zeros, which is common among sparse features, does not identify an entry.
        """
        registrations = self._get_registrations(X.shape[1])
        hashes = _compute_row_keys(X if registrations else X[:0])
        order = np.argsort(hashes)  # sorted queries make the binary searches cache-friendly
        sorted_hashes = hashes[order]
        is_nonzero = sorted_hashes != _hash_zero_row(X.shape[1])
        entry_masks = []
        for registration in registrations:
            is_registered = _isin_sorted(sorted_hashes, registration.sorted_hashes)
            if (is_registered & is_nonzero).any():
                row_mask = np.empty_like(is_registered)
                row_mask[order] = is_registered
                entry_masks.append((registration.entry, row_mask))
        return hashes, entry_masks

    def _get_registrations(self, width: int) -> list[_Registration]:
        with self._lock:
            return [item for item in self._registrations.values() if item.entry.width == width]

    def _evict_entries(self) -> None:
        """Remove the oldest entries until both limits hold, or one entry remains."""
        row_count = sum(item.entry.row_count for item in self._registrations.values())
        while len(self._registrations) > (1 if row_count > self.max_rows else self.max_entries):
            _, evicted = self._registrations.popitem(last=False)
            row_count -= evicted.entry.row_count


def _hash_zero_row(width: int) -> np.uint64:
    return _compute_row_keys(np.zeros((1, width)))[0]


def _match_projections(
    matcher: RowMatcher, rows: Float[Tensor, "row width"]
) -> tuple[Bool[np.ndarray, " row"], Bool[np.ndarray, " point"]]:
    """Return masks of the `rows` and of the matcher's points that match after any of `_CASTS`."""
    batch_masks = []
    point_mask = np.zeros(matcher.point_count, dtype=bool)
    for batch in _split_rows(rows):
        indices = np.array([matcher.find_points(to_numpy(cast)) for cast in _cast_rows(batch)])
        point_mask[indices[indices >= 0]] = True
        batch_masks.append((indices >= 0).any(axis=0))
    return np.concatenate(batch_masks), point_mask


REGISTRY = ActivationRegistry()
