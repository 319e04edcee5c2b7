"""Studies take a model and a task, and return a result with a table and a plot."""

from pkgutil import resolve_name
from typing import Any

from .registry import get_function_paths
lazy from .cross_talk import measure_cross_talk
lazy from .subspaces import locate, patch_across

_FUNCTION_PATHS = get_function_paths()

__all__ = ["locate", "measure_cross_talk", "patch_across"]
__all__ += list(_FUNCTION_PATHS)
__dir__ = __all__.copy


def __getattr__(name: str) -> Any:
    """Import a registered study's public function on first use."""
    if name not in _FUNCTION_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(_FUNCTION_PATHS[name])
