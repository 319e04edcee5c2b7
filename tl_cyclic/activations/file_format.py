"""Read, validate and write the files of a recording on disk."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool
from numpy.lib.format import open_memmap
from xxhash import xxh3_64_hexdigest

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.io import check_regular_file, is_special_file, stage_files, write_atomically
from tl_cyclic.provenance import PromptKeys, mark_format_2_keys
from tl_cyclic.schema import FINGERPRINT_SCHEMA

FORMAT_VERSION = 3
METADATA_FILE = "recording.json"
DONE_FILE = "done.npy"
PROMPTS_FILE = "prompts.npy"
LOCK_FILE = ".recording.lock"
_JOURNAL_FILE = ".recording.journal"

_VERSION_1_KEYS = {"format_version", "layers", "request", "source"}
_VERSION_2_KEYS = _VERSION_1_KEYS | {"token", "prompts"}
_METADATA_KEYS = {
    1: _VERSION_1_KEYS,
    2: _VERSION_2_KEYS,
    3: _VERSION_2_KEYS | {"model_state", "checksum"},
}
# The dtype of each array, by the prefix of its file name.
_DTYPES = {"layer": "<f4", "checksums": "<u8", "prompts": "<u8", "done": "|b1"}
# NumPy's parser accepts many damaged headers, and raises arbitrary exceptions for others.
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00(?P<length>..)\{'descr': '(?P<dtype>...)', 'fortran_order': False, "
    rb"'shape': \((?P<shape>\d+,|\d+(, \d+)+)\), \} *\n",
    re.DOTALL,
)
_MAX_HEADER_BYTES = 256

Metadata = dict[str, Any]


def get_layer_path(directory: Path, layer: int) -> Path:
    return directory / f"layer_{layer}.npy"


def get_checksums_path(directory: Path, layer: int) -> Path:
    return directory / f"checksums_{layer}.npy"


def _serialize_metadata(metadata: Metadata) -> bytes:
    fields = {name: value for name, value in metadata.items() if name != "checksum"}
    checksum = xxh3_64_hexdigest(json.dumps(fields).encode())
    return json.dumps(fields | {"checksum": checksum}).encode()


def write_metadata(directory: Path, metadata: Metadata) -> None:
    write_atomically(directory / METADATA_FILE, _serialize_metadata(metadata))


def read_metadata(directory: Path) -> Metadata:
    """Return the contents of `recording.json`, or raise a ValueError that names the file."""
    path = directory / METADATA_FILE
    if not path.is_file():
        raise InvalidValueError(f"{directory} is not a recording: it has no file {METADATA_FILE}.")
    content = path.read_bytes()
    try:
        metadata = json.loads(content)
        version = metadata["format_version"]
        if version <= FORMAT_VERSION:
            _validate_metadata(metadata, content)
            return metadata
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidValueError(
            f"{path} is damaged, or tl_cyclic did not write it ({error})."
        ) from None
    raise InvalidValueError(
        f"{path} has format_version={version}, a newer format than {FORMAT_VERSION}. Upgrade "
        "tl_cyclic to read it."
    )


def _validate_metadata(metadata: Metadata, content: bytes) -> None:
    """Check the keys, checksum and layers of `metadata`, which was parsed from `content`."""
    version = metadata["format_version"]
    invalid_keys = metadata.keys() ^ _METADATA_KEYS[version]
    if invalid_keys:
        raise InvalidValueError(f"missing or unexpected keys: {sorted(invalid_keys)}")
    if version >= 3 and content != _serialize_metadata(metadata):
        raise InvalidValueError("its contents do not match their checksum")
    # Versions 1 and 2 have no checksum, so only their structure can be checked.
    layers = metadata["layers"]
    source = FINGERPRINT_SCHEMA.build_object(metadata["source"])
    if not layers or len(set(layers)) < len(layers) or max(layers) >= source.n_layers:
        raise InvalidValueError(f"invalid layers: {layers}")


def open_array(path: Path) -> np.memmap:
    """Map an array copy-on-write, after checking every byte of its header and the file's size."""
    if not path.is_file():
        raise InvalidValueError(f"{path} is missing, although {METADATA_FILE} requires it.")
    with path.open("rb") as file:
        header = _NPY_HEADER.match(file.read(_MAX_HEADER_BYTES))
    dtype = _DTYPES[path.stem.partition("_")[0]]
    if (
        header
        and header["dtype"] == dtype.encode()
        and int.from_bytes(header["length"], "little") == header.end() - header.end("length")
    ):
        shape = tuple(map(int, re.findall(rb"\d+", header["shape"])))
        if path.stat().st_size == header.end() + prod(shape) * np.dtype(dtype).itemsize:
            return np.memmap(path, dtype, "c", header.end(), shape)
    raise InvalidValueError(
        f"{path} is truncated or damaged: its header does not describe its contents."
    )


