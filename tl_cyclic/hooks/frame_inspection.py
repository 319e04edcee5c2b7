"""Derive a `ForwardContext` from the call stack, for forward passes that the user starts.

TransformerLens passes a hook neither the padding nor whether `generate` is running, and shapes do
not distinguish a decoding step from a new prompt. Both are therefore read from the local variables
of the model's frames, by name. A missing name is an error. Each context is cached in the frame of
the call that it describes, so it is released when that call returns.
"""

import inspect
import warnings
from collections import deque
from types import FrameType
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from tl_cyclic.edits import HookSite, get_input_site
from tl_cyclic.engine import get_forward_context
from tl_cyclic.errors import HookError, InvalidValueError, TLCyclicWarning
from tl_cyclic.models import Model
from tl_cyclic.tasks import TokenTable
from tl_cyclic.tokenization import (
    ForwardContext,
    Mask,
    as_position_indices,
    infer_attention_mask,
    is_all_positions,
)

_CONTEXT_KEY = "<tl_cyclic forward pass>"  # in a frame's locals
_CONTINUES_STATE_KEY = "<tl_cyclic continues a recurrent state>"
_GENERATE_METHODS = ("generate", "generate_stream")
_COMPILED_FORWARD = "torch_dynamo_resume_in_forward"  # the rest of a `forward`, after a graph break
_MAX_CHECKPOINTED_PASSES = 64


class ForwardContextResolver:
    """The source of the current `ForwardContext` for the hook at `hook_site`."""

    def __init__(self, model: Model, hook_site: HookSite) -> None:
        self.model = model
        self.hook_site = hook_site
        # Gradient checkpointing reruns a block after its forward pass has returned. The context is
        # then found by a checksum of the activation.
        self._checkpointed_passes: deque[tuple[np.ndarray, ForwardContext]] = deque(
            maxlen=_MAX_CHECKPOINTED_PASSES
        )

    def resolve_context(self, activation: Tensor) -> tuple[ForwardContext, bool]:
        """Return the current context, and whether gradient checkpointing is recomputing it."""
        context = get_forward_context(self.model)
        if context:
            return context, False
        if activation.ndim < 3:
            raise InvalidValueError(
                f"The batch is flattened at site={self.hook_site.site!r}, so `edit_hooks` and "
                "`Recorder` cannot separate its prompts. Use `record` or `intervene` for this site."
            )
        frames, is_checkpointed = _find_model_frames(self.model)
        checksums = np.empty(0)
        if is_checkpointed:
            checksums = activation.detach().float().sum(-1).numpy(force=True)
        forward_frame = next((frame for frame in frames if frame.f_code.co_name == "forward"), None)
        if forward_frame:
            context = self._inspect_frames(frames, forward_frame, activation)
            _check_recurrent_state(frames, forward_frame, self.hook_site)
            if is_checkpointed:
                self._checkpointed_passes.appendleft((checksums, context))
            return context, False
        for stored, context in self._checkpointed_passes:
            if stored.shape == checksums.shape and np.allclose(stored, checksums, 1e-3, 1e-3):
                return context, True
        raise HookError(
            "These hooks ran outside a forward pass of the model that they were made for. "
            "Make hooks for each model, and call the model itself rather than its blocks."
        )

    def _inspect_frames(
        self, frames: list[FrameType], forward_frame: FrameType, activation: Tensor
    ) -> ForwardContext:
        """Return the context of `forward_frame`, and cache it there and in any `generate` frame."""
        if _CONTEXT_KEY in forward_frame.f_locals:
            return forward_frame.f_locals[_CONTEXT_KEY]
        arguments = _get_forward_locals(self.model, frames, forward_frame)
        column_count = activation.shape[1]
        generate_frames = [frame for frame in frames if frame.f_code.co_name in _GENERATE_METHODS]
        transformers_frames = [
            frame for frame in generate_frames if frame.f_locals["self"] is not self.model
        ]
        if transformers_frames:
            generate_frame = transformers_frames[-1]  # an inner one generates draft tokens
            previous = generate_frame.f_locals.get(_CONTEXT_KEY)
            previous = previous or _build_generate_context(generate_frame, len(activation))
            stop = _get_stop_column(arguments, previous.prompt_mask)
            context = previous.advance(column_count, stop)
        else:
            generate_frame = generate_frames[0] if generate_frames else forward_frame
            previous = generate_frame.f_locals.get(_CONTEXT_KEY)
            if previous:
                context = previous.advance(column_count)
            else:
                context = self._build_prefill_context(arguments, frames, activation)
        forward_frame.f_locals[_CONTEXT_KEY] = context
        generate_frame.f_locals[_CONTEXT_KEY] = context
        return context

    def _build_prefill_context(
        self, arguments: dict[str, Any], frames: list[FrameType], activation: Tensor
    ) -> ForwardContext:
        """Return the context of a single pass, or of the first step of a generation."""
        row_count, column_count = activation.shape[:2]
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            prompt_mask = np.broadcast_to((mask != 0).numpy(force=True), (row_count, mask.shape[1]))
            ambiguity = ""
        else:
            prompt_mask, ambiguity = self._infer_prompt_mask(arguments, frames, activation)
        prompt_mask = _unmask_empty_rows(prompt_mask)
        columns = range(prompt_mask.shape[1] - column_count, prompt_mask.shape[1])
        return ForwardContext(
            prompt_mask, columns, np.arange(row_count), row_count, padding_ambiguity=ambiguity
        )

    def _infer_prompt_mask(
        self, arguments: dict[str, Any], frames: list[FrameType], activation: Tensor
    ) -> tuple[Mask, str]:
        """Return the mask of a pass that has no `attention_mask`, and any padding ambiguity."""
        row_count, column_count = activation.shape[:2]
        inputs = [frame.f_locals.get("input") for frame in frames]
        texts = next((value for value in inputs if isinstance(value, str | list)), None)
        candidates = [arguments.get("input_ids"), arguments.get("tokens"), *inputs]
        token_ids = _find_token_ids(candidates, activation)
        mask, ambiguity = infer_attention_mask(
            self.model, (row_count, column_count), token_ids, texts
        )
        if not mask[:, 0].all():
            warnings.warn(
                "These tokens are padded on the left and have no attention_mask, so the model "
                "attends to the padding. Pass `attention_mask`.",
                TLCyclicWarning,
                stacklevel=1,  # the user's call is at no fixed depth
            )
        kv_cache = arguments.get("past_key_values")
        if kv_cache is not None:
            cached_count = _count_cached_columns(kv_cache, self.hook_site, column_count)
            mask = np.pad(mask, ((0, 0), (cached_count, 0)), constant_values=True)
        return mask, ambiguity


