"""The registry entry of the published study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.published",
    command_name="published",
    functions=["published_study"],
    table_names=[
        "figures",
        "spectra",
        "steering",
        "reuse",
        "layers",
        "scan",
        "onsets",
        "transfer",
        "transfer_steering",
        "transfer_removal",
    ],
    report_type="PublishedStudy",
    schemas={
        "PublishedStudy": TypeSchema(
            "tl_cyclic.studies.published:PublishedStudy",
            ["model_name", "layer", "table", "accuracies", "spectra", "steering", "reuse"],
        ),
        "FeatureReuse": TypeSchema(
            "tl_cyclic.studies.published:FeatureReuse",
            [
                "model_name",
                "layer",
                "spectrum",
                "accuracies",
                "layer_scores",
                "scan",
                "period_scan",
                "transfers",
            ],
        ),
    },
)
