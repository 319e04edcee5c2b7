"""Resolve a `position` argument to token indices in each prompt."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from jaxtyping import Bool, Int

from tl_cyclic.edits import Position
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.packing import concatenate_ranges
from tl_cyclic.provenance import EARLIER_TOKEN, LAST_TOKEN
from tl_cyclic.tasks import TokenTable

ALL_POSITIONS = "all"
PerPromptIntegers = Int[np.ndarray, " prompt"]
Mask = Bool[np.ndarray, "row column"]
PerToken = Int[np.ndarray, " token"]

_KEY_STRIDE = 2**32


@dataclass(frozen=True, eq=False)
class TokenPositions:
    """The selected tokens of each prompt.

    Attributes:
        start_positions: The index of the first selected token, from the start of its prompt.
        is_all: Whether all the following tokens are selected too.
        caller_indices: The caller's index of each prompt, if that is not its index in the job.
    """

    start_positions: PerPromptIntegers
    is_all: bool = False
    caller_indices: PerPromptIntegers | None = None

    def get_token_indices(
        self, prompt_indices: Int[np.ndarray, " sequence"], lengths: Int[np.ndarray, " sequence"]
    ) -> tuple[PerToken, PerToken]:
        """Return the sequence index and the position of each selected token.

        Args:
            prompt_indices: The index of the prompt that each sequence starts with.
            lengths: The number of tokens in each sequence.
        """
        if not self.is_all:
            return np.arange(len(prompt_indices)), self.start_positions[prompt_indices]
        sequence_indices, positions = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        return sequence_indices, positions

    def find_caller_indices(self, prompt_indices: PerToken, positions: PerToken) -> PerToken:
        """Return the index that a `PromptEdit` receives for each token, or -1 if not selected."""
        is_selected = self.is_all | (positions == self.start_positions[prompt_indices])
        if self.caller_indices is not None:
            prompt_indices = self.caller_indices[prompt_indices]
        return np.where(is_selected & (positions >= 0), prompt_indices, -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePositions(TokenPositions):
    """Any number of tokens in each prompt. A prompt with none starts at its last token.

    Attributes:
        keys: The sorted values of `prompt_index * _KEY_STRIDE + position`.
        row_indices: The caller's index of each key, such as its row in a token table.
    """

    keys: PerToken
    row_indices: PerToken

    @classmethod
    def from_tokens(
        cls, prompt_indices: PerToken, positions: PerToken, rows: PerToken, lengths: np.ndarray
    ) -> TablePositions:
        """Select these tokens, in prompts of the given `lengths`."""
        keys = prompt_indices * _KEY_STRIDE + positions
        order = keys.argsort(kind="stable")
        start_positions = lengths - 1
        np.minimum.at(start_positions, prompt_indices, positions)
        return cls(start_positions, keys=keys[order], row_indices=rows[order])

    def get_token_indices(
        self, prompt_indices: Int[np.ndarray, " sequence"], lengths: Int[np.ndarray, " sequence"]
    ) -> tuple[PerToken, PerToken]:
        sequence_indices, indices = self.find_keys(prompt_indices)
        return sequence_indices, self.keys[indices] % _KEY_STRIDE

    def find_keys(self, prompt_indices: Int[np.ndarray, " sequence"]) -> tuple[PerToken, PerToken]:
        """Return the sequence index of each token of these prompts, and its index in `keys`."""
        starts = self.keys.searchsorted(prompt_indices * _KEY_STRIDE)
        counts = self.keys.searchsorted((prompt_indices + 1) * _KEY_STRIDE) - starts
        return np.repeat(np.arange(len(counts)), counts), concatenate_ranges(starts, counts)

    def find_caller_indices(self, prompt_indices: PerToken, positions: PerToken) -> PerToken:
        keys = prompt_indices * _KEY_STRIDE + positions
        if not self.keys.size:
            return np.full_like(keys, -1)
        indices = self.keys.searchsorted(keys) % len(self.keys)
        return np.where(self.keys[indices] == keys, self.row_indices[indices], -1)


def check_documents(
    table: TokenTable, lengths: PerPromptIntegers, token_ids: PerToken | None = None
) -> None:
    """Raise unless the prompts, with these `lengths` and tokens, are the documents of `table`."""
    corpus = table.corpus
    if len(lengths) != len(corpus.lengths):
        problem = f"it has {len(corpus.lengths):,} documents, for {len(lengths):,} prompts"
    else:
        is_different = lengths != corpus.lengths
        if token_ids is not None and not is_different.any():
            mismatches = np.flatnonzero(token_ids != corpus.token_ids)
            is_different[lengths.cumsum().searchsorted(mismatches, side="right")] = True
        if not is_different.any():
            return
        problem = f"its document {corpus.names[is_different.argmax()]!r} has other tokens"
    raise InvalidValueError(
        f"A token table as `position` must come from the documents that are run, but {problem}."
    )


def is_all_positions(position: Position) -> bool:
    return isinstance(position, str) and position == ALL_POSITIONS


def check_one_token(position: Position, operation: str) -> None:
    """Raise a ValueError that names `operation` unless `position` is one index or one slot."""
    if not isinstance(position, Integral | str) or is_all_positions(position):
        raise InvalidValueError(
            f"{operation} acts on one token, so `position` must be an index or a slot; "
            f"got {position!r:.40}."
        )


def as_position_indices(position: Position) -> Int[np.ndarray, "*prompt"]:
    """Return `position` as one index, or one for each prompt. "all" starts at index 0."""
    if isinstance(position, str) and position != ALL_POSITIONS:
        raise InvalidValueError(
            f"`position` must be an index, one for each prompt, or 'all'; got {position!r}. To use "
            "a template's slot, pass the Task itself to `record` or `intervene`, not its prompts."
        )
    indices = np.asarray(0 if is_all_positions(position) else position)
    if indices.dtype.kind not in "iu" or indices.ndim > 1:
        raise InvalidValueError(
            f"`position` must be an index, one for each prompt, or 'all'; got {position!r:.60}."
        )
    return indices.astype(int)


def describe_position(
    position: Position, is_last: Bool[np.ndarray, " prompt"] | None = None
) -> int | str | None:
    """Return the `token` of an `ActivationLocation`, or None if it is unknown or mixed.

    Args:
        is_last: Whether `position` is each prompt's last token. Without it, only a negative index
            identifies the token.
    """
    if is_all_positions(position) or isinstance(position, TokenTable):
        return None
    token: int | str
    if isinstance(position, str):
        token = position
    elif np.ndim(position):
        token = EARLIER_TOKEN
    else:
        token = int(as_position_indices(position))
    if is_last is None:
        return token if isinstance(token, int) and token < 0 else None
    if is_last.all():
        return LAST_TOKEN
    return None if is_last.any() else token


def resolve_positions(
    position: Position, lengths: PerPromptIntegers, noun: str = "prompt"
) -> TokenPositions:
    """Return `position` as non-negative indices into prompts of the given `lengths`."""
    if isinstance(position, TokenTable):
        check_documents(position, lengths)
        return TablePositions.from_tokens(
            *position.locate_rows(), np.arange(len(position)), lengths
        )
    indices = as_position_indices(position)
    if indices.ndim and indices.shape != lengths.shape:
        raise InvalidValueError(
            f"`position` must have one index for each {noun}; got {len(indices)} positions for "
            f"{len(lengths)} {noun}s."
        )
    indices = np.broadcast_to(indices, lengths.shape)
    is_out_of_range = (indices >= lengths) | (indices < -lengths)
    if is_out_of_range.any():
        prompt_index = is_out_of_range.argmax()
        raise InvalidValueError(
            f"There is no position {indices[prompt_index]} in {noun} {prompt_index}, "
            f"which has {lengths[prompt_index]} tokens."
        )
    return TokenPositions(indices % lengths, is_all_positions(position))
