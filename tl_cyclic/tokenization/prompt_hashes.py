"""Hash prompts, so that a fitted probe can recognize its training prompts."""

from collections.abc import Iterable, Sequence
from datetime import date, timedelta

import numpy as np
from jaxtyping import Bool, UInt64
from xxhash import xxh3_64_intdigest

from tl_cyclic.tasks import Conversation, split_variables

from .chat import ChatRenderer

_FIRST_FORMAT_2_DATE = date(2027, 1, 1)  # before the first release with chat templates


def hash_prompts(prompts: Iterable[object]) -> UInt64[np.ndarray, " prompt"]:
    """Hash the `repr` of each text, conversation or tuple of ids. Saved files hold these values."""
    return np.fromiter((xxh3_64_intdigest(repr(prompt).encode()) for prompt in prompts), np.uint64)


def match_format_2_keys(
    renderer: ChatRenderer,
    conversations: Sequence[Conversation],
    training_keys: UInt64[np.ndarray, " key"],
) -> Bool[np.ndarray, " prompt"] | None:
    """Return which conversations have their format 2 text among `training_keys`.

    If the template writes the date, every possible date is tried. If none matches, the result is
    None: the prompts may be new, or their date may not have been reproduced.
    """
    placeholders = {
        pattern: f"\ue001{index}\ue001" for index, pattern in enumerate(renderer.date_formats)
    }
    conversations = [split_variables(conversation)[1] for conversation in conversations]
    try:
        texts = [renderer.apply_template(turns, {}, placeholders) for turns in conversations]
    except ValueError:  # the template computes with the date, or needs a variable
        return None
    formatted_today = renderer.format_dates(date.today())
    texts_today = (renderer.apply_template(turns, {}, formatted_today) for turns in conversations)
    if not placeholders or texts == list(texts_today):
        return np.isin(hash_prompts(texts), training_keys)

    known_keys = set(training_keys.tolist())
    is_seen = np.zeros(len(texts), dtype=bool)
    day = date.today() + timedelta(days=1)  # the file may be from another time zone
    while day >= _FIRST_FORMAT_2_DATE:
        dated_texts = texts
        for pattern, formatted in renderer.format_dates(day).items():
            dated_texts = [text.replace(placeholders[pattern], formatted) for text in dated_texts]
        is_seen |= [key in known_keys for key in hash_prompts(dated_texts).tolist()]
        day -= timedelta(days=1)
    return is_seen if is_seen.any() else None
