"""The norm-matched random control for an edit."""

import numpy as np
import torch
from jaxtyping import Int

from .arguments import as_rows
from .intervention import Edit, PromptEdit, apply_edit, get_provenance
from .spaces import ActivationMatrix


class Placebo(PromptEdit):
    """A control that moves each activation as far as an edit does, in a random direction.

    Args:
        edit: The edit whose norms are matched.
        seed: The seed that, with a prompt's index, determines that prompt's direction.

    Example:
        >>> placebo = tc.Placebo(lambda rows: rows + 1)
        >>> placebo(torch.zeros(1, 4)).norm().round()
        tensor(2.)
    """

    def __init__(self, edit: Edit, seed: int = 0) -> None:
        self.edit = edit
        self.seed = seed
        self.provenance = get_provenance(edit)

    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix:
        rows = as_rows(rows)
        if prompts is None:
            self.check(len(rows))
            prompts = np.arange(len(rows))
        distance = (apply_edit(self.edit, rows, prompts) - rows).norm(dim=-1, keepdim=True)
        generators = (np.random.default_rng([self.seed, int(prompt)]) for prompt in prompts)
        noise = np.stack([generator.standard_normal(rows.shape[-1]) for generator in generators])
        noise /= np.linalg.norm(noise, axis=-1, keepdims=True)
        return rows + distance * torch.from_numpy(noise).to(rows)

    def check(self, n_prompts: int) -> None:
        """Raise an error if the matched edit was built for another number of prompts."""
        if isinstance(self.edit, PromptEdit):
            self.edit.check(n_prompts)

    def __repr__(self) -> str:
        return f"Placebo({self.edit!r}, seed={self.seed})"
