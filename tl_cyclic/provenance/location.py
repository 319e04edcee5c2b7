"""The location of activations: a model, identified by its weights, and a site, layer and token."""

from dataclasses import dataclass, field

import numpy as np

LAST_TOKEN = -1
EARLIER_TOKEN = "an earlier token"
_FIELD_DESCRIPTIONS = {
    "n_layers": "a depth of",
    "d_model": "a width of",
    "centred": "center_writing_weights",
}
_WEIGHT_TOLERANCE = 0.01  # over five times bfloat16's rounding error in the compared statistics

# A matrix's name, and the alternating sum and the norm of a sample of its absolute values.
WeightSample = tuple[str, float, float]


@dataclass(frozen=True)
class ModelFingerprint:
    """The identity of the model that produced some activations, and the site that was read.

    Attributes:
        model: The model's name. It appears in messages, and is never compared.
        n_layers, d_model: The model's depth and width.
        centred, folded: Whether `center_writing_weights` and `fold_ln` were applied.
        fingerprint: The relative standard deviations of some embeddings, which are the same in
            every model class and under all weight processing.
        adds_bos: Whether the model prepends BOS by default.
        site, bos: The site that was read, and whether the prompts had BOS. None means unknown.
        weights: A sample of each matrix, under a name that includes its weight processing.
    """

    model: str
    n_layers: int
    d_model: int
    centred: bool
    folded: bool
    fingerprint: tuple[float, ...] = field(repr=False)
    adds_bos: bool
    site: str | None
    bos: bool | None
    weights: tuple[WeightSample, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        """Convert the lists that JSON decodes to into tuples."""
        object.__setattr__(self, "fingerprint", tuple(self.fingerprint))
        object.__setattr__(self, "weights", tuple(map(tuple, self.weights)))

    def describe_differences(self, other: ModelFingerprint) -> list[str]:
        """Return a phrase for each property in which the two models differ."""
        descriptions = dict(_FIELD_DESCRIPTIONS)
        if self.site == "mlp_in":
            descriptions["folded"] = "fold_ln"
        differences = [
            f"{description} {getattr(self, name)!r}, not {getattr(other, name)!r}"
            for name, description in descriptions.items()
            if getattr(self, name) != getattr(other, name)
        ]
        if not self._has_same_weights(other):
            differences.append("other weights")
        return differences

    def _has_same_weights(self, other: ModelFingerprint) -> bool:
        """Compare the embeddings, and the matrices that both models have under one name."""
        other_samples = {name: sample for name, *sample in other.weights}
        pairs = [
            [sample, other_samples[name]] for name, *sample in self.weights if name in other_samples
        ]
        first, second = np.reshape(pairs, (-1, 2, 2)).swapaxes(0, 1)
        norms = first[:, 1:]
        return (
            len(self.fingerprint) == len(other.fingerprint)
            and np.allclose(
                self.fingerprint, other.fingerprint, rtol=_WEIGHT_TOLERANCE, equal_nan=True
            )
            and not (np.abs(first - second) > _WEIGHT_TOLERANCE * norms).any()
        )


@dataclass(frozen=True)
class ActivationLocation:
    """A model's site, layer and token. None means unknown, and matches any value.

    Attributes:
        token: `LAST_TOKEN` for each prompt's last token. For a token that is known not to be the
            last: its index, its slot's name, or `EARLIER_TOKEN`.
    """

    source: ModelFingerprint
    layer: int | None = None
    token: int | str | None = None

    def describe(self) -> str:
        """Return the known parts, such as "gpt2, resid_post of layer 9, the last token"."""
        parts = [self.source.model, self._describe_hook()]
        if self.token is not None:
            parts.append(_describe_token(self.token))
        return ", ".join(filter(None, parts))

    def describe_differences(self, other: ActivationLocation) -> list[str]:
        """Return a phrase for each part in which the two locations are known to differ."""
        differences = []
        model_differences = self.source.describe_differences(other.source)
        if model_differences:
            details = "; ".join(model_differences)
            differences.append(f"another model ({self.source.model}, with {details})")
        if any(map(_is_mismatch, self._canonical_hook, other._canonical_hook, strict=True)):
            differences.append(f"{self._describe_hook()}, not {other._describe_hook()}")
        if _is_token_mismatch(self.token, other.token):
            differences.append(f"{_describe_token(self.token)}, not {_describe_token(other.token)}")
        if _is_mismatch(self.source.bos, other.source.bos):
            expected, actual = ("with", "without") if self.source.bos else ("without", "with")
            differences.append(f"prompts {expected} BOS, not {actual} BOS")
        return differences

    @property
    def _canonical_hook(self) -> tuple[str | None, int | None]:
        """The site and layer, with `resid_pre` written as the previous layer's `resid_post`."""
        if self.source.site == "resid_pre":
            return "resid_post", None if self.layer is None else self.layer - 1
        return self.source.site, self.layer

    def _describe_hook(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer}"
        return " of ".join(filter(None, [self.source.site, layer]))


def _is_mismatch(first: object, second: object) -> bool:
    """Return whether both values are known and differ."""
    return None not in (first, second) and first != second


def _is_token_mismatch(first: int | str | None, second: int | str | None) -> bool:
    """Return whether two tokens are known to differ.

    A slot and an index, or two indices from opposite ends, may refer to the same token.
    """
    if not _is_mismatch(first, second):
        return False
    if LAST_TOKEN in (first, second):
        return True
    if isinstance(first, int) and isinstance(second, int):
        return (first < 0) == (second < 0)
    return type(first) is type(second) and EARLIER_TOKEN not in (first, second)


def _describe_token(token: int | str | None) -> str:
    if token == LAST_TOKEN:
        return "the last token"
    return EARLIER_TOKEN if token == EARLIER_TOKEN else f"the position {token!r}"
