"""Counterfactual pairs of prompts, and the evaluation of interchange interventions on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_cyclic.activations import get_cached_activations
from tl_cyclic.edits import Basis, HookSite, Intervention, Site, Swap, use_prompt_subset
from tl_cyclic.engine import CachedPrefill, Job, restrict_vocabulary
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Layers, Model, check_model, get_hook_names
from tl_cyclic.stats import Estimate, estimate_proportion
from tl_cyclic.studies.scoring import (
    StudyContext,
    Trials,
    check_task,
    compute_chance_accuracy,
    is_task_solved,
    restrict_to_label_tokens,
    split_train_validation_test,
)
from tl_cyclic.tasks import Indices, Task

Variable = Literal["start", "offset", "answer"]
VARIABLES: tuple[Variable, ...] = get_args(Variable)
MIN_PROMPTS = 20
DEFAULT_MAX_PROMPTS = 1000
N_TEST_PAIRS = 480
_VALIDATION_FRACTION = 0.15
_CANDIDATES_PER_BASE = 30


@dataclass(frozen=True, eq=False)
class InterchangePairs:
    """Pairs of a task's rows, in which no base occurs twice.

    Attributes:
        base_indices: The prompts that are edited.
        source_indices: The prompts whose activations are swapped in.
        expected: The index of the counterfactual label of each pair.
    """

    base_indices: Indices
    source_indices: Indices
    expected: Int[np.ndarray, " pair"]

    def __len__(self) -> int:
        return len(self.base_indices)


class Counterfactuals:
    """The labels that a task's prompts should give when one variable is swapped.

    Swapping `answer` gives the source's answer. Swapping an operand gives the answer for that
    operand of the source with the other operand of the base.

    Attributes:
        value_codes: An integer code for the variable's value in each row.
    """

    def __init__(self, task: Task, variable: Variable) -> None:
        check_task(task)
        if variable not in VARIABLES:
            raise InvalidValueError(
                f"`variable` must be one of {list(VARIABLES)}; got {variable!r}."
            )
        self.variable = variable
        self._answer_indices = task.answer_indices
        if variable == "answer":
            self.value_codes = self._answer_indices
            return
        table = task.table
        if not {"start", "offset"} <= set(table) or table[variable].nunique() < 2:
            raise InvalidValueError(
                f"variable={variable!r} needs `start` and `offset` columns in task.table, and at "
                f"least 2 distinct values of `{variable}`; got the columns {list(table)}."
            )
        self.value_codes = pd.factorize(table[variable])[0]
        self._starts = table["start"].to_numpy()
        self._offsets = table["offset"].to_numpy()
        is_numeric = table[["start", "offset"]].dtypes.map(pd.api.types.is_numeric_dtype).all()
        self._is_sum = (
            is_numeric
            and "total" in table
            and (table["start"] + table["offset"] == table["total"]).all()
        )
        rows = np.arange(len(task))
        answers = pd.Series(self._answer_indices, self._build_keys(rows, rows))
        answer_counts = answers.groupby(level=list(range(answers.index.nlevels))).nunique()
        if answer_counts.max() > 1:
            key_name = "start + offset" if self._is_sum else "(start, offset)"
            raise InvalidValueError(
                f"task.table has conflicting answers for {key_name} = "
                f"{answer_counts.index.tolist()[answer_counts.argmax()]}, so the counterfactual "
                "label is undefined."
            )
        self._answer_by_key = answers[~answers.index.duplicated()]

    def _build_keys(self, start_rows: Indices, offset_rows: Indices) -> pd.Index:
        """Return the keys that determine the answer: the operands' sum, or else the pair."""
        starts = self._starts[start_rows]
        offsets = self._offsets[offset_rows]
        if self._is_sum:
            return pd.Index(starts + offsets)
        return pd.MultiIndex.from_arrays([starts, offsets])

    def get_expected_labels(
        self, base_indices: Indices, source_indices: Indices
    ) -> Int[np.ndarray, " pair"]:
        """Return each pair's counterfactual label index, or -1 if no row of the task defines it."""
        if self.variable == "answer":
            return self._answer_indices[source_indices]
        if self.variable == "start":
            keys = self._build_keys(source_indices, base_indices)
        else:
            keys = self._build_keys(base_indices, source_indices)
        return self._answer_by_key.reindex(keys, fill_value=-1).to_numpy()

    def sample_pairs(
        self, base_indices: Indices, source_pool: Indices, rng: np.random.Generator
    ) -> InterchangePairs:
        """Sample another prompt for each base. Drop bases that get no counterfactual label."""
        candidates = rng.choice(source_pool, (len(base_indices), _CANDIDATES_PER_BASE))
        expected = self.get_expected_labels(
            base_indices.repeat(_CANDIDATES_PER_BASE), candidates.ravel()
        ).reshape(candidates.shape)
        is_valid = (expected >= 0) & (candidates != base_indices[:, None])
        rows = np.flatnonzero(is_valid.any(axis=1))
        if not rows.size:
            raise InvalidValueError(
                f"`task` defines no counterfactual label for variable={self.variable!r}. "
                "Add prompts, so that it covers more combinations of start and offset."
            )
        columns = is_valid[rows].argmax(axis=1)
        return InterchangePairs(
            base_indices[rows], candidates[rows, columns], expected[rows, columns]
        )

    def sample_batches(
        self, prompt_indices: Indices, n_pairs: int, rng: np.random.Generator
    ) -> list[InterchangePairs]:
        """Sample up to `n_pairs` pairs, with each prompt as a base about equally often."""
        batch_sizes = np.diff([*range(0, n_pairs, len(prompt_indices)), n_pairs])
        return [
            self.sample_pairs(rng.permutation(prompt_indices)[:size], prompt_indices, rng)
            for size in batch_sizes
        ]


