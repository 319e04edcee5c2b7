"""Every public function and class has a docstring example that passes as a doctest."""

import ast
import doctest

import numpy as np
import pandas as pd
import pytest
import torch

import tl_cyclic as tc

PACKAGES = [tc, tc.tasks, tc.studies, tc.edits, tc.lens, tc.probes, tc.report, tc.storage]


def find_doctests(value, name):
    """Return the doctests of `value`, including those of its methods."""
    return doctest.DocTestFinder().find(value, name, module=False, globs={})


def is_model_required(value, name):
    sources = [example.source for test in find_doctests(value, name) for example in test.examples]
    nodes = ast.walk(ast.parse("".join(sources)))
    return any(isinstance(node, ast.Name) and node.id == "model" for node in nodes)


def collect_public_objects():
    """Return one test case for each public callable, even if two packages export it."""
    names = {}
    for package in PACKAGES:
        for name in package.__all__:
            value = getattr(package, name)
            if callable(value):
                names.setdefault(value, f"{package.__name__}.{name}")
    cases = []
    for value, name in names.items():
        marks = [pytest.mark.pretrained] if is_model_required(value, name) else []
        cases.append(pytest.param(value, name, id=name, marks=marks))
    return cases


@pytest.mark.parametrize(("value", "name"), collect_public_objects())
def test_docstring_example_passes(value, name, request, tmp_path, monkeypatch):
    assert ">>>" in (value.__doc__ or "").partition("Example:")[2], f"{name} has no example."
    namespace = {"tc": tc, "np": np, "pd": pd, "torch": torch, "__name__": "__main__"}
    if is_model_required(value, name):
        namespace["model"] = request.getfixturevalue("gpt2")
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    failures = []
    for test in find_doctests(value, name):
        test.globs = dict(namespace)
        runner.run(test, out=failures.append)
    if failures:
        pytest.fail("".join(failures), pytrace=False)
