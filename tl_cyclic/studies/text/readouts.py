"""Score the layers, the curve and the controls of the text study on held-out groups."""

from dataclasses import dataclass
from itertools import batched

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic.edits import Site
from tl_cyclic.geometry import CurveProbe, ValueSums, assign_folds
from tl_cyclic.models import Model, get_site_width
from tl_cyclic.probes import MIN_FOLD_COUNT
from tl_cyclic.stats import Estimate
from tl_cyclic.tasks import TokenTable

from .samples import shuffle_windows
from .streaming import (
    RowIndices,
    encode_labels,
    estimate_r2,
    estimate_sum_bytes,
    score_ridge,
    stream_sums,
)

MAX_SUM_BYTES = 2**31  # of one pass; further layers take another pass
_MAX_STORED_ROWS = 5000
_BINS_PER_OCTAVE = (4, 16)


@dataclass(frozen=True, eq=False)
class LayerFit:
    """One layer's sums and ridge R², with a bounded sample of its rows and their indices."""

    layer: int
    sums: ValueSums
    r2: Estimate
    sample_indices: RowIndices
    sample: Float[np.ndarray, "row width"]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The labelled rows outside the test groups, with the fold index of each."""

    tokens: TokenTable
    label: str
    period: float | None
    folds: RowIndices

    @property
    def labels(self) -> Float[np.ndarray, " row"]:
        """The label of each row."""
        return self.tokens.table[self.label].to_numpy(np.float64)

    def sample_windows(
        self, group_codes: RowIndices, row_count: int, rng: np.random.Generator
    ) -> TrainingRows:
        """Return about `row_count` rows of random windows, in the fewest folds."""
        folds = assign_folds(group_codes, MIN_FOLD_COUNT)
        order = shuffle_windows(self.tokens, rng)
        fold_size = -(-row_count // MIN_FOLD_COUNT)
        indices = np.concatenate(
            [order[folds[order] == fold][:fold_size] for fold in range(MIN_FOLD_COUNT)]
        )
        return TrainingRows(self.tokens[indices], self.label, self.period, folds[indices])

    def fit_layers(
        self, model: Model, layers: list[int], site: Site, rng: np.random.Generator | None = None
    ) -> tuple[dict[int, Estimate], LayerFit]:
        """Return each layer's ridge R², and the best fit. Rows are sampled only with an `rng`."""
        is_stored = np.zeros(len(self.tokens), dtype=bool)
        if rng:
            is_stored[rng.permutation(len(is_stored))[:_MAX_STORED_ROWS]] = True
        blocks: dict[int, list] = {layer: [] for layer in layers}

        def store_rows(layer: int, indices: RowIndices, X: Float[np.ndarray, "row width"]) -> None:
            blocks[layer].append((indices[is_stored[indices]], X[is_stored[indices]]))

        width = max(get_site_width(model, layer, site) for layer in layers)
        layer_bytes = estimate_sum_bytes(width, int(self.folds.max()) + 1)
        scores = {}
        fits: list[LayerFit] = []
        for batch in batched(sorted(layers), max(MAX_SUM_BYTES // layer_bytes, 1), strict=False):
            sums = stream_sums(
                model, self.tokens, self.label, self.folds, batch, site, self.period, store_rows
            )
            for layer in batch:
                scores[layer] = score_ridge(sums[layer])
                indices, sample = map(np.concatenate, zip(*blocks.pop(layer), strict=True))
                fits.append(LayerFit(layer, sums.pop(layer), scores[layer], indices, sample))
                fits = [max(fits, key=lambda fit: fit.r2.statistic)]
        return scores, fits[0]

    def predict_held_out(self, fit: LayerFit) -> pd.DataFrame:
        """Return `TextStudy.predictions`: each sampled row, decoded by the other folds' curve."""
        folds = self.folds[fit.sample_indices]
        predictions = np.zeros(len(folds))
        for fold in np.unique(folds):
            training_folds = np.setdiff1d(self.folds, fold).tolist()
            curve = CurveProbe(self.period).fit_sums(fit.sums, folds=training_folds)
            predictions[folds == fold] = curve.predict(fit.sample[folds == fold])
        labels = self.labels[fit.sample_indices]
        table = self.tokens.table.iloc[fit.sample_indices][["document", "position", "token"]]
        return table.reset_index(drop=True).assign(
            fold=folds,
            label=labels if self.period is None else labels % self.period,
            prediction=predictions,
        )

    def score_predictions(self, table: pd.DataFrame) -> Estimate:
        """Return the R² of a table from `predict_held_out`, as `CurveProbe.score` defines it."""
        targets = encode_labels(table["label"].to_numpy(), self.period)
        baseline = targets.mean(axis=0)
        if self.period is not None:  # the best constant prediction is on the unit circle
            baseline = encode_labels(np.arctan2(baseline[1:], baseline[:1]), 2 * np.pi)
        predictions = encode_labels(table["prediction"].to_numpy(), self.period)
        return _score_residuals(targets, predictions, baseline, table["fold"].to_numpy())

    def score_position(self) -> Estimate:
        """Return the held-out R² of the index in the window alone, at its best resolution."""
        documents, positions = self.tokens.locate_rows()
        windows, window_indices = self.tokens.corpus.find_windows(documents, positions)
        offsets = positions - windows.starts[window_indices]
        binned = [(count * np.log2(offsets + 1)).astype(int) for count in _BINS_PER_OCTAVE]
        return max(self._score_lookup(codes) for codes in [offsets, *binned])

    def score_token(self) -> Estimate:
        """Return the held-out R² of the token's identity alone."""
        documents, positions = self.tokens.locate_rows()
        corpus = self.tokens.corpus
        return self._score_lookup(corpus.token_ids[corpus.starts[documents] + positions])

    def _score_lookup(self, codes: RowIndices) -> Estimate:
        """Predict each code's mean in the other folds, shrunk by one row toward their mean."""
        targets = encode_labels(self.labels, self.period)
        predictions = np.zeros_like(targets)
        for fold in np.unique(self.folds):
            is_train = self.folds != fold
            counts = np.bincount(codes, is_train) + 1
            for column, values in enumerate(targets.T):
                sums = np.bincount(codes, values * is_train) + values[is_train].mean()
                predictions[~is_train, column] = (sums / counts)[codes[~is_train]]
        return _score_residuals(targets, predictions, targets.mean(axis=0), self.folds)


def _score_residuals(
    targets: Float[np.ndarray, "row target"],
    predictions: Float[np.ndarray, "row target"],
    baseline: Float[np.ndarray, "*row target"],
    folds: RowIndices,
) -> Estimate:
    errors = np.square(targets - predictions).sum(axis=1)
    return estimate_r2(errors, np.square(targets - baseline).sum(axis=1), folds)
