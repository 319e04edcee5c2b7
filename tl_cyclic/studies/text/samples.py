"""Select the rows of each stage of the text study."""

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import MIN_FOLD_COUNT
from tl_cyclic.tasks import TokenTable

from .config import TextConfig
from .streaming import RowIndices

RowMask = Bool[np.ndarray, " row"]

_TEST_GROUP_DIVISOR = MIN_FOLD_COUNT + 1  # at most one in this many groups is a test group
_MIN_TEST_GROUPS = 8


def evaluate_query(tokens: TokenTable, query: str | ArrayLike, parameter: str) -> RowMask:
    """Return the mask of an expression, as in `TokenTable.query`, or validate a ready mask."""
    try:
        values = tokens.table.eval(query) if isinstance(query, str) else query
    except Exception as error:
        raise InvalidValueError(
            f"`{parameter}` must be a condition on the columns {list(tokens.table)}, but "
            f"{query!r} raised {type(error).__name__}: {error}"
        ) from error
    if isinstance(values, pd.Series) and values.dtype == "boolean":
        values = values.to_numpy(bool, na_value=False)
    mask = np.asarray(values)
    if mask.dtype != bool or mask.shape != (len(tokens),):
        raise InvalidValueError(
            f"`{parameter}` must be true or false for each of {len(tokens):,} tokens; got "
            f"{query!r:.60}."
        )
    if not mask.any():
        raise InvalidValueError(
            f"{parameter}={query!r:.60} selects none of {len(tokens):,} tokens."
        )
    return mask


def select_test_groups(
    group_codes: RowIndices,
    is_labelled: RowMask,
    is_target: RowMask,
    config: TextConfig,
    rng: np.random.Generator,
) -> RowMask:
    """Return the rows of random whole groups that are enough to measure the loss."""
    groups = rng.permutation(np.unique(group_codes[is_labelled]))
    if len(groups) < _TEST_GROUP_DIVISOR:
        raise InvalidValueError(
            f"The labelled tokens must be in {_TEST_GROUP_DIVISOR} or more `groups`, to hold some "
            f"out, but they are in {len(groups)}. Split long texts into several documents."
        )
    token_counts = np.bincount(group_codes)[groups].cumsum()
    target_counts = np.bincount(group_codes, is_target)[groups].cumsum()
    is_too_few = (token_counts < config.test_tokens) | (target_counts < config.min_target_count)
    count = min(max(is_too_few.sum() + 1, _MIN_TEST_GROUPS), len(groups) // _TEST_GROUP_DIVISOR)
    return np.isin(group_codes, groups[:count])


def shuffle_windows(tokens: TokenTable, rng: np.random.Generator) -> RowIndices:
    """Order the rows by random window and then by position, so that a prefix is cheap to run."""
    documents, positions = tokens.locate_rows()
    window_indices = tokens.corpus.find_windows(documents, positions)[1]
    return np.lexsort([positions, rng.permutation(window_indices.max() + 1)[window_indices]])
