"""The settings of results: their contents, their presence on every result, and saving."""

import json
import subprocess
import sys
from annotationlib import Format
from dataclasses import dataclass
from functools import cache
from inspect import isfunction, signature, unwrap

import numpy as np
import pytest
import sklearn
import torch

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader, build_letter_task
from tests.storage.samples import FIXTURES, build_samples
from tests.synthetic_data import make_fourier_data
from tl_cyclic.settings import attach_settings
from tl_cyclic.spectral import DetectionConfig
from tl_cyclic.storage.codec import Encoder
from tl_cyclic.storage.schemas import TYPE_REGISTRY

KEYS = {"function", "seed", "thresholds", "prompts", "model", "versions", "arguments"}
TASK = build_letter_task().sample(40)


@dataclass(frozen=True, eq=False, repr=False)
class Echo(tc.Result):
    value: object


@attach_settings
def echo(prompts, layers=None):
    return Echo((list(prompts), layers))


def list_results(value):
    """Return every result that saving `value` would write, however deeply it is nested."""
    encoder = Encoder()
    encoder.encode(value, "value")
    return [part for part in encoder.objects if isinstance(part, tc.Result)]


def assert_complete_and_saved(value, path):
    expected = [result.settings for result in list_results(value)]
    for settings in expected:
        assert set(settings) == KEYS
        assert settings["function"]
        assert settings["versions"]["numpy"] == np.__version__
        assert json.loads(json.dumps(settings, allow_nan=False)) == settings
    tc.save(value, path)
    assert [result.settings for result in list_results(tc.load(path))] == expected


@cache
def run_study(model):
    options = {"periods": [5], "layers": [2], "swept": [2, 5], "seed": 3}
    return tc.studies.fourier_study(build_letter_reader(model), TASK, **options)


def test_attach_settings_decorates_every_public_function_that_returns_a_result():
    saved_types = [schema.load_class() for schema in TYPE_REGISTRY.values()]
    type_names = {cls.__name__ for cls in saved_types if issubclass(cls, tc.Result)}
    members = [getattr(module, name) for module in (tc, tc.studies) for name in module.__all__]
    members.append(tc.probes.compare_counts)
    returned_names = set()
    undecorated_names = []
    for function in filter(isfunction, members):
        annotation = signature(function, annotation_format=Format.STRING).return_annotation
        if annotation in type_names:
            returned_names.add(annotation)
            if unwrap(function, stop=lambda layer: layer.__code__ is echo.__code__) is unwrap(
                function
            ):
                undecorated_names.append(function.__name__)
    assert not undecorated_names
    assert type_names - returned_names == {"FeatureReuse"}  # only `published_study` makes one
    assert {cls.__name__ for cls in tc.Result.__subclasses__()} - {"Echo"} <= type_names


@pytest.mark.slow
def test_save_keeps_settings_of_every_result(model, tmp_path):
    samples = build_samples(model)
    del samples["published"]  # built by hand
    assert_complete_and_saved(samples, tmp_path / "samples")


def test_attach_settings_describes_study_and_nested_results(model, tmp_path):
    study = run_study(model)
    settings = study.settings
    assert (settings["function"], settings["seed"]) == ("fourier_study", 3)
    assert settings["model"]["name"] == model.cfg.model_name
    assert settings["model"]["dtype"] == "float32"
    assert settings["versions"]["scikit-learn"] == sklearn.__version__
    assert torch.__version__.startswith(settings["versions"]["torch"])
    assert settings["arguments"]["site"] == "resid_post"
    assert settings["thresholds"]["spectrum"]["significance_level"] == 0.01
    assert settings["thresholds"]["steering"]["min_steering_ratio"] == 2
    assert study.steering.settings["seed"] == 3
    assert study.spectrum["total"].settings == study.spectrum.settings
    assert_complete_and_saved(study, tmp_path / "study")


def test_attach_settings_identifies_prompts_of_activations(model):
    activations = tc.record(model, TASK, 1)
    totals = TASK.table["total"]
    expected = echo(TASK.prompts).settings["prompts"]
    for rows in (activations, activations[1].numpy()):
        settings = tc.sweep(rows, totals, [5], n_permutations=0).settings
        assert settings["prompts"] == expected
        assert settings["model"]["d_model"] == model.cfg.d_model
    assert tc.helix(activations[1][:20], totals[:20], [5]).settings["prompts"] != expected
    settings = tc.helix(activations[1] + 1, totals, [5]).settings
    assert (settings["prompts"], settings["model"]) == (None, None)


def test_attach_settings_expands_config():
    X, values, _ = make_fourier_data(n_rows=40, width=8)
    config = DetectionConfig(significance_level=0.002)
    thresholds = tc.sweep(X, values, thresholds=config).settings["thresholds"]
    assert (thresholds["significance_level"], thresholds["n_permutations"]) == (0.002, 499)
    assert tc.find_order(X, values % 6).settings["thresholds"]["min_labels"] == 6


def test_attach_settings_does_not_consume_iterators():
    layers = iter([1, 2])
    result = echo(iter(["a", "b"]), layers)
    assert result.value[0] == ["a", "b"]
    assert list(layers) == [1, 2]
    assert result.settings["prompts"] == echo(["a", "b"]).settings["prompts"]
    assert result.settings["prompts"] != echo(["b", "a"]).settings["prompts"]


def test_attach_settings_is_reproducible_in_process_without_torch():
    code = """
import sys, numpy, tl_cyclic as tc
from tl_cyclic.settings import attach_settings
X = numpy.random.default_rng(0).normal(size=(20, 4))
sweep = attach_settings(lambda prompts: tc.sweep(X, range(20), [5], n_permutations=0))
print(sweep(["a", "b"]).settings["prompts"], {"torch", "transformer_lens"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == [echo(["a", "b"]).settings["prompts"], "set()"]


@pytest.mark.parametrize("version", [1, 4])
def test_load_marks_settings_of_older_format_as_unknown(version, tmp_path):
    samples = tc.load(FIXTURES / f"format_{version}.safetensors")
    tc.save(samples, tmp_path / "again")
    for result in list_results(tc.load(tmp_path / "again")):
        known = {key for key, value in result.settings.items() if value is not None}
        assert known <= {"format_version", "model"}
        assert result.settings["format_version"] == version
    assert samples["fourier"].unedited.settings["model"]["dtype"] is None
    for name in {"fourier", "mechanism", "published"} & set(samples):
        assert 3 <= len(samples[name].verdicts()) <= 7
