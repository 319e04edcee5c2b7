"""`mechanism_study` and the sites that it reads, on hybrids and other current architectures."""

import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    TL_VERSION,
    assert_close,
    build_tiny_tokenizer,
    build_tiny_transformer,
    parametrize_bridges,
    wrap_in_bridge,
)
from tl_cyclic.errors import NoNeuronsError
from tl_cyclic.models import get_mlp_output_weights
from tl_cyclic.studies.mechanism.report import build_page

pytestmark = pytest.mark.skipif(TL_VERSION < (4,), reason="needs the hooks of TransformerLens 4")

TASK = tc.Task.from_cycle(
    tc.Cycle(list("abcde")), [prefix + "{start}:" for prefix in "stuvwxyz"], space=False
)


def train_model(family):
    module = build_tiny_transformer(family)
    tokenizer = build_tiny_tokenizer()
    token_ids = torch.tensor(tokenizer(TASK.prompts).input_ids)
    answer_ids = torch.tensor(tokenizer(TASK.table["answer"].tolist()).input_ids)[:, 0]
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-2)
    for _ in range(25):
        optimizer.zero_grad()
        logits = module(input_ids=token_ids, use_cache=False).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, answer_ids).backward()
        optimizer.step()
    return wrap_in_bridge(module).eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_edge", "granite4_moe", "lfm2", "mamba"])
def test_mechanism_study_keeps_each_step_that_applies(family, tmp_path):
    study = tc.studies.mechanism_study(
        train_model(family), TASK, layers=[3], rank=2, steps=2, prepend_bos=False
    )
    assert study.writers.shares.sum() == pytest.approx(1, abs=1e-3)
    assert study.movers["start"].shares.sum() == pytest.approx(1, abs=1e-3)
    findings = " ".join(study.findings())
    mixer_share = study.writers.shares.filter(like="MIXER").sum()
    assert (f"mixers {round(mixer_share, 2) + 0:.0%}" in findings) == (mixer_share != 0)
    reason = {"granite4_moe": "mixture of experts", "mamba": "has no neurons"}
    if family in reason:
        assert reason[family] in findings
    else:
        assert study.neurons is not None or "No small set" in findings
    if family == "mamba":
        assert "the mixer of layer" in findings.partition("No single attention head")[2]
    if family in ("lfm2", "mamba"):
        assert len(build_page(study).tables["components"]) > 0
        tc.save(study, tmp_path / "study")
        assert tc.load(tmp_path / "study").findings() == study.findings()


@parametrize_bridges("falcon_h1", "granite4_hybrid", "granite")
@torch.no_grad()
def test_get_mlp_output_weights_map_the_neurons_to_mlp_out(model):
    neurons, outputs = (tc.record(model, TASK, 2, site=site)[2] for site in ("neurons", "mlp_out"))
    assert_close(neurons @ get_mlp_output_weights(model, 2), outputs)


@parametrize_bridges("lfm2", "gemma4_text")
def test_record_reads_the_heads_of_each_layer_that_has_them(model):
    activations = tc.record(model, "ab", site=tc.Heads(1))
    widths = {layer: rows.shape[1] for layer, rows in activations.items()}
    assert widths == ({1: 8, 3: 8} if model.family == "lfm2" else {0: 8, 1: 16, 2: 8, 3: 16})


@parametrize_bridges("nemotron_h")
def test_record_reads_the_one_module_of_a_block_at_its_site(model):
    inputs, outputs = (tc.record(model, "ab", site=site) for site in ("resid_pre", "resid_post"))
    for layer, site in {1: "attn_out", 2: "mlp_out"}.items():
        activations = tc.record(model, "ab", site=site)
        assert list(activations) == [layer]
        assert_close(activations[layer], outputs[layer] - inputs[layer])
    with pytest.raises(NoNeuronsError, match="no neurons at layer 2"):
        tc.record(model, "ab", 2, site="neurons")
