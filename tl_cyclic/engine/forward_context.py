"""Pass the `ForwardContext` of an engine batch to the hooks that are attached to a model."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from tl_cyclic.models import Model
from tl_cyclic.tokenization import ForwardContext

_contexts_by_model_id: ContextVar[dict[int, ForwardContext]] = ContextVar("forward_context")


def set_forward_context(model: Model, context: ForwardContext) -> AbstractContextManager:
    """Make `context` the forward context of `model` in this `with` block."""
    return _contexts_by_model_id.set({id(model): context})


def get_forward_context(model: Model) -> ForwardContext | None:
    """Return the context of the engine's current pass on `model`, or None outside one."""
    return _contexts_by_model_id.get({}).get(id(model))
