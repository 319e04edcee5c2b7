"""The registry entry of the fourier study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.fourier",
    command_name="fourier",
    functions=["fourier_study"],
    table_names=[
        "prompts",
        "accuracy",
        "spectrum",
        "spectrum_new_offsets",
        "helix",
        "shortlist",
        "period_scan",
        "onsets",
        "steering",
        "steering_cells",
        "transfer",
        "transfer_steering",
        "transfer_removal",
    ],
    report_type="FourierStudy",
    schemas={
        "FourierStudy": TypeSchema(
            "tl_cyclic.studies.fourier:FourierStudy",
            [
                "model_name",
                "accuracy",
                "spectrum",
                "reading_layer",
                "new_offsets",
                "helix",
                "shortlist",
                "period_scan",
                "layer",
                "probe",
                "test",
                "test_activations",
                "steering",
                "transfer",
                "remarks",
            ],
            attributes={"accuracy": "unedited"},
        ),
        "SteeringMatrix": TypeSchema(
            "tl_cyclic.studies.fourier:SteeringMatrix",
            [
                "table",
                "cells",
                "n_prompts",
                "n_left_out",
                "is_held_out",
                "source",
                "variable",
                "operand_cells",
            ],
        ),
        "Transfer": TypeSchema(
            "tl_cyclic.studies.fourier:Transfer",
            ["table", "origin", "layer", "task", "probe", "steering", "removal"],
        ),
    },
)
