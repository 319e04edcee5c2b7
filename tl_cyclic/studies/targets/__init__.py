"""The numeric variables of a task: totals, steering targets and their periods."""

from .labels import (
    Targets,
    check_unique_answers,
    get_label_indices,
    resolve_operand_targets,
    resolve_target_labels,
)
from .periods import (
    select_periods,
    select_readable_periods,
    scan_periods,
    get_fallback_periods,
    select_usable_periods,
)
from .totals import fit_probe, group_duplicate_prompts, get_totals, get_variables
