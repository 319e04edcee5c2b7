"""The five verdicts on an order, and the sentences that explain them."""

from collections.abc import Sequence
from math import exp, factorial
from typing import Self

from .order_config import ORDER_CONFIG
from .order_statistics import OrderStatistics

RING = "ring"
LINE = "line"
MULTIDIMENSIONAL = "multidimensional"
UNORDERED = "unordered"
UNCLEAR = "unclear"
ORDERED_VERDICTS = (RING, LINE)


class OrderVerdict(str):
    """The string "ring", "line", "multidimensional", "unordered" or "unclear".

    Attributes:
        reason: The explanation of the verdict.
    """

    reason: str

    @classmethod
    def from_reason(cls, value: str, reason: str) -> Self:
        """Create the verdict `value` with its explanation."""
        verdict = cls(value)
        verdict.reason = reason
        return verdict


def classify_order(statistics: OrderStatistics, labels: Sequence[object]) -> OrderVerdict:
    """Return the verdict for `statistics`, whose indices refer to `labels`."""
    if len(labels) < ORDER_CONFIG.min_labels:
        order_count = factorial(len(labels) - 1) // 2
        noun = "order" if order_count == 1 else "orders"
        return OrderVerdict.from_reason(
            UNCLEAR,
            f"The order cannot be tested: {len(labels)} labels have only {order_count} cyclic "
            f"{noun}, so even a perfect fit could be chance. The test needs "
            f"{ORDER_CONFIG.min_labels} labels.",
        )
    if statistics.lattice_p_value <= ORDER_CONFIG.lattice_significance_level:
        return OrderVerdict.from_reason(
            MULTIDIMENSIONAL,
            "The labels have two or more intrinsic dimensions, so they are neither a ring nor a "
            f"line. {_describe_lattice(statistics)} Clusters or a random cloud would not fit "
            f"a lattice as well (p = {statistics.lattice_p_value:.2g}).",
        )
    if statistics.p_value > ORDER_CONFIG.significance_level:
        return OrderVerdict.from_reason(UNORDERED, _explain_unordered(statistics))
    evidence = f"The order is significant (p = {statistics.p_value:.2g})."
    if statistics.is_closed:
        return OrderVerdict.from_reason(
            RING,
            f"The labels lie on a closed ring: its longest step is {_describe_gap(statistics)}. "
            f"{evidence} {_describe_fits(statistics)}",
        )
    first, last = (labels[index] for index in statistics.endpoints)
    if statistics.is_straight:
        cause = f"The line is straight: {_describe_straightness(statistics)}."
    elif statistics.ring_fit > statistics.line_fit:
        cause = f"The gap between them is {_describe_gap(statistics)}."
    else:
        cause = "A line fits better than a ring."
    return OrderVerdict.from_reason(
        LINE,
        f"The labels lie on a line, not a ring: {last} is not adjacent to {first}. {cause} "
        f"{evidence} {_describe_fits(statistics)}",
    )


def _explain_unordered(statistics: OrderStatistics) -> str:
    """Name the alternative to an order that could not be rejected."""
    p_text = f"p = {statistics.p_value:.2g}, significance level {ORDER_CONFIG.significance_level:g}"
    is_clustered = not any(fit > statistics.cluster_fit for fit in statistics.fits.values())
    if statistics.lattice.score > statistics.raw_order_fit and not is_clustered:
        return (
            f"No order is detected: the labels spread over more than one dimension ({p_text}). "
            f"{_describe_lattice(statistics)} Clusters or a point cloud could fit that as well."
        )
    if statistics.is_filled and not is_clustered:
        return (
            f"No order is detected: the best ring has no hole ({p_text}). Its inner labels are at "
            f"{statistics.hole:.0%} of the median radius, and a ring needs "
            f"{ORDER_CONFIG.min_hole:.0%}."
        )
    if is_clustered or statistics.tree_p_value > statistics.chance_p_value:
        alternative = "hierarchical clusters"
    elif statistics.dimension is None:
        alternative = "the labels in a random order"
    else:
        alternative = f"a Gaussian cloud in {statistics.dimension} dimensions"
    return (
        f"No order is detected: {alternative} could fit as well ({p_text}). "
        f"{_describe_fits(statistics)}"
    )


def _describe_fits(statistics: OrderStatistics) -> str:
    return (
        f"A ring explains {statistics.ring_fit:.0%} of the variance of the distance ranks, a line "
        f"{statistics.line_fit:.0%} and clusters {statistics.cluster_fit:.0%}."
    )


def _describe_lattice(statistics: OrderStatistics) -> str:
    return (
        f"A {statistics.lattice.name} explains {statistics.lattice.score:.0%} of the variance of "
        f"the raw distance ranks, and a ring or a line at most {statistics.raw_order_fit:.0%}."
    )


def _describe_gap(statistics: OrderStatistics) -> str:
    return (
        f"{statistics.gap.length:.3g} times the mean of the other steps, and a ring allows "
        f"{statistics.gap.max_length:.3g}"
    )


def _describe_straightness(statistics: OrderStatistics) -> str:
    return (
        f"above the noise, its halves have {exp(statistics.straightness):.2g} times as much "
        "variance along it as across it"
    )
