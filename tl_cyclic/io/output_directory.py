"""Replace a report's files, and only those that tl_cyclic can be shown to have written."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from hashlib import file_digest
from pathlib import Path

from tl_cyclic.errors import InvalidValueError

from .atomic import (
    check_regular_file,
    hold_lock,
    is_special_file,
    make_staging_directory,
    move_files,
    prepare_files,
    write_atomically,
)

MANIFEST = ".tl_cyclic.json"
_MANIFEST_LOCK = ".tl_cyclic.lock"


class OutputDirectory:
    """A directory that may also contain the user's files.

    A manifest stores the hash of each managed file: one that tl_cyclic wrote and may replace.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_conflicts(self, names: Collection[str], inputs: Collection[Path] = ()) -> None:
        """Raise if writing `names` would overwrite a user's file or delete one of `inputs`."""
        with hold_lock(self.path / _MANIFEST_LOCK) if self.path.is_dir() else nullcontext():
            self._check_destinations(names, self._find_managed_files(), inputs)

    @contextmanager
    def replace_files(self, protected_names: Collection[str] = ()) -> Iterator[Path]:
        """Yield a staging directory, whose files then replace all the managed files.

        Args:
            protected_names: Managed files that may be replaced, but not deleted.
        """
        with make_staging_directory(self.path) as staging_directory:
            yield staging_directory
            new_hashes = {path.name: [_hash_file(path)] for path in staging_directory.iterdir()}
            with hold_lock(self.path / _MANIFEST_LOCK):
                old_hashes = self._find_managed_files()
                self._check_destinations(new_hashes, old_hashes)
                obsolete_names = old_hashes.keys() - new_hashes.keys()
                for name in obsolete_names.intersection(protected_names):
                    raise InvalidValueError(
                        f"Refusing to delete {self.path / name}: the new report has no {name} to "
                        "replace it. Move it, or choose another output directory."
                    )
                prepare_files(staging_directory, self.path)
                # If the process is killed during the renames, both versions must stay managed.
                self._write_manifest(
                    {
                        name: old_hashes.get(name, []) + new_hashes.get(name, [])
                        for name in old_hashes | new_hashes
                    }
                )
                try:
                    self._commit(staging_directory, new_hashes, obsolete_names)
                except BaseException:
                    # Finish first, so that an interrupt does not leave a mix of two reports.
                    self._commit(staging_directory, new_hashes, obsolete_names)
                    raise

    def _commit(
        self, staging_directory: Path, hashes: dict[str, list[str]], obsolete_names: set[str]
    ) -> None:
        """Move the staged files in and delete the obsolete ones. This is idempotent."""
        move_files(staging_directory, self.path)
        for name in obsolete_names:
            (self.path / name).unlink(missing_ok=True)
        self._write_manifest(hashes)

    def _check_destinations(
        self, names: Collection[str], managed_names: Collection[str], inputs: Collection[Path] = ()
    ) -> None:
        for name in (*names, *managed_names):
            path = self.path / name
            if not os.path.lexists(path):
                continue
            if name not in managed_names:
                raise InvalidValueError(
                    f"Refusing to overwrite {path}: it is not in the manifest of files that "
                    "tl_cyclic wrote, or its hash differs. Move it, or choose another output "
                    "directory."
                )
            if any(path.samefile(input_path) for input_path in inputs):
                raise InvalidValueError(
                    f"{path} is this run's input, and the report would replace it. Choose another "
                    "output directory."
                )

    def _find_managed_files(self) -> dict[str, list[str]]:
        """Return the hash of each regular file that matches the manifest, by file name."""
        manifest_path = self.path / MANIFEST
        check_regular_file(manifest_path)
        if not manifest_path.exists():
            return {}
        try:
            entries = json.loads(manifest_path.read_bytes())["written"]
            expected = {name: list(hashes) for name, hashes in entries.items()}
        except ValueError, KeyError, TypeError, AttributeError:
            raise InvalidValueError(
                f"{manifest_path} is not a valid manifest. Choose another output directory."
            ) from None
        actual = {
            path.name: _hash_file(path)
            for path in self.path.iterdir()
            if path.name in expected and not is_special_file(path)
        }
        return {name: [digest] for name, digest in actual.items() if digest in expected[name]}

    def _write_manifest(self, hashes: dict[str, list[str]]) -> None:
        write_atomically(self.path / MANIFEST, json.dumps({"written": hashes}).encode())


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def find_nearest_existing_directory(directory: Path) -> Path:
    """Return `directory` if it exists, or else its nearest existing ancestor."""
    return next(path for path in (directory, *directory.absolute().parents) if path.exists())
