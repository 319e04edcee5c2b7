"""Replicate the published protocols for probing and steering sums."""

lazy from .reference import REFERENCE_LAYER, REFERENCE_MODEL
lazy from .reuse_result import FeatureReuse
lazy from .study import PublishedStudy, published_study
