"""Heads, embeddings and raw hooks as sites, and batches and caches as input."""

import warnings

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tl_cyclic as tc
from tests.engine.test_equality import SHORT_PROMPTS, flip_features
from tests.model_factories import SPECIAL_TOKEN_ID, WIDTH, assert_close, parametrize_models
from tests.synthetic_data import make_fourier_data
from tl_cyclic.errors import PlainBatchesWarning

pytestmark = pytest.mark.usefixtures("small_token_budget", "reset_fallback_warnings")
# Each site's hook name, its `layer` argument, and its index into a token's activation.
SITES = {
    tc.Heads(3): ("blocks.1.attn.hook_z", 1, [3]),
    tc.Heads(2, 0): ("blocks.1.attn.hook_z", 1, [2, 0]),
    "heads": ("blocks.1.attn.hook_z", 1, slice(None)),
    "embed": ("hook_embed", None, slice(None)),
    "blocks.2.attn.hook_v": ("blocks.2.attn.hook_v", None, slice(None)),
    "mlp.hook_pre": ("blocks.1.mlp.hook_pre", 1, slice(None)),
    "ln_final.hook_normalized": ("ln_final.hook_normalized", 3, slice(None)),
}


@parametrize_models("llama", "gpt2", "gemma2", "bloom", "native rotary")
@pytest.mark.parametrize("site", SITES)
@torch.no_grad()
def test_record_intervene_and_hooks_match_a_reference_hook_at_each_site(model, site):
    name, layer, index = SITES[site]
    rows = []

    def flip_site(activation, hook):
        selected = activation[0, -2, index]
        rows.append(selected.flatten())
        edited = activation.clone()
        edited[0, -2, index] = flip_features(selected.flatten()).view_as(selected)
        return edited

    logits = [
        model.run_with_hooks(prompt, fwd_hooks=[(name, flip_site)])[0, -1]
        for prompt in SHORT_PROMPTS
    ]
    expected = torch.stack(logits).log_softmax(dim=1)
    with warnings.catch_warnings():
        if model.family.split()[-1] in ("llama", "gpt2") and "ln_final" not in site:
            warnings.simplefilter("error", PlainBatchesWarning)
        (recorded,) = tc.record(model, SHORT_PROMPTS, layer, site=site, position=-2).values()
        edited = tc.intervene(
            model, SHORT_PROMPTS, flip_features, layer=layer, site=site, position=-2
        )[0]
    assert_close(recorded, torch.stack(rows))
    assert_close(edited, expected)
    recorder = tc.Recorder(model, layer, site=site, position=-2)
    hooks = [*recorder.hooks, *tc.edit_hooks(model, flip_features, layer, site=site, position=-2)]
    assert_close(
        model.run_with_hooks(SHORT_PROMPTS[0], fwd_hooks=hooks)[0, -1].log_softmax(0), expected[0]
    )
    assert_close(next(iter(recorder.activations.values()))[0], rows[0])
    with model.hooks(hooks):
        assert_close(tc.intervene(model, SHORT_PROMPTS, None)[0], expected)


@pytest.mark.parametrize(
    ("site", "layer", "message"),
    [
        ("attn.hook_pattern", 1, "must have a row for each token"),
        ("blocks.2.hook_mlp_out", 1, "at layer 2, not at layer 1"),
        ("embed", 1, "at layer 0, not at layer 1"),
        (tc.Heads(4), 1, "no head 4"),
        ("attn.hook_nothing", 1, "there is no hook"),
    ],
)
def test_record_rejects_an_invalid_site(model, site, layer, message):
    with pytest.raises(ValueError, match=message):
        tc.record(model, SHORT_PROMPTS, layer, site=site)


