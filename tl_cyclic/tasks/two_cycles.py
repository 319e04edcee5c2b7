"""Build a task for each of two cycles, on prompts that mention both."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from string import Formatter

import pandas as pd

from tl_cyclic.errors import InvalidValueError

from .builtin import MONTHS, WEEKDAYS
from .cycle import Cycle
from .task import Task
from .templates import MAX_PROMPTS, format_answer

CONTEXT_SLOT = "context"
_RESERVED_NAMES = {"prompt", "answer", "template", CONTEXT_SLOT}
_SLOT_PATTERN = re.compile(r"(\w+)([+-]\d+)?")
_WEEKDAY_MONTH_TEMPLATES = (
    "{month-2} {day-2}, {month-1} {day-1}, {month} {day},",
    "Schedule: {month-2} {day-2}, {month-1} {day-1}, {month} {day},",
    "Dates: {month-2} {day-2}, {month-1} {day-1}, {month} {day},",
)


def cross_cycles(
    cycles: Mapping[str, Cycle],
    templates: str | Iterable[str],
    *,
    questions: Mapping[str, str] | None = None,
    offset: int = 0,
) -> dict[str, Task]:
    """Build one task for each of two cycles, with a row for every template and pair of labels.

    The tasks have the same rows. Each table has a column of labels under each cycle's name, a slot
    of that name, and the slot "context" at the end of the template, before the question.

    Args:
        cycles: The two cycles, by name.
        templates: Strings with a slot for each name, and optionally its neighbors: `{day-1}`.
        questions: The text that follows the template to ask for each cycle, by name. For a cycle
            with no question, the answer is its most probable label directly after the template.
        offset: The number of labels from each slot's label to the answer.

    Example:
        >>> cycles = {"day": tc.tasks.WEEKDAYS, "month": tc.tasks.MONTHS}
        >>> questions = {"day": " The day is", "month": " The month is"}
        >>> tc.tasks.cross_cycles(cycles, "A {day} in {month}.", questions=questions)["month"]
        Task(84 prompts, 12 labels: 'A Monday in January. The month is' → ' January', …)
    """
    questions = questions or {}
    if len(cycles) != 2 or not all(isinstance(cycle, Cycle) for cycle in cycles.values()):
        raise InvalidValueError(f"`cycles` must map two names to Cycles; got {cycles!r:.80}.")
    if _RESERVED_NAMES & set(cycles):
        raise InvalidValueError(
            f"`cycles` cannot use the names {sorted(_RESERVED_NAMES)}; got {list(cycles)}."
        )
    if not set(questions) <= set(cycles):
        raise InvalidValueError(
            f"The keys of `questions` must be in {list(cycles)}; got {list(questions)}."
        )
    templates = [templates] if isinstance(templates, str) else list(dict.fromkeys(templates))
    first, second = cycles.values()
    prompt_count = len(templates) * first.period * second.period
    if not 0 < prompt_count <= MAX_PROMPTS:
        raise InvalidValueError(
            f"`templates` and `cycles` must give 1 to {MAX_PROMPTS:,} prompts; "
            f"got {prompt_count:,}."
        )
    rows = []
    for template in templates:
        parts = _parse_template(template, list(cycles))
        shifts = [(name, shift) for _, name, shift in parts if name]
        shifts += [(name, offset) for name in cycles]
        for pair in product(first.numbers, second.numbers):
            numbers = dict(zip(cycles, pair, strict=True))
            if not all(cycles[name].has_label(numbers[name] + shift) for name, shift in shifts):
                continue
            text = ""
            row: dict[str, str | int] = {name: cycles[name].label(numbers[name]) for name in cycles}
            for literal, name, shift in parts:
                text += literal + (cycles[name].label(numbers[name] + shift) if name else "")
                if name and not shift:
                    row[f"{name}_char"] = len(text) - 1
            rows.append(
                {"prompt": text, "template": template, f"{CONTEXT_SLOT}_char": len(text) - 1} | row
            )
    if not rows:
        raise InvalidValueError(
            f"offset={offset} and the slots of `templates` pass the end of a range in every prompt."
        )
    table = pd.DataFrame(rows)
    tasks = {}
    for name, cycle in cycles.items():
        prompts = table["prompt"] + questions.get(name, "")
        answer_labels = [cycle.label(cycle.number(label) + offset) for label in table[name]]
        answers = list(map(format_answer, prompts, answer_labels, strict=True))
        tasks[name] = Task(
            table.assign(prompt=prompts, answer=answers), cycle=cycle, open_spaces=True
        )
    return tasks


def weekday_month_sequence() -> dict[str, Task]:
    """Build tasks "day" and "month", which ask for the successor of each in the same prompts.

    Example:
        >>> tc.tasks.weekday_month_sequence()["day"].prompts[0]
        'November Saturday, December Sunday, January Monday,'
    """
    return cross_cycles({"day": WEEKDAYS, "month": MONTHS}, _WEEKDAY_MONTH_TEMPLATES, offset=1)


def _parse_template(template: str, names: list[str]) -> list[tuple[str, str, int]]:
    """Split `template` into (literal, name, shift). A literal with no slot has an empty name."""
    parts = []
    for literal, slot, format_spec, conversion in Formatter().parse(template):
        match = None if format_spec or conversion else _SLOT_PATTERN.fullmatch(slot or "")
        if match:
            parts.append((literal, match[1], int(match[2] or 0)))
        else:
            parts.append((literal, "" if slot is None else f"{{{slot}}}", 0))
    slot_names = {name for _, name, _ in parts if name}
    if not slot_names == {name for _, name, shift in parts if name and not shift} == set(names):
        raise InvalidValueError(
            f"Each of `templates` must have the slots {names}, and may have neighbors such as "
            f"{{{names[0]}-1}}; got {template!r}. Write a literal brace twice."
        )
    return parts
