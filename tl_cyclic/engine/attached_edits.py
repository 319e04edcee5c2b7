"""Apply the edits from `edit_hooks` to a prefix tree.

An edited token gets an extra cache key, so that it shares its node only with tokens that receive
the same edit. Any prompt through a node can then represent all of them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from tl_cyclic.edits import (
    EditContext,
    FeatureDeltaCache,
    FeatureSpace,
    PromptEdit,
    resolve_prompt_subset,
)
from tl_cyclic.models import AttachedEdit, Hook, RowEdit, build_edit_hooks
from tl_cyclic.packing import PackedBatch, TreeTopology
from tl_cyclic.tokenization import TablePositions, TokenPositions

from .job import Job


class AttachedTreeEdits:
    """A job's attached edits, each with its positions."""

    def __init__(self, job: Job) -> None:
        self._model = job.model
        self._lengths = job.prompts.lengths
        self._edits: list[tuple[AttachedEdit, TokenPositions]] = []
        for edit in job.attached_edits or ():
            caller_indices = resolve_prompt_subset(edit.part, job.prompts.caller_count).indices
            position = edit.part.hook_site.select_prompts(caller_indices).position
            selection = job.prompts.resolve_positions(position)
            if selection.caller_indices is None and not isinstance(selection, TablePositions):
                selection = replace(selection, caller_indices=caller_indices)
            self._edits.append((edit, selection))

    def iter_cache_keys(
        self, prompt_indices: Int[np.ndarray, " sequence"]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the `extra_keys` of a `PrefixTree` of these prompts."""
        for attached, selection in self._edits:
            edit = attached.part.edit
            is_per_prompt = isinstance(edit, PromptEdit) and edit.differs_by_prompt
            keys = prompt_indices  # no two prompts share a table's tokens
            if selection.caller_indices is not None:
                keys = selection.caller_indices[prompt_indices] * is_per_prompt
            yield selection.start_positions[prompt_indices], keys

    def get_entry_layer(self, first_layer: int) -> int:
        """Return where to resume a run, so that it includes each cross-layer edit's input."""
        sites = (edit.part.site for edit, _ in self._edits)
        input_layers = (
            site.layer for site in sites if isinstance(site, FeatureSpace) and site.n_written > 1
        )
        return min([first_layer, *input_layers])

    def has_edit_at(self, layer: int) -> bool:
        return any(edit.part.layer == layer for edit, _ in self._edits)

    def build_hooks(
        self, topology: TreeTopology, batch: PackedBatch, entry_hook: str = ""
    ) -> list[Hook]:
        """Return the hooks for `batch`, whose input already includes the edits at `entry_hook`."""
        if not self._edits:
            return []
        nodes = slice(batch.node_range.start, batch.node_range.stop)
        prompt_indices = topology.prompt_indices[nodes]
        positions = topology.depths[nodes]
        is_generated = positions >= self._lengths[prompt_indices]
        feature_deltas = FeatureDeltaCache()
        row_edits = []
        for (hook_name, part, generated), selection in self._edits:
            # A generated token has the caller's index of its prompt's edited token.
            starts = selection.start_positions[prompt_indices]
            edited_positions = np.where(generated & is_generated, starts, positions)
            caller_indices = selection.find_caller_indices(prompt_indices, edited_positions)
            rows = np.flatnonzero(caller_indices >= 0)
            if rows.size and (hook_name != entry_hook or isinstance(part.site, FeatureSpace)):
                rows = rows[caller_indices[rows].argsort(kind="stable")]
                context = EditContext(caller_indices[rows], positions[rows], feature_deltas)
                row_edits.append((hook_name, RowEdit(part, rows, context)))
        return build_edit_hooks(self._model, row_edits)
