"""Temporary hooks that read or edit activations during one forward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from tl_cyclic.edits import ActivationMatrix, BoundEdit, EditContext, Site
from tl_cyclic.errors import HookError, InvalidTypeError
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.sites import get_hook_layer, parse_head_indices

from .hook_manager import HookManager
from .interface import Activation, Model, get_hook_points, list_modules
from .registry import get_hook_manager
from .versions import check_bridge_version

HookTarget = str | tuple[nn.Module, int]  # a hook name, or a module and an argument index
HookFunction = Callable[[Activation], Activation | None]
Hook = tuple[HookTarget, HookFunction]


class RowEdit(NamedTuple):
    """An edit, and the tokens that it acts on as indices into the flattened batch."""

    part: BoundEdit
    row_indices: Int[np.ndarray, " row"]
    context: EditContext


class StopForward(Exception):
    """The signal that ends a forward pass once every required activation has been read."""


def stop_forward(activation: Activation) -> None:
    """Raise `StopForward`. Use this as the last hook of a pass."""
    raise StopForward


def get_logit_count(model: Model) -> int:
    """Return the output vocabulary size. A toy model can have input-only tokens, such as "="."""
    output_size = getattr(model.cfg, "d_vocab_out", None) or -1
    return output_size if output_size > 0 else model.cfg.d_vocab


def check_model(model: Model) -> None:
    """Raise unless `model` has TransformerLens's hook API and a supported version of it."""
    if not hasattr(type(model), "hook_dict") and not hasattr(model, "hook_dict"):  # a slow property
        raise InvalidTypeError(
            f"`model` must be a TransformerLens model; got {type(model).__name__}. "
            "Load a TransformerBridge or a HookedTransformer."
        )
    check_bridge_version(model)


def copy_without_hooks(module: nn.Module) -> nn.Module:
    """Return a copy of `module` that shares its weights and runs none of its forward hooks.

    Call the copy to measure a module outside a forward pass. The original is not modified, so
    other threads can keep running it.
    """
    if isinstance(module, HookPoint):
        return HookPoint()
    copy = object.__new__(type(module))
    children = {
        name: None if child is None else copy_without_hooks(child)
        for name, child in module._modules.items()
    }
    vars(copy).update(vars(module), _modules=children, _forward_hooks={}, _forward_pre_hooks={})
    return copy


def flatten_tokens(activation: Tensor) -> ActivationMatrix:
    """Return one row for each token of the batch, with any heads concatenated."""
    return activation.flatten(0, 1).flatten(1) if activation.ndim > 2 else activation


def get_site_columns(model: Model, site: Site, width: int) -> slice | list[int]:
    """Return the columns that belong to `site`, in a hook's rows of `width` columns."""
    heads = parse_head_indices(site)
    if not heads:
        return slice(None)
    head_size = width // model.cfg.n_heads
    if len(heads) == 1:
        return slice(heads[0] * head_size, (heads[0] + 1) * head_size)
    return [head * head_size + offset for head in heads for offset in range(head_size)]


def apply_row_edits(
    model: Model, edits: Sequence[RowEdit], activation: Activation
) -> Activation | None:
    """Apply `edits` in order to a copy of `activation`. Return None if none changes it."""
    rows = flatten_tokens(activation).clone()
    all_indices = DeviceCachedArray(np.hstack([edit.row_indices for edit in edits])).to(rows.device)
    edit_indices = all_indices.split([len(edit.row_indices) for edit in edits])
    is_changed = False
    for edit, indices in zip(edits, edit_indices, strict=True):
        columns = get_site_columns(model, edit.part.site, rows.shape[1])
        cells = (indices if isinstance(columns, slice) else indices[:, None], columns)
        edited = edit.part.apply(rows[cells], edit.context)
        if edited is not None:
            rows[cells] = edited
            is_changed = True
    return rows.reshape(activation.shape) if is_changed else None


def build_edit_hooks(model: Model, edits: Iterable[tuple[str, RowEdit]]) -> list[Hook]:
    """Return one hook for each hook name in `edits`, which applies its edits in order."""
    edits_by_name = defaultdict(list)
    for name, edit in edits:
        edits_by_name[name].append(edit)
    return [(name, partial(apply_row_edits, model, group)) for name, group in edits_by_name.items()]


@contextmanager
def eval_mode(model: Model) -> Iterator[HookManager]:
    """Lock `model`, and disable dropout and compilation, which each new hook would trigger."""
    manager = get_hook_manager(model)
    with manager.lock, manager.open_scope():
        manager.disable_training(list_modules(model))
        manager.disable_compilation()
        _disable_attention_outputs(model, manager)
        yield manager


def _disable_attention_outputs(model: Model, manager: HookManager) -> None:
    """Stop transformers from keeping every layer's attention pattern, for the current scope."""
    config: Any = getattr(getattr(model, "original_model", None), "config", None)
    if not hasattr(config, "get_text_config"):
        return
    for fields in (vars(config), vars(config.get_text_config())):
        if fields.get("_output_attentions"):
            manager.register_cleanup(partial(fields.update, _output_attentions=True))
            fields["_output_attentions"] = False


@contextmanager
def register_hooks(
    model: Model, hooks: Sequence[Hook], require_called: bool = True
) -> Iterator[HookManager]:
    """Add `hooks` after the model's own for this `with` block, and suppress `StopForward`.

    Raises:
        HookError: If `require_called` and one of `hooks` did not run, unless it is an edit that
            the pass may have stopped before.
    """
    uncalled_targets = {target for target, _ in hooks} if require_called else set()

    def wrap_hook(target: HookTarget, function: HookFunction) -> Callable:
        def lens_hook(activation: Activation, hook: HookPoint | None) -> Activation | None:
            uncalled_targets.discard(target)
            if function is stop_forward:
                uncalled_targets.difference_update(_find_later_edits(hooks, target))
            return function(activation)

        return lens_hook

    manager = get_hook_manager(model)
    try:
        with manager.lock, manager.open_scope():
            hook_points = get_hook_points(model) if hooks else {}
            for target, function in hooks:
                hook = wrap_hook(target, function)
                if isinstance(target, str):
                    manager.add_lens_hook(hook_points[target], hook)
                else:
                    module, index = target
                    manager.add_forward_pre_hook(module, partial(_read_argument, hook, index))
            yield manager
    except StopForward:
        pass
    if uncalled_targets:
        raise HookError(f"The model never reached its hook {min(map(str, uncalled_targets)):.80}.")


def _find_later_edits(hooks: Sequence[Hook], target: HookTarget) -> Iterator[HookTarget]:
    """Yield the targets of the edit hooks that are not in a block before that of `target`."""
    for name, function in hooks:
        layer = get_hook_layer(name)
        is_later = layer is None or layer >= (get_hook_layer(target) or 0)
        if is_later and getattr(function, "func", None) is apply_row_edits:
            yield name


def _read_argument(hook: Callable, index: int, module: nn.Module, args: tuple) -> None:
    hook(args[min(index, len(args) - 1)], None)
