"""Zhong et al.'s gradient symmetricity and circularity, and the verdict "clock" or "pizza"."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_cyclic.edits import ActivationMatrix, Intervention, PromptEdit, use_prompt_subset
from tl_cyclic.engine import CachedPrefill
from tl_cyclic.stats import Estimate, estimate_mean
from tl_cyclic.studies.scoring import StudyContext, clip_estimate
from tl_cyclic.tokenization import NextTokenScorer

from .grid import OperandGrid

type Algorithm = Literal["clock", "pizza", "unclear"]

_OPERAND_SLOTS = ("start", "offset")
_GRADIENT_SAMPLES = 2_000
_CIRCULARITY_COMPONENTS = 4
_TIE_BREAK_WEIGHT = 1e-4
_UNKNOWN_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


@dataclass(frozen=True)
class AlgorithmConfig:
    """The thresholds of the verdict. Between a pizza's and a clock's, neither is named."""

    min_accuracy: float = 0.99
    min_circularity: float = 0.995
    max_pizza_irrelevance: float = 0.3
    min_clock_irrelevance: float = 0.5
    min_pizza_symmetricity: float = 0.98
    max_clock_symmetricity: float = 0.9


ALGORITHM_CONFIG = AlgorithmConfig()


def classify_algorithm(measures: Mapping[str, float]) -> tuple[Algorithm, str]:
    """Return the algorithm that all of `measures` support, and a sentence that says why."""
    config = ALGORITHM_CONFIG
    irrelevance = measures["distance_irrelevance"]
    symmetricity = measures["gradient_symmetricity"]
    is_pizza = (
        irrelevance < config.max_pizza_irrelevance and symmetricity > config.min_pizza_symmetricity
    )
    is_clock = (
        irrelevance > config.min_clock_irrelevance and symmetricity < config.max_clock_symmetricity
    )
    if np.isnan(irrelevance):
        cause = "distance irrelevance requires addition on every pair"
    elif np.isnan(symmetricity):
        cause = "gradient symmetricity was not measured"
    elif measures["accuracy"] < config.min_accuracy:
        cause = f"the accuracy is below {config.min_accuracy:.0%}"
    elif not (is_pizza or is_clock):
        cause = (
            f"a pizza needs distance irrelevance below {config.max_pizza_irrelevance} and gradient "
            f"symmetricity above {config.min_pizza_symmetricity}, and a clock needs them above "
            f"{config.min_clock_irrelevance} and below {config.max_clock_symmetricity}"
        )
    elif not measures["circularity"] >= config.min_circularity:
        cause = f"both need circular embeddings, with a circularity of {config.min_circularity}"
    elif is_pizza:
        return "pizza", "That indicates the “pizza” algorithm, which averages the operands' points."
    else:
        return "clock", "That indicates the “clock” algorithm, which adds the operands' angles."
    return "unclear", f"Neither “clock” nor “pizza” is identified: {cause}."


def compute_circularity(embeddings: Float[np.ndarray, "number width"]) -> float:
    """Return the mean variance fraction of a top principal component at its strongest harmonic."""
    modulus = len(embeddings)
    spectrum = np.fft.rfft(embeddings.astype(float), axis=0)[1:]
    if modulus % 2 == 0:
        spectrum[-1] /= np.sqrt(2)  # the Nyquist harmonic has no conjugate
    # Otherwise two circles of equal radius would mix arbitrarily in the principal components.
    spectrum *= 1 + _TIE_BREAK_WEIGHT * np.linspace(0, 1, len(spectrum))[:, None]
    vectors, singular_values, _ = np.linalg.svd(np.vstack([spectrum.real, spectrum.imag]), False)
    components = vectors[:, singular_values > 1e-5 * singular_values[0]]
    if not components.size:
        return np.nan
    power = np.square(components[:, :_CIRCULARITY_COMPONENTS])
    return float(power.reshape(2, len(spectrum), -1).sum(axis=0).max(axis=0).mean())


class _AddOffsets(PromptEdit):
    """An edit that adds each prompt's row of `offsets`, whose gradient is the activation's."""

    def __init__(self, offsets: Float[Tensor, "prompt width"]) -> None:
        self.offsets = offsets

    def __call__(
        self, rows: ActivationMatrix, prompts: Int[np.ndarray, " row"] | None = None
    ) -> ActivationMatrix:
        return rows + self.offsets[slice(None) if prompts is None else prompts.tolist()].to(rows)


@torch.inference_mode(False)
@torch.enable_grad()
def estimate_gradient_symmetricity(context: StudyContext, grid: OperandGrid) -> Estimate:
    """Estimate the mean cosine between a logit's gradients at the two operands' embeddings.

    The mean is over random pairs, each with a random answer's logit. It is NaN if the operands'
    positions are unknown, or if the model or its hooks cannot be differentiated.
    """
    model = context.model
    has_slots = set(_OPERAND_SLOTS) <= set(grid.task.slots)
    if not has_slots or any(map(torch.is_inference, model.parameters())):
        return _UNKNOWN_ESTIMATE
    rng = context.create_rng()
    pair_indices = rng.permutation(len(grid.answers))[:_GRADIENT_SAMPLES]
    answers = rng.integers(grid.modulus, size=len(pair_indices))
    offsets = torch.zeros(2, len(pair_indices), model.cfg.d_model, device="cpu", requires_grad=True)
    first, second = (
        Intervention(_AddOffsets(slot_offsets), 0, site="resid_pre", position=slot)
        for slot, slot_offsets in zip(_OPERAND_SLOTS, offsets, strict=True)
    )
    with use_prompt_subset(pair_indices, len(grid.answers)):
        job = context.build_job(grid.task.take(pair_indices))
        job = job.with_readout(NextTokenScorer(model, grid.label_ids, is_raw=True))
        job = job.with_interventions([first + second])
        try:
            outputs = CachedPrefill(job).run_interventions(job, range(len(pair_indices)))
            logits = [
                output.log_probs[range(len(output.prompt_indices)), answers[output.prompt_indices]]
                for output in outputs
            ]
            (gradients,) = torch.autograd.grad(torch.cat(logits).sum(), offsets)
        except RuntimeError:
            if job.has_hooks_or_patches:  # one may detach its input, or convert it to NumPy
                return _UNKNOWN_ESTIMATE
            raise
    is_defined = gradients.any(dim=-1).all(dim=0)
    start_gradients, offset_gradients = gradients[:, is_defined].double()
    cosines = torch.cosine_similarity(start_gradients, offset_gradients, eps=0)
    return clip_estimate(estimate_mean(cosines.numpy()), -1, 1)
