"""The registry entry of the walk study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.walk",
    command_name="walk",
    table_names=["walk", "paths", "curves", "placebo", "shuffled_paths", "shapes", "prompts"],
    report_type="Walk",
    schemas={
        "Walk": TypeSchema(
            "tl_cyclic.studies.walk:Walk",
            [
                "paths",
                "isometries",
                "curves",
                "shapes",
                "manifolds",
                "by",
                "task",
                "activations",
                "placebo",
                "shuffled_paths",
                "isolated",
            ],
        ),
        "SteeredText": TypeSchema(
            "tl_cyclic.studies.walk:SteeredText", ["table", "texts", "tokens", "labels", "source"]
        ),
    },
)
