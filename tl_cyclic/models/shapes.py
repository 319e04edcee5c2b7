"""Measure, with two tiny forward passes, the width of each hook that has a row per token."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tl_cyclic.errors import InvalidValueError

from .hook_registry import disable_attached_hooks
from .hooks import Hook, eval_mode, register_hooks
from .interface import Model, get_input_device

# For each hook, the width of a token's row, or else a description of its shape.
_width_cache: WeakKeyDictionary[Model, dict[str, int | str]] = WeakKeyDictionary()


def get_hook_widths(model: Model, hook_names: Collection[str]) -> list[int]:
    """Return the width of a token's row at each hook, or raise if a hook has no such rows."""
    if set(hook_names) - _width_cache.get(model, {}).keys():
        _width_cache[model] = _measure_widths(model)
    widths = []
    for name in hook_names:
        width = _width_cache[model].get(name, "is never called")
        if isinstance(width, str):
            raise InvalidValueError(
                f"`site` must have a row for each token, but the hook {name} {width}."
            )
        widths.append(width)
    return widths


@torch.no_grad()
def _measure_widths(model: Model) -> dict[str, int | str]:
    """Run two sequence lengths, to distinguish a position axis from a head or key axis."""
    shapes = defaultdict(list)

    def store_shape(name: str, activation: Any) -> None:
        if isinstance(activation, Tensor):
            shapes[name].append(tuple(activation.shape))

    names = {hook_point.name for hook_point in model.hook_dict.values()}
    hooks: list[Hook] = [(name, partial(store_shape, name)) for name in names if name]
    lengths = (2, min(3, model.cfg.n_ctx))
    for length in lengths:
        tokens = torch.zeros(2, length, dtype=torch.long, device=get_input_device(model))
        with (
            eval_mode(model),
            disable_attached_hooks(model),
            register_hooks(model, hooks, require_called=False),
        ):
            model(tokens, attention_mask=torch.ones_like(tokens))
    return {name: _infer_width(calls[0], calls[-1], lengths) for name, calls in shapes.items()}


def _infer_width(first: tuple, second: tuple, lengths: tuple[int, int]) -> int | str:
    """Return the row width from a hook's shapes at both `lengths`, or describe the shape."""
    if (first[:2], second[:2]) == ((2, lengths[0]), (2, lengths[1])) and first[2:] == second[2:]:
        return prod(first[2:])
    if (first[0], second[0]) == (2 * lengths[0], 2 * lengths[1]) and len(first) == 2:
        return first[1]  # a flattened batch, as at a router
    return f"has the shape {list(second)} for 2 prompts of {lengths[1]} tokens"
