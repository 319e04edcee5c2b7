"""A table with a row for each token of some documents, and the windows in which those are run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_cyclic.errors import InvalidTypeError, InvalidValueError

TOKEN_COLUMNS = ("document", "position", "token", "next_token")

PerRow = Int[np.ndarray, " row"]
PerWindow = Int[np.ndarray, " window"]


class Windows(NamedTuple):
    """The prompts that cover some documents. Each is BOS, if any, and then a range of tokens.

    Attributes:
        documents: The index of each window's document.
        starts, stops: The range of positions in that document, which excludes BOS.
    """

    documents: PerWindow
    starts: PerWindow
    stops: PerWindow


@dataclass(frozen=True, eq=False)
class Corpus:
    """Tokenized documents.

    Attributes:
        names: The value of each document in the column `document`.
        token_ids: The documents' concatenated tokens, each with its BOS.
        lengths: The number of tokens in each document, with its BOS.
        bos_count: The number of tokens that precede each document's text.
        window, overlap: The arguments of `label_tokens`.
        vocabulary_hash: A hash that identifies the tokenizer.
    """

    names: list
    token_ids: Int[np.ndarray, " token"]
    lengths: Int[np.ndarray, " document"]
    bos_count: int
    window: int
    overlap: int
    vocabulary_hash: str

    @property
    def starts(self) -> Int[np.ndarray, " document"]:
        """The index in `token_ids` of each document's first token."""
        return self.lengths.cumsum() - self.lengths

    def find_windows(self, documents: PerRow, positions: PerRow) -> tuple[Windows, PerRow]:
        """Return the windows in which these tokens are read, and the index of each token's."""
        capacity = self.window - self.bos_count
        stride = capacity - self.overlap
        indices = np.maximum(positions - self.bos_count - self.overlap, 0) // stride
        multiplier = int(indices.max()) + 1
        keys, window_indices = np.unique(documents * multiplier + indices, return_inverse=True)
        window_documents, indices = np.divmod(keys, multiplier)
        starts = self.bos_count + indices * stride
        stops = np.minimum(starts + capacity, self.lengths[window_documents])
        return Windows(window_documents, starts, stops), window_indices


@dataclass(frozen=True, eq=False, repr=False)
class TokenTable:
    """The result of `label_tokens`: prompts for `record`, or the `position` of an edit.

    `query` and indexing select rows. A row is identified by its `document` and `position`, so the
    table can be sorted and given more columns.

    Attributes:
        table: One row for each token except BOS. `document` is the index or name of its document,
            and `position` its index there, where BOS is 0 if present. `token` is its text, and
            `next_token` is missing at the end of a document. The other columns are the labels.
        corpus: The tokens of the whole documents, which are the context of any selection.
    """

    table: pd.DataFrame
    corpus: Corpus

    def query(self, expression: str) -> TokenTable:
        """Return the rows that satisfy `expression`, as in `pandas.DataFrame.query`."""
        mask = self.table.eval(expression, level=1)
        if not pd.api.types.is_bool_dtype(mask):
            raise InvalidValueError(f"The query {expression!r} must be true or false for each row.")
        return self[mask]

    def __getitem__(self, rows: Any) -> TokenTable:
        """Return the rows that a boolean mask, a slice or an array of row numbers selects."""
        if isinstance(rows, str):
            raise InvalidTypeError(f"Indexing selects rows. For a column, use `.table[{rows!r}]`.")
        if isinstance(rows, pd.Series) and pd.api.types.is_bool_dtype(rows):
            return TokenTable(self.table.loc[rows], self.corpus)  # aligned by index
        indices = rows if isinstance(rows, slice) else np.atleast_1d(rows)
        return TokenTable(self.table.iloc[indices], self.corpus)

    def __len__(self) -> int:
        return len(self.table)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return a 0-dimensional array, since a table is one `position` for all prompts."""
        scalar = np.empty((), dtype=object)
        scalar[()] = self
        return scalar

    def __repr__(self) -> str:
        document_count = self.table["document"].nunique()
        return f"TokenTable({len(self):,} tokens of {document_count:,} documents)"

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=20)

    def locate_rows(self) -> tuple[PerRow, PerRow]:
        """Return the document index and the position of each row."""
        corpus = self.corpus
        if self.table.empty:
            raise InvalidValueError(
                "The token table has no rows: its query selects no token of its "
                f"{len(corpus.names):,} documents."
            )
        documents = pd.Index(corpus.names).get_indexer(self.table["document"])
        positions = self.table["position"].to_numpy(np.int64)
        is_valid = (positions >= corpus.bos_count) & (positions < corpus.lengths[documents])
        is_valid &= documents >= 0
        if not is_valid.all():
            row = self.table.iloc[is_valid.argmin()]
            raise InvalidValueError(
                f"The token table has position {row['position']} of document {row['document']!r}, "
                "which does not exist. Do not modify the columns `document` and `position`."
            )
        return documents, positions
