"""An immutable, validated request: the prompts to run, and what to record, edit and score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import PurePath
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int
from torch import Tensor

from tl_cyclic.edits import BoundEdit, HookSite, Intervention, Position, Site, get_input_site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    AttachedEdit,
    Hook,
    Layers,
    Model,
    check_model,
    get_attached_edits,
    get_first_affected_layer,
    get_hook_names,
    has_third_party_code,
    unwrap_compiled_model,
)
from tl_cyclic.sites import SITES
from tl_cyclic.tasks import TokenTable
from tl_cyclic.tokenization import (
    NextTokenScorer,
    Prompts,
    Scorer,
    TokenizedPrompts,
    TokenPositions,
    WindowedPrompts,
    build_answer_scorers,
    check_context_length,
)


@dataclass(frozen=True, kw_only=True)
class HookSpec(HookSite):
    """A hook site that is resolved against a job's model and prompts."""

    hook_name: str
    token_positions: TokenPositions


@dataclass(frozen=True, eq=False)
class InterventionPlan:
    """One run of the model, with any number of edits.

    Attributes:
        edits: The edits, in the order in which they act.
        first_layer: The first block whose output the edits can change.
        first_positions: The first token of each prompt that the edits can change.
    """

    edits: tuple[tuple[HookSpec, BoundEdit], ...]
    first_layer: int
    first_positions: Int[np.ndarray, " prompt"]


class BatchTokens(NamedTuple):
    """The prompt tokens in one forward pass. Prompts with a common prefix can share rows."""

    prompt_indices: Int[np.ndarray, " token"]
    positions: Int[np.ndarray, " token"]
    row_indices: Int[np.ndarray, " token"]  # into the flattened batch
    shape: tuple[int, ...]


class ActivationReducer(Protocol):
    """A streaming reduction of the activations of a clean run.

    Attributes:
        is_tokenwise: Whether it treats each token independently, as a prefix tree requires.
    """

    is_tokenwise: bool

    def build_hooks(self, batch: BatchTokens, reduced_outputs: list, /) -> list[Hook]:
        """Return hooks that append to `reduced_outputs`. The last one to run stops the pass."""
        ...


