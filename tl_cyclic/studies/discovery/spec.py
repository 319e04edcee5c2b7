"""The registry entry of the discovery study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.discovery",
    command_name="discover",
    functions=["discover"],
    table_names=["lists", "orders", "layers"],
    report_type="Discovery",
    schemas={
        "Discovery": TypeSchema(
            "tl_cyclic.studies.discovery:Discovery", ["table", "orders", "contexts", "source"]
        ),
    },
)
