"""The prompts, answers and slots of `cross_cycles`."""

import pytest

import tl_cyclic as tc
from tl_cyclic.tasks import MONTHS, WEEKDAYS, cross_cycles

CYCLES = {"day": WEEKDAYS, "month": MONTHS}


def test_cross_cycles_fills_slots_questions_and_answers():
    template = "{{x}} {day-1}, {day} in {month}."
    tasks = cross_cycles(CYCLES, template, questions={"month": " Next:"}, offset=1)
    day, month = (task.table.iloc[-1] for task in tasks.values())
    assert (day["prompt"], day["answer"]) == ("{x} Saturday, Sunday in December.", " Monday")
    assert (month["prompt"], month["answer"]) == (f"{day['prompt']} Next:", " January")
    assert len(tasks["day"].table.drop_duplicates(["day", "month"])) == len(tasks["month"]) == 84
    for slot, ending in {"day": "Sunday", "month": "December", "context": "."}.items():
        index = tasks["month"].get_slot_character_indices(slot)[-1]
        assert month["prompt"][: index + 1].endswith(ending)


def test_cross_cycles_omits_prompts_past_the_end_of_a_range():
    cycles = {"day": WEEKDAYS, "rank": tc.Cycle(list("abcd"), wraps=False)}
    task = cross_cycles(cycles, "{day} {rank-1} {rank}", offset=1)["rank"]
    assert set(task.answer_labels) == {"c", "d"}


@pytest.mark.parametrize(
    "template",
    ["{day}", "{day} {month-1}", "{day} {month} {year}", "{day} {month:>9}", "{day} {month} {}"],
)
def test_cross_cycles_rejects_invalid_slots(template):
    with pytest.raises(tc.InvalidValueError, match="must have the slots"):
        cross_cycles(CYCLES, template)


def test_cross_cycles_rejects_invalid_names():
    with pytest.raises(tc.InvalidValueError, match="two names"):
        cross_cycles({"day": WEEKDAYS}, "{day}")
    with pytest.raises(tc.InvalidValueError, match="cannot use the names"):
        cross_cycles({"day": WEEKDAYS, "answer": MONTHS}, "{day} {answer}")
    with pytest.raises(tc.InvalidValueError, match="keys of `questions`"):
        cross_cycles(CYCLES, "{day} {month}", questions={"hour": "?"})
