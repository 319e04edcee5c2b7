"""Reproduce `HookedTransformer` with a `boot_native` model, for TransformerLens 4.

`boot_native` accepts the fields of `HookedTransformerConfig` and ignores many of them. Each one
that changes the logits is either applied here or rejected. No `forward` is replaced and no hook is
added, so the model still runs in packed batches.
"""

from collections.abc import Mapping
from importlib import import_module
from math import sqrt
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from tl_cyclic.errors import InvalidValueError

from .interface import Model
from .toy_config import Config, select_fields

# The attribute of `cfg` that records the layout of the model's own rotary dimensions.
_ROTATES_HALVES_FIELD = "rotates_halves"
_ACTIVATION_SUBSTITUTES = {
    "gelu_fast": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "relu2": "relu",
}
_NTK_FIELDS = {
    "factor": ("NTK_by_parts_factor", 8.0),
    "low_freq_factor": ("NTK_by_parts_low_freq_factor", 1.0),
    "high_freq_factor": ("NTK_by_parts_high_freq_factor", 4.0),
    "original_max_position_embeddings": ("NTK_original_ctx_len", 8192),
}
# `HookedTransformer` adds or moves norms for these values of `original_architecture`.
_OLMO_ARCHITECTURES = ("OlmoeForCausalLM", "Olmo2ForCausalLM", "Olmo3ForCausalLM")


def build_native_model(config: Config) -> Model:
    """Build a `boot_native` model that computes what `HookedTransformer` does with `config`."""
    lens = import_module("transformer_lens")
    config_class = lens.config.TransformerBridgeConfig
    cfg = config_class(**select_fields(config, config_class), device="cpu")
    _check_supported(config, cfg)
    act_fn = cfg.act_fn
    attn_scale = cfg.attn_scale
    cfg.act_fn = _ACTIVATION_SUBSTITUTES.get(act_fn, act_fn)
    cfg.attn_scale = -1.0  # `boot_native` rejects 1.0
    cfg.final_rms = cfg.final_rms and cfg.normalization_type is not None
    cfg.rotary_base = config.get("rotary_base", cfg.rotary_base)  # the constructor truncates it
    cfg.rope_scaling = _get_rope_scaling(config)
    model = lens.TransformerBridge.boot_native(cfg, device="cpu", model_name=cfg.model_name)
    model.cfg.act_fn = act_fn
    model.cfg.attn_scale = attn_scale
    for layer, block in enumerate(model.blocks):
        _configure_attention(block.attn.original_component, model.cfg, layer)
        if not cfg.attn_only:
            _configure_mlp(block.mlp, model.cfg)
    if cfg.positional_embedding_type == "rotary" and _should_rotate_halves(config):
        _use_half_rotation(model)
    return model


def convert_state_dict(weights: Mapping[str, Tensor], cfg: Any) -> dict[str, Tensor]:
    """Convert a `HookedTransformer` state dict for the `boot_native` model of `cfg`."""
    converter = import_module("transformer_lens.utilities.tl_checkpoint_conversion")
    converted = converter.convert_tl_checkpoint(weights, cfg)
    needs_interleaving = (
        cfg.positional_embedding_type == "rotary"
        and not cfg.rotary_adjacent_pairs
        and not getattr(cfg, _ROTATES_HALVES_FIELD, False)
    )
    for layer in range(cfg.n_layers):
        prefix = f"blocks.{layer}."
        for name in ("attn.q.weight", "attn.q.bias", "attn.k.weight", "attn.k.bias"):
            if needs_interleaving and prefix + name in converted:
                converted[prefix + name] = _interleave_halves(converted[prefix + name], cfg)
        if cfg.gated_mlp:
            _fold_gated_bias(converted, prefix + "mlp.")
        if cfg.act_fn == "solu_ln" and cfg.normalization_type != "LN" and not cfg.attn_only:
            # In `HookedTransformer` this norm then has no parameters.
            converted.setdefault(prefix + "mlp.ln.weight", torch.ones(cfg.d_mlp))
    return converted


def _check_supported(config: Config, cfg: Any) -> None:
    """Reject each field that would change the logits and has no equivalent in `boot_native`."""
    is_rotary = cfg.positional_embedding_type == "rotary"
    has_mlp = not cfg.attn_only
    has_norm = cfg.normalization_type is not None
    has_local_layer = cfg.use_local_attn and "local" in cfg.attn_types[: cfg.n_layers]
    is_extrapolating = (config.get("train_seq_length") or cfg.n_ctx) < cfg.n_ctx
    uses_ntk = is_rotary and cfg.use_NTK_by_parts_rope
    scaling_factor = config.get("rotary_scaling_factor", 1)
    is_unsupported = {
        "parallel_attn_mlp": has_mlp and cfg.parallel_attn_mlp,
        "num_experts": has_mlp and cfg.num_experts,
        "act_fn": has_mlp
        and (cfg.act_fn == "xielu" or (cfg.act_fn == "solu_ln" and cfg.gated_mlp)),
        "use_qk_norm": cfg.use_qk_norm,
        "clip_qkv": config.get("clip_qkv") is not None,
        "use_attention_sinks": config.get("use_attention_sinks"),
        "use_logn_attn": is_extrapolating and config.get("use_logn_attn"),
        "post_embedding_ln": cfg.post_embedding_ln,
        "use_normalization_before_and_after": has_norm and cfg.use_normalization_before_and_after,
        "original_architecture": cfg.original_architecture in _OLMO_ARCHITECTURES,
        "load_in_4bit": cfg.load_in_4bit,
        "positional_embedding_type": (
            cfg.positional_embedding_type not in ("standard", "shortformer", "rotary")
        ),
        "use_yarn_rope": is_rotary and config.get("use_yarn_rope"),
        "use_dynamic_ntk_rope": is_rotary
        and is_extrapolating
        and config.get("use_dynamic_ntk_rope"),
        "NTK_by_parts_factor": uses_ntk and cfg.NTK_by_parts_factor < 1,
        # All layers of a `boot_native` model share one rotary table.
        "rotary_base_local": is_rotary and has_local_layer and config.get("rotary_base_local"),
        "rotary_scaling_factor": (
            is_rotary and scaling_factor != 1 and (scaling_factor < 1 or has_local_layer)
        ),
    }
    fields = [f"{name}={config[name]!r}" for name, value in is_unsupported.items() if value]
    if fields:
        raise InvalidValueError(
            f"TransformerLens 4 cannot build a toy model with {', '.join(fields)}. "
            "Install transformer-lens 3.9, which has HookedTransformer."
        )


