"""Steer activations along a cyclic manifold, on a task or during generation."""

lazy from .copy_prompts import (
    build_copy_task,
    fit_isolated_labels,
    get_default_label_layer,
    has_label_sequences,
    qualify_verdict,
)
lazy from .findings import PATH_DESCRIPTIONS
lazy from .folds import Fold, get_cycle, get_cycle_indices, get_test_only_mask, split_folds
lazy from .free_text import SteeredText, steer_text
lazy from .result import Walk
lazy from .study import walk
