"""Saving, loading and describing files."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_equal
from pandas.testing import assert_frame_equal
from safetensors.numpy import save_file

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader
from tests.model_factories import assert_close, build_tiny_model, parametrize_models
from tests.storage.samples import FIXTURES, build_samples, compute_outputs
from tests.synthetic_data import make_fourier_data
from tl_cyclic.activations.file_format import FORMAT_VERSION as RECORDING_VERSION
from tl_cyclic.io.atomic import stage_files
from tl_cyclic.provenance import REGISTRY
from tl_cyclic.schema import TypeSchema
from tl_cyclic.storage.codec import Encoder
from tl_cyclic.storage.files import FORMAT_VERSION
from tl_cyclic.storage.schemas import (
    SHARED_SCHEMAS,
    SPLITTER_SCHEMAS,
    TYPE_REGISTRY,
    find_saved_name,
)
from tl_cyclic.studies.registry import get_studies

PROBE = tc.FourierProbe().fit(*make_fourier_data()[:2])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def get_saved_fields(value):
    """Return the field names of each tl_cyclic type inside `value`, by saved name."""
    encoder = Encoder()
    encoder.encode(value, "")
    parts = {find_saved_name(type(part)): part for part in encoder.objects}
    return {
        name: set(TYPE_REGISTRY[name].get_fields(part))
        for name, part in parts.items()
        if name not in SPLITTER_SCHEMAS
    }


def assert_results_display(objects):
    for name, value in objects.items():
        if isinstance(value, tc.Result):
            assert any(ax.has_data() for ax in value.plot().figure.axes), name
            assert re.search("<table.*<img", value._repr_html_(), re.DOTALL)


def test_save_round_trips_every_type(model, path):
    REGISTRY.clear()  # other tests record the same rows from variants of this model
    samples = build_samples(model)
    reader = build_letter_reader(model)
    tc.save(samples, path)
    loaded = tc.load(path, model=reader)
    assert_equal(compute_outputs(loaded), compute_outputs(samples))
    assert torch.equal(loaded["activations"][2], samples["activations"][2])
    for name, value in samples.items():
        assert repr(loaded[name]) == repr(value)
        if hasattr(value, "table"):
            assert_frame_equal(loaded[name].table, value.table, check_exact=True)
    assert_results_display(loaded)
    log_probs = []
    for objects in (samples, loaded):
        edits = [objects["intervention"], objects["mechanism"].neurons.ablation("mean")]
        log_probs.append(tc.intervene(reader, "1a", edits))
    assert torch.equal(*log_probs)
    assert torch.equal(samples["edit"](samples["X"]), loaded["edit"](samples["X"]))

    # A type that is newer than the fixture needs no new format version.
    fields = get_saved_fields(samples)
    assert set(fields) >= set(SHARED_SCHEMAS)
    fixture = tc.load(FIXTURES / f"format_{FORMAT_VERSION}.safetensors")
    for name, expected in get_saved_fields(fixture).items():
        assert fields[name] == expected, "A changed field needs a new format version."


def test_saved_names_are_unique_and_resolve_to_their_class():
    study_schemas = [study.schemas for study in get_studies().values()]
    assert sum(map(len, [SHARED_SCHEMAS, SPLITTER_SCHEMAS, *study_schemas])) == len(TYPE_REGISTRY)
    for name, schema in TYPE_REGISTRY.items():
        assert find_saved_name(schema.load_class()) == name


@dataclass
class Renamed:
    new_attribute: int


@pytest.mark.parametrize("uses_constructor", [False, True])
def test_type_schema_maps_saved_names(uses_constructor):
    renames = {"old": "new_attribute"}
    schema = TypeSchema(f"{__name__}:Renamed", ["old"], renames, renames, uses_constructor)
    assert schema.get_fields(Renamed(3)) == {"old": 3}
    assert schema.build_object({"old": 3}) == Renamed(3)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_load_reads_each_format_version(version, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Rendering is slow.
    old = tc.load(FIXTURES / f"format_{version}.safetensors")
    for name, output in compute_outputs(old).items():
        assert_allclose(output, old["outputs"][name], atol=1e-9)
    assert_results_display(old)
    for name in ("fourier", "walk", "mechanism", "pairs"):
        assert tc.report.write(old[name], tmp_path).exists()
    assert old["ridge"].cv.get_n_splits() == 3
    assert len(old["fourier"].test.sample(2)) == 2
    tc.save(old, tmp_path / "again")
    assert get_saved_fields(tc.load(tmp_path / "again")) == get_saved_fields(old)
    recording = tc.load(FIXTURES / f"recording_{min(version, RECORDING_VERSION)}")
    assert_close(recording[2], old["activations"][2][:2])


def test_save_preserves_user_columns(path):
    table = pd.DataFrame(
        {
            "prompt": ["NA", " é\n"],
            "answer": ["07", "None"],
            "size": [np.inf, np.nan],
            "kind": pd.Categorical(["b", "a"], ["c", "b", "a"], ordered=True),
            "bin": pd.cut([1, 9], 3),
            "when": pd.to_datetime(["2020-01-02", "2021-03-04"]),
            "count": pd.array([1, None], dtype="Int64"),
            3: [[1], None],
        }
    )
    tc.save(tc.Task(table), path)
    assert_frame_equal(tc.load(path).table, table)
    sizes = table.set_index(["kind", "answer"])["size"]
    tc.save({"sizes": sizes}, path)
    pd.testing.assert_series_equal(tc.load(path)["sizes"], sizes)


def test_save_uses_default_permissions_and_keeps_existing_ones(path):
    default_file = path.with_name("default")
    default_file.touch()
    tc.save(PROBE, path)
    assert path.stat().st_mode == default_file.stat().st_mode
    path.chmod(0o640)
    tc.save(PROBE, path)
    assert path.stat().st_mode & 0o777 == 0o640


@parametrize_models("gpt2")
def test_load_rejects_another_model(model, path):
    task = tc.tasks.weekdays()
    activations = tc.record(model, task, site="mlp_out", prepend_bos=False)
    tc.save(tc.FourierProbe().fit(activations[2], task.table["total"]), path, source=activations)
    header = tc.storage.describe(path)
    assert (header["kind"], header["layers"]) == ("FourierProbe", [2])
    assert (header["source"]["site"], header["source"]["bos"]) == ("mlp_out", False)
    assert tc.load(path, model=build_tiny_model(model.family)).n_features_in_ == 32

    retrained, centered, renamed, tuned = (build_tiny_model(model.family) for _ in range(4))
    retrained.W_E.data.normal_()
    centered.W_E.data.sub_(centered.W_E.mean(dim=1, keepdim=True))
    tuned.blocks[3].attn.W_O.data.mul_(1.2)
    renamed.cfg.model_name = "snapshots/607a30d7"
    assert tc.load(path, model=renamed.to(torch.bfloat16)).n_features_in_ == 32
    for other, message in [
        (build_tiny_model(model.family, width=64), "a width of 32, not 64"),
        (retrained, "other weights"),
        (centered, "center_writing_weights False, not True"),
        (tuned, "other weights"),
    ]:
        with pytest.raises(ValueError, match=f"made for another model.*{message}"):
            tc.load(path, model=other)


def test_load_warns_when_file_has_no_source(model, path):
    tc.save(PROBE, path)
    with pytest.warns(tc.TLCyclicWarning, match="cannot be checked"):
        tc.load(path, model=model)


def test_load_rejects_truncated_foreign_and_newer_files(path):
    tc.save(PROBE, path)
    contents = path.read_bytes()
    for damaged in (contents[:-1], contents[:100], b"", b"\x80\x04pickle"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged, or not a file that tl_cyclic"):
            tc.load(path)
    base_header = {"format_version": 1, "source": None}
    for header, message in [
        (None, "tl_cyclic did not write it"),
        (base_header | {"format_version": FORMAT_VERSION + 1}, "newer .* Upgrade"),
        (base_header, "type 'Popen', which this version of tl_cyclic does not define"),
    ]:
        tree = json.dumps({"object": ["Popen", {}]})
        save_file({}, path, header and {"tl_cyclic": json.dumps(header), "tl_cyclic.object": tree})
        with pytest.raises(ValueError, match=message):
            tc.load(path)


def test_save_names_unsupported_value(path):
    subclass = type("FourierProbe", (tc.FourierProbe,), {})
    with pytest.raises(TypeError, match=r"save this FourierProbe: .* subclass of FourierProbe"):
        tc.save(subclass(), path)
    with pytest.raises(TypeError, match=r"save dict\.a, which is a Mine: .* subclass of Cycle"):
        tc.save({"a": type("Mine", (tc.Cycle,), {})(["a", "b"])}, path)
    with pytest.raises(TypeError, match=r"save this set: .* could not rebuild it\. You can save"):
        tc.save({1}, path)
    assert not path.exists()


def test_save_keeps_old_file_on_failure_or_kill(path):
    tc.save(PROBE, path)
    old = path.read_bytes()
    with pytest.raises(TypeError, match=r"Cannot save list\.1, which is a function"):
        tc.save([PROBE, lambda: 0], path)
    script = (
        "import os, sys, safetensors.numpy, tl_cyclic\n"
        "safetensors.numpy.save_file = lambda _, to, header: (to.write_text('half'), os._exit(9))\n"
        "tl_cyclic.save([1], sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert path.read_bytes() == old
    assert len(list(path.parent.iterdir())) == 2
    with stage_files(path.parent) as live_staging:
        tc.save(PROBE, path)
        assert set(path.parent.iterdir()) == {path, live_staging.parent}


def test_save_never_replaces_foreign_file(path):
    save_file({"weight": np.ones(3)}, path, {"format": "pt"})
    before = path.read_bytes()
    with pytest.raises(ValueError, match="tl_cyclic did not write it"):
        tc.save(PROBE, path)
    assert path.read_bytes() == before


def test_load_detects_any_changed_byte(path):
    tc.save(PROBE, path)
    contents = path.read_bytes()
    for index in [
        *np.random.default_rng(0).integers(len(contents), size=200),
        contents.index(b"cos_5") + 4,
    ]:
        path.write_bytes(contents[:index] + bytes([contents[index] ^ 1]) + contents[index + 1 :])
        with pytest.raises(ValueError, match=r"damaged|newer|did not write"):
            tc.load(path)


def test_source_survives_load_and_save(model, path):
    task = tc.tasks.weekdays()
    activations = tc.record(model, task, [1, 2])
    totals = task.table["total"]
    fitted = tc.FourierProbe(alphas=[1e-3]).fit(activations[2], totals)
    for value, options, layers in [
        (fitted, {}, [2]),
        (tc.Intervention(tc.FourierEdit(fitted, by=1), 2), {}, [2]),
        (tc.sweep(activations, totals, [7]), {"source": activations}, [1, 2]),
        ({"a": PROBE}, {"source": model, "layer": 1}, [1]),
    ]:
        tc.save(value, path, **options)
        expected = tc.storage.describe(path)
        for _ in range(2):
            tc.save(tc.load(path), path)
        assert tc.storage.describe(path) == expected
        assert (expected["source"]["d_model"], expected["layers"]) == (32, layers)
    with pytest.raises(ValueError, match="layer 1, not resid_post of layer 2"):
        tc.edit_hooks(model, tc.FourierEdit(tc.load(path)["a"], to=1), 2)


def test_save_writes_only_schema_fields(path):
    probe = tc.FourierProbe().fit(*make_fourier_data()[:2])
    probe._scratch = object()
    tc.save(probe, path)
    assert b'"_' not in path.read_bytes().partition(b"tl_cyclic.object")[2][:3000]
    assert not hasattr(tc.load(path), "_scratch")
    assert tc.load(path).get_feature_names_out()[0] == "cos_2"


def test_describe_reports_type_and_version(tmp_path):
    tc.save(tc.tasks.WEEKDAYS, tmp_path / "cycle")
    expected = {"format_version": FORMAT_VERSION, "kind": "Cycle", "layers": [], "source": None}
    assert tc.storage.describe(tmp_path / "cycle") == expected
