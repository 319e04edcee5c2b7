"""The report page of the discovery study."""

import pandas as pd

from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page

from . import Discovery


def build_page(study: Discovery) -> Page:
    """Build the tables and figures of `study`."""

    def concatenate_tables(attribute: str) -> pd.DataFrame:
        tables = {name: getattr(order, attribute) for name, order in study.orders.items()}
        return pd.concat(tables, names=["list"]).reset_index("list")

    images = {
        name: [render_data_url(plot, (4.2, 3.6)) for plot in (order.plot, order.plot_layers)]
        for name, order in study.orders.items()
    }
    tables = {
        "lists": study.table,
        "orders": concatenate_tables("table"),
        "layers": concatenate_tables("layers"),
    }
    return Page(tables, images=images)
