"""The training step of each checkpoint, from the names of its file and directories."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tl_cyclic.errors import InvalidValueError

_STEP_LABELS = ("step", "iter(?:ation)?", "epoch", "checkpoint|ckpt")  # in order of precedence
# An integer with an optional suffix, as in "20k", that is not part of "0.5" or "1e-3".
_INTEGER_PATTERN = r"(\d++)(?!\.\d|e-?\d)(k(?![a-z]))?"
_NON_STEP_PATTERN = re.compile(r"seed[-_=]?\d+|\d+\.\d+(?:e-?\d+)?|\d+e-?\d+")
_INITIAL_PATTERN = re.compile(r"(?<![a-z])init(?:ial)?(?![a-z])")


def sort_checkpoints(paths: Sequence[Path]) -> list[tuple[int, Path]]:
    """Return a (step, path) pair for each checkpoint file, in ascending order of step."""
    file_counts = Counter(parent for path in paths for parent in path.parents)
    paths_by_step: dict[int, Path] = {}
    for path in paths:
        # A directory that holds another checkpoint cannot name the step of this one.
        directory_names = [
            parent.name.lower() for parent in path.parents if file_counts[parent] == 1
        ]
        step = _parse_step(path.stem.lower(), directory_names)
        if step is None:
            raise InvalidValueError(
                f"The path of checkpoint {path} has no training step. Put the step in the name of "
                "the file or its directory, as in step500.safetensors or checkpoint-500/."
            )
        if step in paths_by_step:
            raise InvalidValueError(
                f"Checkpoints {paths_by_step[step]} and {path} both have step {step}. Give each "
                "file its own step, as in step500.safetensors."
            )
        paths_by_step[step] = path
    return sorted(paths_by_step.items())


def _parse_step(stem: str, directory_names: list[str]) -> int | None:
    """Return a labeled number, or else the stem's last one, or else a numeric directory's name."""
    if stem.isdecimal():
        return int(stem)
    for name in (stem, *directory_names):
        for label in _STEP_LABELS:
            match = re.search(rf"(?:{label})[-_=. ]?{_INTEGER_PATTERN}", name)
            if match:
                return _parse_integer(*match.groups())
    integers = re.findall(_INTEGER_PATTERN, _NON_STEP_PATTERN.sub(" ", stem))
    if integers:
        return _parse_integer(*integers[-1])
    if _INITIAL_PATTERN.search(stem):
        return 0
    if directory_names and directory_names[0].isdecimal():
        return int(directory_names[0])
    return None


def _parse_integer(digits: str, thousands_suffix: str | None) -> int:
    return int(digits) * (1000 if thousands_suffix else 1)
