"""The provenance methods that probes and manifolds share."""

from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from tl_cyclic.errors import InvalidTypeError, InvalidValueError, ProvenanceError
from tl_cyclic.preprocessing import as_layer_mapping, is_activation_cache, validate_prediction_data
lazy from tl_cyclic import edits, models

from .location import LAST_TOKEN, ActivationLocation
from .provenance import Provenance

_MAX_LISTED_LOCATIONS = 3


class ProvenanceMixin:
    """A mixin for estimators that reject activations recorded at another location.

    The repr of a fitted estimator ends with its locations, if they are known.
    """

    provenance_: Provenance
    n_features_in_: int

    def anywhere(self) -> Self:
        """Return a copy that accepts activations of any model, layer, site and token.

        The copy keeps the hashes of its training prompts, so a study still excludes them.
        """
        check_is_fitted(self, "provenance_")
        return self._replace_provenance(locations=(), is_rescaled=False, max_row_norm=None)

    def with_provenance(
        self,
        model: Any,
        layer: int,
        *,
        site: edits.Site = "resid_post",
        position: int | str = LAST_TOKEN,
        has_bos: bool | None = None,
    ) -> Self:
        """Return a copy that is restricted to the stated location of its training rows.

        Use it for arrays that did not come from `record`. It does not identify the training
        prompts. A location that contradicts a known one raises `ProvenanceError`.

        Args:
            model: The TransformerLens model that produced the rows. Only a fingerprint is stored.
            layer: The layer of the rows. A negative index counts from the end.
            site: The site of the rows, as in `Intervention`.
            position: -1 for each prompt's last token, the index or slot name of a token that is
                not the last, or "all" to accept every token.
            has_bos: Whether the prompts began with BOS. None accepts both.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(20, 768))
            >>> probe = tc.RidgeProbe().fit(X, np.arange(20)).with_provenance(model, -1)
            >>> probe.provenance_.locations[0].layer
            11
        """
        check_is_fitted(self, "provenance_")
        if not isinstance(position, Integral | str):
            raise InvalidTypeError(
                f"`position` must be one token index, a slot name or 'all', not {position!r:.60}."
            )
        if has_bos not in (None, True, False):
            raise InvalidTypeError(f"`has_bos` must be a bool or None, not {has_bos!r:.60}.")
        models.check_model(model)
        (layer,) = models.get_hook_names(model, [layer], site)  # validates the layer and the site
        name = f"This {type(self).__name__}"
        width = models.get_site_width(model, layer, site)
        if width != self.n_features_in_:
            raise ProvenanceError(
                f"{name} was fitted on activations of width {self.n_features_in_}, but "
                f"site={site!r} has width {width} at layer {layer}."
            )
        source = models.get_model_fingerprint(
            model, site, None if has_bos is None else bool(has_bos)
        )
        token = position if isinstance(position, str) else int(position)
        location = ActivationLocation(source, layer, None if token == "all" else token)
        self.provenance_.check([location], name)
        return self._replace_provenance(locations=(location,))

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        text = super().__repr__(N_CHAR_MAX)  # type: ignore[call-arg]
        locations = getattr(self, "provenance_", Provenance()).locations
        descriptions = list(dict.fromkeys(location.describe() for location in locations))
        if not descriptions:
            return text
        listing = "; ".join(descriptions[:_MAX_LISTED_LOCATIONS])
        if len(descriptions) > _MAX_LISTED_LOCATIONS:
            listing += f"; and {len(descriptions) - _MAX_LISTED_LOCATIONS} more"
        return f"{text} <fitted on {listing}>"

    def _replace_provenance(self, **changes: Any) -> Self:
        estimator = copy(self)
        estimator.provenance_ = replace(self.provenance_, **changes)
        return estimator

    def _validate_input(self, X: ArrayLike) -> Float[np.ndarray, "row width"]:
        """Convert `X` to a NumPy array, and check its shape, values and provenance."""
        check_is_fitted(self, "provenance_")
        if is_activation_cache(X):
            X = self._select_from_cache(X)
        rows = validate_prediction_data(self, X)
        self.provenance_.check_rows(rows, f"This {type(self).__name__}")
        return rows

    def _select_from_cache(self, cache: Any) -> Any:
        """Return the rows of an `ActivationCache` at the estimator's first location."""
        location = next(iter(self.provenance_.locations), None)
        if not location or location.layer is None or not isinstance(location.token, int):
            raise InvalidValueError(
                f"`X` is an ActivationCache, but this {type(self).__name__} does not know the "
                "layer and token of its training rows. Pass `tc.from_cache(cache)[layer]`, or "
                "state them with `with_provenance`."
            )
        site = location.source.site or "resid_post"
        layers = as_layer_mapping(cache, layers=location.layer, site=site, position=location.token)
        return layers[location.layer]
