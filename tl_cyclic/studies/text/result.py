"""The result of the text study."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.edits import Project
from tl_cyclic.geometry import CurveProbe
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, tabulate_verdicts
from tl_cyclic.stats import Estimate

from .ablation import ABLATION, OTHERS, TARGETS


@dataclass(frozen=True, eq=False, repr=False)
class TextStudy(Result):
    """The result of `text_study`. Every R² is on held-out groups, and every interval is 95%.

    Attributes:
        table: One row for each `layer`, with a ridge probe's `scan_r2` on a sample of the rows. The
            best few also have `r2` on all training rows, with its interval `low` to `high`.
        label, layer: The variable's name, and the layer with the highest `r2`.
        scores: The `r2` of each `predictor`: "ridge" and "curve" at `layer`, and the controls
            "position" and "token", which use no activations.
        curve: The probe that was fitted on all training rows at `layer`.
        predictions: A sample of those rows, with the `label` and the other folds' `prediction`.
        edit: The ablation, or None if the curve has no reliable dimension.
        losses: One row for each set of `tokens`, "targets" or "others", and each `edit`. It has the
            subspace's `rank` and fraction of the `variance`, and the `increase` of the loss over
            `clean_loss`, in nats, with an interval over documents. For a control, `excess_low` and
            `excess_high` bound the ablation's increase minus its own.
        queries: Descriptions of the arguments `rows`, `targets` and `groups`.
        counts: The numbers of rows and of groups in each stage.
        thresholds: The fields of the `TextConfig`.
        source: The fingerprint of the model and the site.
    """

    table: pd.DataFrame
    label: str
    layer: int
    scores: pd.DataFrame
    curve: CurveProbe
    predictions: pd.DataFrame
    edit: Project | None
    losses: pd.DataFrame
    queries: dict[str, str]
    counts: dict[str, int]
    thresholds: dict[str, Any]
    source: ModelFingerprint

    def verdicts(self) -> pd.DataFrame:
        """Return whether the variable is readable, lies on a curve, is used, and is specific."""
        return tabulate_verdicts(
            [self._judge_layer(), self._judge_curve(), self._judge_use(), self._judge_specificity()]
        )

    def findings(self) -> list[str]:
        """Return the findings, as sentences."""
        counts = self.counts
        lines = [
            f"The variable {self.label!r} was fitted on {counts['training_rows']:,} tokens "
            f"({self.queries['rows']}) in {counts['training_groups']:,} groups by "
            f"{self.queries['groups']}. Another {counts['test_groups']:,} were held out for the "
            "loss.",
            *(
                f"{row.question}: {row.verdict}. {row.detail}"
                for row in self.verdicts().itertuples()
            ),
            f"The token's identity alone gives R² {self._get_score('token').statistic:.2f}.",
        ]
        if counts["massive_rows"]:
            lines.append(
                f"Tokens with a massive activation at layer {self.layer} were neither fitted nor "
                f"ablated: {counts['massive_rows']:,} of the training tokens."
            )
        return lines

    def summary(self) -> str:
        """Return the variable, the model and the verdicts, in one line."""
        verdicts = (f"{row.question}: {row.verdict}" for row in self.verdicts().itertuples())
        return f"TextStudy({self.label!r} in {self.source.model}). {'. '.join(verdicts)}."

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the ridge R² by layer, beside the controls."""
        return plots.plot_layer_scores(self.table, self.scores, ax)

    def plot_predictions(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the curve's held-out predictions against the label."""
        return plots.plot_predictions(self.predictions, self.label, ax)

    def plot_losses(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the increase in loss under the ablation and under each control."""
        return plots.plot_loss_increases(self.losses, ax)

    def _get_score(self, predictor: str) -> Estimate:
        return Estimate(*self.scores.set_index("predictor").loc[predictor])

    def _get_losses(self, subset: str) -> tuple[pd.Series, pd.DataFrame] | None:
        """Return the ablation's row and the controls' rows, or None if `subset` was not run."""
        rows = self.losses[self.losses["tokens"] == subset].set_index("edit")
        return None if rows.empty else (rows.loc[ABLATION], rows.drop(ABLATION))

    def _judge_layer(self) -> Verdict:
        ridge = self._get_score("ridge")
        position = self._get_score("position").statistic
        threshold = max(position, 0) + self.thresholds["min_r2_gain"]
        verdict = CANNOT_TELL
        if ridge.low > threshold:
            verdict = f"at layer {self.layer}"
        elif ridge.high < threshold:
            verdict = "not beyond position" if ridge.low > self.thresholds["min_r2_gain"] else "no"
        detail = (
            f"The R² of a ridge probe for {self.label!r} at layer {self.layer}, the best one. The "
            "control predicts from the token's position alone."
        )
        return Verdict("Readable", *ridge, position, verdict, detail)

    def _judge_curve(self) -> Verdict:
        count = self.curve.n_reliable_dimensions_
        verdict = f"{count} dimension{'s' * (count != 1)}" if count else "none"
        detail = (
            f"The R² of decoding {len(self.predictions):,} tokens by the curve, whose dimensions "
            "count if they replicate across split halves. The control is the ridge probe."
        )
        ridge = self._get_score("ridge").statistic
        return Verdict("Curve", *self._get_score("curve"), ridge, verdict, detail)

    def _judge_use(self) -> Verdict:
        losses = self._get_losses(TARGETS)
        if losses is None:
            return Verdict("Used", detail=self._describe_missing("target"))
        ablation, controls = losses
        threshold = self.thresholds["min_loss_increase"]
        verdict = CANNOT_TELL
        if ablation["low"] > threshold and (controls["excess_low"] > 0).all():
            verdict = "yes"
        elif ablation["high"] < threshold:
            verdict = "no"
        elif (controls["excess_high"] < threshold).any():
            verdict = "not beyond controls"
        detail = (
            f"The increase in loss from {ablation['clean_loss']:.2f} nats at {ablation['rows']:,} "
            f"targets ({self.queries['targets']}) in {ablation['documents']:,} held-out documents, "
            f"with a subspace of rank {ablation['rank']} mean-ablated. It has "
            f"{ablation['variance']:.1%} of the variance. The control is the largest increase of "
            f"{len(controls)} random subspaces with {controls['variance'].min():.1%}."
        )
        return _build_loss_verdict("Used", *losses, verdict, detail)

    def _judge_specificity(self) -> Verdict:
        losses = self._get_losses(OTHERS)
        if losses is None:
            return Verdict("Specific", detail=self._describe_missing("other token"))
        others = losses[0]
        use = self._judge_use()
        verdict = CANNOT_TELL
        if use.verdict == "yes" and use.low > others["high"]:
            verdict = "yes"
        elif use.high < others["low"] and others["low"] > self.thresholds["min_loss_increase"]:
            verdict = "no"
        detail = (
            f"The same increase at {others['rows']:,} other tokens, from "
            f"{others['clean_loss']:.2f} nats. A used subspace is specific if this interval is "
            "below the targets'."
        )
        return _build_loss_verdict("Specific", *losses, verdict, detail)

    def _describe_missing(self, noun: str) -> str:
        if self.edit is None:
            return "The curve has no reliable dimension to ablate."
        return (
            f"The held-out documents have no {noun} with a next token. The targets are: "
            f"{self.queries['targets']}."
        )


def _build_loss_verdict(
    question: str, ablation: pd.Series, controls: pd.DataFrame, verdict: str, detail: str
) -> Verdict:
    estimate = Estimate(*ablation[["increase", "low", "high"]])
    return Verdict(question, *estimate, controls["increase"].max(), verdict, detail)
