"""The provenance of an estimator's training rows, and the checks against it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt64

from tl_cyclic.errors import ProvenanceError
from tl_cyclic.preprocessing import Array, RowSketch
from tl_cyclic.sites import SITES, parse_head_indices

from .location import ActivationLocation
from .registry import REGISTRY, Match
from .scaling import detect_scaling

_ANYWHERE_HINT = "To skip this check, call `.anywhere()` on the probe or manifold."
_PIPELINE_HINT = (
    "An edit applies to the model's raw activations: fit on those, or pass the whole pipeline, "
    f"including its scaler. {_ANYWHERE_HINT}"
)


@dataclass(frozen=True, eq=False)
class Provenance:
    """The origin of an estimator's training rows. The defaults mean that it is unknown.

    Attributes:
        locations: The locations of the rows. The estimator accepts any of them.
        prompts: The hashes of the prompts that produced the rows, or None if any is unknown.
        is_rescaled: True if each column has unit scale, which raw activations never have.
        max_row_norm: The largest row norm if the rows were centered or normalized, or else None.
    """

    locations: tuple[ActivationLocation, ...] = ()
    prompts: UInt64[np.ndarray, " key"] | None = None
    is_rescaled: bool = False
    max_row_norm: float | None = None

    @classmethod
    def from_activations(cls, X: Float[Array, "row width"]) -> Provenance:
        """Look up the rows of `X` in the registry, or else detect how they were scaled."""
        matches = REGISTRY.find_matches(X)
        if matches:
            return cls._from_matches(matches)
        is_rescaled, max_row_norm = detect_scaling(X)
        return cls(is_rescaled=is_rescaled, max_row_norm=max_row_norm)

    @classmethod
    def from_projections(cls, sketch: RowSketch) -> Provenance:
        """Look up rows of which only the projections in `sketch` are known."""
        matches = REGISTRY.find_projected_matches(sketch)
        return cls._from_matches(matches) if matches else cls()

    @classmethod
    def _from_matches(cls, matches: list[Match]) -> Provenance:
        """Combine registry matches. The prompts are known only if every row's prompt is."""
        locations = tuple(dict.fromkeys(match.location for match in matches))
        # Prompts with a common prefix have equal rows at an early token, in any recording.
        matches = [match for match in matches if match.is_whole_entry] or matches
        row_masks = [match.row_mask for match in matches if match.prompts is not None]
        if not row_masks or not np.any(row_masks, axis=0).all():
            return cls(locations)
        keys = [match.prompts.ravel() for match in matches if match.prompts is not None]
        return cls(locations, np.unique(np.concatenate(keys)))

    def infer_layer_and_site[Site](self, site: Site | None) -> tuple[int, Site | str] | None:
        """Return the only known layer, with `site` or else the only known site, or None."""
        candidates = {
            (location.layer, location.source.site if site is None else site)
            for location in self.locations
        }
        if len(candidates) != 1:
            return None
        ((layer, fitted_site),) = candidates
        if layer is None or fitted_site is None:
            return None
        # A feature space cannot be rebuilt from the name that a provenance stores.
        is_usable = site is not None or fitted_site in SITES or parse_head_indices(fitted_site)
        return (layer, fitted_site) if is_usable else None

    def check(self, locations: Iterable[ActivationLocation], subject: str) -> None:
        """Raise `ProvenanceError` if none of `locations` matches a training location.

        Args:
            subject: The name of the fitted object, which begins the error message.
        """
        differences = [
            training_location.describe_differences(location)
            for location in locations
            for training_location in self.locations
        ]
        if differences and all(differences):
            closest = min(differences, key=len)
            raise ProvenanceError(
                f"{subject} was fitted on activations of {' and of '.join(closest)}. Use it at "
                f"its training location. {_ANYWHERE_HINT}"
            )

    def check_rows(self, X: Float[Array, "row width"], subject: str) -> None:
        """Raise `ProvenanceError` if any row of `X` was recorded, and only at other locations."""
        if not self.locations:
            return
        is_accepted = np.zeros(len(X), dtype=bool)
        mismatches = []
        for location, row_mask in REGISTRY.find_locations(X):
            if all(training.describe_differences(location) for training in self.locations):
                mismatches.append((location, row_mask))
            else:
                is_accepted |= row_mask
        rejected = [location for location, mask in mismatches if (mask & ~is_accepted).any()]
        self.check(rejected, subject)

    def check_in_model(self, location: ActivationLocation, subject: str) -> None:
        """Raise `ProvenanceError` unless the training rows match raw activations at `location`."""
        if self.is_rescaled:
            raise ProvenanceError(f"{subject} was fitted on rescaled activations. {_PIPELINE_HINT}")
        self.check([location], subject)

    def check_row_norms(self, rows: Float[Array, "row width"], subject: str) -> None:
        """Raise `ProvenanceError` if the norm of each of `rows` exceeds `max_row_norm`."""
        if self.max_row_norm is None:
            return
        min_squared_norm = float((rows.float() ** 2).sum(-1).min())
        if min_squared_norm > self.max_row_norm**2:
            raise ProvenanceError(
                f"{subject} was fitted on centered or normalized activations of norm at most "
                f"{self.max_row_norm:.3g}, but the model's have norm at least "
                f"{min_squared_norm**0.5:.3g}. {_PIPELINE_HINT}"
            )