def _count_cached_columns(kv_cache: Any, hook_site: HookSite, column_count: int) -> int:
    """Return the length that `kv_cache` had before this pass, which has `column_count` columns.

    Recurrent layers, and layers that reuse another's keys, have no length of their own. The hook's
    own layer is the last choice, because its attention may or may not have run.
    """
    cache_layers = enumerate(getattr(kv_cache, "layers", ()))
    layers = [layer for layer, entry in cache_layers if hasattr(entry, "get_seq_length")]
    if not layers:
        return 0
    layer = next((layer for layer in layers if layer != hook_site.layer), hook_site.layer)
    is_extended = layer < hook_site.layer or (
        layer == hook_site.layer and get_input_site(hook_site.site) not in ("embed", "resid_pre")
    )
    return max(int(kv_cache.get_seq_length(layer)) - is_extended * column_count, 0)


def _check_recurrent_state(
    frames: list[FrameType], forward_frame: FrameType, hook_site: HookSite
) -> None:
    """Reject a position from the start in a step that continues a state of unknown length."""
    variables = forward_frame.f_locals
    if any(frame.f_code.co_name in _GENERATE_METHODS for frame in frames):
        return
    if _CONTINUES_STATE_KEY not in variables:  # a later hook would see this pass's own state
        state = variables.get("cache_params")
        variables[_CONTINUES_STATE_KEY] = state is not None and state.has_previous_state()
    position = hook_site.position
    if not variables[_CONTINUES_STATE_KEY] or is_all_positions(position):
        return
    if isinstance(position, TokenTable) or (as_position_indices(position) >= 0).any():
        raise HookError(
            f"`cache_params` does not record its length, so position={position!r} cannot be "
            "located in a call that may continue it. Use a negative position, or `generate`."
        )