def _get_rope_scaling(config: Config) -> dict[str, Any] | None:
    """Return the `rope_scaling` dict that is equivalent to the rotary fields of `config`."""
    if config.get("rope_scaling"):  # a saved `TransformerBridgeConfig`
        return config["rope_scaling"]
    if config.get("use_NTK_by_parts_rope"):
        options = {key: config.get(name, default) for key, (name, default) in _NTK_FIELDS.items()}
        return {"rope_type": "llama3"} | options
    if config.get("rotary_scaling_factor", 1) != 1:
        return {"rope_type": "linear", "factor": config["rotary_scaling_factor"]}
    return None


def _configure_attention(attention: Any, cfg: Any, layer: int) -> None:
    """Set the score scale and the local window of one layer's attention."""
    scale = sqrt(cfg.d_head) if cfg.attn_scale == -1 else cfg.attn_scale
    attention.scale = scale if cfg.use_attn_scale else 1.0
    if cfg.scale_attn_by_inverse_layer_idx:
        attention.scale *= layer + 1
    if cfg.use_local_attn and cfg.attn_types[layer] == "local":
        attention.causal_mask |= torch.ones_like(attention.causal_mask).tril(-cfg.window_size)


def _configure_mlp(mlp: Any, cfg: Any) -> None:
    """Add what `boot_native` lacks: the squared ReLU, and a gated MLP's output bias."""
    if cfg.act_fn == "relu2":
        mlp.original_component.act = _apply_squared_relu
    if cfg.gated_mlp:
        output = mlp.out.original_component
        output.bias = nn.Parameter(output.weight.new_zeros(cfg.d_model))


def _apply_squared_relu(inputs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return inputs.relu().square()


def _should_rotate_halves(config: Config) -> bool:
    """Return whether weights with `boot_native`'s names pair dimension i with i + rotary_dim / 2.

    Weights that `boot_native` trained pair adjacent dimensions, although the default in its config
    says otherwise. So only a `rotary_adjacent_pairs=False` that the user wrote changes the layout,
    and not one in a saved `TransformerBridgeConfig`, which has the key `architecture`.
    """
    if "architecture" in config:
        return bool(config.get(_ROTATES_HALVES_FIELD))
    return not config.get("rotary_adjacent_pairs", True)


def _use_half_rotation(model: Model) -> None:
    """Make the rotary embedding pair dimension i with i + rotary_dim / 2."""
    setattr(model.cfg, _ROTATES_HALVES_FIELD, True)
    rotary = model.original_model.rotary
    rotary.cos_cached = rotary.cos_cached[:, ::2].repeat(1, 2)
    rotary.sin_cached = rotary.sin_cached[:, ::2].repeat(1, 2)
    rotary._rotate_half = _rotate_halves


def _rotate_halves(heads: Float[Tensor, "*batch rotary"]) -> Float[Tensor, "*batch rotary"]:
    first_half, second_half = heads.chunk(2, dim=-1)
    return torch.cat([-second_half, first_half], dim=-1)


def _interleave_halves(
    weight: Float[Tensor, "output ..."], cfg: Any
) -> Float[Tensor, "output ..."]:
    """Make each head's rotary pairs adjacent. Queries and keys keep their dot products."""
    rotary_dim = cfg.rotary_dim or cfg.d_head
    order = torch.arange(cfg.d_head)
    order[:rotary_dim] = rearrange(torch.arange(rotary_dim), "(half pair) -> (pair half)", half=2)
    return weight.unflatten(0, (-1, cfg.d_head))[:, order].flatten(0, 1)


def _fold_gated_bias(weights: dict[str, Tensor], prefix: str) -> None:
    """Fold `b_in` into `b_out`: a gated `HookedTransformer` adds it after the gate's product."""
    input_bias = weights.get(prefix + "in.bias")
    output_weight = weights.get(prefix + "out.weight")
    if input_bias is None or output_weight is None or output_weight.shape[1:] != input_bias.shape:
        return
    offset = output_weight.float() @ weights.pop(prefix + "in.bias").float()
    weights[prefix + "out.bias"] = weights.get(prefix + "out.bias", 0) + offset
