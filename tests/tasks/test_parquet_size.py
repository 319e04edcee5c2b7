"""The size limit applies to a Parquet file's decoded size, in any encoding."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tl_cyclic.tasks import read_texts
from tl_cyclic.tasks.parquet_size import iter_decoded_sizes

TEXT = "a" * 1000
ROW_COUNT = 2000
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
COLUMNS = {
    "string": (pa.array([TEXT] * ROW_COUNT), {}),
    "large string": (pa.array([TEXT] * ROW_COUNT, pa.large_string()), {}),
    "string view": (pa.array([TEXT] * ROW_COUNT, pa.string_view()), {}),
    "json": (pa.array([TEXT] * ROW_COUNT, pa.json_()), {}),
    "categorical": (pa.array([TEXT] * ROW_COUNT).dictionary_encode(), {}),
    "row groups": (pa.array([TEXT] * ROW_COUNT), {"row_group_size": 100}),
    "plain": (pa.array([TEXT] * ROW_COUNT), {"use_dictionary": False}),
    "delta": (pa.array([TEXT] * ROW_COUNT), DELTA),
    "fixed size": (pa.array([TEXT.encode()] * ROW_COUNT, pa.binary(len(TEXT))), {}),
    "messages": (pa.array([[{"content": TEXT}] * 2] * (ROW_COUNT // 2)), {"row_group_size": 300}),
    "map": (pa.array([[("k", TEXT)]] * ROW_COUNT, pa.map_(pa.string(), pa.string())), {}),
    "integers": (pa.array([[0] * (len(TEXT) // 8)] * ROW_COUNT), {}),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_iter_decoded_sizes_matches_content_size(name, tmp_path):
    column, options = COLUMNS[name]
    path = tmp_path / "table.parquet"
    parquet.write_table(pa.table({"column": column}), path, **options)
    assert max(iter_decoded_sizes(path)) == pytest.approx(ROW_COUNT * len(TEXT), rel=0.02)


@pytest.mark.parametrize("store_schema", [True, False])
def test_read_texts_rejects_large_parquet_without_decoding(store_schema, tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(600, dtype=np.int32), ["a" * 2**20])
    path = tmp_path / "texts.parquet"
    parquet.write_table(pa.table({"text": texts}), path, store_schema=store_schema)
    pool = pa.default_memory_pool()
    allocated_before = pool.total_bytes_allocated()
    with pytest.raises(ValueError, match="decodes to at least 600 MiB; the limit is 512 MiB"):
        read_texts(path)
    assert pool.total_bytes_allocated() - allocated_before < 2**25


def test_read_texts_accepts_parquet_with_mixed_column_types(tmp_path):
    table = pd.DataFrame(
        {
            "text": ["Gate 4.", "Bus 12."],
            "category": pd.Categorical(["air", None]),
            "rank": pd.Categorical([1, 2]),
            "date": pd.to_datetime(["2024-01-01", "2024-01-02"]),
            "missing": [None, None],
            "tags": [["x"], []],
        }
    )
    table.to_parquet(tmp_path / "texts.parquet")
    actual = read_texts(tmp_path / "texts.parquet")
    assert actual[["text", "category"]].to_numpy().tolist() == [["Gate 4.", "air"], ["Bus 12.", ""]]
