"""The routing signal of a mixture of experts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    HookTarget,
    Layers,
    Model,
    find_experts,
    get_adapter,
    merge_layer_arguments,
    resolve_layers,
)
from tl_cyclic.packing import DeviceCachedArray

from .taps import Firings, Signal, Tap, UnitTableBuilder, build_named_units, build_numbered_units


@dataclass(frozen=True)
class Experts(Signal):
    """A signal whose units are experts. One fires when the router sends a token to it.

    Args:
        layer: One layer or several. Negative ones count from the end, and unit names are 0-based.
            The default is every layer that has experts.
        sets: Groups of experts, as an alternative to `layer`. It maps a name to some
            `(layer, expert)` pairs, whose firings are summed as one unit.
        layers: An alternative spelling of `layer`.

    Example:
        >>> from transformer_lens.model_bridge.sources import build_bridge_from_module
        >>> from transformers import MixtralConfig, MixtralForCausalLM
        >>> config = MixtralConfig(
        ...     vocab_size=50257, hidden_size=32, intermediate_size=16, num_hidden_layers=2,
        ...     num_attention_heads=8, num_local_experts=4,
        ... )
        >>> mixtral = build_bridge_from_module(
        ...     MixtralForCausalLM(config), "MixtralForCausalLM", hf_config=config,
        ...     tokenizer=model.tokenizer,
        ... )
        >>> pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
        >>> sorted(set(tc.compare_pairs(mixtral, pairs, tc.Experts(-1)).table["unit"]))
        ['L1E0', 'L1E1', 'L1E2', 'L1E3']
        >>> signal = tc.Experts(sets={"digits": [(0, 3), (1, 2)]})
        >>> print(*tc.compare_pairs(mixtral, pairs, signal).table["unit"].unique())
        digits

    References:
        The digit minimal-pair test comes from a routing study of DeepSeek-V4-Flash.
    """

    layer: Layers = None
    sets: Mapping[str, Iterable[tuple[int, int]]] | None = None
    _: KW_ONLY
    layers: InitVar[Layers] = None

    def __post_init__(self, layers: Layers) -> None:
        object.__setattr__(self, "layer", merge_layer_arguments(self.layer, layers))

    def taps(self, model: Model) -> list[Tap]:
        if self.sets is not None:
            return self._build_set_taps(model, self.sets)
        layers = resolve_layers(model, self.layer)
        if self.layer is None:  # some models begin with dense layers
            layers = [layer for layer in layers if find_experts(model, layer)] or layers
        taps = []
        for layer in layers:
            router = _get_router(model, layer)
            build_units = partial(build_numbered_units, "E", layer)
            taps.append(_build_tap(router, np.eye(router.expert_count), build_units))
        return taps

    def _build_set_taps(
        self, model: Model, sets: Mapping[str, Iterable[tuple[int, int]]]
    ) -> list[Tap]:
        """Return a tap for each layer in `sets`. They share their units, so they are summed."""
        if self.layer is not None:
            raise InvalidValueError(f"Pass `layer` or `sets`, not both; got layer={self.layer!r}.")
        members_by_layer = defaultdict(list)
        for set_index, members in enumerate(sets.values()):
            for layer, expert in members:
                members_by_layer[resolve_layers(model, layer)[0]].append((expert, set_index))
        if not members_by_layer:
            raise InvalidValueError(f"`sets` must have a (layer, expert) pair; got {sets!r:.60}.")
        build_units = partial(build_named_units, list(sets))
        taps = []
        for layer, members in members_by_layer.items():
            router = _get_router(model, layer)
            expert_count = router.expert_count
            expert_indices, set_indices = np.transpose(members)
            if expert_indices.min() < 0 or expert_indices.max() >= expert_count:
                raise InvalidValueError(
                    f"Layer {layer} has experts 0 to {expert_count - 1}; got "
                    f"{expert_indices.tolist()} in `sets`."
                )
            membership = np.zeros((expert_count, len(sets)))
            membership[expert_indices, set_indices] = 1
            taps.append(_build_tap(router, membership, build_units))
        return taps


class _Router(NamedTuple):
    """The hook target that has a layer's selected expert indices or, with `top_k`, their logits."""

    hook: HookTarget
    expert_count: int
    top_k: int | None = None


def _build_tap(
    router: _Router, membership: Float[np.ndarray, "expert unit"], build_units: UnitTableBuilder
) -> Tap:
    count_firings = partial(
        _count_selected, DeviceCachedArray(membership.astype(np.float32)), router.top_k
    )
    return Tap(router.hook, count_firings, build_units, is_tokenwise=True)


def _count_selected(
    membership: DeviceCachedArray, top_k: int | None, routing: Shaped[Tensor, "*token column"]
) -> Firings:
    """Count, for each token, the selected experts that belong to each unit."""
    expert_indices = routing if top_k is None else routing.topk(top_k).indices
    if expert_indices.is_floating_point():
        raise InvalidValueError(
            "`Experts` requires the indices of the selected experts, but this model's router "
            f"passes weights of dtype {expert_indices.dtype}."
        )
    return membership.to(expert_indices.device)[expert_indices.flatten(0, -2)].sum(dim=1)


def has_experts(model: Model) -> bool:
    """Return whether any layer of `model` is a mixture of experts."""
    return any(find_experts(model, layer) for layer in range(model.cfg.n_layers))


def _get_router(model: Model, layer: int) -> _Router:
    modules = find_experts(model, layer)
    if modules is None:
        raise InvalidValueError(f"Layer {layer} is dense: it has no experts. Use `Neurons`.")
    parent, experts = modules
    if type(getattr(parent, "original_component", None)).__name__ == "Llama4TextMoe":
        # Every expert receives every token, with a weight of zero unless it is in the top k.
        return _Router(parent.hook_router_scores.name, parent.num_experts, parent.top_k)
    return _Router(*get_adapter(model).get_router_target(layer, experts))
