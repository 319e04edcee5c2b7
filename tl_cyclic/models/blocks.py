"""The layout of each block: the outputs that it adds to the residual stream, and their hooks."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from tl_cyclic.sites import SITES

from .interface import Model, get_hook_points
from .registry import get_adapter

# "attention" is an attention layer with no hook on its heads. A "mixer" is a state-space,
# linear-attention or convolution layer, and "embedding" is a per-layer embedding, as in Gemma 4.
TermKind = Literal["heads", "attention", "mixer", "mlp", "embedding"]

_MIXER_MODULES = ("mixer", "mamba", "linear_attn", "conv")
_EMBEDDING_SITE = "post_per_layer_input_norm.hook_out"
# A Nemotron-H block has one module, which is called `mixer` whatever its type.
_KINDS_BY_BLOCK_TYPE: dict[str, TermKind] = {
    "attention": "attention",
    "full_attention": "attention",
    "mlp": "mlp",
    "moe": "mlp",
}
_MIXER_HOOKS = {
    ("attention", "attn_out"): "mixer.hook_out",
    ("mlp", "mlp_in"): "mixer.hook_in",
    ("mlp", "mlp_out"): "mixer.hook_out",
}
_SHARED_MLP_HOOKS = {"mlp_in": "shared_mlp.hook_in", "neurons": "shared_mlp.out.hook_in"}
_MULTIPLIER_ATTRIBUTES = {"heads": "attn_out_multiplier", "mixer": "ssm_out_multiplier"}

HookPoints = Mapping[str, Any]


class BlockTerm(NamedTuple):
    """An output that a block adds to the residual stream.

    Attributes:
        site: The site of the output. That of "heads" is before `W_O`.
        hook_name: The canonical name of that site's hook.
        scale: The factor that the block applies after the hook, excluding that of "heads".
    """

    layer: int
    kind: TermKind
    site: str
    hook_name: str
    scale: float = 1


class AttentionHooks(NamedTuple):
    """The hooks that determine a layer's head outputs: `z = (pattern @ values) * sigmoid(gate)`.

    Attributes:
        values: The hook of the values, which belongs to an earlier layer if they are shared.
        gate: The hook of the output gate's logits, or None if there is no gate.
        is_head_major: Whether the values are `[batch, head, position, head_width]`.
    """

    pattern: str
    values: str
    gate: str | None
    z: str
    is_head_major: bool


def list_block_terms(model: Model, layers: Iterable[int]) -> list[BlockTerm]:
    """Return the outputs that `layers` add to the residual stream, with each MLP after mixers."""
    hook_points = get_hook_points(model)
    return [term for layer in layers for term in _list_layer_terms(model, hook_points, layer)]


def _list_layer_terms(model: Model, hook_points: HookPoints, layer: int) -> list[BlockTerm]:
    terms = []

    def add_term(kind: TermKind, site: str, scale: float = 1) -> bool:
        name = f"blocks.{layer}.{get_local_hook_name(model, layer, site)}"
        hook_name = find_canonical_hook_name(model, hook_points, name)
        if hook_name:
            terms.append(BlockTerm(layer, kind, site, hook_name, scale))
        return bool(hook_name)

    block = model.blocks[layer]
    if not _get_single_module_kind(block):
        scale = get_residual_multiplier(model, layer, "mixer")
        any(add_term("mixer", f"{name}.hook_out", scale) for name in _MIXER_MODULES)
    # The attn_out of OLMo-Hybrid's recurrent layers is their mixer's output.
    if not add_term("heads", "heads") and not terms:
        add_term("attention", "attn_out")
    if not model.cfg.attn_only and not add_term("mlp", "mlp_out"):
        # Granite 4 sums its experts and its shared MLP inline, so no hook has the total.
        for name in ("moe", "shared_mlp"):
            add_term("mlp", f"{name}.hook_out", get_residual_multiplier(model, layer, "mlp"))
    add_term("embedding", _EMBEDDING_SITE)
    return terms


def get_local_hook_name(model: Model, layer: int, site: str) -> str:
    """Return the hook name of `site` within its block, which some architectures rename."""
    if site in ("attn_out", "mlp_in", "neurons", "mlp_out"):
        block = model.blocks[layer]
        if site in _SHARED_MLP_HOOKS and "shared_mlp" in block._modules:
            return SITES[site] if "moe" in block._modules else _SHARED_MLP_HOOKS[site]
        return _MIXER_HOOKS.get((_get_single_module_kind(block), site), SITES[site])
    return SITES.get(site, site)


def _get_single_module_kind(block: nn.Module) -> str:
    """Return "attention" or "mlp" if that is what the block's `mixer` is, or else ""."""
    if "mixer" not in block._modules:
        return ""
    return _KINDS_BY_BLOCK_TYPE.get(getattr(block, "block_type", ""), "")


