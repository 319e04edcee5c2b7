"""The report page of the modular study."""

from math import log

import pandas as pd

from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page

from . import ModularStudy


def build_page(study: ModularStudy) -> Page:
    """Build the tables and figures of `study`."""
    images = {"spectrum": render_data_url(study.plot_spectrum)}
    if study.progress is not None:
        images |= {
            "losses": render_data_url(study.plot),
            "progress": render_data_url(study.plot_progress),
        }
    if study.steering:
        images["steering"] = render_data_url(study.steering.plot)
    tables = {
        "harmonics": study.table,
        "measures": pd.DataFrame([study.measures]),
        "neurons": None if study.neurons.empty else study.neurons,
        "progress": study.progress,
        "steering": study.steering and study.steering.table,
    }
    return Page(tables, images=images, chance_loss=log(study.modulus))
