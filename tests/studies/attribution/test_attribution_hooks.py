"""`attribute` on a model that carries `edit_hooks` or a `Recorder`."""

from functools import cache

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import (
    TL_VERSION,
    WIDTH,
    assert_close,
    build_tiny_model,
    build_tiny_transformer,
    compute_reference_activation,
    compute_reference_log_probs,
    is_bridge,
    parametrize_bridges,
    parametrize_models,
    wrap_in_bridge,
)
from tl_cyclic.errors import DecompositionError
from tl_cyclic.models import get_mlp_output_weights
from tl_cyclic.sites import SITES

TASK = tc.Task.from_cycle(
    tc.Cycle(list("abcde")), "{start}+{offset}:", offsets=[1, 2], spelling="digits", space=False
)
# Pre-norm, two kinds of post-norm, a residual multiplier, parallel blocks, and one never packed.
parametrize_block_types = parametrize_models(
    "gpt2", "gemma2", "olmo2", "granite", "gpt_neox", "bloom"
)
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


@cache
def fit_probe(model):
    activations = tc.record(model, TASK, 2)[2]
    return tc.RidgeProbe(alphas=[1.0]).fit(activations, activations[:, :2].numpy())


def get_part(result, component):
    return result.parts[:, result.shares.index.get_loc(component)]


def get_head_parts(result, layer):
    return result.parts[:, result.shares.index.str.startswith(f"L{layer}H")]


def assert_arrays_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def perturb_rows(rows):
    return 0.5 * rows + rows.flip(-1)


def get_hook_names(model, prefix):
    return sorted({point.name for point in model.hook_dict.values() if prefix in point.name})


@parametrize_block_types
def test_attribute_assigns_an_attn_out_edit_to_hooks(model):
    probe = fit_probe(model)
    baseline = tc.attribute(model, TASK, probe, trace="L2H1")
    with model.hooks(tc.edit_hooks(model, VECTOR.add, 2, site="attn_out")):
        result = tc.attribute(model, TASK, probe, trace="L2H1")
    assert_arrays_close(get_head_parts(result, 2), get_head_parts(baseline, 2))
    assert_arrays_close(get_part(result, "hooks"), np.tile(probe.coef_ @ VECTOR.numpy(), (10, 1)))
    assert "hooks" not in set(result.tokens["token"])


@parametrize_block_types
def test_attribute_sums_to_the_edited_readout_at_every_site(model):
    probe = fit_probe(model)
    baseline = tc.attribute(model, TASK, probe)
    sites = [site for site in SITES if site not in ("resid_mid", "mlp_norm", "mlp_in")]
    if is_bridge(model):
        sites.append("mlp_in")
    if "gemma2" in model.family:
        sites.append("ln1_post.hook_normalized")
    if "olmo2" not in model.family:
        sites.append("mlp_norm")
    for site in sites:
        layer = 0 if site == "embed" else 1
        with model.hooks(tc.edit_hooks(model, perturb_rows, layer, site=site)):
            result = tc.attribute(model, TASK, probe, trace="L1H0")
            rows = torch.stack(
                [compute_reference_activation(model, prompt, 2) for prompt in TASK.prompts]
            )
        assert_arrays_close(result.parts.sum(axis=1), rows.numpy() @ probe.coef_.T)
        assert result.tokens["share"].sum() == pytest.approx(1, abs=1e-3)
        assert ("hooks" in set(result.tokens["token"])) == (site == "heads")
        adds_to_stream = site in ("resid_pre", "resid_post", "attn_out", "ln1_post.hook_normalized")
        assert ("hooks" in result.shares) == adds_to_stream, site
        if site not in ("embed", "resid_pre", "heads"):
            assert_arrays_close(get_head_parts(result, 1), get_head_parts(baseline, 1))


@parametrize_models("gemma2", "olmo2", "granite", "gpt_neox")
@pytest.mark.filterwarnings("error::tl_cyclic.errors.PlainBatchesWarning")
def test_attribute_is_unchanged_by_a_recorder_at_any_site(model):
    model = build_tiny_model(model.family)  # so that the parity check runs under the hooks
    sites = ["attn_out", "mlp_out", "heads", "resid_post", "ln_final.hook_normalized"]
    with model.hooks([hook for site in sites for hook in tc.Recorder(model, site=site).hooks]):
        actual = tc.attribute(model, TASK, confirm=1)
    expected = tc.attribute(model, TASK, confirm=1)
    assert_arrays_close(actual.parts, expected.parts)
    assert_arrays_close(actual.effects["ablated"], expected.effects["ablated"])


