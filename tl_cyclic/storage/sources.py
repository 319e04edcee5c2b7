"""Infer the model and layers for a file's header, and restore them on loading."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.provenance import ActivationLocation, ModelFingerprint, Provenance
lazy from tl_cyclic.models import get_model_fingerprint

from .schemas import get_schema

# The attribute in which a loaded object without provenance keeps its file's source and layers.
_HEADER_ATTRIBUTE = "_loaded_with"


def infer_source(
    value: Any, parts: Sequence[Any], source: Any, layer: int | None
) -> tuple[ModelFingerprint | None, list[int]]:
    """Return the fingerprint and layers of `value`.

    Args:
        value: The value to save.
        parts: Every object with a schema inside `value`.
        source, layer: The arguments of `save`, which take precedence over what `parts` record.
    """
    headers = (vars(part)[_HEADER_ATTRIBUTE] for part in parts if _HEADER_ATTRIBUTE in vars(part))
    loaded_fingerprint, loaded_layers = next(headers, (None, list[int]()))
    if source is None:
        fingerprints = (part for part in parts if isinstance(part, ModelFingerprint))
        fingerprint = next(fingerprints, loaded_fingerprint)
        activations = getattr(value, "activations", value)
    else:
        fingerprint = _resolve_fingerprint(source)
        activations = source
    if layer is not None:
        layer = _resolve_layer(layer, fingerprint)
    provenance = getattr(value, "provenance_", None)
    if provenance and fingerprint and source is not None:
        provenance.check([ActivationLocation(fingerprint, layer)], f"This {type(value).__name__}")
    if layer is not None:
        return fingerprint, [layer]
    return fingerprint, _infer_layers(value, parts, activations) or loaded_layers


def _resolve_layer(layer: int, fingerprint: ModelFingerprint | None) -> int:
    """Return the 0-based index of `layer` in the model that `fingerprint` describes."""
    if fingerprint is None:
        if layer < 0:
            raise InvalidValueError(f"A negative `layer` needs `source`; got layer={layer}.")
        return int(layer)
    layer_count = fingerprint.n_layers
    if not -layer_count <= layer < layer_count:
        raise InvalidValueError(
            f"`layer` must be from {-layer_count} to {layer_count - 1}; got layer={layer}."
        )
    return int(layer) % layer_count


def _resolve_fingerprint(source: Any) -> ModelFingerprint:
    """Return the fingerprint of a model, or the one that a recording or result stores."""
    source = getattr(source, "source", source)
    if isinstance(source, ModelFingerprint):
        return source
    if not hasattr(source, "hook_dict"):
        raise InvalidTypeError(
            f"source must be a model or the result of `record`; got a {type(source).__name__}."
        )
    return get_model_fingerprint(source)


def _infer_layers(value: Any, parts: Sequence[Any], activations: Any) -> list[int]:
    """Return the layer of `value`, or else of its edits, its provenance or `activations`."""
    if isinstance(getattr(value, "layer", None), int):
        return [value.layer]
    edit_schema = get_schema("PlacedEdit")  # `isinstance` would import torch.
    layers = [part.layer for part in parts if edit_schema.is_schema_of(type(part))]
    if not layers:
        locations = (part for part in parts if isinstance(part, ActivationLocation))
        layers = [location.layer for location in locations if location.layer is not None]
    if isinstance(activations, Mapping) and hasattr(activations, "source"):
        recorded_layers = list(activations)
        layers = [layer for layer in layers if layer in recorded_layers]
        layers = layers or _find_training_layers(value, activations)
    return list(dict.fromkeys(layers))


def _find_training_layers(value: Any, activations: Mapping) -> list[int]:
    """Return the layers of `activations`, narrowed to those that match an estimator's data."""
    if not hasattr(value, "n_features_in_"):
        return list(activations)
    width = value.n_features_in_
    candidates = [layer for layer in activations if activations[layer].shape[-1] == width]
    if not candidates:
        raise InvalidValueError(f"source has no layer with the estimator's width of {width}.")
    sketch = getattr(value, "fingerprints_", None)
    matches = [
        layer
        for layer in candidates
        if sketch and sketch.match(activations[layer].flatten(0, -2).numpy()).any()
    ]
    return matches or candidates


def attach_source(value: Any, fingerprint: ModelFingerprint, layers: list[int]) -> None:
    """Store a file's source on the loaded `value`. An estimator then rejects other locations."""
    locations = tuple(ActivationLocation(fingerprint, layer) for layer in layers)
    for part in _iter_top_level_objects(value):
        provenance = getattr(part, "provenance_", None)
        if isinstance(provenance, Provenance):
            locations = locations or (ActivationLocation(fingerprint),)
            part.provenance_ = replace(provenance, locations=locations)
        else:
            vars(part)[_HEADER_ATTRIBUTE] = fingerprint, layers


def _iter_top_level_objects(value: Any) -> Iterator[Any]:
    """Yield the tl_cyclic objects in nested lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_top_level_objects(item)
    elif type(value).__module__.startswith("tl_cyclic."):
        yield value
