"""Tokenize and validate prompts, each as the model would see it in a batch of one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Integral

import numpy as np
import torch
from jaxtyping import Int
from xxhash import xxh3_64_hexdigest

from tl_cyclic.errors import ContextLengthError, InvalidTypeError, InvalidValueError
from tl_cyclic.models import Model, get_hook_manager, get_tokenizer_lock
from tl_cyclic.tasks import Task, TokenTable

Tokens = tuple[int, ...]
Prompts = Task | str | Iterable[str] | Iterable[Sequence[int]] | Iterable[Sequence[Mapping]]

# No tokenizer averages this many characters a token, so longer text is rejected untokenized.
_MAX_CHARACTERS_PER_TOKEN = 100
_TEXTS_PER_CALL = 1024
_VOCABULARY_SAMPLE_SIZE = 256


def _build_context_error(model: Model, index: int, size: str) -> ContextLengthError:
    problem = f"{size}, past the model's context of {model.cfg.n_ctx:,} tokens."
    return ContextLengthError(index, problem)


def to_prompt_list(prompts: Prompts) -> list:
    """Return a list of prompts. A single text or conversation becomes a list of one."""
    if isinstance(prompts, Task):
        return prompts.prompts
    if isinstance(prompts, TokenTable):
        raise InvalidTypeError(
            "`prompts` is a token table, which only `record` and `compute_loss` accept."
        )
    ndim = getattr(prompts, "ndim", 1)
    if ndim != 1:
        raise InvalidTypeError(
            "`prompts` must be texts, lists of messages or ids, or a [batch, position] tensor of "
            f"ids; got a {type(prompts).__name__} of other values with {ndim} dimensions."
        )
    prompt_list: list = [prompts] if isinstance(prompts, str) else list(prompts)
    if prompt_list and isinstance(prompt_list[0], Mapping):  # one conversation
        return [prompt_list]
    if not prompt_list:
        raise InvalidValueError("There are no prompts to run: `prompts` is empty.")
    return prompt_list


def tokenize(model: Model, prompts: list, prepend_bos: bool | None) -> list[Tokens]:
    """Tokenize texts with at most one BOS, by default as the model does. Validate token ids."""
    if isinstance(prompts[0], str):
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt, str):
                raise _build_prompt_type_error(index, prompt)
            if len(prompt) > _MAX_CHARACTERS_PER_TOKEN * model.cfg.n_ctx:
                raise _build_context_error(model, index, f"{len(prompt):,} characters long")
        unprefixed_tokens = encode_texts(model, prompts)
        bos = get_bos_tokens(model, prepend_bos)
        tokens = [ids if ids[: len(bos)] == bos else bos + ids for ids in unprefixed_tokens]
    elif _has_valid_ids(model, prompts):
        tokens = list(map(tuple, prompts))
    else:
        tokens = [
            _validate_prompt_ids(model, prompt, index) for index, prompt in enumerate(prompts)
        ]
    if not all(tokens):
        raise InvalidValueError(f"Prompt {tokens.index(())} is empty.")
    check_context_length(model, np.fromiter(map(len, tokens), np.int64))
    return tokens


def get_bos_tokens(model: Model, prepend_bos: bool | None) -> Tokens:
    """Return the tokens that the model puts before a text."""
    text_length = len(encode_texts(model, ["a"])[0])
    with get_hook_manager(model).lock, get_tokenizer_lock(model.tokenizer), torch.device("cpu"):
        sample = model.to_tokens("a", prepend_bos=prepend_bos, move_to_device=False)[0].tolist()
    return tuple(sample[:-text_length])


def hash_vocabulary(model: Model) -> str:
    """Hash a sample of the tokenizer's vocabulary, which identifies it."""
    (ids,) = encode_texts(model, ["The 12 months, and\n  7 days."])
    stride = model.tokenizer.vocab_size // _VOCABULARY_SAMPLE_SIZE + 1
    sample = model.tokenizer.convert_ids_to_tokens(range(0, model.tokenizer.vocab_size, stride))
    return xxh3_64_hexdigest(repr((ids, sample)).encode())


