"""Signals, which define the units that fire on each token: neurons, features and others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, InitVar, dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Shaped
from torch import Tensor

from tl_cyclic.edits import FeatureSpace, check_width, upcast_to_float32
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import (
    HookTarget,
    Layers,
    Model,
    get_hook_name,
    get_hook_names,
    get_model_fingerprint,
    is_gated,
    merge_layer_arguments,
    resolve_layers,
)
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe
from tl_cyclic.provenance import ActivationLocation, Provenance
from tl_cyclic.sites import SiteName

Firings = Shaped[Tensor, "batch position unit"]  # booleans, or small counts
UnitTableBuilder = Callable[[int], pd.DataFrame]


@dataclass(frozen=True, eq=False)
class Tap:
    """A rule that turns one tensor of the forward pass into firings. A `Signal` is made of taps.

    Attributes:
        hook: The name of a hook, or a pair of a module and the index of the argument to read.
        fire: A function from that tensor to booleans or small counts, `[batch, position, unit]`.
        units: A function from the unit count to a table with the units' names in the column `unit`,
            and any other columns. The firings of taps that share this function are summed.
        is_tokenwise: Whether `fire` treats each token independently, so that texts can be packed
            into one row of a batch. Otherwise each row is one text, padded on the right.

    Example:
        >>> def build_units(unit_count):
        ...     return pd.DataFrame({"unit": [f"dimension {i}" for i in range(unit_count)]})
        >>> tap = tc.lens.Tap("blocks.0.hook_resid_post", lambda h: h > 1, build_units)
        >>> tap.fire(torch.tensor([[[0.0, 2.0]]])).tolist()
        [[[False, True]]]
    """

    hook: HookTarget
    fire: Callable[[Tensor], Firings]
    units: UnitTableBuilder
    is_tokenwise: bool = False


class Signal(ABC):
    """The base class for rules that define which units fire on each token, for `compare_pairs`.

    A subclass defines `taps`. For a single hook, `HookSignal` is simpler.

    Example:
        >>> class FirstAndLastNeurons(tc.lens.Signal):
        ...     def taps(self, model):
        ...         return tc.Neurons(0).taps(model) + tc.Neurons(-1).taps(model)
        >>> len(FirstAndLastNeurons().taps(model))
        2
    """

    @abstractmethod
    def taps(self, model: Model) -> list[Tap]:
        """Return a `Tap` for each tensor of `model` that the signal reads."""


def build_numbered_units(prefix: str, layer: int, unit_count: int) -> pd.DataFrame:
    """Return the table of one layer's units, with names such as "L3N17"."""
    names = [f"L{layer}{prefix}{index}" for index in range(unit_count)]
    return pd.DataFrame({"unit": names, "layer": layer, "number": range(unit_count)})


def build_named_units(names: Iterable[str], unit_count: int) -> pd.DataFrame:
    """Return the table of the units `names`. `Tap.units` passes `unit_count`, which is unused."""
    return pd.DataFrame({"unit": list(names)})


def _apply_threshold(threshold: float, values: Tensor, is_absolute: bool = False) -> Firings:
    if values.sum(dtype=torch.float32).isnan():
        raise InvalidValueError("The activations contain NaN. Check the model's weights and hooks.")
    return (values.abs() if is_absolute else values) > threshold


@dataclass(frozen=True)
class Neurons(Signal):
    """A signal whose units are MLP neurons.

    Args:
        layer: One layer or several, by default all. Negative ones count from the end, and unit
            names are 0-based.
        threshold: The activation above which a neuron fires. In a gated MLP the sign is arbitrary,
            so the absolute value is compared.
        layers: An alternative spelling of `layer`.

    Example:
        >>> pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
        >>> result = tc.compare_pairs(model, pairs, tc.Neurons(layer=0, threshold=1.0))
        >>> result.table["unit"].nunique()
        3072
    """

    layer: Layers = None
    threshold: float = 0.5
    _: KW_ONLY
    layers: InitVar[Layers] = None

    def __post_init__(self, layers: Layers) -> None:
        object.__setattr__(self, "layer", merge_layer_arguments(self.layer, layers))

    def taps(self, model: Model) -> list[Tap]:
        return [
            Tap(
                name,
                partial(_apply_threshold, self.threshold, is_absolute=is_gated(model, layer)),
                partial(build_numbered_units, "N", layer),
                is_tokenwise=True,
            )
            for layer, name in get_hook_names(model, self.layer, "neurons").items()
        ]


