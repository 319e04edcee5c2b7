"""The operand pairs of a modular task, and the statistics of logits over those pairs."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from sklearn.utils import gen_batches

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.spectral import Terms, get_harmonic_periods
from tl_cyclic.studies.scoring import check_task
from tl_cyclic.tasks import Task

CHUNK_ELEMENTS = 2**24  # of the rows that a spectrum is computed from at one time
_MIN_MODULUS_MARGIN = 0.1  # as a fraction of the pairs on which two moduli disagree


class OperandGrid:
    """The validated operand pairs `(a, b)` of a task of token ids.

    Attributes:
        label_ids: The token id of each answer.
        answers: The index of each pair's answer.
        periods: The period of harmonic `k`, at index `k - 1`.
        train_mask: Whether each pair is in `train`, or None if the training pairs are unknown.
    """

    def __init__(self, task: Task, train: Task | None = None) -> None:
        _check_modular_task(task)
        modulus = len(task.labels)
        self.task = task
        self.modulus = modulus
        self.label_ids = [ids[0] for ids in task.choices[0][:modulus]]
        self.a = task.table["start"].to_numpy()
        self.b = task.table["offset"].to_numpy()
        self.answers = task.answer_indices.copy()
        self.answer_counts = np.bincount(self.answers, minlength=modulus)
        self.periods = np.sort(get_harmonic_periods(modulus))[::-1]
        self.is_addition = len(np.unique((self.a + self.b - self.answers) % modulus)) == 1
        pair_ids = self.a % modulus * modulus + self.b % modulus
        self.has_all_pairs = len(np.unique(pair_ids)) == modulus**2
        self.train_mask = None if train is None else _build_train_mask(task, train)

    @property
    def test_mask(self) -> Bool[np.ndarray, " pair"] | None:
        """The mask of the held-out pairs, or None if no pair is known to be held out."""
        if self.train_mask is None or self.train_mask.all():
            return None
        return ~self.train_mask

    @cached_property
    def operand_terms(self) -> Terms:
        """The variance decomposition over both operands."""
        return Terms({"start": self.a, "offset": self.b}, self.periods, self.modulus)

    @cached_property
    def _reduced_answers(self) -> Int[np.ndarray, " row"]:
        """The shortest array of answers in the task's proportions: one of each, for addition."""
        repeat_counts = self.answer_counts // np.gcd.reduce(self.answer_counts)
        return np.repeat(np.arange(self.modulus), repeat_counts)

    @cached_property
    def _answer_terms(self) -> Terms:
        return Terms({"answer": self._reduced_answers}, self.periods, self.modulus)

    def check_modulus(self, predicted_ids: Int[np.ndarray, " pair"], logit_count: int) -> None:
        """Raise if `predicted_ids` match addition with another modulus significantly better."""
        if not self.is_addition:
            return
        totals = self.a + self.b
        expected_ids = np.array(self.label_ids)[self.answers]
        moduli = range(2, min(logit_count, totals.max() + 1) + 1)
        best_modulus = max(moduli, key=lambda m: np.count_nonzero(predicted_ids == totals % m))
        best_accuracy = (predicted_ids == totals % best_modulus).mean()
        accuracy = (predicted_ids == expected_ids).mean()
        disagreement_count = (totals % best_modulus != expected_ids).sum()
        # A model with a constant prediction matches a small modulus by chance.
        margin_fraction = max(_MIN_MODULUS_MARGIN, 2 / best_modulus)
        margin = margin_fraction * disagreement_count + 2 * np.sqrt(disagreement_count)
        if (best_accuracy - accuracy) * len(predicted_ids) > margin:
            raise InvalidValueError(
                f"The model adds modulo {best_modulus}, not {self.modulus}: its accuracy is "
                f"{best_accuracy:.0%} with that modulus, and {accuracy:.0%} on `task`."
            )

    def average_scores(
        self, is_correct: Bool[np.ndarray, " pair"], losses: Float[np.ndarray, " pair"]
    ) -> dict[str, float]:
        """Return the accuracy and the loss on all pairs, and on each side of a known split."""
        splits = {"": slice(None), "train_": self.train_mask, "test_": self.test_mask}
        return {
            prefix + metric: float(values[rows].mean())
            for prefix, rows in splits.items()
            if rows is not None
            for metric, values in {"accuracy": is_correct, "loss": losses}.items()
        }

    def compute_answer_power(
        self, sums: Float[np.ndarray, "answer width"]
    ) -> Float[np.ndarray, " harmonic"]:
        """Return each harmonic's power over the answer, from the sum of each answer's rows."""
        means = sums / np.maximum(self.answer_counts, 1)[:, None]
        answers = self._reduced_answers
        chunks = gen_batches(means.shape[1], max(CHUNK_ELEMENTS // len(answers), 1))
        return compute_power(self._answer_terms, (means[answers, columns] for columns in chunks))

    def project_logits(
        self, logit_sums: Float[np.ndarray, "answer answer"], harmonics: Sequence[int]
    ) -> Float[np.ndarray, "answer answer"]:
        """Return, for each correct answer, the logits' projection on `harmonics` of the answer."""
        angles = 2 * np.pi * np.outer(np.arange(self.modulus), harmonics) / self.modulus
        basis = np.hstack([np.cos(angles), np.sin(angles)])
        basis -= np.average(basis, axis=0, weights=self.answer_counts)
        is_present = self.answer_counts > 0
        row_weights = np.sqrt(self.answer_counts[is_present])[:, None]
        targets = logit_sums[is_present] / row_weights
        return basis @ np.linalg.lstsq(row_weights * basis[is_present], targets, rcond=1e-9)[0]

    def compute_distance_irrelevance(self, correct_logits: Float[np.ndarray, " pair"]) -> float:
        """Return Zhong et al.'s metric, or NaN unless the task is addition on every pair."""
        logits = pd.Series(correct_logits)
        if not (self.is_addition and self.has_all_pairs and logits.std() > 0):
            return np.nan
        distances = (self.a - self.b) % self.modulus
        return float(logits.groupby(distances).std(ddof=0).mean() / logits.std(ddof=0))


def compute_power(
    terms: Terms, column_chunks: Iterable[Float[np.ndarray, "row column"]]
) -> Float[np.ndarray, " harmonic"]:
    """Return each harmonic's fraction of the variance that the one variable of `terms` explains."""
    total = 0.0
    power = []
    for chunk in column_chunks:
        _, by_term, by_period = terms.split(chunk)
        total += by_term.sum()
        power.append(by_period[0].sum(axis=1))
    return np.sum(power, axis=0) / max(total, 1e-300)


def _check_modular_task(task: Task) -> None:
    """Raise unless `task` has the form that `tasks.modular_arithmetic` returns."""
    check_task(task)
    if task.is_text:
        problem = "text prompts"
    elif not task.period:
        problem = f"period={task.period!r}"
    elif not {"start", "offset"} <= set(task.table):
        problem = f"the columns {list(task.table)}"
    elif any(len(ids) > 1 for ids in task.choices[0]):
        problem = "a label of several tokens"
    else:
        return
    raise InvalidValueError(
        "`task` must be made of token ids, with a cycle of single tokens and the columns `start` "
        f"and `offset`; got {problem}. Use `tasks.modular_addition` or `tasks.modular_arithmetic`."
    )


def _build_train_mask(task: Task, train: Task) -> Bool[np.ndarray, " pair"]:
    """Return whether each prompt of `task` is in `train`, which must be a subset of it."""
    check_task(train)
    train_prompts = set(train.prompts)
    unknown_prompts = train_prompts - set(task.prompts)
    if unknown_prompts:
        raise InvalidValueError(
            f"`train` must be a subset of `task`; got the prompt {min(unknown_prompts)}."
        )
    return task.table["prompt"].isin(train_prompts).to_numpy(copy=True)
