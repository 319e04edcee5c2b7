"""TransformerLens models: their adapters, hook managers, sites and weights, and loading."""

from .adapter import ModelAdapter
from .architectures import needs_state_cache
from .blocks import (
    AttentionHooks,
    BlockTerm,
    TermKind,
    find_attention_hooks,
    find_experts,
    get_residual_multiplier,
    get_stream_multiplier,
    list_block_terms,
)
from .hook_manager import HookManager
from .hook_registry import (
    AttachedEdit,
    disable_attached_hooks,
    get_attached_edits,
    has_disabled_hooks,
    tag_hook,
)
from .hooks import (
    Hook,
    HookTarget,
    RowEdit,
    StopForward,
    apply_row_edits,
    build_edit_hooks,
    check_model,
    copy_without_hooks,
    eval_mode,
    flatten_tokens,
    get_logit_count,
    register_hooks,
    stop_forward,
)
from .interface import (
    Activation,
    Logits,
    Model,
    get_hook_points,
    get_input_device,
    get_solver_device,
    get_unembedding,
    list_modules,
    unwrap_compiled_model,
)
from .introspection import compute_code_signature, has_third_party_code
from .loading import load_model
from .norms import FrozenNorm
from .matmul import inference_context
from .registry import get_adapter, get_hook_manager, get_tokenizer_lock
from .sites import (
    Layers,
    get_block_input_hook_name,
    get_edit_hook_name,
    get_first_affected_layer,
    get_hook_name,
    get_hook_names,
    get_site_width,
    get_upstream_mlp_layers,
    postprocess_activations,
    merge_layer_arguments,
    resolve_layers,
)
from .structure_cache import assume_fixed_structure
from .toys import Weights, read_toy, read_weights, toy_model, use_checkpoint
from .weights import (
    check_model_fingerprint,
    compute_weight_checksums,
    get_embedding_rows,
    get_head_output_weights,
    get_mlp_output_weights,
    get_model_fingerprint,
    is_gated,
    uses_reduced_precision,
)
