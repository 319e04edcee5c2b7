"""The four tasks of Feucht et al. (2026), and the sequence tasks that `walk` uses."""

from collections.abc import Iterable, Sequence
from typing import Literal

import pandas as pd

from tl_cyclic.errors import InvalidValueError

from .chat import TURN_STARTS_COLUMN, ChatOption
from .cycle import Cycle
from .task import Task
from .templates import Shots, Spelling, fill_templates, format_answer, parse_slots

_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
MONTHS = Cycle(_MONTH_NAMES.split())
WEEKDAYS = Cycle(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"])
HOURS = Cycle([f"{hour:02}" for hour in range(24)], origin=0)
DIGITS = Cycle(list("0123456789"), origin=0)

_ADDITION_TEMPLATE = "{start}+{offset}="
_DIGIT_PLACES = ("units", "tens", "hundreds")
_ADDITION_SHOTS = ((12, 15), (43, 21))

_SEQUENCE_TEMPLATES = (
    "{start-2}, {start-1}, {start},",
    "Open on {start-2}, {start-1}, {start} and",
    "Schedule: {start-2}, {start-1}, {start},",
    "We met on {start-2}, then {start-1}, then {start}, then",
    "It rained {start-2}, {start-1}, {start} and",
)
_PHRASINGS = (
    "What day is {offset} days after {start}?",
    "If today is {start}, what day will it be in {offset} days?",
    "{offset} days after {start}, what day is it?",
    "It is {start}. What day will it be in {offset} days?",
    "What is the day {offset} days after {start}?",
)
_FRAMING_OFFSETS = {"Yesterday was": 1, "Tomorrow is": -1}


def addition(
    operands: Sequence[int] | None = None,
    *,
    place: Literal["units", "tens", "hundreds"] | None = None,
    shots: Shots | None = None,
    template: str = _ADDITION_TEMPLATE,
    space: bool | None = None,
    chat: ChatOption = False,
) -> Task:
    r"""Build the task that asks for the sum of every pair of operands.

    Args:
        operands: The values of both operands. The default is 1 to 100, or 10 to 49 with `place`,
            so that every sum has two digits.
        place: The one digit of the sum to ask for. The higher digits are then in the prompt,
            because a model with single-digit tokens computes each digit just before generating it.
            Sums too small to have the digit are excluded.
        shots: The number of few-shot examples before each prompt, or their pairs of operands. The
            default is 0, or 2 with `place`. The examples are excluded from the rows.
        template: The prompt template, with the slots `{start}` and `{offset}`.
        space: Whether the sum has a leading space, as in `Task.from_cycle`.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.addition(range(1, 10))
        Task(81 prompts, 17 labels: '1+1=' → '2', …)
        >>> tc.tasks.addition(place="units").prompts[1]
        '12+15=27\n43+21=64\n10+11=2'

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    if place is not None and place not in _DIGIT_PLACES:
        raise InvalidValueError(f"`place` must be one of {_DIGIT_PLACES} or None; got {place!r}.")
    if parse_slots(template) != {"start", "offset"}:
        raise InvalidValueError(
            f"`template` must have exactly the slots {{start}} and {{offset}}; got {template!r}."
        )
    if operands is None:
        operands = range(10, 50) if place else range(1, 101)
    if shots is None:
        shots = 2 if place else 0
    if isinstance(shots, int) and 0 <= shots <= len(_ADDITION_SHOTS):
        shots = _ADDITION_SHOTS[:shots]

    table = fill_templates(
        [template],
        operands,
        operands,
        shots,
        format_slot=lambda slot, start, offset: str(offset if slot == "offset" else start),
        format_total=lambda prompt, total: format_answer(prompt, str(total), space),
    )
    if place is None:
        is_space_unresolved = space is None and not shots and template != _ADDITION_TEMPLATE
        labels = map(str, sorted(set(table["total"])))
        return Task(table, labels=labels, open_spaces=is_space_unresolved, chat=chat)

    if min(operands, default=0) < 0:
        raise InvalidValueError(f"With `place`, `operands` must be >= 0; got {min(operands)}.")
    digit_count = _DIGIT_PLACES.index(place) + 1
    table = table[table["total"].astype(str).map(len) >= digit_count]
    if table.empty:
        raise InvalidValueError(f"No sum of `operands` has a digit at place={place!r}.")
    # In a chat, the higher digits start the assistant's turn.
    question_ends = table["prompt"].str.len().astype(str)
    turn_starts = (table.get(TURN_STARTS_COLUMN, "") + " " + question_ends).str.strip()
    digits = table["answer"].str
    table = table.assign(
        prompt=table["prompt"] + digits[:-digit_count],
        answer=digits[-digit_count],
        **{TURN_STARTS_COLUMN: turn_starts},
    )
    if place == "units":
        return Task(table, cycle=DIGITS, chat=chat)
    return Task(table, labels=sorted(set(table["answer"])), chat=chat)


def months(
    offsets: Iterable[int] | None = None,
    *,
    origin: int = 1,
    spelling: Spelling = "words",
    shots: Shots = 0,
    chat: ChatOption = False,
) -> Task:
    r"""Build the task that asks which month is `offset` months after `start`.

    Args:
        offsets: The offsets to pair with every start. The default is 1 to 24 (two periods).
        origin: The number of January in the columns `start` and `total`.
        spelling: The format of offsets: "words" (twenty-one), "digits" (21), or a mapping from each
            offset to its text.
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.months(offsets=[3]).table.loc[0, ["prompt", "answer"]].tolist()
        ['Q: What month is three months after January?\nA:', ' April']

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    template = "Q: What month is {offset} months after {start}?\nA:"
    cycle = Cycle(MONTHS.labels, origin)
    return Task.from_cycle(
        cycle, template, offsets=offsets, spelling=spelling, shots=shots, space=True, chat=chat
    )


def weekdays(
    offsets: Iterable[int] | None = None,
    *,
    origin: int = 1,
    spelling: Spelling = "words",
    shots: Shots = 0,
    chat: ChatOption = False,
) -> Task:
    r"""Build the task that asks which day is `offset` days after `start`.

    Args:
        offsets: The offsets to pair with every start. The default is 1 to 14 (two periods).
        origin: The number of Monday in the columns `start` and `total`.
        spelling: The format of offsets: "words" (twenty-one), "digits" (21), or a mapping from each
            offset to its text.
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.weekdays(offsets=[2], spelling="digits").prompts[0]
        'Q: What day is 2 days after Monday?\nA:'

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    template = "Q: What day is {offset} days after {start}?\nA:"
    cycle = Cycle(WEEKDAYS.labels, origin)
    return Task.from_cycle(
        cycle, template, offsets=offsets, spelling=spelling, shots=shots, space=True, chat=chat
    )


def hours(
    offsets: Iterable[int] | None = None,
    *,
    origin: int = 0,
    spelling: Spelling = "words",
    shots: Shots = 0,
    chat: ChatOption = False,
) -> Task:
    """Build the task that asks which hour is `offset` hours after `start`.

    Args:
        offsets: The offsets to pair with every start. The default is 1 to 48 (two periods).
        origin: The number of midnight in the columns `start` and `total`.
        spelling: The format of offsets: "words" (twenty-one), "digits" (21), or a mapping from each
            offset to its text.
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.hours(offsets=[5]).answer_labels[22]  # five hours after 22:00
        '03'

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    template = (
        "Q: In 24-hour time, it is now {start}:00. What time will it be in {offset} hours?\n"
        "A: In 24-hour time, it will be "
    )
    cycle = Cycle(HOURS.labels, origin)
    return Task.from_cycle(
        cycle, template, offsets=offsets, spelling=spelling, shots=shots, chat=chat
    )


def weekday_sequence(*, shots: Shots = 0, chat: ChatOption = False) -> Task:
    """Build the task that continues three days in sequence, in five templates. GPT-2 solves it.

    Args:
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.weekday_sequence()
        Task(35 prompts, 7 labels: 'Saturday, Sunday, Monday,' → ' Tuesday', …)
    """
    return Task.from_cycle(WEEKDAYS, _SEQUENCE_TEMPLATES, shots=shots, space=True, chat=chat)


def month_sequence(*, shots: Shots = 0, chat: ChatOption = False) -> Task:
    """Build the task that continues three months in sequence, in five templates. GPT-2 solves it.

    Args:
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> tc.tasks.month_sequence()
        Task(60 prompts, 12 labels: 'November, December, January,' → ' February', …)
    """
    return Task.from_cycle(MONTHS, _SEQUENCE_TEMPLATES, shots=shots, space=True, chat=chat)


def weekday_phrasings(
    *, spelling: Spelling = "words", shots: Shots = 0, chat: ChatOption = False
) -> Task:
    """Build the task that asks, in five templates, for the day that is 1 to 7 days later.

    Two more templates, "Yesterday was ..." and "Tomorrow is ...", are marked in the column
    `test_only`, so that `walk` tests on them and never fits on them. They are always zero-shot.

    Args:
        spelling: The format of offsets: "words" (twenty-one), "digits" (21), or a mapping from each
            offset to its text.
        shots: The number of few-shot examples before each prompt, or their (start, offset) pairs.
            The examples are excluded from the rows.
        chat: True or a dict of template variables, to apply the chat template. See `Task.as_chat`.

    Example:
        >>> task = tc.tasks.weekday_phrasings()
        >>> len(task), int(task.table["test_only"].sum())
        (259, 14)

    References:
        The templates are from a post that extends Wurgaft et al. 2026 (arXiv 2605.05115).
    """
    questions = [f"Q: {phrasing}\nA:" for phrasing in _PHRASINGS]
    question_task = Task.from_cycle(
        WEEKDAYS, questions, offsets=range(1, 8), spelling=spelling, shots=shots, space=True
    )
    tables = [question_task.table.assign(test_only=False)]
    for framing, offset in _FRAMING_OFFSETS.items():
        template = f"Q: {framing} {{start}}. What day is it today?\nA: Today is"
        framing_task = Task.from_cycle(WEEKDAYS, template, offsets=[offset], space=True)
        tables.append(framing_task.table.assign(test_only=True))
    return Task(pd.concat(tables), cycle=WEEKDAYS, chat=chat)
