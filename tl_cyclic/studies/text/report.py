"""The report page of the text study."""

from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page

from . import TextStudy


def build_page(study: TextStudy) -> Page:
    """Build the tables and figures of `study`."""
    has_curve = study.edit is not None
    return Page(
        {
            "layers": study.table,
            "scores": study.scores,
            "losses": study.losses if has_curve else None,
            "predictions": study.predictions,
        },
        layers_image=render_data_url(study.plot),
        curve_image=has_curve and render_data_url(lambda ax: study.curve.plot(ax=ax), (4.4, 4)),
        predictions_image=render_data_url(study.plot_predictions, (4.4, 4)),
        losses_image=has_curve and render_data_url(study.plot_losses),
    )
