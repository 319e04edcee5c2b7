"""The registry entry of the audit study."""

from tl_cyclic.schema import TypeSchema
from tl_cyclic.studies.registry import StudySpec

STUDY = StudySpec(
    package="tl_cyclic.studies.audit",
    command_name="audit",
    functions=["audit_manifold", "AuditConfig"],
    table_names=["controls", "gains", "mentions", "harmonics", "prompts"],
    report_type="Audit",
    schemas={
        "Audit": TypeSchema(
            "tl_cyclic.studies.audit:Audit",
            ["table", "controls", "gains", "mentions", "harmonics", "manifold", "task", "source"],
        ),
    },
)
