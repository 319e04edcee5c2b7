"""Hash the model state that a job's activations depend on, to decide if stored ones are valid."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib.metadata import version
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from tl_cyclic.engine import Job
from tl_cyclic.models import (
    Model,
    get_hook_manager,
    has_third_party_code,
    list_modules,
    uses_reduced_precision,
)

_DISTRIBUTIONS = ("tl-cyclic", "torch", "transformers", "transformer-lens")
_TRUSTED_PACKAGES = sys.stdlib_module_names | {
    "accelerate",
    "better_abc",
    "einops",
    "huggingface_hub",
    "peft",
    "safetensors",
    "torch",
    "transformer_lens",
    "transformers",
    "typing_extensions",
}
# The bookkeeping of `nn.Module`, and scratch state that TransformerLens and transformers leave
# set after a call. `_is_unset` covers the scratch state that they reset.
_IGNORED_ATTRIBUTES = frozenset(vars(nn.Module())) | {
    "_block_alias_cache",
    "_capture_hook_handles",
    "_capture_hooks_wired",
    "_current_batch_size",
    "_fired_hook_out",
    "_is_torch_compile",
    "_output_capturing_hooks_installed",
    "_pattern",
    "_suppress_next_hook_in",
    "device",
}
_SCALAR_TYPES = (type(None), bool, int, float, str, np.generic, torch.dtype)


class _OpaqueStateError(Exception):
    """A value cannot be hashed by content."""


def hash_model_state(job: Job) -> str | None:
    """Hash every weight, setting and attached edit that the activations of `job` depend on.

    Returns:
        The hash, or None if some state is opaque: a third-party hook or patch, an edit or feature
        space that runs the user's code, or weights that are offloaded or quantized. Equal hashes
        imply equal activations. Unequal hashes imply nothing.
    """
    digest = xxh3_128(repr(_get_library_versions()).encode())
    with get_hook_manager(job.model).lock:
        if has_third_party_code(job.model) or _has_patched_functions(job.model):
            return None
        sites = [spec.site for spec in job.recorded_hooks]
        # A cross-layer transcoder loads its decoder lazily, and only edits depend on it.
        decoders = [getattr(edit.part.site, "_decoder", None) for edit in job.attached_edits or ()]
        state = [job.attached_edits, decoders, sites, uses_reduced_precision(job.model)]
        try:
            for chunk in _serialize_value(state):
                digest.update(chunk)
            for chunk in _serialize_modules(_get_upstream_modules(job)):
                digest.update(chunk)
        except _OpaqueStateError, RecursionError:
            return None
    return digest.hexdigest()


@cache
def _get_library_versions() -> list[str]:
    return [version(name) for name in _DISTRIBUTIONS]


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _has_patched_functions(model: Model) -> bool:
    """Return whether a submodule, its class or its source file holds a third-party function."""
    submodules = list_modules(model)
    classes = {base for cls in set(map(type, submodules)) for base in cls.__mro__}
    files = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
    return any(
        _get_package(value.__globals__.get("__name__", "")) not in _TRUSTED_PACKAGES
        for namespace in (*submodules, *classes, *files, nn.functional)
        for value in vars(namespace).values()
        if type(value) is FunctionType
    )


def _get_upstream_modules(job: Job) -> list[nn.Module]:
    """Return the model's submodules, except those of the blocks after the last recorded one."""
    submodules = list_modules(job.model)
    if not all(spec.hook_name.startswith(f"blocks.{spec.layer}.") for spec in job.recorded_hooks):
        return submodules
    blocks = [set(list_modules(block)) for block in job.model.blocks]
    block_count = job.last_recorded_hook.layer + 1
    unused = set().union(*blocks[block_count:]).difference(*blocks[:block_count])
    return [module for module in submodules if module not in unused]


def _serialize_modules(submodules: list[nn.Module]) -> Iterator[Any]:
    """Yield the class, settings, parameters and buffers of each submodule."""
    visited: dict[int, int] = {}
    for module in submodules:
        settings = _get_settings(module)
        yield repr((type(module), list(module._modules))).encode()
        yield from _serialize_value(settings)
        configs = {name: vars(module).get(name) for name in ("cfg", "config")}
        for name, value in (module._parameters | module._buffers | configs).items():
            if value is None:
                continue
            # Tied weights and the shared config are hashed once.
            is_new = id(value) not in visited
            yield repr((name, visited.setdefault(id(value), len(visited)))).encode()
            if is_new:
                yield from _serialize_value(_get_settings(value) if name in configs else value)


def _get_settings(owner: object) -> dict[str, Any]:
    """Return the attributes of a module or config that are plain data."""
    attributes = owner if isinstance(owner, dict) else vars(owner)
    return {
        name: value
        for name, value in sorted(attributes.items())
        if name not in _IGNORED_ATTRIBUTES
        and _is_plain_data(value)
        and not _is_unset(owner, name, value)
    }


def _is_unset(owner: object, name: str, value: object) -> bool:
    """Return whether a private attribute is None or False, and overrides no class default.

    TransformerLens creates such attributes during a call, as for `generate` or `stop_at_layer`,
    and resets them without deleting them. They must hash as if they were absent.
    """
    is_reset = value is None or value is False
    return is_reset and name.startswith("_") and not getattr(type(owner), name, None)


def _get_uncached_attributes(owner: object) -> dict[str, Any]:
    """Return the attributes of a tl_cyclic object, without those that it computes on first use.

    Those are every `cached_property`, and the `_cache` of `DeviceConstants`.
    """
    return {
        name: value
        for name, value in sorted(vars(owner).items())
        if name != "_cache" and not isinstance(getattr(type(owner), name, None), cached_property)
    }


def _is_plain_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, (*_SCALAR_TYPES, Tensor))


def _serialize_value(value: Any) -> Iterator[Any]:
    """Yield buffers that determine `value`, or raise `_OpaqueStateError`."""
    if isinstance(value, _SCALAR_TYPES):
        yield f"{value!r},".encode()
    elif type(value) in (Tensor, nn.Parameter):
        if value.is_meta or value.is_quantized or value.layout != torch.strided:
            raise _OpaqueStateError
        # In storage order, which avoids copying a transposed weight.
        axes = sorted(range(value.ndim), key=value.stride, reverse=True)
        yield f"{value.dtype}{value.shape}{axes}".encode()
        yield value.detach().permute(axes).contiguous().view(-1).view(torch.uint8).cpu().numpy()
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        if value.dtype.hasobject:
            yield from _serialize_value(value.tolist())
        else:
            yield value.tobytes()
    elif isinstance(value, list | tuple | Mapping):
        yield f"{type(value)}{len(value)}".encode()
        items = value.items() if isinstance(value, Mapping) else value
        for item in items:
            yield from _serialize_value(item)
    elif _get_package(type(value).__module__) == "tl_cyclic" and hasattr(value, "__dict__"):
        yield repr(type(value)).encode()
        yield from _serialize_value(_get_uncached_attributes(value))
    else:
        raise _OpaqueStateError
