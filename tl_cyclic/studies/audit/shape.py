"""Shape: do the centroids lie on a ring, on a line or on neither?"""

from contextlib import suppress

import numpy as np

from tl_cyclic.geometry import ORDERED_VERDICTS
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_mean
from tl_cyclic.studies.walk import fit_isolated_labels, has_label_sequences, qualify_verdict

from .context import (
    AuditContext,
    Evidence,
    InsufficientDataError,
)


def audit_shape(audit: AuditContext) -> Evidence:
    """Return `CyclicManifold.verdict`, unless the prompts alone can account for the order."""
    seed = audit.study.seed
    order_verdict = audit.manifold.verdict(seed)
    isolated = None
    if order_verdict in ORDERED_VERDICTS and has_label_sequences(audit.task):
        isolated = fit_isolated_labels(audit.study, audit.cycle)
    is_ring = order_verdict == "ring" or (order_verdict != "line" and audit.cycle.wraps)
    name = "ring" if is_ring else "line"
    measures = audit.manifold.shape(seed)
    fit = measures[f"{name}_fit"]
    margin = _estimate_margin(audit, f"{name}_fit")
    controls = {"clusters": (measures["cluster_fit"], np.nan, np.nan)}
    if isolated is not None:
        controls["isolated labels"] = (isolated.shape(seed)[f"{name}_fit"], np.nan, np.nan)
    order_verdict = qualify_verdict(order_verdict, isolated)
    verdict = CANNOT_TELL if order_verdict == "unclear" else str(order_verdict)
    detail = (
        f"R² of a {name} on the ranks of the centroids' distances, at {audit.location}; the "
        f"control is that of clusters. {order_verdict.reason}"
    )
    bounds = np.clip([fit - margin, fit + margin], 0, 1)
    row = Verdict("shape", fit, bounds[0], bounds[1], measures["cluster_fit"], verdict, detail)
    return Evidence(row, controls)


def _estimate_margin(audit: AuditContext, measure: str) -> float:
    """Return the margin of the delete-one-fold jackknife, or NaN if there are no folds."""
    with suppress(InsufficientDataError):
        fits = [
            manifold.shape(audit.study.seed)[measure]
            for manifold, test in audit.fold_manifolds
            if test[0] in audit.train_rows
        ]
        if fits:
            # Up to a constant and a sign, these are the jackknife's pseudo-values.
            mean, _, high = estimate_mean((len(fits) - 1) * np.array(fits))
            return high - mean
    return np.nan
