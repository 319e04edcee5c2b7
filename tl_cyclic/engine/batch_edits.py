"""Convert a job's intervention plans to the hooks of a forward pass."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.edits import ActivationMatrix, EditContext, FeatureDeltaCache, upcast_to_float32
from tl_cyclic.models import Hook, RowEdit, build_edit_hooks

from .job import Job

_NO_PLAN = -1

_PerSequence = Int[np.ndarray, " sequence"]


class BatchEdits:
    """The edits of a batch of (plan index, prompt index) pairs.

    Args:
        job: The job that has the plans and the prompts.
        pairs: The pairs. A plan index of None is the unedited model.
        positions: The token to edit for each pair, overriding the positions of its plan.
    """

    def __init__(
        self, job: Job, pairs: Sequence[tuple[int | None, int]], positions: ArrayLike | None = None
    ) -> None:
        self.job = job
        indices = [(_NO_PLAN if plan is None else plan, prompt) for plan, prompt in pairs]
        self.plan_indices, self.prompt_indices = np.array(indices).T
        self._positions = None if positions is None else np.asarray(positions)
        self._edit_norms: list[tuple[np.ndarray, Tensor]] = []

    def build_hooks(
        self,
        pair_indices: _PerSequence,
        offsets: _PerSequence,
        lengths: _PerSequence,
        token_range: range,
    ) -> list[Hook]:
        """Return the hooks for a pass whose flattened tokens are numbered by `token_range`.

        Sequence `i` belongs to the pair `pair_indices[i]`. It has `lengths[i]` tokens, which are
        numbered from `offsets[i]`.
        """
        plan_indices = self.plan_indices[pair_indices]
        prompt_indices = self.prompt_indices[pair_indices]
        # Rows are in prompt order, so that an edit written for the whole prompt list, such as
        # `lambda rows: sources`, is either correct or has the wrong shape.
        order = prompt_indices.argsort(kind="stable")
        row_edits = []
        for plan_index in np.unique(plan_indices[plan_indices != _NO_PLAN]):
            sequences = order[plan_indices[order] == plan_index]
            feature_deltas = FeatureDeltaCache()
            for spec, part in self.job.plans[plan_index].edits:
                indices, positions = spec.token_positions.get_token_indices(
                    prompt_indices[sequences], lengths[sequences]
                )
                caller_indices = spec.token_positions.find_caller_indices(
                    prompt_indices[sequences[indices]], positions
                )
                if self._positions is not None:
                    positions = self._positions[pair_indices[sequences]]
                rows = offsets[sequences[indices]] + positions - token_range.start
                is_in_pass = (rows >= 0) & (rows < len(token_range))
                if not is_in_pass.any():
                    continue
                row_sequences = sequences[indices[is_in_pass]]
                observer = partial(self._store_edit_norms, pair_indices[row_sequences])
                context = EditContext(
                    caller_indices[is_in_pass], positions[is_in_pass], feature_deltas, observer
                )
                row_edits.append((spec.hook_name, RowEdit(part, rows[is_in_pass], context)))
        return build_edit_hooks(self.job.model, row_edits)

    def get_relative_edit_norms(self) -> Float[np.ndarray, " pair"]:
        """Return ‖Δh‖/‖h‖ of the last edit of each pair, or 0 if it has none."""
        result = np.zeros(len(self.prompt_indices))
        if self._edit_norms:
            pair_indices, norms = zip(*self._edit_norms, strict=True)
            all_norms = torch.cat([chunk.to(norms[0]) for chunk in norms])
            result[np.hstack(pair_indices)] = all_norms.numpy(force=True)
        return result

    @torch.no_grad()
    def _store_edit_norms(
        self, pair_indices: np.ndarray, before: ActivationMatrix, after: ActivationMatrix
    ) -> None:
        before = upcast_to_float32(before)
        self._edit_norms.append((pair_indices, (after - before).norm(dim=-1) / before.norm(dim=-1)))
