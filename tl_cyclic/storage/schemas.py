"""The schema of every type that files can contain, by saved name.

Saved names are the file format, and never change. Each study declares the schemas of its own
results in its `spec.py`. A new type needs no new format version, but a changed field does.
"""

from functools import cache
from inspect import signature

from sklearn import model_selection

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.schema import FINGERPRINT_SCHEMA, TypeSchema
from tl_cyclic.studies.registry import get_studies

_ESTIMATOR_FIELDS = ["n_features_in_", "feature_names_in_", "provenance_"]
_RIDGE_FIELDS = [
    "alphas",
    "cv",
    "coef_",
    "intercept_",
    "alpha_",
    "readout_names",
    *_ESTIMATOR_FIELDS,
]
_RIDGE_ATTRIBUTES = {"readout_names": "_readout_names"}

SHARED_SCHEMAS = {
    # Edits
    "Ablation": TypeSchema(
        "tl_cyclic.edits:Ablation", ["units", "how", "mean", "provenance"], uses_constructor=True
    ),
    "Add": TypeSchema("tl_cyclic.edits:Add", ["vector", "provenance"], uses_constructor=True),
    "FourierEdit": TypeSchema(
        "tl_cyclic.edits:FourierEdit",
        ["probe", "to", "by", "strength", "method"],
        uses_constructor=True,
    ),
    "Intervention": TypeSchema("tl_cyclic.edits:Intervention", ["parts"]),
    "KeepPeriods": TypeSchema(
        "tl_cyclic.edits:KeepPeriods", ["probe", "periods", "seed"], uses_constructor=True
    ),
    "ManifoldEdit": TypeSchema(
        "tl_cyclic.edits:ManifoldEdit",
        ["manifold", "to", "by", "fraction", "method", "start"],
        attributes={"method": "requested_method"},
        uses_constructor=True,
    ),
    "Placebo": TypeSchema("tl_cyclic.edits:Placebo", ["edit", "seed"], uses_constructor=True),
    "PlacedEdit": TypeSchema("tl_cyclic.edits:BoundEdit", ["edit", "layer", "site", "position"]),
    "Project": TypeSchema(
        "tl_cyclic.edits:Project",
        ["basis", "center", "max_distance", "provenance"],
        uses_constructor=True,
    ),
    "RemovePeriods": TypeSchema(
        "tl_cyclic.edits:RemovePeriods", ["probe", "periods", "seed"], uses_constructor=True
    ),
    "Swap": TypeSchema(
        "tl_cyclic.edits:Swap", ["basis", "sources", "provenance"], uses_constructor=True
    ),
    # Estimators
    "Curve": TypeSchema("tl_cyclic.geometry:Curve", ["points", "closed"]),
    "CurveProbe": TypeSchema(
        "tl_cyclic.geometry:CurveProbe",
        [
            "period",
            "n_knots",
            "knots_",
            "prior_",
            "mean_",
            "axes_",
            "curve_",
            "filters_",
            "whitened_curve_",
            "reliabilities_",
            "n_reliable_dimensions_",
            "smoothing_",
            "shrinkage_",
            "linear_score_",
            "set_aside_",
            "fingerprints_",
            *_ESTIMATOR_FIELDS,
        ],
    ),
    "CyclicManifold": TypeSchema(
        "tl_cyclic.geometry:CyclicManifold",
        [
            "period",
            "labels",
            "n_components",
            "closed",
            "classes_",
            "centroids_",
            "mean_",
            "axes_",
            "filters_",
            "curve_",
            "harmonics_",
            "components_",
            "set_aside_",
            "fingerprints_",
            *_ESTIMATOR_FIELDS,
        ],
    ),
    "Fingerprints": TypeSchema("tl_cyclic.preprocessing:RowSketch", ["directions", "points"]),
    "FourierProbe": TypeSchema(
        "tl_cyclic.probes:FourierProbe",
        [
            "periods",
            "features_",
            "patterns_",
            "mean_",
            "values_",
            "is_readable_",
            "set_aside_",
            "fingerprints_",
            *_RIDGE_FIELDS,
        ],
        attributes=_RIDGE_ATTRIBUTES,
    ),
    "PhaseFeatures": TypeSchema(
        "tl_cyclic.probes:PhaseFeatures", ["periods", "varies", "variance"]
    ),
    "RidgeProbe": TypeSchema(
        "tl_cyclic.probes:RidgeProbe", _RIDGE_FIELDS, attributes=_RIDGE_ATTRIBUTES
    ),
    # Activations and their provenance
    "Activations": TypeSchema(
        "tl_cyclic.activations:Activations",
        ["source", "layers", "token", "prompt_keys"],
        attributes={"layers": "_layers"},
        uses_constructor=True,
    ),
    "Place": TypeSchema("tl_cyclic.provenance:ActivationLocation", ["source", "layer", "token"]),
    "Provenance": TypeSchema(
        "tl_cyclic.provenance:Provenance",
        ["places", "prompts", "is_rescaled", "reach"],
        attributes={"places": "locations", "reach": "max_row_norm"},
    ),
    "Source": FINGERPRINT_SCHEMA,
    # Tasks
    "Cycle": TypeSchema("tl_cyclic.tasks:Cycle", ["labels", "origin", "wraps", "aliases"]),
    "Corpus": TypeSchema(
        "tl_cyclic.tasks:Corpus",
        ["names", "token_ids", "lengths", "bos_count", "window", "overlap", "vocabulary_hash"],
    ),
    "TokenTable": TypeSchema("tl_cyclic.tasks:TokenTable", ["table", "corpus"]),
    "MinimalPairs": TypeSchema("tl_cyclic.tasks:MinimalPairs", ["table"]),
    "Task": TypeSchema("tl_cyclic.tasks:Task", ["table", "cycle", "labels", "open_spaces"]),
    # Results that several studies use
    "Accuracy": TypeSchema("tl_cyclic.studies.scoring:Accuracy", ["table", "task", "source"]),
    "Attribution": TypeSchema(
        "tl_cyclic.studies.attribution:Attribution",
        [
            "table",
            "parts",
            "whole",
            "layer",
            "site",
            "position",
            "task",
            "profiles",
            "effects",
            "tokens",
            "source",
        ],
    ),
    "Comparison": TypeSchema(
        "tl_cyclic.stats:Comparison", ["table", "counts", "categories", "margin", "fdr"]
    ),
    "Counts": TypeSchema("tl_cyclic.stats:Counts", ["firings", "tokens"]),
    "CrossPatch": TypeSchema(
        "tl_cyclic.studies.subspaces.cross_patch:CrossPatch", ["table", "n_pairs", "source"]
    ),
    "CrossTalk": TypeSchema(
        "tl_cyclic.studies.cross_talk:CrossTalk",
        ["table", "trials", "geometry", "layer", "method", "min_accuracy", "max_change", "source"],
    ),
    "CycleComparison": TypeSchema(
        "tl_cyclic.geometry:CycleComparison", ["table", "angles", "set_aside"]
    ),
    "FoundOrder": TypeSchema(
        "tl_cyclic.geometry:FoundOrder",
        ["table", "layers", "layer", "reason", "manifold", "set_aside"],
    ),
    "Helix": TypeSchema("tl_cyclic.spectral:Helix", ["table", "set_aside"]),
    "LayerScan": TypeSchema("tl_cyclic.studies.subspaces:LayerScan", ["table"]),
    "ManifoldComparison": TypeSchema(
        "tl_cyclic.geometry:ManifoldComparison",
        ["table", "harmonics", "alignment_rank", "labels", "points", "alpha"],
    ),
    "PowerSpectrum": TypeSchema(
        "tl_cyclic.spectral.power:PowerSpectrum",
        ["table", "shares", "periods", "cycle", "unit_squares", "set_aside"],
    ),
    "Spectrum": TypeSchema(
        "tl_cyclic.spectral:Spectrum", ["table", "cycle", "curves", "remarks", "set_aside"]
    ),
    "Subspace": TypeSchema(
        "tl_cyclic.studies.subspaces:Subspace",
        [
            "basis",
            "layer",
            "position",
            "variable",
            "table",
            "train",
            "test",
            "activations",
            "source",
            "site",
        ],
    ),
}

