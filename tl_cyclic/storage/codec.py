"""Convert objects to and from a JSON tree and named arrays.

Each node that is not plain JSON is `{tag: contents}`. Only types with a schema are ever built.
"""

import sys
from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np
lazy import torch

from tl_cyclic.errors import InvalidTypeError
from tl_cyclic.preprocessing import to_numpy
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result, create_unknown_settings
from tl_cyclic.settings import describe_fingerprint

from .migrations import migrate_fields
from .schemas import SPLITTER_SCHEMAS, find_saved_name, get_schema
from .table_codec import CONSTRUCTORS, split_value


class Encoder:
    """The state of one conversion to a JSON tree.

    Attributes:
        arrays: The arrays encountered so far, by their names in the tree.
        objects: The objects encountered so far, in order. A repeated one is encoded as its index.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.objects: list[object] = []
        self._object_indices: dict[int, int] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Return the node of `value`. `path` is its dotted location, which names its arrays."""
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":
            value = value.item()
        if isinstance(value, float):
            return value if isfinite(value) else {"float": str(value)}
        if value is None or isinstance(value, bool | int | str):
            return value
        value_type: type = type(value)
        saved_name = find_saved_name(value_type)
        if saved_name:
            return self._encode_object(value, saved_name, path)
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(key, path), self.encode(item, f"{path}.{key}")]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if "torch" in sys.modules and isinstance(value, torch.Tensor):
            return {"tensor": self._add_array(to_numpy(value), path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._add_array(value, path)}
        tagged_parts = split_value(value)
        if tagged_parts:
            tag, parts = tagged_parts
            return {tag: self.encode(parts, path)}
        raise InvalidTypeError(_describe_unsupported_type(value_type, path))

    def _encode_object(self, value: object, saved_name: str, path: str) -> dict[str, Any]:
        if id(value) in self._object_indices:
            return {"again": self._object_indices[id(value)]}
        self._object_indices[id(value)] = len(self.objects)
        self.objects.append(value)
        fields = get_schema(saved_name).get_fields(value)
        if isinstance(value, Result):
            fields["settings"] = value.settings
        nodes = {name: self.encode(field, f"{path}.{name}") for name, field in fields.items()}
        return {"object": [saved_name, nodes]}

    def _add_array(self, array: np.ndarray, path: str) -> str:
        """Store `array`, and return its unique name."""
        name = path if path not in self.arrays else f"{path}#{len(self.arrays)}"
        self.arrays[name] = np.asarray(array, order="C")
        return name


def _describe_unsupported_type(value_type: type, path: str) -> str:
    """Return the error message for a value at `path` that has no encoding."""
    type_name = value_type.__name__
    subject = f"this {type_name}" if path == type_name else f"{path}, which is a {type_name}"
    problem = f"Cannot save {subject}: a file contains no code, so `load` could not rebuild"
    for base in value_type.__mro__:
        if find_saved_name(base) not in (None, *SPLITTER_SCHEMAS):
            return f"{problem} a subclass of {base.__name__}. Save a plain {base.__name__} instead."
    return (
        f"{problem} it. You can save tl_cyclic's probes, manifolds, activations, tasks, results "
        "and edits, and lists or dicts of them, but not functions, feature spaces or other classes."
    )


class Decoder:
    """The state of one conversion from a JSON tree.

    Attributes:
        objects: The objects decoded so far, in the order of `Encoder.objects`.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], format_version: int) -> None:
        self.objects: list[object] = []
        self._arrays = arrays
        self._format_version = format_version

    def decode(self, node: Any) -> Any:
        """Return the value that `node` encodes."""
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"float": text}:
                return float(text)
            case {"range": bounds}:
                return range(*bounds)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"array": name}:
                return self._arrays[name]
            case {"tensor": name}:
                return torch.from_numpy(self._arrays[name])
            case {"texts": [items, dtype_kind]}:  # format versions 1 and 2
                return np.array(self.decode(items), dtype=str if dtype_kind == "U" else object)
            case {"object": [saved_name, nodes]}:
                return self._decode_object(saved_name, nodes)
            case {"again": index}:
                return self.objects[index]
            case dict():
                ((tag, parts),) = node.items()
                return CONSTRUCTORS[tag](*self.decode(parts))
        return node

    def _decode_object(self, saved_name: str, nodes: dict[str, Any]) -> object:
        schema = get_schema(saved_name)
        index = len(self.objects)
        self.objects.append(None)  # The encoder indexes an object before its fields.
        fields = {name: self.decode(node) for name, node in nodes.items()}
        value = schema.build_object(migrate_fields(saved_name, fields, self._format_version))
        if isinstance(value, Result):
            vars(value)["settings"] = fields.get("settings") or self._infer_settings(value)
        self.objects[index] = value
        return value

    def _infer_settings(self, result: Result) -> dict[str, Any]:
        """Return the settings of a result in a format before 5, which stored at most its model."""
        settings = create_unknown_settings() | {"format_version": self._format_version}
        source = getattr(result, "source", None)
        if isinstance(source, ModelFingerprint):
            settings["model"] = describe_fingerprint(source)
        return settings