@dataclass(frozen=True)
class Features(Signal):
    """A signal whose units are the features of a dictionary, such as an SAE.

    Args:
        space: A `Dictionary`, a `CrossLayerTranscoder` or another `FeatureSpace`.
        threshold: The activation above which a feature fires.

    Example:
        >>> from safetensors.torch import save_file
        >>> encoder = {"W_enc_0": torch.eye(32, 768), "b_enc_0": torch.zeros(32)}
        >>> save_file(encoder, "W_enc_0.safetensors")
        >>> tc.lens.Features(tc.edits.CrossLayerTranscoder(".", layer=0)).space.reads
        'resid_mid'
    """

    space: FeatureSpace
    threshold: float = 0.0

    def taps(self, model: Model) -> list[Tap]:
        def fire(activation: Tensor) -> Firings:
            rows = upcast_to_float32(activation).flatten(0, 1)
            is_first = np.arange(len(rows)) % activation.shape[1] == 0
            return _apply_threshold(self.threshold, self.space.features(rows, is_first))

        layer = self.space.layer
        hook_name = get_hook_name(model, layer, self.space)
        build_units = partial(build_numbered_units, "F", layer)
        return [Tap(hook_name, fire, build_units, is_tokenwise=not self.space.skips_first)]


@dataclass(frozen=True)
class Radius(Signal):
    """A signal whose units are the periods of a Fourier probe.

    Args:
        probe: A fitted `FourierProbe`, or a pipeline that ends in one.
        layer: The layer at which the probe reads every token, which must be where it was fitted.
            A negative one counts from the end. The default is the layer in the probe's provenance.
        threshold: The radius of the predicted cosine and sine above which a period fires. A
            perfect prediction has a radius of 1.
        site: The site in `layer`. The default is "resid_post", or the site in the probe's
            provenance if `layer` is omitted too.

    Example:
        >>> rows = tc.record(model, [f" {n}" for n in range(40)], 0)[0]
        >>> signal = tc.lens.Radius(tc.FourierProbe([10]).fit(rows, range(40)))
        >>> pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
        >>> print(*tc.compare_pairs(model, pairs, signal).table["unit"].unique())
        period 10
    """

    probe: FourierProbe
    layer: int | None = None
    threshold: float = 0.5
    site: SiteName | str | None = None

    def taps(self, model: Model) -> list[Tap]:
        probe = resolve_estimator(self.probe, FourierProbe)
        if self.layer is None:
            layer, site = self._infer_layer_and_site(probe.provenance_)
        else:
            (layer,) = resolve_layers(model, [self.layer])
            site = "resid_post" if self.site is None else self.site
        hook_name = get_hook_name(model, layer, site)
        location = ActivationLocation(get_model_fingerprint(model, site), layer)
        probe.provenance_.check_in_model(location, "The probe")
        weights = probe.features_.split_planes(probe.coef_.T)
        intercept = probe.features_.split_planes(probe.intercept_)

        def fire(activation: Tensor) -> Firings:
            rows = upcast_to_float32(activation)
            check_width(rows, len(weights), "probe")
            projections = torch.tensordot(rows, rows.new_tensor(weights), dims=1)
            planes = projections + rows.new_tensor(intercept)
            return _apply_threshold(self.threshold, planes.norm(dim=-1))

        names = [f"period {period:g}" for period in probe.features_.periods]
        return [Tap(hook_name, fire, partial(build_named_units, names), is_tokenwise=True)]

    def _infer_layer_and_site(self, provenance: Provenance) -> tuple[int, str]:
        """Return the only layer in `provenance`, with `self.site` or else its only site."""
        inferred = provenance.infer_layer_and_site(self.site)
        if inferred:
            return inferred
        raise InvalidValueError(
            "`layer` is required unless the provenance of `probe` names exactly one layer and "
            "site; got layer=None."
        )


@dataclass(frozen=True)
class HookSignal(Signal):
    """A signal that applies your own function to the activations at one hook.

    Args:
        hook: The name of a TransformerLens hook.
        function: A function from the hook's activations to a boolean tensor, `[batch, position]`
            or `[batch, position, unit]`. Batches are padded on the right.

    Example:
        >>> signal = tc.lens.HookSignal("blocks.0.hook_resid_post", lambda h: h[..., :3] > 0)
        >>> pairs = tc.minimal_pairs(["Room 101 is free.", "I ran 26 miles."], tc.strip_digits)
        >>> tc.compare_pairs(model, pairs, signal).table["unit"].nunique()
        3
    """

    hook: str
    function: Callable[[Tensor], Tensor]

    def taps(self, model: Model) -> list[Tap]:
        hook_point = model.hook_dict.get(self.hook)
        if hook_point is None:
            raise InvalidValueError(f"`hook` must be in `model.hook_dict`; got {self.hook!r}.")

        def fire(activation: Tensor) -> Firings:
            firings = self.function(activation.clone())
            if not isinstance(firings, Tensor) or firings.dtype != torch.bool:
                actual_type = (
                    firings.dtype if isinstance(firings, Tensor) else type(firings).__name__
                )
                raise InvalidTypeError(
                    f"`function` must return a boolean tensor, such as `h > 1`; got {actual_type}."
                )
            return firings

        def build_units(unit_count: int) -> pd.DataFrame:
            return pd.DataFrame({"unit": [f"{self.hook}[{index}]" for index in range(unit_count)]})

        return [Tap(hook_point.name, fire, build_units)]