def get_swappable_variables(task: Task) -> Iterator[Variable]:
    """Yield the variables for which `task` defines counterfactual labels."""
    rows = np.arange(len(task))
    for variable in VARIABLES:
        with suppress(ValueError):
            Counterfactuals(task, variable).sample_pairs(rows, rows, np.random.default_rng(0))
            yield variable


def estimate_interchange_accuracy(accuracy: float, pair_count: int, prompt_count: int) -> Estimate:
    """Return a 95% interval of the `accuracy` on pairs that were sampled among some prompts.

    Pairs that share a prompt are correlated. The mean over all pairs has at most the variance of
    `prompt_count / 2` disjoint pairs (Hoeffding 1948), and sampling the pairs adds its own.
    """
    effective_count = max(round(1 / (2 / prompt_count + 1 / pair_count)), 1)
    return estimate_proportion(np.full(effective_count, accuracy))._replace(statistic=accuracy)


def resolve_site_layers(model: Model, layers: Layers, site: Site) -> list[int]:
    """Return `layers` as 0-based indices. None selects every layer that has `site`."""
    check_model(model)
    return list(get_hook_names(model, layers, site))


def bind_edit(edit: Callable[..., Tensor], hook_site: HookSite) -> Intervention:
    """Return an intervention that applies `edit` at `hook_site`."""
    return Intervention(edit, hook_site.layer, site=hook_site.site, position=hook_site.position)


