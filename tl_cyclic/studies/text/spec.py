"""The registry entry of the text study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.text",
    command_name="text",
    functions=["text_study", "accumulate_sums", "score_ridge", "TextConfig"],
    table_names=["layers", "scores", "losses", "predictions"],
    report_type="TextStudy",
    schemas={
        "TextStudy": TypeSchema(
            "tl_cyclic.studies.text:TextStudy",
            [
                "table",
                "label",
                "layer",
                "scores",
                "curve",
                "predictions",
                "edit",
                "losses",
                "queries",
                "counts",
                "thresholds",
                "source",
            ],
        ),
    },
)
