"""Write a study's result as one HTML page and CSV tables."""

lazy from .files import Page
lazy from .names import get_file_names
lazy from .verdicts import format_verdicts
lazy from .writer import write

__all__ = ["write"]
__dir__ = __all__.copy
