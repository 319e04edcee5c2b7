"""Feature spaces: dictionaries that can be passed as a `site`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.sites import SiteName, get_hook_layer, get_hook_site_name, parse_head_indices

FeatureRows = Float[Tensor, "row feature"]
ActivationMatrix = Float[Tensor, "row width"]

_CHECK_ROW_COUNT = 16
_CHECK_SCALES = (0.01, 0.5, 2.0, 10.0)  # of the replaced rows, relative to the original rows
_CHECK_TOLERANCE = 1e-3  # relative to a row's largest feature


class WeightProcessing(NamedTuple):
    """The weight processing options of TransformerLens that change a model's activations."""

    centred: bool = False  # center_writing_weights, which only LayerNorm models take
    folded: bool = False  # fold_ln


class FeatureSpace(ABC):
    """The base class for features that are encoded from one site and decoded into another.

    Pass one as a `site` to record or edit its features. Only the decoded change is added, so the
    model keeps the reconstruction error of the features. A subclass sets the first four attributes,
    and defines `encode` and `decode`. `encode` must treat each row independently, which is checked
    on first use.

    Attributes:
        layer: The layer that the features read.
        reads, writes: The names of the input and output sites, such as "resid_post".
        width: The width of the input activations.
        n_written: The number of layers that the features write to, from `layer` up. If there are
            several, they must end at the model's last layer.
        processing: The weight processing of the model that the features were trained on.
        skips_first: Whether the features are zero at a sequence's first token.

    Example:
        >>> class FirstTen(tc.edits.FeatureSpace):
        ...     layer = 0
        ...     reads = writes = "resid_post"
        ...     width = 768
        ...     def encode(self, rows):
        ...         return rows[:, :10]
        ...     def decode(self, change, rows):
        ...         return torch.nn.functional.pad(change, (0, 758))[None]
        >>> tc.record(model, ["On Monday"], 0, site=FirstTen())[0].shape
        torch.Size([1, 10])
    """

    layer: int
    reads: str
    writes: str
    width: int
    n_written = 1
    processing = WeightProcessing()
    skips_first = False
    _is_checked = False

    @abstractmethod
    def encode(self, rows: ActivationMatrix) -> FeatureRows:
        """Return the features of each row of activations."""

    @abstractmethod
    def decode(
        self, change: FeatureRows, rows: ActivationMatrix
    ) -> Float[Tensor, "written row width"]:
        """Return what a `change` in the features of `rows` adds at each layer that is written."""

    def features(self, rows: ActivationMatrix, is_first: Bool[np.ndarray, " row"]) -> FeatureRows:
        """Encode `rows`. With `skips_first`, zero the features where `is_first` is true."""
        if not self._is_checked:
            if not is_row_wise(self, rows):
                raise InvalidValueError(
                    f"`encode` of {self!r} is not row-wise: a row's features change with the other "
                    "rows of the batch. Replace any batch statistic or batch top-k with a fixed "
                    "value or threshold, and call `eval()` on any module that it uses."
                )
            vars(self)["_is_checked"] = True  # a subclass may be a frozen dataclass
        features = self.encode(rows)
        if not (self.skips_first and is_first.any()):
            return features
        return features.masked_fill(torch.tensor(is_first[:, None], device=features.device), 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.reads} of layer {self.layer})"


@torch.no_grad()
def is_row_wise(space: FeatureSpace, reference: Tensor) -> bool:
    """Return whether the features of random rows stay the same when the other rows are replaced.

    Every batch has the same shape, and the dtype and device of `reference`. So rounding is the same
    in each, and cannot move a feature across a threshold.
    """
    generator = np.random.default_rng(0)
    row_scales = np.geomspace(1, 100, _CHECK_ROW_COUNT)[:, None]
    batches = row_scales * generator.standard_normal(
        (1 + len(_CHECK_SCALES), _CHECK_ROW_COUNT, space.width)
    )
    batches[1:] *= np.reshape(_CHECK_SCALES, (-1, 1, 1))
    batches[1:, 1::2] = batches[0, 1::2]
    expected, *others = (
        space.encode(batch)[1::2].nan_to_num() for batch in reference.new_tensor(batches)
    )
    tolerance = _CHECK_TOLERANCE * expected.abs().amax(dim=1, keepdim=True)
    return all(bool(((other - expected).abs() <= tolerance).all()) for other in others)


Site = SiteName | str | FeatureSpace


def get_input_site(site: Site) -> str:
    """Return the canonical name of the site that is read. A subset of heads reads "heads"."""
    name = site.reads if isinstance(site, FeatureSpace) else site
    if not isinstance(name, str):
        raise InvalidValueError(f"`site` must be a name or a FeatureSpace, not {site!r:.60}.")
    return "heads" if parse_head_indices(name) else get_hook_site_name(name)


def normalize_site(site: Site) -> str:
    """Return the canonical name of `site`, which is equal for all of its aliases."""
    return get_hook_site_name(site) if isinstance(site, str) else str(site)


def get_site_layer(site: Site) -> int | None:
    """Return the layer of a site that exists at one layer only, or else None."""
    return site.layer if isinstance(site, FeatureSpace) else get_hook_layer(site)
