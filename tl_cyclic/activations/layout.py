"""The array shapes of a recording, and the index of each recorded token in them."""

from functools import cached_property
from math import prod

import numpy as np
from jaxtyping import Int

from tl_cyclic.engine import EditedOutput, Job, PrefillOutput
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import get_site_width
from tl_cyclic.tokenization import TablePositions

PerToken = Int[np.ndarray, " token"]

_BYTES_PER_VALUE = 4  # float32


class RecordingLayout:
    """The layout of the activations that `job` records.

    Attributes:
        source, token: The provenance of the activations, as in `Activations`.
        shapes: The array shape of each layer. A job that records its plans has a first axis of
            them. The next axis has the prompts, or the rows of a token table.
    """

    def __init__(self, job: Job) -> None:
        last_hook = job.last_recorded_hook
        location = job.prompts.get_location(last_hook.layer, last_hook.site, last_hook.position)
        self.job = job
        self.source = location.source
        self.token = location.token
        selection = last_hook.token_positions
        self._selection = selection
        batch_shape = [len(job.plans)] if job.records_plans else []
        batch_shape.append(len(self.row_prompt_indices))
        if selection.is_all:
            batch_shape.append(int(job.prompts.lengths.max()))
        self.shapes = {
            spec.layer: (
                *batch_shape,
                1 if job.is_loss else get_site_width(job.model, spec.layer, spec.site),
            )
            for spec in job.recorded_hooks
        }

    @cached_property
    def row_prompt_indices(self) -> Int[np.ndarray, " row"]:
        """The index of the job's prompt that each row is read in."""
        prompt_indices = np.arange(len(self.job.prompts))
        if not isinstance(self._selection, TablePositions):
            return prompt_indices
        return self._selection.find_keys(prompt_indices)[0][self._selection.row_indices.argsort()]

    def get_row_indices(self, output: PrefillOutput | EditedOutput) -> tuple[PerToken, ...]:
        """Return the index of the rows of `output` into a layer's array.

        The index of a clean run has no entry for the axis of plans.
        """
        selection = self._selection
        prompt_indices = np.array(output.prompt_indices)
        index: tuple[PerToken, ...]
        if isinstance(selection, TablePositions):
            sequences, key_indices = selection.find_keys(prompt_indices)
            index = (selection.row_indices[key_indices],)
        else:
            lengths = self.job.prompts.lengths[prompt_indices]
            sequences, positions = selection.get_token_indices(prompt_indices, lengths)
            index = (prompt_indices[sequences], positions)[: 1 + selection.is_all]
        if isinstance(output, PrefillOutput):
            return index
        return tuple(axis[output.token_mask] for axis in (output.plan_indices[sequences], *index))

    def check_capacity(self, free_bytes: int, storage_name: str, hint: str) -> None:
        """Raise `InvalidValueError` if the arrays need more than `free_bytes`."""
        required_bytes = _BYTES_PER_VALUE * sum(map(prod, self.shapes.values()))
        if required_bytes > free_bytes:
            raise InvalidValueError(
                f"{len(self.shapes)} layers of {list(max(self.shapes.values()))} would take "
                f"{required_bytes / 2**30:,.1f} GiB, but {storage_name} has "
                f"{free_bytes / 2**30:,.1f} GiB free. {hint}, or fewer prompts or tokens."
            )
