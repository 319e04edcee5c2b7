"""The result of searching word lists for an order."""

from dataclasses import dataclass

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.geometry import FoundOrder
from tl_cyclic.preprocessing import outliers
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import CANNOT_TELL, Result, Verdict, tabulate_verdicts

_SENTENCES_PER_LIST = 2


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Result):
    """The result of `discover`.

    Attributes:
        table: One row for each `list`, with its number of `words`, its `verdict` and `p_value`,
            and the 0-based `layer` that they are from.
        orders: The result of `find_order` for each list, by name.
        contexts: The texts in which the words were recorded.
        source: The fingerprint of the model and the site.
    """

    table: pd.DataFrame
    orders: dict[str, FoundOrder]
    contexts: list[str]
    source: ModelFingerprint

    def plot(self, ax: plots.Axes | None = None, *, name: str | None = None) -> plots.Axes:
        """Plot the order of the list called `name`; by default, of the first list."""
        return self.orders[name or next(iter(self.orders))].plot(ax)

    def verdicts(self) -> pd.DataFrame:
        """Return the verdict on each list, whose statistic is the p-value of a ring or a line."""
        return tabulate_verdicts(_judge_order(name, order) for name, order in self.orders.items())

    def findings(self) -> list[str]:
        """Return the full findings for a single list, or a short paragraph for each of several."""
        if len(self.orders) > 1:
            return [
                f"{name[:1].upper()}{name[1:]}: {_describe_order(order)}"
                for name, order in self.orders.items()
            ]
        (order,) = self.orders.values()
        lines = [f"{len(order.order)} words were read in {self.source.model}.", *order.findings()]
        if order.verdict == "unordered":
            lines.append(
                "A larger model, or contexts that disambiguate the words, may still show an order."
            )
        return lines

    def summary(self) -> str:
        """Return the model's name and the number of contexts, in one line."""
        return f"Discovery({self.source.model}, {len(self.contexts)} contexts)"


def _judge_order(name: str, order: FoundOrder) -> Verdict:
    """Return the row of the list `name`. Its detail has the order, if one was detected."""
    detail = f"The p-value of an order at layer {order.layer}. {_describe_order(order)}"
    verdict = CANNOT_TELL if order.verdict == "unclear" else str(order.verdict)
    return Verdict(str(name), order.p_value, verdict=verdict, detail=detail)


def _describe_order(order: FoundOrder) -> str:
    """Return the first findings of `order`, followed by any note on excluded rows."""
    exclusions = outliers.describe_set_aside(order.set_aside, order.layer)
    sentences = [sentence for sentence in order.findings() if sentence not in exclusions]
    return " ".join(sentences[:_SENTENCES_PER_LIST] + exclusions)
