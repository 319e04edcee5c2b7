"""Interchange interventions: the layers that encode a variable, and its subspace in them."""

from .cross_patch import patch_across
from .interchange import (
    N_TEST_PAIRS,
    Counterfactuals,
    estimate_interchange_accuracy,
    InterchangeDataset,
    Variable,
    bind_edit,
    get_swappable_variables,
    resolve_site_layers,
)
from .layer_scan import LayerScan, locate, resolve_swap_position, scan_layers
from .subspace import STEPS, find_subspace, get_min_site_width, search_subspace, validate_ranks
from .subspace_result import Subspace