def test_probe_provenance_resolves_site_aliases_and_checks_heads(model, tmp_path):
    values = np.arange(len(SHORT_PROMPTS))
    probe = tc.RidgeProbe().fit(
        tc.record(model, SHORT_PROMPTS, site="blocks.1.hook_resid_post")[1], values
    )
    probe.predict(tc.record(model, SHORT_PROMPTS, 1)[1])
    probe = tc.RidgeProbe().fit(tc.record(model, SHORT_PROMPTS, 1, site=tc.Heads(1))[1], values)
    with pytest.raises(ValueError, match="heads 1 of layer 1, not heads 2"):
        probe.predict(tc.record(model, SHORT_PROMPTS, 1, site=tc.Heads(2))[1])
    edit = tc.Intervention(tc.edits.Ablation([0, 3]), 1, site=tc.Heads(2))
    tc.save(edit, tmp_path / "edit")
    assert_close(*tc.intervene(model, SHORT_PROMPTS, [edit, tc.load(tmp_path / "edit")]), 1e-6)


@torch.no_grad()
def test_dictionary_records_and_edits_an_sae_on_heads(model):
    sae_lens = pytest.importorskip("sae_lens")
    name = "blocks.2.attn.hook_z"
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(WIDTH, 64, reshape_activations="hook_z"))
    sae.cfg.metadata.hook_name = name
    features = []

    def double_features(activation, hook):
        encoded = sae.encode(activation)
        features.append(encoded)
        return activation + sae.decode(2 * encoded) - sae.decode(encoded)

    expected = model.run_with_hooks("one two", fwd_hooks=[(name, double_features)])[
        :, -1
    ].log_softmax(1)
    space = tc.edits.Dictionary(sae)
    assert_close(tc.record(model, "one two", site=space)[2], features[0][:, -1])
    edit = tc.Intervention(lambda rows: 2 * rows, 2, site=space, position="all")
    assert_close(tc.intervene(model, "one two", edit)[0], expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_record_and_from_cache_find_the_last_token_of_a_padded_batch(model, side):
    prompts = [[SPECIAL_TOKEN_ID, *range(9, 10 + index % 4), index] for index in range(30)]
    expected = tc.record(model, prompts, 2)
    rows = [torch.tensor(prompt) for prompt in prompts]
    options = {"batch_first": True, "padding_side": side}
    tokens = pad_sequence(rows, padding_value=SPECIAL_TOKEN_ID, **options)
    mask = pad_sequence([torch.ones_like(row) for row in rows], **options)
    assert_close(tc.record(model, tokens, 2)[2], expected[2])
    assert_close(tc.record(model, tokens, 2, attention_mask=mask)[2], expected[2])
    cache = model.run_with_cache(tokens, attention_mask=mask)[1]
    assert_close(tc.from_cache(cache)[2], expected[2])
    values = np.arange(30)
    actual_r2 = tc.sweep(cache, values, [4], n_permutations=0).r2
    expected_r2 = tc.sweep(expected, values, [4], n_permutations=0).r2
    assert actual_r2.loc[2, 4] == pytest.approx(expected_r2.loc[2, 4], abs=1e-3)
    assert len(tc.find_order(cache, values % 5).layers) == model.cfg.n_layers
    probe = tc.FourierProbe([4]).fit(expected[2], values)
    np.testing.assert_allclose(probe.transform(cache), probe.transform(expected[2]), atol=1e-3)
    manifold = tc.CyclicManifold().fit(expected[2], values % 4)
    for plot, arguments in [(probe.plot, (values, 4)), (manifold.plot, (values % 4,))]:
        actual_points = plot(cache, *arguments).collections[0].get_offsets()
        expected_points = plot(expected[2], *arguments).collections[0].get_offsets()
        np.testing.assert_allclose(actual_points, expected_points, atol=1e-3)

    filtered_cache = model.run_with_cache(
        tokens, attention_mask=mask, names_filter="blocks.2.hook_resid_post"
    )[1]
    with pytest.raises(ValueError, match=r"attention_mask.*from_cache"):
        tc.sweep(filtered_cache, values)
    assert_close(tc.from_cache(filtered_cache, mask)[2], expected[2])
    with pytest.raises(ValueError, match="does not know the layer"):
        tc.FourierProbe().fit(*make_fourier_data(width=WIDTH)[:2]).transform(cache)


def test_record_requires_a_mask_for_ambiguous_padding(model):
    with pytest.raises(ValueError, match="attention_mask"):
        tc.record(
            model, torch.tensor([[1, SPECIAL_TOKEN_ID, 2, 3], [1, 2, 3, SPECIAL_TOKEN_ID]]), 1
        )
