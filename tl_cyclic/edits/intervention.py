"""The edit protocol, and `Intervention`, which binds edits to hook sites."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.provenance import ActivationLocation, Provenance
from tl_cyclic.tasks import TokenTable

from .hook_site import HookSite, Position
from .spaces import ActivationMatrix, FeatureSpace, Site, get_site_layer, normalize_site

Edit = Callable[[ActivationMatrix], ActivationMatrix]
# The decoded change of each feature-space edit, which later hooks of the forward pass add.
FeatureDeltaCache = dict[object, Tensor]


class EditContext(NamedTuple):
    """The origin of the rows that an edit receives in one forward pass.

    Attributes:
        prompt_indices: The caller's index of each row's prompt.
        positions: The index of each row's token in its prompt.
        feature_deltas: The cache that all edits of the forward pass share.
        observer: A callback that receives the rows before and after the edit.
    """

    prompt_indices: Int[np.ndarray, " row"]
    positions: Int[np.ndarray, " row"]
    feature_deltas: FeatureDeltaCache
    observer: Callable[[ActivationMatrix, ActivationMatrix], None] | None = None


class PromptEdit(ABC):
    """An edit that may depend on which prompt a row comes from.

    The engine sorts, merges and chunks prompts, so it passes each row's prompt index as `prompts`.
    In a direct call without `prompts`, row `i` is prompt `i`.

    Attributes:
        differs_by_prompt: If False, prompts with a common prefix can share an edited token.

    Example:
        >>> class AddIndex(tc.PromptEdit):
        ...     def __call__(self, rows, prompts=None):
        ...         prompts = np.arange(len(rows)) if prompts is None else prompts
        ...         return rows + torch.tensor(prompts)[:, None]
        >>> AddIndex()(torch.zeros(2, 1), np.array([5, 3])).tolist()
        [[5.0], [3.0]]
    """

    differs_by_prompt = True

    @abstractmethod
    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix: ...

    def check(self, n_prompts: int) -> None:  # noqa: B027 - optional to override
        """Raise if the edit does not support `n_prompts` prompts. Called before the run starts."""


def upcast_to_float32(rows: ActivationMatrix, *, copy: bool = False) -> ActivationMatrix:
    """Return `rows` in float32, or in their own dtype if it is wider."""
    return rows.to(torch.promote_types(rows.dtype, torch.float32), copy=copy)


def disable_autocast(rows: Tensor) -> AbstractContextManager:
    """Disable autocast on the device of `rows`, so that an edit's matmuls keep their precision."""
    device_type = rows.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def get_provenance(edit: Edit) -> Provenance | None:
    """Return the `provenance` attribute of an edit that was fitted to activations, or None."""
    provenance = getattr(edit, "provenance", None)
    return provenance if isinstance(provenance, Provenance) else None


def apply_edit(
    edit: Edit, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"]
) -> ActivationMatrix:
    """Edit a copy of `rows` in at least float32, and return the result in the dtype of `rows`."""
    inputs = upcast_to_float32(rows, copy=True)
    with disable_autocast(rows):
        edited = edit(inputs, prompts) if isinstance(edit, PromptEdit) else edit(inputs)
    if not isinstance(edited, Tensor) or edited.shape != rows.shape:
        received = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
        raise InvalidValueError(
            f"An edit must return a tensor shaped like its input, {list(rows.shape)}, but "
            f"{edit!r} returned {received}. An edit that differs by prompt must be a PromptEdit."
        )
    return edited.to(rows)


