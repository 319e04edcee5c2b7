"""Token sequences of different lengths in one flat array."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from jaxtyping import Int

PerSequence = Int[np.ndarray, " sequence"]


def concatenate_ranges(
    starts: Int[np.ndarray, " range"] | int, lengths: Int[np.ndarray, " range"]
) -> Int[np.ndarray, " index"]:
    """Return the integers of each `range(start, start + length)`, in one array."""
    offsets = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return offsets + np.arange(len(offsets))


class TokenSequences:
    """Nonempty token sequences.

    Attributes:
        tokens: The concatenated token ids.
        lengths, starts: The length of each sequence, and the index of its first token in `tokens`.
    """

    def __init__(self, tokens: Int[np.ndarray, " token"], lengths: PerSequence) -> None:
        self.tokens = tokens
        self.lengths = lengths
        self.starts = lengths.cumsum() - lengths

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> TokenSequences:
        """Flatten `sequences` of token ids."""
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls(np.fromiter(chain.from_iterable(sequences), np.int64, lengths.sum()), lengths)

    def select(self, indices: PerSequence) -> TokenSequences:
        """Return the sequences at `indices`."""
        lengths = self.lengths[indices]
        token_indices = concatenate_ranges(self.starts[indices], lengths)
        return TokenSequences(self.tokens[token_indices], lengths)

    def argsort(self) -> PerSequence:
        """Return the indices of a stable lexicographic sort."""
        data = self.tokens.astype(">u4").tobytes()  # big-endian bytes compare as the ids do
        stops = (4 * self.lengths.cumsum()).tolist()
        keys = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.int64)

    def count_common_prefixes(self) -> PerSequence:
        """Return the number of leading tokens that each sequence shares with the previous one."""
        previous_lengths = np.append(0, self.lengths)[:-1]
        previous_indices = np.arange(len(self.tokens)) - np.repeat(previous_lengths, self.lengths)
        mismatches = np.flatnonzero(np.append(self.tokens != self.tokens[previous_indices], True))
        match_lengths = mismatches[mismatches.searchsorted(self.starts)] - self.starts
        return np.minimum(match_lengths, np.minimum(self.lengths, previous_lengths))

    def with_extra_keys(self, positions: PerSequence, keys: PerSequence) -> TokenSequences:
        """Replace each token at `positions` with an unused id for the pair of it and its key."""
        tokens = self.tokens.copy()
        indices = self.starts + positions
        pairs = tokens[indices] * (keys.max() + 1) + keys
        tokens[indices] = tokens.max() + 1 + np.unique(pairs, return_inverse=True)[1]
        return TokenSequences(tokens, self.lengths)
