"""Score a model's output distributions along paths on a cycle."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist, squareform
from scipy.special import softmax

from tl_cyclic.geometry import Curve, compute_correlation, count_labels_between
from tl_cyclic.probes import compute_group_means
from tl_cyclic.stats import Estimate, estimate_mean, estimate_proportion
from tl_cyclic.studies.scoring import clip_estimate
from tl_cyclic.tasks import Indices

PathLogProbs = Float[np.ndarray, "prompt step label"]


def score_paths(log_probs: PathLogProbs, answers: Indices, by: int, wraps: bool) -> pd.DataFrame:
    """Return one row of scores per prompt. The prediction at a step is the most probable label."""
    label_count = log_probs.shape[-1]
    predicted = log_probs.argmax(axis=-1)
    intermediate_labels = (answers[:, None] + np.sign(by) * np.arange(1, abs(by))) % label_count
    is_visited = (predicted[:, :, None] == intermediate_labels[:, None]).any(axis=1)
    step_sizes = count_labels_between(predicted[:, :-1], predicted[:, 1:], label_count, wraps)
    return pd.DataFrame(
        {
            "coverage": is_visited.mean(axis=1) if intermediate_labels.size else np.nan,
            "jumps": (np.abs(step_sizes) > 1).sum(axis=1),
            "start": predicted[:, 0] == answers,
            "end": predicted[:, -1] == (answers + by) % label_count,
            "mass": np.exp(log_probs).sum(axis=-1).mean(axis=-1),
        }
    )


def estimate_scores(paths: pd.DataFrame) -> dict[str, Estimate]:
    """Estimate the mean of each score, over the prompts that are the rows of `paths`."""
    return {
        "coverage": estimate_proportion(paths["coverage"]),
        "jumps": clip_estimate(estimate_count(paths["jumps"]), 0),
        "start": estimate_proportion(paths["start"]),
        "end": estimate_proportion(paths["end"]),
        "mass": clip_estimate(estimate_mean(paths["mass"]), 0, 1),
        "energy": clip_estimate(estimate_mean(paths["energy"]), 0),
    }


def estimate_count(counts: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Estimate the mean of integer `counts`, with an interval that is not empty if all are equal.

    The margin is at least the upper bound on the rate of an event that no group shows.
    """
    mean, _, high = estimate_mean(counts, groups)
    margin = np.maximum(high - mean, estimate_proportion(np.zeros_like(counts), groups).high)
    return Estimate(mean, mean - margin, mean + margin)


def compute_mean_curves(log_probs: PathLogProbs, answers: Indices, wraps: bool) -> pd.DataFrame:
    """Return the mean normalized probability and its interval, by label offset and fraction."""
    _, step_count, label_count = log_probs.shape
    distances = count_labels_between(answers[:, None], np.arange(label_count), label_count, wraps)
    probabilities = softmax(log_probs, axis=-1)
    offsets = np.unique(distances)
    estimates = []
    for offset in offsets:
        rows, labels = np.nonzero(distances == offset)
        values = np.zeros((len(answers), step_count))  # A range can end before this offset.
        values[rows] = probabilities[rows, :, labels]
        estimates.append(estimate_mean(values))
    means, lows, highs = np.hstack(estimates).clip(0, 1)
    return pd.DataFrame(
        {
            "steps": offsets.repeat(step_count),
            "fraction": np.tile(np.linspace(0, 1, step_count), len(offsets)),
            "probability": means,
            "probability_low": lows,
            "probability_high": highs,
        }
    )


class BehaviorManifold:
    """The curve through the square roots of the mean output distribution for each answer."""

    def __init__(
        self, log_probs: Float[np.ndarray, "prompt label"], answers: Indices, wraps: bool
    ) -> None:
        mean_distributions = compute_group_means(_to_distributions(log_probs), answers)
        self.curve = Curve(np.sqrt(mean_distributions), wraps)

    def compute_energy(self, log_probs: PathLogProbs) -> Float[np.ndarray, " prompt"]:
        """Return the Bhattacharyya distance to the curve, integrated over fractions 0 to 1."""
        roots = np.sqrt(_to_distributions(log_probs))
        parameters = self.curve.find_nearest_parameters(roots.reshape(-1, roots.shape[-1]))
        nearest_points = self.curve(parameters).reshape(roots.shape).clip(min=0)
        overlaps = (roots * nearest_points).sum(axis=-1) / np.linalg.norm(nearest_points, axis=-1)
        distances = -np.log(overlaps.clip(1e-300, 1))
        return np.trapezoid(distances, dx=1 / (distances.shape[-1] - 1))

    def compute_isometry(self, activation_curve: Curve, *, is_linear: bool) -> float:
        """Return the correlation between label distances in activation space and on this curve.

        Activation distances are Euclidean if `is_linear`, and otherwise arc lengths.
        """
        if is_linear:
            distances = pdist(activation_curve.points)
        else:
            distances = squareform(activation_curve.compute_geodesic_distances(), checks=False)
        return compute_correlation(
            distances, squareform(self.curve.compute_geodesic_distances(), checks=False)
        )


def _to_distributions(
    log_probs: Float[np.ndarray, "*batch label"],
) -> Float[np.ndarray, "*batch label+1"]:
    """Return the labels' probabilities, with a last column for all other outputs."""
    probabilities = np.exp(log_probs, dtype=np.float64)
    remainder = (1 - probabilities.sum(axis=-1, keepdims=True)).clip(min=0)
    return np.concatenate([probabilities, remainder], axis=-1)
