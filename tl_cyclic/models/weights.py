"""Read a model's weights, which may be offloaded, and fingerprint them."""

from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_cyclic.edits import Site, WeightProcessing, normalize_site
from tl_cyclic.errors import ProvenanceError
from tl_cyclic.provenance import ModelFingerprint, WeightSample

from .blocks import get_dense_mlp, get_residual_multiplier
from .hooks import check_model, copy_without_hooks
from .interface import Model, get_input_device, materialize_weights
from .registry import get_adapter

_SAMPLE_SIZE = 128  # entries of each matrix in a fingerprint
_DENSE_BRANCH_NORM = "post_feedforward_layernorm_1"  # in Gemma 4, beside a mixture of experts


def get_model_fingerprint(
    model: Model, site: Site | None = None, bos: bool | None = None
) -> ModelFingerprint:
    """Return the fingerprint of `model`, with the site and the BOS setting if they are known."""
    cfg = model.cfg
    processing = detect_weight_processing(model)
    embeddings = get_embedding_rows(model, slice(0, None, max(cfg.d_vocab // 16, 1)))[:16]
    deviations = embeddings.std(dim=1)
    return ModelFingerprint(
        cfg.model_name,
        cfg.n_layers,
        cfg.d_model,
        *processing,
        tuple((deviations / deviations.mean()).tolist()),
        bool(cfg.default_prepend_bos),
        None if site is None else normalize_site(site),
        bos,
        _sample_weights(model, embeddings, processing),
    )


def check_model_fingerprint(expected: ModelFingerprint, model: Model, subject: str) -> None:
    """Raise ProvenanceError, naming `subject`, if `model` does not match `expected`."""
    check_model(model)
    actual = get_model_fingerprint(model)
    differences = expected.describe_differences(actual)
    if expected.adds_bos != actual.adds_bos:
        differences.append(f"default_prepend_bos {expected.adds_bos}, not {actual.adds_bos}")
    if differences:
        raise ProvenanceError(
            f"{subject} was made for another model ({expected.model}), "
            f"with {'; '.join(differences)}."
        )


def uses_reduced_precision(model: Model) -> bool:
    """Return whether the model's matmuls run in less than float32 precision."""
    device_type = get_input_device(model).type
    return (
        model.cfg.dtype.itemsize < 4
        or (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type))
        or _has_reduced_matmul_precision(device_type)
    )


def _has_reduced_matmul_precision(device_type: str) -> bool:
    """Return whether float32 matmuls run in TF32 or bfloat16 on this type of device.

    `fp32_precision` reflects the older setters too, whereas the older getter raises once
    `fp32_precision` has been set.
    """
    cuda_precision = torch.backends.cuda.matmul.fp32_precision
    onednn_precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    if device_type == "cuda":
        return cuda_precision == "tf32"
    if device_type == "cpu":  # oneDNN ignores TF32 on a processor without AMX-FP16
        is_tf32 = onednn_precision == "tf32" and torch.cpu._is_amx_fp16_supported()
        return is_tf32 or onednn_precision == "bf16"
    return not {cuda_precision, onednn_precision}.isdisjoint({"tf32", "bf16"})


def is_gated(model: Model, layer: int) -> bool:
    """Return whether a neuron is a product of two projections, so that its sign is arbitrary."""
    mlp = get_dense_mlp(model, layer)
    return bool(model.cfg.gated_mlp) or hasattr(mlp, "gate") or hasattr(mlp, "dense_gate")


def get_embedding_rows(model: Model, rows: slice | list[int]) -> Float[Tensor, "token width"]:
    """Return `W_E[rows]` in float32 on the CPU."""
    with materialize_weights(model.embed):
        return model.W_E.detach()[rows].to("cpu", torch.float32)


@torch.no_grad()
def get_mlp_output_weights(model: Model, layer: int) -> Float[Tensor, "neuron width"]:
    """Return the direction that each neuron adds to the residual stream, after any output norm."""
    block = model.blocks[layer]
    mlp = get_dense_mlp(model, layer)
    with materialize_weights(mlp):
        weights = mlp.W_out.clone()
    output_norm_name = "ln2" if get_adapter(model).has_norm_after_mlp() else "ln2_post"
    for name in (_DENSE_BRANCH_NORM, output_norm_name):
        norm = getattr(block, name, None)
        if norm is not None:
            weights = copy_without_hooks(norm)(weights[None])[0]
    multiplier = get_residual_multiplier(model, layer, "mlp") * getattr(mlp, "down_multiplier", 1)
    return multiplier * weights.to("cpu", torch.float32)


@torch.no_grad()
def get_head_output_weights(
    model: Model, layer: int
) -> tuple[Float[Tensor, "head d_head width"], Float[Tensor, " width"], nn.Module | None]:
    """Return the output weights and bias of a layer's attention, and any norm that follows it."""
    block = model.blocks[layer]
    with materialize_weights(block.attn):
        # TransformerLens refuses `W_O` where a layer's head size is not the config's.
        linear = getattr(getattr(block.attn, "o", None), "original_component", None)
        weights = linear.weight.T if type(linear) is nn.Linear else block.attn.W_O
        weights = weights.float().reshape(model.cfg.n_heads, -1, model.cfg.d_model)
        bias = block.attn.b_O
        bias = weights.new_zeros(model.cfg.d_model) if bias is None else bias.float()
    norm = getattr(block, "ln1" if get_adapter(model).has_norm_after_mlp() else "ln1_post", None)
    return weights, bias, norm


@torch.no_grad()
def compute_weight_checksums(model: Model) -> tuple[float, ...]:
    """Return the sum of each parameter that is not offloaded."""
    weights = get_adapter(model).weights_module.parameters()
    return tuple(float(weight.sum(dtype=torch.float32)) for weight in weights if not weight.is_meta)


def detect_weight_processing(model: Model) -> WeightProcessing:
    """Infer `center_writing_weights` and `fold_ln` from the weights, since neither sets a flag."""
    rows = get_embedding_rows(model, slice(64))
    is_centered = bool(rows.mean(dim=1).abs().max() < 2e-3 * rows.std())
    is_folded = not get_adapter(model).has_unprocessed_weights() and _has_folded_norms(model)
    return WeightProcessing(is_centered, is_folded)


def _has_folded_norms(model: Model) -> bool:
    """Return whether the last block's gains are absent, all 1, or all 0 (the model adds 1)."""
    norms = (getattr(model.blocks[-1], name, None) for name in ("ln1", "ln2"))
    return all(
        weight.min() == weight.max() and float(weight.min().detach()) in (0, 1)
        for norm in norms
        if norm is not None
        for weight in norm.parameters()
        if not weight.is_meta
    )


@torch.no_grad()
def _sample_weights(
    model: Model, embeddings: Float[Tensor, "token width"], processing: WeightProcessing
) -> tuple[WeightSample, ...]:
    """Summarize `embeddings`, in a form that all model classes share, and each block matrix.

    Only magnitudes are used, because a neuron's weights can change sign with no effect.
    """
    centered = embeddings - embeddings.mean(dim=1, keepdim=True)
    matrices = {"embeddings": centered / centered.norm().clamp(min=1e-30)}
    prefix = "".join(f"{name} " for name, is_applied in processing._asdict().items() if is_applied)
    _collect_block_matrices(get_adapter(model).weights_module, prefix, False, matrices, set())
    samples = [
        matrix.take(_get_sample_indices(matrix.numel(), matrix.device))
        for matrix in matrices.values()
    ]
    device = samples[-1].device
    stacked = torch.stack([item if item.device == device else item.to(device) for item in samples])
    magnitudes = stacked.abs().cpu().double().numpy()
    sums = np.nan_to_num(magnitudes[:, ::2].sum(axis=1) - magnitudes[:, 1::2].sum(axis=1))
    norms = np.nan_to_num(np.linalg.norm(magnitudes, axis=1))
    return tuple(zip(matrices, sums.tolist(), norms.tolist(), strict=True))


def _collect_block_matrices(
    module: nn.Module, path: str, is_in_block: bool, matrices: dict[str, Tensor], visited: set
) -> None:
    """Add the weight matrices of numbered blocks to `matrices`, unless quantized or offloaded."""
    visited.add(module)  # a bridge reaches most modules by several names
    for name, weight in module._parameters.items() if is_in_block else ():
        if type(weight) is not nn.Parameter or weight.ndim < 2 or weight.is_meta:
            continue
        is_unquantized = weight.dtype.is_floating_point and weight.dtype.itemsize > 1
        if is_unquantized and weight.numel() and not name.startswith("b_"):
            matrices[f"{path}{name} {list(weight.shape)}"] = weight
    for name, child in module._modules.items():
        if child is not None and (child._parameters or child._modules) and child not in visited:
            child_path = path if name == "_original_component" else f"{path}{name}."
            _collect_block_matrices(
                child, child_path, is_in_block or name.isdigit(), matrices, visited
            )


@lru_cache(maxsize=64)
def _get_sample_indices(element_count: int, device: torch.device) -> Int[Tensor, " sample"]:
    """Return flat indices in steps of the golden ratio, which never align with a matrix's rows."""
    fractions = np.arange(_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1
    return torch.tensor((fractions * element_count).astype(np.int64), device=device)
