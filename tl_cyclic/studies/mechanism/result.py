"""The result of a mechanism study, and its findings."""

from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.probes import format_period
from tl_cyclic.results import Result, join_with_and, tabulate_verdicts
from tl_cyclic.signals import describe_component, parse_component_name
from tl_cyclic.studies.attribution import Attribution
from tl_cyclic.studies.scoring import compute_chance_accuracy, format_task_example
from tl_cyclic.studies.subspaces import LayerScan, Subspace

from .neurons import NeuronSet
from .verdicts import judge_study

_WRITER_NOUNS = {
    "heads": "attention",
    "attention": "attention",
    "mixer": "mixers",
    "mlp": "MLPs",
    "embedding": "per-layer embeddings",
}


@dataclass(frozen=True, eq=False, repr=False)
class MechanismStudy(Result):
    """The result of `mechanism_study`.

    Attributes:
        accuracy: The unedited model's accuracy on all the prompts.
        scan: The result of `locate`.
        subspace: The result of `find_subspace`.
        neurons: The result of `find_neurons`, or None if no neuron writes to the subspace.
        why_no_neurons: The reason that `neurons` is None, or else an empty string.
        writers: The result of `attribute` on the subspace, with its leading components confirmed.
            It is None at a site that is not a sum of components.
        movers: For each operand, the result of `attribute` on a probe of it at the last token,
            with its leading heads and mixers confirmed, and those heads traced.
        periods: If the subspace's variable has periods, the held-out `accuracy` with them removed
            or kept alone, and with a `placebo` of the same rank. `low` and `high` bound a 95%
            interval of `accuracy`.
    """

    accuracy: float
    scan: LayerScan
    subspace: Subspace
    neurons: NeuronSet | None
    why_no_neurons: str
    writers: Attribution | None
    movers: dict[str, Attribution]
    periods: pd.DataFrame | None

    @property
    def table(self) -> pd.DataFrame:
        """The subspace's table, with a row for each layer and rank that was tried."""
        return self.subspace.table

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the subspace's interchange accuracy by rank."""
        return self.subspace.plot(ax)

    def verdicts(self) -> pd.DataFrame:
        """Return a row for the accuracy, the subspace, and each part of the circuit around it."""
        return tabulate_verdicts(judge_study(self))

    def findings(self) -> list[str]:
        """Return the findings, each as a sentence or two with its control."""
        subspace = self.subspace
        scores = subspace.scores
        lines = [
            f"{subspace.source.model} answers {self.accuracy:.1%} of the prompts correctly, such "
            f"as {format_task_example(subspace.train)}. The majority-class baseline is "
            f"{compute_chance_accuracy(subspace.train):.1%}.",
            f"A subspace of {subspace.rank} of layer {subspace.layer}'s {len(subspace.basis):,} "
            f"dimensions encodes the {subspace.variable}. Its interchange accuracy on held-out "
            f"pairs is {subspace.accuracy:.1%}, against {scores['random']:.1%} for a random "
            f"subspace of that rank, {scores['principal']:.1%} for as many principal components, "
            f"and {scores['whole']:.1%} for the whole activation.",
        ]
        lines += [_describe_operand_heads(*item) for item in self.movers.items()]
        if self.periods is not None:
            lines.append(_describe_periods(self.periods, subspace.variable))
        if self.writers is None:
            lines.append(
                "The subspace was not attributed to heads and MLPs. That requires a site that is "
                "a sum of their outputs."
            )
        else:
            lines.append(_describe_writers(self.writers))
        if self.neurons is None:
            return [*lines, f"No neurons were identified. {self.why_no_neurons}"]
        return lines + _describe_neurons(self.neurons, compute_chance_accuracy(subspace.test))

    def summary(self) -> str:
        """Return the findings, one to a line."""
        return "\n".join(self.findings())


def _describe_operand_heads(operand: str, attribution: Attribution) -> str:
    """Return sentences on the heads that move `operand` to the last token."""
    ordinal = "first" if operand == "start" else "second"
    name = f"{operand} (the {ordinal} operand)"
    heads = attribution.get_heads_reading_from(operand)
    text = f"No single attention head is confirmed to move the {name} to the last token."
    if heads:
        head_names = join_with_and(map(describe_component, heads))
        subject = "Each" if len(heads) > 1 else "It"
        text = (
            f"The {name} is moved to the last token by {head_names}. {subject} reads mainly that "
            "operand's token, and its mean ablation reduces the operand's readout at the last "
            "token more than that of a random head does."
        )
    untraced = join_with_and(map(describe_component, attribution.list_untraced()))
    if untraced:
        text += (
            f" Mean ablation confirms an effect on that readout for {untraced}, whose output "
            "cannot be traced to source tokens."
        )
    return text


def _describe_periods(periods: pd.DataFrame, variable: str) -> str:
    """Return sentences on the accuracy with the Fourier features removed or kept alone."""
    _, removed, retained = periods.itertuples()
    return (
        f"With the {variable}'s Fourier features removed from that layer, held-out accuracy is "
        f"{removed.accuracy:.1%}; with as many random directions removed, {removed.placebo:.1%}. "
        f"With only the Fourier features kept it is {retained.accuracy:.1%}; with only the random "
        f"directions, {retained.placebo:.1%}."
    )


def _describe_writers(writers: Attribution) -> str:
    """Return sentences on the heads and MLPs that write the subspace."""
    shares: dict[str, float] = defaultdict(float)
    for name, share in writers.shares.items():
        component = parse_component_name(name)
        if component:
            shares[_WRITER_NOUNS[component.kind]] += share
    # Adding 0 converts -0.0 to 0.0.
    percentages = {noun: f"{round(share, 2) + 0:.0%}" for noun, share in shares.items()}
    attention_percentage = percentages.pop("attention", "0%")
    others = [f"{noun} {text}" for noun, text in ({"MLPs": "0%"} | percentages).items()]
    confirmed = join_with_and(map(describe_component, writers.confirmed))
    return (
        f"Attention writes {attention_percentage} of the variance in the subspace, and "
        f"{', '.join(others)}. Mean ablation has a significant effect, against random controls, "
        f"for {confirmed or 'no single component'}."
    )


def _describe_neurons(neurons: NeuronSet, chance_accuracy: float) -> list[str]:
    """Return the findings on the neurons' zero ablation, and on their periods."""
    table = neurons.table
    clean, ablated = neurons.ablations.set_index("ablation")["accuracy"][["none", "zero"]]
    ablation_line = (
        f"Zero ablation of the {len(table)} neurons with the largest effect on the subspace takes "
        f"held-out accuracy from {clean:.1%} to {ablated:.1%}; {neurons.describe_control()}."
    )
    if ablated > (clean + chance_accuracy) / 2:
        ablation_line += " That is less than halfway to chance, so this set is not confirmed."
    if "period" not in table or table["period"].isna().all():
        return [ablation_line]
    counts = join_with_and(
        f"{count} on period {format_period(period)}"
        for period, count in table["period"].value_counts().sort_index().items()
    )
    period_line = (
        "Of those neurons, these have output weights that align with one period's plane far above "
        f"chance: {counts}."
    )
    return [ablation_line, period_line]
