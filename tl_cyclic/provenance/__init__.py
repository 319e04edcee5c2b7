"""Provenance: the model, location and prompts of the activations that an object was fitted on."""

from .documents import find_document_groups, group_by_document
from .location import EARLIER_TOKEN, LAST_TOKEN, ActivationLocation, ModelFingerprint, WeightSample
from .mixin import ProvenanceMixin
from .provenance import Provenance
from .registry import (
    DOCUMENT_BLOCK_COUNT,
    FORMAT_2_KEY,
    PromptKeys,
    REGISTRY,
    RegistryEntry,
    RowLoader,
    hash_rows,
    mark_format_2_keys,
)
