"""Map layers and sites to the hook points of a model."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_cyclic.edits import (
    ActivationMatrix,
    BoundEdit,
    FeatureSpace,
    Site,
    disable_autocast,
    get_input_site,
    get_site_layer,
    normalize_site,
    upcast_to_float32,
)
from tl_cyclic.errors import InvalidTypeError, InvalidValueError, NoNeuronsError
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.sites import SITES, parse_head_indices

from .blocks import find_canonical_hook_name, get_local_hook_name
from .hooks import get_site_columns
from .interface import Model, get_hook_points, get_input_device
from .registry import get_adapter
from .shapes import get_hook_widths
from .weights import detect_weight_processing

# These follow a LayerNorm, which centers its input, so `center_writing_weights` has no effect.
_CENTERING_INVARIANT_SITES = ("mlp_norm", "mlp_in", "neurons", "heads")

Layers = Iterable[int] | int | None


def merge_layer_arguments(layer: Layers, layers: Layers) -> Layers:
    """Return whichever of the keywords `layer` and `layers` is set, or None if neither is."""
    if layer is not None and layers is not None:
        raise InvalidValueError(
            f"Pass `layer` or `layers`, not both; got layer={layer!r} and layers={layers!r}."
        )
    return layers if layer is None else layer


def resolve_layers(model: Model, layers: Layers) -> list[int]:
    """Return `layers` as distinct 0-based indices. None is all; negatives count from the end."""
    layer_count = model.cfg.n_layers
    if layers is None:
        return list(range(layer_count))
    requested = to_numpy(layers)
    resolved: dict[int, None] = {}
    is_collection = np.iterable(requested) and not isinstance(requested, str)
    for layer in requested if is_collection else [requested]:
        if not isinstance(layer, Integral) or isinstance(layer, bool):
            raise InvalidTypeError(
                f"A layer must be an int; got the {type(layer).__name__} {layer!r}."
            )
        if not -layer_count <= int(layer) < layer_count:
            raise _build_layer_error(model, layer)
        resolved[int(layer) % layer_count] = None
    if not resolved:
        raise InvalidValueError(f"`layers` must not be empty; got no layers in {layers!r:.60}.")
    return list(resolved)


def get_hook_name(model: Model, layer: int, site: Site) -> str:
    """Return the TransformerLens hook name for `site` at `layer`, which must be 0-based."""
    if isinstance(layer, Integral) and layer < 0:
        raise _build_layer_error(model, layer)
    (name,) = get_hook_names(model, [layer], site).values()
    return name


def get_hook_names(model: Model, layers: Layers, site: Site) -> dict[int, str]:
    """Return the hook names of `site` by 0-based layer. None is every layer that has the site."""
    hook_points = get_hook_points(model)
    input_site = get_input_site(site)
    if layers is None:
        layers = get_site_layer(site)
    if layers is None and _is_outside_blocks(hook_points, input_site):
        layers = 0 if "pos_embed" in input_site else model.cfg.n_layers - 1
    names = {}
    resolved_layers = resolve_layers(model, layers)
    for layer in resolved_layers:
        _check_site(model, layer, site)
        name = _get_full_hook_name(model, hook_points, layer, input_site)
        canonical_name = find_canonical_hook_name(model, hook_points, name)
        if canonical_name:
            names[layer] = canonical_name
        elif layers is not None or (not names and layer == resolved_layers[-1]):
            raise _build_missing_hook_error(layer, input_site, name)
    if input_site not in SITES:
        get_hook_widths(model, names.values())  # raises unless each has a row per token
    return names


def get_edit_hook_name(model: Model, part: BoundEdit) -> str:
    """Return the hook name of `part`, or raise if its site cannot be edited."""
    if get_input_site(part.site).startswith("unembed"):
        raise InvalidValueError(
            f"site={part.site!r}: the unembedding cannot be edited. Edit ln_final.hook_normalized."
        )
    if normalize_site(part.site) == "resid_mid" and not get_adapter(model).supports_resid_mid_edits:
        raise InvalidValueError(
            "On a TransformerBridge an edit of resid_mid reaches the MLP but not the residual "
            "stream. Edit attn_out or resid_post."
        )
    return get_hook_name(model, part.layer, part.site)


def get_block_input_hook_name(model: Model, layer: int) -> str:
    """Return the hook of the residual stream entering `layer`, which may equal `n_layers`."""
    if layer == 0:
        return get_hook_name(model, 0, "resid_pre")
    return get_hook_name(model, layer - 1, "resid_post")


def get_first_affected_layer(layer: int, site: Site) -> int:
    """Return the first block whose output an edit at `site` can change; -1 for the embeddings."""
    input_site = get_input_site(site)
    if input_site == "embed":
        return -1
    return layer + 1 if input_site == "resid_post" else layer


def get_upstream_mlp_layers(layer: int, site: Site) -> range:
    """Return the layers whose MLP outputs are additive terms of the activation."""
    name = normalize_site(site)
    if name in ("resid_pre", "resid_mid", "resid_post"):
        return range(get_first_affected_layer(layer, name))
    return range(layer, layer + 1 if name == "mlp_out" else layer)


def get_site_width(model: Model, layer: int, site: Site) -> int:
    """Return the number of columns in the activations, or the features, of `site`."""
    if isinstance(site, FeatureSpace):
        return site.encode(torch.ones(1, site.width, device=get_input_device(model))).shape[-1]
    input_site = get_input_site(site)
    if input_site == "neurons" and hasattr(model.blocks[layer], "mlp"):
        return get_adapter(model).get_neuron_count(layer)
    if input_site in SITES and input_site not in ("heads", "neurons"):
        return model.cfg.d_model
    (width,) = get_hook_widths(model, [get_hook_name(model, layer, site)])
    heads = parse_head_indices(site)
    return width * len(heads) // model.cfg.n_heads if heads else width


@torch.no_grad()
def postprocess_activations(
    model: Model,
    activations: Sequence[ActivationMatrix],
    site: Site,
    is_first_token: Bool[np.ndarray, " row"],
) -> Sequence[Float[Tensor, "row unit"]]:
    """Return each layer's columns or features of `site` in float32, with one copy to the CPU."""
    activations = [rows[:, get_site_columns(model, site, rows.shape[1])] for rows in activations]
    if isinstance(site, FeatureSpace):
        with disable_autocast(activations[0]):
            activations = [
                site.features(upcast_to_float32(rows), is_first_token) for rows in activations
            ]
    if any(not rows.is_cpu for rows in activations):
        stacked = torch.hstack([rows.to(activations[0].device) for rows in activations]).cpu()
        activations = stacked.split([rows.shape[1] for rows in activations], dim=1)
    return [rows.detach().float() for rows in activations]


