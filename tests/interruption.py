"""Interrupt code at each of its renames and deletions."""

import os
import shutil
from contextlib import contextmanager
from itertools import count

import pytest


@contextmanager
def call_before_file_operations(callback):
    """Call `callback(destination)` before every rename and every deletion by path."""
    replace = os.replace
    unlink = os.unlink

    def replace_after_callback(source, destination):
        callback(destination)
        replace(source, destination)

    def unlink_after_callback(path, *, dir_fd=None):
        if dir_fd is None:
            callback(path)
        unlink(path, dir_fd=dir_fd)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace_after_callback)
        patch.setattr(os, "unlink", unlink_after_callback)
        yield


def interrupt_each_step(write, directory, set_up=lambda path: None):
    """Yield the directories that Ctrl-C and SIGKILL leave at each step of `write(path)`."""
    for step_index in count():
        interrupted_directory = directory / f"interrupted_{step_index}"
        killed_directory = directory / f"killed_{step_index}"
        set_up(interrupted_directory)
        if not _interrupt_step(write, step_index, interrupted_directory, killed_directory):
            return
        yield interrupted_directory, killed_directory


def _interrupt_step(write, step_index, interrupted_directory, killed_directory):
    """Interrupt `write` at its file operation `step_index`. Return whether it had that many."""
    step_indices = count()

    def interrupt(path):
        if next(step_indices) == step_index:
            shutil.copytree(interrupted_directory, killed_directory)  # SIGKILL runs no cleanup
            raise KeyboardInterrupt

    try:
        with call_before_file_operations(interrupt):
            write(interrupted_directory)
    except KeyboardInterrupt:
        return True
    return False
