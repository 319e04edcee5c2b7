"""The report page of the mechanism study."""

from functools import partial

import pandas as pd

from tl_cyclic import plots
from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page

from . import MechanismStudy


def build_page(study: MechanismStudy) -> Page:
    """Build the tables and figures of `study`."""
    neurons = study.neurons
    attributions = dict(study.movers)
    if study.writers:
        attributions["subspace"] = study.writers

    def concatenate_tables(attribute: str) -> pd.DataFrame | None:
        tables = {name: getattr(result, attribute) for name, result in attributions.items()}
        tables = {name: table for name, table in tables.items() if table is not None}
        return pd.concat(tables, names=["reading"]).reset_index("reading") if tables else None

    tables = {
        "components": concatenate_tables("table"),
        "effects": concatenate_tables("effects"),
        "tokens": concatenate_tables("tokens"),
        "periods": study.periods,
        "curve": neurons and neurons.curve,
        "layers": study.scan.table,
        "subspace": study.subspace.table,
        "neurons": neurons and neurons.table,
        "ablations": neurons and neurons.ablations,
        "overlap": neurons and neurons.probe and study.subspace.overlap(neurons.probe),
    }
    images = {"layers": render_data_url(study.scan.plot), "ranks": render_data_url(study.plot)}
    planes = []
    if neurons:
        images |= {
            "ablations": render_data_url(neurons.plot),
            "tuning": render_data_url(neurons.plot_tuning),
        }
    if neurons and neurons.curve is not None:
        images["curve"] = render_data_url(neurons.plot_curve)
    if study.periods is not None:
        scores = study.periods.set_index("periods")[["accuracy", "placebo"]].set_axis(
            ["the periods", "random directions"], axis=1
        )
        images["periods"] = render_data_url(partial(plots.plot_bars, scores, "held-out accuracy"))
    attribution_images = {
        name: [render_data_url(result.plot), render_data_url(result.plot_effects)]
        for name, result in attributions.items()
    }
    if neurons and neurons.probe:
        periods = neurons.probe.features_.periods
        planes = [
            render_data_url(partial(neurons.plot_plane, period), (3.4, 3.4)) for period in periods
        ]
    return Page(tables, images=images, planes=planes, attribution_images=attribution_images)
