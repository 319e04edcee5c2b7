"""Loading a checkpoint, and the memory that the loaded model keeps during a pass."""

from unittest.mock import patch

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForImageTextToText

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_tokenizer, build_tiny_transformer
from tl_cyclic.models import load_model


def build_multimodal_qwen():
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
    text_config = build_tiny_transformer("qwen3_5_text").config.to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text_config, vision_config=vision_config)
    return AutoModelForImageTextToText.from_config(config)


def save_checkpoint(module, directory):
    module.save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@torch.no_grad()
def test_load_model_starts_no_installer_for_a_multimodal_checkpoint(family, tmp_path):
    module = build_multimodal_qwen() if family == "qwen3_5" else build_tiny_transformer(family)
    path = save_checkpoint(module.eval(), tmp_path)
    with patch("subprocess.check_call", side_effect=OSError) as check_call:
        model = load_model(path, device="cpu")
    check_call.assert_not_called()
    token_ids = torch.tensor([[11, 22, 33]])
    assert_close(model(token_ids), module(token_ids).logits)


@pytest.mark.parametrize("family", ["bloom", "gemma4_text", "llama4_text"])
def test_record_keeps_no_attention_pattern_of_an_earlier_layer(family, tmp_path):
    model = load_model(save_checkpoint(build_tiny_transformer(family), tmp_path), device="cpu")
    patterns = []
    live_counts = []

    def count_patterns(pattern, hook):
        patterns.append(StorageWeakRef(pattern.untyped_storage()))
        live_counts.append(sum(not reference.expired() for reference in patterns))

    with model.hooks([(f"blocks.{layer}.attn.hook_pattern", count_patterns) for layer in range(4)]):
        tc.record(model, [list(range(20))], 3)
    assert len(live_counts) == 4
    assert max(live_counts) <= 2
    assert model.original_model.config.output_attentions
