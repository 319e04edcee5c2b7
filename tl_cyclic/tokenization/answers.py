"""Score multi-token answers, or single next tokens, from a model's logits."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Model, get_logit_count
from tl_cyclic.preprocessing import to_numpy

from .chat import get_trailing_whitespace
from .tokens import Tokens, check_token_ids, encode_texts

MAX_ANSWERS = 2_000
_to_index_tensor = partial(torch.tensor, dtype=torch.long, device="cpu")

PrefixLogProbs = Float[Tensor, "row prefix column"]
PrefixArgmaxIds = Int[Tensor, "row prefix"]


class Scorer(Protocol):
    """A readout of the next-token distributions after a prompt plus each answer prefix.

    Attributes:
        answer_prefixes: The prefixes, sorted so that the empty one is first and parents precede
            their children.
        columns: The token ids whose scores are needed.
        size: The number of answers.
        is_raw: Whether `score` receives logits instead of log-probabilities.
    """

    answer_prefixes: list[Tokens]
    columns: Int[Tensor, " column"] | slice
    size: int
    is_raw: bool

    def score(
        self, log_probs: PrefixLogProbs, argmax_ids: PrefixArgmaxIds
    ) -> tuple[Float[Tensor, "row answer"], Int[Tensor, " row"]]:
        """Return each answer's log-probability, and the answer that greedy decoding generates."""
        ...


class NextTokenScorer:
    """A scorer of the token after the prompt, for `ids` or else the whole vocabulary."""

    def __init__(
        self, model: Model, ids: Sequence[int] | None = None, is_raw: bool = False
    ) -> None:
        self.is_raw = is_raw
        self.answer_prefixes: list[Tokens] = [()]
        self.columns: Tensor | slice = slice(None)
        self.size: int = get_logit_count(model)
        if ids is not None:
            token_ids = np.ravel(to_numpy(ids))
            if token_ids.dtype.kind not in "iu":
                raise InvalidTypeError(
                    f"`tokens` must be one or more vocabulary ids; got {ids!r:.60}. Pass texts as "
                    "`answers`."
                )
            columns = _to_index_tensor(token_ids)
            check_token_ids(columns.tolist(), get_logit_count(model), "`tokens`")
            self.columns = columns
            self.size = len(columns)

    def score(
        self, log_probs: PrefixLogProbs, argmax_ids: PrefixArgmaxIds
    ) -> tuple[Float[Tensor, "row answer"], Int[Tensor, " row"]]:
        """Return the scores after the empty prefix, and the argmax token id."""
        return log_probs[:, 0], argmax_ids[:, 0]


class AnswerScorer:
    """A scorer of answers of any length. Each probability excludes the answers that extend it.

    Args:
        answers: The token ids of each answer.
        label_indices: The output column of each answer, if some are spellings of the same label.
    """

    is_raw = False

    def __init__(
        self, answers: Sequence[Tokens], label_indices: tuple[int, ...] | None = None
    ) -> None:
        self._label_indices = _to_index_tensor(label_indices or range(len(answers)))
        self.first_tokens = [answer[0] for answer in answers]
        self.size = int(self._label_indices.max()) + 1
        answer_indices = {answer: index for index, answer in enumerate(answers)}
        if len(answer_indices) < len(answers):
            raise InvalidValueError(
                "`answers` must be distinct after tokenization, but two have the same tokens."
            )
        self.answer_prefixes = sorted(
            {answer[:length] for answer in answers for length in range(len(answer))}
        )
        vocabulary = sorted({token for answer in answers for token in answer})
        self.columns: Tensor | slice = _to_index_tensor(vocabulary)
        prefix_indices = {prefix: index for index, prefix in enumerate(self.answer_prefixes)}
        column_indices = {token: index for index, token in enumerate(vocabulary)}
        # A step is one token of one answer: one factor of the chain rule.
        steps = _to_index_tensor(
            [
                (answer_index, prefix_indices[answer[:position]], column_indices[token], token)
                for answer_index, answer in enumerate(answers)
                for position, token in enumerate(answer)
            ]
        )
        self._step_answers, self._step_prefixes, self._step_columns, self._step_tokens = steps.T
        self._lengths = _to_index_tensor([len(answer) for answer in answers])

        # An answer's parent is the longest other answer that is a prefix of it.
        edges = []
        for answer, answer_index in answer_indices.items():
            for length in range(len(answer) - 1, 0, -1):
                if answer[:length] in answer_indices:
                    edges.append((answer_index, answer_indices[answer[:length]]))
                    break
        self._children, self._parents = _to_index_tensor(edges).reshape(-1, 2).T

    def score(
        self, log_probs: PrefixLogProbs, argmax_ids: PrefixArgmaxIds
    ) -> tuple[Float[Tensor, "row answer"], Int[Tensor, " row"]]:
        """Return each label's log-probability, and the greedy label's index or -1 for none."""
        zeros = log_probs.new_zeros(len(log_probs), len(self._lengths), dtype=torch.float64)
        step_log_probs = log_probs[:, self._step_prefixes, self._step_columns].double()
        chain_log_probs = zeros.index_add(1, self._step_answers, step_log_probs)
        child_log_probs = chain_log_probs[:, self._children] - chain_log_probs[:, self._parents]
        child_probs = child_log_probs.exp().nan_to_num()
        extension_probs = zeros.index_add(1, self._parents, child_probs).clamp(max=1 - 1e-15)

        is_argmax = argmax_ids[:, self._step_prefixes] == self._step_tokens
        is_generated = zeros.index_add(1, self._step_answers, is_argmax.double()) == self._lengths
        longest_generated = (is_generated * self._lengths).argmax(dim=1)
        greedy_labels = self._label_indices[longest_generated].where(is_generated.any(dim=1), -1)

        scores = chain_log_probs + torch.log1p(-extension_probs)
        if self.size < len(self._label_indices):
            # float64 represents any probability that float32 logits give.
            scores = zeros[:, : self.size].index_add(1, self._label_indices, scores.exp()).log()
        return scores.float(), greedy_labels


