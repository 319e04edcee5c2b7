"""Built-in labellers for `label_tokens`. Each labels a whole document in one pass."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import update_wrapper
from typing import Any

import numpy as np
from jaxtyping import Int

from .cycle import Cycle, build_label_pattern

Offsets = Int[np.ndarray, " token"]

_LINE_BREAK = re.compile(r"[\r\n]")


class DocumentLabeller:
    """A labeller whose function receives the spans of all of a document's tokens at once."""

    def __init__(
        self, label_spans: Callable[[str, Offsets, Offsets], Sequence | np.ndarray]
    ) -> None:
        self.label_spans = label_spans
        update_wrapper(self, label_spans)

    def __call__(self, text: str, start: int, end: int) -> Any:
        """Return the label of the one token `text[start:end]`."""
        return self.label_spans(text, np.array([start]), np.array([end]))[0]


@DocumentLabeller
def count_line_characters(text: str, start: Offsets, end: Offsets) -> Offsets:
    """Label a token with the number of characters since the last line break, its own included.

    A token that ends with a carriage return or a line feed has the count 0.

    Example:
        >>> tokens = tc.label_tokens(model, "one two\\nsix", count=tc.tasks.count_line_characters)
        >>> tokens.table["count"].tolist()
        [3, 7, 0, 3]
    """
    line_starts = np.array([0, *(match.end() for match in _LINE_BREAK.finditer(text))])
    return end - line_starts[line_starts.searchsorted(end, side="right") - 1]


def match_pattern(
    pattern: str | re.Pattern[str], convert: Callable[[str], Any] = str
) -> DocumentLabeller:
    """Return a labeller of the last token of each match. Other tokens get a missing value.

    Args:
        pattern: A regular expression. With groups, the label is the first group that matched, and
            belongs to that group's last token. Of several matches in a token, the last counts.
        convert: The function from the matched text to the label, such as `int`.

    Example:
        >>> year = tc.tasks.match_pattern(r"\\b19\\d\\d\\b", int)
        >>> tc.label_tokens(model, "In 1969 and 1972", year=year).table["year"].dropna().tolist()
        [1969.0, 1972.0]
    """
    compiled = re.compile(pattern)

    def label_matches(text: str, starts: Offsets, ends: Offsets) -> list:
        labels: list = [None] * len(starts)
        for match in compiled.finditer(text):
            group = next((index for index, value in enumerate(match.groups(), 1) if value), 0)
            index = starts.searchsorted(match.end(group)) - 1
            if match[group] and index >= 0 and ends[index] >= match.end(group):
                labels[index] = convert(match[group])
        return labels

    return DocumentLabeller(label_matches)


def match_labels(cycle: Cycle | Iterable[str]) -> DocumentLabeller:
    """Return a labeller of the last token of each whole-word mention of a cycle's labels.

    An alias gets its label. The match is case-sensitive, so "may" is not the month.

    Example:
        >>> month = tc.tasks.match_labels(tc.tasks.MONTHS)
        >>> tc.label_tokens(model, "Maybe in May", month=month).table["month"].dropna().tolist()
        ['May']
    """
    spellings = (cycle if isinstance(cycle, Cycle) else Cycle(cycle)).spellings
    return match_pattern(build_label_pattern(spellings), spellings.__getitem__)
