"""The public namespace for toy models, weight readers and firing signals."""

lazy from tl_cyclic.activations import embeddings, logits, unembeddings
lazy from tl_cyclic.models import toy_model
lazy from tl_cyclic.signals import Features, HookSignal, Radius, Signal, Tap

__all__ = [
    "Features",
    "HookSignal",
    "Radius",
    "Signal",
    "Tap",
    "embeddings",
    "logits",
    "toy_model",
    "unembeddings",
]
__dir__ = __all__.copy
