import tomllib
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from io import BytesIO
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dateutil.tz import gettz
from pandas.testing import assert_frame_equal, assert_index_equal

import tl_cyclic as tc

PARIS = ZoneInfo("Europe/Paris")
# These have the same wall time, an hour apart.
AMBIGUOUS_TIMES = [datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)]
SCALARS = [
    *AMBIGUOUS_TIMES,
    *tomllib.loads(
        "a = 1979-05-27\nb = 07:32:00.5\nc = 1979-05-27T07:32:00\nd = 1979-05-27T00:32:00-07:00"
    ).values(),
    date.min,
    time(1, 2, tzinfo=UTC),
    timedelta(days=-3, microseconds=1),
    pd.Timestamp("2020-01-01 00:00:00.000000001"),
    pd.Timestamp(AMBIGUOUS_TIMES[1]),
    pd.Timedelta(1, "ns"),
    pd.Period("2020Q3", "Q-MAR"),
    pd.Interval(pd.Timestamp("2020"), pd.Timestamp("2021")),
    np.datetime64("2020-01-01T00:00:00.000000001"),
    np.timedelta64(3, "D"),
    Decimal("0.10"),
    Fraction(1, 3),
    1 - 2j,
    b"\xff\x00",
    UUID(int=7),
    pd.NA,
    pd.NaT,
    None,
]
COLUMNS = {
    "date": pd.Series([date(2020, 1, 2), None]),
    "object_datetime": pd.Series([datetime(2020, 1, 2), datetime.max], dtype=object),
    "object_text": pd.Series(["a", None], dtype=object),
    "object_tuple": pd.Series([(1, 2), (3, 4)]),
    "datetime_s": pd.Series(["1500-01-02", None], dtype="datetime64[s]"),
    "datetime_ns": pd.Series([1, 2**62 + 1], dtype="datetime64[ns]"),
    "zoned": pd.Series(AMBIGUOUS_TIMES),
    "utc": pd.Series([datetime(2020, 1, 2, tzinfo=UTC), None]),
    "offset": pd.Series([datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=-3.5))), None]),
    "timedelta": pd.Series([-1, None], dtype="timedelta64[ns]"),
    "period": pd.Series(["2020-01", None], dtype="period[M]"),
    "decimal": pd.Series([Decimal("1.10"), None]),
    "date_category": pd.Series([date(2020, 1, 2), None], dtype="category"),
    "zoned_category": pd.Series(AMBIGUOUS_TIMES).astype("category"),
    "interval": pd.Series(pd.arrays.IntervalArray.from_tuples([(0, 1.5), None], closed="left")),
    "time_interval": pd.Series(pd.interval_range(pd.Timestamp("2020", tz=PARIS), periods=2)),
    "Int64": pd.Series([2**63 - 1, None], dtype="Int64"),
    "UInt64": pd.Series([2**64 - 1, None], dtype="UInt64"),
    "Float32": pd.Series([0.1, None], dtype="Float32"),
    "boolean": pd.Series([True, None], dtype="boolean"),
    "str": pd.Series([None, None], dtype="str"),
    "string": pd.Series(["nan", None], dtype="string[python]"),
    "complex": pd.Series([1j, 2]),
    "sparse": pd.Series(pd.arrays.SparseArray([7, 1], fill_value=7)),
}


def round_trip(value, directory):
    tc.save(value, directory / "value.safetensors")
    return tc.load(directory / "value.safetensors")


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_save_preserves_scalar(value, tmp_path):
    loaded = round_trip([value], tmp_path)[0]
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("row_count", [0, 2])
def test_save_preserves_column_and_index(name, row_count, tmp_path):
    column = COLUMNS[name][:row_count]
    index = pd.Index(column, dtype=column.dtype, name=name, tupleize_cols=False)
    table = column.to_frame(name)
    loaded_table, loaded_index = round_trip([table, index], tmp_path)
    assert_frame_equal(loaded_table, table, check_exact=True)
    assert repr(loaded_table[name].tolist()) == repr(column.tolist())
    assert_index_equal(loaded_index, index, exact=True)


def test_save_preserves_index_frequency(tmp_path):
    table = pd.DataFrame({"a": [1, 2]}, pd.date_range("2020", periods=2, freq="MS", tz=PARIS))
    assert_frame_equal(round_trip(table, tmp_path), table, check_freq=True)


def test_save_preserves_dateutil_time_zone_by_name(tmp_path):
    column = pd.Series(AMBIGUOUS_TIMES).dt.tz_convert(gettz("Asia/Tokyo"))
    assert round_trip(column, tmp_path).tolist() == column.tolist()
    assert str(round_trip(column, tmp_path).dt.tz) == "Asia/Tokyo"


@pytest.mark.parametrize("backend", [None, "numpy_nullable", "pyarrow"])
def test_save_preserves_parquet_columns(backend, tmp_path):
    columns = {
        "date": [date(2020, 1, 2), None],
        "time": [time(1, 2), None],
        "zoned": AMBIGUOUS_TIMES,
        "duration": [timedelta(1), None],
        "decimal": [Decimal("1.10"), None],
        "binary": [b"\xff", None],
        "integer": [1, None],
        "list": [[date(2020, 1, 2)], [date(2020, 1, 3)]],
        "timestamps": [[datetime(2020, 1, 2)], []],
        "struct": [{"a": Decimal(1)}, None],
        "dictionary": pa.array(["a", None]).dictionary_encode(),
    }
    buffer = BytesIO()
    pq.write_table(pa.table(columns), buffer)
    table = pd.read_parquet(buffer, **({"dtype_backend": backend} if backend else {}))
    loaded = round_trip(table, tmp_path)
    assert loaded.dtypes.to_dict() == table.dtypes.to_dict()
    assert repr(loaded.to_dict("list")) == repr(table.to_dict("list"))
