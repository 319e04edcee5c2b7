"""Read tables and texts from the formats that common tools export. Every cell stays a string."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd
lazy from pyarrow import ArrowException, parquet

from tl_cyclic.errors import InvalidValueError

from .chat import ASSISTANT, as_conversation, is_conversation
lazy from .parquet_size import iter_decoded_sizes

MAX_BYTES = 2**29
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
# Text formats whose lines are markup, and not one text each.
_MARKUP_SUFFIXES = (".htm", ".html", ".ipynb", ".rtf", ".toml", ".xml", ".yaml", ".yml")
_COMPRESSED_SUFFIXES = (".7z", ".bz2", ".gz", ".lz4", ".rar", ".tgz", ".xz", ".zip", ".zst")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50

Records = Iterable[tuple[str, object]]  # each row's location, such as "line 3", and the row
TextRows = Iterator[tuple[str, dict[str, Any]]]


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file. CR and CRLF are converted to LF only if the file has no bare LF."""
    byte_count = Path(path).stat().st_size
    if byte_count > MAX_BYTES:
        raise InvalidValueError(
            f"{path} has {byte_count >> 20:,} MiB; the limit is {MAX_BYTES >> 20} MiB."
        )
    check_not_compressed(path)
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidValueError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8; a spreadsheet, as CSV."
        ) from None
    if "\0" in text:
        raise InvalidValueError(f"{path} is not UTF-8 text (it has null bytes). Save it as UTF-8.")
    return text if re.search(r"(?<!\r)\n", text) else re.sub(r"\r\n?", "\n", text)


def check_not_compressed(path: str | Path) -> None:
    """Raise a ValueError if `path` has the suffix of a compressed file."""
    suffix = Path(path).suffix.lower()
    if suffix in _COMPRESSED_SUFFIXES:
        raise InvalidValueError(f"{path} is a compressed file ({suffix}). Decompress it first.")


def read_table(
    path: str | Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()
) -> pd.DataFrame:
    """Read a table of strings with lowercase column names, indexed by location for error messages.

    Args:
        required_columns: The columns that must exist, with no empty cell.
        optional_columns: The columns that must have no empty cell if they exist.
    """
    suffix = Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = _parse_delimited(path, read_text(path), required_columns)
    else:
        is_parquet = suffix == ".parquet"
        records = _read_parquet(path) if is_parquet else _parse_json(path, read_text(path))
        rows = _stringify_records(path, records, required_columns, optional_columns)
    cells = dict(rows)
    table = pd.DataFrame(list(cells.values()), index=list(cells), dtype=object).fillna("")
    if table.empty:
        raise InvalidValueError(f"{path} has no rows.")
    for name in (*required_columns, *table.filter(optional_columns)):
        if name not in table:
            raise InvalidValueError(f"{path} has no {name!r} column, only {list(table)}.")
        is_empty = table[name].astype(str).str.strip(" ") == ""
        if is_empty.any():
            raise InvalidValueError(f"{path}, {is_empty.idxmax()}: the {name} is empty.")
    if "category" in table:
        table["category"] = table["category"].str.strip()
    for name in table.filter(["answer", "category"]):
        table[name] = pd.Series(unify_spellings(table[name]), table.index, dtype=object)
    return table


