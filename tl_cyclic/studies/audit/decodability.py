"""Decodability: does a linear probe read the label on held-out templates?"""

import numpy as np
from jaxtyping import Float

from tl_cyclic.probes import RidgeProbe
from tl_cyclic.results import CANNOT_TELL, Verdict
from tl_cyclic.stats import estimate_proportion

from .context import AuditContext, Evidence, Rows

_SHUFFLE_COUNT = 20


def audit_decodability(audit: AuditContext) -> Evidence:
    """Compare a probe's held-out accuracy with that on shuffled labels and on the embeddings."""
    correct = _cross_validate(audit, audit.activations)
    embeddings = audit.study.record(audit.task, 0, "embed", audit.position)[0].double().numpy()
    accuracy, shuffled, embedding = (
        estimate_proportion(values, audit.fold_ids)
        for values in (
            correct[:, 0],
            correct[:, 1:].mean(1),
            _cross_validate(audit, embeddings)[:, 0],
        )
    )
    config = audit.config
    verdict = CANNOT_TELL
    if accuracy.low > shuffled.statistic and accuracy.statistic >= config.min_majority:
        is_lexical = accuracy.statistic - embedding.statistic <= config.max_negligible_effect
        verdict = "lexical" if is_lexical else "decodable"
    elif accuracy.high < config.min_majority:
        verdict = "weak" if accuracy.low > shuffled.statistic else "not decodable"
    unit = "templates" if audit.task.table.filter(["template"]).nunique().sum() > 1 else "prompts"
    detail = (
        f"Accuracy of a ridge probe for the {audit.label} on held-out {unit}, at {audit.location}; "
        f"the control has shuffled labels. The same token's embedding gives "
        f"{embedding.statistic:.0%}."
    )
    return Evidence(
        Verdict("decodability", *accuracy, shuffled.statistic, verdict, detail),
        {"shuffled labels": shuffled, "embedding layer": embedding},
    )


def _cross_validate(audit: AuditContext, X: Rows) -> Float[np.ndarray, "row 1+shuffle"]:
    """Return whether each held-out row is decoded, after fitting on true and on shuffled labels."""
    rng = audit.study.create_rng()
    labels = audit.label_indices
    one_hot = np.eye(audit.cycle.period)
    correct = np.zeros((len(X), 1 + _SHUFFLE_COUNT))
    for train, test in audit.folds:
        shuffles = [rng.permutation(labels[train]) for _ in range(_SHUFFLE_COUNT)]
        targets = one_hot[np.column_stack([labels[train], *shuffles])]
        scores = np.broadcast_to(targets.mean(axis=0), (len(test), *targets.shape[1:]))
        if np.ptp(X[train], axis=0).any():
            alpha = RidgeProbe().fit(X[train], targets[:, 0]).alpha_
            probe = RidgeProbe([alpha]).fit(X[train], targets.reshape(len(train), -1))
            scores = np.reshape(probe.predict(X[test]), scores.shape)
        correct[test] = scores.argmax(axis=-1) == labels[test, None]
    return correct