# The values of a probe's `cv`. Their fields are their constructors' parameters.
SPLITTER_SCHEMAS = {
    name: TypeSchema(
        f"sklearn.model_selection:{name}",
        list(signature(getattr(model_selection, name)).parameters),
        uses_constructor=True,
    )
    for name in (
        "GroupKFold",
        "GroupShuffleSplit",
        "KFold",
        "LeaveOneGroupOut",
        "LeaveOneOut",
        "PredefinedSplit",
        "ShuffleSplit",
        "StratifiedGroupKFold",
        "StratifiedKFold",
        "TimeSeriesSplit",
    )
}

TYPE_REGISTRY = (
    SHARED_SCHEMAS
    | SPLITTER_SCHEMAS
    | {name: schema for study in get_studies().values() for name, schema in study.schemas.items()}
)


class UnknownTypeError(InvalidValueError):
    """A file contains a type that has no schema."""


def get_schema(saved_name: str) -> TypeSchema:
    """Return the schema of the type that files call `saved_name`."""
    if saved_name not in TYPE_REGISTRY:
        raise UnknownTypeError(
            f"The file contains the type {saved_name!r}, which this version of tl_cyclic does "
            "not define. Upgrade tl_cyclic to read it."
        )
    return TYPE_REGISTRY[saved_name]


@cache
def find_saved_name(value_type: type) -> str | None:
    """Return the name that files use for `value_type`, or None if it has no schema."""
    names = (name for name, schema in TYPE_REGISTRY.items() if schema.is_schema_of(value_type))
    return next(names, None)
