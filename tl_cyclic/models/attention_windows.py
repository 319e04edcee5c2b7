"""The attention windows of transformers architectures.

A config keeps any key that it is given, so `sliding_window` and `layer_types` count only in the
architectures whose modeling code reads them.
"""

from typing import Any

_WINDOW_BY_LAYER_TYPE = frozenset(
    {
        "cohere2",
        "exaone4",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gpt_oss",
        "olmo3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "smollm3",
    }
)
_WINDOW_IN_ALL_LAYERS = frozenset(
    {"ministral3", "mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"}
)
_SPAN_KEYS = ("sliding_window", "attention_chunk_size")


def get_layer_windows(text_config: Any, layer_count: int) -> list[int | None]:
    """Return each layer's sliding window in tokens, or None where attention is full."""
    window = getattr(text_config, "sliding_window", None)
    if text_config.model_type in _WINDOW_BY_LAYER_TYPE:
        layer_types = text_config.layer_types[:layer_count]
        return [window if name == "sliding_attention" else None for name in layer_types]
    if text_config.model_type in _WINDOW_IN_ALL_LAYERS:
        return [window] * layer_count
    return [None] * layer_count


def get_declared_spans(text_config: Any) -> list[int]:
    """Return the window and chunk sizes in a config, ascending, whether or not they are used."""
    sizes = (getattr(text_config, key, None) for key in _SPAN_KEYS)
    return sorted({size for size in sizes if isinstance(size, int) and size > 0})
