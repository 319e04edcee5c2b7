"""Run a token table as prompts, and locate a table's rows among the tokens of any prompts."""

from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_cyclic.edits import Position, Site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model
from tl_cyclic.packing import concatenate_ranges
from tl_cyclic.provenance import DOCUMENT_BLOCK_COUNT, ActivationLocation, PromptKeys
from tl_cyclic.tasks import TokenTable

from .positions import (
    PerToken,
    TablePositions,
    TokenPositions,
    check_documents,
    is_all_positions,
    resolve_positions,
)
from .prompt_hashes import hash_prompts
from .tokenized import TokenizedPrompts
from .tokens import hash_vocabulary


class WindowedPrompts(TokenizedPrompts):
    """The windows that hold the rows of a token table. Positions refer to the documents.

    Args:
        is_truncated: Whether a window ends at its last row, which is exact for a causal model.

    Attributes:
        table: The token table.
        rows: The token at which each of its rows is read.
    """

    def __init__(self, model: Model, table: TokenTable, is_truncated: bool) -> None:
        self.table = table
        corpus = table.corpus
        if corpus.vocabulary_hash != hash_vocabulary(model):
            raise InvalidValueError(
                "The token table is from another tokenizer. Call `label_tokens` with this model."
            )
        self._row_documents, positions = table.locate_rows()
        self._windows, window_indices = corpus.find_windows(self._row_documents, positions)
        documents, starts, stops = self._windows
        if is_truncated:
            stops[:] = 0
            np.maximum.at(stops, window_indices, positions + 1)
        bos = corpus.token_ids[: corpus.bos_count].tolist()
        offsets = corpus.starts[documents]
        ranges = map(slice, offsets + starts, offsets + stops, strict=True)
        super().__init__(model, [bos + corpus.token_ids[ids].tolist() for ids in ranges])
        columns = positions - starts[window_indices] + corpus.bos_count
        rows = np.arange(len(table))
        self.rows = TablePositions.from_tokens(window_indices, columns, rows, self.lengths)

    @property
    def caller_count(self) -> int:
        return len(self.table.corpus.names)

    def describe_prompt(self, index: int) -> str:
        return f"document {self.table.corpus.names[self._windows.documents[index]]!r}"

    def get_next_token_ids(self, prompt_indices: PerToken, positions: PerToken) -> PerToken:
        """Return the token after each of these. At the end of a document, it is arbitrary."""
        corpus = self.table.corpus
        documents, starts, _ = (array[prompt_indices] for array in self._windows)
        indices = corpus.starts[documents] + starts - corpus.bos_count + positions + 1
        return corpus.token_ids.take(indices, mode="clip").astype(np.int64)

    def resolve_positions(self, position: Position) -> TokenPositions:
        """Select the tokens at `position` in every window that has them, even as its context."""
        corpus = self.table.corpus
        if isinstance(position, TokenTable):
            check_documents(position, corpus.lengths, corpus.token_ids)
            return self._select_tokens(*position.locate_rows(), np.arange(len(position)))
        if is_all_positions(position):
            selection = resolve_positions(position, self.lengths)
            return TokenPositions(selection.start_positions, True, self._windows.documents)
        documents = np.unique(self._windows.documents)
        lengths = np.full_like(corpus.lengths, np.iinfo(np.int32).max)  # unused ones have any
        lengths[documents] = corpus.lengths[documents]
        positions = resolve_positions(position, lengths, "document").start_positions
        return self._select_tokens(documents, positions[documents], documents)

    def get_location(self, layer: int, site: Site, position: Position) -> ActivationLocation:
        return ActivationLocation(self.get_model_fingerprint(site), layer, None)

    @cached_property
    def keys(self) -> PromptKeys:
        return compute_document_keys(self.table)

    def _select_tokens(
        self, documents: PerToken, positions: PerToken, row_indices: PerToken
    ) -> TablePositions:
        """Return every occurrence of these tokens of the documents in the windows."""
        corpus = self.table.corpus
        indices = corpus.starts[documents] + positions
        order = indices.argsort(kind="stable")
        offsets = corpus.starts[self._windows.documents]
        starts = self._windows.starts

        def find_range(lower: Int[np.ndarray, " window"], upper: np.ndarray) -> tuple:
            first, stop = indices[order].searchsorted([offsets + lower, offsets + upper])
            tokens = order[concatenate_ranges(first, stop - first)]
            return np.repeat(np.arange(len(self)), stop - first), tokens

        bos_windows, bos_tokens = find_range(0 * starts, 0 * starts + corpus.bos_count)
        windows, tokens = find_range(starts, self._windows.stops)
        columns = positions[tokens] - starts[windows] + corpus.bos_count
        return TablePositions.from_tokens(
            np.append(bos_windows, windows),
            np.append(positions[bos_tokens], columns),
            row_indices[np.append(bos_tokens, tokens)],
            self.lengths,
        )


def compute_document_keys(table: TokenTable) -> PromptKeys:
    """Return the keys of each row: the block of its document that it is in, and that document."""
    corpus = table.corpus
    documents, positions = table.locate_rows()
    token_ids = np.split(corpus.token_ids, corpus.starts[1:])
    hashes = hash_prompts(tuple(ids[corpus.bos_count :].tolist()) for ids in token_ids)[documents]
    ranks = pd.Series(positions).groupby(hashes).rank(method="dense", pct=True).to_numpy()
    blocks = np.ceil((DOCUMENT_BLOCK_COUNT * ranks).round(9)).astype(np.uint64)
    return np.column_stack([blocks, hashes])
