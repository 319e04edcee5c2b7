"""Migrate the fields of an object from an earlier format version to the current one."""

from typing import Any

import numpy as np
import pandas as pd

from tl_cyclic.probes import find_readable_periods
from tl_cyclic.provenance import FORMAT_2_KEY, Provenance, mark_format_2_keys
from tl_cyclic.stats import classify_directions


def migrate_fields(saved_name: str, fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the saved `fields` of a file of format `version` as the current format has them."""
    migrations = (_migrate_version_1, _migrate_version_2, _migrate_version_3, _migrate_version_4)
    for migrate in migrations[version - 1 :]:
        fields = migrate(saved_name, fields)
    return fields


def _migrate_version_4(saved_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of version 5."""
    match saved_name:
        case "CyclicManifold" if "curve_" in fields:
            fields["filters_"] = fields["axes_"]  # its angle stays that of the Euclidean projection
        case "Walk":
            # Version 4 summed the energy over a path's steps, and stored only its mean over paths.
            table = fields.pop("table").rename(columns={"energy": "energy_sum"})
            fields["isometries"] = table[["layer", "method", "prompts", "isometry", "energy_sum"]]
            fields["paths"]["energy"] = np.nan
            fields["isolated"] = None
            fields["curves"] = fields["curves"].assign(
                probability_low=np.nan, probability_high=np.nan
            )
            fields["shuffled_paths"] = pd.DataFrame(columns=["prompt", "order", "jumps"], dtype=int)
            if fields["placebo"] is not None:
                selection_prompts = fields["paths"].query("chooses")["prompt"]
                placebo_paths = fields["placebo"].paths
                placebo_paths["chooses"] = placebo_paths["prompt"].isin(selection_prompts)
                fields["shuffled_paths"] = placebo_paths.assign(order=0)[
                    ["prompt", "order", "jumps"]
                ]
        case "ModularStudy":
            bounds = ["gradient_symmetricity_low", "gradient_symmetricity_high"]
            fields["measures"] |= dict.fromkeys(bounds, np.nan)
    return fields


def _migrate_version_3(saved_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the statistics that version 3 did not measure, as NaN."""
    match saved_name:
        case "FoundOrder":
            fields["layers"]["lattice_fit"] = np.nan
        case "Walk" if "cluster_fit" in fields["shapes"]:
            shapes = fields["shapes"]
            shapes.insert(shapes.columns.get_loc("cluster_fit") + 1, "lattice_fit", np.nan)
        case "FourierStudy":
            fields["period_scan"] = None
        case "PublishedStudy":
            fields["reuse"] = None
        case "SteeringMatrix":
            table = fields["table"]
            index = table.columns.get_loc("mass")
            table.insert(index + 1, "clean_mass", np.nan)
            table.insert(index + 2, "breaks_model", False)
        case "Transfer":
            fields["table"] = fields["table"].assign(coherence=np.nan, p_value=np.nan)
            fields["removal"] = None
        case "ModularStudy":
            fields["measures"] |= {"gradient_symmetricity": np.nan, "circularity": np.nan}
    return fields


def _migrate_version_2(saved_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Add the lists of excluded rows, and mark prompt hashes as those of rendered text."""
    match saved_name:
        case "CyclicManifold" if "curve_" in fields:
            fields["set_aside_"] = np.empty(0, dtype=int)
        case "FoundOrder" | "Helix" | "PowerSpectrum":
            fields["set_aside"] = pd.DataFrame(columns=["layer", "row", "why"])
        case "Provenance" if fields["prompts"] is not None:
            fields["prompts"] = np.union1d(fields["prompts"], [FORMAT_2_KEY])
        case "Activations" if fields.get("prompt_keys") is not None:
            fields["prompt_keys"] = mark_format_2_keys(fields["prompt_keys"])
    return fields


def _migrate_version_1(saved_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Strip private prefixes from the names, and add provenance and the fields of version 2."""
    fields = {name.lstrip("_"): value for name, value in fields.items()}
    if "n_features_in_" in fields:
        fields["provenance_"] = Provenance()
    match saved_name:
        case "CyclicManifold" if "curve_" in fields:
            fields["fingerprints_"] = None
        case "FourierProbe" if "coef_" in fields:
            response = fields["patterns_"] @ fields["coef_"].T
            fields["is_readable_"] = find_readable_periods(response, fields["features_"])
            fields["set_aside_"] = np.empty(0, dtype=int)
        case "FourierStudy":
            fields["remarks"] = []
        case "MechanismStudy":
            fields |= {"writers": None, "movers": {}, "periods": None}
        case "NeuronSet":
            fields["curve"] = None
        case "Spectrum":
            fields["table"]["power"] = np.nan
            fields["curves"] = None
            fields["remarks"] = pd.DataFrame(columns=["variable", "layer", "text", "is_doubt"])
            fields["set_aside"] = pd.DataFrame(columns=["layer", "row", "why"])
        case "Source":
            fields["weights"] = ()
        case "SteeringMatrix":
            fields |= {"is_held_out": False, "variable": "total", "operand_cells": None}
        case "Subspace":
            fields["site"] = "resid_post"
        case "Task":
            fields["open_spaces"] = np.zeros(len(fields["table"]), dtype=bool)
        case "Walk":
            fields["paths"]["chooses"] = False
            fields["placebo"] = None
        case "Comparison" | "PairComparison":
            table = fields["table"]
            directions = classify_directions(table["verdict"].to_numpy(), table["ratio"].to_numpy())
            table.insert(table.columns.get_loc("verdict") + 1, "direction", directions)
    return fields
