"""`record` with a `folder`: resuming, locking and rejecting other requests."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_model
from tl_cyclic.activations.disk_recording import DiskRecording
from tl_cyclic.engine import scheduler
from tl_cyclic.errors import ProvenanceError

TASK = tc.tasks.weekdays()


@pytest.fixture
def interrupted_directory(model, tmp_path, small_token_budget, monkeypatch):
    """Return a directory whose recording was interrupted after three batches."""
    original_add = DiskRecording.add
    call_indices = iter(range(4))

    def add_or_interrupt(self, output):
        if next(call_indices) == 3:
            raise KeyboardInterrupt
        original_add(self, output)

    with monkeypatch.context() as patch:
        patch.setattr(DiskRecording, "add", add_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            tc.record(model, TASK, [1, 3], folder=tmp_path)
    return tmp_path


@pytest.mark.parametrize("position", [-1, "all"])
def test_record_on_disk_matches_memory(model, tmp_path, small_token_budget, position):
    expected = tc.record(model, TASK, [3, 1], position=position)
    recorded = tc.record(model, TASK, [3, 1], position=position, folder=tmp_path / "new")
    recorded[1][:] = 0
    for activations in (recorded, tc.load(tmp_path / "new", model=model)):
        assert list(activations) == [3, 1]
        torch.testing.assert_close(dict(activations), dict(expected), equal_nan=True)


def test_sweep_accepts_disk_recording(model, tmp_path):
    tables = [
        tc.sweep(tc.record(model, TASK, folder=directory), TASK.table["total"]).table
        for directory in (tmp_path, None)
    ]
    assert_frame_equal(*tables)


def test_record_resumes_interrupted_recording_that_load_rejects(
    model, interrupted_directory, monkeypatch
):
    with pytest.raises(ValueError, match=r"stopped after \d+ of 98") as error:
        tc.load(interrupted_directory)
    done_count = int(str(error.value).split("after ")[1].split()[0])
    expected = tc.record(model, TASK, [1, 3])
    create_runner = scheduler.create_runner
    executed_indices = []

    def create_runner_and_log(*arguments):
        executed_indices.extend(arguments[3])
        return create_runner(*arguments)

    monkeypatch.setattr(scheduler, "create_runner", create_runner_and_log)
    assert_close(tc.record(model, TASK, [1, 3], folder=interrupted_directory)[3], expected[3])
    assert done_count > 0
    spot_check_size = min(done_count, 32)
    assert len(executed_indices) == len(TASK) - done_count + spot_check_size


def test_record_rejects_directory_of_other_request(model, interrupted_directory):
    before = {path: path.read_bytes() for path in interrupted_directory.iterdir()}
    with pytest.raises(ProvenanceError, match="another model, hooks, site, layers or prompts"):
        tc.record(model, TASK.prompts[::-1], [1, 3], folder=interrupted_directory)
    tuned = build_tiny_model(model.family)
    tuned.blocks[0].mlp.W_out.data.mul_(2)
    with pytest.raises(ProvenanceError, match="weights or hooks differ"):
        tc.record(tuned, TASK, [1, 3], folder=interrupted_directory)
    assert before == {path: path.read_bytes() for path in interrupted_directory.iterdir()}


def test_record_reports_size_of_oversized_request(model, tmp_path, monkeypatch):
    usage = SimpleNamespace(available=1000, free=1000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: usage)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    monkeypatch.delattr(scheduler, "create_runner")
    with pytest.raises(ValueError, match=r"4 layers of \[98, 32\] would take .* a `folder`"):
        tc.record(model, TASK)
    with pytest.raises(ValueError, match=r"but the disk of .* Record fewer layers"):
        tc.record(model, TASK, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_record_rejects_directory_of_other_edit(model, tmp_path):
    def record(steps):
        with model.hooks(tc.edit_hooks(model, tc.FourierEdit(probe, by=steps), 1)):
            return tc.record(model, TASK, 1, folder=tmp_path)[1]

    probe = tc.FourierProbe(alphas=[1e-3]).fit(tc.record(model, TASK, 1)[1], TASK.table["total"])
    assert torch.equal(record(0), record(0))
    with pytest.raises(ProvenanceError, match="weights or hooks differ"):
        record([int(i % 4 == 3) for i in range(len(TASK))])


def test_record_rejects_one_of_two_concurrent_requests(model, tmp_path, monkeypatch):
    create_files = DiskRecording._create_files
    prompt_lists = [["cat 1", "cat 2"], ["dog 1", "dog 2"]]

    def create_files_after_delay(self):
        time.sleep(0.3)
        create_files(self)

    monkeypatch.setattr(DiskRecording, "_create_files", create_files_after_delay)
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(tc.record, model, prompts, 1, folder=tmp_path) for prompts in prompt_lists
        ]
    (writer_index,) = (index for index, future in enumerate(futures) if not future.exception())
    assert "contains a recording of another" in str(futures[1 - writer_index].exception())
    expected = tc.record(model, prompt_lists[writer_index], 1)[1]
    assert_close(futures[writer_index].result()[1], expected)


def test_activations_reject_replaced_recording(model, tmp_path):
    activations = tc.record(model, ["cat 1", "cat 2"], 1, folder=tmp_path / "r")
    mapped = activations[1]
    before = mapped.clone()
    shutil.rmtree(tmp_path / "r")
    tc.record(model, ["dog 1", "dog 2"], 1, folder=tmp_path / "r")
    assert torch.equal(mapped, before)
    with pytest.raises(ValueError, match="deleted or replaced"):
        activations[1]


def test_record_resumes_after_full_disk(model, interrupted_directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match=r"No space left.*repeat the call to resume"):
            tc.record(model, TASK, [1, 3], folder=interrupted_directory)
    assert_close(
        tc.record(model, TASK, [1, 3], folder=interrupted_directory)[3],
        tc.record(model, TASK, 3)[3],
    )


def test_load_rejects_damaged_layer_and_keeps_provenance_of_others(model, tmp_path):
    train, test = TASK.split()
    tc.record(model, train, [1, 3], folder=tmp_path)
    np.load(tmp_path / "layer_3.npy", mmap_mode="r+")[40, :8] = 0
    loaded = tc.load(tmp_path)
    with pytest.raises(ValueError, match=r"layer_3\.npy is damaged"):
        loaded[3]
    probe = tc.FourierProbe([7], alphas=[1e-3]).fit(loaded[1], train.table["total"])
    result = tc.steering_matrix(model, TASK, probe, layer=1)
    assert (result.n_prompts, result.is_held_out) == (len(test), True)
