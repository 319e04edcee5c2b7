"""Text transforms that declare what they change, so that minimal pairs can be validated."""

import random
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from .cycle import Cycle, build_label_pattern

# Any script's decimal digits, and the superscript, subscript and circled ones that `\d` omits.
DIGIT = re.compile(rf"[\d{''.join(filter(str.isdigit, map(chr, range(0x1F110))))}]")


@dataclass(frozen=True)
class Transform:
    """A function from text to text, and a pattern of all that it may remove or insert."""

    name: str
    function: Callable[[str], str]
    varies: re.Pattern[str]

    def __call__(self, text: str) -> str:
        return self.function(text)

    def __repr__(self) -> str:
        return self.name


strip_digits = Transform("strip_digits", lambda text: DIGIT.sub("", text), DIGIT)
vars(strip_digits)["__doc__"] = """Return a text without its digits, in any script.

Pass it to `minimal_pairs`, which then checks that the versions differ in digits alone.

Example:
    >>> tc.strip_digits("Gate B7, 20 m²")
    'Gate B,  m'

References:
    The digit minimal-pair test comes from a routing study of DeepSeek-V4-Flash.
"""


def replace_digits(seed: int = 0) -> Transform:
    """Return a transform that replaces each decimal digit with another of its script, at random.

    Args:
        seed: The random seed. The same seed and text always give the same digits.

    Example:
        >>> changed = tc.tasks.replace_digits(seed=0)("Room 12")
        >>> changed[:5], changed[5:].isdigit(), changed == "Room 12"
        ('Room ', True, False)
    """

    def replace_all_digits(text: str) -> str:
        rng = random.Random(f"{seed} {text}")

        def draw_digit(match: re.Match[str]) -> str:
            value = unicodedata.decimal(match[0])
            return chr(ord(match[0]) - value + (value + rng.randrange(1, 10)) % 10)

        return re.sub(r"\d", draw_digit, text)

    return Transform("replace_digits", replace_all_digits, DIGIT)


def replace_labels(cycle: Cycle, by: int | str = 1) -> Transform:
    """Return a transform that replaces a cycle's labels wherever they occur as whole words.

    Args:
        cycle: The cycle whose labels and aliases are replaced.
        by: The number of steps to shift each label along the cycle, or one replacement string.

    Example:
        >>> tc.tasks.replace_labels(tc.tasks.MONTHS, by=2)("Maybe in May")
        'Maybe in July'
    """
    replacements = {
        text: by
        if isinstance(by, str)
        else cycle.labels[(cycle.labels.index(label) + by) % cycle.period]
        for text, label in cycle.spellings.items()
    }
    pattern = build_label_pattern(replacements)
    varies = build_label_pattern(filter(None, {*replacements, *replacements.values()}))

    def replace_all_labels(text: str) -> str:
        return pattern.sub(lambda match: replacements[match[0]], text)

    return Transform("replace_labels", replace_all_labels, varies)
