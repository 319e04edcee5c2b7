"""The report page of the pairs study."""

from tl_cyclic.plots import render_data_url
from tl_cyclic.report import Page
from tl_cyclic.stats import LESS, MORE

from . import PairComparison

_LISTED_UNIT_COUNT = 10
_PLOTTED_UNIT_COUNT = 3
_HEADINGS = {
    MORE: "Top units with a higher firing rate in the originals",
    LESS: "Top units with a higher firing rate in the transformed texts",
    "": "Top units among the rest",
}
_COLUMNS = {
    "unit": "unit",
    "ratio": "ratio",
    "low": "lower bound",
    "high": "upper bound",
    "verdict": "verdict",
    "q_value": "q-value",
    "rate_original": "original, per million",
    "rate_transformed": "transformed, per million",
    "up": "pairs up",
    "down": "pairs down",
    "shared_ratio": "ratio on shared tokens",
}


def build_page(study: PairComparison) -> Page:
    """Build the tables and figures of `study`."""
    ranked_units = study.ranked()
    return Page(
        {"units": ranked_units, "categories": study.by_category, "pairs": study.pairs.table},
        rates=render_data_url(study.plot, (5.4, 5.4)),
        unit_tables={
            _HEADINGS[direction]: rows[list(_COLUMNS)].rename(columns=_COLUMNS)[:_LISTED_UNIT_COUNT]
            for direction, rows in ranked_units.groupby("direction", sort=False)
        },
        plotted_units=ranked_units["unit"][:_PLOTTED_UNIT_COUNT].tolist(),
        categories=render_data_url(study.plot_categories),
    )
