"""Open, write and resume a recording on disk."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from tl_cyclic.engine import PrefillOutput
from tl_cyclic.errors import InvalidValueError, ProvenanceError, WriteError
from tl_cyclic.io import find_nearest_existing_directory, hold_lock
from tl_cyclic.models import uses_reduced_precision
from tl_cyclic.provenance import hash_rows
from tl_cyclic.schema import FINGERPRINT_SCHEMA

from .container import Activations
from .file_format import (
    DONE_FILE,
    FORMAT_VERSION,
    LOCK_FILE,
    METADATA_FILE,
    Metadata,
    create_files,
    delete_journal,
    get_checksums_path,
    get_file_signature,
    get_layer_path,
    open_array,
    read_done_mask,
    read_metadata,
    read_prompt_keys,
    write_metadata,
    write_rows,
)
from .layout import RecordingLayout
from .request_hashes import hash_model_state

_SPOT_CHECK_SIZE = 32
_RELATIVE_TOLERANCE = 1e-4  # of a row's norm: covers float32 rounding in another batch shape
_SPOT_CHECK_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 0.05
_REDUCED_PRECISION_MISMATCH_FRACTION = 0.25  # rounding can route a token to another expert


class _MappedLayers(Mapping[int, Tensor]):
    """A mapping that memory-maps each layer's file on access, copy-on-write."""

    def __init__(self, directory: Path, metadata: Metadata) -> None:
        self._directory = directory.absolute()
        self._has_checksums = _has_checksums(metadata)
        self._verified_layers = set[int]()
        self._signatures = {
            layer: get_file_signature(get_layer_path(directory, layer))
            for layer in metadata["layers"]
        }

    def __getitem__(self, layer: int) -> Float[Tensor, "prompt *token width"]:
        path = get_layer_path(self._directory, layer)
        if self._signatures[layer] != get_file_signature(path):
            raise InvalidValueError(
                f"{path} was deleted or replaced after this recording was opened. Record it "
                "again, and use a separate `folder` for each open recording."
            )
        rows = open_array(path)
        if self._has_checksums and layer not in self._verified_layers:
            _verify_checksums(self._directory, layer, rows)
            self._verified_layers.add(layer)
        return torch.from_numpy(rows)

    def __iter__(self) -> Iterator[int]:
        return iter(self._signatures)

    def __len__(self) -> int:
        return len(self._signatures)


def open_recording(directory: Path, model_device: str | None = None) -> Activations:
    """Validate the complete recording in `directory`, and return it with lazily loaded layers."""
    metadata = read_metadata(directory)
    done_mask = read_done_mask(directory)
    if not done_mask.all():
        raise InvalidValueError(
            f"The recording in {directory} stopped after {done_mask.sum():,} of {len(done_mask):,} "
            f"prompts, according to {DONE_FILE}. Repeat the call to `record` to resume it."
        )
    _validate_arrays(directory, metadata, done_mask)
    return Activations(
        FINGERPRINT_SCHEMA.build_object(metadata["source"]),
        _MappedLayers(directory, metadata),
        metadata.get("token"),
        read_prompt_keys(directory, metadata),
        model_device,
    )