def read_done_mask(directory: Path) -> Bool[np.ndarray, " prompt"]:
    """Return whether each prompt has been written."""
    path = directory / DONE_FILE
    done_mask = np.array(open_array(path))
    if done_mask.view(np.uint8).max() > 1:
        raise InvalidValueError(f"{path} is damaged: it contains a value other than 0 and 1.")
    return done_mask


def read_prompt_keys(directory: Path, metadata: Metadata) -> PromptKeys | None:
    """Return the hashes of the prompts, which format version 1 does not store."""
    if metadata["format_version"] == 1:
        return None
    path = directory / PROMPTS_FILE
    keys = np.array(open_array(path))
    if xxh3_64_hexdigest(keys.tobytes()) != metadata["prompts"]:
        raise InvalidValueError(
            f"{path} is damaged: it does not match its checksum in {METADATA_FILE}."
        )
    return mark_format_2_keys(keys) if metadata["format_version"] == 2 else keys


def write_rows(path: Path, row_indices: Sequence[int], rows: np.ndarray) -> None:
    """Write rows with file I/O, because a full disk kills a process that writes to a memory map."""
    offset = open_array(path).offset
    with path.open("r+b") as file:
        for row_index, row in zip(row_indices, rows, strict=True):
            file.seek(offset + row_index * row.nbytes)
            file.write(row.tobytes())
        file.flush()
        os.fsync(file.fileno())


def get_file_signature(path: Path) -> list[int] | None:
    """Return the size and modification time, which a rename preserves, or None if it is missing."""
    if not path.exists():
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def create_files(
    directory: Path, metadata: Metadata, shapes: Mapping[int, tuple[int, ...]], keys: PromptKeys
) -> None:
    """Create an empty recording. The caller holds the lock.

    The arrays are listed in a journal before they move in, and `recording.json` is written last.
    After an interruption, the journal distinguishes the orphaned arrays from the user's files.
    """
    _roll_back_creation(directory)
    for pattern in ("layer_*.npy", "checksums_*.npy", DONE_FILE, PROMPTS_FILE):
        for path in directory.iterdir():
            if path.match(pattern):
                raise InvalidValueError(
                    f"{directory} has a {path.name} that is not from a recording."
                )
    check_regular_file(directory / METADATA_FILE)
    with stage_files(directory) as staging_directory:
        for layer, shape in shapes.items():
            open_memmap(get_layer_path(staging_directory, layer), "w+", np.float32, shape)
            np.save(get_checksums_path(staging_directory, layer), np.zeros(len(keys), np.uint64))
        np.save(staging_directory / PROMPTS_FILE, keys)
        np.save(staging_directory / DONE_FILE, np.zeros(len(keys), bool))
        journal = {path.name: get_file_signature(path) for path in staging_directory.iterdir()}
        write_atomically(directory / _JOURNAL_FILE, json.dumps(journal).encode())
    write_metadata(directory, metadata)
    delete_journal(directory)


def delete_journal(directory: Path) -> None:
    (directory / _JOURNAL_FILE).unlink(missing_ok=True)


def _roll_back_creation(directory: Path) -> None:
    """Delete the empty arrays of an interrupted `create_files`."""
    journal_path = directory / _JOURNAL_FILE
    check_regular_file(journal_path)
    if not journal_path.exists():
        return
    try:
        journal = dict(json.loads(journal_path.read_bytes()))
    except ValueError, TypeError:
        raise InvalidValueError(f"{journal_path} is damaged. Choose another directory.") from None
    for path in directory.glob("*.npy"):
        if not is_special_file(path) and journal.get(path.name) == get_file_signature(path):
            path.unlink()
