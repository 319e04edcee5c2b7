"""A normalization layer as a linear map, with its scale frozen and its gain measured."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from .hooks import copy_without_hooks
from .interface import Model, get_input_device


class FrozenNorm(NamedTuple):
    """The map from `rows` to `gain * center(rows) / compute_scale(rows)`, plus a constant."""

    gain: Float[Tensor, " width"]
    is_centering: bool

    @classmethod
    @torch.no_grad()
    def from_module(cls, model: Model, norm: nn.Module | None) -> FrozenNorm | None:
        """Measure `norm` of any class, ignoring its hooks. Return None if there is no norm."""
        if norm is None:
            return None
        signs = torch.ones(model.cfg.d_model, dtype=torch.float32, device=get_input_device(model))
        signs[::2] = -1
        inputs = 64 * torch.stack([signs, -signs, signs + 1])  # far above any epsilon
        outputs = copy_without_hooks(norm)(inputs[None].to(model.cfg.dtype))[0].float()
        if torch.equal(outputs, inputs):
            return None
        tolerance = 1e-2 * float(outputs[0].abs().max())
        is_centering = bool(torch.allclose(outputs[2], outputs[0], atol=tolerance))
        unit_norm = cls(torch.ones_like(signs), is_centering)
        normalized = unit_norm.center(signs) / unit_norm.compute_scale(signs)
        gain = (outputs[0] - outputs[1]) / 2 / normalized.to(outputs)
        return cls(gain.cpu(), is_centering)

    def center(self, rows: Float[Tensor, "*row width"]) -> Float[Tensor, "*row width"]:
        """Subtract each row's mean, if the norm does."""
        return rows - rows.mean(dim=-1, keepdim=True) if self.is_centering else rows

    def compute_scale(self, rows: Float[Tensor, "*row width"]) -> Float[Tensor, "*row 1"]:
        """Return the root mean square by which the norm divides each row."""
        return self.center(rows).square().mean(dim=-1, keepdim=True).sqrt()

    def fold_into_directions(self, directions: Float[Tensor, "direction width"]) -> Tensor:
        """Map readout directions from the norm's output space to its input space, up to scale."""
        return self.center(directions * self.gain.to(directions))
