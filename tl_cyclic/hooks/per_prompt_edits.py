"""Reject an attached edit that has a value for each prompt, where a study has no such indices."""

import numpy as np

from tl_cyclic.edits import Edit, Placebo, PromptEdit
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model, check_model, get_attached_edits, unwrap_compiled_model


def reject_per_prompt_edits(model: Model, reason: str) -> None:
    """Raise ValueError if an attached edit has a value or a position for each prompt.

    `reason` says which prompts the study runs that are not one list of the caller's.
    """
    check_model(model)
    for attached in get_attached_edits(unwrap_compiled_model(model)):
        part = attached.part
        if np.ndim(part.position) > 0 or _has_prompt_values(part.edit):
            raise InvalidValueError(
                f"`model` carries {part.edit!r} at layer {part.layer} with a value or a position "
                f"for each prompt, but {reason}, so the prompt indices are undefined. Give "
                "`edit_hooks` one value and one position for all prompts, or remove its hooks."
            )


def _has_prompt_values(edit: Edit) -> bool:
    if isinstance(edit, Placebo):  # it uses the prompt index only as a random seed
        return _has_prompt_values(edit.edit)
    return isinstance(edit, PromptEdit) and edit.differs_by_prompt
