"""Input validation for activation arrays, and detection of duplicate, outlying and known rows."""

from .duplicates import find_duplicate_groups, get_unique_indices, has_duplicates
from .layer_mapping import as_layer_mapping, is_activation_cache
from .outliers import find_target_outliers, find_massive_activations
from .row_sketch import RowSketch, RowMatcher, project_rows, select_sample_columns
from .solver_device import move_to_solver_device, use_solver_device
from .validation import (
    Array,
    as_activations,
    as_alphas,
    as_groups,
    as_values,
    as_weights,
    check_feature_names,
    check_finite,
    is_cuda_tensor,
    validate_prediction_data,
    move_to_device,
    validate_training_data,
    to_numpy,
)
