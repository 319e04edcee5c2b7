"""The result of searching for an order."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from tl_cyclic import plots
from tl_cyclic.preprocessing import outliers
from tl_cyclic.results import Result
from tl_cyclic.tasks import Cycle

from .manifold import CyclicManifold
from .order_config import ORDER_CONFIG
from .verdict import ORDERED_VERDICTS, OrderVerdict

_MIN_CERTAINTY = 0.95
_MAX_LISTED_ITEMS = 30


@dataclass(frozen=True, eq=False, repr=False)
class FoundOrder(Result):
    """The result of `find_order`. Any labels have a best order, so check `verdict` first.

    Attributes:
        table: One row for each `label`, in order. `place` is the label's normalized arc length,
            from 0 to 1. `certainty` is the fraction of bootstrap samples of the contexts, or else
            of a token table's documents or the rows, in which the next label stays adjacent. It is
            NaN if there is nothing to resample.
        layers: One row for each `layer`. `verdict` and `p_value` are corrected for the search and
            for the number of layers. `ring_fit`, `line_fit`, `cluster_fit` and `lattice_fit` are
            each shape's R² on the ranks of the distances between labels.
        layer: The layer with the strongest evidence, from which the order is taken.
        reason: The explanation of the verdict.
        manifold: The manifold at that layer, in that order. It is closed unless the best shape is
            a line.
        set_aside: Each `row` that was excluded at a `layer`, with the reason in `why`.
    """

    default_thresholds: ClassVar = asdict(ORDER_CONFIG) | {"min_certainty": _MIN_CERTAINTY}

    table: pd.DataFrame
    layers: pd.DataFrame
    layer: int
    reason: str
    manifold: CyclicManifold
    set_aside: pd.DataFrame

    @property
    def order(self) -> list:
        """The labels, in the best order."""
        return self.table["label"].tolist()

    @property
    def verdict(self) -> OrderVerdict:
        """One of "ring", "line", "multidimensional", "unordered" and "unclear", with a `reason`."""
        value = self.layers.set_index("layer")["verdict"][self.layer]
        return OrderVerdict.from_reason(value, self.reason)

    @property
    def p_value(self) -> float:
        """The p-value of a ring or a line, which is at most 0.02 only for those two verdicts."""
        return float(self.layers.set_index("layer")["p_value"][self.layer])

    @property
    def cycle(self) -> Cycle:
        """The order as a `Cycle`, from which `Task.from_cycle` can build a task for `walk`."""
        return Cycle(self.order, wraps=self.manifold.closed)

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the labels in their principal plane, connected only if they are ordered."""
        title = f"{self.verdict}, layer {self.layer}" if len(self.layers) > 1 else self.verdict
        is_uncertain = None
        if self.verdict in ORDERED_VERDICTS:
            edge_count = len(self.table) if self.manifold.closed else len(self.table) - 1
            is_uncertain = self.table["certainty"].to_numpy()[:edge_count] < _MIN_CERTAINTY
        return plots.plot_order(self.manifold.curve_.points, self.order, is_uncertain, title, ax)

    def plot_layers(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Draw the R² of a ring, a line, clusters and a lattice at each layer."""
        is_ordered = self.layers["verdict"].isin(ORDERED_VERDICTS)
        return plots.plot_order_by_layer(self.layers, is_ordered, ax)

    def findings(self) -> list[str]:
        """Return sentences that give the verdict, any order, uncertain edges and excluded rows."""
        exclusions = outliers.describe_set_aside(self.set_aside, self.layer)
        if self.verdict not in ORDERED_VERDICTS:
            return [self.reason, *exclusions]
        labels = self.order
        sentences = [self.reason, f"The order is {_format_list(labels)}."]
        if len(self.layers) > 1:
            matching_layers = self.layers["layer"][self.layers["verdict"] == self.verdict].tolist()
            sentences.append(
                f"The order is from layer {self.layer}. Of {len(self.layers)} layers, these have "
                f"a {self.verdict}: {_format_list(matching_layers)}."
            )
        certainty = self.table["certainty"]
        uncertain_edges = [
            f"{labels[index]}–{labels[(index + 1) % len(labels)]}"
            for index in np.flatnonzero(certainty < _MIN_CERTAINTY)
        ]
        threshold = f"{_MIN_CERTAINTY:.0%} of bootstrap samples of the prompts"
        if uncertain_edges:
            sentences.append(
                f"These neighbors are adjacent in under {threshold}: "
                f"{_format_list(uncertain_edges)}."
            )
        elif certainty.notna().any():
            sentences.append(f"Every pair of neighbors is adjacent in at least {threshold}.")
        return sentences + exclusions

    def _get_display_table(self) -> pd.DataFrame:
        """Show the order only if the verdict supports it, and otherwise the layers' statistics."""
        return self.table if self.verdict in ORDERED_VERDICTS else self.layers

    def summary(self) -> str:
        """Return the verdict and the findings as one text."""
        return "\n".join([f"FoundOrder({self.verdict})", *self.findings()])


def _format_list(items: list) -> str:
    """Join the first items with commas, and count the rest."""
    text = ", ".join(map(str, items[:_MAX_LISTED_ITEMS]))
    if len(items) > _MAX_LISTED_ITEMS:
        text += f" and {len(items) - _MAX_LISTED_ITEMS} more"
    return text
