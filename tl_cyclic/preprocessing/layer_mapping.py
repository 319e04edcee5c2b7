"""Accept a TransformerLens `ActivationCache` as activations, importing torch only for one."""

from collections.abc import Mapping
from typing import Any

lazy from tl_cyclic.activations import from_cache


def is_activation_cache(value: object) -> bool:
    """Return whether `value` is an `ActivationCache`, without importing TransformerLens."""
    return type(value).__name__ == "ActivationCache"


def as_layer_mapping(activations: Any, **cache_options: Any) -> Mapping[int, Any]:
    """Convert a mapping, a cache or one array (as layer 0) to a mapping from layer to rows."""
    if is_activation_cache(activations):
        return from_cache(activations, **cache_options)
    return activations if isinstance(activations, Mapping) else {0: activations}
