"""The registry entry of the modular study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.modular",
    command_name="modular",
    functions=["modular_study", "train_toy"],
    table_names=["harmonics", "measures", "neurons", "progress", "steering"],
    report_type="ModularStudy",
    schemas={
        "ModularStudy": TypeSchema(
            "tl_cyclic.studies.modular:ModularStudy",
            [
                "table",
                "frequencies",
                "measures",
                "neurons",
                "steering",
                "progress",
                "modulus",
                "n_pairs",
                "n_trained",
                "source",
            ],
        ),
    },
)
