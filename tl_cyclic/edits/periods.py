"""Ablate a probe's periods or their complement, to test their necessity and sufficiency."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe, as_periods, format_periods

from .arguments import DeviceConstants, as_rows, check_width
from .fourier import drop_unreadable_periods
from .intervention import upcast_to_float32
from .spaces import ActivationMatrix
from .swap import sample_random_basis


class RemovePeriods:
    """An edit that mean-ablates some periods: it sets their readouts to their means.

    The readouts of the probe's other periods are unchanged.

    Args:
        probe: A fitted `FourierProbe`, or a pipeline of linear steps that ends in one.
        periods: A subset of the probe's periods. The default is every readable period.
        seed: The seed of a random subspace of the same rank that replaces the periods' subspace.
            `placebo` sets it.

    Example:
        >>> numbers = np.arange(200)
        >>> rng = np.random.default_rng(0)
        >>> circle = np.c_[np.cos(numbers * np.pi / 5), np.sin(numbers * np.pi / 5)]
        >>> rows = circle @ rng.normal(size=(2, 16)) + rng.normal(size=(200, 16)) / 100
        >>> probe = tc.FourierProbe([10]).fit(rows, numbers)
        >>> edit = tc.edits.RemovePeriods(probe)
        >>> round(float(probe.transform(edit(rows)).std()), 1)
        0.0
        >>> round(float(probe.transform(edit.placebo()(rows)).std()), 1)
        0.6
    """

    def __init__(
        self,
        probe: FourierProbe,
        periods: Iterable[float] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self.probe = resolve_estimator(probe, FourierProbe)
        self.seed = seed
        self.provenance = self.probe.provenance_
        readable = drop_unreadable_periods(self.probe)
        features = readable.features_
        self.periods = features.periods if periods is None else as_periods(periods)
        period_indices = list(map(features.get_period_index, self.periods))
        feature_mask = np.isin(features.period_index, period_indices)
        if seed is None:
            response = readable.patterns_ @ readable.coef_.T
            read_matrix = readable.coef_[feature_mask].T
            write_matrix = np.linalg.solve(response, readable.patterns_)[feature_mask]
        else:
            rank = int(feature_mask.sum())
            rng = np.random.default_rng(seed)
            read_matrix = sample_random_basis(len(readable.mean_), rank, rng).numpy()
            write_matrix = read_matrix.T
        self._constants = DeviceConstants(readable.mean_, read_matrix, write_matrix)

    def __call__(self, rows: ActivationMatrix) -> ActivationMatrix:
        rows = as_rows(rows)
        check_width(rows, len(self.probe.mean_), "probe")
        h = upcast_to_float32(rows)
        mean, read_matrix, write_matrix = self._constants.to(h)
        projection = (h - mean) @ read_matrix @ write_matrix
        return self._ablate(h, mean, projection).to(rows.dtype)

    def _ablate(
        self, rows: ActivationMatrix, mean: Tensor, projection: ActivationMatrix
    ) -> ActivationMatrix:
        return rows - projection

    def placebo(self, seed: int = 0) -> RemovePeriods:
        """Return the same edit of a random subspace of the same rank."""
        return type(self)(self.probe, self.periods, seed=seed)

    def __repr__(self) -> str:
        placebo = "" if self.seed is None else f".placebo({self.seed})"
        return f"{type(self).__name__}({format_periods(self.periods)}){placebo}"


class KeepPeriods(RemovePeriods):
    """An edit that keeps some periods, and mean-ablates the rest of the activations.

    It has the arguments and the `placebo` method of `RemovePeriods`.

    Example:
        >>> numbers = np.arange(200)
        >>> rng = np.random.default_rng(0)
        >>> circle = np.c_[np.cos(numbers * np.pi / 5), np.sin(numbers * np.pi / 5)]
        >>> rows = circle @ rng.normal(size=(2, 16)) + rng.normal(size=(200, 16)) / 100
        >>> edited = tc.edits.KeepPeriods(tc.FourierProbe([10]).fit(rows, numbers))(rows)
        >>> int(torch.linalg.matrix_rank(edited - edited.mean(0), rtol=1e-6))
        2
    """

    def _ablate(
        self, rows: ActivationMatrix, mean: Tensor, projection: ActivationMatrix
    ) -> ActivationMatrix:
        return mean + projection
