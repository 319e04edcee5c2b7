"""Feature spaces for pretrained dictionaries, in the formats of sae-lens and circuit-tracer."""

import re
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import hf_hub_download
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.sites import get_hook_site_name

from .intervention import upcast_to_float32
from .spaces import ActivationMatrix, FeatureRows, FeatureSpace, WeightProcessing, is_row_wise


class Dictionary(FeatureSpace):
    """A sae-lens SAE or transcoder as a feature space, which can be passed as a `site`.

    Args:
        sae: The loaded SAE or transcoder. Its metadata gives the layer and the hooks. Its
            `encode` must treat each row independently, so a BatchTopK or Matryoshka training class
            must first be converted with `save_inference_model`.
        is_cross_layer: Whether `sae` is a cross-layer transcoder. One is rejected, because sae-lens
            sums its decoders, so an edit would write the output of many layers to one. The default
            is inferred from the metadata. Pass False for a plain transcoder that is misclassified.

    Example:
        >>> from sae_lens import StandardSAE, StandardSAEConfig
        >>> config = StandardSAEConfig(d_in=768, d_sae=32)
        >>> config.metadata.hook_name = "blocks.2.hook_resid_post"
        >>> tc.edits.Dictionary(StandardSAE(config))
        Dictionary(32 features, resid_post of layer 2)
    """

    def __init__(self, sae: Any, *, is_cross_layer: bool | None = None) -> None:
        metadata = getattr(getattr(sae, "cfg", None), "metadata", None)
        if metadata is None:
            raise InvalidTypeError(
                f"`sae` must be a sae-lens SAE or transcoder, not {type(sae).__name__}."
            )
        input_hook = metadata.hook_name
        output_hook = metadata.hook_name_out if hasattr(sae.cfg, "d_out") else input_hook
        pattern = r"blocks\.(\d+)\.(\S+) blocks\.\1\.(\S+)"
        match = re.fullmatch(pattern, f"{input_hook} {output_hook}")
        if not match:
            raise InvalidValueError(
                "`sae.cfg.metadata` must name hooks of one block: `hook_name`, and for a "
                f"transcoder `hook_name_out`. It reads {input_hook!r} and writes {output_hook!r}."
            )
        self.sae = sae
        self.layer = int(match[1])
        self.width = sae.cfg.d_in
        self.reads = get_hook_site_name(match[2])
        self.writes = get_hook_site_name(match[3])
        options = metadata.model_from_pretrained_kwargs or {}
        if is_cross_layer is None:
            # After loading, only its Neuronpedia ID or its loader's settings identify one.
            has_clt_id = bool(re.search(r"\bclt\b", str(metadata.neuronpedia_id)))
            has_clt_hooks = self.reads not in ("mlp_in", self.writes)
            is_cross_layer = has_clt_id or (has_clt_hooks and options == {"fold_ln": False})
        if is_cross_layer:
            raise InvalidValueError(
                "`sae` is a cross-layer transcoder whose decoders sae-lens has summed, so an edit "
                "would write the output of many layers to one. Load it with "
                f"tc.edits.CrossLayerTranscoder(repository, {self.layer}). If it is a plain "
                "transcoder, pass is_cross_layer=False."
            )
        self.processing = WeightProcessing(
            bool(options.get("center_writing_weights")), bool(options.get("fold_ln"))
        )
        self._check_encoder()

    def _check_encoder(self) -> None:
        """Raise `InvalidValueError` unless the SAE encodes each row independently."""
        name = type(self.sae).__name__
        try:
            self._is_checked = is_row_wise(self, self.sae.W_dec.new_empty(0, dtype=torch.float32))
        except (ValueError, IndexError) as error:
            raise InvalidValueError(
                f"`sae` must encode each row of [row, width] independently, but {name}.encode "
                f"rejects that shape ({error}). For an SAE that reads whole sequences, record with "
                'position="all" and call its `encode` on the result.'
            ) from error
        if not self._is_checked:
            raise InvalidValueError(
                f"`sae` must encode each row independently, but the features from {name}.encode "
                "change with the other rows of the batch. Convert a BatchTopK or Matryoshka "
                "training class with `sae.save_inference_model(path)`, and pass "
                "`SAE.load_from_disk(path)`. In your own class, use a fixed threshold and `eval()`."
            )

    def _get_flat_sae(self) -> Any:
        """Return a shallow copy of the SAE that takes an attention site's heads concatenated."""
        sae = copy(self.sae)
        if getattr(sae, "hook_z_reshaping_mode", False):
            sae.turn_off_forward_pass_hook_z_reshaping()
        return sae

    def encode(self, rows: ActivationMatrix) -> FeatureRows:
        return self._get_flat_sae().encode(rows.to(self.sae.W_dec)).to_dense().to(rows)

    def decode(self, change: FeatureRows, rows: ActivationMatrix) -> Float[Tensor, "1 row width"]:
        # The copy decodes in at least float32 and with no bias, which would absorb a small change.
        sae = self._get_flat_sae()
        sae.dtype = torch.promote_types(sae.W_dec.dtype, upcast_to_float32(rows).dtype)
        decoder = sae.W_dec.to(sae.dtype)
        vars(sae).update(W_dec=decoder, b_dec=torch.zeros_like(sae.b_dec, dtype=sae.dtype))

        def decode_features(features: FeatureRows) -> ActivationMatrix:
            if sae.cfg.normalize_activations != "none":
                sae.process_sae_in(rows.to(decoder))  # stores each row's scale for `decode`
            return sae.decode(features.to(decoder))

        return (decode_features(change) - decode_features(torch.zeros_like(change))).to(rows)[None]

    def __repr__(self) -> str:
        return f"Dictionary({self.sae.cfg.d_sae} features, {self.reads} of layer {self.layer})"


