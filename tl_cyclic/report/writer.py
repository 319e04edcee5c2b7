"""Write the report of a registered study."""

import warnings
from pathlib import Path

from tl_cyclic.errors import InvalidTypeError, TLCyclicWarning
from tl_cyclic.io import OutputDirectory
from tl_cyclic.results import Result
from tl_cyclic.storage import save
from tl_cyclic.studies.registry import StudySpec, get_studies

from .files import render_files
from .names import PAGE_FILE, RESULT_FILE


def write(study: Result, folder: str | Path, command: str = "") -> Path:
    """Write a study as `report.html`, CSV tables and a saved result, and return the page's path.

    Args:
        study: The result of a study that has a command, such as `walk`, `compare_pairs` or
            `studies.fourier_study`.
        folder: The output directory. An earlier report there is replaced entirely, and a name
            conflict with any other file raises an error. Concurrent writers are serialized.
        command: The command that reruns the study, shown in the page's footer.

    Example:
        >>> pairs = tc.minimal_pairs(["Take bus 42.", "Gate B7 is shut."], tc.strip_digits)
        >>> study = tc.compare_pairs(model, pairs, tc.Neurons(0))
        >>> tc.report.write(study, "digits").name
        'report.html'
    """
    spec = _find_study_spec(type(study))
    page = spec.load_member("report", "build_page")(study)
    files = render_files(page, spec.package, study, command)
    with OutputDirectory(Path(folder)).replace_files(
        protected_names=[RESULT_FILE]
    ) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).write_text(text, encoding="utf-8", newline="")
        try:
            save(study, staging_directory / RESULT_FILE)
        except (TypeError, ValueError) as error:
            message = f"The report has no {RESULT_FILE}. {error}"
            warnings.warn(message, TLCyclicWarning, stacklevel=2)
    return Path(folder, PAGE_FILE)


def _find_study_spec(result_type: type) -> StudySpec:
    """Return the study whose report shows a `result_type`."""
    specs = get_studies().values()
    for spec in specs:
        if spec.schemas[spec.report_type].is_schema_of(result_type):
            return spec
    type_names = ", ".join(spec.report_type for spec in specs)
    raise InvalidTypeError(
        f"There is no report for a {result_type.__name__}: study must be one of {type_names}."
    )