def find_canonical_hook_name(model: Model, hook_points: HookPoints, name: str) -> str | None:
    """Return the hook's canonical name, or None. Under an alias, a bridge can call a hook twice."""
    resolved_name = getattr(model, "_resolve_hook_name", str)(name)
    # A spliced SAE replaces its hook point, and later layers receive the SAE's output.
    for candidate in (f"{resolved_name}.hook_sae_output", name, resolved_name):
        if candidate in hook_points:
            return hook_points[candidate].name
    return None


def find_attention_hooks(model: Model, layer: int) -> AttentionHooks | None:
    """Return the hooks of a layer's attention, or None if it lacks any."""
    hook_points = get_hook_points(model)

    def find_hook(hook_layer: int, *names: str) -> str | None:
        candidates = (hook_points.get(f"blocks.{hook_layer}.attn.{name}") for name in names)
        return next((point.name for point in candidates if point is not None), None)

    pattern = find_hook(layer, "hook_pattern")
    z = find_hook(layer, "hook_z")
    if not pattern or not z:
        return None
    values = find_hook(_get_value_layer(model, layer), "v_norm.hook_out", "hook_v")
    if not values:
        return None
    gate = find_hook(layer, "hook_q_gate", "hook_gate")
    return AttentionHooks(pattern, values, gate, z, bool(find_hook(layer, "hook_kv_latent")))


def _get_value_layer(model: Model, layer: int) -> int:
    """Return the layer that computes the values of `layer`. Gemma 4's last layers reuse them."""
    layer_type = getattr(model.blocks[layer].attn, "layer_type", None)
    for source_layer in range(layer, -1, -1):
        attention = getattr(model.blocks[source_layer], "attn", None)
        is_shared = getattr(attention, "is_kv_shared_layer", False)
        if not is_shared and getattr(attention, "layer_type", None) == layer_type:
            return source_layer
    return layer


def get_residual_multiplier(model: Model, layer: int, kind: TermKind) -> float:
    """Return the factor by which a block scales a module's output, as in Granite and Falcon-H1."""
    default = get_adapter(model).get_residual_multiplier()
    return getattr(model.blocks[layer], _MULTIPLIER_ATTRIBUTES.get(kind, ""), default)


def get_stream_multiplier(model: Model, layer: int) -> float:
    """Return the factor by which a block scales the whole stream at its end, as in Gemma 4."""
    return float(getattr(model.blocks[layer], "layer_scalar", 1))


def get_dense_mlp(model: Model, layer: int) -> Any:
    """Return the module that has the site "neurons"."""
    block = model.blocks[layer]
    return block.shared_mlp if "shared_mlp" in block._modules else block.mlp


def find_experts(model: Model, layer: int) -> tuple[Any, nn.Module] | None:
    """Return the module that has a layer's routed experts and the experts, or None if dense."""
    block = model.blocks[layer]
    for parent in (*(getattr(block, name, None) for name in ("mlp", "moe", "mixer")), block):
        experts = getattr(getattr(parent, "original_component", parent), "experts", None)
        if experts is not None:
            return parent, experts
    return None
