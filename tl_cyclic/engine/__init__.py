"""The engine: it splits a job into clean runs, and resumes edited runs from their caches."""

from .batched_runner import LastTokens, reduce_last_tokens
from .cached_prefill import CachedPrefill, restrict_vocabulary
from .distributed import (
    broadcast_from_main,
    can_shard_job,
    get_world_size,
    is_main_process,
    propagate_errors,
    run_on_main_process,
    send_error,
    spmd_mode,
    synchronize_processes,
)
from .forward_context import get_forward_context
from .interventions import (
    MAX_EDITS,
    OptionalEdit,
    as_interventions,
    check_result_size,
    collect_log_probs,
    intervene,
)
from .job import BatchTokens, Job
from .runner import Continuation, EditedOutput, InterventionOutput, PrefillOutput
from .scheduler import execute_job
