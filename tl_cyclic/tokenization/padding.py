"""Identify the padding in a batch of token ids, with or without an attention mask."""

from typing import Any

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model
from tl_cyclic.preprocessing import to_numpy

from .positions import Mask
from .tokens import encode_texts


def infer_attention_mask(
    model: Model,
    shape: tuple[int, int],
    tokens: Int[np.ndarray, "row column"] | None,
    texts: str | list[str] | None,
) -> tuple[Mask, str]:
    """Infer the attention mask, taking a run of the pad id at either end of a row as padding.

    Returns:
        The mask, and the reason that the ends of the prompts are ambiguous, or "" if they are not.
    """
    tokenizer = model.tokenizer
    if getattr(tokenizer, "pad_token_id", None) is None or isinstance(texts, str):
        return np.ones(shape, dtype=bool), ""
    if tokens is None:
        ambiguity = "there are activations, but not their tokens" if shape[0] > 1 else ""
        return np.ones(shape, dtype=bool), ambiguity

    is_pad = tokens == tokenizer.pad_token_id
    left_counts = is_pad.cumprod(axis=1).sum(axis=1)
    right_counts = is_pad[:, :0:-1].cumprod(axis=1).sum(axis=1)  # column 0 is never right padding
    has_interior_pad = is_pad.sum(axis=1) > left_counts + right_counts
    left_counts[left_counts == shape[1]] = 1  # a prompt that is only BOS
    if tokenizer.pad_token_id == tokenizer.bos_token_id:
        # The longest row has no padding, so pad ids that start every row are BOS.
        left_counts -= left_counts.min()
    ambiguity = ""
    if right_counts.any() and tokenizer.pad_token_id == tokenizer.eos_token_id:
        if texts is not None:
            lengths = np.array([len(ids) for ids in encode_texts(model, texts)])
            right_counts = np.minimum(right_counts, lengths.max() - lengths)
        elif right_counts.all() or has_interior_pad.any():
            ambiguity = f"{tokenizer.pad_token!r} is both padding and a token of these prompts"
            right_counts[:] = 0  # any position that the user specifies may be a prompt token
    columns = np.arange(shape[1])
    mask = (columns >= left_counts[:, None]) & (columns < shape[1] - right_counts[:, None])
    return mask, ambiguity


def resolve_attention_mask(
    model: Model,
    shape: tuple[int, int],
    tokens: Int[np.ndarray, "row column"] | None,
    attention_mask: ArrayLike | None,
) -> Mask:
    """Validate `attention_mask`, or infer it if it is None. Ambiguous padding is an error."""
    if attention_mask is None:
        mask, ambiguity = infer_attention_mask(model, shape, tokens, None)
        if ambiguity:
            raise InvalidValueError(
                f"Cannot tell where each prompt ends: {ambiguity}. Pass the batch's "
                "`attention_mask` to `tc.record`, or for a cache to `tc.from_cache`."
            )
        return mask
    mask = np.asarray(to_numpy(attention_mask)) != 0
    if mask.shape != shape:
        raise InvalidValueError(
            f"`attention_mask` must have the batch's shape {list(shape)}; got {list(mask.shape)}."
        )
    return mask


def strip_padding(model: Model, batch: Any, attention_mask: ArrayLike | None = None) -> Any:
    """Convert a `[batch, position]` array of ids to unpadded lists. Return other inputs as is."""
    ids = to_numpy(batch)
    if not (isinstance(ids, np.ndarray) and ids.ndim == 2 and ids.dtype.kind in "iu"):
        if attention_mask is not None:
            raise InvalidValueError(
                "`attention_mask` requires a [batch, position] tensor of token ids as the prompts; "
                f"got {batch!r:.60}."
            )
        return batch
    mask = resolve_attention_mask(model, ids.shape, ids, attention_mask)
    return [row[row_mask].tolist() for row, row_mask in zip(ids, mask, strict=True)]
