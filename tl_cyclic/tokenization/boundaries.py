"""Align the end of a prompt with the tokens that the tokenizer produces when an answer follows."""

import warnings
from collections.abc import Sequence
from itertools import takewhile

from tl_cyclic.errors import TLCyclicWarning
from tl_cyclic.models import Model

from .chat import get_trailing_whitespace
from .tokens import Tokens, encode_texts, get_token_spans

_CONTEXT_CHARACTERS = 32  # before the trailing whitespace; earlier text does not affect its tokens


def align_trailing_whitespace(
    model: Model, texts: Sequence[str], tokens: Sequence[Tokens], choices: Sequence[tuple[str, ...]]
) -> list[Tokens]:
    """Return `tokens` with each text's trailing whitespace tokenized as it is before `choices`.

    Whitespace that shares a token with any choice is left out, so that it is scored with the
    answer. The result depends on all the choices equally, and so does not reveal the correct one.
    """
    replacements: dict[tuple, tuple[int, Tokens]] = {}
    aligned = list(tokens)
    for index, (text, ids, answers) in enumerate(zip(texts, tokens, choices, strict=True)):
        whitespace = get_trailing_whitespace(text)
        if not whitespace or whitespace == text:
            continue
        key = (ids[-1], whitespace, answers)
        if key not in replacements:
            ending = text[-len(whitespace) - _CONTEXT_CHARACTERS :]
            replacements[key] = _find_replacement(model, ending, answers)
        removed_count, added_ids = replacements[key]
        aligned[index] = ids[: len(ids) - removed_count] + added_ids
    if any(removed_count and not added_ids for removed_count, added_ids in replacements.values()):
        warnings.warn(
            "This model's tokenizer joins a prompt's trailing whitespace to its answer, so the "
            "whitespace is scored as part of the answer, and position -1 is the token before it.",
            TLCyclicWarning,
            stacklevel=1,
        )
    return aligned


def has_single_digit_tokens(model: Model) -> bool:
    """Return whether the model writes a sum one digit at a time."""
    return _tokenize_before(model, "12+15=2", ["7"]) is not None


def _find_replacement(model: Model, prompt: str, answers: Sequence[str]) -> tuple[int, Tokens]:
    """Return how many of the prompt's last tokens to remove, and the tokens that replace them."""
    original = encode_texts(model, [prompt])[0]
    aligned = _tokenize_before(model, prompt, answers) or original
    shared_count = len(_get_common_prefix([original, aligned]))
    return len(original) - shared_count, aligned[shared_count:]


def _tokenize_before(model: Model, prompt: str, answers: Sequence[str]) -> Tokens | None:
    """Return the prompt's tokens that precede every answer, or None if they omit visible text."""
    texts = [prompt + answer for answer in answers]
    original, *joined = encode_texts(model, [prompt, *texts])
    shared = _get_common_prefix(joined)
    if shared[: len(original)] == original:
        return original
    spans = get_token_spans(model, texts[0])[: len(shared)]
    ends = [end for _, end in spans if end <= len(prompt)]
    return shared[: len(ends)] if max(ends, default=0) >= len(prompt.rstrip()) else None


def _get_common_prefix(sequences: Sequence[Tokens]) -> Tokens:
    pairs = zip(min(sequences), max(sequences), strict=False)
    return tuple(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