def unify_spellings(labels: Iterable[str]) -> list[str]:
    """Give labels that differ only in Unicode normalization the spelling of the first of them."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(normalize("NFC", label), label) for label in labels]


def read_texts(path: str | Path) -> pd.DataFrame:
    r"""Read texts for `minimal_pairs`, and return a table with the column `text`.

    Args:
        path: A CSV, TSV, JSON or Parquet file needs the column `text`, and may also have `category`
            and `transformed`. Any other file is read as plain text, which blank lines divide into
            texts. If it has no blank lines, each line is a text.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("texts.txt").write_text("Room 12 is free.\nCall at 9.")
        >>> tc.tasks.read_texts("texts.txt")["text"].tolist()
        ['Room 12 is free.', 'Call at 9.']
    """
    if Path(path).suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, ["text"], ["transformed"]).reset_index(drop=True)
    check_not_markup(path)
    text = read_text(path).replace("\r\n", "\n")
    paragraphs = [part.strip("\n") for part in re.split(r"\n(?:[ \t]*\n)+", text) if part.strip()]
    if not paragraphs:
        raise InvalidValueError(f"{path} has no texts.")
    return pd.DataFrame({"text": paragraphs[0].split("\n") if len(paragraphs) == 1 else paragraphs})


def check_not_markup(path: str | Path) -> None:
    """Raise a ValueError if `path` has the suffix of a markup format."""
    suffix = Path(path).suffix.lower()
    if suffix in _MARKUP_SUFFIXES:
        raise InvalidValueError(
            f"{path} is a {suffix} file, whose markup would be read as texts. Save the texts as "
            f".txt, or as one of {', '.join(TABLE_SUFFIXES)}."
        )


def _normalize_column_name(cell: str) -> str:
    return cell.removeprefix("\ufeff").strip().strip('"').lower()


def _parse_header(path: str | Path, header: Sequence[str]) -> list[str]:
    names = list(map(_normalize_column_name, header))
    duplicates = [name for name in names if name and names.count(name) > 1]
    if duplicates:
        raise InvalidValueError(f"{path} has two columns named {duplicates[0]!r}.")
    return names


def _parse_json(path: str | Path, text: str) -> Records:
    """Parse JSON Lines, or one JSON document: a list of rows or a mapping of columns."""
    parse = partial(json.loads, parse_int=str, parse_float=str, parse_constant=lambda name: None)
    try:
        document = parse(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise InvalidValueError(
                f"{path}, line {error.lineno}: invalid JSON ({error.msg})."
            ) from None
    else:
        yield from _number_rows(_extract_json_rows(document))
        return
    for line, content in enumerate(text.split("\n"), start=1):
        try:
            if content.strip():
                yield f"line {line}", parse(content)
        except json.JSONDecodeError as error:
            raise InvalidValueError(f"{path}, line {line}: invalid JSON ({error.msg}).") from None


def _extract_json_rows(document: object) -> list:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    columns = list(document.values())
    if all(isinstance(column, dict) for column in columns):  # as pandas writes a table
        return pd.DataFrame(document, dtype=object).fillna("").to_dict("records")
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]


def _read_parquet(path: str | Path) -> Records:
    try:
        for byte_count in iter_decoded_sizes(path):
            if byte_count > MAX_BYTES:
                raise InvalidValueError(
                    f"{path} decodes to at least {byte_count >> 20:,} MiB; the limit is "
                    f"{MAX_BYTES >> 20} MiB. Save fewer rows or columns."
                )
        with parquet.ParquetFile(path) as file:
            return _number_rows(file.read().to_pylist())
    except ArrowException as error:
        raise InvalidValueError(f"{path} is not a valid Parquet file ({error}).") from None


def _number_rows(rows: list) -> Records:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _stringify_records(
    path: str | Path,
    records: Records,
    required_columns: Sequence[str],
    optional_columns: Sequence[str],
) -> TextRows:
    """Convert cells to strings. Nested values are rejected in the named columns, or else JSON."""
    for location, row in records:
        if isinstance(row, str) and len(required_columns) == 1:
            row = {required_columns[0]: row}
        if not isinstance(row, dict):
            raise InvalidValueError(
                f"{path}, {location}: each row must be one JSON object; got {row!r:.60}."
            )
        fields = dict(zip(_parse_header(path, list(row)), row.values(), strict=True))
        if "prompt" in required_columns and "prompt" not in fields and "messages" in fields:
            turns = as_conversation(fields.pop("messages"), f"{path}, {location}: the prompt")
            if "answer" not in fields and turns[-1][0] == ASSISTANT:  # as in fine-tuning data
                fields["answer"] = turns[-1][1]
                turns = turns[:-1]
            fields["prompt"] = turns
        cells: dict[str, Any] = {}
        for name, cell in fields.items():
            if name == "prompt" and name in required_columns and is_conversation(cell):
                cells[name] = as_conversation(cell, f"{path}, {location}: the prompt")
                continue
            is_nested = isinstance(cell, list | tuple | dict | bytes)
            if is_nested and name in (*required_columns, *optional_columns):
                raise InvalidValueError(
                    f"{path}, {location}: the {name} must be a string; got the "
                    f"{type(cell).__name__} {cell!r:.60}."
                )
            if isinstance(cell, list | dict):
                cell = json.dumps(cell, ensure_ascii=False, default=str)
            cells[name] = "" if pd.isna(cell) else str(cell)
        yield location, cells


def _parse_delimited(path: str | Path, text: str, required_columns: Sequence[str]) -> TextRows:
    """Parse CSV or TSV, skipping titles, blank rows, repeated headers and code fences."""
    separator, header_line, header = _find_header(path, text, required_columns)
    lines = islice(StringIO(text, newline=""), header_line, None)
    # A header typed as "prompt, answer" shows that a space after a separator is padding.
    has_padded_cells = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=has_padded_cells)
    names = _parse_header(path, header)
    line = header_line + 1
    # Concatenated tables repeat their header. With one column, such a row is a valid value.
    skips_repeated_header = sum(map(bool, names)) > 1
    is_fenced = text.lstrip().startswith("```")  # pasted with its Markdown code fence
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise InvalidValueError(
                    f"{path}, line {line}: there are more cells than the header's {len(names)}. "
                    f"Put quotes around text that contains {separator!r}."
                )
            is_header = skips_repeated_header and list(map(_normalize_column_name, cells)) == names
            is_closing_fence = is_fenced and cells == ["```"]
            if "".join(cells).strip() and not is_header and not is_closing_fence:
                named_cells = zip(names, cells, strict=False)
                yield f"line {line}", {name: cell for name, cell in named_cells if name}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidValueError(
            f"{path}, line {line}: the quotes are unbalanced, or a cell is too long ({error})."
        ) from None


def _find_header(
    path: str | Path, text: str, required_columns: Sequence[str]
) -> tuple[str, int, list[str]]:
    """Return the separator, line number and cells of the first row with `required_columns`."""
    default_separator = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    first_lines = list(islice(StringIO(text, newline=""), _MAX_TITLE_ROWS))
    for line, content in enumerate(first_lines, start=1):
        for separator in default_separator + _SEPARATORS:
            cells = next(csv.reader([content[:10_000]], delimiter=separator), [])
            if {_normalize_column_name(cell) for cell in cells} >= set(required_columns):
                if len(cells) == 1:
                    _check_title(path, first_lines[: line - 1], cells[0])
                return separator, line, cells
    raise InvalidValueError(
        f"{path} has no header row with the columns {list(required_columns)}. "
        f"It begins {text.strip()[:60]!r}."
    )


def _check_title(path: str | Path, title_lines: Sequence[str], header: str) -> None:
    """Reject a single-column header that follows single words, which are probably data rows."""
    if len(title_lines) > 1 and all(len(line.split()) == 1 for line in title_lines):
        raise InvalidValueError(
            f"{path}, line {len(title_lines) + 1}: {header!r} could be the header or a value, "
            f"because the lines above it look like values. Make {header!r} the first line."
        )