@dataclass(frozen=True, eq=False)
class BoundEdit:
    """One edit at one hook site. Its four fields are part of the file format."""

    edit: Edit
    layer: int
    site: Site
    position: Position

    @property
    def hook_site(self) -> HookSite:
        """The layer, site and position at which the edit acts."""
        return HookSite(self.layer, self.site, self.position)

    def apply(self, rows: ActivationMatrix, context: EditContext) -> ActivationMatrix | None:
        """Return the edited rows. In a feature space, store the decoded change and return None."""
        if not isinstance(self.site, FeatureSpace):
            return self._call_edit(rows, context)
        with disable_autocast(rows):
            features = self.site.features(upcast_to_float32(rows), context.positions == 0)
            delta = self._call_edit(features, context) - features
            context.feature_deltas[self] = self.site.decode(delta, upcast_to_float32(rows))
        return None

    def check_provenance(self, get_location: Callable[[], ActivationLocation]) -> None:
        """Raise ProvenanceError if the edit was fitted at another location than `get_location`."""
        provenance = get_provenance(self.edit)
        if provenance:
            provenance.check_in_model(get_location(), repr(self.edit))

    def check_prompt_count(self, prompt_count: int) -> None:
        """Raise if the edit has values for another number of prompts."""
        if not isinstance(self.edit, PromptEdit):
            return
        if isinstance(self.position, TokenTable):
            prompt_count = len(self.position)
            tokens = self.position.table[["document", "position"]]
            if self.edit.differs_by_prompt and tokens.duplicated().any():
                raise InvalidValueError(
                    f"{self.edit!r} has a value for each row of `position`, which repeats a token."
                )
        self.edit.check(prompt_count)

    def _call_edit(self, rows: ActivationMatrix, context: EditContext) -> ActivationMatrix:
        provenance = get_provenance(self.edit)
        if provenance:
            provenance.check_row_norms(rows.detach(), repr(self.edit))
        edited = apply_edit(self.edit, rows, context.prompt_indices)
        if context.observer:
            context.observer(rows, edited)
        return edited


@dataclass(frozen=True, eq=False)
class _FeatureDeltaEdit(BoundEdit):
    """The addition, at one output layer, of what `feature_edit` changed in its feature space."""

    feature_edit: BoundEdit

    def check_provenance(self, get_location: Callable[[], ActivationLocation]) -> None:
        """Do nothing, because `feature_edit` is checked at its own site."""

    def apply(self, rows: ActivationMatrix, context: EditContext) -> ActivationMatrix:
        delta = context.feature_deltas[self.feature_edit][self.layer - self.feature_edit.layer]
        return (rows + delta.to(rows.device)).to(rows.dtype)


class Intervention:
    """An edit with its layer, site and position. Interventions compose with `+` into one run.

    Args:
        edit: A function from `[row, width]` to `[row, width]` that treats each row independently.
        layer: The block index, from 0. A negative index counts from the last block.
        site: The activation, such as "resid_post", "mlp_out", "embed", `Heads(1)`, or "neurons"
            for the MLP's hidden units; or the name of any hook with a row for each token. With a
            `FeatureSpace`, the edit receives its features instead of activations.
        position: A token index, or one for each prompt: BOS is 0 if present, and -1 is the
            prompt's last token. "all" is every token, including those of an answer. When a `Task`
            is run, a slot of its template, such as "start", is that slot's last token. A table
            from `label_tokens` is its rows' tokens, and the edit may have a value for each row.

    Example:
        >>> ablation = tc.Intervention(torch.zeros_like, 8, site="mlp_out")
        >>> combined = ablation + tc.Intervention(torch.neg, 4, position=1)
        >>> [part.layer for part in combined.parts]
        [8, 4]
    """

    def __init__(
        self, edit: Edit, layer: int, *, site: Site = "resid_post", position: Position = -1
    ) -> None:
        if not callable(edit):
            raise InvalidTypeError(
                f"`edit` must be a function of activations; got {type(edit).__name__}."
            )
        part = BoundEdit(edit, layer, site, position)
        self.parts: tuple[BoundEdit, ...] = (part,)
        if isinstance(site, FeatureSpace):
            self.parts += tuple(
                _FeatureDeltaEdit(edit, output_layer, site.writes, position, part)
                for output_layer in range(site.layer, site.layer + site.n_written)
            )

    @property
    def primary_parts(self) -> list[BoundEdit]:
        """The parts, without those that only add the decoded change of a feature space."""
        return [part for part in self.parts if not isinstance(part, _FeatureDeltaEdit)]

    def with_edits(self, change: Callable[[Edit], Edit]) -> Intervention:
        """Return an intervention at the same hook sites, with `change(edit)` for each edit."""
        return _compose_edits([(change(part.edit), part.hook_site) for part in self.primary_parts])

    def resolve_layers(self, layer_count: int) -> Intervention:
        """Return this intervention with 0-based layers, for a model of `layer_count` blocks."""
        parts = self.primary_parts
        edits = [(part.edit, part.hook_site.resolve_layer(layer_count)) for part in parts]
        if all(part.layer is site.layer for part, (_, site) in zip(parts, edits, strict=True)):
            return self
        return _compose_edits(edits)

    def __add__(self, other: Intervention) -> Intervention:
        """Compose two interventions. At a shared hook site, the left one acts first."""
        if not isinstance(other, Intervention):
            return NotImplemented
        combined = object.__new__(Intervention)
        combined.parts = self.parts + other.parts
        return combined

    def __radd__(self, other: int) -> Intervention:
        return self if other == 0 else NotImplemented  # so that `sum` works

    def __repr__(self) -> str:
        return " + ".join(
            f"Intervention({part.edit!r}, layer={part.layer}, site={part.site!r}, "
            f"position={part.position if np.ndim(part.position) == 0 else '[…]'})"
            for part in self.primary_parts
        )