def build_answer_scorers(
    model: Model,
    prompts: Sequence[str],
    tokens: Sequence[Tokens],
    choices: Sequence[tuple],
    label_indices: tuple[int, ...] | None,
    allow_split: bool = False,
) -> list[Scorer]:
    """Return a scorer for each prompt, of its `choices` as they are tokenized after that prompt.

    Args:
        label_indices: The output column of each choice, as in `AnswerScorer`.
        allow_split: Whether a choice that would share a token with the end of its prompt starts a
            new token. By default it is an error, because its probability would be misleading.
    """
    if choices[0] and not isinstance(choices[0][0], str):  # ids, the same after every prompt
        check_token_ids([*chain(*choices[0])], get_logit_count(model), "The task's list of answers")
        return [AnswerScorer(choices[0], label_indices)] * len(prompts)
    if not isinstance(prompts[0], str):
        raise InvalidTypeError(
            "`answers` requires text prompts; got token ids. Use `tokens` instead."
        )
    get_scorer = cache(AnswerScorer)
    scorer_by_key: dict[tuple, Scorer] = {}
    scorers = []
    for prompt, ids, answers in zip(prompts, tokens, choices, strict=True):
        # Only the end of a prompt affects how an answer is tokenized.
        key = (ids[-2:], get_trailing_whitespace(prompt), answers)
        if key not in scorer_by_key:
            answer_ids = _tokenize_answers(model, prompt, ids, answers, allow_split)
            scorer_by_key[key] = get_scorer(answer_ids, label_indices)
        scorers.append(scorer_by_key[key])
    return scorers


def _tokenize_answers(
    model: Model, prompt: str, prompt_ids: Tokens, answers: tuple[str, ...], allow_split: bool
) -> tuple[Tokens, ...]:
    """Return the tokens that follow `prompt_ids` in the tokenization of `prompt + answer`."""
    if not 0 < len(answers) <= MAX_ANSWERS:
        raise InvalidValueError(
            f"The number of `answers` must be from 1 to {MAX_ANSWERS:,}; got {len(answers):,}."
        )
    unjoined, *joined = encode_texts(model, [prompt, *(prompt + answer for answer in answers)])
    prefix = prompt_ids if prompt_ids[:1] == unjoined[:1] else prompt_ids[1:]  # without BOS
    tokenized_answers = []
    for answer, ids in zip(answers, joined, strict=True):
        if ids[: len(prefix)] == prefix:
            answer_ids = ids[len(prefix) :]
        elif allow_split:
            answer_ids = _tokenize_separately(model, answer)
        else:
            raise InvalidValueError(
                f"This model's tokenizer joins the end of the prompt {prompt[-20:]!r} to the "
                f"answer {answer!r}, so the model is not trained to continue from there. End the "
                "prompt at a token boundary: move its last characters, such as a space or a "
                "number's first digits, into the answers, or put a space before the answers."
            )
        if not answer or not answer_ids:
            raise InvalidValueError(f"The answer {answer!r} has no tokens.")
        check_token_ids(answer_ids, get_logit_count(model), f"The answer {answer!r}")
        tokenized_answers.append(answer_ids)
    return tuple(tokenized_answers)


def _tokenize_separately(model: Model, answer: str) -> Tokens:
    """Tokenize after a line break, because some tokenizers add a space at the start of a text."""
    prefix, joined, unjoined = encode_texts(model, ["\n", "\n" + answer, answer])
    return joined[len(prefix) :] if joined[: len(prefix)] == prefix else unjoined
