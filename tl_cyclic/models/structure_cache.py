"""Read a model's structure once for each call, since a deep bridge has thousands of modules."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any

_results: ContextVar[dict[tuple, Any] | None] = ContextVar("model_structure", default=None)


def assume_fixed_structure[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function that adds or replaces no module, so that `cache_structure` applies."""

    @wraps(function)
    def run_with_cache(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _results.get() is not None:
            return function(*args, **kwargs)
        context = copy_context()  # unlike a reset of the variable, its exit cannot be interrupted
        context.run(_results.set, {})
        return context.run(function, *args, **kwargs)

    return run_with_cache


def cache_structure[Result](function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Decorate a function of a module, so that it runs once inside `assume_fixed_structure`."""

    @wraps(function)
    def get_result(module: Any) -> Result:
        results = _results.get()
        if results is None:
            return function(module)
        if (function, module) not in results:
            results[function, module] = function(module)
        return results[function, module]

    return get_result
