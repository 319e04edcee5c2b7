"""Read JSON and Parquet tables in the layouts that common tools export."""

import json

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tl_cyclic.tasks import read_task, read_texts

TABLE = pd.DataFrame(
    {"Prompt": ["a\r\nb", "é", "c", "d"], "answer": ["07", "NA", "07", "NA"], "value": [1, 2, 3, 4]}
)
WRITERS = {
    "rows.json": lambda path: TABLE.to_json(path, orient="records", indent=2),
    "pandas.json": TABLE.to_json,
    "columns.json": lambda path: path.write_text(json.dumps(TABLE.to_dict("list"))),
    "lines.json": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "table.parquet": TABLE.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_task_json_and_parquet_match_csv(name, tmp_path):
    TABLE.to_csv(tmp_path / "task.csv", index=False, lineterminator="\n")
    WRITERS[name](tmp_path / name)
    assert_frame_equal(read_task(tmp_path / name).table, read_task(tmp_path / "task.csv").table)


@pytest.mark.parametrize(
    "rows", [["Room 12", "340"], [{"text": "Room 12", "tags": ["x"]}, {"text": 340}]]
)
def test_read_texts_accepts_json_list(rows, tmp_path):
    path = tmp_path / "texts.json"
    path.write_text(json.dumps(rows, indent=2))
    table = read_texts(path)
    assert table["text"].tolist() == ["Room 12", "340"]
    assert "tags" not in table or json.loads(table["tags"][0]) == ["x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ["b"]}', "line 2: the text must be a string.*list"),
        ("a.json", b'[{"text": {"role": "user"}}]', "row 1: the text must be a string.*dict"),
        ("a.json", b'[\n"a",\n]', "line [23]: invalid JSON"),
        ("a.parquet", b"text\na", "not a valid Parquet file"),
        ("a.yaml", b"- a\n- b", "markup"),
        ("a.txt", "a\nb".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_read_texts_rejects_invalid_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_texts(tmp_path / name)
