"""Dictionaries encode each row independently, and decode a change without cancellation."""

from dataclasses import dataclass

import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import WIDTH, assert_close
from tests.models.test_spaces import make_random_weights, save_transcoder

sae_lens = pytest.importorskip("sae_lens")

FEATURE_COUNT = 64
ROWS = 3 + 5 * torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(0))
CHANGE = 1e-3 * torch.randn(6, FEATURE_COUNT, generator=torch.Generator().manual_seed(1))
TRANSCODER = {"d_out": WIDTH, "apply_b_dec_to_input": False}


def build_sae(name, hook="hook_resid_post", **options):
    torch.manual_seed(0)
    config = getattr(sae_lens, f"{name}Config")(d_in=WIDTH, d_sae=FEATURE_COUNT, **options)
    config.metadata.hook_name = f"blocks.1.{hook}"
    config.metadata.hook_name_out = "blocks.1.hook_mlp_out"
    return getattr(sae_lens, name)(config).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BatchTopKTrainingSAE", {}),
        ("MatryoshkaBatchTopKTrainingSAE", {"matryoshka_widths": [16, FEATURE_COUNT]}),
    ],
)
def test_dictionary_rejects_batch_top_k_until_converted(name, options, tmp_path):
    sae = build_sae(name, k=4, **options)
    with pytest.raises(ValueError, match="save_inference_model"):
        tc.edits.Dictionary(sae)
    sae.save_inference_model(tmp_path)
    dictionary = tc.edits.Dictionary(sae_lens.SAE.load_from_disk(tmp_path))
    individual = torch.cat([dictionary.encode(row[None]) for row in ROWS])
    assert_close(dictionary.encode(ROWS), individual)


def test_dictionary_rejects_temporal_sae():
    sae = build_sae("TemporalSAE", n_heads=2, bottleneck_factor=2, kval_topk=4)
    with pytest.raises(ValueError, match="whole sequences"):
        tc.edits.Dictionary(sae)


@dataclass(frozen=True)
class FunctionSpace(tc.edits.FeatureSpace):
    function: object
    layer = 1
    reads = "resid_post"
    writes = "resid_post"
    width = WIDTH

    def encode(self, rows):
        return self.function(rows)

    def decode(self, change, rows):
        return change[None]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows - rows.mean(dim=0),
        lambda rows: rows.cumsum(dim=0),
        lambda rows: rows * (rows > rows.quantile(0.9)),
        torch.nn.Dropout(0.5),
    ],
    ids=["batch mean", "causal", "batch threshold", "dropout"],
)
def test_feature_space_rejects_encoder_that_is_not_row_wise(model, function):
    with pytest.raises(ValueError, match="not row-wise"):
        tc.record(model, ["a"], site=FunctionSpace(function))
    with pytest.raises(ValueError, match="not row-wise"):
        tc.intervene(model, ["a"], torch.neg, site=FunctionSpace(function))


def test_feature_space_accepts_row_wise_encoder(model):
    features = tc.record(model, ["a", "b"], site=FunctionSpace(torch.relu))[1]
    assert_close(features, tc.record(model, ["a", "b"], 1)[1].relu())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StandardSAE", {}),
        ("GatedSAE", {}),
        ("JumpReLUSAE", {"normalize_activations": "constant_norm_rescale"}),
        ("TopKSAE", {"k": 5, "normalize_activations": "layer_norm"}),
        ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("Transcoder", TRANSCODER),
        ("SkipTranscoder", TRANSCODER),
    ],
)
def test_dictionary_decode_equals_closed_form(name, options, dtype):
    sae = build_sae(name, dtype=dtype, **options)
    sae.b_dec.fill_(100)
    decoder = sae.W_dec.double()
    if options.get("rescale_acts_by_decoder_norm"):
        decoder = decoder / decoder.norm(dim=1, keepdim=True)
    scale = {
        "none": 1,
        "constant_norm_rescale": ROWS.norm(dim=1, keepdim=True) / WIDTH**0.5,
        "layer_norm": ROWS.std(dim=1, keepdim=True),
    }[sae.cfg.normalize_activations]
    decoded = tc.edits.Dictionary(sae).decode(CHANGE, ROWS)[0]
    assert_close(decoded, scale * (CHANGE.double() @ decoder), 3e-5)
    assert sae.b_dec.eq(100).all()
    assert sae.W_dec.dtype == sae.dtype == getattr(torch, dtype)


def test_cross_layer_transcoder_decode_equals_closed_form_in_half_precision(tmp_path):
    weights = {name: tensor.bfloat16() for name, tensor in make_random_weights().items()}
    space = save_transcoder(tmp_path, 1, b_dec=torch.full((WIDTH,), 100).bfloat16(), **weights)
    change = CHANGE[:, :20]
    expected = torch.einsum("rf,flw->lrw", change.double(), weights["W_dec"].double())
    assert_close(space.decode(change, ROWS), expected, 1e-6)


def test_dictionary_leaves_attention_sae_head_shape_unchanged():
    sae = build_sae("StandardSAE", "attn.hook_z", reshape_activations="hook_z")
    dictionary = tc.edits.Dictionary(sae)
    features = dictionary.encode(ROWS)
    assert_close(dictionary.decode(CHANGE, ROWS)[0], CHANGE @ sae.W_dec)
    heads = ROWS.unflatten(1, (4, -1))
    assert_close(features, sae.encode(heads))
    assert sae(heads).shape == heads.shape
