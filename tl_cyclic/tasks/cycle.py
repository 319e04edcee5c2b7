"""A cyclic sequence of labels, their numbers, and a pattern that finds them in a text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from tl_cyclic.errors import InvalidTypeError, InvalidValueError


@dataclass(frozen=True, init=False)
class Cycle:
    """A list of labels in order, in which the last is followed by the first.

    Args:
        labels: The label strings, such as month names. Surrounding whitespace is stripped, because
            a task adds the leading space that each prompt needs.
        origin: The number of the first label. It matters when a probe that was fitted on plain
            numbers is applied to the cycle.
        wraps: False for a range, such as ranks, in which nothing follows the last label.
        aliases: A mapping from a label to its other spellings, which count toward its probability.

    Example:
        >>> seasons = tc.Cycle(["spring", "summer", "autumn", "winter"], aliases={"autumn": "fall"})
        >>> seasons.number("fall"), seasons.label(5)
        (3, 'spring')
    """

    labels: tuple[str, ...]
    origin: int = 1
    wraps: bool = True
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)

    def __init__(
        self,
        labels: Iterable[str],
        origin: int = 1,
        *,
        wraps: bool = True,
        aliases: Mapping[str, str | Iterable[str]] | None = None,
    ) -> None:
        if isinstance(labels, str):
            raise InvalidTypeError(
                f"`labels` must be a list of labels; got the single string {labels!r}."
            )
        labels = _strip_labels(labels)
        aliases = {label.strip(): _strip_labels(texts) for label, texts in (aliases or {}).items()}
        spellings = list(chain(labels, *aliases.values()))
        if len(labels) < 2 or not all(spellings):
            raise InvalidValueError(
                f"`labels` must have at least two labels, none empty; got {spellings}."
            )
        duplicates = [text for text, count in Counter(spellings).items() if count > 1]
        if duplicates:
            raise InvalidValueError(
                f"`labels` and `aliases` must be distinct, but {duplicates[0]!r} is repeated."
            )
        unknown_labels = set(aliases) - set(labels)
        if unknown_labels:
            raise InvalidValueError(
                f"The keys of `aliases` must be in `labels`, {labels}; got {min(unknown_labels)!r}."
            )
        vars(self).update(labels=labels, origin=origin, wraps=wraps, aliases=aliases)

    @property
    def spellings(self) -> dict[str, str]:
        """A mapping from each label, and then each alias, to its label."""
        label_by_alias = {alias: label for label, texts in self.aliases.items() for alias in texts}
        return {label: label for label in self.labels} | label_by_alias

    @property
    def period(self) -> int:
        """The number of labels."""
        return len(self.labels)

    @property
    def numbers(self) -> range:
        """The number of each label, in order."""
        return range(self.origin, self.origin + self.period)

    def has_label(self, number: int) -> bool:
        """Return whether `number` has a label. If the labels wrap, every integer has one."""
        return self.wraps or number in self.numbers

    def label(self, number: int) -> str:
        """Return the label at `number`, modulo the period if the labels wrap."""
        if not self.has_label(number):
            raise InvalidValueError(
                f"number={number} is past the end of a range with wraps=False, whose numbers are "
                f"{self.numbers[0]} to {self.numbers[-1]}."
            )
        return self.labels[(number - self.origin) % self.period]

    def number(self, label: str) -> int:
        """Return the number of a label or an alias. The first label's number is `origin`."""
        canonical_label = label if label in self.labels else self.spellings.get(label)
        if canonical_label is None:
            raise InvalidValueError(f"{label!r} is not one of the cycle's labels: {self.labels}.")
        return self.origin + self.labels.index(canonical_label)

    def __str__(self) -> str:
        kind = "cycle" if self.wraps else "range"
        return f"a {kind} of {self.period} labels, {self.labels[0]!r} to {self.labels[-1]!r}"


def _strip_labels(texts: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(str(text).strip() for text in ([texts] if isinstance(texts, str) else texts))


def is_unspaced(character: str) -> bool:
    """Return whether `character` is of a script without word spaces: wide, and not an emoji."""
    return (
        unicodedata.east_asian_width(character) in "WF" and unicodedata.category(character) != "So"
    )


def build_label_pattern(labels: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches whole labels, longest first, but not "May" in "Maybe"."""

    def needs_boundary(character: str) -> bool:
        return character.isalnum() and not is_unspaced(character)

    def escape_label(label: str) -> str:
        prefix = r"(?<!\w)" if needs_boundary(label[0]) else ""
        suffix = r"(?!\w)" if needs_boundary(label[-1]) else ""
        return prefix + re.escape(label) + suffix

    return re.compile("|".join(map(escape_label, sorted(labels, key=len, reverse=True))))
