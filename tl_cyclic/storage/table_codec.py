"""Split pandas containers and the scalars in their cells into tagged parts, and rebuild them."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

# A key of `CONSTRUCTORS`, and the arguments of that constructor.
TaggedParts = tuple[str, list]


def split_value(value: Any) -> TaggedParts | None:
    """Return the tag and parts of `value`, or None if its type is not supported."""
    return _split_container(value) or _split_scalar(value)


def _split_container(value: Any) -> TaggedParts | None:
    match value:
        case pd.DataFrame():
            columns = [column.array for _, column in value.items()]
            return "table", [value.index, value.columns, columns]
        case pd.Series():
            return "series", [value.array, value.index, value.name]
        case pd.MultiIndex():
            return "levels", [list(map(value.get_level_values, range(value.nlevels)))]
        case pd.DatetimeIndex() | pd.TimedeltaIndex() if value.freq is not None:
            return "regular_index", [value.array, value.name, _get_frequency_name(value)]
        case pd.Index():
            return "index", [value.array, value.name]
        case pd.api.extensions.ExtensionArray():
            return _split_column(value)
        case np.ndarray() if value.dtype.kind in "mMc":
            # safetensors has no such dtypes.
            return "raw_array", [value.flatten().view(np.uint8), value.dtype.str, value.shape]
        case np.ndarray():
            return "cell_array", [value.ravel().tolist(), value.dtype.str, value.shape]
    return None


def _get_frequency_name(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> str | None:
    """Return None for a custom offset, such as business days with holidays, which has no name."""
    try:
        return (
            index.freqstr if pd.tseries.frequencies.to_offset(index.freqstr) == index.freq else None
        )
    except ValueError:
        return None


def _split_column(column: Any) -> TaggedParts:
    dtype = column.dtype
    match dtype:
        case pd.CategoricalDtype():
            return "categories", [column.codes, column.categories, column.ordered]
        case pd.DatetimeTZDtype():
            return "zoned_column", [column.tz_convert(None).to_numpy(), dtype.tz]
        case pd.IntervalDtype():
            return "interval_column", [column.left, column.right, column.closed]
        case pd.SparseDtype():
            return "sparse_column", [column.to_dense(), column.fill_value, column.kind]
        case pd.StringDtype():
            cells = column.to_numpy(object, na_value=None).tolist()
            return "string_column", [cells, dtype.storage, dtype.na_value]
        case pd.ArrowDtype():
            return "arrow_column", [_serialize_arrow_column(column)]
    if isinstance(column, pd.arrays.NumpyExtensionArray) or isinstance(dtype, np.dtype):
        values = np.asarray(column)
        return "column", [values.tolist(), "object"] if values.dtype == object else [values, None]
    return "column", [column.astype(object).tolist(), str(dtype)]


def _split_scalar(value: Any) -> TaggedParts | None:
    if value is pd.NA or value is pd.NaT:
        return "missing", [str(value)]
    match value:
        case np.datetime64() | np.timedelta64():
            return "numpy_scalar", [np.asarray(value)]
        case pd.Timestamp():
            return "timestamp", [value.to_datetime64(), value.tzinfo]
        case pd.Timedelta():
            return "pandas_timedelta", [value.to_timedelta64()]
        case pd.Period():
            return "period", [value.ordinal, value.freqstr]
        case pd.Interval():
            return "interval", [value.left, value.right, value.closed]
        case datetime():
            return "datetime", [value.date(), value.timetz()]
        case date():
            return "date", [value.isoformat()]
        case time():
            return "time", [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]
        case timedelta():
            return "timedelta", [value.days, value.seconds, value.microseconds]
        case timezone():
            return "utc_offset", [value.utcoffset(None)]
        case tzinfo():
            # Arrow gives the IANA name of a zoneinfo, dateutil or pytz time zone.
            return "time_zone", [pa.timestamp("s", value).tz]
        case Decimal():
            return "decimal", [str(value)]
        case Fraction():
            return "fraction", [value.numerator, value.denominator]
        case complex():
            return "complex", [value.real, value.imag]
        case bytes():
            return "bytes", [value.hex()]
        case UUID():
            return "uuid", [str(value)]
    return None


def _serialize_arrow_column(column: pd.arrays.ArrowExtensionArray) -> np.ndarray:
    table = pa.table({"values": pa.array(column)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _build_arrow_column(stream: np.ndarray) -> pd.Series:
    values = pa.ipc.open_stream(stream.tobytes()).read_all()["values"]
    values.validate(full=True)
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def _build_table(index: pd.Index, names: pd.Index, columns: list) -> pd.DataFrame:
    table = pd.DataFrame(dict(enumerate(columns)), index=range(len(index)))
    return table.set_axis(index).set_axis(names, axis=1)


def _build_index(values: Any, name: Any) -> pd.Index:
    return pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)


def _build_regular_index(values: pd.Series, name: Any, frequency: str | None) -> pd.Index:
    index = _build_index(values, name)
    return type(index)(index, freq=frequency)


def _build_timestamp(utc_time: np.datetime64, zone: tzinfo | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(utc_time)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def _build_cell_array(cells: list, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Build an array without unpacking the cells that are sequences."""
    return np.fromiter(cells, object, len(cells)).astype(dtype).reshape(shape)


def _build_column(cells: list | np.ndarray, dtype: str | None) -> pd.Series:
    if isinstance(cells, list):
        cells = _build_cell_array(cells, "object", (len(cells),))
    return pd.Series(cells, dtype=dtype)


CONSTRUCTORS: dict[str, Callable] = {
    "table": _build_table,
    "series": lambda values, index, name: pd.Series(values, name=name).set_axis(index),
    "levels": pd.MultiIndex.from_arrays,
    "index": _build_index,
    "regular_index": _build_regular_index,
    "raw_array": lambda data, dtype, shape: data.view(dtype).reshape(shape),
    "cell_array": _build_cell_array,
    "column": _build_column,
    "categories": pd.Categorical.from_codes,
    "zoned_column": lambda values, zone: (
        pd.Series(values).dt.tz_localize("UTC").dt.tz_convert(zone)
    ),
    "interval_column": pd.arrays.IntervalArray.from_arrays,
    "sparse_column": lambda values, fill_value, kind: pd.arrays.SparseArray(
        values, fill_value=fill_value, kind=kind
    ),
    "string_column": lambda cells, storage, na_value: pd.Series(
        cells, dtype=pd.StringDtype(storage, na_value)
    ),
    "arrow_column": _build_arrow_column,
    "missing": {"<NA>": pd.NA, "NaT": pd.NaT}.__getitem__,
    "numpy_scalar": lambda array: array[()],
    "timestamp": _build_timestamp,
    "pandas_timedelta": pd.Timedelta,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": pd.Interval,
    "datetime": datetime.combine,
    "date": date.fromisoformat,
    "time": lambda text, zone, fold: time.fromisoformat(text).replace(tzinfo=zone, fold=fold),
    "timedelta": timedelta,
    "utc_offset": timezone,
    "time_zone": lambda name: pd.DatetimeTZDtype(tz=name).tz,
    "decimal": Decimal,
    "fraction": Fraction,
    "complex": complex,
    "bytes": bytes.fromhex,
    "uuid": UUID,
}
