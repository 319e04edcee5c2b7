"""The registry entry of the pairs study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.pairs",
    command_name="pairs",
    functions=["firing_rates"],
    table_names=["units", "categories", "pairs"],
    report_type="PairComparison",
    schemas={
        "PairComparison": TypeSchema(
            "tl_cyclic.studies.pairs:PairComparison",
            [
                "table",
                "counts",
                "categories",
                "margin",
                "fdr",
                "pairs",
                "top_tokens",
                "vocabulary",
                "source",
            ],
        ),
    },
)
