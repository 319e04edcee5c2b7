"""Read tasks, texts and word lists from delimited, TOML and plain-text files."""

import bz2
import gzip
import json
import lzma

import pytest
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tl_cyclic.tasks import read_task, read_texts

CANONICAL_CSV = (
    'prompt,answer,value,note\n"After 06,\nthen ",07,7,NA\n'
    '"  After 07;  then ",08,8,None\nNone or,NA,9,007\n'
)
ROWS = [
    {"prompt": "After 06,\nthen ", "answer": "07", "value": 7, "note": "NA"},
    {"prompt": "  After 07;  then ", "answer": "08", "value": 8, "note": "None"},
    {"prompt": "None or", "answer": "NA", "value": 9, "note": "007"},
]
SEMICOLON_CSV = CANONICAL_CSV.replace(",", ";").replace("06;", "06,")
FILE_VARIANTS = {
    "bom.csv": "\ufeff" + CANONICAL_CSV,
    "crlf.csv": CANONICAL_CSV.replace("\n", "\r\n"),
    "excel.csv": CANONICAL_CSV.replace("\n", "\r\n").replace(",\r\n", ",\n"),
    "semicolons.csv": SEMICOLON_CSV,
    "CASE.CSV": CANONICAL_CSV.replace("prompt,answer,value", "Prompt, ANSWER ,Value"),
    "empty rows.csv": "\n" + CANONICAL_CSV.replace("None\n", "None\n\n,,,\n") + "\n\n",
    "title.csv": "My prompts; second try\n\n" + SEMICOLON_CSV,
    "spaced.csv": '"prompt", "answer", value, note\n'
    + "".join('"{prompt}", "{answer}", {value}, {note}\n'.format_map(row) for row in ROWS),
    "fenced.csv": f"```csv\n{CANONICAL_CSV}```\n",
    "tabs.tsv": CANONICAL_CSV.replace(",", "\t").replace("06\t", "06,"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_content


def test_read_task_preserves_text(write_file):
    table = read_task(write_file("clean.csv", CANONICAL_CSV)).table
    assert table["prompt"].tolist() == [row["prompt"] for row in ROWS]
    assert table["answer"].tolist() == ["07", "08", " NA"]
    assert table["note"].tolist() == ["NA", "None", "007"]
    assert table["total"].tolist() == [7, 8, 9]


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_read_task_accepts_format_variants(write_file, name):
    expected = read_task(write_file("clean.csv", CANONICAL_CSV))
    actual = read_task(write_file(name, FILE_VARIANTS[name]))
    assert_frame_equal(actual.table, expected.table)
    assert actual.cycle == expected.cycle


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\nx,y\n", r"no header row .*'prompt'"),
        ("a.csv", "prompt,answer\nOne, two,three\n", "line 2: .*Put quotes"),
        ("a.csv", 'prompt,answer\na,b\n"c,d\n', "line 3: the quotes"),
        ("a.csv", "prompt,answer\na,b\nc,\n", "line 3: the answer is empty"),
        ("a.csv", "prompt,answer\na, \n", "line 2: the answer is empty"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "two columns named 'answer'"),
        ("a.csv", "prompt;answer;value\na;b;1,5\n", "line 2: the value '1,5'"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "prompt,answer\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt"', "line 2: invalid JSON"),
        ("a.xlsx", "", "not a task"),
        ("a.toml", 'labels = ["a", "b"]', "'templates' is missing"),
        ("a.toml", 'label = ["a", "b"]', "'label' is not one of the keys"),
        ("a.toml", 'labels = "a b"', "labels must be a list"),
        ("a.toml", 'labels = ["a", "b"]\ntemplates = "{note}"', "needs the slot {start}"),
        ("a.toml", 'labels = [1, 2]\ntemplates = "{start}"\noffsets = [1, -1]', "several offsets"),
        ("a.toml", "labels = [", r"a\.toml: "),
    ],
)
def test_read_task_rejects_invalid_file(write_file, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_task(write_file(name, text))


def test_read_task_toml_matches_from_cycle(write_file):
    text = """
        labels = ["C", "C#", "D"]
        origin = 0
        templates = ["{offset} above {start}\\nis"]
        offsets = {from = 1, to = 4}
        spelling = "digits"
        shots = [["C", 2]]
        [aliases]
        "C#" = ["Db"]
    """
    cycle = tc.Cycle(["C", "C#", "D"], 0, aliases={"C#": "Db"})
    options = {"offsets": [1, 2, 3, 4], "spelling": "digits", "shots": [(0, 2)]}
    expected = tc.Task.from_cycle(cycle, "{offset} above {start}\nis", **options)
    task = read_task(write_file("notes.toml", "\ufeff" + text.replace("\n", "\r\n")))
    assert_frame_equal(task.table, expected.table)
    assert task.cycle == cycle
    assert task.prompts[0] == "2 above C\nis D\n1 above C\nis"


def test_read_task_excludes_prompts_outside_range(write_file):
    text = 'labels = ["S", "M", "L", "XL"]\nwraps = false\ntemplates = "{start-1}, {start},"'
    task = read_task(write_file("sizes.toml", text))
    assert task.table[["prompt", "answer"]].to_numpy().tolist() == [
        ["S, M,", " L"],
        ["M, L,", " XL"],
    ]
    assert task.period is None


def test_read_task_infers_cycle_from_values(write_file):
    rows = [f"p{n},{'NESW'[n % 4]},{n}" for n in (6, 3, 4, 5, 7)]
    task = read_task(write_file("a.csv", "\n".join(["prompt,answer,value", *rows])))
    assert task.cycle == tc.Cycle(list("WNES"), 3)
    conflicting_rows = ["prompt,answer,value", *rows, "q,N,5"]
    assert read_task(write_file("b.csv", "\n".join(conflicting_rows))).cycle is None


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\ufeffNA\r\n  07 \r\n", ["NA", "  07 "]),
        ("a.txt", "\n1. a\n2. b\n\n\nNA\n", ["1. a\n2. b", "NA"]),
        ("a.csv", 'Text\nNA\n"1,\n2"\n', ["NA", "1,\n2"]),
        ("a.jsonl", '{"text": "NA"}\n{"Text": 1.50}', ["NA", "1.50"]),
    ],
)
def test_read_texts_preserves_content(write_file, name, text, expected):
    assert read_texts(write_file(name, text))["text"].tolist() == expected


