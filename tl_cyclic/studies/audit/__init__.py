"""Audit a cyclic manifold with six questions, each of which has a control."""

lazy from .config import QUESTIONS, AuditConfig
lazy from .context import AuditContext
lazy from .continuity import SensitivityScan, build_scan
lazy from .result import Audit
lazy from .study import audit_manifold
