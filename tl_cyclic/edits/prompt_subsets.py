"""Map the prompts that a study runs to the caller's indices, for edits from `edit_hooks`.

Such an edit can have a value or a position for each prompt that the caller passed. A study that
runs a split, a sample or copies of those prompts declares it with `use_prompt_subset`.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tl_cyclic.errors import InvalidValueError

from .intervention import BoundEdit, PromptEdit


class PromptSubset(NamedTuple):
    """The caller's index of each prompt that is run, and how many prompts the caller passed."""

    indices: Int[np.ndarray, " prompt"]
    caller_count: int


active_subset: ContextVar[PromptSubset | None] = ContextVar("active_subset", default=None)


def use_prompt_subset(
    indices: Int[np.ndarray, " prompt"], prompt_count: int
) -> AbstractContextManager:
    """Declare that runs in this `with` block take `indices` of the current `prompt_count` prompts.

    Blocks nest: the `indices` of an inner block refer to the prompts of the enclosing block.
    """
    outer = _get_active_subset(prompt_count)
    return active_subset.set(PromptSubset(outer.indices[indices], outer.caller_count))


def resolve_prompt_subset(part: BoundEdit, prompt_count: int) -> PromptSubset:
    """Return the indices for an attached edit in a run of `prompt_count` prompts, and check it."""
    has_positions = np.ndim(part.position) > 0
    if has_positions or isinstance(part.edit, PromptEdit):
        subset = _get_active_subset(prompt_count)
    else:
        subset = PromptSubset(np.arange(prompt_count), prompt_count)
    part.check_prompt_count(subset.caller_count)
    if has_positions and np.size(part.position) != subset.caller_count:
        raise InvalidValueError(
            f"`position` has {np.size(part.position)} positions for {subset.caller_count} prompts."
        )
    return subset


def _get_active_subset(prompt_count: int) -> PromptSubset:
    """Return the declared subset, or all `prompt_count` prompts if none is declared."""
    subset = active_subset.get()
    if subset is None:
        return PromptSubset(np.arange(prompt_count), prompt_count)
    if len(subset.indices) != prompt_count:
        raise RuntimeError(
            f"A run has {prompt_count} prompts, but `use_prompt_subset` declared "
            f"{len(subset.indices)}."
        )
    return subset
