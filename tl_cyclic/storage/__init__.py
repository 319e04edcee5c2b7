"""Save and load probes, activations and results as safetensors files."""

from .files import describe, load, save

__all__ = ["describe", "load", "save"]
