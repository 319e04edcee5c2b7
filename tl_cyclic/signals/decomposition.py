"""Decompose a projection of the residual stream into the embeddings, heads, mixers and MLPs.

A head's contribution is `z · (W_O P)`, for directions `P`, so no head's residual vector is formed.
A norm or a multiplier between the heads' sum and the stream is linear once each row's scale is
frozen. That scale is computed from the heads' outputs with no hooks, so an edit after the heads
leaves their contributions unchanged.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import (
    ActivationMatrix,
    HookSite,
    disable_autocast,
    normalize_site,
)
from tl_cyclic.engine import BatchTokens, Job, PrefillOutput, check_result_size, execute_job
from tl_cyclic.errors import DecompositionError, InvalidValueError
from tl_cyclic.models import (
    BlockTerm,
    FrozenNorm,
    Hook,
    Model,
    StopForward,
    copy_without_hooks,
    flatten_tokens,
    get_head_output_weights,
    get_hook_name,
    get_residual_multiplier,
    has_third_party_code,
    list_block_terms,
    uses_reduced_precision,
)
from tl_cyclic.packing import DeviceCachedArray

from .components import BIASES, EMBED, HOOKS, compute_stream_gains, list_components

_ADDITIVITY_PROMPT_COUNT = 4
_TOKEN_MIXERS = ("heads", "attention", "mixer")
# For each site that is a sum, the kinds of term that it has from its own layer.
_KINDS_BY_SITE = {
    "resid_pre": (),
    "resid_mid": _TOKEN_MIXERS,
    "resid_post": (*_TOKEN_MIXERS, "mlp", "embedding"),
    "attn_out": _TOKEN_MIXERS,
    "mlp_out": ("mlp",),
}


class Decomposition(NamedTuple):
    """The projection of some activations onto some directions, split by component.

    Attributes:
        names: The names of the components.
        parts: Each component's contribution to the projection.
        whole: The projection.
        activations: The projected activations.
    """

    names: list[str]
    parts: Float[Tensor, "prompt component feature"]
    whole: Float[Tensor, "prompt feature"]
    activations: Float[Tensor, "prompt width"]


def decompose_activations(
    job: Job, directions: ActivationMatrix, hook_site: HookSite
) -> Decomposition:
    """Decompose each prompt's projection. Any contribution of hooks is the last component."""
    hook_site = hook_site.resolve_layer(job.model.cfg.n_layers)
    result = _project_components(job, directions, hook_site, len(job.prompts))
    if _is_additive(job.model, result):
        return result
    is_decomposable = job.has_hooks_or_patches
    if is_decomposable and not has_third_party_code(job.model):
        # The remainder is due to the edits only if there is none without them.
        sample_size = min(len(job.prompts), _ADDITIVITY_PROMPT_COUNT)
        unedited_job = replace(job, attached_edits=None)
        baseline = _project_components(unedited_job, directions, hook_site, sample_size)
        is_decomposable = _is_additive(job.model, baseline)
    if not is_decomposable:
        raise DecompositionError(
            "This model's residual stream is not the sum of its embeddings, heads, mixers and "
            "MLPs, as when a norm follows each addition, so it cannot be decomposed."
        )
    remainder = result.whole - result.parts.sum(dim=1)
    parts = torch.cat([result.parts, remainder[:, None]], dim=1)
    return result._replace(names=[*result.names, HOOKS], parts=parts)


def get_rounding_tolerance(model: Model) -> float:
    """Return the relative error up to which parts count as summing to their total."""
    return 0.05 if uses_reduced_precision(model) else 1e-4


def _is_additive(model: Model, decomposition: Decomposition) -> bool:
    remainder = decomposition.whole - decomposition.parts.sum(dim=1)
    magnitude = decomposition.parts.abs().sum(dim=1).norm()
    return bool(remainder.norm() <= get_rounding_tolerance(model) * magnitude)


def _project_components(
    job: Job, directions: ActivationMatrix, hook_site: HookSite, prompt_count: int
) -> Decomposition:
    """Project the model's components, without those of hooks, for the first `prompt_count`."""
    model = job.model
    reducer = _ComponentReducer(job, directions, hook_site)
    names = reducer.names
    check_result_size(len(names), len(job.prompts), len(directions))
    widths = [len(names) * len(directions), model.cfg.d_model]
    rows = torch.empty(prompt_count, sum(widths), device="cpu", dtype=torch.float32)

    def store_rows(output: PrefillOutput) -> None:
        for prompt_indices, values in output.reduced_outputs:
            rows[prompt_indices] = values

    job = replace(job, reducer=reducer)
    execute_job(job, "Attributing", on_clean=store_rows, only=range(prompt_count))
    if not rows.isfinite().all():
        raise InvalidValueError(
            "The activations contain NaN or infinity. Check the model's weights and hooks."
        )
    contributions, activations = rows.split(widths, dim=1)
    with disable_autocast(activations):
        projections = activations @ directions.T
    contributions = contributions.unflatten(1, (len(names), -1))
    return Decomposition(names, contributions, projections, activations)


