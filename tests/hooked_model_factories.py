"""Tiny `HookedTransformer`s, which TransformerLens has up to version 3."""

import torch

_LLAMA = {
    "positional_embedding_type": "rotary",
    "normalization_type": "RMS",
    "final_rms": True,
    "gated_mlp": True,
    "act_fn": "silu",
    "n_key_value_heads": 2,
}
FAMILIES = {
    "gpt2": {},
    "llama": _LLAMA,
    "gpt_neox": {"positional_embedding_type": "rotary", "rotary_dim": 4, "parallel_attn_mlp": True},
    "gptj": {"positional_embedding_type": "rotary", "rotary_dim": 4, "rotary_adjacent_pairs": True},
    "gemma2": {
        **_LLAMA,
        "use_local_attn": True,
        "attn_types": ["local", "global"] * 2,
        "use_normalization_before_and_after": True,
        "attn_scores_soft_cap": 5.0,
        "output_logits_soft_cap": 3.0,
    },
    "qwen3": {**_LLAMA, "use_qk_norm": True},
    "mixtral": {**_LLAMA, "num_experts": 4, "experts_per_token": 2},
    "bloom": {"positional_embedding_type": "alibi", "post_embedding_ln": True},
}


def build_hooked_transformer(family, tokenizer, **sizes):
    """Build a `HookedTransformer` with seeded random weights. `sizes` updates its config."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    options = {"act_fn": "gelu", "d_head": 8, "n_heads": 4, "d_mlp": 48, "device": "cpu"}
    config = HookedTransformerConfig(d_vocab=len(tokenizer), **options | sizes | FAMILIES[family])
    model = HookedTransformer(config, tokenizer)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1) / 2, std=0.25)
    torch.nn.init.normal_(model.W_E, std=4)  # otherwise the biases dominate the embeddings
    return model
