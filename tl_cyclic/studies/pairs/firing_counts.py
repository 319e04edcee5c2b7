"""Streaming counts of unit firings in pairs of texts, in memory independent of text length."""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from tl_cyclic.engine import BatchTokens, Job
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import get_input_device
from tl_cyclic.packing import DeviceCachedArray
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.signals import Tap
from tl_cyclic.tasks import Indices

N_TOP_TOKENS = 16
MAX_COUNTERS = 2**29  # texts × units, of 4 bytes each


class _BatchCounts(NamedTuple):
    """One tap's firing counts on one batch."""

    text_indices: Indices
    by_text: Int[np.ndarray, "text unit"]
    shared: Float[np.ndarray, "2 unit"]
    token_ids: Int[Tensor, " token"]
    by_token: Float[Tensor, "token unit"]


class _UnitCounts:
    """The accumulated counts of one group of units, such as a layer's neurons."""

    def __init__(self, units: pd.DataFrame, n_texts: int, device: torch.device) -> None:
        self.units = units
        self.shared = np.zeros((2, len(units)))
        self.firings = np.zeros((n_texts, len(units)), dtype=np.int32)
        self.top_ids = torch.full((N_TOP_TOKENS, len(units)), -1, device=device)
        self.top_counts = torch.zeros_like(self.top_ids, dtype=torch.float32)

    def update_top_tokens(
        self, token_ids: Int[Tensor, " token"], counts: Float[Tensor, "token unit"]
    ) -> None:
        """Merge `counts` into each unit's top tokens, on the model's device.

        `token_ids` must be ascending. An evicted token restarts from zero.
        """
        if not len(token_ids):
            return
        token_ids = token_ids.to(self.top_ids.device)
        indices = torch.searchsorted(token_ids, self.top_ids).clamp(max=len(token_ids) - 1)
        is_in_batch = token_ids[indices] == self.top_ids
        counts = counts.to(self.top_counts).scatter_add(0, indices, self.top_counts * is_in_batch)
        merged = torch.cat([self.top_counts.masked_fill(is_in_batch, -1), counts])
        self.top_counts, top_rows = merged.topk(N_TOP_TOKENS, dim=0)
        previous_ids = self.top_ids.gather(0, top_rows.clamp(max=N_TOP_TOKENS - 1))
        batch_ids = token_ids[(top_rows - N_TOP_TOKENS).clamp(min=0)]
        self.top_ids = torch.where(top_rows < N_TOP_TOKENS, previous_ids, batch_ids)


class FiringCounts:
    """An accumulator of firing counts by text, by token id, and on shared tokens.

    Args:
        job: A job whose prompts are the originals, followed by the transformed texts in that order.
        is_empty: Whether each prompt is a placeholder for an empty text, and so is not counted.

    Attributes:
        token_counts: The number of counted tokens in each text, `[2, pair]`.
        shared_token_count: The number of tokens that the two versions share, over all pairs.
    """

    def __init__(self, job: Job, is_empty: list[bool]) -> None:
        lengths = job.prompts.lengths
        self._device = get_input_device(job.model)
        self.n_pairs = len(lengths) // 2
        self._groups: dict[Callable, _UnitCounts] = {}
        self._text_offsets = lengths.cumsum() - lengths
        self._token_ids = np.hstack(job.prompts.tokens)
        text_indices = np.arange(len(lengths)).repeat(lengths)
        special_ids = [job.model.tokenizer.bos_token_id, job.model.tokenizer.pad_token_id]
        is_special = pd.Series(self._token_ids).isin(special_ids)
        is_counted = ~is_special & ~np.array(is_empty)[text_indices]
        pair_indices = text_indices % self.n_pairs
        count_in_pair = is_counted.groupby([pair_indices, self._token_ids]).transform("sum")
        count_in_text = is_counted.groupby([text_indices, self._token_ids]).transform("sum")
        # If one version has more copies of a token, each copy is shared fractionally.
        shared_fractions = ((count_in_pair - count_in_text) / count_in_text).clip(upper=1)
        self._shared_fractions = shared_fractions.where(is_counted, 0).to_numpy()
        self._is_counted = is_counted.to_numpy()
        self.token_counts = is_counted.groupby(text_indices).sum().to_numpy().reshape(2, -1)
        self.shared_token_count = round(self._shared_fractions.sum() / 2)

    @property
    def units(self) -> pd.DataFrame:
        """One row for each unit, in the order of `concatenate`."""
        return pd.concat([group.units for group in self._groups.values()], ignore_index=True)

    def build_reducer(self, batch: BatchTokens) -> Callable[[Tensor], _BatchCounts]:
        """Precompute the rows of `batch` that each count sums, and return the summing function."""
        token_indices = self._text_offsets[batch.prompt_indices] + batch.positions
        is_counted = self._is_counted[token_indices]
        token_indices = token_indices[is_counted]
        prompt_indices = batch.prompt_indices[is_counted]
        row_indices = batch.row_indices[is_counted]
        is_original = prompt_indices < self.n_pairs
        text_indices, text_codes = np.unique(prompt_indices, return_inverse=True)
        original_ids = self._token_ids[token_indices[is_original]]
        token_ids, token_codes = np.unique(original_ids, return_inverse=True)
        weights = np.zeros((2, prod(batch.shape)), dtype=np.float32)
        np.add.at(weights, (1 - is_original, row_indices), self._shared_fractions[token_indices])
        shared_weights = DeviceCachedArray(weights)
        source_rows = DeviceCachedArray(np.hstack([row_indices, row_indices[is_original]]))
        target_rows = DeviceCachedArray(np.hstack([text_codes, len(text_indices) + token_codes]))

        def count_firings(firings: Shaped[Tensor, "row unit"]) -> _BatchCounts:
            firings = firings.float()
            totals = firings.new_zeros(len(text_indices) + len(token_ids), firings.shape[1])
            totals.index_add_(0, target_rows.to(firings.device), source_rows.gather_rows(firings))
            totals = torch.cat([shared_weights.to(firings.device) @ firings, totals]).cpu()
            shared, by_text, by_token = totals.split([2, len(text_indices), len(token_ids)])
            return _BatchCounts(
                text_indices=text_indices,
                by_text=by_text.int().numpy(),
                shared=shared.numpy(),
                token_ids=torch.from_numpy(token_ids),
                by_token=by_token,
            )

        return count_firings

    def add_batch(self, tap: Tap, counts: _BatchCounts) -> None:
        """Add one batch's counts to the totals of the units of `tap`."""
        if tap.units not in self._groups:
            self._allocate_group(tap, counts.shared.shape[1])
        group = self._groups[tap.units]
        group.shared += counts.shared
        group.firings[counts.text_indices] += counts.by_text
        group.update_top_tokens(counts.token_ids, counts.by_token)

    def concatenate(
        self, name: Literal["firings", "shared", "top_ids", "top_counts"]
    ) -> Shaped[np.ndarray, "row unit"]:
        """Return the array called `name`, with all the units along its last axis."""
        return np.hstack([to_numpy(getattr(group, name)) for group in self._groups.values()])

    def _allocate_group(self, tap: Tap, n_units: int) -> None:
        total_units = n_units + sum(len(group.units) for group in self._groups.values())
        if total_units * 2 * self.n_pairs > MAX_COUNTERS:
            raise InvalidValueError(
                f"The counts for {self.n_pairs:,} pairs and at least {total_units:,} units exceed "
                f"the limit of {4 * MAX_COUNTERS // 2**30} GiB. Give `signal` fewer layers."
            )
        self._groups[tap.units] = _UnitCounts(tap.units(n_units), 2 * self.n_pairs, self._device)
