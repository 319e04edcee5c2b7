"""Per-token firing signals, and the decomposition of the residual stream by component."""

from .components import (
    HOOKS,
    Component,
    compute_stream_gains,
    describe_component,
    parse_component_name,
)
from .decomposition import decompose_activations, get_rounding_tolerance
from .experts import Experts, has_experts
from .head_attribution import attribute_heads_to_tokens, get_attention_hooks
from .reducers import reduce_activations
from .taps import Features, HookSignal, Neurons, Radius, Signal, Tap
