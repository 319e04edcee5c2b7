"""The report page of the walk study."""

from functools import partial

from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.plots import Axes, render_data_url
from tl_cyclic.report import Page
from tl_cyclic.studies.scoring import format_estimate_columns

from . import PATH_DESCRIPTIONS, Walk


def build_page(study: Walk) -> Page:
    """Build the tables and figures of `study`."""
    best_layer = study.best_layer
    manifold = study.manifolds[best_layer]
    farthest_layer = max(study.manifolds, key=lambda layer: abs(layer - best_layer))
    walks = {"True order": study} | ({"Shuffled order": study.placebo} if study.placebo else {})
    peaks = (walk.curves["probability"].max() for walk in walks.values())
    y_limit = min(2 * max(peaks), 1.1)
    return Page(
        {
            "walk": study.table,
            "paths": study.paths,
            "curves": study.curves,
            "placebo": study.placebo and study.placebo.table,
            "shuffled_paths": study.shuffled_paths,
            "shapes": study.shapes,
            "prompts": study.task.table,
        },
        farthest_layer=farthest_layer,
        method_descriptions=PATH_DESCRIPTIONS,
        rings={name: _render_ring(walk, manifold) for name, walk in walks.items()},
        curves={name: _render_curves(walk, y_limit) for name, walk in walks.items()},
        format_estimates=format_estimate_columns,
        cosines={
            layer: render_data_url(partial(manifold.plot_cosines, study.manifolds[layer]), (4.8, 4))
            for layer in (best_layer, farthest_layer)
        },
    )


def _render_ring(walk: Walk, reference: CyclicManifold) -> str:
    """Render the ring of `walk`, with its principal axes oriented like those of `reference`."""

    def draw_ring(ax: Axes) -> None:
        walk.plot_ring(ax)
        axes = walk.manifolds[walk.best_layer].axes_
        for axis, own, other in zip((ax.xaxis, ax.yaxis), axes, reference.axes_, strict=False):
            axis.set_inverted(own @ other < 0)

    return render_data_url(draw_ring, (4.4, 4.2))


def _render_curves(walk: Walk, y_limit: float) -> str:
    """Render the default plot of `walk`, with a y-axis from 0 to `y_limit`."""
    return render_data_url(lambda ax: walk.plot(ax).set_ylim(0, y_limit), (4.4, 3))
