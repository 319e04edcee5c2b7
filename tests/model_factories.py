"""Tiny models with random weights, and reference forward passes of one prompt each."""

import re
from copy import deepcopy
from functools import cache
from importlib.metadata import version
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from packaging.version import Version
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests.hooked_model_factories import FAMILIES as HOOKED_FAMILIES
from tests.hooked_model_factories import build_hooked_transformer
from tl_cyclic.models.architectures import PACKABLE_ARCHITECTURES

TL_VERSION = Version(version("transformer-lens")).release
PACKED_FAMILIES = sorted(
    PACKABLE_ARCHITECTURES
    - ({"cohere", "cohere2"} if TL_VERSION < (4, 2) else set())
    - {"granitemoehybrid"}  # it lacks the MLP's sites, so it is tested with the other variants
)
WIDTH = 32
N_LAYERS = 4
CONTEXT_LENGTH = 160
WINDOW = 24
SPECIAL_TOKEN_ID = 260  # BOS, EOS and pad share this token id, as in GPT-2
_VOCABULARY_SIZE = SPECIAL_TOKEN_ID + 1
_EXPERTS = {"num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_OPTIONS = {
    "deepseek_v4": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        **_EXPERTS,
    },
    "deepseek_v2": {
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 8,
        "q_lora_rank": None,
        "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "num_key_value_heads": 4,
        "n_group": 1,
        "topk_group": 1,
        **_EXPERTS,
    },
    "cohere2": _WINDOWS,
    "exaone4": _WINDOWS,
    "glm4": {"head_dim": 8},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 16, "head_dim": 8, **_EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, **_WINDOWS, **_EXPERTS},
    "gptj": {"rotary_dim": 4},
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.5, **_EXPERTS},
    "olmo3": _WINDOWS,
    "starcoder2": {"sliding_window": WINDOW},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": WINDOW, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 8, **_WINDOWS},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "olmoe": {"num_experts": 4, **_EXPERTS},
    "phi3": {
        "original_max_position_embeddings": WINDOW,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        },
    },
    "qwen2_moe": {"shared_expert_intermediate_size": 16, **_QWEN_EXPERTS},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": _QWEN_EXPERTS,
}
_OPTIONS["deepseek_v3"] = _OPTIONS["deepseek_v2"] | {"q_lora_rank": 8}
_DELTA_RULE = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_OPTIONS |= {
    "falcon_h1": {"head_dim": 8, "mamba_d_ssm": 64, **_MAMBA},
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "pad_token_id": 0,
        **_WINDOWS,
    },
    "granitemoehybrid": {
        "layer_types": ["attention"] * N_LAYERS,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 24,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        **_OPTIONS["granite"],
        **_MAMBA,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "llama4_text": {
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "attention_chunk_size": WINDOW,
    },
    "ministral3": {
        "head_dim": 8,
        "sliding_window": WINDOW,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": CONTEXT_LENGTH / 16,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "olmo_hybrid": {"num_key_value_heads": 4, "layer_types": _DELTA_RULE["layer_types"]},
    "qwen3_5_text": {"head_dim": 32, **_DELTA_RULE},
    "qwen3_next": {"head_dim": 32, **_DELTA_RULE, **_OPTIONS["qwen2_moe"]},
}
_OPTIONS["lfm2_moe"] = _OPTIONS["lfm2"] | _QWEN_EXPERTS | {"num_dense_layers": 1}
_OPTIONS["qwen3_5_moe_text"] = _OPTIONS["qwen3_next"]
_VISION_SIZES = {"hidden_size": 8, "intermediate_size": 8}
_VISION = _VISION_SIZES | {"num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 28, "patch_size": 14}
_QWEN_VISION = _VISION_SIZES | {"depth": 1, "num_heads": 1, "out_hidden_size": WIDTH}
# The language model's type and the other options, for the types that can have a vision tower.
_MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {}),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"head_dim": 8}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
}
# Each is a model type and options, for the types whose configs select different architectures.
_VARIANTS = {
    "gemma4_moe": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma4_embeddings": (
        "gemma4_text",
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": _VOCABULARY_SIZE},
    ),
    "gemma4_edge": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": _VOCABULARY_SIZE,
            "num_kv_shared_layers": 2,
        },
    ),
    "granite4_moe": ("granitemoehybrid", {"num_local_experts": 4, **_EXPERTS}),
    "granite4_hybrid": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"},
    ),
}
HYBRID_FAMILIES = [
    "falcon_h1",
    "granite4_hybrid",
    "lfm2",
    "nemotron_h",
    "olmo_hybrid",
    "qwen3_5_text",
    "qwen3_next",
]


