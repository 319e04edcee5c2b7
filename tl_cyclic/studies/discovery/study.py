"""Record words in several contexts, and search every layer for a cyclic or linear order."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from tl_cyclic.edits import Site
from tl_cyclic.errors import InvalidTypeError, InvalidValueError, TLCyclicWarning
from tl_cyclic.geometry import check_label_count, find_order
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Layers, Model
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, solve_on_model_device
from tl_cyclic.tasks import CONTEXTS, SLOT, get_context_prefixes, get_default_word_lists
from tl_cyclic.tokenization import encode_texts

from .result import Discovery

MAX_CONTEXTS = 1_000
_MAX_WORDS_IN_WARNING = 6

Words = Iterable[str]


@attach_settings
@solve_on_model_device
def discover(
    model: Model,
    words: Words | Mapping[str, Words] | None = None,
    *,
    contexts: Iterable[str] = CONTEXTS,
    layers: Layers = None,
    site: Site = "resid_post",
    seed: int = 0,
    prepend_bos: bool | None = None,
) -> Discovery:
    """Test whether a model represents some words on a ring, on a line or in no order.

    Each word's last token is recorded in each context, and `find_order` searches the layers.

    Args:
        model: A TransformerLens model.
        words: Words or phrases in any order, or a mapping from names to such lists. The default is
            the built-in lists, ordered and unordered, which are shuffled first.
        contexts: Texts with the slot `{word}`.
        layers: The layers to search; by default all. Negative layers count from the end.
        site: The site to record.
        seed: The seed of the shuffles, both of the built-in lists and in `find_order`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> days = sorted(tc.tasks.WEEKDAYS.labels)
        >>> discovery = tc.studies.discover(model, {"days": days}, layers=[2])
        >>> print(discovery.table["verdict"][0])
        ring
    """
    reject_per_prompt_edits(model, "`discover` builds its own prompts")
    context = StudyContext(model, prepend_bos=prepend_bos, seed=seed)
    if layers is not None:
        layers = context.resolve_layers(layers)
    word_lists = _resolve_word_lists(words, context.create_rng())
    templates = get_context_prefixes(contexts)
    if len(templates) > MAX_CONTEXTS:
        raise InvalidValueError(
            f"`contexts` must have at most {MAX_CONTEXTS:,} texts; got {len(templates):,}."
        )
    orders = {}
    for name, labels in word_lists.items():
        prompts = [template.removesuffix(SLOT) + word for template in templates for word in labels]
        if words is not None:
            _warn_on_shared_last_tokens(model, labels, prompts[: len(labels)])
        activations = context.record(prompts, layers, site)
        groups = np.arange(len(templates)).repeat(len(labels))
        orders[name] = find_order(activations, labels * len(templates), groups=groups, seed=seed)
    rows = [
        (name, len(order.order), str(order.verdict), order.p_value, order.layer)
        for name, order in orders.items()
    ]
    table = pd.DataFrame(rows, columns=["list", "words", "verdict", "p_value", "layer"])
    return Discovery(table, orders, templates, activations.source)


def validate_words(words: Words) -> list[str]:
    """Return the distinct non-empty words, stripped of whitespace, and check their number."""
    if isinstance(words, str):
        raise InvalidTypeError(f"`words` must be a list of words; got the string {words!r:.40}.")
    stripped = (str(word).strip() for word in words)
    distinct = list(dict.fromkeys(filter(None, stripped)))
    check_label_count(len(distinct))
    return distinct


def _resolve_word_lists(
    words: Words | Mapping[str, Words] | None, rng: np.random.Generator
) -> dict[str, list[str]]:
    """Return the validated lists by name. For None, shuffle the built-in lists."""
    if words is None:
        defaults = get_default_word_lists()
        words = {name: rng.permutation(labels).tolist() for name, labels in defaults.items()}
    if not isinstance(words, Mapping):
        return {"words": validate_words(words)}
    if not words:
        raise InvalidValueError("`words` must have at least one list; got an empty mapping.")
    return {name: validate_words(labels) for name, labels in words.items()}


def _warn_on_shared_last_tokens(model: Model, words: list[str], prompts: list[str]) -> None:
    """Warn if several words end in the same token. `prompts` has one text for each word."""
    last_tokens = pd.Series([token_ids[-1] for token_ids in encode_texts(model, prompts)], words)
    colliding = last_tokens.index[last_tokens.duplicated(keep=False)]
    if len(colliding):
        warnings.warn(
            "Some words end in the same token as another "
            f"({', '.join(colliding[:_MAX_WORDS_IN_WARNING])}). Each is recorded at its last "
            "token, so their activations will be similar, which can hide an order.",
            TLCyclicWarning,
            stacklevel=3,
        )
