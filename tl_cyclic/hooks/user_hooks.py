"""`edit_hooks` and `Recorder`: plain `(name, function)` pairs to use beside any other hooks."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from tl_cyclic.activations import Activations, allocate_nan_tensor
from tl_cyclic.edits import (
    Edit,
    EditContext,
    HookSite,
    Intervention,
    Position,
    Site,
    as_intervention,
    resolve_prompt_subset,
)
from tl_cyclic.errors import HookError, InvalidValueError
from tl_cyclic.models import (
    Activation,
    AttachedEdit,
    Layers,
    Model,
    RowEdit,
    apply_row_edits,
    check_model,
    flatten_tokens,
    get_edit_hook_name,
    get_hook_names,
    get_model_fingerprint,
    has_disabled_hooks,
    postprocess_activations,
    tag_hook,
    unwrap_compiled_model,
)
from tl_cyclic.provenance import ActivationLocation
from tl_cyclic.tasks import TokenTable
from tl_cyclic.tokenization import Mask, as_position_indices, describe_position, is_all_positions

from .frame_inspection import ForwardContextResolver

LensHook = tuple[str, Callable[..., Activation | None]]
# The tokens that one forward pass recorded, and their activations.
_RecordedStep = tuple[Mask, Float[Tensor, "token width"]]


def edit_hooks(
    model: Model,
    edit: Edit | Intervention,
    layer: int | None = None,
    *,
    site: Site | None = None,
    position: Position | None = None,
    generated: bool = False,
) -> list[LensHook]:
    """Build `(name, function)` pairs that apply an edit, for `run_with_hooks` or `model.hooks`.

    The hooks are reusable. While they are attached, `record` and every study run the edited model,
    with prefix caching.

    Args:
        model: The TransformerLens model. The hooks work on no other.
        edit: A bare edit, or an `Intervention`, which has its own hook sites.
        layer, site: The hook site of a bare edit, as in `Intervention`; by default "resid_post".
            Without `layer`, a fitted edit acts at the one layer and site of its provenance. With
            an `Intervention`, any of these or `position` that is passed must equal its own.
        position: The token to edit, not counting padding on either side. In `generate` it refers to
            the prompt, so the default, -1, is the last prompt token, with or without a KV cache.
        generated: Whether `generate` also edits every generated token, as with `position="all"`.

    Example:
        >>> with model.hooks(tc.edit_hooks(model, torch.zeros_like, layer=3)):
        ...     float(tc.record(model, "On Monday", 3)[3].abs().max())
        0.0
    """
    check_model(model)
    model = unwrap_compiled_model(model)
    layer_count = model.cfg.n_layers
    intervention = as_intervention(edit, layer, site, position, layer_count=layer_count)
    get_fingerprint = cache(partial(get_model_fingerprint, model))

    def get_location(hook_site: HookSite) -> ActivationLocation:
        token = describe_position(hook_site.position)
        return ActivationLocation(get_fingerprint(hook_site.site), hook_site.layer, token)

    hooks = []
    for part in intervention.resolve_layers(layer_count).parts:
        if not isinstance(part.position, TokenTable):
            as_position_indices(part.position)  # raises if the position is invalid
        elif generated:
            raise InvalidValueError("generated=True conflicts with a token table as `position`.")
        attached = AttachedEdit(get_edit_hook_name(model, part), part, generated)
        part.check_provenance(partial(get_location, part.hook_site))
        resolver = ForwardContextResolver(model, part.hook_site)
        function = partial(_apply_attached_edit, attached, resolver)
        hooks.append(_build_lens_hook(model, attached.hook, function, attached))
    return hooks


class Recorder:
    """Hooks that store the activations of the latest run. A whole `generate` call is one run.

    Args:
        model: The TransformerLens model. The hooks work on no other.
        layers: The layers to record; by default all. A negative index counts from the last block,
            and the keys of `activations` are 0-based.
        site, position: What to read in each layer, as in `edit_hooks`.
        generated: Whether to store each generated token that the model processes, after the
            prompt's. The activations are then `[prompt, token, width]`, as with `position="all"`,
            and each sample of a prompt has its own row.

    Attributes:
        hooks: The pairs to pass to `run_with_hooks`, `model.hooks` or `add_hook`.

    Example:
        >>> recorder = tc.Recorder(model, layers=4)
        >>> logits = model.run_with_hooks(["Monday", "In early March"], fwd_hooks=recorder.hooks)
        >>> recorder.activations[4].shape
        torch.Size([2, 768])
    """

    def __init__(
        self,
        model: Model,
        layers: Layers = None,
        *,
        site: Site = "resid_post",
        position: Position = -1,
        generated: bool = False,
    ) -> None:
        check_model(model)
        as_position_indices(position)  # raises if the position is invalid
        self.model = unwrap_compiled_model(model)
        self.site = site
        self.position = position
        self.generated = generated
        self.hooks: list[LensHook] = []
        for layer, name in get_hook_names(self.model, layers, site).items():
            resolver = ForwardContextResolver(self.model, HookSite(layer, site, position))
            function = partial(self._store_activation, resolver)
            self.hooks.append(_build_lens_hook(self.model, name, function))
        self._prompt_mask: Mask | None = None  # the steps of one run share this array
        self._steps: dict[int, list[_RecordedStep]] = {}

    @property
    def activations(self) -> Activations:
        """The latest run's activations by layer, in float32 on the CPU and with no gradients."""
        if not self._steps:
            raise HookError(
                "Nothing is recorded: run the model itself with `recorder.hooks`. A Recorder "
                "skips bulk calls such as `intervene`; for those, use `record` under `edit_hooks`."
            )
        layers = {layer: _concatenate_steps(steps) for layer, steps in self._steps.items()}
        if not self.generated and not is_all_positions(self.position):
            layers = {layer: tokens[:, 0] for layer, tokens in layers.items()}
        token = None if self.generated else describe_position(self.position)
        return Activations(get_model_fingerprint(self.model, self.site), layers, token)

    def _store_activation(self, resolver: ForwardContextResolver, activation: Activation) -> None:
        """Append the selected tokens of one forward pass to the current run."""
        if has_disabled_hooks(self.model):
            self._steps = {}
            return
        context, is_recomputation = resolver.resolve_context(activation)
        if is_recomputation:
            return
        if context.prompt_mask is not self._prompt_mask:
            self._prompt_mask = context.prompt_mask
            self._steps = {}
        if context.is_engine_batch:
            return  # one batch of many would be mistaken for the whole run
        if is_all_positions(self.position):
            context.check_padding()
        includes_generated = self.generated or is_all_positions(self.position)
        if includes_generated and context.speculative_mode:
            raise InvalidValueError(
                f"In {context.speculative_mode}, the model processes beams or drafts that are not "
                "in the text that it returns. Generate first, and then `record` that text."
            )
        # The samples of one prompt are identical until they generate.
        row_step = 1 if includes_generated else len(activation) // context.prompt_count
        first_column = max(context.first_new_column - context.columns.start, 0)
        new_tokens = np.s_[::row_step, first_column:]
        token_mask = (
            context.find_caller_indices(resolver.hook_site, self.generated)[new_tokens] >= 0
        )
        is_first_token = context.get_token_positions()[new_tokens][token_mask] == 0
        rows = flatten_tokens(activation.detach()[new_tokens])[token_mask.ravel().tolist()]
        (rows,) = postprocess_activations(self.model, [rows], self.site, is_first_token)
        self._steps.setdefault(resolver.hook_site.layer, []).append((token_mask, rows))


