"""The model adapter: everything that differs between TransformerLens's model classes."""

from abc import ABC, abstractmethod
from weakref import ref

from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_cyclic.packing import KVCache, PackedBatch

from .hook_manager import HookManager
from .hook_registry import disable_attached_hooks
from .interface import Activation, Logits, Model, get_unembedding

NONCAUSAL_REASON = "its attention is not causal"
_NORM_AFTER_MLP_ARCHITECTURES = ("Olmo2", "Olmo3", "Exaone4")


class ModelAdapter(ABC):
    """Access to one model's structure, and its forward passes over packed batches.

    Obtain one with `get_adapter`. It references the model weakly, and stores nothing on it. The
    default methods assume the module layout of `HookedTransformer`.

    Attributes:
        hook_manager: The model's lock and temporary hooks.
        supports_packing: Whether the class implements the packed forward passes.
        supports_resid_mid_edits: Whether an edit of resid_mid reaches the residual stream.
        supports_fused_blocks: Whether the class can run transformers' layers with fused kernels.
        fuses_blocks: Whether packed passes use fused blocks. The parity check sets it.
    """

    supports_packing = True
    supports_resid_mid_edits = True
    supports_fused_blocks = False
    fuses_blocks = False

    def __init__(self, model: Model) -> None:
        self._model_ref = ref(model)
        self.hook_manager = HookManager()

    @property
    def model(self) -> Model:
        return self._model_ref()

    @property
    def weights_module(self) -> nn.Module:
        """The module that owns the parameters."""
        return self.model

    def get_neuron_count(self, layer: int) -> int:
        """Return the MLP's hidden size, without reading weights that may be quantized."""
        return self.model.cfg.d_mlp

    def get_residual_multiplier(self) -> float:
        """Return the factor by which a block scales its outputs before adding them."""
        return 1

    def get_router_target(
        self, layer: int, experts: nn.Module
    ) -> tuple[str | tuple[nn.Module, int], int]:
        """Return the hook target that has the selected expert indices, and the expert count."""
        return f"blocks.{layer}.mlp.hook_expert_indices", self.model.cfg.num_experts

    def has_norm_after_mlp(self) -> bool:
        """Return whether `ln2` normalizes the MLP's output, as in OLMo-2 on TransformerLens 3."""
        return str(self.model.cfg.original_architecture).startswith(_NORM_AFTER_MLP_ARCHITECTURES)

    def has_unprocessed_weights(self) -> bool:
        """Return True if the weights are known not to have been processed by TransformerLens."""
        return False

    @abstractmethod
    def get_unsupported_reason(self) -> str:
        """Return a clause that says why the model cannot be packed, or "" if it can."""

    def get_max_sequence_length(self) -> int:
        """Return the longest sequence that packs exactly. It also bounds the keys of a row."""
        return self.model.cfg.n_ctx

    def get_attention_spans(self) -> list[int]:
        """Return the sequence lengths, ascending, past which the attention mask may change."""
        return []

    def supports_hook(self, hook_name: str) -> bool:
        """Return whether a hook outside `SITES` has the same values in a packed batch."""
        return hook_name.startswith("blocks.") and "_rot" not in hook_name

    def forward_from_tokens(self, batch: PackedBatch, kv_cache: KVCache) -> None:
        """Run `batch` from the embedding, until a hook raises `StopForward`."""
        raise NotImplementedError

    def forward_from_layer(
        self, batch: PackedBatch, hidden: Activation, first_layer: int, kv_cache: KVCache
    ) -> Activation:
        """Run the blocks from `first_layer` on, with `hidden` as the input."""
        raise NotImplementedError

    def postprocess_logits(self, logits: Logits) -> Logits:
        """Apply what the model applies after its unembedding, such as a soft cap."""
        raise NotImplementedError

    def compute_logits(
        self, hidden: Float[Tensor, "row width"], token_ids: Int[Tensor, " token"] | None = None
    ) -> Logits:
        """Return the logits of `token_ids`, or of all tokens, from the last block's output."""
        model = self.model
        with disable_attached_hooks(model):  # they raise outside a forward pass
            normalized = getattr(model, "ln_final", nn.Identity())(hidden[None])
            if token_ids is None:
                return self.postprocess_logits(model.unembed(normalized)[0])
        weights, biases = get_unembedding(model, token_ids)
        logits = nn.functional.linear(normalized[0].to(weights), weights, biases)
        return self.postprocess_logits(logits)


class GenericAdapter(ModelAdapter):
    """The adapter of any other model with TransformerLens's hook API. It runs plain batches."""

    supports_packing = False

    def get_unsupported_reason(self) -> str:
        return f"the model class {type(self.model).__name__} is not supported"


def apply_soft_cap(logits: Logits, cap: float) -> Logits:
    """Return `cap * tanh(logits / cap)`, or `logits` if `cap` is not positive."""
    return cap * (logits / cap).tanh() if cap > 0 else logits