def _list_terms(model: Model, hook_site: HookSite) -> list[BlockTerm]:
    """Return the outputs whose sum is the activation at `hook_site`, in execution order."""
    site = normalize_site(hook_site.site)
    if site not in _KINDS_BY_SITE:
        raise DecompositionError(
            f"Only a sum of components can be decomposed: `site` must be one of "
            f"{list(_KINDS_BY_SITE)}; got {hook_site.site!r}."
        )
    is_stream = site.startswith("resid")
    terms = [
        term
        for term in list_block_terms(model, range(hook_site.layer + 1))
        if (term.kind in _KINDS_BY_SITE[site] if term.layer == hook_site.layer else is_stream)
    ]
    if site == "attn_out":
        return terms[-1:]  # it excludes a mixer that runs beside attention
    if not is_stream:
        return terms
    return [BlockTerm(0, "embedding", "resid_pre", get_hook_name(model, 0, "resid_pre")), *terms]


def _list_names(model: Model, term: BlockTerm) -> list[str]:
    if term.site == "resid_pre":
        return [EMBED]
    return [component.name for component in list_components(model, term)]


class HeadProjector:
    """The projection of one layer's head outputs onto directions of the residual stream.

    Attributes:
        head_directions: `W_O P`, of shape `[head, head_width, feature]`.
    """

    def __init__(self, model: Model, layer: int, directions: ActivationMatrix) -> None:
        self._weights, self._bias, norm_module = get_head_output_weights(model, layer)
        self._norm = FrozenNorm.from_module(model, norm_module)
        self._norm_module = None
        self._directions = directions.to(self._weights)
        if self._norm and norm_module is not None:
            self._norm_module = copy_without_hooks(norm_module)
            self._directions = self._norm.fold_into_directions(self._directions)
        with disable_autocast(self._weights):
            self.head_directions = self._weights @ self._directions.T
        self._multiplier = get_residual_multiplier(model, layer, "heads")
        self._dtype = model.cfg.dtype

    def compute_scales(self, z: ActivationMatrix) -> Float[Tensor, "row 1"]:
        """Return each row's factor between the heads' sum and the term added to the stream."""
        if self._norm is None or self._norm_module is None:
            return z.new_full((len(z), 1), self._multiplier)
        total = z @ self._weights.flatten(0, 1) + self._bias
        # A norm is an odd function except for its bias, which the difference cancels.
        outputs = self._norm_module(torch.stack([total, -total]).to(self._dtype)).to(total)
        normalized = (outputs[0] - outputs[1]) / 2
        unscaled = self._norm.center(total) * self._norm.gain.to(total)
        squared_norms = unscaled.square().sum(1, keepdim=True).clamp(min=1e-30)
        return self._multiplier * (normalized * unscaled).sum(1, keepdim=True) / squared_norms

    def project_heads(
        self, z: ActivationMatrix
    ) -> tuple[Float[Tensor, "row head feature"], Float[Tensor, "row feature"]]:
        """Return the contributions of the concatenated head outputs `z`, and of their bias."""
        scales = self.compute_scales(z)
        head_outputs = z.unflatten(1, (len(self.head_directions), -1))
        projections = torch.einsum("rhd,hdf->rhf", head_outputs, self.head_directions)
        return scales[:, None] * projections, scales * (self._directions @ self._bias)


class _ComponentReducer:
    """An `ActivationReducer` that outputs `(prompt_indices, rows)`.

    A row concatenates the contribution of each component in `names`, and the activation.
    """

    is_tokenwise = True

    def __init__(self, job: Job, directions: ActivationMatrix, hook_site: HookSite) -> None:
        model = job.model
        self._directions = DeviceCachedArray(directions.numpy())
        self._positions = job.prompts.resolve_positions(hook_site.position).start_positions
        self._final_hook_name = get_hook_name(model, hook_site.layer, hook_site.site)
        self._gains = compute_stream_gains(model, hook_site)
        # Terms with the same names are parts of one component, and are summed.
        self._term_names = {
            term: tuple(_list_names(model, term)) for term in _list_terms(model, hook_site)
        }
        self._groups = list(dict.fromkeys(self._term_names.values()))
        self.names = [name for names in self._groups for name in names] + [BIASES]
        self._projectors = {
            term: HeadProjector(model, term.layer, directions)
            for term in self._term_names
            if term.kind == "heads"
        }

    def build_hooks(self, batch: BatchTokens, reduced_outputs: list) -> list[Hook]:
        is_selected = batch.positions == self._positions[batch.prompt_indices]
        row_indices = DeviceCachedArray(batch.row_indices[is_selected])
        contributions: dict[BlockTerm, Tensor] = {}
        biases: dict[BlockTerm, Tensor] = {}

        def project_term(term: BlockTerm, activation: Tensor) -> None:
            rows = row_indices.gather_rows(flatten_tokens(activation)).float()
            with disable_autocast(rows):
                if term in self._projectors:
                    contributions[term], biases[term] = self._projectors[term].project_heads(rows)
                else:
                    contributions[term] = rows @ self._directions.to(rows.device).T

        def emit_rows(activation: Tensor) -> None:
            rows = row_indices.gather_rows(flatten_tokens(activation)).float()
            columns: dict[tuple[str, ...], Any] = dict.fromkeys(self._groups, 0)
            total_bias = rows.new_zeros(len(rows), len(self._directions.array))
            for term, names in self._term_names.items():
                scale = term.scale * self._gains[term.layer]
                columns[names] += scale * contributions[term].flatten(1).to(rows)
                if term in biases:
                    total_bias += scale * biases[term].to(rows)
            output = torch.hstack([*columns.values(), total_bias, rows]).cpu()
            reduced_outputs.append((batch.prompt_indices[is_selected], output))
            raise StopForward

        hooks = [(term.hook_name, partial(project_term, term)) for term in self._term_names]
        return [*hooks, (self._final_hook_name, emit_rows)]
