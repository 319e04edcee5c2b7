"""Tests of toy models against a reference forward pass, and of their config validation."""

import json
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import tl_cyclic as tc
from tl_cyclic.models import has_third_party_code, read_toy, use_checkpoint
from tl_cyclic.models.toy_config import count_elements, resolve_config
from tl_cyclic.models.versions import HAS_HOOKED_TRANSFORMER

pytestmark = pytest.mark.filterwarnings("ignore:This model runs in plain batches")
needs_native = pytest.mark.skipif(HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 4")

BASE_CONFIG = {"n_layers": 2, "d_model": 12, "d_head": 8, "n_heads": 2, "d_mlp": 10, "n_ctx": 6}
BASE_CONFIG |= {"d_vocab": 7, "d_vocab_out": 5, "act_fn": "relu", "normalization_type": "LN"}
ROTARY = {"positional_embedding_type": "rotary"}
LOCAL = {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"]}
NTK = {"use_NTK_by_parts_rope": True, "NTK_original_ctx_len": 70, "NTK_by_parts_factor": 3.0}
TOKENS = torch.tensor([[1, a, b, 6, a, 0] for a, b in product(range(3), repeat=2)])
SUPPORTED_FIELDS = [
    {"eps": 0.3, "final_rms": True},
    {"use_attn_scale": False, "normalization_type": "RMS"},
    {"attn_scale": 1.0, "normalization_type": "LNPre", "final_rms": True},
    {"attn_scale": 2.0, "scale_attn_by_inverse_layer_idx": True, "normalization_type": "RMSPre"},
    {"attn_scores_soft_cap": 0.5, "output_logits_soft_cap": 2.0, "act_fn": "gelu"},
    {"normalization_type": None, "final_rms": True, "act_fn": "gelu_fast"},
    {"attention_dir": "bidirectional", "act_fn": "gelu_pytorch_tanh"},
    {"positional_embedding_type": "shortformer", "act_fn": "relu2"},
    {"gated_mlp": True, "act_fn": "silu"},
    {"gated_mlp": True, "act_fn": "relu2"},
    {"act_fn": "solu_ln"},
    {"act_fn": "solu_ln", "normalization_type": "LNPre"},
    {"attn_only": True, "use_logn_attn": True},
    LOCAL,
    ROTARY,
    ROTARY | {"rotary_adjacent_pairs": True, "rotary_base": 2.5},
    ROTARY | {"rotary_adjacent_pairs": False, "rotary_dim": 6},
    ROTARY | {"rotary_dim": 6, "n_key_value_heads": 1, "rotary_scaling_factor": 2.0},
    ROTARY | NTK | {"NTK_by_parts_low_freq_factor": 0.5, "NTK_by_parts_high_freq_factor": 3.0},
]
UNSUPPORTED_FIELDS = [
    ("parallel_attn_mlp", True, {}),
    ("num_experts", 2, {"experts_per_token": 1}),
    ("act_fn", "xielu", {}),
    ("act_fn", "solu_ln", {"gated_mlp": True}),
    ("use_qk_norm", True, {}),
    ("clip_qkv", 0.5, {}),
    ("use_attention_sinks", True, {}),
    ("use_logn_attn", True, {"train_seq_length": 2}),
    ("post_embedding_ln", True, {}),
    ("use_normalization_before_and_after", True, {"normalization_type": "RMS"}),
    ("original_architecture", "Olmo2ForCausalLM", {}),
    ("load_in_4bit", True, {}),
    ("positional_embedding_type", "alibi", {}),
    ("use_yarn_rope", True, ROTARY),
    ("use_dynamic_ntk_rope", True, ROTARY | {"train_seq_length": 2}),
    ("NTK_by_parts_factor", 0.5, ROTARY | NTK),
    ("rotary_base_local", 100, ROTARY | LOCAL),
    ("rotary_scaling_factor", 2.0, ROTARY | LOCAL),
    ("rotary_scaling_factor", 0.5, ROTARY),
]
ACTIVATIONS = {
    "relu": torch.relu,
    "relu2": lambda hidden: hidden.relu() ** 2,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_fast": lambda hidden: functional.gelu(hidden, approximate="tanh"),
    "gelu_pytorch_tanh": lambda hidden: functional.gelu(hidden, approximate="tanh"),
    "solu_ln": lambda hidden: hidden * hidden.softmax(-1),
}


class ReferenceModel:
    """A plain forward pass, which draws each weight under HookedTransformer's name on first use."""

    def __init__(self, config, seed=0):
        self.config = config
        self.weights = {}
        self.generator = torch.Generator().manual_seed(seed)
        self.logits = self.compute_logits(TOKENS)

    def get_weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = 0.4 * torch.randn(shape, generator=self.generator)
        return self.weights[name]

    def normalize(self, hidden, name, norm_type):
        if norm_type is None:
            return hidden
        if norm_type.startswith("LN"):
            hidden = hidden - hidden.mean(-1, keepdim=True)
        variance = hidden.square().mean(-1, keepdim=True)
        hidden = hidden / (variance + self.config.get("eps", 1e-5)).sqrt()
        if not norm_type.endswith("Pre"):
            hidden = hidden * self.get_weight(f"{name}.w", hidden.shape[-1])
        if norm_type == "LN":
            hidden = hidden + self.get_weight(f"{name}.b", hidden.shape[-1])
        return hidden

    def apply_soft_cap(self, hidden, field):
        cap = self.config.get(field)
        return cap * (hidden / cap).tanh() if cap else hidden

    def rotate(self, hidden):
        config = self.config
        rotary_dim = config.get("rotary_dim", 8)
        pairs = torch.arange(rotary_dim // 2)
        frequencies = config.get("rotary_base", 10000) ** (-2 * pairs / rotary_dim)
        frequencies = frequencies / config.get("rotary_scaling_factor", 1)
        if config.get("use_NTK_by_parts_rope"):
            low = config["NTK_by_parts_low_freq_factor"]
            high = config["NTK_by_parts_high_freq_factor"]
            cycle_counts = config["NTK_original_ctx_len"] * frequencies / (2 * torch.pi)
            fraction = ((cycle_counts - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (fraction + (1 - fraction) / config["NTK_by_parts_factor"])
        is_adjacent = config.get("rotary_adjacent_pairs")
        real = 2 * pairs if is_adjacent else pairs
        imaginary = real + (1 if is_adjacent else rotary_dim // 2)
        angles = torch.arange(hidden.shape[-2])[:, None] * frequencies
        rotated = torch.complex(hidden[..., real], hidden[..., imaginary]) * (1j * angles).exp()
        hidden[..., real] = rotated.real
        hidden[..., imaginary] = rotated.imag
        return hidden

    def project_heads(self, hidden, prefix, letter):
        is_grouped = letter != "Q" and "n_key_value_heads" in self.config
        head_count = self.config["n_key_value_heads"] if is_grouped else 2
        prefix += "_" if is_grouped else ""
        heads = hidden[:, None] @ self.get_weight(f"{prefix}W_{letter}", head_count, 12, 8)
        return heads + self.get_weight(f"{prefix}b_{letter}", head_count, 8)[:, None]

    def compute_attention(self, hidden, layer, positions):
        config = self.config
        prefix = f"blocks.{layer}.attn."
        queries, keys = (self.project_heads(hidden + positions, prefix, letter) for letter in "QK")
        if config.get("positional_embedding_type") == "rotary":
            queries, keys = map(self.rotate, (queries, keys))
        scores = queries @ keys.mT
        if config.get("use_attn_scale", True):
            scores = scores / config.get("attn_scale", 8**0.5)
        if config.get("scale_attn_by_inverse_layer_idx"):
            scores = scores / (layer + 1)
        scores = self.apply_soft_cap(scores, "attn_scores_soft_cap")
        distances = torch.arange(hidden.shape[1])[:, None] - torch.arange(hidden.shape[1])
        if config.get("attention_dir", "causal") == "causal":
            scores[..., distances < 0] = -torch.inf
        if config.get("use_local_attn") and config["attn_types"][layer] == "local":
            scores[..., distances >= config["window_size"]] = -torch.inf
        heads = scores.softmax(-1) @ self.project_heads(hidden, prefix, "V")
        output = (heads @ self.get_weight(prefix + "W_O", 2, 8, 12)).sum(1)
        return output + self.get_weight(prefix + "b_O", 12)

    def compute_mlp(self, hidden, layer):
        prefix = f"blocks.{layer}.mlp."
        activate = ACTIVATIONS[self.config["act_fn"]]
        linear = hidden @ self.get_weight(prefix + "W_in", 12, 10)
        bias = self.get_weight(prefix + "b_in", 10)
        if self.config.get("gated_mlp"):
            hidden = activate(hidden @ self.get_weight(prefix + "W_gate", 12, 10)) * linear + bias
        else:
            hidden = activate(linear + bias)
        if self.config["act_fn"] == "solu_ln":
            norm_type = "LN" if self.config["normalization_type"] == "LN" else "LNPre"
            hidden = self.normalize(hidden, prefix + "ln", norm_type)
        output = hidden @ self.get_weight(prefix + "W_out", 10, 12)
        return output + self.get_weight(prefix + "b_out", 12)

    def compute_logits(self, tokens):
        norm = self.config["normalization_type"]
        position_type = self.config.get("positional_embedding_type", "standard")
        hidden = self.get_weight("embed.W_E", 7, 12)[tokens]
        positions = 0
        if position_type == "standard":
            hidden = hidden + self.get_weight("pos_embed.W_pos", 6, 12)
        elif position_type == "shortformer":
            positions = self.get_weight("pos_embed.W_pos", 6, 12)
        for layer in range(2):
            normalized = self.normalize(hidden, f"blocks.{layer}.ln1", norm)
            hidden = hidden + self.compute_attention(normalized, layer, positions)
            if not self.config.get("attn_only"):
                normalized = self.normalize(hidden, f"blocks.{layer}.ln2", norm)
                hidden = hidden + self.compute_mlp(normalized, layer)
        if norm and self.config.get("final_rms"):
            norm = norm.replace("LN", "RMS")
        logits = self.normalize(hidden, "ln_final", norm) @ self.get_weight("unembed.W_U", 12, 5)
        logits = logits + self.get_weight("unembed.b_U", 5)
        return self.apply_soft_cap(logits, "output_logits_soft_cap")


def assert_logits(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), expected, atol=2e-5, rtol=1e-4)


def dump_config(model):
    return json.loads(json.dumps(model.cfg.to_dict(), default=str))


@pytest.mark.parametrize("fields", SUPPORTED_FIELDS, ids=lambda fields: "-".join(fields))
def test_toy_model_matches_reference_forward_pass(fields):
    """On TransformerLens 3 the model is a HookedTransformer, which validates the reference."""
    config = BASE_CONFIG | fields
    reference = ReferenceModel(config)
    model = tc.lens.toy_model(config, reference.weights)
    assert_logits(model, reference.logits)
    assert not has_third_party_code(model)
    for length in (3, 6) if "attention_dir" not in fields else (6,):
        logits = tc.lens.logits(model, TOKENS[:, :length].tolist())
        torch.testing.assert_close(logits, reference.logits[:, length - 1], atol=2e-5, rtol=1e-4)

    for saved_config in (config, dump_config(model)):
        assert_logits(tc.lens.toy_model(saved_config, model.state_dict()), reference.logits)

    checkpoint = ReferenceModel(config, seed=1)
    with use_checkpoint(model, checkpoint.weights, "Checkpoint") as checkpoint_model:
        assert_logits(checkpoint_model, checkpoint.logits)
    assert_logits(model, reference.logits)


@needs_native
@pytest.mark.parametrize(("name", "value", "fields"), UNSUPPORTED_FIELDS)
def test_toy_model_rejects_unsupported_field(name, value, fields):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        tc.lens.toy_model(BASE_CONFIG | fields | {name: value})


@needs_native
def test_toy_model_keeps_function_of_rotary_boot_native_weights():
    from transformer_lens import TransformerBridge

    config = BASE_CONFIG | ROTARY | {"initializer_range": 0.5, "seed": 0}
    native = TransformerBridge.boot_native(config, device="cpu")
    with torch.no_grad():
        expected = native(TOKENS)
    for saved_config in (config, dump_config(native)):
        assert_logits(tc.lens.toy_model(saved_config, native.state_dict()), expected)


def test_toy_model_seed_sets_weights_and_preserves_global_state():
    state = torch.get_rng_state()
    first, second, third = (
        tc.lens.toy_model(BASE_CONFIG | {"seed": seed}).W_E for seed in (1, 1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, third)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "fields",
    [
        {"n_heads": 10**8},
        {"d_head": 10**8},
        {"d_vocab_out": 10**9},
        {"n_key_value_heads": 10**8},
        {"n_ctx": 10**5},
        {"num_experts": 10**8, "experts_per_token": 1},
        {"gated_mlp": True, "d_mlp": 3 * 10**7},
        {"n_layers": 10**5},
        ROTARY | {"rotary_dim": 10**9},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_toy_model_rejects_oversized_config(fields):
    with pytest.raises(ValueError, match="at most"):
        tc.lens.toy_model(BASE_CONFIG | fields)


@pytest.mark.parametrize(
    "fields", [{"n_heads": 9, "d_vocab_out": 500}, ROTARY | {"gated_mlp": True, "d_mlp": 99}]
)
def test_count_elements_bounds_model_tensors(fields):
    model = tc.lens.toy_model(BASE_CONFIG | fields)
    module = model if HAS_HOOKED_TRANSFORMER else model.original_model
    actual = sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))
    assert actual <= count_elements(resolve_config(BASE_CONFIG | fields)) <= 1.1 * actual


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("n_heads", {"n_heads": "2"}),
        ("window_size", LOCAL | {"window_size": None}),
        ("attn_types", LOCAL | {"attn_types": ["local"]}),
    ],
)
def test_toy_model_rejects_invalid_field(name, fields):
    with pytest.raises(ValueError, match=name):
        tc.lens.toy_model(BASE_CONFIG | fields)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed.W_E": [1.0]}, "'embed.W_E' is a list"),
        ({"embed.W_E": torch.zeros(8, 12)}, "does not match the model's shape"),
        ({"blocks.0.mlp.W_in": None}, "does not match the model's shape"),
    ],
)
def test_toy_model_rejects_invalid_weights(changes, message):
    weights = ReferenceModel(BASE_CONFIG).weights | changes
    weights = {name: value for name, value in weights.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        tc.lens.toy_model(BASE_CONFIG, weights)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "Pass --config"), ("{", "not JSON"), ("[]", "got a list")]
)
def test_read_toy_rejects_missing_or_invalid_config(text, message, tmp_path):
    save_file({}, tmp_path / "model.safetensors")
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_toy(tmp_path / "model.safetensors")