def as_intervention(
    edit: Edit | Intervention,
    layer: int | None,
    site: Site | None = None,
    position: Position | None = None,
    *,
    layer_count: int = 0,
) -> Intervention:
    """Return `edit` as an Intervention.

    Args:
        edit: An Intervention, or a bare edit.
        layer, site, position: The hook site of a bare edit; None if the caller omitted one. An
            omitted `layer` comes from `site`, or else from the edit's provenance.
        layer_count: The model's depth, to compare a negative `layer` with an Intervention's.
    """
    if isinstance(edit, Intervention):
        for part in edit.primary_parts:
            _check_no_conflict(part.hook_site, layer, site, position, layer_count)
        return edit
    if layer is None and site is not None:
        layer = get_site_layer(site)
    if layer is None:
        layer, site = _infer_layer_and_site(edit, site)
    site = "resid_post" if site is None else site
    return Intervention(edit, layer, site=site, position=-1 if position is None else position)


def _compose_edits(edits: list[tuple[Edit, HookSite]]) -> Intervention:
    first, *rest = (
        Intervention(edit, hook_site.layer, site=hook_site.site, position=hook_site.position)
        for edit, hook_site in edits
    )
    return sum(rest, first)


def _infer_layer_and_site(edit: Edit, site: Site | None) -> tuple[int, Site]:
    """Return the only layer in the provenance of `edit`, with `site` or else its only site."""
    provenance = get_provenance(edit)
    inferred = provenance and provenance.infer_layer_and_site(site)
    if inferred:
        return inferred
    raise InvalidValueError(
        "`layer` is required unless `edit` is an Intervention, or its provenance names exactly one "
        f"layer and site; got layer=None, edit={edit!r}. Pass `layer`."
    )


def _check_no_conflict(
    hook_site: HookSite,
    layer: int | None,
    site: Site | None,
    position: Position | None,
    layer_count: int,
) -> None:
    """Raise if an argument that is not None differs from the same field of `hook_site`."""
    is_same_layer = layer is None or (
        HookSite(layer).resolve_layer(layer_count).layer
        == hook_site.resolve_layer(layer_count).layer
    )
    if isinstance(site, str) and isinstance(hook_site.site, str):
        is_same_site = normalize_site(site) == normalize_site(hook_site.site)
    else:
        is_same_site = site is None or site == hook_site.site
    is_same_position = position is None or np.array_equal(position, hook_site.position)
    for name, value, is_equal in (
        ("layer", layer, is_same_layer),
        ("site", site, is_same_site),
        ("position", position, is_same_position),
    ):
        if not is_equal:
            raise InvalidValueError(
                f"{name}={value!r:.60} conflicts with the Intervention, which has its own "
                f"{name}={getattr(hook_site, name)!r:.60}. Omit `{name}`, or pass the bare edit."
            )