def test_read_texts_rejects_empty_transformed_cell(write_file):
    with pytest.raises(ValueError, match="line 3: the transformed is empty"):
        read_texts(write_file("a.csv", "text,transformed\na1,a\nb2,\n"))


@pytest.mark.parametrize(
    ("rows", "wraps"),
    [
        ("value p,a,1 q,b,2 r,c,3", True),
        ("value p,-1,-1 q,0,0 r,1,1", False),
        ("value,wraps p,a,1,no q,b,2,no r,c,3,no", False),
        ("value,wraps p,0,0,yes q,1,1, r,2,2,", True),
        ("value p,a,1 q,b,2 r,c,6", None),
    ],
)
def test_read_task_infers_wraps_from_one_period(write_file, rows, wraps):
    cycle = read_task(write_file("a.csv", "prompt,answer," + rows.replace(" ", "\n"))).cycle
    assert (cycle and cycle.wraps) is wraps


@pytest.mark.parametrize("header", ["word", "Word", "word,", "Linguistic units\nword"])
def test_read_words_keeps_value_equal_to_header(write_file, header):
    words = ["letter", "word", "WORD", "sentence"]
    suffix = "," if header.endswith(",") else ""
    content = "\n".join([header, *(word + suffix for word in words)])
    assert tc.tasks.read_words(write_file("units.csv", content)) == words


def test_read_words_rejects_value_mistaken_for_header(write_file):
    with pytest.raises(ValueError, match="line 3: 'word' could be the header or a value"):
        tc.tasks.read_words(write_file("units.csv", "letter\nsyllable\nword\nsentence"))


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_read_texts_skips_header_of_concatenated_table(write_file, prefix):
    content = f"{prefix}text,category\na,x\n{prefix}text,category\ntext,y\n"
    assert read_texts(write_file("joined.csv", content))["text"].tolist() == ["a", "text"]


@pytest.mark.parametrize("read", [read_texts, tc.tasks.read_words, tc.tasks.read_contexts])
@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_read_texts_words_and_contexts_reject_compressed_file(write_file, read, suffix, codec):
    with pytest.raises(ValueError, match=r"is a compressed file .* Decompress"):
        read(write_file(f"input.jsonl.{suffix}", codec.compress(b'{"text": "Gate 4."}\n')))


def test_read_task_texts_and_words_unify_unicode_spellings(write_file):
    composed = "ao\u00fbt"
    decomposed = "aou\u0302t"
    task = read_task(
        write_file("a.csv", f"prompt,answer\n{composed},{composed}\n{decomposed},{decomposed}")
    )
    assert task.table["answer"].tolist() == [f" {composed}"] * 2
    assert task.table["prompt"].tolist() == [composed, decomposed]
    texts = read_texts(write_file("b.csv", f"text,category\na,{composed}\nb, {decomposed} "))
    assert texts["category"].tolist() == [composed] * 2
    words = tc.tasks.read_words(write_file("c.txt", f"{decomposed}\nmai\n{composed}"))
    assert words == [decomposed, "mai"]
