"""Encode texts as activations, as a step of a scikit-learn pipeline."""

from copy import copy
from typing import Any, Self
from uuid import uuid4

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from tl_cyclic.edits import Site, normalize_site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import (
    Model,
    get_hook_name,
    get_model_fingerprint,
    get_site_width,
    resolve_layers,
)
from tl_cyclic.provenance import REGISTRY, ActivationLocation, RegistryEntry
from tl_cyclic.tokenization import describe_position

from .encoder_cache import find_parameters, get_cache_key
from .recording import record


class ResidualEncoder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that turns each text into its activation at one token.

    It learns nothing, and its clones share the model. `Pipeline(memory=...)` caches its output
    under a hash of the model's weights and edits, and does not store the model.

    Args:
        model: A TransformerLens model.
        layer, site: The hook site, as in `Intervention`. A negative layer counts from the end.
        position: The index of the token to read. The default is the last.
        prepend_bos: Whether to prepend BOS, by default as the model does.

    Example:
        >>> tc.ResidualEncoder(model, layer=2).transform(["On Monday", "In early March"]).shape
        (2, 768)
    """

    def __init__(
        self,
        model: Model,
        layer: int,
        *,
        site: Site = "resid_post",
        position: int = -1,
        prepend_bos: bool | None = None,
    ) -> None:
        self.model = model
        self.layer = layer
        self.site = site
        self.position = position
        self.prepend_bos = prepend_bos

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Return the encoder unchanged, because it is stateless. `X` and `y` are ignored."""
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "text width"]:
        """Return the activation of each text in `X`: a list, a Series or a one-column table."""
        return self._record_texts(X)[0]

    def fit_transform(self, X: Any, y: ArrayLike | None = None) -> Float[np.ndarray, "text width"]:
        """Return `transform(X)`, and keep the rows' provenance for any cache. `y` is ignored."""
        rows, entry = self._record_texts(X)
        self._registration = (uuid4(), entry)
        return rows

    def _record_texts(self, X: Any) -> tuple[Float[np.ndarray, "text width"], RegistryEntry]:
        """Return the activations of the texts in `X`, and their registry entry."""
        if not isinstance(self.position, int | np.integer):
            raise InvalidValueError(
                f"`position` must be one token index; got {self.position!r:.60}."
            )
        texts = np.asarray(X)[:, 0] if getattr(X, "shape", ())[1:] == (1,) else X
        activations = record(
            self.model,
            texts,
            self.layer,
            site=self.site,
            position=self.position,
            prepend_bos=self.prepend_bos,
        )
        rows, entry = activations.register_layer(self.layer)
        return rows.numpy(), entry

    def get_location(self) -> ActivationLocation:
        """Return the location of the activations, for the provenance of a pipeline's probe."""
        return ActivationLocation(
            get_model_fingerprint(self.model, self.site),
            self._resolve_layer(),
            describe_position(self.position),
        )

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return a name for each column, such as "resid_post_2_0". The argument is ignored."""
        prefix = normalize_site(self.site) if isinstance(self.site, str) else "feature"
        layer = self._resolve_layer()
        get_hook_name(self.model, layer, self.site)  # raises if the model has no such site
        width = get_site_width(self.model, layer, self.site)
        return np.array([f"{prefix}_{layer}_{column}" for column in range(width)], dtype=object)

    def _resolve_layer(self) -> int:
        (layer,) = resolve_layers(self.model, [self.layer])
        return layer

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the encoder's arguments, without looking inside the model even if `deep`."""
        return super().get_params(deep=False)  # a bridge's own get_params lists its weights

    def __sklearn_clone__(self) -> ResidualEncoder:
        clone = object.__new__(type(self))
        for name, value in vars(self).items():
            if name != "_registration":
                setattr(clone, name, value if name == "model" else copy(value))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        cache_key = get_cache_key(self)
        if cache_key is None:
            return state
        attributes = {name: state[name] for name in state.keys() - self.get_params().keys()}
        return attributes | {"_cache_key": cache_key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_cache_key" in state:
            state |= find_parameters(state.pop("_cache_key"))
        if "_registration" in state:  # so that a probe identifies rows that come from a cache
            key, entry = state["_registration"]
            REGISTRY.register_activations(key, lambda: entry)
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return (
            f"ResidualEncoder({self.model.cfg.model_name}, layer={self.layer}, site={self.site!r})"
        )
