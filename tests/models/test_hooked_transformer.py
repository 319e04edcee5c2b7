"""Whole studies and edge cases on `HookedTransformer`, which needs TransformerLens 3."""

import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import (
    build_letter_mover,
    build_letter_reader,
    build_letter_task,
    build_moved_letter_task,
)
from tests.model_factories import TL_VERSION, WIDTH, assert_close

pytestmark = pytest.mark.skipif(TL_VERSION >= (4,), reason="needs HookedTransformer")
parametrize_hooked_llama = pytest.mark.parametrize("model", ["hooked llama"], indirect=True)


@parametrize_hooked_llama
def test_fourier_study_steers_the_handcrafted_circle(model):
    reader = build_letter_reader(model)
    task = build_letter_task().sample(40)  # the full task has no held-out letter
    study = tc.studies.fourier_study(reader, task, periods=[5], layers=[2], swept=[5])
    assert study.unedited.overall == 1
    assert study.steering.table["top1"].max() == 1


@parametrize_hooked_llama
def test_mechanism_study_finds_the_mover_head(model):
    mover = build_letter_mover(model)
    task = build_moved_letter_task().sample(60)
    study = tc.studies.mechanism_study(mover, task, layers=[1, 2], rank=2, steps=5)
    assert study.movers["start"].get_heads_reading_from("start") == ["L2H1"]


@torch.no_grad()
def test_intervene_supports_a_smaller_output_vocabulary():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = {"n_layers": 2, "d_model": WIDTH, "d_head": 8, "n_ctx": 3, "act_fn": "relu"}
    config = HookedTransformerConfig(d_vocab=14, d_vocab_out=13, device="cpu", **sizes)
    model = HookedTransformer(config)
    prompts = [[3, 5, 13], [3, 12, 13]]
    expected = model(torch.tensor(prompts))[:, -1].log_softmax(-1)
    assert_close(tc.intervene(model, prompts, torch.clone, layer=0)[0], expected)
    with pytest.raises(ValueError, match="0 to 12"):
        tc.intervene(model, prompts, None, tokens=[13])
