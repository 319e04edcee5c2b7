"""Build prompts from templates, starts, offsets and few-shot examples."""

import random
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, product
from numbers import Integral
from string import Formatter
from typing import Literal

import pandas as pd

from tl_cyclic.errors import InvalidValueError

from .chat import TURN_STARTS_COLUMN, check_not_templated
from .cycle import Cycle, is_unspaced

Operands = tuple[int, int]
Shots = int | Sequence[Operands]
Spelling = Literal["words", "digits"] | Mapping[int, str]
SlotFormatter = Callable[[str, int, int], str]  # (slot name, start, offset) -> text
MAX_PROMPTS = 2_000_000
MAX_CHARACTERS = 2**31
_COLUMNS = ["prompt", "answer", "template", "start", "offset", "total", "start_char", "offset_char"]

_WORDS_BELOW_20 = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = _WORDS_BELOW_20.split() + [
    f"{tens}-{units}".removesuffix("-zero")
    for tens, units in product(_TENS_WORDS.split(), _WORDS_BELOW_20.split()[:10])
]


def build_cycle_table(
    cycle: Cycle,
    templates: Iterable[str],
    offsets: Iterable[int],
    spelling: Spelling,
    shots: Shots,
    space: bool | None,
) -> pd.DataFrame:
    """Return the rows of a cyclic task, with each start's label in `start_label`."""
    if not isinstance(spelling, Mapping) and spelling not in ("words", "digits"):
        raise InvalidValueError(
            f"`spelling` must be 'words', 'digits' or a mapping; got {spelling!r}."
        )
    offsets = list(dict.fromkeys(islice(offsets, MAX_PROMPTS + 1)))
    if not all(isinstance(offset, Integral) for offset in offsets):
        raise InvalidValueError(f"`offsets` must be integers; got {offsets!r:.60}.")
    templates = list(dict.fromkeys(templates))
    if len(offsets) > 1 and not any("offset" in parse_slots(template) for template in templates):
        raise InvalidValueError(
            f"A template must have {{offset}} if there are several offsets; got {offsets!r:.60}."
        )
    if not isinstance(shots, int):
        shots = [
            (cycle.number(start) if isinstance(start, str) else start, offset)
            for start, offset in shots
        ]

    def format_slot(slot: str, start: int, offset: int) -> str:
        if slot == "offset":
            return _format_offset(offset, spelling)
        return cycle.label(start + _parse_shift(slot))

    table = fill_templates(
        templates,
        cycle.numbers,
        offsets,
        shots,
        format_slot=format_slot,
        has_label=cycle.has_label,
        format_total=lambda prompt, total: format_answer(prompt, cycle.label(total), space),
    )
    return table.assign(start_label=table["start"].map(cycle.label))


def fill_templates(
    templates: Sequence[str],
    starts: Sequence[int],
    offsets: Sequence[int],
    shots: Shots,
    *,
    format_slot: SlotFormatter,
    format_total: Callable[[str, int], str],
    has_label: Callable[[int], bool] = lambda number: True,
) -> pd.DataFrame:
    """Return a table with a row for each template, start and offset.

    Args:
        offsets: The offsets. A template without `{offset}` uses the only one, or else 1.
        format_total: A function from the prompt and the total to the answer.
        has_label: A predicate on numbers. Prompts that need a number with no label are excluded.
    """
    prompt_count = len(templates) * len(starts) * len(offsets)
    if prompt_count > MAX_PROMPTS:
        raise InvalidValueError(
            f"A task can have at most {MAX_PROMPTS:,} prompts; got {prompt_count:,} combinations "
            "of template, start and offset."
        )
    shot_count = shots if isinstance(shots, int) else len(shots)
    character_count = prompt_count * max(map(len, templates), default=0) * (1 + shot_count)
    if character_count > MAX_CHARACTERS:
        raise InvalidValueError(
            f"A task can have at most {MAX_CHARACTERS:,} characters; {prompt_count:,} prompts with "
            f"{shot_count:,} shots each have about {character_count:,}."
        )
    rows = []
    for template in templates:
        slots = parse_slots(template)
        template_offsets = offsets if "offset" in slots or len(offsets) == 1 else [1]
        shifts = [_parse_shift(slot) for slot in slots - {"offset"}]
        grid = [
            (start, offset)
            for start, offset in product(starts, template_offsets)
            if all(has_label(start + step) for step in (offset, *shifts))
        ]
        examples = _select_examples(shots, grid)
        prefix = ""
        turn_starts = []
        for start, offset in examples:
            check_not_templated(template)
            question = _render_template(prefix, template, format_slot, start, offset)[0]
            prefix = question + format_total(question, start + offset) + "\n"
            turn_starts += [len(question), len(prefix)]
        turn_cell = " ".join(map(str, turn_starts))
        excluded_operands = set(examples)
        for start, offset in grid:
            if (start, offset) not in excluded_operands:
                prompt, slot_ends = _render_template(prefix, template, format_slot, start, offset)
                total = start + offset
                numbers = (start, offset, total, slot_ends["start"], slot_ends.get("offset"))
                rows.append((prompt, format_total(prompt, total), template, *numbers, turn_cell))
    table = pd.DataFrame(rows, columns=[*_COLUMNS, TURN_STARTS_COLUMN])
    return table if shot_count else table.drop(columns=TURN_STARTS_COLUMN)


