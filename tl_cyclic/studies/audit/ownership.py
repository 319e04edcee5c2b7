"""Ownership: does the shape survive regressing out the covariates that the user names?"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.linalg import eigh

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import compute_group_means
from tl_cyclic.results import CANNOT_TELL, Verdict, join_with_and
from tl_cyclic.stats import estimate_ratio
from tl_cyclic.tasks import Indices

from .context import AuditContext, Evidence, InsufficientDataError, build_harmonic_basis

type Covariates = str | Sequence[str] | Mapping[str, Any] | pd.DataFrame
Columns = Float[np.ndarray, "row column"]

_DRAW_COUNT = 199
_RANK_TOLERANCE = 1e-8


def read_covariates(audit: AuditContext, covariates: Covariates) -> pd.DataFrame:
    """Validate `covariates`, and return a table with each one's value for each prompt."""
    table = audit.task.table
    labels = audit.cycle.labels
    if isinstance(covariates, pd.DataFrame):
        if "label" in covariates:
            covariates = covariates.astype({"label": str}).set_index("label")
        if not covariates.index.is_unique:
            raise InvalidValueError("`covariates` must have one row for each label; got repeats.")
        is_ordered = covariates.index.equals(pd.RangeIndex(len(labels)))
        covariates = covariates.to_dict("list" if is_ordered else "dict")
    if not isinstance(covariates, Mapping):
        names = [covariates] if isinstance(covariates, str) else covariates
        covariates = {name: name for name in names}
    columns = {}
    for name, values in covariates.items():
        if isinstance(values, str):
            if values not in table:
                raise InvalidValueError(
                    f"`covariates` must name columns of the task, {list(table)}; got {values!r}."
                )
            columns[name] = table[values]
            continue
        if isinstance(values, Mapping | pd.Series):
            by_label = {str(label): value for label, value in values.items()}
            values = [by_label.get(label) for label in labels]
        if np.shape(values) != (len(labels),):
            raise InvalidValueError(
                f"The covariate {name!r} must have one value for each of {len(labels)} labels; "
                f"got the shape {list(np.shape(values))}."
            )
        columns[name] = pd.Series(list(values)).iloc[audit.label_indices].reset_index(drop=True)
    for name, column in columns.items():
        is_invalid = column.isna() | column.isin([np.inf, -np.inf])
        if is_invalid.any():
            label = labels[audit.label_indices[is_invalid.argmax()]]
            raise InvalidValueError(f"The covariate {name!r} has no finite value for {label!r}.")
    return pd.DataFrame(columns)


