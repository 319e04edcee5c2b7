"""A fitted estimator records its model, location and prompts, and rejects a mismatch."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, RobustScaler, StandardScaler

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_model, compute_reference_activation
from tl_cyclic.errors import ProvenanceError
from tl_cyclic.provenance import REGISTRY

TASK = tc.tasks.addition(place="units", shots=0).sample(120)
TRAIN, TEST = TASK.split(0.1)
TOTALS = TRAIN.table["total"]


def fit_probe(rows):
    return tc.FourierProbe(alphas=[1e-3]).fit(rows, TOTALS)


def record_and_fit(model, layer=2, **options):
    return fit_probe(tc.record(model, TRAIN, layer, **options)[layer])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_steering_matrix_excludes_training_prompts_in_every_dtype(model, dtype):
    model = build_tiny_model(model.family).to(dtype)
    probe = record_and_fit(model)
    duplicated_task = tc.Task(pd.concat([TASK.table] * 2), cycle=TASK.cycle)
    for result in (
        tc.steering_matrix(model, duplicated_task, probe, layer=2),
        tc.transfer(model, probe, TASK, layer=2, max_prompts=len(TASK)).steering,
    ):
        assert (result.n_prompts, result.n_left_out) == (len(TEST), len(TRAIN))
        assert f"{len(TEST)} held-out prompts" in result.summary()


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.numpy,
        torch.Tensor.double,
        lambda rows: pd.DataFrame(rows.numpy()),
        torch.Tensor.tolist,
    ],
)
def test_provenance_survives_indexing_and_conversion(model, convert):
    rows = np.flatnonzero(TASK.table["prompt"].isin(TRAIN.prompts))[::-1].copy()
    X = convert(tc.record(model, TASK, 2)[2][rows])
    search = GridSearchCV(tc.FourierProbe(), {"alphas": [[1.0]]}, cv=2).fit(
        X, TASK.table["total"][rows]
    )
    result = tc.steering_matrix(model, TASK, search, layer=2)
    assert (result.n_prompts, result.is_held_out) == (len(TEST), True)


def test_provenance_is_unknown_for_unrecorded_rows(model):
    REGISTRY.clear()
    X = torch.stack([compute_reference_activation(model, prompt, 2) for prompt in TRAIN.prompts])
    result = tc.steering_matrix(model, TASK, fit_probe(X), layer=2)
    assert (result.n_prompts, result.is_held_out) == (len(TEST), False)
    assert "not known to be held out" in result.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "resid_post of layer 3, not resid_post of layer 2"),
        ({"site": "mlp_out"}, "mlp_out of layer 2, not resid_post of layer 2"),
        ({"position": "offset"}, "the position 'offset', not the last token"),
        ({"prepend_bos": False}, "prompts without BOS"),
    ],
)
def test_provenance_rejects_other_location_unless_anywhere(model, options, message):
    probe = record_and_fit(model, **options)
    for call in (
        lambda: tc.steering_matrix(model, TASK, probe, layer=2, site="resid_post"),
        lambda: tc.transfer(model, probe, TASK, layer=2, site="resid_post"),
        lambda: tc.intervene(model, TEST, tc.Placebo(tc.FourierEdit(probe, by=1)), layer=2),
        lambda: probe.predict(tc.record(model, TEST, 2)[2]),
    ):
        with pytest.raises(ProvenanceError, match=f"{message}.*anywhere"):
            call()
    result = tc.steering_matrix(model, TASK, probe.anywhere(), layer=2)
    assert (result.n_prompts, result.is_held_out) == (len(TEST), True)


def test_manifold_edit_rejects_other_layer_or_weights(model):
    ring = tc.CyclicManifold().fit(tc.record(model, TRAIN, 2)[2], TRAIN.answer_indices)
    edit = tc.ManifoldEdit(ring, by=1)
    fine_tuned = build_tiny_model(model.family)
    fine_tuned.blocks[1].mlp.W_out.data.mul_(1 + torch.randn(48, 32) / 10)
    for call, message in [
        (lambda: tc.edit_hooks(model, edit, 1), "not resid_post of layer 1"),
        (lambda: tc.steer_text(model, "1", edit, gate=TASK, layer=1), "not resid_post of layer 1"),
        (lambda: tc.edit_hooks(fine_tuned, edit, 2), "other weights"),
    ]:
        with pytest.raises(ProvenanceError, match=message):
            call()
    equivalent_edits = [tc.Intervention(edit, 2), tc.Intervention(edit, 3, site="resid_pre")]
    assert_close(*tc.intervene(model, TEST, equivalent_edits))
    assert tc.edit_hooks(build_tiny_model(model.family).to(torch.bfloat16), edit, 2)


STEPS = {
    "scaled": lambda: [StandardScaler()],
    "robust": lambda: [RobustScaler(), "passthrough"],
    "reduced": lambda: [StandardScaler(), PCA(20, whiten=True)],
}


@pytest.mark.parametrize("steps", STEPS)
def test_fourier_edit_of_pipeline_sets_readouts_along_raw_patterns(model, steps):
    activations = tc.record(model, TRAIN, 2)
    test_rows = tc.record(model, TEST, 2)[2]
    pipeline = make_pipeline(*STEPS[steps](), tc.FourierProbe(alphas=[1e-3])).fit(
        activations[2].numpy(), TOTALS
    )
    edit = tc.FourierEdit(pipeline, to=7)
    expected = pipeline[-1].features_([7] * len(test_rows))
    assert_allclose(pipeline.transform(edit(test_rows).numpy()), expected, atol=1e-3)
    if steps != "reduced":
        raw = fit_probe(activations[2])
        assert_allclose(edit.probe.patterns_, raw.patterns_, atol=1e-4)
    result = tc.steering_matrix(model, TASK, pipeline, layer=2)
    assert (result.n_prompts, result.is_held_out) == (len(TEST), True)
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        tc.edit_hooks(model, edit, 1)


def test_manifold_edit_of_text_pipeline_equals_raw_edit(model):
    steps = tc.ResidualEncoder(model, 2), StandardScaler(), tc.CyclicManifold()
    pipeline = make_pipeline(*steps).fit(TRAIN.prompts, TRAIN.answer_indices)
    raw = tc.CyclicManifold().fit(tc.record(model, TRAIN, 2)[2], TRAIN.answer_indices)
    edits = [tc.ManifoldEdit(ring, to=3, start=0, fraction=0.5) for ring in (pipeline, raw)]
    assert_close(*tc.intervene(model, TEST, edits, layer=2))
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        tc.edit_hooks(model, edits[0], 1)


@pytest.mark.parametrize(
    "step", [StandardScaler(), MinMaxScaler(), RobustScaler(), Normalizer()], ids=str
)
def test_provenance_rejects_probe_without_its_scaler(model, step):
    pipeline = make_pipeline(step, tc.FourierProbe(alphas=[1e-3])).fit(
        tc.record(model, TRAIN, 2)[2].numpy(), TOTALS
    )
    with pytest.raises(ProvenanceError, match="pass the whole pipeline"):
        tc.steering_matrix(model, TEST, pipeline[-1], layer=2)
    if isinstance(step, Normalizer):
        with pytest.raises(ValueError, match="Normalizer is not linear"):
            tc.FourierEdit(pipeline, to=1)


def test_provenance_rejects_centered_rows_if_mean_is_large(model):
    def add_offset(activation, hook):
        return activation + 100

    with model.hooks(fwd_hooks=[("blocks.2.hook_resid_post", add_offset)]):
        X = tc.record(model, TRAIN, 2)[2]
        with pytest.raises(ProvenanceError, match="centered"):
            tc.steering_matrix(model, TEST, fit_probe(X - X.mean(0)), layer=2)


def test_registry_evicts_oldest_rows(model, monkeypatch):
    monkeypatch.setattr(REGISTRY, "max_rows", 2 * len(TRAIN))
    activations = tc.record(model, TRAIN)
    layers = [activations[layer] for layer in activations]
    has_location = [bool(fit_probe(X).provenance_.locations) for X in layers]
    assert has_location == [False, False, True, True]
    assert fit_probe(activations[0]).provenance_.locations
