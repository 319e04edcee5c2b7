"""The report page of the published study."""

from functools import partial
from operator import attrgetter

import pandas as pd

from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page

from . import REFERENCE_LAYER, REFERENCE_MODEL, FeatureReuse, PublishedStudy


def build_page(study: PublishedStudy) -> Page:
    """Build the tables and figures of `study`."""

    def concatenate_tables(results: dict) -> pd.DataFrame:
        tables = {key: result.table for key, result in results.items()}
        return pd.concat(tables, names=["protocol", "task", None]).reset_index(level=[0, 1])

    return Page(
        {
            "figures": study.table,
            "spectra": concatenate_tables(study.spectra),
            "steering": concatenate_tables(study.steering),
            **(_build_reuse_tables(study.reuse) if study.reuse else {}),
        },
        reference=f"{REFERENCE_MODEL} at layer {REFERENCE_LAYER}",
        reuse_plot=study.reuse and render_data_url(study.reuse.plot),
        addition_plot=study.reuse and render_data_url(study.reuse.spectrum.plot, (5.4, 5.4)),
        transfer_plots={
            name: [
                render_data_url(result.plot, (4.8, 4)) for result in (transfer, transfer.steering)
            ]
            for name, transfer in (study.reuse.transfers if study.reuse else {}).items()
        },
        spectra={key: render_data_url(spectrum.plot) for key, spectrum in study.spectra.items()},
        matrices={
            key: [
                render_data_url(partial(result.plot, method=method), (4.8, 4))
                for method in result.table["method"]
            ]
            for key, result in study.steering.items()
        },
    )


def _build_reuse_tables(reuse: FeatureReuse) -> dict[str, pd.DataFrame | None]:
    """Return the tables of `reuse`, with the three cycles' transfers concatenated."""
    tables = {
        "reuse": reuse.table,
        "layers": reuse.layer_scores,
        "scan": reuse.scan,
        "onsets": reuse.onsets,
    }
    if not reuse.transfers:
        return tables
    attributes = {
        "transfer": "table",
        "transfer_steering": "steering.table",
        "transfer_removal": "removal",
    }
    for table_name, attribute in attributes.items():
        parts = {name: attrgetter(attribute)(result) for name, result in reuse.transfers.items()}
        tables[table_name] = pd.concat(parts, names=["task", None]).reset_index(level=0)
    return tables
