"""TransformerLens releases whose bridges are incorrect."""

import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

import tl_cyclic as tc
from tests.model_factories import build_tiny_model
from tl_cyclic.models import versions


def test_requirement_excludes_transformer_lens_4_0_and_4_1():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = {entry.name: entry for entry in map(Requirement, project["dependencies"])}
    releases = ["3.9.0", "4.0.0", "4.0.1", "4.1.0", "4.2.0"]
    assert list(requirements["transformer-lens"].specifier.filter(releases)) == ["3.9.0", "4.2.0"]


@pytest.mark.parametrize("family", ["cohere", "cohere2"])
def test_check_model_rejects_cohere_before_transformer_lens_4_2(family, monkeypatch):
    model = build_tiny_model(family)
    for release in ("3.9.0", "4.1.0"):
        monkeypatch.setattr(versions, "_LENS_VERSION", Version(release))
        with pytest.raises(ValueError, match=f"transformer-lens>=4.2, but {release}"):
            tc.record(model, "ab", 1)
        with pytest.raises(ValueError, match=r"transformer-lens>=4\.2"):
            tc.edit_hooks(model, torch.neg, 1)
    monkeypatch.setattr(versions, "_LENS_VERSION", Version("4.2.0"))
    assert tc.record(model, "ab", 1)[1].isfinite().all()
