"""The file names of a report, which are known before its study runs."""

from collections.abc import Collection

from tl_cyclic.studies.registry import get_studies

PAGE_FILE = "report.html"
RESULT_FILE = "result.safetensors"
VERDICTS_TABLE = "verdicts"


def get_file_names(command_name: str, excluded_tables: Collection[str] = ()) -> list[str]:
    """Return every file that the report of a command can contain, except `excluded_tables`."""
    table_names = dict.fromkeys([VERDICTS_TABLE, *get_studies()[command_name].table_names])
    table_files = [f"{name}.csv" for name in table_names if name not in excluded_tables]
    return [PAGE_FILE, RESULT_FILE, *table_files]
