"""Accumulate sums over a corpus in place of its activations, and score a ridge probe from them."""

from collections.abc import Callable
from numbers import Integral, Real

import numpy as np
import pandas as pd
import psutil
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from tl_cyclic.activations import stream_activations
from tl_cyclic.edits import ActivationMatrix, Site
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.geometry import ValueSums, assign_folds
from tl_cyclic.models import (
    Layers,
    Model,
    check_model,
    get_hook_names,
    get_model_fingerprint,
    get_site_width,
)
from tl_cyclic.preprocessing import as_alphas, find_massive_activations, to_numpy
from tl_cyclic.probes import compute_phase_features, cross_validate_moments
from tl_cyclic.provenance import ActivationLocation, Provenance, group_by_document
from tl_cyclic.stats import Estimate, estimate_ratio
from tl_cyclic.tasks import TokenTable
from tl_cyclic.tokenization import compute_document_keys

RowIndices = Int[np.ndarray, " row"]
RowCallback = Callable[[int, RowIndices, Float[np.ndarray, "row width"]], None]

_MIN_BLOCK_ROWS = 1024  # enough to tell a massive activation from the other rows
_MAX_VALUE_COUNT = 512
_BYTES_PER_SUM = 8


def accumulate_sums(
    model: Model,
    tokens: TokenTable,
    label: str,
    layers: Layers,
    *,
    groups: str = "document",
    period: float | None = None,
    fold_count: int = 5,
    site: Site = "resid_post",
) -> dict[int, ValueSums]:
    """Run a corpus once, and return each layer's sums for `CurveProbe.fit_sums` and `score_ridge`.

    No activations are stored: a layer takes about `8 × fold_count × width²` bytes. Rows whose label
    is missing are omitted, as are those with a massive activation at that layer.

    Args:
        model: A TransformerLens model. Its attached hooks apply.
        tokens: A table from `label_tokens`, or a selection of its rows.
        label: The name of a numeric column.
        layers: The layers. Negative ones count from the end, and the result's keys are 0-based.
        groups: A column, such as each document's source. Rows with equal values share a fold.
        period: The label's period, if it has one.
        fold_count: The number of cross-validation folds.
        site: The hook site in each layer, as in `Intervention`.

    Example:
        >>> texts = tc.tasks.sample_texts()["text"][:10]
        >>> tokens = tc.label_tokens(model, texts, count=tc.tasks.count_line_characters)
        >>> sums = tc.studies.accumulate_sums(model, tokens, "count", 0)
        >>> sums[0].second_moments.shape
        (5, 768, 768)
    """
    check_model(model)
    if not isinstance(fold_count, Integral) or fold_count < 2:
        raise InvalidValueError(f"`fold_count` must be an int of at least 2, not {fold_count!r}.")
    rows = select_labelled_rows(tokens, label)
    if groups == "document":
        group_codes = group_by_document(compute_document_keys(rows))
    else:
        group_codes = get_group_codes(rows, groups)
    folds = assign_folds(group_codes, fold_count)
    return stream_sums(model, rows, label, folds, layers, site, period)


def stream_sums(
    model: Model,
    rows: TokenTable,
    label: str,
    folds: RowIndices,
    layers: Layers,
    site: Site,
    period: float | None,
    on_rows: RowCallback | None = None,
) -> dict[int, ValueSums]:
    """Accumulate labelled `rows`. `on_rows(layer, indices, activations)` gets each block added."""
    labels = rows.table[label].to_numpy(np.float64)
    fold_count = int(folds.max()) + 1
    widths = {
        layer: get_site_width(model, layer, site) for layer in get_hook_names(model, layers, site)
    }
    required_bytes = sum(estimate_sum_bytes(width, fold_count) for width in widths.values())
    free_bytes = psutil.virtual_memory().available
    if required_bytes > free_bytes:
        raise InvalidValueError(
            f"The sums of {len(widths)} layers and {fold_count} folds at width "
            f"{max(widths.values()):,} take {required_bytes / 2**30:,.1f} GiB, but memory has "
            f"{free_bytes / 2**30:,.1f} GiB free. Pass fewer `layers`, or a smaller `fold_count`."
        )
    source = get_model_fingerprint(model, site, rows.corpus.bos_count > 0)
    sums = {}
    for layer, width in widths.items():
        sums[layer] = ValueSums(
            labels, width, period=period, fold_count=fold_count, max_values=_MAX_VALUE_COUNT
        )
        sums[layer].provenance = Provenance((ActivationLocation(source, layer, None),))
    pending: list[tuple[RowIndices, dict[int, ActivationMatrix]]] = []
    remaining_count = len(rows)

    def add_chunk(chunk_indices: RowIndices, activations: dict[int, ActivationMatrix]) -> None:
        nonlocal remaining_count
        remaining_count -= len(chunk_indices)
        pending.append((chunk_indices, activations))
        indices = np.concatenate([chunk[0] for chunk in pending])
        if remaining_count and min(len(indices), remaining_count) < _MIN_BLOCK_ROWS:
            return
        for layer, layer_sums in sums.items():
            X = np.concatenate([to_numpy(chunk[1][layer]) for chunk in pending])
            is_kept = ~find_massive_activations(X)
            X = X[is_kept]
            layer_sums.add(X, labels[indices[is_kept]], folds[indices[is_kept]])
            if on_rows:
                on_rows(layer, indices[is_kept], X)
        pending.clear()

    stream_activations(model, rows, list(widths), add_chunk, site)
    return sums


