"""Check the package layout, the study registry and the top-level namespace."""

import ast
from inspect import getmembers, isclass
from pathlib import Path

import pytest

import tl_cyclic as tc
from tl_cyclic import errors
from tl_cyclic.storage.schemas import TYPE_REGISTRY
from tl_cyclic.studies.registry import STUDY_PACKAGES, get_studies

ROOT = Path(__file__).parents[1] / "tl_cyclic"
PACKAGES = [path.parent for path in sorted(ROOT.rglob("__init__.py"))]
# These contain other packages, or are imported one module at a time so that `--help` is fast.
DIRECTLY_IMPORTED = {"tl_cyclic", "studies", "report", "cli"}
parametrize_packages = pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)


@parametrize_packages
def test_imports_use_package_interface(package):
    assert ast.get_docstring(ast.parse((package / "__init__.py").read_text("utf-8")))
    for path in package.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and not node.level:
                target = ROOT.parent.joinpath(*node.module.split(".")).with_suffix(".py")
                assert not target.exists() or target.parent.name in DIRECTLY_IMPORTED, path


@parametrize_packages
def test_module_names_do_not_shadow_lazy_imports(package):
    """Importing a module binds its name in the package, which would replace a lazy import."""
    body = ast.parse((package / "__init__.py").read_text("utf-8")).body
    imports = [node for node in body if isinstance(node, ast.ImportFrom) and node.module]
    lazy_names = {alias.name for node in imports if node.is_lazy for alias in node.names}
    assert not lazy_names & {path.name.removesuffix(".py") for path in package.iterdir()}


def test_study_packages_are_registered():
    spec_paths = ROOT.glob("studies/*/spec.py")
    assert {path.parent.name for path in spec_paths} == set(STUDY_PACKAGES)
    assert len(get_studies()) == len(STUDY_PACKAGES), "Two studies have the same command name."


@pytest.mark.parametrize("command_name", get_studies())
def test_study_spec_names_existing_members(command_name):
    study = get_studies()[command_name]
    assert callable(study.load_member("report", "build_page"))
    assert ROOT.parent.joinpath(*study.package.split("."), "report.html").is_file()
    assert issubclass(study.schemas[study.report_type].load_class(), tc.Result)
    for name in study.functions:
        assert getattr(tc.studies, name).__module__.startswith(study.package)


def test_shared_code_imports_no_registered_study():
    study_prefixes = tuple(f"{study.package}." for study in get_studies().values())
    for package in PACKAGES:
        if package == ROOT or (package / "spec.py").exists():
            continue
        for path in package.glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.ImportFrom):
                    assert not f"{node.module}.".startswith(study_prefixes), path


def test_top_level_exports_result_types_and_errors():
    saved_types = [schema.load_class() for schema in TYPE_REGISTRY.values()]
    result_types = [cls for cls in saved_types if issubclass(cls, tc.Result)]
    error_types = [cls for _, cls in getmembers(errors, isclass)]
    for cls in [*result_types, *error_types]:
        assert getattr(tc, cls.__name__) is cls
        assert cls.__name__ in dir(tc)
    assert not hasattr(tc, "Missing")
    assert not hasattr(tc.studies, "missing")
