"""Let `joblib.Memory`, and so `Pipeline(memory=...)`, cache an encoder without its model.

joblib pickles a step twice: to hash it, and to store it beside its output. In both pickles a digest
replaces the encoder's parameters. When joblib loads a cached step, it has just hashed an encoder
with the same digest, and the parameters are taken from that one.
"""

import inspect
import json
import warnings
from threading import Lock
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from xxhash import xxh3_128_hexdigest

from tl_cyclic.engine import Job
from tl_cyclic.errors import InvalidValueError, TLCyclicWarning

from .request_hashes import hash_model_state

_PICKLING_PACKAGES = ("joblib", "pickle", "tl_cyclic")

_cache_keys: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by encoder, oldest first
_lock = Lock()


def get_cache_key(encoder: Any) -> str | None:
    """Return the digest of `encoder` if joblib is hashing or caching it, and otherwise None.

    Other pickles, such as those for worker processes, must contain the model. Python does not tell
    `__getstate__` which pickler calls it, so that is read from the call stack.
    """
    callers = _list_pickling_callers()
    if "joblib.hashing" in callers:
        cache_key = _compute_cache_key(encoder)
        with _lock:
            _cache_keys.pop(encoder, None)
            _cache_keys[encoder] = cache_key
        return cache_key
    return _cache_keys.get(encoder) if "joblib.memory" in callers else None


def find_parameters(cache_key: str) -> dict[str, Any]:
    """Return the parameters of the encoder that was most recently hashed to `cache_key`."""
    with _lock:
        encoders = [encoder for encoder, key in _cache_keys.items() if key == cache_key]
    if not encoders:
        raise InvalidValueError(
            "A cached ResidualEncoder does not contain its model, and no encoder in this process "
            f"has the cache key {cache_key}. Fit the pipeline with the same `memory` to load it."
        )
    return encoders[-1].get_params()


def _compute_cache_key(encoder: Any) -> str:
    """Hash everything that determines the encoder's output, or else return a unique key."""
    # The prompt is a placeholder: joblib hashes the real texts.
    job = Job.from_prompts(encoder.model, [[0]]).with_recording(encoder.layer, encoder.site)
    model_hash = hash_model_state(job)
    if model_hash is None:
        warnings.warn(
            f"`memory` cannot reuse the activations of {encoder!r}: the model's weights, hooks, "
            "edits or the `site` include code or data that cannot be hashed.",
            TLCyclicWarning,
            stacklevel=2,
        )
        return uuid4().hex
    parameters = encoder.get_params()
    del parameters["model"], parameters["site"]  # `model_hash` covers both
    state = (model_hash, parameters, _describe_tokenizer(job.model.tokenizer))
    return xxh3_128_hexdigest(repr(state).encode())


def _describe_tokenizer(tokenizer: Any) -> tuple | None:
    """Return the rules, special tokens and chat template of `tokenizer`."""
    if tokenizer is None:
        return None
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        del rules["padding"], rules["truncation"]  # each call sets these
    else:
        rules = sorted(tokenizer.get_vocab().items())
    return rules, tokenizer.special_tokens_map, tokenizer.chat_template


def _list_pickling_callers() -> list[str]:
    """Return the module names on the call stack, up to the first that is not part of pickling."""
    callers = []
    frame = inspect.currentframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.partition(".")[0] not in _PICKLING_PACKAGES:
            break
        callers.append(module_name)
        frame = frame.f_back
    return callers
