"""Shared fixtures, and the order and default parameters of the tests."""

from functools import cache
from weakref import WeakKeyDictionary

import matplotlib
import matplotlib.pyplot as plt
import pytest

from tests.model_factories import (
    build_tiny_model,
    build_tiny_tokenizer,
    build_tiny_transformer,
    parametrize_models,
)
from tl_cyclic.models import load_model

matplotlib.use("Agg")
get_shared_model = cache(build_tiny_model)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def pytest_collection_modifyitems(items):
    """Run slow and pretrained tests first, so that no xdist worker ends on a long one."""
    markers = ("slow", "pretrained")
    items.sort(key=lambda item: [item.get_closest_marker(name) is None for name in markers])


def pytest_generate_tests(metafunc):
    """Parametrize `model` with a Llama of each installed class, unless the test names families."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "model" in metafunc.fixturenames and not any(mark.args[0] == "model" for mark in marks):
        metafunc.parametrize(*parametrize_models("llama").args, indirect=True)


@pytest.fixture
def model(request):
    """Return a shared model. A test that mutates it must use `build_tiny_model(model.family)`."""
    return get_shared_model(request.param)


@pytest.fixture(scope="session")
def gpt2():
    return load_model("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """Return the directory of a saved tiny Llama. The path contains a space."""
    path = tmp_path_factory.mktemp("tiny model")
    build_tiny_transformer("llama", max_position_embeddings=512).save_pretrained(path)
    build_tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def small_token_budget(monkeypatch):
    """Make a few dozen prompts span several prefix trees, packed batches and rows."""
    for name, value in {
        "engine.budget.CPU_BATCH_TOKENS": 28,
        "engine.budget._LOGITS_PER_NODE": 70,
        "packing.packed_batch._MIN_ROW_LENGTH": 4,
    }.items():
        monkeypatch.setattr(f"tl_cyclic.{name}", value)


@pytest.fixture
def reset_fallback_warnings(monkeypatch):
    """Let a shared model emit each `PlainBatchesWarning` again."""
    monkeypatch.setattr("tl_cyclic.engine.parity_check._emitted_warnings", WeakKeyDictionary())
