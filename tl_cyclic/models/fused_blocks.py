"""Run a bridge's blocks as transformers' own layers, with fused attention and norms.

A bridge wraps each module of a transformers layer in hook points, and recomputes attention eagerly.
A fused block is a shallow copy of the layer without those wrappers. It shares the modules that hold
the weights, so it copies no tensor and does not modify the model.
"""

from collections.abc import Callable, Mapping, Set
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from .interface import Model, filter_modules, list_submodules
from .structure_cache import cache_structure
from .tree_attention import register_fused_attention

_ORIGINAL = "_original_component"  # the child of a bridge's wrapper that is the wrapped module
_MLP_COMPONENTS = ("ln2", "mlp", "ln2_post")
_SPLIT_PROJECTIONS = ("q", "k", "v")

_rms_norm_offsets: dict[Callable, int | None] = {}  # by the `forward` of a norm's class


def copy_module(module: nn.Module, children: Mapping[str, Any], **attributes: Any) -> Any:
    """Return a shallow copy of `module`, with some of its children and attributes replaced."""
    result = object.__new__(type(module))
    modules = {**module._modules, **children}
    vars(result).update(vars(module), **children, **attributes, _modules=modules)
    return result


@cache_structure
def find_patched_modules(model: Model) -> set[nn.Module]:
    """Return the modules with a backward hook, or with their own `forward` as in offloading."""
    return set(filter_modules(model, "forward", "_backward_hooks", "_backward_pre_hooks"))


class BlockVariants:
    """The implementations of one block of a bridge, each built on first use."""

    def __init__(self, block: nn.Module) -> None:
        self._block: Any = block
        children = block._modules
        self._mlp_components = [children[name] for name in _MLP_COMPONENTS if name in children]

    @cached_property
    def bridged(self) -> nn.Module:
        """The bridge's block, with all of its hook points."""
        return _replace_gelu(self._block)

    def get_fused(self, required_modules: Set[nn.Module]) -> nn.Module | None:
        """Return a fused layer that still calls `required_modules`, or None if there is none."""
        inner_modules = required_modules and self._modules & required_modules
        if not inner_modules:
            return self._fused
        return self._fused_with_bridged_mlp if inner_modules <= self._mlp_modules else None

    @cached_property
    def _modules(self) -> set[nn.Module]:
        return set(list_submodules([self._block]))

    @cached_property
    def _mlp_modules(self) -> set[nn.Module]:
        return set(list_submodules(self._mlp_components))

    @cached_property
    def _fused(self) -> nn.Module | None:
        return self._build_layer([])

    @cached_property
    def _fused_with_bridged_mlp(self) -> nn.Module | None:
        return self._build_layer(self._mlp_components)

    def _build_layer(self, bridged_components: list) -> nn.Module | None:
        layer = self._block._modules.get(_ORIGINAL)
        wrapper = self._block._modules.get("attn")
        if layer is None or wrapper not in layer._modules.values() or not _is_thin(self._block):
            return None
        attention = _fuse_attention(wrapper)
        if attention is None:
            return None
        children = {}
        for name, child in layer._modules.items():
            if child in bridged_components:
                children[name] = _replace_gelu(child)
            else:
                children[name] = attention if child is wrapper else _fuse_module(child)
        return copy_module(layer, children)


def _is_thin(wrapper: nn.Module, ignored_names: tuple[str, ...] = ()) -> bool:
    """Return whether `wrapper` holds no weights besides those of the module that it wraps."""
    original: Any = wrapper._modules[_ORIGINAL]
    shared = original._modules.values()
    for name, child in wrapper._modules.items():
        if child is None or child is original or isinstance(child, HookPoint) or child in shared:
            continue
        if name not in ignored_names and child._modules.get(_ORIGINAL, child) not in shared:
            return False
    # TransformerLens 3 keeps a gated MLP's processed weights in plain attributes.
    return not wrapper._parameters and "_processed_W_gate" not in vars(wrapper)


def _fuse_module(module: nn.Module | None) -> nn.Module | None:
    """Return an equivalent of `module` that has no hook points, wherever those can be removed."""
    if module is None:
        return None
    if _ORIGINAL in module._modules:
        return _fuse_module(module._modules[_ORIGINAL]) if _is_thin(module) else module
    if not type(module).__module__.startswith("transformers."):  # such as a quantized or LoRA layer
        return module
    if type(module).__name__.endswith("RMSNorm"):
        return _fuse_rms_norm(module)
    if not module._modules:
        return _replace_gelu(module)
    children = {name: _fuse_module(child) for name, child in module._modules.items()}
    return copy_module(module, children)