def audit_ownership(audit: AuditContext, covariates: pd.DataFrame) -> Evidence:
    """Measure the variance of the first harmonic that survives, along the axis that loses most.

    A ring that loses one of its two axes is no longer a ring.
    """
    if covariates.empty:
        raise InsufficientDataError("No `covariates` were given.")
    manifold = audit.manifold
    rows = audit.train_rows
    knots = audit.label_indices[rows] - audit.label_indices[rows].min()
    basis = build_harmonic_basis(len(manifold.centroids_), audit.cycle.wraps, 1)
    axes, singular_values, directions = np.linalg.svd(
        basis.T @ manifold.centroids_, full_matrices=False
    )
    is_nonzero = singular_values > _RANK_TOLERANCE * singular_values[0]
    # In these coordinates, `weights.T @ coordinates` is the identity for a balanced task.
    coordinates = audit.activations[rows] @ (directions[is_nonzero].T / singular_values[is_nonzero])
    weights = (basis @ axes[:, is_nonzero] / np.bincount(knots)[:, None])[knots]
    fold_ids = pd.factorize(audit.fold_ids[rows])[0]
    coordinates -= compute_group_means(coordinates, fold_ids)[fold_ids]

    def compute_contributions(by_row: Columns, by_label: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's term of the weakest axis's variance, after and before regression."""
        residuals = _regress_out(coordinates, by_row, by_label, knots)
        surviving = weights.T @ residuals
        axis = eigh(surviving + surviving.T)[1][:, 0]
        return weights @ axis * (residuals @ axis), weights @ axis * (coordinates @ axis)

    by_row, by_label = _split_covariates(covariates.iloc[rows], knots)
    share = np.clip(estimate_ratio(*compute_contributions(by_row, by_label), fold_ids), 0, 1)
    rng = audit.study.create_rng()
    random_shares = np.empty(_DRAW_COUNT)
    for index in range(_DRAW_COUNT):
        after, before = compute_contributions(
            rng.normal(size=by_row.shape), rng.normal(size=by_label.shape)
        )
        random_shares[index] = np.clip(after.sum() / before.sum(), 0, 1)
    control, low, high = np.quantile(random_shares, [0.5, 0.025, 0.975])
    p_value = (1 + np.sum(random_shares <= share[0])) / (1 + _DRAW_COUNT)

    config = audit.config
    threshold = config.max_inherited_ratio * control
    verdict = CANNOT_TELL
    reason = ""
    if control <= config.max_negligible_effect:
        reason = f" So many covariates can explain any shape of {len(basis)} labels."
    elif share[0] < threshold and p_value <= config.significance_level:
        # A covariate that varies within labels can still be confounded with groups of them.
        is_constant = (covariates.iloc[rows].groupby(knots).nunique() == 1).all()
        named_by_label = by_label[:, :0]
        with suppress(InsufficientDataError):
            named_by_label = _split_covariates(covariates.loc[rows, is_constant], knots)[1]
        after, before = compute_contributions(by_row, named_by_label)
        if after.sum() / before.sum() < threshold:
            verdict = "inherited"
        else:
            reason = " The covariates vary too little within labels to be separated from them."
    elif share[0] >= max(threshold, config.min_majority) and not share[1] < threshold:
        verdict = "owned"
    detail = (
        "Fraction of the first harmonic's variance, on its weakest axis, that survives regressing "
        f"out {join_with_and(covariates)}, at {audit.location}; the control is the median for "
        f"as many random covariates (p = {p_value:.2g}).{reason}"
    )
    row = Verdict("ownership", share[0], share[1], share[2], control, verdict, detail)
    return Evidence(row, {"random covariates": (control, low, high)})


def _split_covariates(covariates: pd.DataFrame, knots: Indices) -> tuple[Columns, Columns]:
    """Return bases of the covariates that vary within labels, by row, and of the rest, by label."""
    covariates = covariates.loc[:, covariates.nunique() > 1]
    if covariates.empty:
        raise InsufficientDataError("The `covariates` are constant.")
    design = pd.get_dummies(covariates.infer_objects()).to_numpy(float)
    design = design[:, np.ptp(design, axis=0) > 0]
    standardized = (design - design.mean(axis=0)) / design.std(axis=0)
    design, singular_values, _ = np.linalg.svd(standardized, full_matrices=False)
    design = design[:, singular_values > _RANK_TOLERANCE * singular_values[0]]
    means = compute_group_means(design, knots)
    _, within_norms, directions = np.linalg.svd(design - means[knots], full_matrices=False)
    varies = within_norms > _RANK_TOLERANCE
    return design @ directions[varies].T, means @ directions[~varies].T


def _regress_out(X: Columns, by_row: Columns, by_label: Columns, knots: Indices) -> Columns:
    """Subtract the covariates' effects from `X`.

    The slopes of `by_row` come from the variation within labels, so a covariate that correlates
    with the label and has no effect removes nothing. Those of `by_label` come from the centroids.
    """
    within = by_row - compute_group_means(by_row, knots)[knots]
    X = X - by_row @ np.linalg.lstsq(within, X)[0]
    centered = by_label - by_label.mean(axis=0)
    return X - (centered @ np.linalg.lstsq(centered, compute_group_means(X, knots))[0])[knots]
