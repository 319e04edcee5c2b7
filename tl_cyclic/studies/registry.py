"""The study registry, which the command line, reports, storage and `tc.studies` read.

To add a study, create a package with these files and list it in `STUDY_PACKAGES`:

- `__init__.py` exports its functions and result types with `lazy from`.
- `spec.py` defines `STUDY`, a `StudySpec`.
- `command.py` defines `run_command`, a Typer command.
- `report.py` defines `build_page`, which returns the `Page` that `report.html` renders.

`tl-cyclic --help` imports the first three, so they must import torch, NumPy and pandas lazily.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from tl_cyclic.schema import TypeSchema

# In the order of `tl-cyclic --help`.
STUDY_PACKAGES = (
    "fourier",
    "audit",
    "walk",
    "discovery",
    "text",
    "mechanism",
    "modular",
    "pairs",
    "published",
)


@dataclass(frozen=True, kw_only=True)
class StudySpec:
    """The declaration of a study.

    Attributes:
        package: The full name of the study's package.
        command_name: The name of its `tl-cyclic` command.
        functions: The package's exports that `tc.studies` makes public.
        table_names: Every CSV table that its report can contain. The command checks the output
            directory for conflicts with them before it loads a model.
        schemas: The schema of each result type, by saved name. `tc` exports these types.
        report_type: The saved name of the result type that has the report.
    """

    package: str
    command_name: str
    functions: Sequence[str] = ()
    table_names: Sequence[str]
    schemas: Mapping[str, TypeSchema]
    report_type: str

    def load_member(self, module_name: str, name: str) -> Any:
        """Import and return `name` from the module `module_name` of the study's package."""
        return resolve_name(f"{self.package}.{module_name}:{name}")


@cache
def get_studies() -> dict[str, StudySpec]:
    """Return every registered study, by command name."""
    studies = [resolve_name(f"{__package__}.{name}.spec:STUDY") for name in STUDY_PACKAGES]
    return {study.command_name: study for study in studies}


def get_function_paths() -> dict[str, str]:
    """Return the "module:name" path of each public function, by name."""
    studies = get_studies().values()
    return {name: f"{study.package}:{name}" for study in studies for name in study.functions}


def get_result_type_paths() -> dict[str, str]:
    """Return the "module:name" path of each result type, by class name."""
    studies = get_studies().values()
    paths = [schema.class_path for study in studies for schema in study.schemas.values()]
    return {path.partition(":")[2]: path for path in paths}
