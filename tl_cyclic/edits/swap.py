"""Interchange interventions: copy the coordinates of a source activation in a subspace."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import Provenance

from .arguments import as_tensor
from .intervention import upcast_to_float32
from .spaces import ActivationMatrix
from .vectors import VectorEdit, Vectors

Basis = Float[Tensor, "width rank"]


class Swap(VectorEdit):
    """An edit that replaces an activation's component in a subspace with that of a source.

    With `R` as the basis, an activation `h` becomes `h + RRᵀ(source − h)`. Gradients reach `R`.

    Args:
        basis: An orthonormal basis of shape `[width, rank]`, or None to swap the whole vector.
        sources: The source activation, of shape `[width]`, or one for each prompt.
        provenance: The location of the subspace. The edit is rejected at any other.

    Example:
        >>> swap = tc.edits.Swap(torch.eye(3)[:, :1], torch.tensor([7.0, 8.0, 9.0]))
        >>> swap(torch.zeros(1, 3))
        tensor([[7., 0., 0.]])

    References:
        Geiger et al., on Distributed Alignment Search.
    """

    _parameter_name = "sources"
    _plural_noun = "sources"

    def __init__(
        self,
        basis: Basis | ArrayLike | None,
        sources: Tensor | ArrayLike,
        *,
        provenance: Provenance | None = None,
    ) -> None:
        super().__init__(sources, provenance)
        self.sources = self._vectors
        self.basis = None if basis is None else upcast_to_float32(as_tensor(basis))
        if self.basis is None:
            return
        if self.basis.ndim != 2 or len(self.basis) != self.sources.shape[-1]:
            raise InvalidValueError(
                f"`basis` must be [{self.sources.shape[-1]}, rank], not {list(self.basis.shape)}."
            )
        columns = self.basis.numpy(force=True)
        gram = columns.T @ columns
        identity = np.eye(len(gram))
        if not np.allclose(gram, identity, atol=1e-2):
            raise InvalidValueError(
                "`basis` must have orthonormal columns, as `torch.linalg.qr` returns, but its Gram "
                f"matrix differs from the identity by {np.abs(gram - identity).max():.3g}."
            )

    def _compute_delta(self, rows: ActivationMatrix, vectors: Vectors) -> Vectors:
        return vectors - rows if self.basis is None else project_rows(vectors - rows, self.basis)

    def __repr__(self) -> str:
        return f"Swap({'whole vector' if self.basis is None else f'rank {self.basis.shape[1]}'})"


def project_rows(rows: ActivationMatrix, basis: Basis) -> ActivationMatrix:
    """Return the component of `rows` in the span of the orthonormal `basis`."""
    basis = basis.to(rows)
    return rows @ basis @ basis.T


def sample_random_basis(width: int, rank: int, rng: np.random.Generator) -> Basis:
    """Return an orthonormal basis of a uniformly random subspace."""
    return torch.linalg.qr(torch.from_numpy(rng.standard_normal((width, rank))).float()).Q


def compute_union_basis(*bases: Basis) -> Basis:
    """Return an orthonormal basis of the sum of the subspaces that `bases` span."""
    directions, singular_values, _ = torch.linalg.svd(torch.hstack(bases), full_matrices=False)
    return directions[:, singular_values > 1e-4]
