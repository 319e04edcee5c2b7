"""Find, test and steer the circles inside language models."""

from typing import Any
lazy from pkgutil import resolve_name

# Names load on first use, so fitting a probe imports neither torch nor TransformerLens.
lazy from . import edits, lens, probes, report, storage, studies, tasks
lazy from .edits import FourierEdit, Intervention, ManifoldEdit, Placebo, PromptEdit
lazy from .hooks import Recorder, edit_hooks
lazy from .engine import intervene
lazy from .progress import set_progress_bars
lazy from .activations import ResidualEncoder, compute_loss, from_cache, record
lazy from .signals import Experts, Neurons
lazy from .probes import FourierProbe, RidgeProbe
lazy from .geometry import CurveProbe, CyclicManifold, compare_cycles, compare_manifolds, find_order
lazy from .spectral import helix, power_spectrum, sweep
lazy from .sites import Heads
lazy from .storage import load, save
lazy from .studies.attribution import attribute
lazy from .studies.fourier import steering_matrix, transfer
lazy from .studies.mechanism import find_neurons
lazy from .studies.pairs import compare_pairs
lazy from .studies.scoring import accuracy
lazy from .studies.subspaces import find_subspace
lazy from .studies.walk import steer_text, walk
lazy from .tasks import Cycle, Task, minimal_pairs, strip_digits
lazy from .tokenization import label_tokens

# Exceptions, warnings and result types are public too, but `import *` omits them.
lazy from .errors import (
    ContextLengthError,
    DecompositionError,
    HookError,
    InsufficientPeriodsError,
    InvalidTypeError,
    InvalidValueError,
    MissingKeyError,
    NoNeuronsError,
    PlainBatchesWarning,
    ProvenanceError,
    TLCyclicError,
    TLCyclicWarning,
    WriteError,
)
lazy from .activations import Activations
lazy from .geometry import CycleComparison, FoundOrder, ManifoldComparison
lazy from .results import Result
lazy from .spectral import Helix, Spectrum
lazy from .spectral.power import PowerSpectrum
lazy from .stats import Comparison
lazy from .studies.attribution import Attribution
lazy from .studies.cross_talk import CrossTalk
lazy from .studies.registry import get_result_type_paths
lazy from .studies.scoring import Accuracy
lazy from .studies.subspaces import LayerScan, Subspace
lazy from .studies.subspaces.cross_patch import CrossPatch
lazy from .tasks import TokenTable

__version__ = "0.5.0"
__all__ = [
    "CurveProbe",
    "Cycle",
    "CyclicManifold",
    "Experts",
    "FourierEdit",
    "FourierProbe",
    "Heads",
    "Intervention",
    "ManifoldEdit",
    "Neurons",
    "Placebo",
    "PromptEdit",
    "Recorder",
    "ResidualEncoder",
    "RidgeProbe",
    "Task",
    "accuracy",
    "attribute",
    "compare_cycles",
    "compare_manifolds",
    "compare_pairs",
    "compute_loss",
    "edit_hooks",
    "edits",
    "find_neurons",
    "find_order",
    "find_subspace",
    "from_cache",
    "helix",
    "intervene",
    "label_tokens",
    "lens",
    "load",
    "minimal_pairs",
    "power_spectrum",
    "probes",
    "record",
    "report",
    "save",
    "set_progress_bars",
    "steer_text",
    "steering_matrix",
    "storage",
    "strip_digits",
    "studies",
    "sweep",
    "tasks",
    "transfer",
    "walk",
]


def __getattr__(name: str) -> Any:
    """Import a registered study's result type on first use."""
    if name[:1].isupper() and name in get_result_type_paths():
        return resolve_name(get_result_type_paths()[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    class_names = {name for name in globals() if name[0].isupper()} - {"Any"}
    return sorted({*__all__, *class_names, *get_result_type_paths(), "__version__"})
