"""Compatibility checks for the installed TransformerLens and transformers."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version

from tl_cyclic.errors import InvalidValueError

_LENS_VERSION = Version(version("transformer-lens"))
_TRANSFORMERS_VERSION = Version(version("transformers"))

# From transformers 5.24 on, the bridge of TransformerLens 3 silently drops its KV cache.
BRIDGE_KEEPS_CACHE = _TRANSFORMERS_VERSION.release < (5, 24)
HAS_HOOKED_TRANSFORMER = _LENS_VERSION.release < (4,)


def check_bridge_version(model: Any) -> None:
    """Raise ValueError if the installed TransformerLens computes this architecture incorrectly."""
    if _LENS_VERSION.release >= (4, 2):
        return
    config = getattr(getattr(model, "original_model", None), "config", None)
    model_type = getattr(getattr(config, "text_config", config), "model_type", "")
    if model_type.startswith("cohere"):
        raise InvalidValueError(
            f"A model of type {model_type!r} needs transformer-lens>=4.2, but {_LENS_VERSION} "
            "is installed. Its bridge applies Cohere's rotary embedding incorrectly, so its "
            "activations differ from those of transformers. Upgrade transformer-lens."
        )
