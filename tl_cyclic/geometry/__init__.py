"""Manifolds through label centroids, their shape, and the seriation of their labels."""

from .curve import Curve, count_labels_between, wrap_steps
from .curve_estimator import CurveEstimator
from .curve_probe import CurveProbe
from .manifold import CyclicManifold
from .order_result import FoundOrder
from .search import check_label_count, find_order
from .shape import compute_correlation
from .similarity import ManifoldComparison, compare_manifolds
from .two_cycles import CycleComparison, compare_cycles
from .verdict import ORDERED_VERDICTS, OrderVerdict
from .smoothing import cross_validate_ridge
from .value_sums import ValueSums, assign_folds
