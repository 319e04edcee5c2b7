"""Measure a Parquet file's decoded size without expanding its repeated values."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import compute, parquet

_MIN_VALUE_BYTES = 8  # A decoded value needs at least a pointer.
_DELTA_BATCH_SIZE = 64


def iter_decoded_sizes(path: str | Path) -> Iterator[int]:
    """Yield lower bounds on the decoded size in bytes, so that a caller can stop at its limit.

    The first bound comes from the metadata alone. The others are running totals of the data.
    """
    metadata = parquet.read_metadata(path)
    columns = range(metadata.num_columns)
    chunks_by_group = [
        [metadata.row_group(index).column(column) for column in columns]
        for index in range(metadata.num_row_groups)
    ]
    value_sizes = [max(column.length, _MIN_VALUE_BYTES) for column in metadata.schema]
    yield sum(
        max(chunk.total_uncompressed_size, chunk.num_values * value_size)
        for chunks in chunks_by_group
        for chunk, value_size in zip(chunks, value_sizes, strict=True)
    )
    byte_count = 0
    with (
        parquet.ParquetFile(path) as plain_file,
        parquet.ParquetFile(path, read_dictionary=columns) as dictionary_file,
    ):
        for index, chunks in enumerate(chunks_by_group):
            # Arrow cannot read delta-encoded strings as a dictionary.
            if any(_has_delta_strings(chunk) for chunk in chunks):
                batches = plain_file.iter_batches(_DELTA_BATCH_SIZE, row_groups=[index])
            else:
                batches = dictionary_file.read_row_group(index).to_batches()
            for batch in batches:
                byte_count += sum(map(_count_decoded_bytes, batch.columns))
                yield byte_count


def _has_delta_strings(chunk: parquet.ColumnChunkMetaData) -> bool:
    return not {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}.isdisjoint(chunk.encodings)


def _count_decoded_bytes(array: pa.Array) -> int:
    """Count the bytes of `array`, with each dictionary entry counted once for each use."""
    if isinstance(array, pa.DictionaryArray):
        lengths = compute.binary_length(array.dictionary)
        return compute.sum(lengths.take(array.indices), min_count=0).as_py()
    if isinstance(array, pa.StructArray):
        return sum(map(_count_decoded_bytes, array.flatten()))
    if pa.types.is_nested(array.type):
        return _count_decoded_bytes(array.values)
    return array.nbytes