def _find_model_frames(model: Model) -> tuple[list[FrameType], bool]:
    """Return the frames of the model's methods, innermost first, and whether in a checkpoint."""
    instances = (model, getattr(model, "original_model", model))
    frames = []
    is_checkpointed = False
    frame = inspect.currentframe()
    while frame and frame.f_back:
        frame = frame.f_back
        is_checkpointed |= frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        is_method = "self" in frame.f_code.co_varnames
        if is_method and any(frame.f_locals.get("self") is instance for instance in instances):
            frames.append(frame)
    return frames, is_checkpointed


def _build_missing_name_error(scope: str, name: str) -> HookError:
    return HookError(
        f"The model's `{scope}` has no `{name}`, which tl_cyclic's hooks read to distinguish "
        "prompts from padding and generated tokens. Upgrade tl_cyclic, or use a release of "
        "TransformerLens and transformers that it lists as tested."
    )


def _get_forward_locals(
    model: Model, frames: list[FrameType], forward_frame: FrameType
) -> dict[str, Any]:
    """Return the local variables of the innermost `forward`."""
    is_lens_forward = forward_frame.f_locals["self"] is model
    for name in ("input" if is_lens_forward else "input_ids", "attention_mask"):
        if name not in forward_frame.f_code.co_varnames:
            raise _build_missing_name_error("forward", name)
    if inspect.unwrap(type(model).generate).__code__.co_name != "generate":
        raise _build_missing_name_error("class", "generate")
    variables = dict(forward_frame.f_locals)
    for frame in reversed(frames[: frames.index(forward_frame)]):
        if frame.f_code.co_name.startswith(_COMPILED_FORWARD):
            variables |= frame.f_locals
    if "cu_seq_lens_q" in (variables.get("kwargs") or ()):
        raise InvalidValueError(
            "Continuous batching packs several prompts into one row, where hooks cannot separate "
            "them. Use `generate`."
        )
    return variables


def _build_generate_context(generate_frame: FrameType, row_count: int) -> ForwardContext:
    """Return the context before the first step of transformers' `generate`.

    It is read from `generate` itself, because a step can include drafts or only part of a prompt.
    """
    variables = generate_frame.f_locals
    for name in ("inputs_tensor", "model_kwargs", "generation_config", "generation_mode"):
        if name not in variables:
            raise _build_missing_name_error("generate", name)
    guidance_scale = variables["generation_config"].guidance_scale
    if guidance_scale not in (None, 1):
        raise InvalidValueError(
            f"With guidance_scale={guidance_scale}, `generate` runs a second prompt between its "
            "steps, which hooks cannot distinguish from the first. Omit `guidance_scale`."
        )
    prompt_count, column_count = variables["inputs_tensor"].shape[:2]
    mask = variables["model_kwargs"].get("attention_mask")
    if mask is None:
        prompt_mask = np.ones((row_count, column_count), dtype=bool)
    else:
        prompt_mask = (mask != 0).numpy(force=True)
    mode = variables["generation_mode"].value.replace("_", " ")
    return ForwardContext(
        prompt_mask=_unmask_empty_rows(prompt_mask),
        columns=range(0),
        prompt_indices=np.arange(row_count) * prompt_count // row_count,
        prompt_count=prompt_count,
        speculative_mode="" if mode in ("greedy search", "sample") else mode,
    )


def _get_stop_column(arguments: dict[str, Any], prompt_mask: Mask) -> int | None:
    """Return the column after a generation step's last, or None if `arguments` do not show it."""
    position_ids = arguments.get("position_ids")
    if isinstance(position_ids, Tensor) and position_ids.ndim == 2:
        min_padding = prompt_mask.shape[1] - prompt_mask.sum(axis=1).max()
        return int(position_ids[:, -1].max()) + 1 + min_padding  # position ids skip the padding
    mask = arguments["attention_mask"]
    return mask.shape[1] if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _unmask_empty_rows(prompt_mask: Mask) -> Mask:
    """Unmask each fully masked row, because a prompt of only BOS can be mistaken for padding."""
    return prompt_mask | ~prompt_mask.any(axis=1, keepdims=True)


def _find_token_ids(candidates: list, activation: Tensor) -> Int[np.ndarray, "row column"] | None:
    """Return the first integer tensor in `candidates` with the batch shape of `activation`."""
    for value in candidates:
        if isinstance(value, Tensor) and not value.is_floating_point():
            token_ids = np.atleast_2d(value.numpy(force=True))
            if token_ids.shape == activation.shape[:2]:
                return token_ids
    return None
