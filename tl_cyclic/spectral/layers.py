"""Resolution of a result's `layer` argument, which may count from the end of the model."""

from tl_cyclic.errors import InvalidValueError


def get_model_depth(activations: object) -> int | None:
    """Return the layer count of the model that `activations` were recorded from, if known."""
    return getattr(getattr(activations, "source", None), "n_layers", None)


def resolve_layer(layer: int, available_layers: list[int], model_depth: int | None) -> int:
    """Return the entry of `available_layers` that `layer` refers to."""
    if layer in available_layers:
        return layer
    message = f"layer must be one of {available_layers}, got {layer}"
    if layer >= 0:
        raise InvalidValueError(f"{message}.")
    if model_depth is None:
        raise InvalidValueError(
            f"{message}. A negative layer needs the model's depth, which is unknown for a result "
            "that was computed from plain arrays or loaded from a file."
        )
    if layer + model_depth not in available_layers:
        raise InvalidValueError(f"{message}, which counts from the end of {model_depth} layers.")
    return layer + model_depth
