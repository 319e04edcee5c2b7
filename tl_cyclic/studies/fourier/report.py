"""The report page of the fourier study."""

from collections import defaultdict
from functools import partial

import numpy as np

from tl_cyclic.plots import plot_variables, render_data_url
from tl_cyclic.probes import format_period
from tl_cyclic.provenance import EARLIER_TOKEN, LAST_TOKEN
from tl_cyclic.report import Page

from . import METHOD_DESCRIPTIONS, FourierStudy


def build_page(study: FourierStudy) -> Page:
    """Build the tables and figures of `study`."""
    accuracy = study.unedited
    spectrum = study.spectrum
    layer = study.reading_layer
    groupings = [name for name in ("template", "offset") if name in accuracy.table] or ["answer"]
    tables = {
        "prompts": accuracy.table,
        "accuracy": accuracy.by(*groupings),
        "spectrum": spectrum.table,
        "helix": study.helix.table,
        "shortlist": study.shortlist and study.shortlist.table,
        "period_scan": study.period_scan,
        "onsets": study.onsets,
        "steering": study.steering and study.steering.table,
        "steering_cells": study.steering and study.steering.cells,
        "spectrum_new_offsets": study.new_offsets and study.new_offsets.table,
        "transfer": study.transfer and study.transfer.table,
        "transfer_steering": study.transfer and study.transfer.steering.table,
        "transfer_removal": study.transfer and study.transfer.removal,
    }
    spectra = {name: spectrum[name] for name in spectrum.variables}
    if study.new_offsets:
        spectra["total (new offsets)"] = study.new_offsets
    notes = defaultdict(list)
    curves = {}
    for name, variable_spectrum in spectra.items():
        for note in variable_spectrum.notes(layer):
            notes[note].append(f"the {name}")
        if variable_spectrum.curves is not None:
            variable = variable_spectrum.table[["variable"]][:1]
            layer_curve = variable_spectrum.curves.merge(variable).query("layer == @layer")
            curves[name] = layer_curve, variable_spectrum.strongest(layer)
    draw_variables = partial(plot_variables, curves, format_period)
    return Page(
        tables,
        accuracy_plot=render_data_url(accuracy.plot, (5.4, 3.4)),
        layer_map=render_data_url(spectrum.plot, (5.4, 4.6)),
        variables=curves and render_data_url(draw_variables, (5.4, 1.4 + 0.8 * len(curves))),
        notes=notes,
        activation=_describe_activation(study),
        method_descriptions=METHOD_DESCRIPTIONS,
        helix=render_data_url(study.helix.plot, (5.4, 3.2)),
        **_render_steering_figures(study),
    )


def _describe_activation(study: FourierStudy) -> str:
    """Name the site and token that were read, as far as the probe's provenance identifies them."""
    locations = study.probe.provenance_.locations if study.probe else ()
    sites_and_tokens = {(location.source.site, location.token) for location in locations}
    site, token = sites_and_tokens.pop() if len(sites_and_tokens) == 1 else (None, None)
    if token is None:
        position = "one token of each prompt"
    elif token == LAST_TOKEN:
        position = "the last token"
    elif token == EARLIER_TOKEN:
        position = "a token before the last"
    elif isinstance(token, str):
        position = f"the {token}'s token"
    else:
        position = f"position {token}"
    return f"the {site} activation at {position}" if site else f"the activation at {position}"


def _render_steering_figures(study: FourierStudy) -> dict[str, object]:
    """Return the template variables of the steering sections, or none if nothing was steered."""
    probe = study.probe
    shortlist = study.shortlist
    steering = study.steering
    if not (probe and shortlist and steering):
        return {}
    draw_circle = partial(probe.plot, np.asarray(study.test_activations), study.test.table["total"])
    return {
        "circles": {
            format_period(period): render_data_url(partial(draw_circle, period), (3.4, 3.4))
            for period in study.periods
        },
        "scan": render_data_url(shortlist.plot_scan),
        "matrices": {
            method: render_data_url(partial(steering.plot, method=method), (4.2, 3.7))
            for method in steering.table["method"]
        },
        "transfer_plots": study.transfer
        and [
            render_data_url(result.plot, (4.2, 3.7))
            for result in (study.transfer, study.transfer.steering)
        ],
    }
