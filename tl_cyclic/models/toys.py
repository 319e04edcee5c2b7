"""Build and load small models that have no tokenizer, and swap in a checkpoint's weights."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tl_cyclic.errors import InvalidValueError

from .bridge_adapter import BridgeAdapter
from .hooks import check_model, get_logit_count
from .interface import Model
from .native_toys import build_native_model, convert_state_dict
from .registry import get_adapter, get_hook_manager
from .toy_config import Config, resolve_config, select_fields
from .versions import HAS_HOOKED_TRANSFORMER

Weights = Mapping[str, Tensor]
_BIAS_PATTERN = re.compile(r"\.(_?b|_?b_\w+|bias)$")
# The buffers that a model derives from its config.
_BUFFER_PATTERN = re.compile(r"\.(mask|IGNORE|rotary_\w+)$")


def toy_model(config: Mapping[str, Any], weights: Weights | None = None) -> Model:
    """Build a small model with no tokenizer, in the class that the installed TransformerLens has.

    Args:
        config: The fields of a `HookedTransformerConfig`. The model computes the logits of that
            class, in float32 on the CPU. On TransformerLens 4, a field that `boot_native` cannot
            reproduce, such as `parallel_attn_mlp`, raises a ValueError.
        weights: A state dict of either model class. Missing biases are zero. By default the
            weights are random.

    Example:
        >>> sizes = {"n_layers": 1, "d_model": 32, "d_head": 8, "n_ctx": 2, "d_vocab": 13}
        >>> toy = tc.lens.toy_model(sizes | {"act_fn": "relu", "normalization_type": None})
        >>> tc.lens.logits(toy, [[3, 5]]).shape
        torch.Size([1, 13])
    """
    fields = resolve_config(config)
    seed = config.get("seed")
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        build_model = _build_hooked_transformer if HAS_HOOKED_TRANSFORMER else build_native_model
        model = build_model(fields)
    if weights is not None:
        model.load_state_dict(_validate_state_dict(model, weights, "The state dict"))
    return model.eval()


def _build_hooked_transformer(config: Config) -> Model:
    lens = import_module("transformer_lens")
    config_class = lens.HookedTransformerConfig
    return lens.HookedTransformer(config_class(**select_fields(config, config_class), device="cpu"))


def read_toy(weights_path: Path, config_path: Path | None = None) -> Model:
    """Build a toy model from a safetensors file and a JSON config.

    The default config is in the weights' directory: a file with their stem, or else config.json.
    """
    weights = read_weights(weights_path)
    config_path = config_path or _find_config(weights_path)
    try:
        config = json.loads(config_path.read_bytes())
    except ValueError as error:
        raise InvalidValueError(f"{config_path} is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise InvalidValueError(
            f"{config_path} must contain a JSON object, with fields such as n_layers; got a "
            f"{type(config).__name__}."
        )
    return toy_model({"model_name": weights_path.stem} | config, weights)


def _find_config(weights_path: Path) -> Path:
    candidates = (weights_path.with_suffix(".json"), weights_path.parent / "config.json")
    for path in candidates:
        if path.is_file():
            return path
    raise InvalidValueError(f"Neither {candidates[0]} nor {candidates[1]} exists. Pass --config.")


def read_weights(path: Path) -> Weights:
    """Read a state dict from a safetensors file."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InvalidValueError(f"{path} is not a safetensors file: {error}.") from None


@contextmanager
def use_checkpoint(model: Model, checkpoint: Model | Weights, name: str) -> Iterator[Model]:
    """Yield `checkpoint` as a model. `name` identifies it in error messages.

    A state dict is loaded into `model`, whose own weights are restored on exit.
    """
    if not isinstance(checkpoint, Mapping):
        check_model(checkpoint)
        sizes = _get_sizes(checkpoint)
        for field, expected in _get_sizes(model).items():
            if sizes[field] != expected:
                raise _build_shape_error(name, f"expected {field}={expected}; got {sizes[field]}")
        yield checkpoint
        return
    manager = get_hook_manager(model)
    with manager.lock, manager.open_scope():
        weights = _validate_state_dict(model, checkpoint, name)
        # Not `parameters()`: a bridge's unembedding bias is a buffer.
        for weight in model.state_dict().values():
            manager.register_cleanup(partial(weight.data.copy_, weight.data.clone()))
        model.load_state_dict(weights)
        yield model


def _get_sizes(model: Model) -> dict[str, int]:
    names = ("n_layers", "d_model", "n_heads", "d_head", "d_vocab", "attn_only")
    sizes = {name: getattr(model.cfg, name) for name in names}
    return sizes | {
        "d_vocab_out": get_logit_count(model),
        "d_mlp": 0 if model.cfg.attn_only else model.cfg.d_mlp,
    }


def _validate_state_dict(model: Model, weights: Weights, name: str) -> dict[str, Tensor]:
    """Return `weights` as a complete state dict for `model`, or raise on the first mismatch."""
    for key, value in weights.items():
        if not isinstance(value, Tensor):
            raise InvalidValueError(
                f"{name} must contain only tensors; its {key!r} is a {type(value).__name__}."
            )
    expected = model.state_dict()
    weights = {key: tensor for key, tensor in weights.items() if not _BUFFER_PATTERN.search(key)}
    is_bridge = isinstance(get_adapter(model), BridgeAdapter)
    if is_bridge and "embed.W_E" in weights and "embed.W_E" not in expected:
        try:
            weights = convert_state_dict(weights, model.cfg)
        except ValueError as error:
            problem = str(error).removeprefix("convert_tl_checkpoint: ").removesuffix(".")
            raise _build_shape_error(name, problem) from None
    for key, tensor in expected.items():
        if key in weights or _BUFFER_PATTERN.search(key):
            continue
        if not _BIAS_PATTERN.search(key):
            raise _build_shape_error(name, f"{key} is missing")
        weights[key] = torch.zeros_like(tensor)
    for key, tensor in weights.items():
        if key not in expected:
            raise _build_shape_error(name, f"the model has no {key}")
        if tensor.shape != expected[key].shape:
            raise _build_shape_error(
                name, f"{key} must be {list(expected[key].shape)}; got {list(tensor.shape)}"
            )
    return expected | weights


def _build_shape_error(name: str, problem: str) -> InvalidValueError:
    return InvalidValueError(f"{name} does not match the model's shape: {problem}.")
