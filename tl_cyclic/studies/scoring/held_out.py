"""Exclude a probe's training prompts from an evaluation."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import FourierProbe
from tl_cyclic.tokenization import TokenizedPrompts

HELD_OUT_UNKNOWN = "not known to be held out"


class HeldOutFilter:
    """A mask that selects one copy of each prompt that no probe was fitted on.

    A probe that was fitted on rows from `record` stores the hashes of its prompts. Any other probe
    can only match activations against its training rows. That fails at another hook site or in half
    precision, so the prompts are then not reported as held out.

    Args:
        prompts: The prompts to filter.
        probes: The probe of each layer.
        held_out_only: Whether to exclude the training prompts. Duplicates are always excluded.

    Attributes:
        selected_mask: Whether each prompt is selected.
        is_certain: Whether every selected prompt is known to be held out from every probe.
    """

    def __init__(
        self,
        prompts: TokenizedPrompts,
        probes: Mapping[int, FourierProbe],
        held_out_only: bool = True,
    ) -> None:
        _, first_indices = np.unique(prompts.keys[:, 0], return_index=True)
        self.selected_mask = np.zeros(len(prompts), dtype=bool)
        self.selected_mask[first_indices] = True
        self._distinct_count = len(first_indices)
        self._probes_without_prompts: dict[int, FourierProbe] = {}
        self.is_certain = True
        training_mask = np.zeros(len(prompts), dtype=bool)
        for layer, probe in probes.items():
            probe_mask = prompts.find_training_prompts(probe.provenance_.prompts)
            if probe_mask is not None:
                training_mask |= probe_mask
                continue
            self.is_certain = False
            if held_out_only:
                self._probes_without_prompts[layer] = probe
        if held_out_only:
            self.selected_mask &= ~training_mask
        elif training_mask[self.selected_mask].any():
            self.is_certain = False

    def exclude_training_rows(
        self,
        prompt_indices: Int[np.ndarray, " row"],
        activations: Mapping[int, Float[Tensor, "row width"]],
    ) -> None:
        """Deselect prompts whose activations match a training row of a probe without hashes."""
        for layer, probe in self._probes_without_prompts.items():
            is_training_row = probe.fingerprints_.match(activations[layer].numpy())
            self.selected_mask[prompt_indices] &= ~is_training_row

    @property
    def excluded_count(self) -> int:
        """The number of distinct prompts that were excluded as training prompts."""
        return self._distinct_count - int(self.selected_mask.sum())

    def get_row_indices(self) -> Int[np.ndarray, " selected"]:
        """Return the indices of the selected prompts. At least one must remain."""
        if not self.selected_mask.any():
            raise InvalidValueError(
                "`task` has no held-out prompts: the probe was fitted on all "
                f"{self._distinct_count} of them, or on prompts with identical activations. Use "
                "`train, test = task.split()`, fit on `train` and evaluate on `test`. To steer "
                "training prompts, pass held_out_only=False to `steering_matrix`."
            )
        return np.flatnonzero(self.selected_mask)
