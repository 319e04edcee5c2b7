"""Prompts tokenized for one model, with their positions, locations and hashes."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int, UInt64

from tl_cyclic.edits import BoundEdit, Position, Site, get_input_site, normalize_site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    Model,
    check_model,
    get_edit_hook_name,
    get_model_fingerprint,
    unwrap_compiled_model,
)
from tl_cyclic.packing import TokenSequences
from tl_cyclic.provenance import FORMAT_2_KEY, ActivationLocation, ModelFingerprint, PromptKeys
from tl_cyclic.tasks import Task, TokenTable, as_conversation, is_conversation, split_variables

from .boundaries import align_trailing_whitespace
from .chat import ChatRenderer
from .padding import strip_padding
from .positions import (
    ALL_POSITIONS,
    TokenPositions,
    check_documents,
    describe_position,
    resolve_positions,
)
from .prompt_hashes import hash_prompts, match_format_2_keys
from .tokens import Prompts, find_token_indices, to_prompt_list, tokenize


class TokenizedPrompts:
    """Validated, tokenized prompts. Derived values are cached for every job that runs them.

    Attributes:
        inputs: The text or token ids of each prompt, with any chat template applied.
        tokens: The token ids of each prompt.
        lengths: The number of tokens in each prompt.
    """

    def __init__(self, model: Model, prompts: Prompts, prepend_bos: bool | None = None) -> None:
        check_model(model)
        self.model = unwrap_compiled_model(model)
        unpadded_prompts = strip_padding(model, prompts) if hasattr(prompts, "ndim") else prompts
        self.inputs = to_prompt_list(unpadded_prompts)
        self._conversations = []
        if is_conversation(self.inputs[0]):
            self._conversations = [
                as_conversation(prompt, f"Prompt {index}")
                for index, prompt in enumerate(self.inputs)
            ]
            texts = self._renderer.render_all(self._conversations)
            self.inputs = [texts[conversation] for conversation in self._conversations]
            prepend_bos = bool(
                prepend_bos
            )  # A chat template adds BOS itself, if the model has one.
        self.tokens = tokenize(model, self.inputs, prepend_bos)
        self._unaligned_lengths = np.fromiter(map(len, self.tokens), np.int64)
        self.lengths = self._unaligned_lengths
        self._task = prompts if isinstance(prompts, Task) else None
        if self._task and self._task.is_text and any(text[-1:].isspace() for text in self.inputs):
            choices = self._task.choices
            self.tokens = align_trailing_whitespace(model, self.inputs, self.tokens, choices)
            self.lengths = np.fromiter(map(len, self.tokens), np.int64)
        self._slot_positions: dict[str, TokenPositions] = {}
        self._hook_names: dict[tuple, str] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def caller_count(self) -> int:
        """The number of prompts or documents that the caller passed."""
        return len(self)

    def describe_prompt(self, index: int) -> str:
        """Return the name of a prompt in an error message."""
        return f"prompt {index}"

    def resolve_positions(self, position: Position) -> TokenPositions:
        """Resolve `position`, which may be the name of a slot if the prompts are a task."""
        if isinstance(position, TokenTable):
            check_documents(position, self.lengths, self.sequences.tokens)
        if self._task is None or not isinstance(position, str) or position == ALL_POSITIONS:
            return resolve_positions(position, self.lengths)
        if position not in self._slot_positions:
            indices = self._task.get_slot_character_indices(position)
            if self._conversations:
                indices = list(
                    map(self._renderer.find_character, self._conversations, indices, strict=True)
                )
            if self._task.is_text:
                indices_from_end = find_token_indices(self.model, self.inputs, indices)
                indices_from_start = self._unaligned_lengths + indices_from_end
                indices = np.minimum(indices_from_start, self.lengths - 1).tolist()
            self._slot_positions[position] = resolve_positions(indices, self.lengths)
        return self._slot_positions[position]

    def get_edit_hook_name(self, edit: BoundEdit) -> str:
        """Return the edit's hook name. It is cached, since a lookup can cost more than the edit."""
        key = (repr(edit.layer), get_input_site(edit.site), edit.site)
        if key not in self._hook_names:
            self._hook_names[key] = get_edit_hook_name(self.model, edit)
        return self._hook_names[key]

    def get_model_fingerprint(self, site: Site | None = None) -> ModelFingerprint:
        """Return the model's fingerprint, with `site` if one is given."""
        if site is None:
            return self._fingerprint
        return replace(self._fingerprint, site=normalize_site(site))

    def get_location(self, layer: int, site: Site, position: Position) -> ActivationLocation:
        """Return the location of the activations at `layer`, `site` and `position`."""
        is_last = self.resolve_positions(position).start_positions == self.lengths - 1
        token = describe_position(position, is_last)
        return ActivationLocation(self.get_model_fingerprint(site), layer, token)

    @cached_property
    def sequences(self) -> TokenSequences:
        """The token ids as one flat array."""
        return TokenSequences.from_lists(self.tokens)

    @cached_property
    def token_array(self) -> Int[np.ndarray, "prompt position"]:
        """The token ids as one array, which requires prompts of equal length."""
        if np.ptp(self.lengths):
            raise InvalidValueError(
                "These prompts must all have the same number of tokens; got "
                f"{self.lengths.min()} to {self.lengths.max()}."
            )
        return np.array(self.tokens)

    @cached_property
    def keys(self) -> PromptKeys:
        """Hashes of each prompt's tokens, and of its messages or else its text.

        The first identifies a prompt that is given as ids. The second does not depend on the
        tokenizer, the chat template or the template's variables.
        """
        bos = self._bos_token_id
        token_keys = hash_prompts(ids[1:] if ids[0] == bos else ids for ids in self.tokens)
        contents = self.inputs if isinstance(self.inputs[0], str) else self.tokens
        if self._conversations:
            contents = [split_variables(conversation)[1] for conversation in self._conversations]
        is_repeat = contents is self.tokens and all(ids[0] != bos for ids in self.tokens)
        return np.column_stack([token_keys, token_keys if is_repeat else hash_prompts(contents)])

    def find_training_prompts(
        self, training_keys: UInt64[np.ndarray, " key"] | None
    ) -> Bool[np.ndarray, " prompt"] | None:
        """Return which prompts are among a probe's `training_keys`, or None if that is unknown."""
        if training_keys is None:
            return None
        is_seen = np.isin(self.keys, training_keys).any(axis=1)
        if not self._conversations or FORMAT_2_KEY not in training_keys:
            return is_seen
        matches = match_format_2_keys(self._renderer, self._conversations, training_keys)
        return None if matches is None else is_seen | matches

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.model)

    @cached_property
    def _fingerprint(self) -> ModelFingerprint:
        return get_model_fingerprint(self.model, None, self.tokens[0][0] == self._bos_token_id)

    @cached_property
    def _bos_token_id(self) -> int | None:
        return getattr(self.model.tokenizer, "bos_token_id", None)