def _build_layer_error(model: Model, layer: object) -> InvalidValueError:
    return InvalidValueError(
        f"There is no layer {layer}: the model has layers 0 to {model.cfg.n_layers - 1}."
    )


def _get_full_hook_name(model: Model, hook_points: Mapping[str, Any], layer: int, site: str) -> str:
    name = get_local_hook_name(model, layer, site)
    return name if _is_outside_blocks(hook_points, site) else f"blocks.{layer}.{name}"


def _build_missing_hook_error(layer: int, site: str, name: str) -> InvalidValueError:
    message = f"This model has no {site} at layer {layer}: there is no hook {name}."
    if site not in SITES:
        message += f" A site is a FeatureSpace or one of {list(SITES)}, or the name of a hook."
    return NoNeuronsError(message) if site == "neurons" else InvalidValueError(message)


def _is_outside_blocks(hook_points: Mapping[str, Any], site: str) -> bool:
    return site == "embed" or (site in hook_points and f"blocks.0.{site}" not in hook_points)


def _is_mixture_of_experts(model: Model, layer: int) -> bool:
    block = model.blocks[layer]
    mlp = block._modules.get("moe", getattr(block, "mlp", None))
    return "MoE" in type(mlp).__name__ and not getattr(mlp, "bound_dense", False)


def _check_site(model: Model, layer: int, site: Site) -> None:
    """Raise if the architecture of `model` has no `site` at `layer`."""
    if isinstance(site, FeatureSpace):
        _check_feature_space(model, layer, site)
    site_layer = get_site_layer(site)
    if site_layer not in (None, layer):
        raise InvalidValueError(f"site={site!r} is at layer {site_layer}, not at layer {layer}.")
    heads = parse_head_indices(site)
    if heads and max(heads) >= model.cfg.n_heads:
        raise InvalidValueError(
            f"There is no head {max(heads)}: a layer has heads 0 to {model.cfg.n_heads - 1}."
        )
    input_site = get_input_site(site)
    if input_site == "neurons" and _is_mixture_of_experts(model, layer):
        raise NoNeuronsError(f"Layer {layer} is a mixture of experts, so it has no site 'neurons'.")
    if input_site == "mlp_norm" and get_adapter(model).has_norm_after_mlp():
        raise InvalidValueError("This model has no mlp_norm: its norm comes after the MLP.")


def _check_feature_space(model: Model, layer: int, space: FeatureSpace) -> None:
    """Raise if `space` was made for another layer, width, depth or weight processing."""
    if layer != space.layer:
        raise InvalidValueError(f"{space} reads layer {space.layer}, not layer {layer}.")
    get_hook_name(model, layer, space.reads)
    width = get_site_width(model, layer, space.reads)
    if space.width != width:
        raise InvalidValueError(
            f"{space} was made for activations of width {space.width}, but this model's have "
            f"width {width}."
        )
    layer_count = layer + space.n_written
    if space.n_written > 1 and layer_count != model.cfg.n_layers:
        raise InvalidValueError(
            f"{space} was made for {layer_count} layers, not {model.cfg.n_layers}."
        )
    has_layer_norm = str(model.cfg.normalization_type).startswith("LN")
    affects_site = {
        "center_writing_weights": has_layer_norm and space.reads not in _CENTERING_INVARIANT_SITES,
        "fold_ln": space.reads == "mlp_in",
    }
    for option, expected, actual in zip(
        affects_site, space.processing, detect_weight_processing(model), strict=True
    ):
        if affects_site[option] and expected != actual:
            raise InvalidValueError(
                f"{space} was made for other weight processing: {option}={expected}, but this "
                f"model has {option}={actual}. Load the model to match, with or without "
                "`enable_compatibility_mode()` on a bridge, or `from_pretrained_no_processing`."
            )
