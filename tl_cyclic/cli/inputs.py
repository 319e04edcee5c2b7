"""Resolve the `--task` option to a task."""

from pathlib import Path
from typing import Any

from tl_cyclic import tasks
from tl_cyclic.errors import InvalidValueError
lazy from tl_cyclic.models import Model
lazy from tl_cyclic.tasks import Task
lazy from tl_cyclic.tokenization import has_single_digit_tokens

from .options import ADDITION_TASKS, TASK_NAMES

DEFAULT_SHOTS = 2


def load_task(name: str, shots: int | None, **options: Any) -> Task:
    """Build the built-in task `name`, or read the file `name`.

    `shots` defaults to 0 for a sequence task, and otherwise to `DEFAULT_SHOTS`.
    """
    key = name.lower()
    if key not in TASK_NAMES:
        if not Path(name).exists():
            raise InvalidValueError(
                f"--task {name!r} is neither a file nor one of {', '.join(TASK_NAMES)}."
            )
        if shots is not None:
            raise InvalidValueError("--shots is for built-in tasks. In a TOML file, set `shots`.")
        return tasks.read_task(name)
    if shots is None:
        shots = 0 if "sequence" in key else DEFAULT_SHOTS
    if key in ADDITION_TASKS:
        digit: Any = key.partition("-")[2] or None
        return tasks.addition(range(10, 50), place=digit, shots=shots, **options)
    return getattr(tasks, key.replace("-", "_"))(shots=shots, **options)


def select_addition_task(model: Model) -> str:
    """Return the name of the whole-sum task if tokens span digits, or else of the units task."""
    return "addition-units" if has_single_digit_tokens(model) else "addition"
