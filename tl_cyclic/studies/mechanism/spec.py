"""The registry entry of the mechanism study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.mechanism",
    command_name="mechanism",
    functions=["mechanism_study"],
    table_names=[
        "layers",
        "subspace",
        "components",
        "effects",
        "tokens",
        "periods",
        "neurons",
        "ablations",
        "curve",
        "overlap",
    ],
    report_type="MechanismStudy",
    schemas={
        "MechanismStudy": TypeSchema(
            "tl_cyclic.studies.mechanism:MechanismStudy",
            [
                "accuracy",
                "scan",
                "subspace",
                "neurons",
                "why_no_neurons",
                "writers",
                "movers",
                "periods",
            ],
        ),
        "NeuronSet": TypeSchema(
            "tl_cyclic.studies.mechanism:NeuronSet",
            [
                "table",
                "ablations",
                "curve",
                "threshold",
                "position",
                "tuning",
                "probe",
                "planes",
                "means",
                "source",
            ],
        ),
    },
)