def _render_template(
    prefix: str, template: str, format_slot: SlotFormatter, start: int, offset: int
) -> tuple[str, dict[str, int]]:
    """Return `prefix` plus the filled template, and the index of each slot's last character."""
    text = prefix
    slot_ends = {}
    for literal, slot, _, _ in Formatter().parse(template):
        text += literal
        if slot is not None:
            text += format_slot(slot, start, offset)
            slot_ends[slot] = len(text) - 1
    return text, slot_ends


def _select_examples(shots: Shots, grid: Sequence[Operands]) -> list[Operands]:
    """Return the operands of the few-shot examples: `shots` itself, or a sample of that size."""
    if not isinstance(shots, int):
        return [(start, offset) for start, offset in shots]
    if shots and not 0 < shots < len(grid):
        raise InvalidValueError(f"`shots` must be between 0 and {len(grid) - 1}; got {shots}.")
    # Use small offsets, because the answer at an offset of one period is just the start.
    candidates = sorted(grid, key=lambda pair: abs(pair[1]))[: max(len(grid) // 3, shots)]
    return random.Random(1).sample(candidates, shots)


def parse_slots(template: str) -> set[str]:
    """Validate `template`, and return the names of its slots."""
    parts = Formatter().parse(template)
    slots = {f"{slot}:{spec}" if spec else slot for _, slot, spec, _ in parts if slot is not None}
    are_valid = all(re.fullmatch(r"offset|start([+-]\d+)?", slot) for slot in slots)
    if "start" not in slots or not are_valid:
        raise InvalidValueError(
            "A template needs the slot {start}, and may have {offset} and neighbors such as "
            f"{{start-1}}, but {template!r} has {sorted(slots)}. Write a literal brace twice."
        )
    return slots


def _parse_shift(slot: str) -> int:
    """Return a slot's distance from the start, such as -1 for "start-1"."""
    return int(slot.removeprefix("start") or 0)


def _format_offset(number: int, spelling: Spelling) -> str:
    if isinstance(spelling, Mapping):
        if number not in spelling:
            raise InvalidValueError(f"`spelling` has no text for the offset {number}.")
        return str(spelling[number])
    if spelling == "digits":
        return str(number)
    if not 0 <= number < len(_NUMBER_WORDS):
        raise InvalidValueError(
            f"spelling='words' needs offsets from 0 to 99; got {number}. Use spelling='digits'."
        )
    return _NUMBER_WORDS[number]


def format_answer(prompt: str, label: str, space: bool | None = None) -> str:
    """Return `label` as the answer to `prompt`. If `space` is None, infer the leading space."""
    if space is None:
        space = _needs_leading_space(prompt, label)
    return " " + label if space else label


def _needs_leading_space(prompt: str, label: str) -> bool:
    """Infer from the last characters of `prompt` whether a space precedes `label`."""
    previous = prompt[-2:-1]
    last = prompt[-1]
    if (
        last.isspace()
        or is_unspaced(last)
        or last in "([{<‘“«#@"
        or unicodedata.category(last) == "Sc"
    ):
        return False
    if last in "=-/":  # match the operator's spacing: "a + b = c", but "a+b=c"
        return previous.isspace()
    if last in "\"'’":  # a quotation mark opens after a space, and closes after a word
        return last == '"' and prompt.count(last) % 2 == 0
    return not (last in ":." and previous.isdigit() and label[0].isdigit())  # 10:30 and 2.5
