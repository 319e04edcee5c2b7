"""The result of a modular study: its metrics, findings and plots."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from tl_cyclic import plots
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.probes import MIN_POWER_FRACTION
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result, format_number, join_with_and, tabulate_verdicts
from tl_cyclic.studies.fourier import SteeringMatrix

from .algorithm import ALGORITHM_CONFIG, Algorithm, classify_algorithm
from .verdicts import MAX_SOLVED_LOSS, compute_accuracy_threshold, judge_study

TUNED_VARIANCE_FRACTION = 0.85  # of a neuron's variance at one harmonic, as in Nanda et al.
MIN_BACKGROUND_RATIO = 10  # of a key harmonic's power to the lower quartile of all harmonics
MAX_RETAINED_FRACTION = 0.5  # of the correct answers, with the key harmonics ablated


@dataclass(frozen=True, eq=False, repr=False)
class ModularStudy(Result):
    """The result of `modular_study`. Harmonic `k` is the sinusoid with period `modulus / k`.

    Attributes:
        table: One row for each `harmonic`, with its power in the numbers' `embedding` and
            `unembedding` and, over the answer, in the final `residual` stream and the `logits`.
            `neurons` counts the neurons with over 85% of their variance at that harmonic.
        frequencies: The key harmonics, strongest first.
        measures: The `accuracy`, `loss`, `distance_irrelevance`, `gradient_symmetricity`,
            `circularity` and count of `tuned_neurons`. If the training pairs are known, the first
            two also appear with the prefixes `train_` and `test_`.
            `gradient_symmetricity_low` and `_high` are a 95% interval over the sampled pairs.
            Key frequencies add their `key_power` in the logits, the `restricted_loss` and
            `excluded_loss`, and those two losses for as many of the strongest other harmonics, as
            `restricted_control` and `excluded_control`.
        neurons: Each neuron's strongest `harmonic`, and the `share` of its variance there.
        steering: The scores of a Fourier edit of the key frequencies at the last layer, and of its
            placebo. None if there are no key frequencies, or if they do not separate all answers.
        progress: One row of measures for each checkpoint's `step`, or None without checkpoints.
        modulus: The modulus of the task.
        n_pairs: The number of operand pairs.
        n_trained: The number of training pairs, or None if they are unknown.
        source: The fingerprint of the model.
    """

    default_thresholds: ClassVar = asdict(ALGORITHM_CONFIG) | {
        "min_power_fraction": MIN_POWER_FRACTION,
        "min_background_ratio": MIN_BACKGROUND_RATIO,
        "max_retained_fraction": MAX_RETAINED_FRACTION,
        "max_solved_loss": MAX_SOLVED_LOSS,
        "tuned_variance_fraction": TUNED_VARIANCE_FRACTION,
    }

    table: pd.DataFrame
    frequencies: list[int]
    measures: dict[str, float]
    neurons: pd.DataFrame
    steering: SteeringMatrix | None
    progress: pd.DataFrame | None
    modulus: int
    n_pairs: int
    n_trained: int | None
    source: ModelFingerprint

    @property
    def distance_irrelevance(self) -> float:
        """The correct logit's mean standard deviation at a fixed `a − b`, over its overall one."""
        return self.measures["distance_irrelevance"]

    @property
    def gradient_symmetricity(self) -> float:
        """The mean cosine between a logit's gradients at the two operands' embeddings."""
        return self.measures["gradient_symmetricity"]

    @property
    def circularity(self) -> float:
        """The mean variance fraction at one harmonic of the embeddings' top four components."""
        return self.measures["circularity"]

    @property
    def restricted_loss(self) -> float:
        """The loss of the logits' projection on the key frequencies, or NaN if there are none."""
        return self.measures.get("restricted_loss", np.nan)

    @property
    def excluded_loss(self) -> float:
        """The loss of the logits with the key frequencies ablated, or NaN if there are none."""
        return self.measures.get("excluded_loss", np.nan)

    @property
    def algorithm(self) -> Algorithm:
        """The verdict "clock" or "pizza", if distance irrelevance and gradient symmetricity agree.

        It is "unclear" otherwise, without key frequencies, below 99% accuracy, and below a
        circularity of 0.995.
        """
        return classify_algorithm(self.measures)[0] if self.frequencies else "unclear"

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the losses across checkpoints or, if there are none, the spectrum."""
        if self.progress is None:
            return self.plot_spectrum(ax)
        return plots.plot_losses(self.progress, ax)

    def plot_spectrum(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw each harmonic's power in the embeddings and in the logits."""
        return plots.plot_harmonics(self.table, ax)

    def plot_progress(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw accuracy, the key frequencies' power and the tuned neurons, by checkpoint."""
        if self.progress is None:
            raise InvalidValueError(
                "`plot_progress` requires `checkpoints`, and the study was given no checkpoints."
            )
        return plots.plot_formation(self.progress, len(self.neurons), ax)

    def verdicts(self) -> pd.DataFrame:
        """Return the verdicts on accuracy, the key frequencies, steering and the algorithm."""
        return tabulate_verdicts(judge_study(self, self._describe_frequencies()))

    def findings(self) -> list[str]:
        """Return the findings, each as a sentence or two with its control."""
        findings: list[str | None] = [self._describe_accuracy(), self._describe_frequencies()]
        if self.frequencies:
            findings += [
                self._describe_losses(),
                self._describe_neurons(),
                self._describe_steering(),
                self._describe_algorithm(),
                self._describe_progress(),
            ]
        return [finding for finding in findings if finding]

    def summary(self) -> str:
        """Return the findings, one to a line."""
        return "\n".join(self.findings())

    def _describe_accuracy(self) -> str:
        measures = self.measures
        accuracy = f"{measures['accuracy']:.1%} on the {self.n_pairs:,} pairs"
        if "test_accuracy" in measures and self.n_trained:
            accuracy = (
                f"{measures['train_accuracy']:.1%} on the {self.n_trained:,} training pairs and "
                f"{measures['test_accuracy']:.1%} on the {self.n_pairs - self.n_trained:,} "
                "held-out pairs"
            )
        return f"Modulo {self.modulus}, accuracy is {accuracy}; chance is {1 / self.modulus:.1%}."

    def _describe_frequencies(self) -> str:
        """List the key frequencies, or state why there are none."""
        measures = self.measures
        if self.frequencies:
            harmonic_count = len(self.table)
            return (
                f"The key frequencies are {join_with_and(self.frequencies)}, in cycles per "
                f"{self.modulus} answers. They have {measures['key_power']:.1%} of the logits' "
                f"power over the answer; a flat spectrum over all {harmonic_count} frequencies "
                f"would give them {len(self.frequencies) / harmonic_count:.0%}."
            )
        threshold = compute_accuracy_threshold(self.modulus)
        if measures.get("train_accuracy", 0) >= threshold > measures.get("test_accuracy", 1):
            reason = "The model has only memorized its training pairs"
        elif measures.get("test_accuracy", measures["accuracy"]) < threshold:
            reason = "The model does not generalize, and at most has memorized some pairs"
        else:
            reason = (
                "The model's predictions do not depend on a few frequencies, as when pairs are "
                "memorized or the operation is not a sum"
            )
        return f"{reason}, so it has no key frequencies."

    def _describe_losses(self) -> str:
        losses = {name: format_number(value) for name, value in self.measures.items()}
        split = "" if self.n_trained is None else " on the training pairs"
        finding = (
            f"The loss is {losses['loss']}. Keeping only the key frequencies in the logits gives "
            f"{format_number(self.restricted_loss)} (the restricted loss), and ablating them gives "
            f"{format_number(self.excluded_loss)}{split} (the excluded loss)."
        )
        if "restricted_control" in losses:
            finding += (
                " As a control, keeping only the strongest other frequencies gives "
                f"{losses['restricted_control']}, and ablating those gives "
                f"{losses['excluded_control']}."
            )
        return finding

    def _describe_neurons(self) -> str | None:
        if self.neurons.empty:
            return None
        tuned_count = self.measures["tuned_neurons"]
        key_counts = self.table.set_index("harmonic")["neurons"][self.frequencies]
        breakdown = join_with_and(f"{count} at {k}" for k, count in key_counts.items())
        other_count = tuned_count - key_counts.sum()
        return (
            f"{tuned_count} of {len(self.neurons):,} neurons have over "
            f"{TUNED_VARIANCE_FRACTION:.0%} of their variance at one frequency: {breakdown}. "
            f"Other frequencies have {other_count or 'none'}."
        )

    def _describe_steering(self) -> str:
        if self.steering is None:
            return "The key frequencies do not separate all the answers, so steering was skipped."
        top1 = self.steering.table["top1"]
        return (
            "Steering the key frequencies at the last layer makes the target the top-1 answer in "
            f"{top1.iloc[0]:.1%} of trials, on {self.steering.n_prompts} held-out pairs. A random "
            f"edit of the same norm does so in {top1.iloc[-1]:.1%}."
        )

    def _describe_algorithm(self) -> str:
        algorithm, reason = classify_algorithm(self.measures)
        if np.isnan([self.distance_irrelevance, self.gradient_symmetricity]).any():
            return reason
        caveat = "" if algorithm == "unclear" else " These metrics do not prove a mechanism."
        return (
            f"Distance irrelevance is {self.distance_irrelevance:.2f}: it is 0 if a − b alone "
            "determines the correct logit, and 1 if a − b has no effect. Gradient symmetricity is "
            f"{self.gradient_symmetricity:.3f}, and the embeddings' circularity is "
            f"{self.circularity:.3f}. {reason}{caveat}"
        )

    def _describe_progress(self) -> str | None:
        """State the first step at which each loss is below half that of a uniform prediction."""
        if self.progress is None or "test_loss" not in self.progress:
            return None
        threshold = np.log(self.modulus) / 2
        columns = {"training": "train_loss", "restricted": "restricted_loss", "test": "test_loss"}
        crossings = []
        for name, column in columns.items():
            steps = self.progress["step"][self.progress[column] < threshold]
            if not steps.empty:
                crossings.append(f"at step {steps.iloc[0]} for the {name} loss")
        if not crossings:
            return None
        return (
            "The checkpoints first reach half the loss of a uniform prediction "
            f"{join_with_and(crossings)}. A long delay between the training and test losses is "
            "called grokking."
        )

    def _get_display_table(self) -> pd.DataFrame:
        return self.table.nlargest(len(self.frequencies) + 3, "logits")
