"""Ablate a subspace, and sample random controls that remove as much variance."""

import numpy as np
import scipy.linalg
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.provenance import Provenance

from .arguments import as_rows, as_tensor
from .intervention import upcast_to_float32
from .matched_subspaces import sample_matched_bases
from .spaces import ActivationMatrix
from .swap import Basis, project_rows
from .vectors import VectorEdit, Vectors, check_finite

_RANK_TOLERANCE = 1e-5  # the norm of a unit column outside the span of the preceding columns


class Project(VectorEdit):
    """An edit that sets an activation's coordinates in a subspace to those of a center.

    With `P` as the orthogonal projector, `h` becomes `h + P(center − h)`. Gradients reach `basis`
    and `center`.

    Args:
        basis: Columns that span the subspace, of shape `[width, rank]`. They need not be
            orthonormal or linearly independent.
        center: A vector of shape `[width]`, such as the mean activation. The default is zero.
        max_distance: Rows farther than this from `center`, such as those with a massive
            activation, are left unchanged. By default every row is edited.
        provenance: The location of the subspace. The edit is rejected at any other.

    Example:
        >>> project = tc.edits.Project([[2.0], [0.0], [0.0]], center=[7.0, 8.0, 9.0])
        >>> project(torch.ones(1, 3))
        tensor([[7., 1., 1.]])
    """

    _parameter_name = "center"

    def __init__(
        self,
        basis: Basis | ArrayLike,
        center: Float[Tensor, " width"] | ArrayLike | None = None,
        *,
        max_distance: float | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self.basis = upcast_to_float32(as_tensor(basis))
        self.center = None if center is None else as_tensor(center)
        self.max_distance = max_distance
        if self.basis.ndim != 2:
            raise InvalidValueError(f"`basis` must be [width, rank], not {list(self.basis.shape)}.")
        origin = self.basis.new_zeros(len(self.basis)) if self.center is None else self.center
        if origin.shape != self.basis.shape[:1]:
            raise InvalidValueError(
                f"`center` must have the shape [{len(self.basis)}], as `basis` is [width, rank] = "
                f"{list(self.basis.shape)}, not {list(origin.shape)}."
            )
        if max_distance is not None and not max_distance > 0:
            raise InvalidValueError(f"`max_distance` must be positive or None, not {max_distance}.")
        check_finite(self.basis, "basis")
        check_finite(origin, "center")
        super().__init__(origin, provenance)
        self._column_indices = _find_independent_columns(to_numpy(self.basis))
        with torch.inference_mode(False):  # autograd cannot save inference tensors
            self._orthonormal_basis = self._orthonormalize().detach()

    @property
    def rank(self) -> int:
        """The dimension of the subspace."""
        return len(self._column_indices)

    def _orthonormalize(self) -> Basis:
        columns = self.basis.cpu().double()[:, self._column_indices.tolist()]
        return torch.linalg.qr(columns).Q.to(self.basis)

    def _is_edited(self, offsets: ActivationMatrix) -> Bool[Tensor, " row"]:
        return offsets.norm(dim=-1) <= (self.max_distance or torch.inf)

    def _compute_delta(self, rows: ActivationMatrix, vectors: Vectors) -> Vectors:
        # An optimizer changes a trainable basis between calls.
        basis = self._orthonormalize() if self.basis.requires_grad else self._orthonormal_basis
        offsets = vectors - rows
        delta = project_rows(offsets, basis)
        return delta if self.max_distance is None else delta * self._is_edited(offsets)[..., None]

    def sample_controls(
        self,
        rows: ActivationMatrix | ArrayLike | None = None,
        count: int = 5,
        *,
        seed: int = 0,
        mean: Float[ArrayLike, " width"] | None = None,
        covariance: Float[ArrayLike, "width width"] | None = None,
    ) -> list[Project]:
        """Return the same edit of random subspaces that each remove as much variance.

        The variance is the mean squared change of the rows, so it is measured about `center`.
        Each subspace is orthogonal to this one, and has its rank unless that is too small to hold
        the variance. If this one holds over half of the variance, each spans all the rest.

        Args:
            rows: The activations on which the variance is matched, of shape `[row, width]`.
            count: The number of controls.
            seed: The seed of the subspaces.
            mean, covariance: The moments of the activations, as an alternative to `rows`.

        Example:
            >>> rows = torch.randn(100, 8)
            >>> project = tc.edits.Project(torch.ones(8, 1), rows.mean(0))
            >>> [control] = project.sample_controls(rows, count=1)
            >>> round(float((control(rows) - rows).norm() / (project(rows) - rows).norm()), 2)
            1.0
        """
        width = len(self.basis)
        arguments = {"rows": rows, "mean": mean, "covariance": covariance}
        arrays = {name: as_rows(value) for name, value in arguments.items() if value is not None}
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        has_moments = shapes == {"mean": [width], "covariance": [width, width]}
        if not has_moments and (list(shapes) != ["rows"] or shapes["rows"][1:] != [width]):
            raise InvalidValueError(
                f"Pass either `rows` of shape [row, {width}], or `mean` of shape [{width}] and "
                f"`covariance` of shape [{width}, {width}]; got the shapes {shapes}."
            )
        for name, array in arrays.items():
            check_finite(array, name)
        center = to_numpy(self._vectors).astype(np.float64)
        basis = to_numpy(self._orthonormalize()).astype(np.float64)
        rng = np.random.default_rng(seed)
        if has_moments:
            offset = to_numpy(arrays["mean"]) - center
            moments = to_numpy(arrays["covariance"]) + np.outer(offset, offset)
            bases = sample_matched_bases(None, basis, count, rng, covariance=moments)
        else:
            offsets = to_numpy(arrays["rows"]) - center
            offsets = offsets[self._is_edited(torch.from_numpy(offsets)).numpy()]
            if not len(offsets):
                raise InvalidValueError(
                    f"None of `rows` is within max_distance={self.max_distance} of `center`."
                )
            bases = sample_matched_bases(offsets, basis, count, rng, is_centered=True)
        return [
            Project(
                torch.from_numpy(columns).to(self.basis),
                self.center,
                max_distance=self.max_distance,
                provenance=self.provenance,
            )
            for columns in bases
        ]

    def __repr__(self) -> str:
        return f"Project(rank {self.rank}, to {'zero' if self.center is None else 'a center'})"


def _find_independent_columns(basis: Float[np.ndarray, "width column"]) -> Int[np.ndarray, " rank"]:
    """Return the indices of a maximal set of linearly independent columns, at any scale."""
    columns = basis.astype(np.float64)
    norms = np.linalg.norm(columns, axis=0)
    triangle, pivots = scipy.linalg.qr(columns / np.where(norms, norms, 1), mode="r", pivoting=True)
    return pivots[: int((np.abs(np.diag(triangle)) > _RANK_TOLERANCE).sum())]