def encode_texts(model: Model, texts: Sequence[str]) -> list[Tokens]:
    """Return the token ids of each text, with no special tokens added."""
    return list(map(tuple, _iter_tokenizer_field(model, texts, "input_ids")))


def decode_token(model: Model, token: int) -> str:
    """Return the text of `token`, or its id as text if the model has no tokenizer."""
    return str(token) if model.tokenizer is None else model.tokenizer.decode([token])


def _iter_tokenizer_field(model: Model, texts: Sequence[str], field: str) -> Iterator[list]:
    """Yield `field` of the tokenizer's output for each text, tokenizing in batches."""
    if model.tokenizer is None:
        raise InvalidValueError("The model has no tokenizer, so it takes token ids, not text.")
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        with get_tokenizer_lock(model.tokenizer):
            output = model.tokenizer(
                list(texts[start : start + _TEXTS_PER_CALL]),
                add_special_tokens=False,
                return_attention_mask=False,
                return_offsets_mapping=field == "offset_mapping",
                verbose=False,
            )
        yield from output[field]


def get_token_spans(model: Model, text: str) -> list[tuple[int, int]]:
    """Return the start and end character index of each token of `text`."""
    return next(_iter_tokenizer_field(model, [text], "offset_mapping"))


def check_context_length(
    model: Model, lengths: Int[np.ndarray, " prompt"], detail: str = ""
) -> None:
    """Raise a ContextLengthError for the first of `lengths` that exceeds the context length."""
    is_too_long = lengths > model.cfg.n_ctx
    if is_too_long.any():
        index = int(is_too_long.argmax())
        raise _build_context_error(model, index, f"{lengths[index]:,} tokens long{detail}")


def find_token_indices(
    model: Model, texts: Sequence[str], character_indices: Sequence[int]
) -> Int[np.ndarray, " prompt"]:
    """Return the negative index of the last token that covers one character of each text."""
    spans_by_text = _iter_tokenizer_field(model, texts, "offset_mapping")
    return np.array(
        [
            -1 - sum(start > character_index for start, _ in spans)
            for spans, character_index in zip(spans_by_text, character_indices, strict=True)
        ]
    )


def check_token_ids(ids: Sequence[int], vocabulary_size: int, name: str) -> None:
    """Raise a ValueError that cites `name` if any of `ids` is outside the vocabulary."""
    if not 0 <= min(ids, default=0) <= max(ids, default=0) < vocabulary_size:
        invalid_id = min(ids) if min(ids) < 0 else max(ids)
        raise InvalidValueError(
            f"{name} has ids outside the vocabulary, 0 to {vocabulary_size - 1}, "
            f"such as {invalid_id}."
        )


def get_stop_token_ids(model: Model) -> set[int]:
    """Return all the model's EOS ids. A chat model's end-of-turn id may not be the tokenizer's."""
    generation_config = getattr(getattr(model, "original_model", None), "generation_config", None)
    sources = (model.tokenizer, model.cfg, generation_config)
    eos_ids = (getattr(source, "eos_token_id", None) for source in sources)
    return {int(token) for ids in eos_ids if ids is not None for token in np.ravel(ids)}


def _has_valid_ids(model: Model, prompts: list) -> bool:
    """Return whether all prompts are lists or tuples of valid ids, with no loop in Python."""
    if not set(map(type, prompts)) <= {list, tuple}:
        return False
    if set(map(type, chain.from_iterable(prompts))) != {int}:
        return False
    ids = set(chain.from_iterable(prompts))
    return min(ids) >= 0 and max(ids) < model.cfg.d_vocab


def _validate_prompt_ids(model: Model, prompt: Sequence[int], index: int) -> Tokens:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, Sequence) or not all(
        issubclass(id_type, Integral) for id_type in set(map(type, ids))
    ):
        raise _build_prompt_type_error(index, ids)
    check_token_ids(ids, model.cfg.d_vocab, f"Prompt {index}")
    return tuple(map(int, ids))


def _build_prompt_type_error(index: int, value: object) -> TypeError:
    return InvalidTypeError(
        "`prompts` must be all texts or all lists of token ids, "
        f"but prompt {index} is {value!r:.60}."
    )
