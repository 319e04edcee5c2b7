"""Compare each unit's firing rate between the two versions of minimal pairs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from tl_cyclic.engine import Job
from tl_cyclic.errors import ContextLengthError, InvalidTypeError, InvalidValueError
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Model, check_model, get_input_device
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import join_with_and
from tl_cyclic.settings import attach_settings
from tl_cyclic.signals import Signal, reduce_activations
from tl_cyclic.stats import (
    DEFAULT_FDR,
    DEFAULT_MARGIN,
    DEPENDS,
    INDEPENDENT,
    LESS,
    MORE,
    UNCLEAR,
    VERSIONS,
    Comparison,
    Counts,
    check_criteria,
    compare_rates,
    divide_rates,
)
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.tasks import MinimalPairs, mark_duplicate_pairs

from .firing_counts import FiringCounts

_EXCERPT_LENGTH = 45
_EXCERPT_PREFIX_LENGTH = 20
_N_SUMMARY_TOKENS = 5
_EMPTY_TEXT_PLACEHOLDER = "?"


@dataclass(frozen=True, eq=False, repr=False)
class PairComparison(Comparison):
    """The result of `compare_pairs`.

    Attributes:
        table: The columns of `compare_counts`, and `shared_rate_original`,
            `shared_rate_transformed` and `shared_ratio`, which count only the tokens that both
            versions have. A unit that fires on the changed tokens themselves has few firings
            there, while one that responds to their presence nearby keeps its ratio.
        pairs: The pairs, including any that were excluded.
        top_tokens: The ids and the firing counts that `tokens` returns, `[2, rank, unit]`.
        vocabulary: The text of each of those ids.
        source: The fingerprint of the model, with the signal's type as its site.
    """

    pairs: MinimalPairs
    top_tokens: Int[np.ndarray, "2 rank unit"]
    vocabulary: dict[int, str]
    source: ModelFingerprint

    def tokens(self, unit: object = None) -> pd.DataFrame:
        """Return the tokens of the original texts on which `unit` fires most.

        The default is the first unit of `ranked`. A count is a lower bound for a token that was not
        always among the unit's top 16.
        """
        token_ids, counts = self.top_tokens[:, :, self._get_unit_index(unit)]
        texts = [self.vocabulary[token_id] for token_id in token_ids[counts > 0].tolist()]
        return pd.DataFrame({"token": texts, "firings": counts[counts > 0]})

    @property
    def noun(self) -> str:
        """The type of the units: "neuron", "expert", "feature" or "unit"."""
        unit_type = str(self.source.site).removesuffix("s")
        return unit_type if unit_type in ("neuron", "expert", "feature") else "unit"

    def findings(self) -> list[str]:
        """Return the findings, each as a sentence or two with its control."""
        ranked = self.ranked()
        counts = Counter([*self.table["direction"], *self.table["verdict"]])
        lines = [
            f"Each of {len(self.categories):,} texts was run unchanged (the original), and with "
            f"one change (transformed): {self._format_example()}.",
            f"Of {len(ranked):,} {self.noun}s, {counts[MORE]:,} fire over {self.margin:g} times as "
            f"often in the originals, and {counts[LESS]:,} in the transformed texts, at a false "
            f"discovery rate of about {self.fdr:.0%} or less. {counts[INDEPENDENT]:,} pass the "
            f"equivalence test at that margin, and {counts[UNCLEAR]:,} are inconclusive.",
        ]
        top_units = ranked[ranked["verdict"] == DEPENDS].groupby("direction").head(1)
        lines += map(self._describe_unit, top_units.itertuples())
        first = ranked.iloc[0]
        if top_units.empty and (first["low"] > self.margin or first["high"] < 1 / self.margin):
            lines.append(
                "Some units are close to significance. With this many units, a verdict needs more "
                "pairs."
            )
        if len(self.pairs.problems):
            lines.append(
                "Pairs excluded as duplicate, unchanged or not minimal: "
                f"{len(self.pairs.problems):,}."
            )
        return lines

    def _format_example(self) -> str:
        """Return both versions of the first pair, from just before their first difference."""
        texts = self.pairs.table.drop(self.pairs.problems.index).iloc[0][list(VERSIONS)].tolist()
        differences = (index for index, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
        first_difference = next(differences, min(map(len, texts)))
        start = max(first_difference - _EXCERPT_PREFIX_LENGTH, 0)
        return " became ".join(_format_excerpt(text, start) for text in texts)

    def _describe_unit(self, row: Any) -> str:
        """Return sentences on `row` of `table`, the top unit in its direction."""
        name = row.unit
        if hasattr(row, "layer"):
            name = f"{row.unit} ({self.noun} {row.number} of layer {row.layer})"
        is_more = row.direction == MORE
        version = "the originals" if is_more else "the transformed texts"
        min_ratio = row.low if is_more else 1 / row.high
        noun = "firing" if row.firings_original == 1 else "firings"
        text = (
            f"Of those that fire more in {version}, the top-ranked is {name}. It has "
            f"{row.firings_original:,} {noun} in the originals and {row.firings_transformed:,} in "
            f"the transformed texts: per token, at least {min_ratio:,.1f} times as often, with 95% "
            "confidence."
        )
        if is_more:
            tokens = self.tokens(row.unit)["token"][:_N_SUMMARY_TOKENS]
            text += f" It fires most on {join_with_and(map(repr, tokens))}."
        return text


def _format_excerpt(text: str, start: int) -> str:
    """Quote `text` from index `start`, with an ellipsis at each truncated end."""
    end = start + _EXCERPT_LENGTH
    prefix = "…" if start > 0 else ""
    suffix = "…" if len(text) > end else ""
    return f"“{prefix}{text[start:end]}{suffix}”"


@attach_settings
def compare_pairs(
    model: Model,
    pairs: MinimalPairs,
    signal: Signal,
    *,
    margin: float = DEFAULT_MARGIN,
    fdr: float = DEFAULT_FDR,
    prepend_bos: bool | None = None,
) -> PairComparison:
    """Count every unit's firings in both versions of each text, and compare their rates.

    Args:
        model: A TransformerLens model.
        pairs: The result of `minimal_pairs`. Pairs that are not minimal are excluded.
        signal: The units and their firing condition, such as `Neurons(0)` or `Experts()`.
        margin: The factor within which two rates count as equivalent.
        fdr: The false discovery rate among the units' verdicts.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
        >>> result = tc.compare_pairs(model, pairs, tc.Neurons(layer=0))
        >>> list(result.tokens("L0N0"))
        ['token', 'firings']

    References:
        The digit minimal-pair test comes from a routing study of DeepSeek-V4-Flash.
    """
    check_model(model)
    reject_per_prompt_edits(model, "`compare_pairs` runs two texts for each pair")
    check_criteria(margin, fdr)
    if not isinstance(pairs, MinimalPairs):
        raise InvalidTypeError(
            f"`pairs` must be the result of `minimal_pairs`; got a {type(pairs).__name__}."
        )
    if not isinstance(signal, Signal):
        raise InvalidTypeError(
            f"`signal` must be a signal such as `Neurons(0)`; got a {type(signal).__name__}."
        )
    pairs = MinimalPairs(mark_duplicate_pairs(pairs.table))
    table = pairs.table.drop(pairs.problems.index)
    taps = signal.taps(model)
    if table.empty:
        raise InvalidValueError(
            f"`pairs` has no minimal pair. In the first, {pairs.table['problem'][0]}."
        )
    texts = [*table["original"], *table["transformed"]]
    job = _build_pair_job(StudyContext(model, prepend_bos=prepend_bos), texts, table.index)
    counter = FiringCounts(job, [not text for text in texts])
    if not counter.token_counts.any(axis=1).all():
        raise InvalidValueError(
            "One version of every text in `pairs` is empty, so its firing rate is undefined."
        )
    reduce_activations(job, taps, counter.build_reducer, counter.add_batch)

    firings = counter.concatenate("firings").reshape(2, len(table), -1)
    counts = Counts(firings, counter.token_counts)
    device = get_input_device(model)
    cuda_device = str(device) if torch.empty(0, device=device).is_cuda else None
    result = compare_rates(
        counts, counter.units, table["category"], table["density"], margin, fdr, cuda_device
    )
    shared_rates = 1e6 * divide_rates(counter.concatenate("shared"), counter.shared_token_count)
    result.table[[f"shared_rate_{version}" for version in VERSIONS]] = shared_rates.T
    result.table["shared_ratio"] = divide_rates(*shared_rates)
    top_ids = counter.concatenate("top_ids").astype(np.int32)
    top_counts = counter.concatenate("top_counts").astype(np.int32)
    token_ids = np.unique(top_ids[top_counts > 0]).tolist()
    return PairComparison(
        **vars(result),
        pairs=pairs,
        top_tokens=np.stack([top_ids, top_counts]),
        vocabulary={token_id: model.tokenizer.decode([token_id]) for token_id in token_ids},
        source=job.prompts.get_model_fingerprint(type(signal).__name__.lower()),
    )


def _build_pair_job(context: StudyContext, texts: list[str], pair_indices: pd.Index) -> Job:
    """Build a job for the originals and the transformed texts. An error names the pair."""
    try:
        return context.build_job([text or _EMPTY_TEXT_PLACEHOLDER for text in texts])
    except ContextLengthError as error:
        version, row = divmod(error.index, len(pair_indices))
        raise InvalidValueError(
            f"The {VERSIONS[version]} text of pair {pair_indices[row]}, "
            f"{texts[error.index][:40]!r}…, is {error.problem} Split it."
        ) from None
