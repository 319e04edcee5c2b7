"""Cross-validation splits that keep each group in one fold."""

from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int
from sklearn.model_selection import GroupKFold, KFold, check_cv

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.preprocessing import get_unique_indices

from .factorization import Alphas
from .ridge import Splits

INNER_FOLDS = 5
Groups = Int[np.ndarray, " row"] | None


def make_splits(
    cv: Any, y: np.ndarray, groups: Groups, duplicates: Groups = None, seed: int = 0
) -> Splits:
    """Build splits from a number of shuffled folds, a scikit-learn splitter, or index pairs.

    Args:
        duplicates: Duplicate labels. Rows with equal labels stay in one fold, for any `cv`.
    """
    if isinstance(cv, Integral) and groups is None:
        cv = KFold(cv, shuffle=True, random_state=seed)
    elif isinstance(cv, Integral) and groups is not None:
        n_splits = min(int(cv), max(len(np.unique(groups)), 2))
        cv = GroupKFold(n_splits, shuffle=True, random_state=seed)
    rows = np.arange(len(y))
    splits: Splits = [
        (rows[train], rows[test]) for train, test in check_cv(cv).split(rows, y, groups)
    ]
    if duplicates is not None and has_group_leakage(splits, duplicates):
        splits = _regroup_duplicates(splits, duplicates, seed)
    if not splits or min(len(train) for train, _ in splits) < 2:
        raise InvalidValueError(
            f"`cv` must give folds that each train on 2 or more of the {len(y)} rows."
        )
    if groups is not None and has_group_leakage(splits, groups):
        raise InvalidValueError("`cv` splits a group. Pass a number of folds, or a group splitter.")
    return splits


def has_group_leakage(splits: Splits, groups: Int[np.ndarray, " row"]) -> bool:
    """Return whether any split has a group in both its training and its test rows."""
    return any(np.isin(groups[test], groups[train]).any() for train, test in splits)


def _regroup_duplicates(splits: Splits, duplicates: Int[np.ndarray, " row"], seed: int) -> Splits:
    """Move duplicate rows to the fold of one of them: a random one, as they are often adjacent."""
    order = np.random.default_rng(seed).permutation(len(duplicates))
    representatives = order[get_unique_indices(duplicates[order])][duplicates]
    regrouped = (
        (
            np.flatnonzero(np.isin(representatives, train)),
            np.flatnonzero(np.isin(representatives, test)),
        )
        for train, test in splits
    )
    return [(train, test) for train, test in regrouped if test.size]


def make_inner_splits(groups: Groups, grid: Alphas | None) -> Splits | None:
    """Build the default folds for penalty selection, or return None for leave-one-out."""
    if groups is None or (grid is not None and len(grid) == 1):
        return None
    n_groups = len(np.unique(groups))
    if n_groups < 2:
        raise InvalidValueError(
            "Penalty selection needs 2 or more `groups`, but the training rows are all in one "
            "group. Use more groups, or pass a single penalty in `alphas`."
        )
    return list(GroupKFold(min(INNER_FOLDS, n_groups)).split(groups, groups=groups))
