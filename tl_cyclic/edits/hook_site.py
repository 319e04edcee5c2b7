"""The layer, site and token position at which an activation is read or edited."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np
from jaxtyping import Int

from tl_cyclic.tasks import TokenTable

from .spaces import Site

Position = int | Sequence[int] | str | TokenTable


@dataclass(frozen=True)
class HookSite:
    """The location of an activation in a model and in its prompts.

    Attributes:
        layer: The block index. A negative index counts from the last block.
        site: A site name, the name of a hook, or a `FeatureSpace`.
        position: A token index, one index for each prompt, "all", a template slot, or a table.
    """

    layer: int
    site: Site = "resid_post"
    position: Position = -1

    def resolve_layer(self, layer_count: int) -> Self:
        """Return this site with a 0-based layer. An invalid layer is returned unchanged."""
        if isinstance(self.layer, Integral) and -layer_count <= self.layer < 0:
            return replace(self, layer=int(self.layer) + layer_count)
        return self

    def select_prompts(self, indices: Int[np.ndarray, " row"]) -> Self:
        """Return this site for the prompts at `indices`, if it has a position for each prompt."""
        if np.ndim(self.position) == 0:
            return self
        return replace(self, position=np.asarray(self.position)[indices].tolist())
