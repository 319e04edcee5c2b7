"""Record the settings of a call on the result that it returns."""

import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import cache, wraps
from inspect import signature
from io import IOBase
from math import isfinite, prod
from pathlib import PurePath
from typing import Any
lazy from importlib import metadata

import numpy as np
import pandas as pd
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from .provenance import REGISTRY, ModelFingerprint
from .results import Result, create_unknown_settings
from .tasks import MinimalPairs, Task, TokenTable
lazy from .models import get_model_fingerprint

type Settings = dict[str, Any]

_LIBRARIES = ("torch", "transformers", "transformer-lens", "numpy", "scikit-learn")
_PROMPT_PARAMETERS = (
    "task",
    "tasks",
    "tokens",
    "prompts",
    "pairs",
    "texts",
    "documents",
    "words",
    "contexts",
)
_ACTIVATION_PARAMETERS = ("activations", "vectors")
_THRESHOLD_PARAMETERS = (
    "threshold",
    "thresholds",
    "margin",
    "fdr",
    "n_permutations",
    "alpha",
    "min_accuracy",
    "max_change",
)
_MAX_LISTED_ITEMS = 100  # a longer argument is recorded as its type and size


def attach_settings[**P, R: Result](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, outermost, so that its result has the call's `settings`.

    The thresholds are the result class's `default_thresholds`, updated with the fields of each
    dataclass argument whose class name ends in "Config" or "Thresholds". A nested result that has
    no settings gets those of the call, and its thresholds are listed under its field's name.
    """
    function_signature = signature(function)
    prompt_parameters = [p for p in _PROMPT_PARAMETERS if p in function_signature.parameters]

    @wraps(function)
    def run_with_settings(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            call = function_signature.bind(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)  # raises the error that names the function
        consumed_items: dict[str, list] = {}
        for name in prompt_parameters:
            value = call.arguments.get(name)
            if isinstance(value, Iterator) and not isinstance(value, IOBase):
                call.arguments[name] = _record_items(value, consumed_items.setdefault(name, []))
        result = function(*call.args, **call.kwargs)
        call.apply_defaults()
        settings = _build_settings(function.__name__, call.arguments | consumed_items, result)
        _assign_settings(result, settings)
        return result

    return run_with_settings


def describe_fingerprint(fingerprint: ModelFingerprint, dtype: object = None) -> Settings:
    """Return the value of `settings["model"]`. A fingerprint does not store the dtype."""
    return {
        "name": fingerprint.model,
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "n_layers": int(fingerprint.n_layers),
        "d_model": int(fingerprint.d_model),
        "center_writing_weights": fingerprint.centred,
        "fold_ln": fingerprint.folded,
        "default_prepend_bos": fingerprint.adds_bos,
    }


def _record_items(iterator: Iterator, consumed_items: list) -> Iterator:
    """Yield the items of `iterator` on demand, and append each to `consumed_items`."""
    for item in iterator:
        consumed_items.append(item)
        yield item


def _build_settings(function_name: str, arguments: dict[str, Any], result: Result) -> Settings:
    """Return the settings of a call, without the default thresholds of its result."""
    settings = create_unknown_settings() | _find_provenance(arguments)
    if _is_model(arguments.get("model")):
        settings["model"] = _describe_model(arguments.pop("model"), result)
    prompts = [arguments[name] for name in _PROMPT_PARAMETERS if arguments.get(name) is not None]
    if not prompts and settings["prompts"] is None:  # the function builds its own tasks
        tasks = (vars(nested).get("task") for _, nested in _iter_nested_results(result))
        prompts = [task for task in tasks if isinstance(task, Task)]
    settings["prompts"] = _digest_prompts(*prompts) or settings["prompts"]
    settings |= {
        "function": function_name,
        "seed": _to_plain(arguments.pop("seed", None)),
        "thresholds": {},
        "versions": _get_versions(),
        "arguments": {},
    }
    for name, value in arguments.items():
        if _is_config(value):
            settings["thresholds"] |= _to_plain(value)
        elif name in _THRESHOLD_PARAMETERS and value is not None:
            settings["thresholds"][name] = _to_plain(value)
        elif name not in _ACTIVATION_PARAMETERS:
            settings["arguments"][name] = _to_plain(value)
    return settings


def _assign_settings(result: Result, settings: Settings) -> None:
    """Give `result`, and each result in it that has no settings, a copy of `settings`."""
    thresholds = _to_plain(result.default_thresholds) | settings["thresholds"]
    for name, nested in _iter_nested_results(result):
        if nested.settings == create_unknown_settings():
            prompts = _digest_prompts(vars(nested).get("task")) or settings["prompts"]
            _assign_settings(nested, settings | {"prompts": prompts})
        nested_thresholds = nested.settings["thresholds"]
        if nested_thresholds and nested_thresholds != settings["thresholds"]:
            thresholds.setdefault(name, nested_thresholds)
    vars(result)["settings"] = deepcopy(settings | {"thresholds": thresholds})


def _iter_nested_results(result: Result) -> Iterator[tuple[str, Result]]:
    """Yield each result that is a field of `result`, or an item of one, with the field's name."""
    for name, value in vars(result).items():
        items = value.values() if isinstance(value, dict) else [value]
        for item in value if isinstance(value, list | tuple) else items:
            if isinstance(item, Result):
                yield name, item


def _find_provenance(arguments: dict[str, Any]) -> Settings:
    """Return the model and the prompts of the activations or result in `arguments`, if known."""
    for name, value in arguments.items():
        if isinstance(value, Result):
            return {key: value.settings[key] for key in ("model", "prompts")}
        if name not in _ACTIVATION_PARAMETERS:
            continue
        if isinstance(getattr(value, "source", None), ModelFingerprint):
            return _describe_recording(value.source, getattr(value, "prompt_keys", None))
        rows: Any = next(iter(value.values()), None) if isinstance(value, dict) else value
        is_array = isinstance(rows, np.ndarray) and rows.dtype.kind == "f"
        if (is_array or hasattr(rows, "detach")) and rows.ndim == 2:
            matches = [match for match in REGISTRY.find_matches(rows) if match.row_mask.all()]
            if matches:
                match = max(reversed(matches), key=lambda match: match.is_whole_entry)
                return _describe_recording(match.location.source, match.prompts)
    return {}


def _describe_recording(fingerprint: ModelFingerprint, prompt_keys: np.ndarray | None) -> Settings:
    """Return the model and the prompts' digest. Column 1 of `prompt_keys` hashes the text."""
    digest = None
    if prompt_keys is not None:
        digest = _digest_hashes(prompt_keys[:, min(1, prompt_keys.shape[1] - 1)])
    return {"model": describe_fingerprint(fingerprint), "prompts": digest}


def _describe_model(model: Any, result: Result | None = None) -> Settings:
    fingerprint = getattr(result, "source", None)
    if not isinstance(fingerprint, ModelFingerprint):
        fingerprint = get_model_fingerprint(model)
    return describe_fingerprint(fingerprint, model.cfg.dtype) | {"name": model.cfg.model_name}


def _is_model(value: object) -> bool:
    return hasattr(getattr(value, "cfg", None), "n_layers")


def _is_config(value: object) -> bool:
    return is_dataclass(value) and type(value).__name__.endswith(("Config", "Thresholds"))


def _digest_prompts(*collections: Any) -> str | None:
    """Return a digest of the prompts, in order, or None if a collection cannot be read again."""
    hashes: list[int] = []
    for collection in collections:
        prompts = _list_prompts(collection)
        if prompts is None:
            return None
        hashes += (xxh3_64_intdigest(repr(prompt).encode()) for prompt in prompts)
    return _digest_hashes(hashes) if hashes else None


def _digest_hashes(hashes: Sequence[int] | np.ndarray) -> str:
    return xxh3_64_hexdigest(np.asarray(hashes, dtype="<u8").tobytes())


def _list_prompts(value: Any) -> list | None:
    """Return the prompts of `value` as objects whose `repr` is complete and reproducible."""
    if isinstance(value, Task):
        return value.table["prompt"].tolist()
    if isinstance(value, MinimalPairs):
        return value.table[["original", "transformed"]].to_numpy().ravel().tolist()
    if isinstance(value, TokenTable):
        arrays = (value.corpus.token_ids, value.corpus.lengths, *value.locate_rows())
        return [_digest_hashes(array) for array in arrays]
    if isinstance(value, str):
        return [value]
    if isinstance(value, pd.DataFrame):
        return value.to_numpy().tolist()
    if isinstance(value, Mapping):
        return [(key, _list_prompts(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Iterable) and not isinstance(value, Iterator):
        items: Any = (_list_prompts(item) if isinstance(item, Task) else item for item in value)
        return [item.tolist() if hasattr(item, "tolist") else item for item in items]
    return list(value.labels) if hasattr(value, "labels") else None


def _to_plain(value: Any) -> Any:
    """Convert `value` to strict JSON. A large or opaque object becomes a short description."""
    type_name = type(value).__name__
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        is_small = prod(value.shape) <= _MAX_LISTED_ITEMS
        return _to_plain(value.tolist()) if is_small else f"{type_name} {list(value.shape)}"
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else str(value)
    if isinstance(value, PurePath) or type_name in ("dtype", "device", "Fraction"):
        return str(value)
    if _is_config(value):
        return {field.name: _to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Task | TokenTable | MinimalPairs):
        return f"{type_name} [{len(value)}] {_digest_prompts(value)}"
    if isinstance(value, Result):
        return f"{type_name} {value.settings['prompts']}"
    if isinstance(value, list | tuple | range | set | frozenset | dict):
        if len(value) > _MAX_LISTED_ITEMS:
            return f"{type_name} [{len(value)}]"
        if isinstance(value, dict):
            return {str(key): _to_plain(item) for key, item in value.items()}
        items = [_to_plain(item) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return _describe_model(value) if _is_model(value) else type_name


@cache
def _get_versions() -> dict[str, str | None]:
    """Return the installed versions, from package metadata, so that nothing is imported."""
    versions = {"tl_cyclic": sys.modules["tl_cyclic"].__version__}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions | {"python": platform.python_version()}
