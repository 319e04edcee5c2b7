"""The transformers architectures that support prefix caching, and how each of them runs."""

from typing import Any

from .adapter import NONCAUSAL_REASON
from .interface import Model

# Each is tested against plain forward passes. An architecture that derives positions from a token's
# index (ALiBi, convolutions, recurrence) would be silently wrong, so unlisted ones are not packed.
PACKABLE_ARCHITECTURES = frozenset(
    {
        "apertus",
        "cohere",
        "cohere2",
        "deepseek_v2",
        "deepseek_v3",
        "exaone4",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "gemma4",
        "gemma4_text",
        "glm4",
        "glm4_moe",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
        "gpt_oss",
        "gptj",
        "granite",
        "granitemoe",
        "granitemoehybrid",
        "llama",
        "ministral3",
        "mistral",
        "mistral3",
        "mixtral",
        "olmo",
        "olmo2",
        "olmo3",
        "olmoe",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "stablelm",
        "starcoder2",
    }
)
# Some of their layers have a recurrent or convolutional state instead of keys and values.
HYBRID_ARCHITECTURES = frozenset(
    {
        "falcon_h1",
        "lfm2",
        "lfm2_moe",
        "nemotron_h",
        "olmo_hybrid",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_next",
    }
)


def needs_state_cache(model: Model) -> bool:
    """Return whether `model` caches prefixes in transformers' own cache, instead of being packed.

    Granite 4 and Gemma 4 have both kinds of variant: some have Mamba layers, or layers that read
    another layer's keys and values.
    """
    config: Any = getattr(getattr(model, "original_model", None), "config", None)
    model_type = getattr(config, "model_type", None)
    if model_type == "granitemoehybrid":
        return any(name not in ("attention", "full_attention") for name in config.layer_types)
    if model_type in ("gemma4", "gemma4_text"):
        return bool(config.get_text_config().num_kv_shared_layers)
    return model_type in HYBRID_ARCHITECTURES


def get_unpackable_reason(config: Any) -> str:
    """Return why a model with the transformers `config` has no prefix caching, or "" if it has."""
    model_types = [getattr(config, "model_type", None)]
    if hasattr(config, "get_text_config"):  # a multimodal model can wrap any language model
        config = config.get_text_config()
        model_types.append(config.model_type)
    for model_type in model_types:
        if model_type not in PACKABLE_ARCHITECTURES | HYBRID_ARCHITECTURES:
            return f"its architecture, {model_type}, is not among those tested with packed batches"
    if config._attn_implementation not in ("eager", "sdpa"):
        return (
            f"attn_implementation={config._attn_implementation!r} takes no attention mask. "
            "Load the model with 'eager' or 'sdpa'"
        )
    # Gemma 4's value "vision" applies only to image tokens.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        return NONCAUSAL_REASON
    return ""
