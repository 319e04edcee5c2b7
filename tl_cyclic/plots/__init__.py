"""Draw arrays and tables on matplotlib axes. Each module is imported on first use."""

lazy from .accuracy import plot_accuracy
lazy from .audit import get_audit_size, plot_audit
lazy from .axes import Axes, render_data_url
lazy from .circles import plot_circle, plot_writes
lazy from .components import plot_components, plot_effects, plot_profiles, plot_removal
lazy from .curves import plot_curve
lazy from .estimates import plot_estimates
lazy from .mechanism import plot_bars, plot_layer_scan, plot_ranks, plot_tuning
lazy from .orders import plot_order, plot_order_by_layer
lazy from .rates import plot_categories, plot_rates
lazy from .rings import Outline, plot_cosines, plot_ring, plot_walk
lazy from .spectra import plot_layer_map, plot_spectrum, plot_variables
lazy from .steering import plot_reuse, plot_rewrites, plot_scan, plot_steering, plot_transfer
lazy from .text import plot_layer_scores, plot_loss_increases, plot_predictions
lazy from .variance import (
    plot_formation,
    plot_harmonics,
    plot_helix,
    plot_losses,
    plot_power,
    plot_terms,
)
