"""The description of a forward pass that hooks need: its prompt, padding and generated tokens."""

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Int

from tl_cyclic.edits import FeatureDeltaCache, HookSite
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.tasks import TokenTable

from .positions import Mask, as_position_indices, resolve_positions
from .windows import WindowedPrompts

_PADDING_POSITION = -1


@dataclass(frozen=True, eq=False)
class ForwardContext:
    """One forward pass over a batch. Columns count from the start of the padded prompts.

    Attributes:
        prompt_mask: Which columns of the prompts are not padding. Later columns were generated.
        columns: The columns in the activation. Earlier ones are in the KV cache.
        prompt_indices: The caller's index of each row's prompt. Beams and samples share one.
        prompt_count: The number of prompts that the caller passed.
        first_new_column: The first column that no earlier step of this generation processed.
        padding_ambiguity: The reason why the ends of the prompts are unknown, or "".
        is_engine_batch: Whether the pass is a batch of `record`, `intervene` or a study.
        speculative_mode: The generation mode, if it processes tokens that it does not return.
        feature_deltas: The decoded changes of the feature-space edits in this pass.
        windows: The prompts that `prompt_indices` refer to, if the caller passed a token table.
    """

    prompt_mask: Mask
    columns: range
    prompt_indices: Int[np.ndarray, " row"]
    prompt_count: int
    first_new_column: int = 0
    padding_ambiguity: str = ""
    is_engine_batch: bool = False
    speculative_mode: str = ""
    feature_deltas: FeatureDeltaCache = field(default_factory=dict)
    windows: WindowedPrompts | None = None

    def get_token_positions(self) -> Int[np.ndarray, "row column"]:
        """Return the position of each token of the activation in its sequence; -1 for padding."""
        generated_count = max(self.columns.stop - self.prompt_mask.shape[1], 0)
        generated_mask = np.ones((len(self.prompt_mask), generated_count), dtype=bool)
        mask = np.hstack([self.prompt_mask, generated_mask])
        positions = np.where(mask, mask.cumsum(axis=1) - 1, _PADDING_POSITION)
        return positions[:, self.columns.start : self.columns.stop]

    def find_caller_indices(
        self, hook_site: HookSite, generated: bool
    ) -> Int[np.ndarray, "row column"]:
        """Return the index that a `PromptEdit` receives for each token, or -1 if not selected.

        A token is selected if it is at the position of `hook_site` or, if requested, generated.
        """
        position = hook_site.position
        positions = self.get_token_positions()
        prompt_indices = self.prompt_indices[:, None]
        lengths = self.prompt_mask.sum(axis=1)
        if self.windows:
            selection = self.windows.resolve_positions(position)
            return selection.find_caller_indices(prompt_indices, positions)
        if isinstance(position, TokenTable):
            self.check_padding()
            all_lengths = np.resize(position.corpus.lengths, self.prompt_count)
            all_lengths[self.prompt_indices] = lengths
            selection = resolve_positions(position, all_lengths)
            return selection.find_caller_indices(prompt_indices, positions)
        if (as_position_indices(position) < 0).any():
            self.check_padding()
        if np.shape(position) == (self.prompt_count,):
            position = hook_site.select_prompts(self.prompt_indices).position
        rows = np.arange(len(lengths))[:, None]
        is_selected = resolve_positions(position, lengths).find_caller_indices(rows, positions) >= 0
        is_selected |= generated & (positions >= lengths[:, None])
        return np.where(is_selected, prompt_indices, -1)

    def check_padding(self) -> None:
        """Raise if the last token of each prompt cannot be distinguished from padding."""
        if self.padding_ambiguity:
            raise InvalidValueError(
                f"Cannot tell where each prompt ends: {self.padding_ambiguity}. Pass the model an "
                "attention_mask, or pass positions counted from the start, one for each row."
            )

    def advance(self, column_count: int, stop: int | None = None) -> ForwardContext:
        """Return the context of the next generation step, which has `column_count` columns.

        The step ends before the column `stop`. If that is unknown, a step that is longer than the
        sequence so far is the whole sequence, and any other step continues the KV cache.
        """
        previous_stop = self.columns.stop
        if not stop:
            stop = column_count if column_count > previous_stop else previous_stop + column_count
        columns = range(stop - column_count, stop)
        return replace(self, columns=columns, first_new_column=previous_stop, feature_deltas={})
