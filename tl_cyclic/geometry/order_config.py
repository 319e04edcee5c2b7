"""The thresholds of the verdict on an order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OrderConfig:
    """The conventions that turn an order's statistics into a verdict.

    Attributes:
        significance_level: The largest p-value of a ring or a line.
        lattice_significance_level: The largest p-value of a lattice.
        gap_significance_level: The level of the test for a gap in a ring.
        min_labels: The fewest labels that can be tested. Five have only 12 cyclic orders.
        normalized_view_weight: The weight of the unit-length view in an order's margin over
            clusters. The raw view has 1, because an unbalanced tree resembles a line there.
        min_axis_tau: The Kendall's tau with the first principal component from which a specified
            order counts as following a straight line.
        min_hole: The smallest ratio of a ring's inner radii to its median radius.
        min_lattice_side: The fewest rows of a lattice. Two rows are also the outline of a ring.
        max_lattice_aspect: The largest ratio of a lattice's sides. A longer one is a thick line.
    """

    significance_level: float = 0.02
    lattice_significance_level: float = 0.005
    gap_significance_level: float = 0.05
    min_labels: int = 6
    normalized_view_weight: float = 1.5
    min_axis_tau: float = 0.8
    min_hole: float = 0.5
    min_lattice_side: int = 3
    max_lattice_aspect: float = 3.5


ORDER_CONFIG = OrderConfig()
