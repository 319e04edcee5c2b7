"""Edits in a feature space, checked against the model's neurons and reference hooks."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tl_cyclic as tc
from tests.model_factories import (
    N_LAYERS,
    WIDTH,
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
    is_bridge,
    parametrize_models,
)

TASK = tc.tasks.weekday_sequence()
PROMPTS = TASK.prompts[::5]


def save_transcoder(directory, layer, config="", **tensors):
    """Save `tensors` as one layer of a cross-layer transcoder, and load it."""
    encoder = {f"{name}_{layer}": tensor.detach().contiguous() for name, tensor in tensors.items()}
    decoder = {f"W_dec_{layer}": encoder.pop(f"W_dec_{layer}")}
    save_file(encoder, directory / f"W_enc_{layer}.safetensors")
    save_file(decoder, directory / f"W_dec_{layer}.safetensors")
    if config:
        (directory / "config.yaml").write_text(config)
    return tc.edits.CrossLayerTranscoder(directory, layer)


def make_random_weights(output_layer_count=N_LAYERS - 1, width=WIDTH):
    torch.manual_seed(0)
    shapes = {"W_enc": (20, width), "b_enc": (20,), "W_dec": (20, output_layer_count, width)}
    return {name: torch.randn(shape) / 4 for name, shape in shapes.items()}


def run_with_edit_hooks(model, intervention):
    hooks = tc.edit_hooks(model, intervention)
    return torch.stack([model.run_with_hooks(prompt, fwd_hooks=hooks)[0, -1] for prompt in PROMPTS])


@parametrize_models("gpt2")
@torch.no_grad()
def test_cross_layer_transcoder_with_mlp_weights_matches_neuron_edits(model, tmp_path):
    relu = {"activation_function": "relu"} if is_bridge(model) else {"act_fn": "relu"}
    model = build_tiny_model(model.family, **relu)
    mlp = model.blocks[1].mlp
    norm = model.blocks[1].ln2
    space = save_transcoder(
        tmp_path,
        1,
        "feature_input_hook: ln2.hook_normalized",
        W_enc=(norm.w[:, None] * mlp.W_in).T,
        b_enc=norm.b @ mlp.W_in + mlp.b_in,
        W_dec=torch.stack([mlp.W_out, 0 * mlp.W_out, 0 * mlp.W_out], dim=1),
    )
    results = []
    for site in (space, "neurons"):
        rows = tc.record(model, TASK, 1, site=site)[1]
        manifold = tc.CyclicManifold().fit(rows, TASK.answer_indices)
        probe = tc.FourierProbe([7], alphas=[1]).fit(rows, TASK.table["total"])
        edits = [None, tc.ManifoldEdit(manifold, to=3), tc.FourierEdit(probe, by=2, strength=20)]
        results.append(tc.intervene(model, PROMPTS, edits, layer=1, site=site))
    assert_close(*results)
    assert (results[0][1:] - results[0][0]).abs().amax(dim=(1, 2)).min() > 0.1


@parametrize_models("llama", "bloom")
@pytest.mark.usefixtures("small_token_budget")
def test_cross_layer_transcoder_edit_reaches_every_later_layer(model, tmp_path):
    weights = make_random_weights() | {"threshold": torch.full((20,), 0.3)}
    space = save_transcoder(tmp_path, 1, **weights)
    double = tc.Intervention(lambda rows: 2 * rows, 1, site=space)
    upstream_edits = [torch.clone, lambda rows: rows / 2]

    def compute_expected(prompt, upstream_edit):
        with model.hooks(fwd_hooks=tc.edit_hooks(model, upstream_edit, 0)):
            residual = compute_reference_activation(model, prompt, 1, "resid_mid")
        preactivations = residual @ weights["W_enc"].T + weights["b_enc"]
        features = torch.nn.functional.threshold(preactivations, 0.3, 0)
        deltas = torch.einsum("f,fld->ld", features, weights["W_dec"])
        edits = [(upstream_edit, 0, "resid_post", -1)]
        edits += [(delta.add, layer, "mlp_out", -1) for layer, delta in enumerate(deltas, start=1)]
        return compute_reference_log_probs(model, prompt, edits)

    # The unchanged intervention twice in one batch, on different inputs.
    interventions = [tc.Intervention(edit, 0) + double for edit in upstream_edits]
    expected = torch.stack(
        [
            torch.cat([compute_expected(prompt, edit) for prompt in PROMPTS])
            for edit in upstream_edits
        ]
    )
    assert_close(tc.intervene(model, PROMPTS, interventions), expected)
    assert_close(tc.intervene(model, PROMPTS, double), expected[:1])
    assert_close(run_with_edit_hooks(model, interventions[1]).log_softmax(-1), expected[1])


def build_sae(class_name, hook, **options):
    """Build a seeded SAELens object of class `class_name` that reads `hook` at layer 1."""
    sae_lens = pytest.importorskip("sae_lens")
    torch.manual_seed(0)
    metadata = {"hook_name": f"blocks.1.{hook}", "hook_name_out": "blocks.1.hook_mlp_out"}
    metadata = sae_lens.saes.sae.SAEMetadata(**metadata, **options.pop("metadata", {}))
    config_class = getattr(sae_lens, f"{class_name}Config")
    config = config_class(**{"d_in": WIDTH, "d_sae": 50} | options, metadata=metadata)
    return getattr(sae_lens, class_name)(config)


@pytest.mark.parametrize(
    ("class_name", "input_site", "output_site", "options"),
    [
        ("StandardSAE", "resid_post", "resid_post", {}),
        ("TopKSAE", "resid_pre", "resid_pre", {"k": 5, "normalize_activations": "layer_norm"}),
        ("Transcoder", "resid_mid", "mlp_out", {"d_out": WIDTH, "apply_b_dec_to_input": False}),
    ],
)
@torch.no_grad()
def test_dictionary_edit_preserves_the_reconstruction_error(
    model, class_name, input_site, output_site, options
):
    dictionary = build_sae(class_name, f"hook_{input_site}", **options)
    space = tc.edits.Dictionary(dictionary)
    rows = torch.stack(
        [compute_reference_activation(model, prompt, 1, input_site) for prompt in PROMPTS]
    )
    assert_close(tc.record(model, PROMPTS, site=space)[1], dictionary.encode(rows))
    recorder = tc.Recorder(model, site=space)
    model.run_with_hooks(PROMPTS[0], fwd_hooks=recorder.hooks)
    assert_close(recorder.activations[1], dictionary.encode(rows[:1]))
    assert len(tc.ResidualEncoder(model, 1, site=space).get_feature_names_out()) == 50

    changes = dictionary.decode(3 * dictionary.encode(rows)) - dictionary(rows)
    expected = [
        compute_reference_log_probs(model, prompt, [(change.add, 1, output_site, -1)])[0]
        for prompt, change in zip(PROMPTS, changes, strict=True)
    ]
    unchanged, tripled, clean = tc.intervene(
        model, PROMPTS, [torch.clone, lambda rows: 3 * rows, None], site=space
    )
    assert_close(tripled, torch.stack(expected))
    assert_close(unchanged, clean)


@parametrize_models("gpt2")
def test_dictionary_and_cross_layer_transcoder_reject_a_mismatched_model(model, tmp_path):
    centered = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    for space, layer, message in [
        (
            tc.edits.Dictionary(build_sae("StandardSAE", "hook_resid_pre", d_in=9)),
            1,
            "width 9, but",
        ),
        (
            tc.edits.Dictionary(build_sae("StandardSAE", "hook_resid_pre")),
            2,
            "reads layer 1, not layer 2",
        ),
        (
            tc.edits.Dictionary(build_sae("StandardSAE", "hook_resid_pre", metadata=centered)),
            1,
            "processing",
        ),
        (
            save_transcoder(tmp_path, 1, **make_random_weights(output_layer_count=2)),
            1,
            "for 3 layers, not 4",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            tc.intervene(model, PROMPTS, np.negative, layer=layer, site=space)
    with pytest.raises(ValueError, match="no transcoder for layer 2"):
        tc.edits.CrossLayerTranscoder(tmp_path, 2)

    processed = build_tiny_model(model.family)
    if is_bridge(model):
        processed.enable_compatibility_mode()
    else:
        processed.process_weights_()
    with pytest.raises(ValueError, match="this model has center_writing_weights=True"):
        tc.record(processed, PROMPTS, site=save_transcoder(tmp_path, 0, **make_random_weights(4)))
    space = tc.edits.Dictionary(build_sae("StandardSAE", "hook_resid_pre", metadata=centered))
    assert tc.record(processed, PROMPTS, site=space)[1].shape == (len(PROMPTS), 50)


def test_dictionary_rejects_a_cross_layer_transcoder_from_sae_lens():
    loader_metadata = {"model_from_pretrained_kwargs": {"fold_ln": False}}
    transcoder = build_sae(
        "Transcoder",
        "hook_resid_mid",
        d_out=WIDTH,
        apply_b_dec_to_input=False,
        metadata=loader_metadata,
    )
    with pytest.raises(ValueError, match=r"CrossLayerTranscoder\(repository, 1\)"):
        tc.edits.Dictionary(transcoder)
    assert tc.edits.Dictionary(transcoder, is_cross_layer=False).writes == "mlp_out"


def test_cross_layer_transcoder_skips_the_first_token(model, tmp_path):
    space = save_transcoder(tmp_path, 1, **make_random_weights())
    recorder = tc.Recorder(model, site=space, position="all")
    model.run_with_hooks(PROMPTS[0], fwd_hooks=recorder.hooks)
    for activations in (
        recorder.activations,
        tc.record(model, PROMPTS[0], site=space, position="all"),
    ):
        assert activations[1][0].any(dim=1).tolist()[:3] == [False, True, True]
    doubled = tc.Intervention(lambda rows: 2 * rows, 1, site=space, position=0)
    clean, edited = tc.intervene(model, PROMPTS, [None, doubled])
    assert_close(edited, clean)
    assert_close(run_with_edit_hooks(model, doubled).log_softmax(-1), clean)
