"""Extract activations from a TransformerLens `ActivationCache`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.edits import Position, Site
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import (
    Layers,
    Model,
    flatten_tokens,
    get_embedding_rows,
    get_hook_name,
    get_hook_names,
    get_model_fingerprint,
    postprocess_activations,
)
from tl_cyclic.preprocessing import is_activation_cache
from tl_cyclic.tokenization import (
    check_one_token,
    describe_position,
    resolve_attention_mask,
    resolve_positions,
)

from .container import Activations

_MIN_PAD_SIMILARITY = 1 - 1e-4


def from_cache(
    cache: Any,
    attention_mask: ArrayLike | None = None,
    *,
    layers: Layers = None,
    site: Site = "resid_post",
    position: Position = -1,
) -> Activations:
    """Extract one token of each prompt from a TransformerLens `ActivationCache`.

    `sweep`, `find_order` and a fitted probe accept a cache directly, and call this function.

    Args:
        cache: The cache from `model.run_with_cache`, with its batch dimension.
        attention_mask: The mask of non-padding tokens. By default, padding is detected from the
            cached embeddings, and the mask is required if that is ambiguous.
        layers: The layers to read. Negative ones count from the end, and the result's keys are
            0-based. The default is every layer at which `site` was cached.
        site, position: The hook site, as in `Intervention`. Positions exclude padding.

    Example:
        >>> logits, cache = model.run_with_cache(["Monday", "In early March"])
        >>> tc.from_cache(cache)[4].shape
        torch.Size([2, 768])
    """
    if not is_activation_cache(cache):
        raise InvalidTypeError(
            f"`cache` must be an ActivationCache from `run_with_cache`; got {type(cache).__name__}."
        )
    if not cache.has_batch_dim:
        raise InvalidTypeError("`cache` must have a batch dimension; got has_batch_dim=False.")
    model = cache.model
    tensors_by_hook = _canonicalize_hook_names(cache)
    tensors = _select_layers(tensors_by_hook, get_hook_names(model, layers, site), layers)
    check_one_token(0 if np.ndim(position) else position, "`from_cache`")

    batch_size, token_count = next(iter(tensors.values())).shape[:2]
    token_ids = _infer_pad_token_ids(model, tensors_by_hook)
    prompt_mask = resolve_attention_mask(
        model, (batch_size, token_count), token_ids, attention_mask
    )
    lengths = prompt_mask.sum(axis=1)
    positions = resolve_positions(position, lengths).start_positions
    is_selected = prompt_mask & (prompt_mask.cumsum(axis=1) == positions[:, None] + 1)
    row_indices = np.flatnonzero(is_selected).tolist()
    raw_rows = [flatten_tokens(tensor)[row_indices] for tensor in tensors.values()]
    rows = postprocess_activations(model, raw_rows, site, positions == 0)
    token = describe_position(position, positions == lengths - 1)
    return Activations(
        get_model_fingerprint(model, site), dict(zip(tensors, rows, strict=True)), token
    )


def _canonicalize_hook_names(cache: Any) -> dict[str, Float[Tensor, "..."]]:
    """Key the cached tensors by canonical hook name. A bridge's cache may use any alias."""
    hook_points = cache.model.hook_dict
    return {
        hook_points[name].name: tensor
        for name, tensor in cache.cache_dict.items()
        if name in hook_points
    }


def _select_layers(
    tensors_by_hook: Mapping[str, Tensor], hook_names: Mapping[int, str], layers: Layers
) -> dict[int, Tensor]:
    """Return each layer's tensor. Uncached layers are skipped only if `layers` is None."""
    tensors = {
        layer: tensors_by_hook[name]
        for layer, name in hook_names.items()
        if name in tensors_by_hook
    }
    missing_names = [name for name in hook_names.values() if name not in tensors_by_hook]
    if not tensors or (layers is not None and missing_names):
        raise InvalidValueError(
            f"`cache` does not contain {missing_names[0]}. Cache it, or change `site` or `layers`."
        )
    return tensors


def _infer_pad_token_ids(
    model: Model, tensors_by_hook: Mapping[str, Tensor]
) -> Int[np.ndarray, "batch position"] | None:
    """Return the pad id where the embedding is the pad token's, at any scale, and -1 elsewhere."""
    pad_id = getattr(model.tokenizer, "pad_token_id", None)
    if pad_id is None:
        return None
    embeddings = tensors_by_hook.get(get_hook_name(model, 0, "embed"))
    if embeddings is None:
        return None
    pad_embedding = get_embedding_rows(model, slice(pad_id, pad_id + 1))
    embeddings = embeddings.detach().to("cpu", torch.float32)
    if pad_embedding.any():
        is_pad = torch.cosine_similarity(embeddings, pad_embedding, dim=-1) > _MIN_PAD_SIMILARITY
    else:
        is_pad = ~embeddings.any(-1)
    return np.where(is_pad.numpy(), pad_id, -1)
