"""Validation of a toy model's config, which has the fields of `HookedTransformerConfig`."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from tl_cyclic.errors import InvalidValueError

Config = Mapping[str, Any]
MAX_TOY_WEIGHTS = 2 * 10**9
MAX_TOY_LAYERS = 1_000  # a layer's Python objects take memory whatever its width
_REQUIRED_SIZES = ("n_layers", "d_model", "d_head", "n_ctx", "d_vocab")
_OPTIONAL_SIZES = ("n_heads", "d_mlp", "d_vocab_out", "n_key_value_heads", "rotary_dim")
# A saved config also describes the run. A toy model is built in float32 on the CPU.
_RUNTIME_FIELDS = ("device", "n_devices", "dtype", "seed")


def resolve_config(config: Config) -> dict[str, Any]:
    """Validate `config`, and return it with the default sizes and without the runtime fields."""
    fields = {name: value for name, value in config.items() if name not in _RUNTIME_FIELDS}
    for name in _REQUIRED_SIZES:
        _check_size(name, fields.get(name))
    for name in _OPTIONAL_SIZES:
        if fields.get(name) in (None, -1, 0):  # TransformerLens uses these for "the default"
            fields.pop(name, None)
    fields.setdefault("model_name", "toy model")
    fields.setdefault("n_heads", fields["d_model"] // fields["d_head"])
    fields.setdefault("d_mlp", 4 * fields["d_model"])
    for name in (*_OPTIONAL_SIZES, "num_experts"):
        if fields.get(name) is not None:
            _check_size(name, fields[name])
    if fields["n_layers"] > MAX_TOY_LAYERS:
        raise InvalidValueError(
            f"n_layers must be at most {MAX_TOY_LAYERS:,}; got {fields['n_layers']}."
        )
    element_count = count_elements(fields)
    if element_count > MAX_TOY_WEIGHTS:
        sizes = {name: fields[name] for name in _REQUIRED_SIZES + _OPTIONAL_SIZES if name in fields}
        raise InvalidValueError(
            f"A toy model has at most {MAX_TOY_WEIGHTS:,} weights, including its attention masks "
            f"and rotary tables; got {element_count:,} from {sizes}."
        )
    if not fields.get("attn_only") and not fields.get("act_fn"):
        raise InvalidValueError(
            '`config` must set act_fn, such as "relu", unless it sets attn_only; got '
            f"act_fn={fields.get('act_fn')!r}."
        )
    if fields.get("use_local_attn"):
        _check_local_attention(fields)
    return fields


def select_fields(config: Config, config_class: type) -> dict[str, Any]:
    """Return the fields that `config_class` accepts. Others, such as `lr`, are not the model's."""
    names = {name for base in config_class.__mro__[:-1] for name in signature(base).parameters}
    for name in config:
        if name not in names and name.lower() in names:
            raise InvalidValueError(
                f"`config` has the unknown field {name!r}. Use {name.lower()!r}."
            )
    return {name: value for name, value in config.items() if name in names}


def count_elements(config: Config) -> int:
    """Return an upper bound on the elements of the parameters and buffers, in either class."""
    d_model = config["d_model"]
    d_head = config["d_head"]
    d_mlp = config["d_mlp"]
    n_ctx = config["n_ctx"]
    head_count = config["n_heads"] + config.get("n_key_value_heads", config["n_heads"])
    norm = 2 * d_model
    attention = 2 * (d_model + 1) * d_head * head_count + d_model + n_ctx**2
    if config.get("positional_embedding_type") == "rotary":
        attention += 2 * n_ctx * config.get("rotary_dim", d_head)
    mlp = 0
    if not config.get("attn_only"):
        is_gated = config.get("gated_mlp") or config.get("num_experts")
        expert = (3 if is_gated else 2) * d_model * d_mlp + d_mlp + 2 * d_model
        if config.get("act_fn") == "solu_ln":
            expert += 2 * d_mlp
        mlp = (config.get("num_experts") or 1) * expert
    embeddings = d_model * (config["d_vocab"] + n_ctx)
    unembedding = (d_model + 1) * config.get("d_vocab_out", config["d_vocab"])
    return config["n_layers"] * (attention + mlp + 4 * norm) + embeddings + unembedding + 2 * norm


def _check_size(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise InvalidValueError(f"{name} in `config` must be a positive integer; got {value!r}.")


def _check_local_attention(config: Config) -> None:
    """Raise unless `window_size` and `attn_types` define the attention of every layer."""
    _check_size("window_size", config.get("window_size"))
    attn_types = list(config.get("attn_types") or ())
    if len(attn_types) < config["n_layers"] or not {"local", "global"}.issuperset(attn_types):
        raise InvalidValueError(
            f'With use_local_attn, attn_types must have "local" or "global" for each of the '
            f"{config['n_layers']} layers; got {config.get('attn_types')!r}."
        )