def test_intervene_is_unchanged_by_a_recorder_on_the_final_norm(model):
    with model.hooks(tc.Recorder(model, site="ln_final.hook_normalized").hooks):
        actual = tc.intervene(model, TASK, None)[0]
    assert_close(
        actual, torch.cat([compute_reference_log_probs(model, prompt) for prompt in TASK.prompts])
    )


@parametrize_models("gemma2", "olmo2")
def test_get_mlp_output_weights_ignores_hooks_on_the_post_norm(model):
    expected = get_mlp_output_weights(model, 1)
    user_hooks = [
        (name, lambda activation, hook: 2 * activation) for name in get_hook_names(model, "1.ln2")
    ]
    for hooks in (tc.edit_hooks(model, VECTOR.add, 1, site="mlp_out"), user_hooks):
        with model.hooks(hooks):
            assert torch.equal(get_mlp_output_weights(model, 1), expected)


def test_attribute_rejects_logits_under_an_edit_of_the_final_norm(model):
    hooks = tc.edit_hooks(model, perturb_rows, 3, site="ln_final.hook_normalized")
    with model.hooks(hooks), pytest.raises(DecompositionError, match="ln_final"):
        tc.attribute(model, TASK)


@pytest.mark.skipif(TL_VERSION < (4,), reason="needs the hook placement of TransformerLens 4")
def test_attribute_rejects_a_non_additive_model_with_or_without_an_edit():
    options = {"do_layer_norm_before": False, "ffn_dim": 48, "word_embed_proj_dim": WIDTH}
    model = wrap_in_bridge(build_tiny_transformer("opt", **options)).eval()
    probe = fit_probe(model)
    for hooks in ([], tc.edit_hooks(model, VECTOR.add, 1)):
        with model.hooks(hooks), pytest.raises(DecompositionError, match="not the sum"):
            tc.attribute(model, TASK, probe)


class AddPromptVector(tc.PromptEdit):
    def __init__(self, vectors):
        self.vectors = vectors

    def __call__(self, rows, prompts=None):
        return rows + self.vectors[prompts]

    def check(self, n_prompts):
        assert n_prompts == len(self.vectors)


@parametrize_bridges("llama", "bloom")
def test_attribute_passes_the_callers_indices_to_a_per_prompt_edit(model, monkeypatch):
    monkeypatch.setattr("tl_cyclic.studies.attribution.study._MAX_TRACE_PROMPTS", 4)
    monkeypatch.setattr("tl_cyclic.studies.attribution.study._MAX_ABLATION_PROMPTS", 2)
    task = TASK.take([0, 0, *range(1, len(TASK))])
    vectors = torch.randn(len(task), WIDTH, generator=torch.Generator().manual_seed(1))
    positions = [-1 - index % 2 for index in range(len(task))]
    probe = fit_probe(model)
    hooks = tc.edit_hooks(model, AddPromptVector(vectors), 0, position=positions)
    with model.hooks(hooks):
        actual = tc.attribute(model, task, probe, confirm=2, trace="L2H1")

    # The reference finds each prompt by its tokens, and so needs no indices.
    sequences = [model.to_tokens(prompt)[0].tolist() for prompt in task.prompts]
    batch = []

    def store_tokens(module, arguments):
        batch[:] = arguments[0].tolist()

    def add_vectors(activation, hook):
        for row, sequence in enumerate(batch):
            index = sequences.index(sequence)
            activation[row, positions[index]] += vectors[index]
        return activation

    with (
        model.register_forward_pre_hook(store_tokens),
        model.hooks([("blocks.0.hook_resid_post", add_vectors)]),
    ):
        expected = tc.attribute(model, task, probe, confirm=2, trace="L2H1")
    assert_arrays_close(actual.parts, expected.parts)
    assert_arrays_close(actual.tokens["share"], expected.tokens["share"])
    assert_arrays_close(actual.effects["patched"], expected.effects["patched"])
