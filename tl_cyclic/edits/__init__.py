"""Edits map `[row, width]` activations to activations. An `Intervention` binds one to a site."""

lazy from .ablation import ABLATIONS, Ablation, AblationMethod
lazy from .arguments import check_width
lazy from .dictionaries import CrossLayerTranscoder, Dictionary
lazy from .fourier import FourierEdit, FourierMethod, restrict_probe
lazy from .hook_site import HookSite
lazy from .intervention import (
    Edit,
    Intervention,
    FeatureDeltaCache,
    BoundEdit,
    Position,
    PromptEdit,
    EditContext,
    disable_autocast,
    as_intervention,
    upcast_to_float32,
)
lazy from .manifold import (
    CENTROID_METHODS,
    MANIFOLD_METHODS,
    LINEAR_METHODS,
    ManifoldEdit,
    ManifoldMethod,
)
lazy from .matched_subspaces import sample_matched_bases
lazy from .periods import KeepPeriods, RemovePeriods
lazy from .placebo import Placebo
lazy from .projection import Project
lazy from .prompt_subsets import active_subset, resolve_prompt_subset, use_prompt_subset
lazy from .spaces import (
    FeatureSpace,
    WeightProcessing,
    ActivationMatrix,
    Site,
    get_site_layer,
    normalize_site,
    get_input_site,
)
lazy from .swap import Basis, Swap, sample_random_basis, compute_union_basis
lazy from .vectors import Add

# The public names. The other imports are internal to tl_cyclic.
__all__ = [
    "Ablation",
    "Add",
    "CrossLayerTranscoder",
    "Dictionary",
    "FeatureSpace",
    "KeepPeriods",
    "Project",
    "RemovePeriods",
    "Swap",
]
__dir__ = __all__.copy
