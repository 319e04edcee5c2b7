"""The sweep of one layer. It has no side effects, so it can run in any process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import block_diag
from scipy.signal import find_peaks

from tl_cyclic.preprocessing import Array, find_massive_activations
from tl_cyclic.probes import (
    MAX_RELATIVE_ERROR,
    Alphas,
    DesignMatrix,
    Groups,
    PhaseFeatures,
    RidgeFactorization,
    RidgeFit,
    RowIndices,
    Splits,
    TargetColumns,
    factorize_ridge,
    fit_ridge,
    iter_indicator_columns,
    make_inner_splits,
)

from .band import Frequencies
from .detection import DetectionResult, PeriodDetector
from .residual_covariance import ResidualCovariance, ValueMatrix
from .variable import Variable

_CANDIDATE_COUNT = 3
# A sweep reports scores and not coefficients. Early layers are often too ill-conditioned for six
# digits at the smallest default penalty, and an SVD of each fold would double their time.
_MAX_SCORE_ERROR = 1e-3


@dataclass(frozen=True, eq=False)
class LayerScores:
    """The table columns and the detection result, if any, of one variable at one layer."""

    columns: dict[str, np.ndarray]
    detection: DetectionResult | None


@dataclass(frozen=True, eq=False)
class LayerSweep:
    """A sweep in which one factorization per fold serves every variable, period and permutation."""

    variables: Sequence[Variable]
    splits: Splits
    groups: Groups
    grid: Alphas | None
    detector: PeriodDetector | None

    def __call__(self, X: Float[Array, "row width"]) -> tuple[list[LayerScores], RowIndices]:
        """Return the scores of each variable, and the rows that were excluded as massive."""
        labels = [variable.value_indices for variable in self.variables]
        is_massive = find_massive_activations(X, *labels)
        is_included = ~is_massive & self.variables[0].is_inlier
        splits = [
            (train[is_included[train]], test[is_included[test]])
            for train, test in self.splits
            if is_included[test].any()
        ]
        if not is_included.all():  # overwrite excluded rows, which would reduce the precision
            X = X[np.where(is_included, np.arange(len(X)), is_included.argmax())]
        n_train = max(len(train) for train, _ in splits)
        max_error = _MAX_SCORE_ERROR if self.grid is None else MAX_RELATIVE_ERROR
        design = DesignMatrix(X, n_train, max_relative_error=max_error)
        folds = [factorize_ridge(design, train, self.grid) for train, _ in splits]

        parts = [_VariableTargets(variable, folds[0], self.detector) for variable in self.variables]
        offsets = np.cumsum([0, *(part.blocks[-1] + 1 for part in parts)])
        targets = TargetColumns(
            np.hstack([part.columns for part in parts]),
            np.concatenate([part.blocks + offsets[index] for index, part in enumerate(parts)]),
            block_diag(*(part.mixing for part in parts)),
        )
        fits = [
            fit_ridge(fold, targets, grid=self.grid, splits=self._make_inner_splits(fold))
            for fold in folds
        ]
        variable_indices = offsets.searchsorted(targets.blocks, "right") - 1
        test_sets = [test for _, test in splits]
        scores = [
            part.compute_scores(fits, test_sets, variable_indices == index, is_included)
            for index, part in enumerate(parts)
        ]
        return scores, np.flatnonzero(is_massive)

    def _make_inner_splits(self, fold: RidgeFactorization) -> Splits | None:
        groups = None if self.groups is None else self.groups[fold.train]
        return make_inner_splits(groups, self.grid)


class _VariableTargets:
    """One variable's targets at one layer: its periods, the number itself, and candidate periods.

    All frequencies are scored under one penalty. It must suit the encoded periods, which may be
    missing from the table, so the strongest ones in the first training fold are fitted too.
    """

    def __init__(
        self, variable: Variable, first_fold: RidgeFactorization, detector: PeriodDetector | None
    ) -> None:
        values = variable.distinct_values
        self.variable = variable
        self.detector = detector
        self.targets = variable.targets
        self.blocks = np.append(variable.features.period_index, len(variable.features.periods))
        columns, self.mixing = variable.target_factors
        if detector:
            self.projections = first_fold.project_indicators(variable.value_indices, len(values))
            candidates = PhaseFeatures.from_values(values, 1 / self._find_candidates(first_fold))
            candidate_columns = candidates(values)
            columns = np.hstack([columns, candidate_columns])
            self.mixing = block_diag(self.mixing, np.eye(len(candidates.period_index)))
            self.targets = np.hstack([self.targets, candidate_columns])
            self.blocks = np.append(self.blocks, self.blocks[-1] + 1 + candidates.period_index)
        self.columns = columns[variable.value_indices]

    def _find_candidates(self, fold: RidgeFactorization) -> Frequencies:
        """Find the frequencies with the best training fit, under an intermediate penalty."""
        variable = self.variable
        grid = variable.band.build_grid()
        eigenvalues = fold.s[fold.s > fold.noise_floor]  # most can be zero, as for sparse features
        alpha = np.median(eigenvalues) if eigenvalues.size else 1.0
        shrinkage = fold.compute_shrinkage(np.array([alpha]))[0]
        fitted = self.projections.T @ (shrinkage[:, None] * self.projections)
        counts = variable.count_values(fold.train)
        # With the fitted products as `Q`, the "error" of a frequency is its explained fraction.
        covariance = ResidualCovariance(variable.distinct_values, counts, fitted, fitted)
        explained = covariance.compute_residuals(grid).mean
        maxima = find_peaks(np.r_[0, explained, 0])[0] - 1
        return grid[maxima[np.argsort(-explained[maxima])[:_CANDIDATE_COUNT]]]

    def compute_scores(
        self,
        fits: Sequence[RidgeFit],
        test_sets: Sequence[RowIndices],
        target_mask: Bool[np.ndarray, " target"],
        is_included: Bool[np.ndarray, " row"],
    ) -> LayerScores:
        """Score the targets that `target_mask` selects, on each fold's test rows."""
        variable = self.variable
        features = variable.features
        n_features = len(features.period_index)  # also the index of the trend target
        squared_errors = []
        fold_r2 = []
        for fit, test in zip(fits, test_sets, strict=True):
            residuals = fit.factorization.predict(test, fit.solution[:, target_mask])
            residuals = residuals + fit.target_mean[target_mask]
            residuals -= self.targets[variable.value_indices[test]]
            squared_errors.append(np.einsum("rt,rt->t", residuals, residuals))
            error = squared_errors[-1][:n_features] / len(test)
            variance = variable.compute_variance(variable.targets, test)
            fold_r2.append(features.compute_r2_from_errors(error, variance[:n_features]))
        test_rows = np.concatenate(test_sets)
        error = np.sum(squared_errors, axis=0) / len(test_rows)
        variance = variable.compute_variance(self.targets, test_rows)
        variance = np.where(variance > 1e-18, variance, 0)
        alphas = np.array([fit.alphas[target_mask] for fit in fits])
        trend_r2 = 1 - error[n_features] / (variance[n_features] or 1)
        G = self._compute_mean_gram(fits[0].factorization.design, is_included)
        counts = variable.count_values(np.flatnonzero(is_included))
        mean_covariance = ResidualCovariance(variable.distinct_values, counts, G, G)
        columns = {
            "period": features.periods,
            "r2": features.compute_r2_from_errors(error[:n_features], variance[:n_features]),
            "r2_std": np.std(fold_r2, axis=0),
            "alpha": np.median(features.split_planes(alphas[:, :n_features]).max(axis=-1), axis=0),
            "trend_r2": np.full(len(features.periods), trend_r2),
            "power": mean_covariance.compute_power(1 / features.periods),
        }
        if not self.detector:
            return LayerScores(columns, None)

        # Each fold uses the median penalty of the best-decoded phase features.
        target_r2 = 1 - error / np.where(variance > 0, variance, np.inf) - (variance == 0)
        phase_r2 = np.delete(target_r2, n_features)
        is_decodable = phase_r2 >= min(phase_r2.max(), phase_r2.max() / 2)
        fold_alphas = np.median(np.delete(alphas, n_features, axis=1)[:, is_decodable], axis=1)
        folds = self._build_fold_covariances(fits, test_sets, fold_alphas, G)
        detection = self.detector.detect_periods(
            variable, folds, float(np.median(fold_alphas)), columns["r2"]
        )
        return LayerScores(columns, detection)

    def _build_fold_covariances(
        self,
        fits: Sequence[RidgeFit],
        test_sets: Sequence[RowIndices],
        alphas: Alphas,
        G: ValueMatrix,
    ) -> list[ResidualCovariance]:
        """Build the residual covariance of each fold's test rows, under the fold's penalty."""
        values = self.variable.distinct_values
        labels = self.variable.value_indices
        covariances = []
        for fit, alpha, test in zip(fits, alphas, test_sets, strict=True):
            fold = fit.factorization
            Q = fold.compute_indicator_errors(
                self.projections
                if fit is fits[0]
                else fold.project_indicators(labels, len(values)),
                labels,
                alpha,
                test,
            )
            counts = self.variable.count_values(test)
            covariances.append(ResidualCovariance(values, counts, Q.astype(np.float32), G))
        return covariances

    def _compute_mean_gram(
        self, design: DesignMatrix, is_included: Bool[np.ndarray, " row"]
    ) -> ValueMatrix:
        """Compute the Gram matrix of the values' mean activations."""
        labels = np.where(is_included, self.variable.value_indices, -1)
        chunks = iter_indicator_columns(labels, len(self.variable.distinct_values))
        weight_chunks = (Y / Y.sum(axis=0).clip(min=1) for Y in chunks)
        means = np.vstack([design.sum_weighted_rows(weights.T) for weights in weight_chunks])
        return means @ means.T
