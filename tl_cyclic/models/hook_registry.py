"""Find and disable the hooks of `edit_hooks` and `Recorder` that are attached to a model.

Their effect is known, so unlike third-party hooks they are compatible with prefix caching.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from tl_cyclic.edits import BoundEdit

from .interface import Model, filter_modules

_disabled_model_id: ContextVar[int | None] = ContextVar("disabled_model_id", default=None)


class AttachedEdit(NamedTuple):
    """The edit that one hook from `edit_hooks` applies.

    Attributes:
        hook: The name of the hook point.
        part: The edit and its hook site.
        generated: Whether generated tokens are edited too.
    """

    hook: str
    part: BoundEdit
    generated: bool


def tag_hook(function: Callable, model: Model, hook_name: str, edit: AttachedEdit | None) -> None:
    """Record that `function` applies `edit` at `hook_name`, or only reads if `edit` is None."""
    vars(function).update(tl_cyclic_point=model.hook_dict[hook_name], edit=edit)


def find_tagged_hook(hook_point: nn.Module, function: Any) -> Any:
    """Return the function inside `function` that was tagged for `hook_point`, or None."""
    for candidate in unwrap_lens_hook(function):
        if getattr(candidate, "tl_cyclic_point", None) is hook_point:
            return candidate
    return None


def unwrap_lens_hook(function: Any) -> Iterator[Any]:
    """Yield `function` and, if it is a TransformerLens wrapper, the functions that it wraps."""
    yield function
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformer_lens."):
        return
    # `inspect.getclosurevars` disassembles the function, which is slow for a check on every call.
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            closure_values.append(cell.cell_contents)
    for value in (*closure_values, *(function.__defaults__ or ())):
        if inspect.isfunction(value) and value is not function:
            yield from unwrap_lens_hook(value)


def get_attached_edits(model: Model) -> tuple[AttachedEdit, ...]:
    """Return the edits attached to `model`. Those at one hook point are in execution order."""
    functions = (
        find_tagged_hook(module, hook)
        for module in filter_modules(model, "_forward_hooks")
        for hook in module._forward_hooks.values()
    )
    return tuple(function.edit for function in functions if function and function.edit)


def disable_attached_hooks(model: Model, disabled: bool = True) -> AbstractContextManager:
    """Disable the hooks of `edit_hooks` and `Recorder` in this `with` block, or enable them."""
    return _disabled_model_id.set(id(model) if disabled else None)


def has_disabled_hooks(model: Model) -> bool:
    """Return whether `disable_attached_hooks` is in effect for `model`."""
    return _disabled_model_id.get() == id(model)
