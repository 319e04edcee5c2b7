"""The documents of the `text` command: Python's documentation topics, or a user's file."""

import re
import textwrap
from itertools import batched
from pathlib import Path
lazy from pydoc_data.topics import topics

import pandas as pd

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.tasks import TABLE_SUFFIXES, read_text, read_texts

LINE_BREAK_PATTERN = r"[\r\n]"

_BLANK_LINE = re.compile(r"\n\s*\n")
_LINES_PER_DOCUMENT = 20
_MIN_LINES_PER_DOCUMENT = 4
_MAX_CHARACTERS_PER_TOPIC = 6000  # a few topics would otherwise be most of the corpus
_MIN_LETTER_FRACTION = 0.7  # of a paragraph of prose, unlike one of code or a table


def load_python_topics(width: int) -> pd.DataFrame:
    """Return the prose of `pydoc_data.topics`, wrapped at `width`, as `text` and `source` columns.

    Long topics quote short ones, so a paragraph is kept only in the shortest topic that has it.
    """
    seen_paragraphs: set[str] = set()
    records = []
    for source in sorted(topics, key=lambda name: (len(topics[name]), name)):
        paragraphs = dict.fromkeys(" ".join(part.split()) for part in topics[source].split("\n\n"))
        prose = " ".join(p for p in paragraphs if p not in seen_paragraphs and _is_prose(p))
        seen_paragraphs.update(paragraphs)
        lines = _wrap_lines(prose[:_MAX_CHARACTERS_PER_TOPIC].rpartition(" ")[0], width)
        documents = _join_lines(lines)
        records += [(t, source) for t in documents if t.count("\n") + 1 >= _MIN_LINES_PER_DOCUMENT]
    if not records:
        raise InvalidValueError(f"--width {width} leaves too few line breaks in the built-in text.")
    return pd.DataFrame(records, columns=["text", "source"])


def read_documents(path: Path, width: int | None, needs_line_breaks: bool) -> pd.DataFrame:
    """Read distinct texts as `read_texts` does, and wrap them if `width` is not None.

    Args:
        needs_line_breaks: Whether the variable depends on them. A plain file without blank lines is
            then running text, in which a line is not a document.
    """
    table = read_texts(path)
    if "source" in table:
        table["source"] = table["source"].str.strip()
        if not table["source"].all():
            text = table["text"][(table["source"] == "").argmax()]
            raise InvalidValueError(f"{path}: the source is empty for the text {text[:40]!r}.")
    is_plain = path.suffix.lower() not in TABLE_SUFFIXES
    if needs_line_breaks and is_plain and not _BLANK_LINE.search(read_text(path).strip()):
        lines = table["text"].tolist()
        table = pd.DataFrame(
            {"text": _join_lines(_wrap_lines(" ".join(lines), width) if width else lines)}
        )
    elif width is not None:
        table["text"] = ["\n".join(_wrap_lines(text, width)) for text in table["text"]]
    if needs_line_breaks and not any(re.search(LINE_BREAK_PATTERN, t) for t in table["text"]):
        raise InvalidValueError(
            f"No text in {path} has a line break. Pass a --width below the texts' length to "
            "wrap them, or select another variable with --pattern or --cycle."
        )
    return table.drop_duplicates("text", ignore_index=True)


def _is_prose(paragraph: str) -> bool:
    letter_count = sum(map(str.isalpha, paragraph))
    return paragraph.endswith(".") and letter_count >= _MIN_LETTER_FRACTION * len(paragraph)


def _wrap_lines(text: str, width: int) -> list[str]:
    words = " ".join(text.split())
    return textwrap.wrap(words, width, break_on_hyphens=False)


def _join_lines(lines: list[str]) -> list[str]:
    return ["\n".join(batch) for batch in batched(lines, _LINES_PER_DOCUMENT, strict=False)]