def score_ridge(sums: ValueSums, alphas: ArrayLike | None = None) -> Estimate:
    """Return the held-out R² of a ridge probe for the label, with a 95% interval over the folds.

    Each fold's penalty is selected on the other folds. The targets of a periodic label are the
    cosine and the sine of its phase.

    Args:
        sums: One layer's result of `accumulate_sums`, with rows in three or more folds.
        alphas: The candidate penalties. By default, a grid that is scaled to the activations.

    Example:
        >>> texts = tc.tasks.sample_texts()["text"][:10]
        >>> tokens = tc.label_tokens(model, texts, count=tc.tasks.count_line_characters)
        >>> sums = tc.studies.accumulate_sums(model, tokens, "position", 0, fold_count=3)
        >>> r2, low, high = tc.studies.score_ridge(sums[0])
        >>> bool(r2 > 0.5)
        True
    """
    if not isinstance(sums, ValueSums):
        raise InvalidTypeError(f"`sums` must be one layer's ValueSums, not {type(sums).__name__}.")
    return estimate_r2(*cross_validate_moments(sums.to_fold_moments(), as_alphas(alphas)))


def estimate_r2(errors: np.ndarray, totals: np.ndarray, folds: ArrayLike | None = None) -> Estimate:
    """Estimate R² from squared errors and squared deviations, with an interval over the folds."""
    r2, low, high = estimate_ratio(totals - errors, totals, folds)
    return Estimate(float(r2), float(low), float(np.minimum(high, 1)))


def encode_labels(labels: np.ndarray, period: float | None) -> Float[np.ndarray, "row target"]:
    """Return the regression targets: the label itself, or the cosine and sine of its phase."""
    if period is None:
        return labels[:, None]
    return compute_phase_features(labels, np.array([period]))[:, 0]


def estimate_sum_bytes(width: int, fold_count: int) -> int:
    """Return an upper bound on the memory of one layer's sums."""
    return _BYTES_PER_SUM * fold_count * width * (width + _MAX_VALUE_COUNT + 1)


def select_labelled_rows(tokens: TokenTable, label: str) -> TokenTable:
    """Return the rows in which the numeric column `label` is not missing."""
    column = _get_column(tokens, label, "label")
    is_labelled = column.notna().to_numpy()
    if not is_labelled.any():
        raise InvalidValueError(f"None of the {len(tokens):,} selected tokens has a {label!r}.")
    if not pd.api.types.is_numeric_dtype(column.dropna().infer_objects()):
        values = column.dropna().tolist()
        invalid = next((value for value in values if not isinstance(value, Real)), values[0])
        raise InvalidValueError(
            f"`label` must name a numeric column, but {label!r} has the value "
            f"{invalid!r:.60}. Map a cycle's labels to indices, and pass `period`."
        )
    rows = tokens if is_labelled.all() else tokens[is_labelled]
    is_infinite = np.isinf(rows.table[label].to_numpy(np.float64))
    if is_infinite.any():
        document = rows.table["document"].tolist()[is_infinite.argmax()]
        raise InvalidValueError(f"The label {label!r} is infinite in document {document!r}.")
    return rows


def get_group_codes(tokens: TokenTable, groups: str) -> RowIndices:
    """Number the values of the column `groups`. Those with an identical document are merged."""
    column = _get_column(tokens, groups, "groups")
    if column.isna().any():
        document = tokens.table["document"].tolist()[column.isna().argmax()]
        raise InvalidValueError(f"The column {groups!r} has no value for document {document!r}.")
    codes = pd.factorize(column)[0]
    documents = pd.factorize(compute_document_keys(tokens)[:, 1])[0]
    incidence = csr_array((np.ones(len(codes)), (codes, documents)))
    return connected_components(incidence @ incidence.T)[1][codes]


def _get_column(tokens: TokenTable, name: str, parameter: str) -> pd.Series:
    if not isinstance(tokens, TokenTable):
        raise InvalidTypeError(
            f"`tokens` must be a table from `label_tokens`; got a {type(tokens).__name__}."
        )
    if not isinstance(name, str) or name not in tokens.table:
        raise InvalidValueError(
            f"`{parameter}` must be one of the columns {list(tokens.table)}, not {name!r:.60}."
        )
    return tokens.table[name]
