"""Read embeddings, unembeddings and logits as matrices for sweeps and probes."""

from collections.abc import Iterable
from numbers import Integral

import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.engine import Job, collect_log_probs
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    Model,
    check_model,
    get_embedding_rows,
    get_logit_count,
    get_unembedding,
)
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.tasks import ChatOption
from tl_cyclic.tokenization import (
    NextTokenScorer,
    Prompts,
    check_token_ids,
    encode_texts,
    to_chat_prompts,
)

TokenList = Iterable[int] | Iterable[str]


def embeddings(model: Model, tokens: TokenList) -> Float[Tensor, "token width"]:
    """Return a copy of some tokens' embeddings, for `sweep`, `power_spectrum` or a probe.

    Args:
        model: A TransformerLens model.
        tokens: Token ids, or single-token texts, with any leading space.

    Example:
        >>> rows = tc.lens.embeddings(model, [f" {n}" for n in range(200)])
        >>> {2, 5, 10} <= set(tc.sweep(rows, range(200)).present())
        True
    """
    check_model(model)
    return get_embedding_rows(model, _resolve_token_ids(model, tokens, model.cfg.d_vocab))


def unembeddings(model: Model, tokens: TokenList) -> Float[Tensor, "token width"]:
    """Return a copy of some tokens' unembedding vectors.

    Args:
        model: A TransformerLens model.
        tokens: Token ids, or single-token texts, with any leading space.

    Example:
        >>> tc.lens.unembeddings(model, [" May", " June"]).shape
        torch.Size([2, 768])
    """
    check_model(model)
    token_ids = torch.tensor(
        _resolve_token_ids(model, tokens, get_logit_count(model)), device="cpu"
    )
    weights, _ = get_unembedding(model, token_ids)
    return weights.to("cpu", torch.float32)


def logits(
    model: Model,
    prompts: Prompts,
    tokens: TokenList | None = None,
    *,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Float[Tensor, "prompt token"]:
    """Return the logits that follow each prompt, before any softmax.

    Args:
        model: A TransformerLens model.
        prompts: Texts, lists of token ids, or a task.
        tokens: Token ids, or single-token texts. The default is the vocabulary.
        chat: True, or a dict of template variables, applies the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS to texts, by default as the model does.

    Example:
        >>> tc.lens.logits(model, ["April, May,"], [" June", " July"]).argmax().item()
        0
    """
    prompts = to_chat_prompts(prompts, chat)
    job = Job.from_prompts(model, prompts, prepend_bos)
    token_ids = (
        None if tokens is None else _resolve_token_ids(model, tokens, get_logit_count(model))
    )
    job = job.with_readout(NextTokenScorer(model, token_ids, is_raw=True))
    return collect_log_probs(job.with_interventions([None]), "Reading")[0]


def _resolve_token_ids(model: Model, tokens: TokenList, vocabulary_size: int) -> list[int]:
    """Convert `tokens` to ids, and check that they are below `vocabulary_size`."""
    items = [tokens] if isinstance(tokens, str) else list(to_numpy(tokens))
    if items and all(isinstance(item, str) for item in items):
        encodings = encode_texts(model, items)
        for text, encoding in zip(items, encodings, strict=True):
            if len(encoding) != 1:
                raise InvalidValueError(
                    f"Each text in `tokens` must be one token; {text!r} is {len(encoding)} tokens."
                )
        items = [encoding[0] for encoding in encodings]
    if not items or not all(isinstance(item, Integral) for item in items):
        raise InvalidValueError(
            f"`tokens` must be one or more ids, or one or more texts; got {items!r:.60}."
        )
    token_ids = list(map(int, items))
    check_token_ids(token_ids, vocabulary_size, "`tokens`")
    return token_ids
