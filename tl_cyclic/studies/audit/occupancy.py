"""Occupancy: do natural mentions of the labels fall between them on the curve?"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from tl_cyclic.activations import record
from tl_cyclic.geometry import Curve, wrap_steps
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_mean, estimate_proportion
from tl_cyclic.tasks import Indices, TokenTable, match_labels
from tl_cyclic.tokenization import label_tokens

from .context import (
    AuditContext,
    Evidence,
    InsufficientDataError,
    build_harmonic_basis,
    fit_manifold,
)

Texts = str | Iterable[str] | Mapping[Any, str]

_EVEN_SPREAD = 1 / 3
_FOLD_COUNT = 5


def audit_occupancy(audit: AuditContext, texts: Texts | None) -> Evidence:
    """Decode each mention on a curve that was fitted to other mentions, and count those mid-arc.

    The curve is projected on the plane of its lowest harmonics. In the full space, the token's
    identity would hold each mention at its label, whatever its position in that plane.

    Decoding noise also puts mentions mid-arc. It has the same distribution at every label, but
    true intermediate values follow each label's own tangent. So the noise control gives each
    mention the residual of one that is a quarter of the labels away, and decodes it again.
    """
    if texts is None:
        raise InsufficientDataError("No `texts` were given.")
    tokens, label_indices = _find_mentions(audit, texts)
    X = record(audit.study.model, tokens, audit.layer)[audit.layer].double().numpy()
    knots = label_indices - label_indices.min()
    label_count = knots.max() + 1
    wraps = audit.cycle.wraps
    harmonic_basis = build_harmonic_basis(label_count, wraps, 1 if wraps else 2)
    rng = audit.study.create_rng()
    offsets = np.empty((3, len(X)))  # in the plane, of the noise control, and on the whole curve
    fold_count = min(_FOLD_COUNT, np.bincount(knots).min())
    splitter = StratifiedKFold(fold_count, shuffle=True, random_state=audit.study.seed)
    for train, test in splitter.split(X, knots):
        manifold = fit_manifold(audit.cycle, X[train], label_indices[train])
        offsets[2, test] = (
            manifold.transform(X[test])[:, 0] * label_count / (2 * np.pi) - knots[test]
        )
        centroids = manifold.centroids_
        plane = np.linalg.qr(centroids.T @ harmonic_basis).Q
        curve = Curve(centroids @ plane, wraps)
        residuals = X[test] @ plane - curve.points[knots[test]]
        shifts = rng.choice([-1, 1], len(test)) * max(round(label_count / 4), 1)
        for index, origins in enumerate([knots[test], (knots[test] + shifts) % label_count]):
            steps = curve.find_nearest_parameters(curve.points[origins] + residuals) - origins
            offsets[index, test] = wrap_steps(steps, label_count) if wraps else steps

    is_mid_arc = (np.abs(offsets % 1 - 0.5) < _EVEN_SPREAD / 2).astype(float)
    documents = tokens.table["document"]
    groups = documents if documents.nunique() > 1 else None
    share, noise, whole_curve = (estimate_proportion(values, groups) for values in is_mid_arc)
    excess = estimate_mean(is_mid_arc[0] - is_mid_arc[1], groups)
    min_occupancy = audit.config.min_occupancy
    verdict = CANNOT_TELL
    if share.high < min_occupancy:
        verdict = "unoccupied"
    elif excess.low > 0 and min(share.low, excess.statistic) >= min_occupancy:
        verdict = "occupied"
    detail = (
        f"Fraction of {len(X):,} mentions that decode to the middle third of an arc, at layer "
        f"{audit.layer} and each mention's last token; the control is an even spread. Decoding "
        f"noise alone gives {noise.statistic:.0%}. Outside the curve's plane the token's identity "
        f"counts too, and the whole curve gives {whole_curve.statistic:.0%}."
    )
    mentions = tokens.table[["document", "position", "label"]].reset_index(drop=True)
    return Evidence(
        Verdict("occupancy", *share, _EVEN_SPREAD, verdict, detail),
        {"even spread": (_EVEN_SPREAD, np.nan, np.nan), "decoding noise": noise},
        mentions.assign(offset=offsets[0], noise_offset=offsets[1]),
    )


def _find_mentions(audit: AuditContext, texts: Texts) -> tuple[TokenTable, Indices]:
    """Return the last token of each mention, and the index of its label."""
    cycle = audit.cycle
    tokens = label_tokens(
        audit.study.model, texts, prepend_bos=audit.study.prepend_bos, label=match_labels(cycle)
    )
    # A sequence's first token has massive activations.
    tokens = tokens[tokens.table["label"].notna() & (tokens.table["position"] > 0)]
    label_indices = pd.Index(cycle.labels).get_indexer(tokens.table["label"])
    counts = pd.Series(np.bincount(label_indices, minlength=cycle.period), cycle.labels)
    if not cycle.wraps and len(set(label_indices)) >= 3:
        counts = counts.iloc[label_indices.min() : label_indices.max() + 1]
    min_count = max(audit.config.min_mention_count, 2)
    if counts.min() < min_count:
        raise InsufficientDataError(
            f"`texts` must mention each label at least {min_count} times; got {counts.min()} "
            f"mentions of {counts.idxmin()!r}."
        )
    return tokens, label_indices
