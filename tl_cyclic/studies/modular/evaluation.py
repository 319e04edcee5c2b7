"""The statistics of one model on every pair, in memory that does not grow as pairs × logits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.utils import gen_batches
from threadpoolctl import ThreadpoolController
from torch import Tensor

from tl_cyclic.edits import HookSite
from tl_cyclic.engine import Job, LastTokens, reduce_last_tokens
from tl_cyclic.spectral import build_unit_table
from tl_cyclic.tasks import Indices

from .grid import OperandGrid

# Above these sizes, the model is run again instead. They are 256 MiB and 512 MiB of float32.
MAX_CACHED_LOGITS = 2**26
MAX_BUFFERED_ACTIVATIONS = 2**27
Logits = Float[Tensor, "pair answer"]
_get_thread_pools = cache(ThreadpoolController)


class AblationScores(NamedTuple):
    """The scores of the logits with only, and without, some harmonics of the answer."""

    restricted_loss: float  # with only these harmonics, on all pairs
    excluded_loss: float  # without them, on the training pairs if those are known
    retained_fraction: float  # of the correct answers, without them


class Evaluation:
    """A model's results on a grid. The model must keep its weights until the last method call."""

    def __init__(self, job: Job, grid: OperandGrid) -> None:
        self.job = job
        self.grid = grid
        pair_count = len(grid.answers)
        self.predicted_ids = np.empty(pair_count, dtype=int)
        self.is_correct = np.empty(pair_count, dtype=bool)
        self.losses = np.empty(pair_count)
        self.correct_logits = np.empty(pair_count)
        self.logit_sums = np.zeros((grid.modulus, grid.modulus))  # over the pairs with each answer
        self.residual_sums = np.zeros((grid.modulus, job.model.cfg.d_model))
        self._is_cached = pair_count * grid.modulus <= MAX_CACHED_LOGITS
        self._cached_logits: list[tuple[Indices, Logits]] = []
        self.neurons = self._run_model()

    @cached_property
    def logit_power(self) -> Float[np.ndarray, " harmonic"]:
        """Each harmonic's fraction of the power, after centering each pair's logits."""
        centered = self.logit_sums - self.logit_sums.mean(axis=1, keepdims=True)
        with _limit_blas_threads():
            return self.grid.compute_answer_power(centered)

    def ablate_harmonics(self, harmonic_sets: Sequence[Sequence[int]]) -> list[AblationScores]:
        """Return the scores of each set of harmonics, from one pass over the logits."""
        grid = self.grid
        with _limit_blas_threads():
            projections = [
                grid.project_logits(self.logit_sums, harmonics) for harmonics in harmonic_sets
            ]
        losses = np.empty((len(projections), len(grid.answers)))
        is_correct = np.empty(losses.shape, dtype=bool)

        def score_batch(indices: Indices, logits: Logits) -> None:
            answers = grid.answers[indices]
            for index, projection in enumerate(projections):
                ablated = logits - torch.from_numpy(projection[answers])
                losses[index, indices] = _compute_cross_entropy(ablated, answers)
                is_correct[index, indices] = ablated.numpy().argmax(axis=1) == answers

        if self._is_cached:
            for batch in self._cached_logits:
                score_batch(*batch)
        else:
            reduce_last_tokens(
                self.job,
                [],
                lambda indices, logits, _: score_batch(indices, logits[:, grid.label_ids]),
            )
        mean_logits = self.logit_sums.sum(axis=0) / len(grid.answers)
        train_rows = slice(None) if grid.train_mask is None else grid.train_mask
        correct_count = max(int(self.is_correct.sum()), 1)
        scores = []
        for index, projection in enumerate(projections):
            restricted = torch.from_numpy(projection + mean_logits)
            restricted_losses = _compute_cross_entropy(restricted, np.arange(grid.modulus))
            retained_count = is_correct[index, self.is_correct].sum()
            scores.append(
                AblationScores(
                    restricted_loss=float(restricted_losses[grid.answers].mean()),
                    excluded_loss=float(losses[index, train_rows].mean()),
                    retained_fraction=float(retained_count / correct_count),
                )
            )
        return scores

    def _run_model(self) -> pd.DataFrame:
        """Accumulate the statistics of the logits, and return each neuron's strongest harmonic."""
        cfg = self.job.model.cfg
        grid = self.grid
        layer_count = 0 if cfg.attn_only else cfg.n_layers
        sites = [HookSite(layer, "neurons") for layer in range(layer_count)]
        residual_site = HookSite(cfg.n_layers - 1, "resid_post")
        if not sites:
            reduce_last_tokens(self.job, [residual_site], self._accumulate_batch)
            return pd.DataFrame(columns=["layer", "neuron", "period", "harmonic", "share"])
        # A neuron's spectrum needs its activation on every pair, so a pass covers a group.
        group_size = max(MAX_BUFFERED_ACTIVATIONS // len(grid.answers), 1)
        squares = [
            self._measure_neurons([*sites, residual_site], neurons)
            for neurons in gen_batches(layer_count * cfg.d_mlp, group_size)
        ]
        tables = {
            layer: build_unit_table(layer_squares, grid.periods, grid.modulus)
            for layer, layer_squares in enumerate(np.hsplit(np.hstack(squares), layer_count))
        }
        table = pd.concat(tables, names=["layer"]).reset_index("layer").reset_index(drop=True)
        return table.rename(columns={"unit": "neuron"})

    def _measure_neurons(
        self, sites: list[HookSite], neurons: slice
    ) -> Float[np.ndarray, "period+1 neuron"]:
        """Return the sums of squares, by period and in total, of a slice of all layers' neurons."""
        pair_count = len(self.grid.answers)
        with _limit_blas_threads():
            terms = self.grid.operand_terms  # built first, so that its temporary arrays are freed
        buffer = np.empty((pair_count, neurons.stop - neurons.start), dtype=np.float32)

        def store_batch(
            indices: Indices, logits: LastTokens, activations: list[LastTokens]
        ) -> None:
            buffer[indices] = torch.cat(activations[:-1], dim=1)[:, neurons].numpy()
            if neurons.start == 0:
                self._accumulate_batch(indices, logits, activations)

        reduce_last_tokens(self.job, sites, store_batch)
        with _limit_blas_threads():
            totals, _, by_period = terms.split(buffer)
        return np.vstack([by_period.sum(axis=0), totals])

    def _accumulate_batch(
        self, indices: Indices, all_logits: LastTokens, activations: list[LastTokens]
    ) -> None:
        """Add a batch, whose last activations are those of the final residual stream."""
        answers = self.grid.answers[indices]
        logits = all_logits[:, self.grid.label_ids]
        self.predicted_ids[indices] = all_logits.numpy().argmax(axis=1)
        self.is_correct[indices] = logits.numpy().argmax(axis=1) == answers
        self.losses[indices] = _compute_cross_entropy(logits, answers)
        self.correct_logits[indices] = logits.numpy()[np.arange(len(answers)), answers]
        for sums, rows in ((self.logit_sums, logits), (self.residual_sums, activations[-1])):
            torch.from_numpy(sums).index_add_(0, torch.from_numpy(answers), rows.double())
        if self._is_cached:
            self._cached_logits.append((indices, logits))


def _limit_blas_threads() -> AbstractContextManager:
    """Use one BLAS thread: idle ones keep spinning, and halve the next forward pass's speed."""
    return _get_thread_pools().limit(limits=1, user_api="blas")


def _compute_cross_entropy(logits: Logits, answers: Indices) -> Float[np.ndarray, " pair"]:
    """Return each row's loss in float64, since a trained model's is below float32's rounding."""
    log_probs = logits.log_softmax(dim=1, dtype=torch.float64).numpy()
    return -log_probs[np.arange(len(answers)), answers]