def _fuse_attention(wrapper: Any) -> nn.Module | None:
    """Return transformers' attention inside `wrapper`, set to call `compute_fused_attention`."""
    original = wrapper._modules.get(_ORIGINAL)
    joint = wrapper._modules.get("qkv")
    if (
        not type(original).__module__.startswith("transformers.")
        or "ALL_ATTENTION_FUNCTIONS" not in _get_global_names(type(original).forward)
        or not _is_thin(wrapper, ("_rotary_emb", *(() if joint is None else _SPLIT_PROJECTIONS)))
    ):
        return None
    children: dict[str, Any] = {
        name: _fuse_module(child) for name, child in original._modules.items()
    }
    if joint is not None:
        # The bridge uses split copies of a joint projection, which processing or an edit changes.
        (name,) = (name for name, child in original._modules.items() if child is joint)
        projections = [_fuse_module(wrapper._modules[name]) for name in _SPLIT_PROJECTIONS]
        is_interleaved = name == "query_key_value" or not getattr(original, "multi_query", True)
        head_count = original.config.num_attention_heads if is_interleaved else 1
        children[name] = partial(_apply_split_projections, projections, head_count)
    config = object.__new__(type(original.config))
    implementation = register_fused_attention()
    vars(config).update(vars(original.config), _attn_implementation_internal=implementation)
    return copy_module(original, children, config=config)


def _get_global_names(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function.__code__.co_names


def _apply_split_projections(projections: list, head_count: int, hidden: Tensor) -> Tensor:
    """Return the output of a joint projection, whose parts alternate `head_count` times."""
    parts = [projection(hidden).unflatten(-1, (head_count, -1)) for projection in projections]
    return torch.cat(parts, dim=-1).flatten(-2)


def _replace_gelu(module: Any) -> Any:
    """Replace each `NewGELUActivation`, which makes eight passes over memory, with `F.gelu`."""
    if module is None or "forward" in module.__dict__:
        return module
    if type(module).__name__ == "NewGELUActivation":
        return copy_module(module, {}, forward=partial(nn.functional.gelu, approximate="tanh"))
    children = {
        name: _replace_gelu(child)
        for name, child in module._modules.items()
        if name in (_ORIGINAL, "mlp", "act", "activation_fn")
    }
    return module if children.items() <= module._modules.items() else copy_module(module, children)


def _fuse_rms_norm(norm: nn.Module) -> nn.Module:
    """Return a copy of `norm` that calls `F.rms_norm`, or `norm` if it computes something else."""
    weight = norm._parameters.get("weight")
    epsilon = norm.__dict__.get("variance_epsilon", norm.__dict__.get("eps"))
    if weight is None or weight.ndim != 1 or not epsilon:
        return norm
    forward = type(norm).forward
    if forward not in _rms_norm_offsets:
        _rms_norm_offsets[forward] = _measure_weight_offset(norm, len(weight), epsilon)
    offset = _rms_norm_offsets[forward]
    if offset is None:
        return norm
    return copy_module(norm, {}, forward=partial(_apply_rms_norm, norm, offset, epsilon))


def _apply_rms_norm(norm: Any, offset: int, epsilon: float, hidden: Tensor) -> Tensor:
    weight = norm._parameters["weight"]
    if hidden.dtype != weight.dtype:
        return norm.forward(hidden)
    if not offset:
        return nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)
    gain = weight.float() + offset  # in half precision, the sum would round the weight
    return nn.functional.rms_norm(hidden.float(), weight.shape, gain, epsilon).to(hidden.dtype)


@torch.no_grad()
def _measure_weight_offset(norm: nn.Module, width: int, epsilon: float) -> int | None:
    """Return the offset, 0 or 1, for which `norm` is an RMS norm with gain `weight + offset`."""
    weight = torch.linspace(1, 2, width, dtype=torch.float32, device="cpu")
    hidden = weight.square()[None, None] * epsilon**0.5  # at this scale, `epsilon` has an effect
    output = copy_module(norm, {}, _parameters={"weight": weight}).forward(hidden)
    for offset in (0, 1):
        expected = nn.functional.rms_norm(hidden, weight.shape, weight + offset, epsilon)
        if torch.allclose(output, expected):
            return offset
    return None