class InterchangeDataset:
    """A task that the model solves, split by prompt, with a cached clean run to resume from.

    Attributes:
        task: The distinct prompts. A swap between two copies of a prompt would trivially succeed.
        distinct_rows: Their indices in the task that was passed.
        layers: The 0-based layers at which `site` is cached.
        job: The job for accuracy, which needs only the labels' logits.
        training_job: The job for the loss, whose softmax is over a restricted vocabulary.
        baseline: The scores with no edit.
    """

    def __init__(self, context: StudyContext, task: Task, layers: list[int], site: Site) -> None:
        self.context = context
        self.layers = layers
        self.site = site
        task = context.resolve_leading_space(task)
        self.distinct_rows = task.get_distinct_rows()
        self.task = task.take(self.distinct_rows)
        job = context.build_scoring_job(self.task)
        job = job.with_cached_sites(layers, site).with_interventions([None])
        prompt_count = self.task.table["prompt"].nunique()
        if prompt_count < MIN_PROMPTS:
            raise InvalidValueError(
                f"`task` must have at least {MIN_PROMPTS} distinct prompts for interchange "
                f"interventions; got {prompt_count}. Add templates or offsets."
            )
        # Reject a site that cannot be edited, before the model runs.
        job.with_interventions([Intervention(torch.clone, layers[0], site=site)])
        self.split = split_train_validation_test(self.task, _VALIDATION_FRACTION, context.seed)
        with use_prompt_subset(self.distinct_rows, len(task)):
            self.prefill = CachedPrefill(job)
        self.baseline = Trials(job, self.task.answer_indices)
        with torch.no_grad():
            outputs = self.prefill.run_interventions(job, range(len(self.task)))
            self.baseline.add(*outputs)
        self.training_job = restrict_vocabulary(job, outputs)
        self.job = restrict_to_label_tokens(job)
        is_correct = self.baseline.correct[0]
        if not is_task_solved(is_correct, self.task):
            raise InvalidValueError(
                "The model cannot do this task, so there is no mechanism to find: its accuracy is "
                f"{is_correct.mean():.0%}, and the majority-class baseline is "
                f"{compute_chance_accuracy(self.task):.0%}."
            )

    def get_activations(self, layer: int, position: int | str) -> Float[Tensor, "prompt width"]:
        """Return the cached activations of every prompt."""
        return get_cached_activations(self.prefill, self.job, HookSite(layer, self.site, position))

    def compute_baseline_accuracy(self, batches: Iterable[InterchangePairs]) -> float:
        """Return how often a base gives the counterfactual label with no edit."""
        predicted = self.baseline.predicted[0]
        is_correct = [predicted[pairs.base_indices] == pairs.expected for pairs in batches]
        return float(np.hstack(is_correct).mean())


class InterchangeEvaluator:
    """Interchange interventions on a dataset, at one layer and token position."""

    def __init__(self, dataset: InterchangeDataset, layer: int, position: int | str) -> None:
        self.dataset = dataset
        self.hook_site = HookSite(layer, dataset.site, position)
        self.activations = dataset.get_activations(layer, position)

    def compute_losses(
        self, subspaces: Sequence[Basis], pairs: InterchangePairs
    ) -> Float[Tensor, " trial"]:
        """Return each subspace's cross-entropy on each pair, over the restricted vocabulary."""
        job, expected = self._build_swap_job(self.dataset.training_job, subspaces, pairs)
        log_probs = [
            output.log_probs[range(len(output.prompt_indices)), expected[output.prompt_indices]]
            for output in self.dataset.prefill.run_interventions(job, pairs.base_indices)
        ]
        return -torch.cat(log_probs)

    @torch.no_grad()
    def compute_accuracies(
        self, subspaces: Sequence[Basis | None], batches: Iterable[InterchangePairs]
    ) -> list[float]:
        """Return the interchange accuracy of each subspace. None swaps the whole activation."""
        is_correct = []
        for pairs in batches:
            job, expected = self._build_swap_job(self.dataset.job, subspaces, pairs)
            trials = Trials(job, expected)
            trials.add(*self.dataset.prefill.run_interventions(job, pairs.base_indices))
            is_correct.append(trials.correct[:, pairs.base_indices])
        return np.hstack(is_correct).mean(axis=1).tolist()

    def _build_swap_job(
        self, job: Job, subspaces: Sequence[Basis | None], pairs: InterchangePairs
    ) -> tuple[Job, Indices]:
        """Return `job` with one swap for each subspace, and each prompt's expected label."""
        source_indices, expected = np.zeros((2, len(self.activations)), dtype=int)
        source_indices[pairs.base_indices] = pairs.source_indices
        expected[pairs.base_indices] = pairs.expected
        sources = self.activations[source_indices.tolist()]
        swaps = (bind_edit(Swap(basis, sources), self.hook_site) for basis in subspaces)
        return job.with_interventions(swaps), expected
