"""`label_tokens`: tokenize documents, and label each token."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import batched, chain
from typing import Any
from unicodedata import combining

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Model, check_model, get_tokenizer_lock, unwrap_compiled_model
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.tasks import TOKEN_COLUMNS, Corpus, DocumentLabeller, TokenTable

from .tokens import get_bos_tokens, hash_vocabulary

MAX_CHARACTERS = 10**9
_DOCUMENTS_PER_CALL = 64
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DEFAULT_OVERLAP_DIVISOR = 8

Labeller = Callable[[str, int, int], Any]
Spans = Int[np.ndarray, "token 2"]


def label_tokens(
    model: Model,
    documents: str | Iterable[str] | Mapping[Any, str],
    /,
    *,
    window: int | None = None,
    overlap: int | None = None,
    prepend_bos: bool | None = None,
    **labellers: Labeller | Sequence,
) -> TokenTable:
    """Tokenize documents, and return a table with a row for each token and a column for each label.

    Args:
        model: A TransformerLens model. Only its tokenizer is run.
        documents: Texts, or a mapping from names to texts. An empty document has no rows.
        window: The maximum number of tokens in a forward pass, by default the model's context. A
            longer document runs in windows, each of which starts with BOS if the document does.
        overlap: The number of tokens that a window repeats from the previous one, as context for
            its own. By default, an eighth of `window`.
        prepend_bos: Whether to prepend BOS, by default as the model does. It is never added twice.
        **labellers: For each label, a function `(text, start, end)` of a document and a token's
            character span in it, which may return None or NaN. Or a ready column: a value for each
            token, a list of them for each document, or one value for each document.

    Example:
        >>> tokens = tc.label_tokens(model, ["On Monday", "No"], length=lambda text, i, j: j - i)
        >>> tokens.query("length > 2").table
           document  position    token next_token  length
        1         0         2   Monday        NaN       7
    """
    check_model(model)
    model = unwrap_compiled_model(model)
    texts = _read_documents(documents)
    bos = get_bos_tokens(model, prepend_bos)
    window, overlap = _resolve_window(model, window, overlap, len(bos))
    for name in set(labellers) & set(TOKEN_COLUMNS):
        raise InvalidValueError(f"A label cannot be named {name!r}, as in {TOKEN_COLUMNS}.")

    functions = {name: labeller for name, labeller in labellers.items() if callable(labeller)}
    columns: dict[str, list] = {name: [] for name in ("token", "next_token", *functions)}
    token_ids = []
    for (name, text), (ids, spans) in zip(texts.items(), _encode(model, texts), strict=True):
        if tuple(ids[: len(bos)]) == bos:
            ids = ids[len(bos) :]
            spans = spans[len(bos) :]
        token_ids.append(np.array([*bos, *ids], dtype=np.int32))
        # A normalizer leaves out of a span the combining marks that it composes.
        for index in np.flatnonzero(spans[:, 1] < np.append(spans[1:, 0], len(text))):
            while spans[index, 1] < len(text) and combining(text[spans[index, 1]]):
                spans[index, 1] += 1
        # A character that spans several tokens is in the text of the last.
        stops = np.minimum(spans[:, 1], np.append(spans[1:, 0], len(text))).tolist()
        tokens = [text[start:stop] for start, stop in zip(spans[:, 0], stops, strict=True)]
        columns["token"] += tokens
        columns["next_token"] += [*tokens[1:], None][: len(tokens)]
        for label, function in functions.items():
            columns[label].extend(_call_labeller(function, label, name, text, spans))

    lengths = np.array(list(map(len, token_ids)))
    counts = lengths - len(bos)
    table = pd.DataFrame(
        {
            "document": pd.Index(list(texts)).repeat(counts),
            "position": np.concatenate([np.arange(len(bos), length) for length in lengths]),
            **{name: pd.array(columns.pop(name), dtype="str") for name in TOKEN_COLUMNS[2:]},
        }
    )
    for label, labeller in labellers.items():
        is_function = label in functions
        table[label] = (
            columns.pop(label) if is_function else _expand(labeller, label, texts, counts)
        )
    all_ids = np.concatenate(token_ids)
    corpus = Corpus(
        list(texts), all_ids, lengths, len(bos), window, overlap, hash_vocabulary(model)
    )
    return TokenTable(table, corpus)


def _read_documents(documents: str | Iterable[str] | Mapping[Any, str]) -> dict[Any, str]:
    """Return each validated text by its name or index."""
    if isinstance(documents, str):
        documents = [documents]
    if isinstance(documents, pd.DataFrame) or not isinstance(documents, Iterable):
        raise InvalidTypeError(f"`documents` must be texts; got a {type(documents).__name__}.")
    texts = {}
    character_count = 0
    for name, text in documents.items() if isinstance(documents, Mapping) else enumerate(documents):
        if not isinstance(text, str):
            raise InvalidTypeError(f"Document {name!r} must be a text; got {text!r:.60}.")
        if _SURROGATE.search(text):
            raise InvalidValueError(f"Document {name!r} has a lone surrogate, which is not text.")
        character_count += len(text) + 1
        if character_count > MAX_CHARACTERS:
            raise InvalidValueError(f"`documents` must have at most {MAX_CHARACTERS:,} characters.")
        texts[name] = text
    if not texts:
        raise InvalidValueError("`documents` is empty.")
    return texts


def _resolve_window(
    model: Model, window: int | None, overlap: int | None, bos_count: int
) -> tuple[int, int]:
    """Return `window` and `overlap`, validated and with their defaults."""
    window = model.cfg.n_ctx if window is None else window
    if not isinstance(window, int | np.integer) or not bos_count < window <= model.cfg.n_ctx:
        raise InvalidValueError(
            f"`window` must be a number of tokens from {bos_count + 1} to the model's context of "
            f"{model.cfg.n_ctx:,}; got {window!r:.60}."
        )
    window = int(window)
    overlap = window // _DEFAULT_OVERLAP_DIVISOR if overlap is None else overlap
    if not isinstance(overlap, int | np.integer) or not 0 <= overlap < window - bos_count:
        raise InvalidValueError(
            f"`overlap` must be a number of tokens from 0 to {window - bos_count - 1}, for "
            f"window={window}; got {overlap!r:.60}."
        )
    return window, int(overlap)


def _encode(model: Model, texts: Mapping[Any, str]) -> Iterator[tuple[list[int], Spans]]:
    """Yield the token ids of each text, and their spans including any whitespace."""
    with get_tokenizer_lock(model.tokenizer):
        tokenizer = deepcopy(model.tokenizer.backend_tokenizer)
    tokenizer.post_processor = None  # it can trim the whitespace from spans
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for batch in batched(texts.values(), _DOCUMENTS_PER_CALL, strict=False):
        for encoding in tokenizer.encode_batch(batch, add_special_tokens=False):
            yield encoding.ids, np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2)


def _call_labeller(
    labeller: Labeller, label: str, document: Any, text: str, spans: Spans
) -> Iterable:
    """Return the label of each token of one document."""
    try:
        if isinstance(labeller, DocumentLabeller):
            labels = labeller.label_spans(text, *spans.T)
            return labels.tolist() if isinstance(labels, np.ndarray) else labels
        return [labeller(text, start, end) for start, end in spans.tolist()]
    except Exception as error:
        raise InvalidValueError(
            f"The labeller `{label}(text, start, end)` failed on document {document!r}, "
            f"{text[:40]!r}: {type(error).__name__}: {error}"
        ) from error


def _expand(
    column: Any, label: str, documents: Iterable, counts: Int[np.ndarray, " document"]
) -> Any:
    """Return a ready column with one value for each token."""
    if isinstance(column, Mapping) or not pd.api.types.is_list_like(column):
        raise InvalidTypeError(f"`{label}` must be a function or a list; got {column!r:.60}.")
    values = to_numpy(column).tolist() if hasattr(column, "detach") else list(column)
    if len(values) == len(counts) and all(map(pd.api.types.is_list_like, values)):
        for document, labels, count in zip(documents, values, counts, strict=True):
            if len(labels) != count:
                raise InvalidValueError(
                    f"`{label}` has {len(labels):,} values for document {document!r}, which has "
                    f"{count:,} tokens without BOS."
                )
        return list(chain.from_iterable(np.asarray(labels).tolist() for labels in values))
    if len(values) == counts.sum():
        return values
    if len(values) == len(counts):
        return pd.Series(values).repeat(counts).array
    raise InvalidValueError(
        f"`{label}` must have a value for each of {counts.sum():,} tokens (without BOS) or of "
        f"{len(counts):,} documents; got {len(values):,}."
    )
