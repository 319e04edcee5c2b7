"""The exceptions and warnings of tl_cyclic.

Each exception also derives from the matching built-in class, so `except ValueError` catches it.
"""


class TLCyclicError(Exception):
    """The base class of every error that tl_cyclic raises deliberately."""


class InvalidValueError(TLCyclicError, ValueError):
    """An argument or a file has a value that violates a constraint."""


class InvalidTypeError(TLCyclicError, TypeError):
    """An argument has an unsupported type."""


class MissingKeyError(TLCyclicError, KeyError):
    """A result does not contain the requested layer or variable."""


class HookError(TLCyclicError, RuntimeError):
    """A hook did not run, or ran outside a forward pass that it can interpret."""


class WriteError(TLCyclicError, OSError):
    """A file or a recording could not be written."""


class ProvenanceError(InvalidValueError):
    """A fitted object is used with another model, hook site or scaling than it was fitted on."""


class ContextLengthError(InvalidValueError):
    """A prompt exceeds the model's context length.

    Attributes:
        index: The index of the prompt.
        problem: The description of its length, without the index.
    """

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"Prompt {self.index} is {self.problem}"


class DecompositionError(InvalidValueError):
    """An activation is not a sum of the model's components."""


class InsufficientPeriodsError(InvalidValueError):
    """The available periods cannot produce the requested edits."""


class NoNeuronsError(InvalidValueError):
    """The selected layers have no dense MLP neurons."""


class TLCyclicWarning(UserWarning):
    """The base class of every warning that tl_cyclic emits."""


class PlainBatchesWarning(TLCyclicWarning):
    """A model runs without prefix caching. The results are the same, and take longer."""
