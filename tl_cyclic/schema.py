"""The mapping between a class and the names that files use for its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class TypeSchema:
    """The saved fields of a class.

    Files contain only the saved names. After renaming a class, an attribute or a constructor
    keyword, update `class_path`, `attributes` or `keywords`, and files are unchanged.

    Attributes:
        class_path: The class as "module:name". The module defines it, or is a package that
            contains and exports it. It is imported on first use.
        fields: The saved names, in file order.
        attributes: The attribute of each saved name, where the two differ.
        keywords: The constructor keyword of each saved name, where the two differ.
        uses_constructor: Whether loading calls the constructor, which derives the other
            attributes. Otherwise the attributes are set directly.
    """

    class_path: str
    fields: Sequence[str]
    attributes: Mapping[str, str] = field(default_factory=dict)
    keywords: Mapping[str, str] = field(default_factory=dict)
    uses_constructor: bool = False

    def load_class(self) -> type:
        """Import and return the class."""
        return resolve_name(self.class_path)

    def is_schema_of(self, value_type: type) -> bool:
        """Return whether `value_type` is exactly the class, without importing another package."""
        module_name = self.class_path.partition(":")[0]
        is_in_module = f"{value_type.__module__}.".startswith(f"{module_name}.")
        return is_in_module and self.load_class() is value_type

    def get_fields(self, value: object) -> dict[str, Any]:
        """Return the fields of `value` by saved name. An unfitted estimator lacks some."""
        attributes = {name: self.attributes.get(name, name) for name in self.fields}
        return {
            name: getattr(value, attribute)
            for name, attribute in attributes.items()
            if hasattr(value, attribute)
        }

    def build_object(self, saved_fields: Mapping[str, Any]) -> Any:
        """Build an instance from `saved_fields`, ignoring names that are not in `fields`."""
        renames = self.keywords if self.uses_constructor else self.attributes
        state = {
            renames.get(name, name): saved_fields[name]
            for name in self.fields
            if name in saved_fields
        }
        if self.uses_constructor:
            return self.load_class()(**state)
        value: Any = object.__new__(self.load_class())
        vars(value).update(state)
        return value


# File headers contain a fingerprint too, outside the object tree.
FINGERPRINT_SCHEMA = TypeSchema(
    "tl_cyclic.provenance:ModelFingerprint",
    [
        "model",
        "n_layers",
        "d_model",
        "centred",
        "folded",
        "fingerprint",
        "adds_bos",
        "site",
        "bos",
        "weights",
    ],
    uses_constructor=True,
)
