"""Autograd for a `Curve`, which is evaluated and searched in NumPy.

A position on the curve is a NumPy value plus a `shift`: a tensor that equals zero and carries the
position's derivatives. So results are the same with gradients as without.
"""

from math import factorial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.geometry import Curve

Positions = Float[np.ndarray, " row"]
Shift = Float[Tensor, "row 1"]
Coordinates = Float[Tensor, "row axis"]

_SPLINE_DEGREE = 3
_NEWTON_STEPS = 2  # enough for exact first and second derivatives


def evaluate_curve(curve: Curve, positions: Positions, shift: Shift, order: int = 0) -> Coordinates:
    """Return the derivative of `curve` of that `order` at `positions + shift`.

    It is the Taylor series in `shift`, which is exact for a cubic. An open curve is constant
    beyond its ends.
    """
    clipped = positions if curve.closed else positions.clip(0, len(curve.points) - 1)
    shift = shift * shift.new_tensor(clipped == positions)[:, None]
    result = shift.new_tensor(curve.spline(clipped, order))
    for power in range(1, _SPLINE_DEGREE - order + 1):
        coefficients = curve.spline(clipped, order + power) / factorial(power)
        result = result + shift.new_tensor(coefficients) * shift**power
    return result


def compute_nearest_shift(curve: Curve, positions: Positions, coordinates: Coordinates) -> Shift:
    """Return the shift of `positions`, the nearest points of `curve` to `coordinates`.

    At a nearest point the residual is orthogonal to the tangent. Newton steps on that equation,
    started at its solution, give the solution's derivatives. An open curve's ends do not move.
    """
    is_interior = curve.closed | ((positions > 0) & (positions < len(curve.points) - 1))
    can_move = torch.tensor(is_interior[:, None], device=coordinates.device)
    shift = coordinates.new_zeros(len(coordinates), 1)
    for _ in range(_NEWTON_STEPS):
        point, tangent, acceleration = (
            evaluate_curve(curve, positions, shift, order) for order in range(3)
        )
        residual = coordinates - point
        slope = (residual * tangent).sum(dim=1, keepdim=True)
        curvature = (tangent.square() - residual * acceleration).sum(dim=1, keepdim=True)
        step = slope / torch.where(can_move & (curvature > 0), curvature, torch.inf)
        shift = shift + step - step.detach()
    return shift
