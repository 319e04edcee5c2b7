"""Minimal pairs: two versions of a text that differ in one property."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.resources import as_file, files
from itertools import zip_longest

import pandas as pd

from tl_cyclic.errors import InvalidTypeError, InvalidValueError, TLCyclicWarning

from .files import read_texts

_UNCHANGED_PROBLEM = "the versions are the same"
_DUPLICATE_PROBLEM = "both versions repeat an earlier pair"
_EXCERPT_LENGTH = 20


@dataclass(frozen=True, eq=False, repr=False)
class MinimalPairs:
    """Texts in two versions, as `minimal_pairs` returns them.

    Attributes:
        table: One row per pair, with the `original` and `transformed` texts and their `category`.
            `density` is the fraction of the original's characters that may change. `problem` is
            the reason that the pair is excluded, and is empty for a valid pair.
    """

    table: pd.DataFrame

    @property
    def problems(self) -> pd.DataFrame:
        """The rows that comparisons exclude.

        Their versions are the same, or differ in more than they should, or repeat an earlier pair.
        """
        return self.table[self.table["problem"] != ""]

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return (
            f"MinimalPairs({len(self):,} in {self.table['category'].nunique()} categories; "
            f"{len(self.problems):,} with problems)"
        )


def minimal_pairs(
    texts: Iterable[str] | pd.DataFrame,
    transform: Callable[[str], str] | Iterable[str],
    categories: Iterable[str] | None = None,
    *,
    varies: str | re.Pattern[str] | None = None,
) -> MinimalPairs:
    """Pair each text with another version of it, and check that nothing else differs.

    Pairs that fail the check emit a warning, and comparisons exclude them.

    Args:
        texts: The original texts. A table needs the column `text`, and may have `category`.
        transform: A function that returns the transformed text, such as `strip_digits`, or a list
            of the transformed texts.
        categories: The category of each text, for grouping the results.
        varies: A regular expression that matches what may differ. The built-in transforms define
            one. Without it, the only check is that the versions differ.

    Example:
        >>> pairs = tc.minimal_pairs(["Take bus 42.", "Gate B7 is shut."], tc.strip_digits)
        >>> pairs.table["transformed"].tolist()
        ['Take bus .', 'Gate B is shut.']

    References:
        The digit minimal-pair test comes from a routing study of DeepSeek-V4-Flash.
    """
    if isinstance(texts, pd.DataFrame):
        if "text" not in texts:
            raise InvalidValueError(
                f"`texts` must have a `text` column; got the columns {list(texts)}."
            )
        categories = texts.get("category") if categories is None else categories
        texts = texts["text"]
    originals = _validate_texts(texts, "Text")
    transformed = _validate_texts(
        map(transform, originals) if callable(transform) else transform, "Transformed text"
    )
    categories = ["all"] * len(originals) if categories is None else list(map(str, categories))
    if not len(originals) == len(transformed) == len(categories):
        raise InvalidValueError(
            f"`texts`, `transform` and `categories` must have equal lengths; got {len(originals)} "
            f"texts, {len(transformed)} transformed texts and {len(categories)} categories."
        )
    varies = varies or getattr(transform, "varies", None)
    pattern = None if varies is None else re.compile(varies)
    checks = [_check_pair(*pair, pattern) for pair in zip(originals, transformed, strict=True)]
    table = pd.DataFrame(
        {"original": originals, "transformed": transformed, "category": categories}
    )
    table = table.join(pd.DataFrame(checks, columns=["density", "problem"]))
    pairs = MinimalPairs(mark_duplicate_pairs(table))
    problems = pairs.problems
    if len(problems):
        warnings.warn(
            f"{len(problems):,} of {len(pairs):,} pairs will be left out; see `.problems`. "
            f"In pair {problems.index[0]}, {problems['problem'].iloc[0]}.",
            TLCyclicWarning,
            stacklevel=2,
        )
    return pairs


def mark_duplicate_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """Set `problem` for each repeated pair, because a duplicate is not an independent sample."""
    is_duplicate = table.duplicated(["original", "transformed"]) & (table["problem"] == "")
    return table.assign(problem=table["problem"].mask(is_duplicate, _DUPLICATE_PROBLEM))


def sample_texts() -> pd.DataFrame:
    """Return a table of 100 short texts with numbers, in five categories.

    A language model wrote them, and their content is fictional.

    Example:
        >>> texts = tc.tasks.sample_texts()
        >>> len(texts), sorted(texts.columns)
        (100, ['category', 'text'])
    """
    with as_file(files(__package__) / "sample_texts.jsonl") as path:
        return read_texts(path)


def _validate_texts(texts: Iterable[str], name: str) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts:
        raise InvalidValueError("There are no texts to pair: `texts` or `transform` is empty.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidTypeError(f"{name} {index} must be a string; got {text!r:.60}.")
    return texts


def _check_pair(
    original: str, transformed: str, varies: re.Pattern[str] | None
) -> tuple[float, str]:
    """Return the pair's `density` and `problem`."""
    problem = _UNCHANGED_PROBLEM if original == transformed else ""
    if varies is None:
        changed_count = (Counter(original) - Counter(transformed)).total()
    else:
        remainders = [varies.sub("", text) for text in (original, transformed)]
        changed_count = len(original) - len(remainders[0])
        if remainders[0] != remainders[1]:
            start = next(index for index, (a, b) in enumerate(zip_longest(*remainders)) if a != b)
            first, second = (text[start : start + _EXCERPT_LENGTH] for text in remainders)
            problem = f"something else differs too: {first!r} against {second!r}"
    return changed_count / max(len(original), 1), problem
