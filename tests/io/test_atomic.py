"""Atomic writes and output directories, under concurrency, interruption and special files."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import date
from decimal import Decimal
from functools import partial

import pandas as pd
import pytest

import tl_cyclic as tc
from tests.interruption import call_before_file_operations, interrupt_each_step
from tests.storage.samples import FIXTURES
from tl_cyclic.io import MANIFEST, OutputDirectory

OLD_FILES = dict.fromkeys(["a.csv", "old.csv", "result"], "old")
NEW_FILES = dict.fromkeys(["a.csv", "new.csv", "result"], "new")
SPECIAL_FILE_FACTORIES = {
    "pipe": os.mkfifo,
    "directory": os.mkdir,
    "link_to_directory": lambda path: path.symlink_to(path.parent),
    "link_loop": lambda path: path.symlink_to(path),
}


def write_files(files, output_directory):
    with OutputDirectory(output_directory).replace_files() as staging_directory:
        for name, text in files.items():
            (staging_directory / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def test_output_directory_blocks_second_thread_during_renames(tmp_path):
    futures = []

    def start_second_writer(path):
        if path.name == "old.csv" and not futures:
            futures.append(pool.submit(write_files, NEW_FILES, tmp_path))
            wait(futures, timeout=0.3)

    with ThreadPoolExecutor() as pool, call_before_file_operations(start_second_writer):
        write_files(OLD_FILES, tmp_path)
    futures[0].result()
    assert read_files(tmp_path) == NEW_FILES


def test_output_directory_serializes_processes(tmp_path):
    script = (
        "import pathlib, sys\n"
        "from tl_cyclic.io import OutputDirectory\n"
        "output = OutputDirectory(pathlib.Path(sys.argv[1]))\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
        "for index in range(10):\n"
        f"    output.{OutputDirectory.check_conflicts.__name__}(['a', 'b'])\n"
        f"    with output.{OutputDirectory.replace_files.__name__}() as staging_directory:\n"
        "        for name in ('a', 'b', sys.argv[2]):\n"
        "            (staging_directory / name).write_text(sys.argv[2])\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path, name], **pipes) for name in "xyz"
    ]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    last_writer = (tmp_path / "a").read_text()
    assert read_files(tmp_path) == dict.fromkeys(["a", "b", last_writer], last_writer)
    assert [path.name for path in tmp_path.glob(".*")] == [MANIFEST]


def test_output_directory_recovers_from_interruption_at_every_step(tmp_path):
    steps = list(
        interrupt_each_step(
            partial(write_files, NEW_FILES), tmp_path, partial(write_files, OLD_FILES)
        )
    )
    assert len(steps) >= 6
    for interrupted, killed in steps:
        assert read_files(interrupted) in (OLD_FILES, NEW_FILES)
        assert read_files(killed)["result"] in ("old", "new")
        for directory in (interrupted, killed):
            write_files({"a.csv": "third"}, directory)
            assert {path.name for path in directory.iterdir()} == {MANIFEST, "a.csv"}


@pytest.mark.parametrize("name", ["a.csv", MANIFEST, ".tl_cyclic.lock"])
@pytest.mark.parametrize("file_type", [*SPECIAL_FILE_FACTORIES, "dangling_link"])
def test_output_directory_rejects_special_file(tmp_path, name, file_type):
    path = tmp_path / name
    SPECIAL_FILE_FACTORIES.get(file_type, lambda path: path.symlink_to("missing"))(path)
    inode = path.lstat().st_ino
    with pytest.raises(ValueError, match=name):
        write_files(NEW_FILES, tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.lstat().st_ino == inode


@pytest.mark.parametrize("file_type", SPECIAL_FILE_FACTORIES)
def test_save_rejects_special_file(tmp_path, file_type):
    path = tmp_path / "special"
    SPECIAL_FILE_FACTORIES[file_type](path)
    inode = path.lstat().st_ino
    with pytest.raises(ValueError, match="not a regular file"):
        tc.save([1], path)
    assert path.lstat().st_ino == inode


def test_save_follows_symbolic_link_only_to_its_own_file(tmp_path):
    link = tmp_path / "link"
    target = tmp_path / "target"
    link.symlink_to(target)
    tc.save([1], target)
    tc.save([2], link)
    assert link.is_symlink()
    assert tc.load(target) == [2]
    target.write_text("notes")
    with pytest.raises(ValueError, match="did not write it"):
        tc.save([3], link)
    assert link.read_text() == "notes"


def test_load_rejects_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="must be a regular file"):
        tc.load(tmp_path / "pipe")


def test_report_saves_date_column_and_never_deletes_result(tmp_path):
    walk = tc.load(FIXTURES / "format_2.safetensors")["walk"]
    walk.task.table["day"] = date(2020, 1, 2)
    walk.task.table["price"] = Decimal("1.10")
    tc.report.write(walk, tmp_path)
    saved_table = tc.load(tmp_path / "result.safetensors").task.table
    pd.testing.assert_frame_equal(saved_table, walk.task.table)

    walk.task.table["unsupported"] = object()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with (
        pytest.warns(UserWarning, match="Cannot save"),
        pytest.raises(ValueError, match=r"Refusing to delete .*result\.safetensors"),
    ):
        tc.report.write(walk, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_report_write_keeps_nullable_integers_exact(tmp_path):
    walk = tc.load(FIXTURES / "format_2.safetensors")["walk"]
    row_count = len(walk.task)
    walk.task.table["id"] = pd.array([2**53 + 1] + [None] * (row_count - 1), "Int64")
    walk.task.table["text"] = ["=1"] + ["a"] * (row_count - 1)
    tc.report.write(walk, tmp_path)
    table = pd.read_csv(tmp_path / "prompts.csv", dtype=str, keep_default_na=False)
    assert table[["id", "text"]][:2].to_numpy().tolist() == [["9007199254740993", "'=1"], ["", "a"]]
