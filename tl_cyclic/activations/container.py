"""A mapping from layers to recorded activations, which registers their provenance."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from uuid import uuid4

import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import HookSite
from tl_cyclic.errors import MissingKeyError
from tl_cyclic.provenance import (
    REGISTRY,
    ActivationLocation,
    ModelFingerprint,
    PromptKeys,
    RegistryEntry,
    RowLoader,
)


class Activations(Mapping[int, Tensor]):
    """The result of `record`, which maps each layer to a float32 tensor on the CPU.

    The prompts are in input order. With one token for each prompt, the shape is `[prompt, width]`.
    With several, it is `[prompt, token, width]`, and shorter prompts are right-padded with NaN.
    A token table gives `[row, width]`, and `edits` add a first axis.

    The keys are 0-based. A negative layer counts from the model's last layer, not from the last
    one that was recorded. A probe that is fitted on these rows stores their provenance.

    Attributes:
        source: The fingerprint of the model and the site.
        token: The token that was read, if one index or name describes it in every prompt.
        prompt_keys: The hashes of the prompts, if the prompts are known.
        model_device: The model's GPU, on which `sweep` runs by default, or None. It is not saved.
    """

    def __init__(
        self,
        source: ModelFingerprint,
        layers: Mapping[int, Tensor],
        token: int | str | None = None,
        prompt_keys: PromptKeys | None = None,
        model_device: str | None = None,
    ) -> None:
        self.model_device = model_device
        self.source = source
        self.token = token
        self.prompt_keys = prompt_keys
        self._layers = layers
        self._registry_id = uuid4()

    def __getitem__(self, layer: int) -> Float[Tensor, "prompt *token width"]:
        return self.register_layer(layer)[0]

    def register_layer(
        self, layer: int
    ) -> tuple[Float[Tensor, "prompt *token width"], RegistryEntry]:
        """Return a layer's rows and their entry in the registry, which this adds or renews."""
        layer = HookSite(layer).resolve_layer(self.source.n_layers).layer
        if layer not in list(self._layers):
            raise MissingKeyError(f"Layer {layer} was not recorded; the layers are {list(self)}.")
        rows = self._layers[layer]
        location = ActivationLocation(self.source, int(layer), self.token)
        if isinstance(self._layers, dict):
            load_rows = _build_weak_loader(rows)
        else:  # a lazy mapping of files, which holds no rows
            load_rows = partial(_reload_layer, self._layers, layer)
        build_entry = partial(RegistryEntry, rows, location, self.prompt_keys)
        key = (self._registry_id, location.layer)
        return rows, REGISTRY.register_activations(key, build_entry, load_rows)

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        shape = next((f", each {list(rows.shape)}" for rows in self._layers.values()), "")
        return f"Activations({self.source.site} of {self.source.model}, layers {list(self)}{shape})"


def _build_weak_loader(rows: Tensor) -> RowLoader:
    """Return a loader that works while any tensor or NumPy array shares the storage of `rows`."""
    storage_reference = weakref.ref(rows.untyped_storage())
    layout = (rows.storage_offset(), rows.shape, rows.stride())
    empty = rows.new_empty(0)

    def load_rows() -> Tensor | None:
        storage = storage_reference()
        return None if storage is None else empty.clone().set_(storage, *layout)

    return load_rows


def _reload_layer(layers: Mapping[int, Tensor], layer: int) -> Tensor | None:
    """Return a layer of a disk recording, or None if its file was deleted or replaced."""
    try:
        return layers[layer]
    except OSError, ValueError:
        return None


def allocate_nan_tensor(*shape: int) -> Float[Tensor, "..."]:
    """Return a float32 CPU tensor of NaN, whatever the default device and dtype."""
    return torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")
