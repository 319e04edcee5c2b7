"""The context of a study, and task scoring with or without edits."""

from .accuracy import (
    Accuracy,
    describe_accuracy,
    build_accuracy,
    compute_chance_accuracy,
    format_task_example,
    is_task_solved,
)
from .context import StudyContext, solve_on_model_device
from .estimates import (
    clip_estimate,
    flatten_estimates,
    format_bounds,
    format_estimate,
    format_estimate_columns,
)
from .held_out import HeldOutFilter, HELD_OUT_UNKNOWN
from .layer_arguments import infer_layer, infer_site, resolve_result_layer
from .notices import LOW_ACCURACY_NOTICE, Notice
from .selection import Split, select_near_best, split_train_validation_test
from .spacing import check_task
from .study import accuracy
from .trials import Trials, restrict_to_label_tokens