def _build_lens_hook(
    model: Model, name: str, function: Callable, edit: AttachedEdit | None = None
) -> LensHook:
    """Wrap `function` as a tagged hook. It inspects the call stack, so it is never compiled."""

    @torch.compiler.disable
    def tl_cyclic_hook(activation: Activation, hook: HookPoint) -> Activation | None:
        return function(activation)

    tag_hook(tl_cyclic_hook, model, name, edit)
    return name, tl_cyclic_hook


def _apply_attached_edit(
    attached: AttachedEdit, resolver: ForwardContextResolver, activation: Activation
) -> Activation | None:
    if has_disabled_hooks(resolver.model):
        return None
    context, _ = resolver.resolve_context(activation)
    if context.is_engine_batch and not context.windows:
        subset = resolve_prompt_subset(attached.part, context.prompt_count)
        subset_indices = subset.indices[context.prompt_indices]
        context = replace(context, prompt_indices=subset_indices, prompt_count=subset.caller_count)
    else:
        attached.part.check_prompt_count(context.prompt_count)
    caller_indices = context.find_caller_indices(resolver.hook_site, attached.generated).ravel()
    rows = np.flatnonzero(caller_indices >= 0)
    if not rows.size:
        return None
    positions = context.get_token_positions().ravel()[rows]
    edit_context = EditContext(caller_indices[rows], positions, context.feature_deltas)
    return apply_row_edits(resolver.model, [RowEdit(attached.part, rows, edit_context)], activation)


def _concatenate_steps(steps: list[_RecordedStep]) -> Float[Tensor, "row token width"]:
    """Left-align each row's tokens from all steps, and pad the rows with NaN."""
    stops = np.cumsum([token_mask.sum(axis=1) for token_mask, _ in steps], axis=0)
    result = allocate_nan_tensor(stops.shape[1], max(stops.max(), 1), steps[0][1].shape[-1])
    for (token_mask, rows), stop in zip(steps, stops, strict=True):
        start = stop - token_mask.sum(axis=1)
        slots = start[:, None] + token_mask.cumsum(axis=1) - 1
        result[token_mask.nonzero()[0].tolist(), slots[token_mask].tolist()] = rows
    return result
