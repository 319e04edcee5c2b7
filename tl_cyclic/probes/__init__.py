"""Ridge probes on arrays, with no dependency on a model."""

lazy from tl_cyclic.stats import compare_counts
lazy from .design import (
    MAX_RELATIVE_ERROR,
    DesignMatrix,
    RowIndices,
    TargetColumns,
    factorize_targets,
)
lazy from .estimators import FourierProbe, RidgeProbe, find_readable_periods
lazy from .factorization import (
    Alphas,
    RidgeFactorization,
    RidgeSpectrum,
    Solution,
    decompose_product,
    factorize_ridge,
    iter_indicator_columns,
)
lazy from .moments import MIN_FOLD_COUNT, FoldMoments, cross_validate_moments, score_relative_alphas
lazy from .period_names import format_periods, format_period
lazy from .phases import (
    PhaseFeatures,
    as_periods,
    check_separable,
    compute_phase_features,
    is_separable,
    select_varying_periods,
)
lazy from .planes import (
    MIN_POWER_FRACTION,
    compute_chance_score,
    compute_unique_plane_fractions,
    compute_plane_coordinates,
    compute_plane_overlap,
)
lazy from .ridge import RidgeFit, Splits, fit_ridge
lazy from .splits import Groups, make_splits, make_inner_splits
lazy from .variance import compute_group_means, compute_principal_components, variance_explained

__all__ = ["compare_counts", "variance_explained"]
__dir__ = __all__.copy
