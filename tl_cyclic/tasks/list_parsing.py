"""Parse a plain-text word list: remove its title, numbering, brackets, quotes and separators."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from tl_cyclic.errors import InvalidValueError

_ENUMERATION_COMMAS = "\N{IDEOGRAPHIC COMMA}\N{HALFWIDTH IDEOGRAPHIC COMMA}"
_TABLE_DELIMITERS = ",;\t"
_SEPARATORS = (
    _TABLE_DELIMITERS
    + _ENUMERATION_COMMAS
    + "\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{SMALL COMMA}\N{ARABIC COMMA}"
    "\N{ARABIC SEMICOLON}\N{ARMENIAN COMMA}\N{ETHIOPIC COMMA}\N{ETHIOPIC SEMICOLON}\N{NKO COMMA}"
    "\N{MONGOLIAN COMMA}\N{MYANMAR SIGN LITTLE SECTION}"
)
_QUOTE_PAIRS = ('""', "''", "``", "“”", "‘’", "„“", "„”", "«»", "»«", "「」", "『』")
_BRACKET_PAIRS = ("[]", "()", "{}", "【】", "\uff08\uff09")
_ZERO_WIDTH = "\u200b\u200e\u200f\ufeff"
_COLON = r"[:\uff1a]"

_MARKER = (
    r"(?:[-*+\u2013\u2014]|[a-z][.)]|\d+[.):]|\d+ -|\(\d+\))\s+|[•·・◦▪]\s*"
    r"|\d+[.)、\uff0e\uff09](?=[^\W\d])"
)
_QUOTED = "|".join(rf"{start}(?:\\.|[^\\{end}])+{end}" for start, end in map(tuple, _QUOTE_PAIRS))
# A thousands separator or a decimal comma is part of its number.
_NUMBER = r"(?<!\d)(?<!\d,)(?:\d{1,3}(?:,\d{2,3}){0,9},\d{3}|\d+,\d+)(?!,?\d)"
_ITEM = re.compile(
    rf"\s*+(?:(?P<marker>{_MARKER})(?=[^\s{_SEPARATORS}]))?"
    rf"(?:(?P<quoted>{_QUOTED})[^\S\t]*|(?P<bare>(?:{_NUMBER}|[^{_SEPARATORS}])+))"
    rf"(?P<separator>[{_SEPARATORS}]|$)"
)
_HEADING = re.compile(rf"#+\s+\w.*|[^\W\d].*{_COLON}")
# A bracket, optionally after an assignment or a function name.
_OPENING = re.compile(r"(?:[^=\"']+=\s*)?(?:[\w.]+\((?=\[)|c(?=\())?(?P<bracket>[\[({【\uff08])")


class _Item(NamedTuple):
    line_number: int
    marker: str
    text: str
    is_quoted: bool
    separator: str


def parse_word_list(text: str) -> list[str]:
    """Return the bare words of a list, in order.

    Raises:
        ValueError: The list can be read in two ways. The message starts with the line number.
    """
    stripped_lines = (line.strip().strip(_ZERO_WIDTH).strip() for line in text.splitlines())
    lines = {
        number: line
        for number, line in enumerate(stripped_lines, start=1)
        if line and not line.startswith("```")
    }
    if not lines:
        return []
    lines = _remove_headings(lines)
    bracketed_lines = _remove_outer_brackets(lines)
    items = [item for entry in (bracketed_lines or lines).items() for item in _split_line(*entry)]
    items = _remove_markers(items)
    if not bracketed_lines:
        _check_separators(items, lines)
        items = _remove_sentence_frame(items)
    _check_enclosures(items)
    if len(items) == 1 and re.fullmatch(r"\d+(,\d+){2,}", items[0].text):
        return items[0].text.split(",")  # One number is not a list.
    return [item.text for item in items if item.text]


def _remove_headings(lines: dict[int, str]) -> dict[int, str]:
    """Remove lines such as "Days:" or "# Days" that start the file or precede a list marker."""
    headings = {number for number, line in lines.items() if _HEADING.fullmatch(line)}
    first_number = min(lines)
    removed_numbers = {
        number
        for number, next_number in pairwise(lines)
        if number in headings
        and next_number not in headings
        and (number == first_number or re.match(_MARKER, lines[next_number]))
    }
    return {number: line for number, line in lines.items() if number not in removed_numbers}


def _remove_outer_brackets(lines: dict[int, str]) -> dict[int, str] | None:
    """Return the lines inside brackets that enclose the whole list, or None if there are none."""
    first_number = min(lines)
    last_number = max(lines)
    opening = _OPENING.match(lines[first_number])
    if opening is None:
        return None
    start, end = next(tuple(pair) for pair in _BRACKET_PAIRS if pair[0] == opening["bracket"])
    inner = lines | {first_number: lines[first_number][opening.end() :]}
    inner[last_number], closing, suffix = inner[last_number].rpartition(end)
    content = "\n".join(inner.values())
    unquoted = re.sub(_QUOTED, "", content)
    is_list = unquoted != content or re.search(rf"\S[{_SEPARATORS}]", content)
    if not closing or suffix.strip(");,") or not is_list or start in unquoted or end in unquoted:
        return None
    return {number: line.strip() for number, line in inner.items()}


def _split_line(line_number: int, line: str) -> Iterator[_Item]:
    """Yield the items of a line. A separator on its own is an item."""
    if len(line) == 1:
        yield _Item(line_number, "", line, False, "")
        return
    for match in _ITEM.finditer(line):
        text = _unquote(line_number, match["quoted"]) if match["quoted"] else match["bare"]
        yield _Item(
            line_number,
            match["marker"] or "",
            text.strip().strip(_ZERO_WIDTH),
            bool(match["quoted"]),
            match["separator"],
        )


def _unquote(line_number: int, literal: str) -> str:
    """Remove the quotes, and decode the escape sequences of a JSON or Python string."""
    if literal[0] not in "\"'" or "\\" not in literal:
        return literal[1:-1]
    try:
        return json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal)
    except ValueError, SyntaxError:
        raise InvalidValueError(
            f"line {line_number}: {literal:.60} has an invalid escape sequence. "
            "Double the backslash, or remove the quotes."
        ) from None


def _remove_markers(items: list[_Item]) -> list[_Item]:
    """Drop the title above a numbered or bulleted list. A single marker is part of its word."""
    marked_items = [item for item in items if item.marker]
    if len(marked_items) < min(2, len(items)):
        return [item._replace(text=item.marker + item.text) for item in items]
    if not marked_items:
        return items
    start_index = items.index(marked_items[0])
    first_number = re.search(r"\d+", marked_items[0].marker)
    has_title = start_index < len(marked_items) and (not first_number or int(first_number[0]) <= 1)
    list_items = items[start_index:] if has_title else items
    for previous, item in zip([None, *list_items], list_items, strict=False):
        continues_line = previous is not None and previous.line_number == item.line_number
        if not item.marker and not continues_line:
            raise InvalidValueError(
                f"line {item.line_number}: {item.text!r:.60} has no number or bullet, but line "
                f"{marked_items[0].line_number} has. Mark every word or none, and put quotes "
                "around a word that starts with a number or bullet of its own."
            )
    return list_items


def _check_separators(items: list[_Item], lines: dict[int, str]) -> None:
    """Reject several items on a line if they could be one phrase, or a row of a table."""
    rows = [list(row) for _, row in groupby(items, key=lambda item: item.line_number)]
    if all(row[-1].separator for row in rows[:-1]):
        return  # A single line, or a list that is wrapped after its separators.
    for row in rows:
        if len(row) == 1 or row[0].separator in _ENUMERATION_COMMAS:
            continue
        # A pair may be a phrase such as "Paris, France" in any script.
        item_count = len(rows[0] if row is rows[-1] else row)
        if row[0].separator in _TABLE_DELIMITERS or item_count < 3:
            raise InvalidValueError(
                f"line {row[0].line_number}: {lines[row[0].line_number]!r:.60} has "
                f"{row[0].separator!r} inside, so it could be one phrase, several words or a table "
                "row. Give one word a line, and put quotes around a phrase that has a separator."
            )


def _remove_sentence_frame(items: list[_Item]) -> list[_Item]:
    """Remove the title and the final period from a list such as "Days: Mon, Tue, Wed."."""
    if len(items) < 2 or items[0].line_number != items[1].line_number:
        return items
    first, *middle, last = items
    if not last.is_quoted and re.search(r"(?:^|\s)(?:and|or|&)\s", last.text):
        raise InvalidValueError(
            f"line {last.line_number}: {last.text!r:.60} could be one phrase, or words with a "
            "conjunction. Give one word a line."
        )
    if not first.is_quoted:
        first = first._replace(text=re.sub(r"^[^\W\d][^:\uff1a]*(?::\s+|\uff1a)", "", first.text))
    if not last.is_quoted and sum(item.text.count(".") for item in items) <= 1:
        last = last._replace(text=last.text.rstrip(".。") or last.text)
    return [first, *middle, last]


def _check_enclosures(items: list[_Item]) -> None:
    """Reject quotes and brackets that are left over, since the model would read them."""
    bare_items = [item for item in items if not item.is_quoted and re.search(r"\w", item.text)]
    for item in bare_items:
        counts = Counter(item.text)
        is_unbalanced = any(counts[start] != counts[end] for start, end in ("[]", "{}"))
        has_unmatched_quote = re.search(r"^[\"“„«「]|^'.*'\W|[=:(\[]\s*[\"']\w", item.text)
        if is_unbalanced or has_unmatched_quote:
            raise InvalidValueError(
                f"line {item.line_number}: {item.text!r:.60} has a quote or bracket that encloses "
                "neither one word nor the whole list. Remove it, or use a CSV table with the "
                "column `word` to keep it."
            )
    if bare_items and all(item.text[0] + item.text[-1] in _BRACKET_PAIRS for item in bare_items):
        raise InvalidValueError(
            f"line {bare_items[0].line_number}: the brackets of {bare_items[0].text!r:.60} could "
            "be punctuation or part of the word. Remove them, or put quotes around each word."
        )
