"""Replace files atomically: write them to a staging directory, then rename them."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

lazy from filelock import FileLock

from tl_cyclic.errors import InvalidValueError

_STAGING_PREFIX = ".unfinished-"
_FILES_NAME = "files"
_LOCK_NAME = "lock"


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists and is not a regular file. Symbolic links are not followed."""
    try:
        return not stat.S_ISREG(path.lstat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


def check_regular_file(path: Path) -> None:
    """Raise a ValueError if `path` exists and is not a regular file."""
    if is_special_file(path):
        raise InvalidValueError(
            f"Refusing to overwrite {path}: it is a directory, symbolic link or special file, "
            "not a regular file. Move it, or choose another path."
        )


def _make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except FileExistsError, NotADirectoryError:
        raise InvalidValueError(
            f"Cannot write to {directory}: it or one of its parents is not a directory."
        ) from None


@contextmanager
def hold_lock(lock_path: Path) -> Iterator[None]:
    """Block other threads and processes that lock `lock_path`, and delete the file afterwards."""
    _make_directory(lock_path.parent)
    check_regular_file(lock_path)
    with FileLock(lock_path):
        try:
            yield
        finally:
            # filelock retries if it locks an unlinked inode. On Windows it deletes the file itself.
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def make_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory in `output_directory`, which is locked while it is in use."""
    _make_directory(output_directory)
    _remove_stale_directories(output_directory)
    with (
        TemporaryDirectory(prefix=_STAGING_PREFIX, dir=output_directory) as parent,
        FileLock(Path(parent, _LOCK_NAME)),
    ):
        staging_directory = Path(parent, _FILES_NAME)
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            # This holds the lock, so that it cannot race with `_remove_stale_directories`.
            shutil.rmtree(staging_directory)


def prepare_files(staging_directory: Path, output_directory: Path) -> None:
    """Check each staged file's destination, flush the file to disk and set its permissions."""
    # safetensors ignores the umask, which the mode of a new directory reflects.
    default_mode = staging_directory.stat().st_mode & 0o666
    for path in staging_directory.iterdir():
        destination = output_directory / path.name
        check_regular_file(destination)
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        path.chmod(destination.stat().st_mode if destination.exists() else default_mode)


def move_files(staging_directory: Path, output_directory: Path) -> None:
    """Rename each staged file into `output_directory`, in name order."""
    for path in sorted(staging_directory.iterdir()):
        path.replace(output_directory / path.name)


@contextmanager
def stage_files(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move to `output_directory` once all are on disk."""
    with make_staging_directory(output_directory) as staging_directory:
        yield staging_directory
        prepare_files(staging_directory, output_directory)
        move_files(staging_directory, output_directory)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` in one rename."""
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(content)


def _remove_stale_directories(output_directory: Path) -> None:
    """Remove the staging directories of killed writers. A running writer holds its lock."""
    for candidate in output_directory.glob(f"{_STAGING_PREFIX}*"):
        if candidate.is_symlink() or not re.fullmatch(rf"{_STAGING_PREFIX}\w{{8}}", candidate.name):
            continue
        with suppress(OSError):  # filelock's Timeout is an OSError too
            if {path.name for path in candidate.iterdir()} == {_LOCK_NAME, _FILES_NAME}:
                with FileLock(candidate / _LOCK_NAME, timeout=0):
                    shutil.rmtree(candidate / _FILES_NAME)
                shutil.rmtree(candidate)
