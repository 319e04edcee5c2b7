"""Detect third-party hooks and modules, which may be invalid on a packed batch."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress
from operator import methodcaller
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

from .hook_manager import is_internal_hook
from .hook_registry import find_tagged_hook, unwrap_lens_hook
from .interface import Model, filter_modules, list_modules

# Hooks from these packages are part of a model's implementation.
TRUSTED_HOOK_PACKAGES = frozenset({"transformer_lens", "transformers"})
# Modules from these treat a batch as the model's own do: offloading, quantization and LoRA.
TRUSTED_MODULE_PACKAGES = TRUSTED_HOOK_PACKAGES | {
    "accelerate",
    "bitsandbytes",
    "compressed_tensors",
    "peft",
    "torch",
    "torchao",
    "transformers_modules",
}
_BRIDGE_SETUP_MODULE = "transformer_lens.model_bridge.component_setup"
_SIGNATURE_TYPES = frozenset({FunctionType, MethodType, partial, float})


def has_third_party_code(model: Model) -> bool:
    """Return whether `model` has a hook, a module or a `forward` from an untrusted package."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    if any(
        not _is_builtin_hook(module, hook)
        for module in filter_modules(model, "_forward_hooks", "_forward_pre_hooks")
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not is_internal_hook(hook) and not find_tagged_hook(module, hook)
    ):
        return True
    classes: set[Any] = set(map(type, list_modules(model)))
    forwards = list({cls.forward for cls in classes})
    forwards += [module.forward for module in filter_modules(model, "forward")]
    return not all(
        TRUSTED_MODULE_PACKAGES.issuperset(_iter_source_packages(forward)) for forward in forwards
    )


def compute_code_signature(model: Model) -> int:
    """Return a hash that changes with the model's code and its scalar settings.

    It covers the configs, and the functions and floats of each module, its class and its file.
    """
    modules = list_modules(model)
    types = list(map(type, modules))
    is_scanned = {cls: not issubclass(cls, HookPoint) for cls in set(types)}
    modules = list(compress(modules, map(is_scanned.get, types)))
    classes = {base for cls in filter(is_scanned.get, is_scanned) for base in cls.__mro__}
    files = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
    namespaces = map(vars, (*modules, *classes, *files, nn.functional))
    values = list(chain.from_iterable(map(methodcaller("values"), namespaces)))
    members = compress(values, map(_SIGNATURE_TYPES.__contains__, map(type, values)))
    configs = (model.cfg, getattr(getattr(model, "original_model", None), "config", model.cfg))
    settings = [
        (name, value)
        for config in configs
        for name, value in vars(config).items()
        if isinstance(value, bool | int | float)
    ]
    return hash(frozenset((*modules, *members, *settings)))


def _is_builtin_hook(module: nn.Module, hook: Callable) -> bool:
    """Return whether `hook` is part of the model, as where OPT's bridge links two hook points."""
    if not isinstance(module, HookPoint):
        return TRUSTED_HOOK_PACKAGES.issuperset(_iter_source_packages(hook))
    namespaces = (getattr(function, "__globals__", {}) for function in unwrap_lens_hook(hook))
    return any(namespace.get("__name__") == _BRIDGE_SETUP_MODULE for namespace in namespaces)


def _iter_source_packages(function: Callable) -> Iterator[str]:
    """Yield the package that defines `function`, and that of each function that it wraps."""
    inner: Any = function
    while isinstance(inner, partial | MethodType):
        inner = inner.func if isinstance(inner, partial) else inner.__func__
    # `__module__` is unreliable, because `functools.wraps` copies it.
    namespace = inner.__globals__ if isinstance(inner, FunctionType) else {}
    yield str(namespace.get("__name__", type(inner).__module__)).partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped:
        yield from _iter_source_packages(wrapped)
