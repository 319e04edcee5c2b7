"""Check the answers of the built-in tasks against plain arithmetic."""

import calendar
import re

import tl_cyclic as tc


def assert_answers_continue_sequence(task, names):
    for prompt, label in zip(task.prompts, task.answer_labels, strict=True):
        last_name = re.findall("|".join(names), prompt)[-1]
        assert label == names[(names.index(last_name) + 1) % len(names)]


def test_weekday_sequence_answers_next_day():
    assert_answers_continue_sequence(tc.tasks.weekday_sequence(), list(calendar.day_name))


def test_month_sequence_answers_next_month():
    assert_answers_continue_sequence(tc.tasks.month_sequence(), calendar.month_name[1:])


def test_hours_answers_wrap_at_midnight():
    table = tc.tasks.hours().table
    assert table["answer"].tolist() == [
        f"{total % 24:02}" for total in table["start"] + table["offset"]
    ]


def test_modular_addition_has_every_pair():
    task = tc.tasks.modular_addition(5, equals=5)
    expected = {(a, b, 5): str((a + b) % 5) for a in range(5) for b in range(5)}
    assert dict(zip(map(tuple, task.prompts), task.answer_labels, strict=True)) == expected


def test_modular_arithmetic_applies_operation():
    task = tc.tasks.modular_arithmetic(7, lambda a, b: a * b)
    assert list(task.answer_labels) == [str(a * b % 7) for a, b, *_ in task.prompts]