@dataclass(frozen=True, eq=False)
class Job:
    """A request to the engine. Each `with_` method validates its input and returns a new job.

    Attributes:
        prompts: The tokenized prompts, and their model.
        readouts: The scorer of each prompt.
        attached_edits: The model's edits from `edit_hooks`. None disables them.
        recorded_hooks: The activations to record in the clean run.
        plans: The interventions to run.
        reducer: A reduction of the clean run's activations.
        entry_layers: The blocks at which edited runs can resume.
        cached_hooks: The site of each hook at which a derived job may record.
        vocabulary: The sorted token ids of a restricted softmax, or None for all.
        max_new_tokens: The number of tokens that may be generated after a prompt.
        records_plans: Whether each plan returns the recorded hooks, instead of scores.
        is_loss: Whether the recorded rows are reduced to the loss of their next tokens.
    """

    prompts: TokenizedPrompts
    readouts: Sequence[Scorer]
    attached_edits: tuple[AttachedEdit, ...] | None
    recorded_hooks: tuple[HookSpec, ...] = ()
    plans: tuple[InterventionPlan, ...] = ()
    reducer: ActivationReducer | None = None
    entry_layers: frozenset[int] = frozenset()
    cached_hooks: Mapping[str, Site] = field(default_factory=dict)
    vocabulary: Int[Tensor, " token"] | None = None
    max_new_tokens: int = 0
    records_plans: bool = False
    is_loss: bool = False

    @classmethod
    def from_prompts(cls, model: Model, prompts: Prompts, prepend_bos: bool | None = None) -> Job:
        """Tokenize `prompts`, for a job that scores every next token."""
        tokenized = TokenizedPrompts(model, prompts, prepend_bos)
        readouts = [NextTokenScorer(model)] * len(tokenized)
        return cls(tokenized, readouts, get_attached_edits(tokenized.model))

    @classmethod
    def from_table(cls, model: Model, table: TokenTable) -> Job:
        """Run the windows that hold the rows of `table`. The job records those rows."""
        check_model(model)
        model = unwrap_compiled_model(model)
        prompts = WindowedPrompts(model, table, is_truncated=not has_third_party_code(model))
        return cls(prompts, [NextTokenScorer(model)] * len(prompts), get_attached_edits(model))

    @property
    def model(self) -> Model:
        return self.prompts.model

    @property
    def has_hooks_or_patches(self) -> bool:
        """Whether the model's output depends on anything besides its weights."""
        return bool(self.attached_edits) or has_third_party_code(self.model)

    @property
    def raw_hook_names(self) -> set[str]:
        """The hooks that the job uses and that are not among `SITES`."""
        edit_specs = (spec for plan in self.plans for spec, _ in plan.edits)
        hooks = [(spec.hook_name, spec.site) for spec in (*self.recorded_hooks, *edit_specs)]
        hooks += self.cached_hooks.items()
        hooks += [(edit.hook, edit.part.site) for edit in self.attached_edits or ()]
        return {name for name, site in hooks if get_input_site(site) not in SITES}

    @property
    def last_recorded_hook(self) -> HookSpec:
        return max(self.recorded_hooks, key=lambda spec: spec.layer)

    def with_recording(
        self, layers: Layers, site: Site = "resid_post", position: Position = -1
    ) -> Job:
        """Record `site` at `position` in each of `layers`."""
        if isinstance(position, TokenTable):
            raise InvalidValueError(
                "To read the rows of a token table, pass it as the prompts, not as `position`."
            )
        if isinstance(self.prompts, WindowedPrompts):
            token_positions: TokenPositions = self.prompts.rows
        else:
            token_positions = self.prompts.resolve_positions(position)
        specs = tuple(
            HookSpec(layer, site, position, hook_name=name, token_positions=token_positions)
            for layer, name in get_hook_names(self.model, layers, site).items()
        )
        return replace(self, recorded_hooks=specs)

    def with_interventions(self, interventions: Iterable[Intervention | None]) -> Job:
        """Run one plan for each intervention. None is the unedited model."""
        plans = tuple(map(self._build_plan, interventions))
        entry_layers = self.entry_layers | {plan.first_layer for plan in plans}
        return replace(self, plans=plans, entry_layers=entry_layers)

    def with_recorded_interventions(self, interventions: Iterable[Intervention | None]) -> Job:
        """Read the recorded hooks under each intervention. None is the unedited model."""
        return replace(self.with_interventions(interventions), records_plans=True)

    def with_loss(self) -> Job:
        """Record the loss of the token after each row of the job's token table."""
        return replace(self.with_recording([-1]), is_loss=True)

    def with_cached_sites(self, layers: Layers, site: Site) -> Job:
        """Cache `site` in `layers`, so that derived jobs can record or edit any token there."""
        names = get_hook_names(self.model, layers, site)
        entry_layers = {get_first_affected_layer(layer, site) for layer in names}
        cached_hooks = {**self.cached_hooks, **dict.fromkeys(names.values(), site)}
        return replace(
            self, entry_layers=self.entry_layers | entry_layers, cached_hooks=cached_hooks
        )

    def with_readout(self, readout: NextTokenScorer) -> Job:
        """Score every prompt with `readout`."""
        return replace(self, readouts=[readout] * len(self.prompts))

    def with_answers(
        self, choices: Sequence[tuple], label_indices: tuple[int, ...] | None = None
    ) -> Job:
        """Score each prompt's `choices`. `label_indices` maps several spellings to one label."""
        prompts = self.prompts
        readouts = build_answer_scorers(
            self.model, prompts.inputs, prompts.tokens, choices, label_indices
        )
        max_lengths = {readout: max(map(len, readout.answer_prefixes)) for readout in set(readouts)}
        lengths = prompts.lengths + [max_lengths[readout] for readout in readouts]
        check_context_length(self.model, lengths, " with its answer")
        return replace(self, readouts=readouts)

    def with_generation(self, max_new_tokens: int) -> Job:
        """Keep the KV cache of every layer, so that generation can continue the prompts."""
        lengths = self.prompts.lengths + max_new_tokens
        check_context_length(self.model, lengths, " with its generated tokens")
        entry_layers = frozenset({self.model.cfg.n_layers})
        return replace(self, max_new_tokens=max_new_tokens, entry_layers=entry_layers)

    def compute_digest(self, model_name: str) -> str:
        """Hash the tokens, sites and dtype. Recordings store it, so its inputs must not change."""
        sites = [
            (
                spec.hook_name,
                str(spec.site),
                spec.token_positions.start_positions.tolist(),
                spec.token_positions.is_all,
            )
            for spec in self.recorded_hooks
        ]
        if isinstance(self.prompts, WindowedPrompts):
            rows = self.prompts.rows
            sites.append(("rows", "", np.append(rows.keys, rows.row_indices).tolist(), False))
        request = (
            PurePath(model_name).name.lower(),
            self.prompts.get_model_fingerprint().centred,
            str(self.model.cfg.dtype),
            self.prompts.tokens,
            sites,
            self.has_hooks_or_patches,
        )
        return sha256(repr(request).encode()).hexdigest()

    def _build_plan(self, intervention: Intervention | None) -> InterventionPlan:
        """Resolve and validate each part of `intervention`."""
        layer_count = self.model.cfg.n_layers
        first_layer = layer_count
        first_positions = self.prompts.lengths - 1
        edits = []
        for part in intervention.resolve_layers(layer_count).parts if intervention else ():
            spec = HookSpec(
                **vars(part.hook_site),
                hook_name=self.prompts.get_edit_hook_name(part),
                token_positions=self.prompts.resolve_positions(part.position),
            )
            part.check_provenance(
                partial(self.prompts.get_location, spec.layer, spec.site, spec.position)
            )
            part.check_prompt_count(self.prompts.caller_count)
            edits.append((spec, part))
            first_layer = min(first_layer, get_first_affected_layer(spec.layer, spec.site))
            first_positions = np.minimum(first_positions, spec.token_positions.start_positions)
        return InterventionPlan(tuple(edits), first_layer, first_positions)