class CrossLayerTranscoder(FeatureSpace):
    """One layer of a cross-layer transcoder as a feature space, which can be passed as a `site`.

    Its features write to that layer's MLP output and to every later one's. Only that layer's two
    files are fetched, and the decoder is read from disk as it is needed. The model's weights must
    be unprocessed.

    Args:
        source: A directory in circuit-tracer's format, or the name of a Hugging Face repository.
        layer: The layer that the features read.

    Example:
        >>> from safetensors.torch import save_file
        >>> encoder = {"W_enc_0": torch.ones(32, 768), "b_enc_0": torch.zeros(32)}
        >>> save_file(encoder, "W_enc_0.safetensors")
        >>> tc.edits.CrossLayerTranscoder(".", layer=0).encode(torch.ones(5, 768)).shape
        torch.Size([5, 32])
    """

    _is_checked = True  # `encode` is row-wise by construction
    skips_first = True  # as circuit-tracer does: training excludes that token's massive activation

    def __init__(self, source: str | Path, layer: int) -> None:
        self.source = source
        self.layer = layer
        config = {"feature_input_hook": "hook_resid_mid", "feature_output_hook": "hook_mlp_out"}
        if not Path(source).is_dir() or Path(source, "config.yaml").exists():
            config |= yaml.safe_load(self._resolve_file("config.yaml").read_bytes()) or {}
        self.reads = get_hook_site_name(config["feature_input_hook"])
        self.writes = get_hook_site_name(config["feature_output_hook"])
        self._encoder = self._load_tensors("W_enc")
        self.width = self._encoder["W_enc"].shape[1]

    @cached_property
    def _decoder(self) -> Float[Tensor, "feature written width"]:
        return self._load_tensors("W_dec")["W_dec"]

    @property
    def n_written(self) -> int:  # type: ignore[override]
        """The number of layers that the features write to."""
        return self._decoder.shape[1]

    def encode(self, rows: ActivationMatrix) -> FeatureRows:
        self._encoder = {name: tensor.to(rows) for name, tensor in self._encoder.items()}
        preactivations = rows @ self._encoder["W_enc"].T + self._encoder["b_enc"]
        return preactivations * (preactivations > self._encoder.get("threshold", 0))

    def decode(
        self, change: FeatureRows, rows: ActivationMatrix
    ) -> Float[Tensor, "written row width"]:
        is_used = (change != 0).any(dim=0) | change.requires_grad
        decoders = self._decoder.unbind(1)  # one layer at a time: all layers can take gigabytes
        return torch.stack(
            [change[:, is_used] @ decoder[is_used.cpu()].to(change) for decoder in decoders]
        )

    def _load_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Read one of this layer's files, and remove the layer suffix from its tensor names."""
        with safe_open(
            self._resolve_file(f"{prefix}_{self.layer}.safetensors"), framework="pt"
        ) as file:
            suffix = f"_{self.layer}"
            return {name.removesuffix(suffix): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def _resolve_file(self, name: str) -> Path:
        """Return the local path of a file in `source`, downloading it if necessary."""
        if not Path(self.source).is_dir():
            try:
                return Path(hf_hub_download(str(self.source), name))
            except (OSError, ValueError) as error:
                raise InvalidValueError(
                    f"source={str(self.source)!r} is not a directory, and {name} could not be "
                    "fetched from a repository of that name: "
                    f"{str(error).strip().splitlines()[0]}"
                ) from error
        path = Path(self.source, name)
        if not path.exists():
            raise InvalidValueError(
                f"{self.source} has no {name}, so no transcoder for layer {self.layer}."
            )
        return path

    def __repr__(self) -> str:
        return f"CrossLayerTranscoder({Path(self.source).name}, layer {self.layer})"
