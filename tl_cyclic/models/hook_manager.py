"""The hook manager, which reverts every temporary change to a model, whatever is raised.

A KeyboardInterrupt can arrive inside the cleanup code itself. Each cleanup is therefore registered
before its change is made, and an enclosing scope runs those that an inner scope left unfinished.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from threading import RLock, get_ident
from typing import Any

import torch
from torch import nn

_HOOK_NAME_PREFIX = "<a hook of tl_cyclic"

Cleanup = Callable[[], object]

# The compiler stance is process-wide, so the last scope to end, on any model, restores it.
_stance_lock = RLock()
_stance_holders: set[object] = set()
_stance_stack = ExitStack()


class HookManager:
    """The lock and the cleanup stack of one model.

    Make changes inside `with manager.lock, manager.open_scope():`. The lock has its own `with`
    item because its `__exit__` is C code, which a KeyboardInterrupt cannot skip.

    Attributes:
        lock: The reentrant lock that serializes tl_cyclic's use of the model across threads.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self._cleanup_stack: list[Cleanup] = []
        self._hooked_modules: dict[str, nn.Module] = {}  # by the name of the hook

    def get_hooked_modules(self) -> set[nn.Module]:
        """Return the modules that have a hook from this manager."""
        return set(self._hooked_modules.values())

    def open_scope(self) -> CleanupScope:
        """Return a context manager that reverts the changes that are made inside it."""
        return CleanupScope(self._cleanup_stack)

    def register_cleanup(self, cleanup: Cleanup) -> None:
        """Call `cleanup` when the innermost scope ends. After an interrupt it can run twice."""
        self._cleanup_stack.append(cleanup)

    def add_forward_hook(self, module: nn.Module, function: Callable) -> None:
        """Add a torch forward hook, for the current thread and scope."""
        module.register_forward_hook(self._wrap_hook(module, function))

    def add_forward_pre_hook(
        self, module: nn.Module, function: Callable, with_kwargs: bool = False
    ) -> None:
        """Add a torch forward pre-hook, for the current thread and scope."""
        module.register_forward_pre_hook(self._wrap_hook(module, function), with_kwargs=with_kwargs)

    def add_lens_hook(self, hook_point: Any, function: Callable) -> None:
        """Add a TransformerLens hook, for the current thread and scope."""
        # It is permanent, or else another thread's `run_with_hooks` could clear it.
        hook_point.add_hook(self._wrap_hook(hook_point, function), is_permanent=True)

    def disable_training(self, modules: Iterable[nn.Module]) -> None:
        """Put `modules` in evaluation mode for the current scope."""
        training_modules = list(filter(attrgetter("training"), modules))
        self.register_cleanup(partial(_set_training, training_modules, True))
        _set_training(training_modules, False)

    def disable_compilation(self) -> None:
        """Run `torch.compile` code eagerly for the current scope."""
        if "torch._dynamo" not in sys.modules:
            return
        holder = object()
        self.register_cleanup(partial(_release_stance, holder))
        with _stance_lock:
            if not _stance_holders:
                _stance_stack.enter_context(torch.compiler.set_stance("force_eager"))
            _stance_holders.add(holder)

    def _wrap_hook(self, module: nn.Module, function: Callable) -> ThreadLocalHook:
        hook = ThreadLocalHook(function)
        self.register_cleanup(partial(self._hooked_modules.pop, hook.__name__, None))
        self.register_cleanup(partial(_remove_hook, module, hook.__name__))
        self._hooked_modules[hook.__name__] = module
        return hook


class CleanupScope:
    """A `with` block that unwinds a cleanup stack to the depth at which it was entered."""

    def __init__(self, cleanup_stack: list[Cleanup]) -> None:
        self._cleanup_stack = cleanup_stack

    def __enter__(self) -> None:
        self._cleanup_stack.append(self._mark_start)

    def __exit__(self, *exc_info: object) -> None:
        while self._mark_start in self._cleanup_stack:
            self._cleanup_stack[-1]()
            self._cleanup_stack.pop()

    def _mark_start(self) -> None:
        """Do nothing. This bound method is the scope's sentinel on the stack."""


class ThreadLocalHook:
    """A hook that acts only in the thread that created it."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.thread_id = get_ident()
        self.__name__ = f"{_HOOK_NAME_PREFIX} {id(self)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if get_ident() == self.thread_id else None

    def __repr__(self) -> str:
        return self.__name__  # TransformerLens names its wrapper of a hook after this


def is_internal_hook(hook: Callable) -> bool:
    """Return whether a `HookManager` added `hook`."""
    return getattr(hook, "__name__", "").startswith(_HOOK_NAME_PREFIX)


def _remove_hook(module: nn.Module, name: str) -> None:
    """Remove a hook by name, because an interrupt can arrive before its handle is stored."""
    lens_handles = vars(module).get("fwd_hooks")
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        for hook_id, hook in list(hooks.items()):
            if getattr(hook, "__name__", "") != name:
                continue
            module._forward_pre_hooks_with_kwargs.pop(hook_id, None)
            if lens_handles:
                lens_handles[:] = [handle for handle in lens_handles if handle.hook.id != hook_id]
            del hooks[hook_id]


def _set_training(modules: list[nn.Module], is_training: bool) -> None:
    for module in modules:
        vars(module)["training"] = is_training


def _release_stance(holder: object) -> None:
    with _stance_lock:
        _stance_holders.discard(holder)
        if not _stance_holders:
            _stance_stack.close()
