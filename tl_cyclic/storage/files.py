"""Save and load safetensors files with JSON metadata, without pickle."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128
lazy from safetensors.numpy import save_file

from tl_cyclic.errors import InvalidValueError, TLCyclicWarning, WriteError
from tl_cyclic.io import check_regular_file, stage_files
from tl_cyclic.schema import FINGERPRINT_SCHEMA
lazy from tl_cyclic.activations import open_recording
lazy from tl_cyclic.models import check_model_fingerprint
lazy from tl_cyclic.provenance import ModelFingerprint

lazy from .codec import Decoder, Encoder
lazy from .schemas import UnknownTypeError, find_saved_name
lazy from .sources import attach_source, infer_source

FORMAT_VERSION = 5
_HEADER_KEY = "tl_cyclic"
_TREE_KEY = "tl_cyclic.object"
_CHECKSUM_KEY = "tl_cyclic.checksum"
_MAX_TREE_BYTES = 64 * 2**20  # safetensors rejects a header above 100 MB.


def save(value: Any, path: str | Path, *, source: Any = None, layer: int | None = None) -> None:
    """Write a probe, manifold, edit, recording, task or result to a safetensors file.

    Args:
        value: The object to save, or a list or dict of such objects.
        path: The destination. An empty file, or one that `save` wrote, is replaced once the new
            file is complete. No other file is ever replaced. A symbolic link is followed.
        source: The model or the activations that `value` was computed from, if `value` does not
            record them. `load` can then check a model against the file.
        layer: The layer that `value` was fitted at, if `source` does not determine it.

    Example:
        >>> tc.save(tc.tasks.weekday_sequence(), "task.safetensors")
        >>> len(tc.load("task.safetensors"))
        35
    """
    destination = Path(path).resolve()
    _check_replaceable(destination)
    value_type: type = type(value)
    type_name = find_saved_name(value_type) or value_type.__name__
    encoder = Encoder()
    tree = json.dumps(encoder.encode(value, type_name), ensure_ascii=False)
    tree_bytes = len(tree.encode())
    if tree_bytes > _MAX_TREE_BYTES:
        raise InvalidValueError(
            f"This {type_name} has {tree_bytes / 2**20:,.0f} MiB of text; the limit is 64 MiB."
        )
    fingerprint, layers = infer_source(value, encoder.objects, source, layer)
    header = {
        "format_version": FORMAT_VERSION,
        "kind": type_name,
        "source": fingerprint and FINGERPRINT_SCHEMA.get_fields(fingerprint),
        "layers": layers,
    }
    metadata = {_HEADER_KEY: json.dumps(header), _TREE_KEY: tree}
    metadata[_CHECKSUM_KEY] = _compute_checksum(metadata, encoder.arrays)
    with stage_files(destination.parent) as staging_directory:
        try:
            save_file(encoder.arrays, staging_directory / destination.name, metadata)
        except SafetensorError as error:
            raise WriteError(f"{path} could not be written: {error}") from error
        _check_replaceable(destination)  # A file may have appeared during the write.


def load(path: str | Path, *, model: Any = None) -> Any:
    """Read an object that `save` wrote, or a recording that `record` wrote to a directory.

    Nothing is unpickled, so a file cannot run code.

    Args:
        path: The file or directory to read.
        model: A model to check. An object that was made for another raises a ProvenanceError.

    Example:
        >>> tc.save({"days": tc.tasks.WEEKDAYS}, "cycles.safetensors")
        >>> tc.load("cycles.safetensors")["days"].period
        7
    """
    if Path(path).is_dir():
        activations = open_recording(Path(path))
        _check_model(path, activations.source, model)
        return activations
    header = _read_header(path)
    with _translate_read_errors(path), safe_open(path, framework="numpy") as file:
        metadata = file.metadata()
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        has_checksum = header["format_version"] > 1 or _CHECKSUM_KEY in metadata
        if has_checksum and metadata.get(_CHECKSUM_KEY) != _compute_checksum(metadata, arrays):
            raise InvalidValueError("its contents do not match their checksum")
        fingerprint = header["source"] and FINGERPRINT_SCHEMA.build_object(header["source"])
    _check_model(path, fingerprint, model)
    decoder = Decoder(arrays, header["format_version"])
    with _translate_read_errors(path):
        value = decoder.decode(json.loads(metadata[_TREE_KEY]))
    if fingerprint and not any(isinstance(part, ModelFingerprint) for part in decoder.objects):
        attach_source(value, fingerprint, header["layers"])
    return value


def describe(path: str | Path) -> dict[str, Any]:
    """Return the header of a saved file, without loading its arrays.

    Args:
        path: A file that `save` wrote.

    Returns:
        A dict with the file's `format_version`, the object's saved type name as `kind`, and the
        `layers` and `source` (the model and site) that it came from.

    Example:
        >>> tc.save(tc.tasks.weekday_sequence(), "task.safetensors")
        >>> tc.storage.describe("task.safetensors")["kind"]
        'Task'
    """
    if Path(path).is_dir():
        raise InvalidValueError(
            f"path must be a file; got the directory {path}. For a recording, use "
            "`load(path).source`."
        )
    header = _read_header(path)
    if header["source"]:
        header["source"].pop("weights", None)
    return {name: header[name] for name in ("format_version", "kind", "layers", "source")}


def _read_header(path: str | Path) -> dict[str, Any]:
    """Return the header of a file, and raise if it has none or has a newer format version."""
    if Path(path).exists() and not Path(path).is_file():  # Opening a named pipe would block.
        raise InvalidValueError(f"path must be a regular file; got the special file {path}.")
    with _translate_read_errors(path), safe_open(path, framework="numpy") as file:
        header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "null"))
        is_newer = header and header["format_version"] > FORMAT_VERSION
    if not header:
        raise InvalidValueError(f"{path} is a safetensors file, but tl_cyclic did not write it.")
    if is_newer:
        raise InvalidValueError(
            f"{path} has format version {header['format_version']}, which is newer than this "
            f"tl_cyclic's {FORMAT_VERSION}. Upgrade tl_cyclic to read it."
        )
    return header


@contextmanager
def _translate_read_errors(path: str | Path) -> Iterator[None]:
    """Replace the errors that a malformed file causes with one that names `path`."""
    try:
        yield
    except UnknownTypeError as error:
        raise InvalidValueError(f"Cannot load {path}. {error}") from None
    except (SafetensorError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InvalidValueError(
            f"{path} is truncated, damaged, or not a file that tl_cyclic wrote ({error})."
        ) from error


def _compute_checksum(metadata: Mapping[str, str], arrays: Mapping[str, Any]) -> str:
    """Hash the header, the object tree and every array."""
    digest = xxh3_128((metadata[_HEADER_KEY] + metadata[_TREE_KEY]).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8"))
    return digest.hexdigest()


def _check_replaceable(path: Path) -> None:
    """Raise unless `path` is missing, empty, or was written by `save`.

    Only the start of the header is compared, so that a truncated file can be replaced.
    """
    check_regular_file(path)
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(8), "little")
        header = file.read(header_length) if header_length <= 2 * _MAX_TREE_BYTES else b""
    if not header.startswith(b'{"__metadata__":{"' + _HEADER_KEY.encode()):
        raise InvalidValueError(
            f"{path} exists, and tl_cyclic did not write it. Choose another name, or delete it."
        )


def _check_model(path: str | Path, fingerprint: ModelFingerprint | None, model: Any) -> None:
    """Raise if `model` does not match `fingerprint`, or warn if the file has no fingerprint."""
    if model is None:
        return
    if fingerprint is None:
        message = f"{path} was saved with no source, so the model cannot be checked."
        warnings.warn(message, TLCyclicWarning, stacklevel=3)
    else:
        check_model_fingerprint(fingerprint, model, str(path))
