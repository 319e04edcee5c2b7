"""Ablate neurons, or the units of any other site."""

from typing import Literal, get_args

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.provenance import Provenance

from .arguments import as_rows, as_tensor, check_width
from .spaces import ActivationMatrix

AblationMethod = Literal["zero", "mean", "flip", "keep_only"]
ABLATIONS: tuple[AblationMethod, ...] = get_args(AblationMethod)


class Ablation:
    """An edit that ablates some neurons, or the units of any other site.

    Args:
        units: The indices of the units.
        how: "zero" sets them to zero, "mean" sets them to their mean, and "flip" negates them.
            "keep_only" leaves them unchanged and sets all other units to zero.
        mean: The mean activation of every unit, of shape `[width]`. Only "mean" requires it.
        provenance: The location of the units. The edit is rejected at any other.

    Example:
        >>> tc.edits.Ablation([0, 2])(torch.ones(1, 4))
        tensor([[0., 1., 0., 1.]])

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """

    def __init__(
        self,
        units: ArrayLike,
        how: AblationMethod = "zero",
        *,
        mean: Float[Tensor, " width"] | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        if how not in ABLATIONS:
            raise InvalidValueError(f"`how` must be one of {list(ABLATIONS)}, not {how!r}.")
        if how == "mean" and mean is None:
            raise InvalidValueError(
                "how='mean' requires `mean`, such as `record(...)[layer].mean(0)`, not None."
            )
        self.units = as_tensor(units).flatten().clone()
        self.how = how
        self.provenance = provenance
        is_integer = not self.units.is_floating_point() and self.units.dtype != torch.bool
        if self.units.numel() and not is_integer:
            raise InvalidTypeError(f"`units` must be integer indices, not {self.units.dtype}.")
        self.mean = None if mean is None else as_tensor(mean)

    def __call__(self, rows: ActivationMatrix) -> ActivationMatrix:
        rows = as_rows(rows)
        width = rows.shape[-1]
        invalid_units = self.units[(self.units < 0) | (self.units >= width)]
        if invalid_units.numel():
            raise InvalidValueError(
                f"`units` must be in the range 0 to {width - 1}: this site has no unit "
                f"{int(invalid_units[0])}."
            )
        all_units = torch.arange(width, device=self.units.device)
        is_selected = torch.isin(all_units, self.units).to(rows.device)
        if self.how == "mean" and self.mean is not None:
            check_width(rows, len(self.mean), "mean")
            return torch.where(is_selected, self.mean.to(rows), rows)
        if self.how == "flip":
            return torch.where(is_selected, -rows, rows)
        return torch.where(is_selected if self.how == "zero" else ~is_selected, 0, rows)

    def __repr__(self) -> str:
        return f"Ablation({len(self.units)} units, {self.how!r})"
