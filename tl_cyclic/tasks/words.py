"""Word lists for order discovery, and the context templates that embed each word."""

import re
from collections.abc import Iterable
from pathlib import Path

from tl_cyclic.errors import InvalidValueError

from .builtin import MONTHS, WEEKDAYS
from .files import TABLE_SUFFIXES, check_not_markup, read_table, read_text, unify_spellings
from .list_parsing import parse_word_list

SLOT = "{word}"
CONTEXTS = (
    "The word is {word}",
    "She wrote down {word}",
    "We were talking about {word}",
    "Next on the list is {word}",
    "He looked at the card and read {word}",
    "The answer was {word}",
)

_DEFAULT_WORD_LISTS = {
    "days": " ".join(WEEKDAYS.labels),
    "months": " ".join(MONTHS.labels),
    "ordinals": "first second third fourth fifth sixth seventh eighth ninth tenth",
    "numbers": "one two three four five six seven eight nine ten eleven twelve",
    "hours": " ".join(f"{hour}{half}" for half in ("am", "pm") for hour in (12, *range(1, 12))),
    "seasons": "spring summer autumn winter",
    "compass points": "north northeast east southeast south southwest west northwest",
    "notes": "C D E F G A B",
    "colours": "red orange yellow green blue purple pink",
    "letters": " ".join("ABCDEFGHIJKLMNOPQRSTUVWXYZ"),
    "animals": "dog cat horse cow pig sheep goat lion tiger bear wolf fox",
    "metals": "iron gold silver copper zinc lead tin nickel",
    "nouns": "table river idea window music paper engine garden",
}


def get_default_word_lists() -> dict[str, list[str]]:
    """Return the built-in word lists by name, including unordered controls."""
    return {name: words.split() for name, words in _DEFAULT_WORD_LISTS.items()}


def read_words(path: str | Path) -> list[str]:
    r"""Read a list of words for `studies.discover`. A word that is repeated is kept once.

    Args:
        path: A text file has one word or phrase on each line, or a comma-separated list. Its
            numbering, quotes and enclosing brackets are removed. A CSV, TSV, JSON or Parquet file
            needs the column `word`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("words.txt").write_text("north\nsouth\neast\nnorth")
        >>> tc.tasks.read_words("words.txt")
        ['north', 'south', 'east']
    """
    return list(dict.fromkeys(read_word_sequence(path)))


def read_word_sequence(path: str | Path) -> list[str]:
    """Read the words as `read_words` does, but keep those that repeat."""
    if Path(path).suffix.lower() in TABLE_SUFFIXES:
        return unify_spellings(_read_entries(path, "word"))
    check_not_markup(path)
    text = read_text(path)
    try:
        words = parse_word_list(text)
    except ValueError as error:
        raise InvalidValueError(f"{path}, {error}") from None
    if not words:
        raise InvalidValueError(f"{path} has no words.")
    return unify_spellings(words)


def read_contexts(path: str | Path) -> list[str]:
    """Read contexts with `{word}`: one per line, or from the `context` column of a table."""
    return get_context_prefixes(_read_entries(path, "context"))


def get_context_prefixes(contexts: Iterable[str]) -> list[str]:
    """Truncate each context after `{word}`, since later tokens cannot affect its activation."""
    prefixes = []
    for context in [contexts] if isinstance(contexts, str) else contexts:
        before, *after = re.split(re.escape(SLOT), context, maxsplit=1, flags=re.IGNORECASE)
        if not after or not before.strip():
            raise InvalidValueError(
                f"A context needs some text and then {SLOT}, such as {CONTEXTS[0]!r}; "
                f"got {context!r:.60}. The word cannot come first, because a prompt's first "
                "token has outlier activations."
            )
        prefixes.append(before + SLOT)
    if not prefixes:
        raise InvalidValueError("There are no contexts: `contexts` is empty.")
    return list(dict.fromkeys(prefixes))


def _read_entries(path: str | Path, column: str) -> list[str]:
    """Return the stripped cells of a table's `column`, or the non-blank lines of a text file."""
    if Path(path).suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, [column])[column].str.strip().tolist()
    check_not_markup(path)
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise InvalidValueError(f"{path} has no {column}s.")
    return lines
