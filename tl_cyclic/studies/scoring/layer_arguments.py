"""The rules for the `layer` and `layers` arguments of the public functions."""

from tl_cyclic.edits import Site
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import ModelFingerprint, Provenance


def infer_layer(provenance: Provenance, site: Site) -> int:
    """Return the layer that an estimator was fitted at, for a call that omits `layer`.

    The same rows can have several locations, because one block's output is the next block's input.
    Locations at `site` take precedence.
    """
    site_matches = [location for location in provenance.locations if location.source.site == site]
    locations = site_matches or provenance.locations
    layers = sorted({location.layer for location in locations if location.layer is not None})
    if len(layers) != 1:
        raise InvalidValueError(
            "`layer` is required unless the probe or manifold was fitted on activations recorded "
            f"at exactly one layer; got layer=None, and its provenance lists layers {layers}."
        )
    return layers[0]


def infer_site(provenance: Provenance, site: Site | None) -> Site:
    """Return `site`, or else the only site that an estimator was fitted at, or "resid_post"."""
    if site is not None:
        return site
    inferred = provenance.infer_layer_and_site(None)
    return inferred[1] if inferred else "resid_post"


def resolve_result_layer(layer: int | None, source: ModelFingerprint) -> int | None:
    """Convert a negative `layer` to a 0-based index in the model that `source` describes."""
    if layer is not None and -source.n_layers <= layer < 0:
        return layer + source.n_layers
    return layer
