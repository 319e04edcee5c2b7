"""Edits that are defined by a vector, or by one vector for each prompt."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import Provenance

from .arguments import as_rows, as_tensor, check_width
from .intervention import PromptEdit, upcast_to_float32
from .spaces import ActivationMatrix

Vectors = Float[Tensor, "*prompt width"]


class VectorEdit(PromptEdit):
    """The base class of edits that add to each row a function of the row and of its vector."""

    _parameter_name: ClassVar[str]
    _plural_noun: ClassVar[str] = "vectors"
    _subject: ClassVar[str] = "subspace"

    def __init__(self, vectors: Tensor | ArrayLike, provenance: Provenance | None) -> None:
        self._vectors = as_tensor(vectors)
        self.provenance = provenance
        if self._vectors.ndim not in (1, 2):
            raise InvalidValueError(
                f"`{self._parameter_name}` must have the shape [width] or [prompt, width], "
                f"not {list(self._vectors.shape)}."
            )
        self.differs_by_prompt = self._vectors.ndim == 2

    @abstractmethod
    def _compute_delta(self, rows: ActivationMatrix, vectors: Vectors) -> Vectors:
        """Return the change of `rows`. Both arguments have the same device and dtype."""

    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix:
        rows = as_rows(rows)
        check_width(rows, self._vectors.shape[-1], self._subject)
        if prompts is None:
            self.check(len(rows))
        is_indexed = self.differs_by_prompt and prompts is not None
        h = upcast_to_float32(rows)
        vectors = (self._vectors[prompts] if is_indexed else self._vectors).to(h)
        return (h + self._compute_delta(h, vectors)).to(rows.dtype)

    def check(self, n_prompts: int) -> None:
        """Raise an error unless there is a single vector, or one for each of `n_prompts`."""
        if self.differs_by_prompt and len(self._vectors) != n_prompts:
            raise InvalidValueError(
                f"`{self._parameter_name}` has {len(self._vectors)} {self._plural_noun} for "
                f"{n_prompts} prompts."
            )


class Add(VectorEdit):
    """An edit that adds a steering vector. Gradients reach the vector.

    Args:
        vector: The vector, of shape `[width]`, or one for each prompt.
        provenance: The location of the vector. The edit is rejected at any other.

    Example:
        >>> tc.edits.Add([1.0, 0.0, 2.0])(torch.ones(1, 3))
        tensor([[2., 1., 3.]])
    """

    _parameter_name = "vector"
    _subject = "vector"

    def __init__(self, vector: Tensor | ArrayLike, *, provenance: Provenance | None = None) -> None:
        super().__init__(vector, provenance)
        self.vector = self._vectors
        check_finite(self.vector, "vector")

    def _compute_delta(self, rows: ActivationMatrix, vectors: Vectors) -> Vectors:
        return vectors

    def __repr__(self) -> str:
        return f"Add(shape {list(self.vector.shape)})"


def check_finite(values: Tensor, name: str) -> None:
    """Raise `InvalidValueError` if the argument `name` contains NaN or infinity."""
    invalid_count = int((~torch.isfinite(values)).sum())
    if invalid_count:
        raise InvalidValueError(
            f"`{name}` must be finite, but {invalid_count} of its values are NaN or infinite."
        )