class DiskRecording:
    """A resumable writer, which marks prompts as done only after their rows are on disk.

    Stored rows are reused if the hash of the model's state matches the stored hash. Otherwise
    every stored prompt is run again and compared before anything is written.
    """

    def __init__(self, layout: RecordingLayout, directory: Path) -> None:
        self.layout = layout
        self.directory = directory
        self._metadata: Metadata = {}
        self._model_state: str | None = None

    def prepare(
        self, locks: ExitStack
    ) -> tuple[Int[np.ndarray, " prompt"], Int[np.ndarray, " prompt"]]:
        """Return the indices of the prompts for `check_rows`, and of those for `add`.

        Unless the recording is complete, its lock is held until `locks` closes.
        """
        directory = self.directory
        job = self.layout.job
        metadata_path = directory / METADATA_FILE
        is_new = not metadata_path.exists()
        if is_new:
            free_bytes = shutil.disk_usage(find_nearest_existing_directory(directory)).free
            self.layout.check_capacity(
                free_bytes, f"the disk of {directory}", "Record fewer layers"
            )
        else:
            read_metadata(directory)  # creates no lock file beside another program's metadata
        if is_new or not read_done_mask(directory).all():
            locks.enter_context(hold_lock(directory / LOCK_FILE))
        self._model_state = hash_model_state(job)
        if not metadata_path.exists():
            self._create_files()
        self._metadata = read_metadata(directory)
        source = FINGERPRINT_SCHEMA.build_object(self._metadata["source"])
        if self._metadata["request"] != job.compute_digest(source.model):
            raise ProvenanceError(
                f"{directory} contains a recording of another model, hooks, site, layers or "
                "prompts. Delete it, or pass another `folder`."
            )
        if source.describe_differences(job.prompts.get_model_fingerprint()):
            raise self._build_mismatch_error()
        done_mask = read_done_mask(directory)
        _validate_arrays(directory, self._metadata, done_mask)
        if not done_mask.all():
            delete_journal(directory)
        done_indices = np.flatnonzero(done_mask)
        if self._is_same_model_state():
            # A sample proves nothing, but it can expose a change that the hash does not cover.
            done_indices = np.random.default_rng(0).permutation(done_indices)[:_SPOT_CHECK_SIZE]
        prompt_indices = self.layout.row_prompt_indices
        return pd.unique(prompt_indices[done_indices]), np.unique(prompt_indices[~done_mask])

    def check_rows(self, output: PrefillOutput) -> None:
        """Raise `ProvenanceError` if the activations of `output` differ from the stored ones."""
        max_mismatch_fraction = 0.0
        if not self._is_same_model_state():
            tolerance = _RELATIVE_TOLERANCE
        elif uses_reduced_precision(self.layout.job.model):
            tolerance = _REDUCED_PRECISION_TOLERANCE
            max_mismatch_fraction = _REDUCED_PRECISION_MISMATCH_FRACTION
        else:
            tolerance = _SPOT_CHECK_TOLERANCE
        for layer, rows in output.activations.items():
            stored = open_array(get_layer_path(self.directory, layer))
            index = self.layout.get_row_indices(output)
            if _has_checksums(self._metadata):
                _verify_checksums(self.directory, layer, stored, np.unique(index[0]).tolist())
            expected = stored[index]
            errors = np.linalg.norm(expected - rows.numpy(), axis=-1)
            is_close = errors <= tolerance * np.linalg.norm(expected, axis=-1)
            if np.mean(~is_close) > max_mismatch_fraction:
                raise self._build_mismatch_error()

    def add(self, output: PrefillOutput) -> None:
        """Write the rows of `output` and their checksums, then mark its prompts as done."""
        prompt_indices, *positions = self.layout.get_row_indices(output)
        sorted_indices = np.unique(prompt_indices).tolist()
        block_index = (np.searchsorted(sorted_indices, prompt_indices), *positions)
        try:
            self._update_model_state()
            for layer, rows in output.activations.items():
                shape = (len(sorted_indices), *self.layout.shapes[layer][1:])
                block = np.full(shape, np.nan, np.float32)
                block[block_index] = rows.numpy()
                write_rows(get_layer_path(self.directory, layer), sorted_indices, block)
                if _has_checksums(self._metadata):
                    checksums_path = get_checksums_path(self.directory, layer)
                    write_rows(checksums_path, sorted_indices, hash_rows(block))
            done_flags = np.ones(len(sorted_indices), dtype=bool)
            write_rows(self.directory / DONE_FILE, sorted_indices, done_flags)
        except OSError as error:
            raise WriteError(
                error.errno,
                f"The recording in {self.directory} could not be written: {error.strerror}. "
                "Completed rows are kept. Free some disk space, and repeat the call to resume.",
            ) from error

    def _is_same_model_state(self) -> bool:
        stored_state = self._metadata.get("model_state")
        return stored_state is not None and stored_state == self._model_state

    def _update_model_state(self) -> None:
        """Store this call's hash, because the stored state may not produce the new rows."""
        if self._metadata["format_version"] == 1:
            return  # it has no checksums, so it cannot be upgraded
        if self._metadata.get("model_state") != self._model_state:
            self._metadata |= {"format_version": FORMAT_VERSION, "model_state": self._model_state}
            write_metadata(self.directory, self._metadata)

    def _build_mismatch_error(self) -> ProvenanceError:
        message = (
            f"The model no longer produces the activations in {self.directory}: its weights or "
            "hooks differ"
        )
        if uses_reduced_precision(self.layout.job.model):
            message += ", or its reduced-precision rounding does"
        return ProvenanceError(
            f"{message}. The recording is unchanged. Delete it, or pass another `folder`."
        )

    def _create_files(self) -> None:
        layout = self.layout
        keys = layout.job.prompts.keys
        metadata = {
            "format_version": FORMAT_VERSION,
            "layers": list(layout.shapes),
            "token": layout.token,
            "request": layout.job.compute_digest(layout.source.model),
            "model_state": self._model_state,
            "prompts": xxh3_64_hexdigest(keys.tobytes()),
            "source": FINGERPRINT_SCHEMA.get_fields(layout.source),
        }
        create_files(self.directory, metadata, layout.shapes, keys)


def _has_checksums(metadata: Metadata) -> bool:
    return metadata["format_version"] > 1


def _validate_arrays(
    directory: Path, metadata: Metadata, done_mask: Bool[np.ndarray, " prompt"]
) -> None:
    """Check the arrays' headers. A deleted layer is an error only when it is read."""
    for layer in metadata["layers"]:
        layer_path = get_layer_path(directory, layer)
        if not layer_path.exists():
            continue
        if len(open_array(layer_path)) != len(done_mask):
            raise InvalidValueError(
                f"{layer_path} or {DONE_FILE} is damaged: their lengths differ."
            )
        if _has_checksums(metadata):
            checksums_path = get_checksums_path(directory, layer)
            checksums = open_array(checksums_path)
            if checksums.shape != done_mask.shape or not checksums[done_mask].all():
                raise InvalidValueError(
                    f"{checksums_path} or {DONE_FILE} is damaged: they list different prompts."
                )


def _verify_checksums(
    directory: Path, layer: int, rows: np.ndarray, prompt_indices: list[int] | slice = slice(None)
) -> None:
    """Raise `InvalidValueError` unless the rows at `prompt_indices` match their checksums."""
    checksums_path = get_checksums_path(directory, layer)
    if not np.array_equal(
        hash_rows(rows[prompt_indices]), open_array(checksums_path)[prompt_indices]
    ):
        raise InvalidValueError(
            f"{get_layer_path(directory, layer)} is damaged, or {checksums_path.name} is: they do "
            "not match. Delete the directory, and record again."
        )