def parametrize_models(*families):
    """Parametrize `model` over `families`, by default all, in each installed model class."""
    names = [*PACKED_FAMILIES, "sdpa llama", "sdpa gpt2", "bloom"]
    if TL_VERSION >= (4,):
        names += ["native rotary", "native standard"]
    else:
        names += [f"hooked {family}" for family in HOOKED_FAMILIES]
    if families:
        names = [name for name in names if name.removeprefix("hooked ") in families]
    return pytest.mark.parametrize("model", names, indirect=True)


def parametrize_bridges(*families):
    """Parametrize `model` over `families`, as `TransformerBridge`s only."""
    return pytest.mark.parametrize("model", families, indirect=True)


def is_bridge(model):
    return not model.family.startswith("hooked")


def build_tiny_tokenizer():
    """Load the tokenizer from a directory, because TransformerLens reloads it by its path."""
    return AutoTokenizer.from_pretrained(_save_tokenizer().name)


@cache
def _save_tokenizer():
    """Save a byte-level tokenizer with four merges, so that most labels span several tokens."""
    merges = [("Ġ", "C"), ("Ġ", "n"), ("Ġn", "o"), ("t", "h")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<s>"]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special_tokens = {"bos_token": "<s>", "eos_token": "<s>", "pad_token": "<s>"}
    fast_tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
    directory = TemporaryDirectory()
    fast_tokenizer.save_pretrained(directory.name)
    return directory


def _build_config(family, options):
    if family in _VARIANTS:
        model_type, variant_options = _VARIANTS[family]
        return _build_config(model_type, variant_options | options)
    if family in _MULTIMODAL:
        text_family, outer_options = _MULTIMODAL[family]
        text_config = _build_config(text_family, options).to_dict()
        return AutoConfig.for_model(family, text_config=text_config, **deepcopy(outer_options))
    defaults = {"hidden_size": WIDTH, "num_hidden_layers": N_LAYERS, "num_attention_heads": 4}
    if family != "bloom":
        defaults |= {"max_position_embeddings": CONTEXT_LENGTH, "intermediate_size": 48}
    if family not in ("bloom", "gpt2", "gpt_neox"):
        defaults |= {"num_key_value_heads": 2}
    defaults |= {
        "bos_token_id": SPECIAL_TOKEN_ID,
        "eos_token_id": SPECIAL_TOKEN_ID,
        "pad_token_id": None,
    }
    return AutoConfig.for_model(
        family,
        vocab_size=_VOCABULARY_SIZE,
        # Large weights make attention sharp, so that a wrong mask or position changes the output.
        initializer_range=0.25,
        **defaults | _OPTIONS.get(family, {}) | options,
    )


def build_tiny_transformer(family, **options):
    """Build a seeded transformers model. `family` may start with an attention implementation."""
    attention, _, family = family.rpartition(" ")
    config = _build_config(family, options)
    torch.manual_seed(0)
    is_multimodal = family in _MULTIMODAL
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    module = auto_class.from_config(config, attn_implementation=attention or "eager")
    for name, parameter in module.named_parameters():
        # Perturb the norms, so that omitting one changes the output.
        if parameter.ndim == 1 and re.search("norm|ln_", name):
            parameter.data += torch.randn_like(parameter) / 4
    for name, buffer in module.named_buffers():
        if name.endswith("tid2eid"):  # the routing table of DeepSeek-V4's first layers
            buffer.copy_(torch.rand(len(buffer), 4).argsort()[:, :2])
        elif name.endswith("correction_bias"):  # the routing bias of its other layers
            buffer.normal_()
    return module


def build_tiny_model(family, width=WIDTH, **options):
    """Build a bridge, or a `HookedTransformer` for a family such as "hooked llama"."""
    if family.startswith("hooked"):
        sizes = {
            "d_model": width,
            "n_layers": N_LAYERS,
            "n_ctx": CONTEXT_LENGTH,
            "window_size": WINDOW,
        }
        tokenizer = build_tiny_tokenizer()
        model = build_hooked_transformer(family.split()[-1], tokenizer, **sizes | options)
    elif family.startswith("native"):
        model = build_tiny_native_model(family.split()[-1], d_model=width, **options)
    else:
        model = wrap_in_bridge(build_tiny_transformer(family, hidden_size=width, **options))
    model.family = family
    return model.eval()


def build_tiny_native_model(embedding_type, **options):
    """Build a bridge around TransformerLens's native transformer."""
    from transformer_lens.model_bridge import TransformerBridge

    config = {"d_head": 8, "n_heads": 4, "n_layers": N_LAYERS, "n_ctx": CONTEXT_LENGTH, "d_mlp": 48}
    config |= {"d_vocab": _VOCABULARY_SIZE, "positional_embedding_type": embedding_type}
    config |= {"act_fn": "relu", "normalization_type": "LN", "output_logits_soft_cap": 3.0}
    torch.manual_seed(0)
    model = TransformerBridge.boot_native(config | options, build_tiny_tokenizer(), device="cpu")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return model


def wrap_in_bridge(module):
    from transformer_lens.model_bridge import ArchitectureAdapter
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    # Some multimodal bridges require torchvision, which text does not need.
    with patch.object(ArchitectureAdapter, "_check_required_libraries", create=True):
        return build_bridge_from_module(
            module, type(module).__name__, hf_config=module.config, tokenizer=build_tiny_tokenizer()
        )


def get_reference_hook_name(layer, site):
    return f"blocks.{layer}." + ("mlp.hook_post" if site == "neurons" else f"hook_{site}")


@torch.no_grad()
def compute_reference_activation(model, prompt, layer, site="resid_post", position=-1):
    """Return the activation of `prompt` from `run_with_cache`."""
    name = get_reference_hook_name(layer, site)
    return model.run_with_cache(model.to_tokens(prompt), names_filter=name)[1][name][0, position]


def compute_reference_log_probs(model, prompt, edits=(), answer=()):
    """Return the log-probabilities after the prompt and after each token of `answer`.

    `edits` holds (function, layer, site, position), with positions counted in the prompt.
    """
    tokens = model.to_tokens(prompt)[0].tolist()

    def build_hook(function, position):
        def hook(activation, hook):
            activation = activation.clone()
            index = slice(None) if position == "all" else [position % len(tokens)]
            activation[0, index] = function(activation[0, index].clone())
            return activation

        return hook

    hooks = [
        (get_reference_hook_name(layer, site), build_hook(function, position))
        for function, layer, site, position in edits
    ]
    logits = model.run_with_hooks(torch.tensor([[*tokens, *answer]]), fwd_hooks=hooks)
    return logits[0, len(tokens) - 1 :].log_softmax(dim=-1)


def compute_reference_answer_log_prob(model, prompt, answer, edits=()):
    """Return the log-probability of `answer` by the chain rule, including longer answers."""
    token_ids = model.tokenizer.encode(answer, add_special_tokens=False)
    log_probs = compute_reference_log_probs(model, prompt, edits, token_ids)
    return log_probs[range(len(token_ids)), token_ids].sum().detach()


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that each row's error, relative to its expected norm, is below `tolerance`."""
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance
