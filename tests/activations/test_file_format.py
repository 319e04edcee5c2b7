"""Damaged, interrupted and older recordings on disk."""

import os
import re
from itertools import product
from shutil import copytree

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader
from tests.interruption import interrupt_each_step
from tests.model_factories import assert_close, parametrize_bridges
from tests.storage.samples import FIXTURES
from tl_cyclic.activations.file_format import FORMAT_VERSION, read_metadata

PROMPTS = ["cat 1", "dog 2"]
VERSIONS = range(1, FORMAT_VERSION + 1)


def assert_damage_is_named(path, byte_indices, masks):
    original = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for byte_index, mask in product(byte_indices, masks):
            os.pwrite(file.fileno(), bytes([original[byte_index] ^ mask]), byte_index)
            with pytest.raises(ValueError, match=re.escape(path.name)):
                dict(tc.load(path.parent))
            os.pwrite(file.fileno(), original, 0)


def test_load_names_metadata_with_any_damaged_byte(tmp_path):
    path = copytree(FIXTURES / "recording_3", tmp_path / "copy") / "recording.json"
    byte_count = path.stat().st_size
    assert_damage_is_named(
        path, [*range(0, byte_count, 7), *range(byte_count - 40, byte_count)], [1]
    )
    assert_damage_is_named(path, range(60), [2, 4, 8, 16, 32, 64, 128, ord(" ") ^ ord("\n")])


@pytest.mark.parametrize("version", VERSIONS)
def test_load_names_array_with_any_damaged_header_byte(version, tmp_path):
    directory = copytree(FIXTURES / f"recording_{version}", tmp_path / "copy")
    for path in directory.glob("*.npy"):
        byte_count = path.stat().st_size if version > 1 else 128
        assert_damage_is_named(path, range(byte_count), [2 if version == 2 else 1])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("key", ["layers", "request", "source", "d_model"])
def test_load_names_old_metadata_with_damaged_key(version, key, tmp_path):
    path = copytree(FIXTURES / f"recording_{version}", tmp_path / "copy") / "recording.json"
    assert_damage_is_named(path, [path.read_text().index(f'"{key}"') + 1], [1])


@parametrize_bridges("llama")
@pytest.mark.parametrize("version", VERSIONS)
def test_record_resumes_every_format_version(model, version, tmp_path):
    directory = copytree(FIXTURES / f"recording_{version}", tmp_path / "copy")
    expected = torch.from_numpy(np.load(directory / "layer_2.npy"))
    assert torch.equal(tc.load(directory)[2], expected)
    np.save(directory / "done.npy", [True, False])
    np.load(directory / "layer_2.npy", mmap_mode="r+")[1] = 0
    prompts = tc.load(FIXTURES / "format_2.safetensors")["fourier"].unedited.task.prompts[:2]
    assert_close(tc.record(build_letter_reader(model), prompts, 2, folder=directory)[2], expected)
    assert read_metadata(directory)["format_version"] == (1 if version == 1 else FORMAT_VERSION)


def test_record_resumes_after_interruption_at_every_step(model, tmp_path):
    def record(directory):
        return tc.record(model, PROMPTS, 0, folder=directory)

    expected = tc.record(model, PROMPTS, 0)[0]
    steps = list(interrupt_each_step(record, tmp_path))
    assert len(steps) >= 7
    for directories in steps:
        for directory in directories:
            assert_close(record(directory)[0], expected)


def test_record_keeps_file_that_user_added_after_interruption(model, tmp_path):
    def record(directory):
        return tc.record(model, PROMPTS, 0, folder=directory)

    steps = interrupt_each_step(record, tmp_path)
    directory = next(killed for _, killed in steps if (killed / "done.npy").exists())
    np.save(directory / "layer_0.npy", [1.0, 2.0])
    with pytest.raises(ValueError, match=r"layer_0\.npy that is not from a recording"):
        record(directory)
    assert np.load(directory / "layer_0.npy").tolist() == [1, 2]


@pytest.mark.parametrize("name", ["recording.json", "done.npy", "layer_0.npy"])
def test_record_keeps_dangling_symbolic_link(model, name, tmp_path):
    (tmp_path / name).symlink_to("missing")
    with pytest.raises(ValueError, match=name):
        tc.record(model, PROMPTS, 0, folder=tmp_path)
    assert [path.readlink().name for path in tmp_path.iterdir()] == ["missing"]
