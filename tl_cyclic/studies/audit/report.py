"""The report page of the audit study."""

from tl_cyclic.plots import get_audit_size, render_data_url
from tl_cyclic.report import Page

from . import Audit


def build_page(study: Audit) -> Page:
    """Build the tables and the figure of `study`."""
    return Page(
        {
            "controls": study.controls,
            "gains": study.gains,
            "mentions": study.mentions,
            "harmonics": study.harmonics,
            "prompts": study.task.table,
        },
        figure=render_data_url(study.plot, get_audit_size(study.table)),
    )
