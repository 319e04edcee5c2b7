"""The adapter of each model and the lock of each tokenizer, cached by weak reference."""

from contextlib import AbstractContextManager
from threading import RLock
from weakref import WeakKeyDictionary

from .adapter import GenericAdapter, ModelAdapter
from .bridge_adapter import BridgeAdapter
from .hook_manager import HookManager
from .hooked_transformer_adapter import HookedTransformerAdapter
from .interface import Model, unwrap_compiled_model
from .native_adapter import NativeAdapter

# The keys are names, because TransformerLens 4 has no HookedTransformer to import.
_ADAPTER_CLASSES: dict[str, type[ModelAdapter]] = {
    "TransformerBridge": BridgeAdapter,
    "HookedTransformer": HookedTransformerAdapter,
}

_adapters: WeakKeyDictionary[Model, ModelAdapter] = WeakKeyDictionary()
_tokenizer_locks: WeakKeyDictionary[object, AbstractContextManager] = WeakKeyDictionary()


def get_adapter(model: Model) -> ModelAdapter:
    """Return the one adapter of `model`, which a `torch.compile` wrapper of it shares."""
    adapter = _adapters.get(model)
    if adapter is None:
        model = unwrap_compiled_model(model)
        # `setdefault` is atomic, so concurrent first calls get the same adapter.
        adapter = _adapters.setdefault(model, _get_adapter_class(model)(model))
    return adapter


def get_hook_manager(model: Model) -> HookManager:
    """Return the hook manager of `model`."""
    return get_adapter(model).hook_manager


def get_tokenizer_lock(tokenizer: object) -> AbstractContextManager:
    """Return the lock of a tokenizer, whose calls modify its padding state.

    Two models can share a tokenizer. To hold a model's lock too, acquire that one first.
    """
    return _tokenizer_locks.setdefault(tokenizer, RLock())


def _get_adapter_class(model: Model) -> type[ModelAdapter]:
    if type(getattr(model, "original_model", None)).__name__ == "NativeModel":
        return NativeAdapter
    for base in type(model).__mro__:
        if base.__name__ in _ADAPTER_CLASSES:
            return _ADAPTER_CLASSES[base.__name__]
    return GenericAdapter
