"""The prompts of nnsight's tutorial and of Feucht et al. (2026)."""

from typing import Literal

from tl_cyclic import tasks
from tl_cyclic.tasks import Cycle, Task

DigitPlace = Literal["units"] | None


def build_tutorial_tasks(seed: int = 0, place: DigitPlace = None) -> dict[str, Task]:
    """Build the tutorial's tasks. With `place`, the sums ask for that digit only.

    The few-shot examples are part of each template, because the tutorial also uses them as queries.
    """
    options: dict = {
        "template": "12+15=27\n43+21=64\n{start}+{offset}=",
        "place": place,
        "shots": 0,
    }
    small_sums = tasks.addition(range(24), **options)
    small_table = small_sums.table.query("start < 12 and offset > 0")
    return {
        "months": _build_cyclic_task(tasks.MONTHS, "months", second_start=9),
        "weekdays": _build_cyclic_task(tasks.WEEKDAYS, "days", second_start=5),
        "sums to 34": Task(small_table, cycle=small_sums.cycle),
        "sums to 200": tasks.addition(range(1, 101), **options).sample(900, seed=seed),
    }


def build_paper_tasks(place: DigitPlace = None) -> dict[str, Task]:
    """Build the tasks of Feucht et al., which are the defaults of `tl_cyclic.tasks`."""
    return {
        "addition": tasks.addition(range(1, 101), place=place, shots=0),
        "months": tasks.months(),
        "weekdays": tasks.weekdays(),
        "hours": tasks.hours(),
    }


def build_few_shot_hours() -> Task:
    """Build the paper's hours with two solved examples, because the tutorial has no such task."""
    return tasks.hours(range(1, 25), shots=[(9, 3), (21, 5)])


def _build_cyclic_task(cycle: Cycle, unit: str, second_start: int) -> Task:
    """Build a two-shot task whose examples start at labels 0 and `second_start`."""
    cycle = Cycle(cycle.labels, 0)
    query = f"Q: What is {{offset}} {unit} after {{start}}?\nA:"
    examples = "".join(
        f"{query.format(offset=word, start=cycle.label(start))} {cycle.label(start + offset)}\n"
        for start, offset, word in [(0, 3, "three"), (second_start, 5, "five")]
    )
    return Task.from_cycle(cycle, examples + query, offsets=range(1, 24))
