"""Infer the modulus of a modular addition model, and whether its prompts end in an "=" token."""

from typing import NamedTuple

import numpy as np

from tl_cyclic.activations import logits
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model, get_logit_count
from tl_cyclic.tasks import Task, modular_addition

_MAX_SAMPLED_PAIRS = 2000
_MIN_STANDARD_ERRORS = 3


class PromptFormat(NamedTuple):
    """The arguments of `modular_addition`."""

    modulus: int
    equals: int | None


def infer_addition_task(model: Model, modulus: int | None = None) -> Task:
    """Return the addition task that matches the model's sizes and, if two do, its predictions."""
    d_vocab = model.cfg.d_vocab
    without_equals = PromptFormat(modulus or min(get_logit_count(model), d_vocab), None)
    equals = modulus or min(get_logit_count(model), d_vocab - 1)
    if model.cfg.n_ctx < 3 or not 2 <= equals < d_vocab:
        return modular_addition(*without_equals)
    with_equals = PromptFormat(equals, equals)
    best_format = _select_format(model, with_equals, without_equals)
    if best_format is None and with_equals.modulus != without_equals.modulus:
        raise InvalidValueError(
            f"With d_vocab={d_vocab} and n_ctx={model.cfg.n_ctx}, the model could add modulo "
            f'{d_vocab} on [a, b], or modulo {equals} on [a, b, {equals}] with an "=" token. Its '
            f"accuracy does not distinguish them. Pass --modulus {d_vocab} or --modulus {equals}."
        )
    # If the modulus is known and the vocabulary has another token, that is "=" by default.
    return modular_addition(*(best_format or with_equals))


def _select_format(model: Model, *formats: PromptFormat) -> PromptFormat | None:
    """Return the format whose accuracy is significantly above chance and the other's, if any."""
    operand_count = min(modulus for modulus, _ in formats)
    pair_count = min(operand_count**2, _MAX_SAMPLED_PAIRS)
    indices = np.random.default_rng(0).choice(operand_count**2, pair_count, replace=False)
    pairs = np.column_stack(np.divmod(indices, operand_count))
    correct_counts = {}
    for prompt_format in formats:
        suffix = [] if prompt_format.equals is None else [prompt_format.equals]
        prompts = [pair + suffix for pair in pairs.tolist()]
        predictions = logits(model, prompts, range(prompt_format.modulus)).numpy().argmax(axis=1)
        answers = pairs.sum(axis=1) % prompt_format.modulus
        correct_counts[prompt_format] = int(np.count_nonzero(predictions == answers))
    best_format = max(formats, key=correct_counts.__getitem__)
    best_count = correct_counts[best_format]
    baseline_count = max(min(correct_counts.values()), pair_count / operand_count)
    standard_error = np.sqrt(best_count + baseline_count)  # of a difference of Poisson counts
    is_significant = best_count - baseline_count > _MIN_STANDARD_ERRORS * standard_error
    return best_format if is_significant else None
