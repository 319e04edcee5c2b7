"""`ResidualEncoder` in pipelines, searches and joblib caches."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tl_cyclic as tc
from tests.model_factories import build_tiny_model, is_bridge, parametrize_models
from tl_cyclic.activations import encoder as encoder_module
from tl_cyclic.errors import TLCyclicWarning
from tl_cyclic.provenance import REGISTRY

TASK = tc.tasks.addition(range(8))
TOTAL = TASK.table["total"]


def test_residual_encoder_pipeline_matches_record_and_probe(model):
    pipeline = make_pipeline(tc.ResidualEncoder(model, layer=2), tc.FourierProbe(periods=(10,)))
    expected = cross_val_score(pipeline[-1], tc.record(model, TASK, 2)[2].numpy(), TOTAL)
    assert_allclose(cross_val_score(pipeline, TASK.prompts, TOTAL), expected, atol=1e-3)


def test_residual_encoder_shares_model_in_grid_search(model):
    pipeline = make_pipeline(tc.ResidualEncoder(model, layer=2), tc.RidgeProbe())
    search = GridSearchCV(pipeline, {"residualencoder__layer": [0, 3]}).fit(TASK.prompts, TOTAL)
    assert search.best_estimator_[0].model is clone(pipeline)[0].model is model
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert pipeline[0].layer == 2


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.DataFrame])
@pytest.mark.parametrize("site", ["resid_post", "neurons"])
def test_residual_encoder_accepts_any_container_and_names_columns(model, container, site):
    encoder = tc.ResidualEncoder(model, 1, site=site, position=1).set_output(transform="pandas")
    frame = clone(encoder).transform(container(TASK.prompts))
    assert frame.columns[3] == f"{site}_1_3"
    assert_allclose(frame, tc.record(model, TASK, 1, site=site, position=1)[1])


def test_residual_encoder_resolves_negative_layer(model):
    encoder = tc.ResidualEncoder(model, -2).set_output(transform="pandas")
    frame = encoder.fit_transform(TASK.prompts)
    assert frame.columns[0] == "resid_post_2_0"
    assert_allclose(frame, tc.record(model, TASK, 2)[2])
    assert encoder.get_location() == tc.ResidualEncoder(model, 2).get_location()
    assert encoder.get_params()["layer"] == -2


@pytest.fixture
def recorded_layers(monkeypatch):
    """List the layer of each recording that an encoder makes."""
    layers = []

    def record_and_log(model, texts, layer, **options):
        layers.append(layer)
        return tc.record(model, texts, layer, **options)

    monkeypatch.setattr(encoder_module, "record", record_and_log)
    return layers


def fit_with_memory(model, cache_directory, *steps, layer=2, prompts=TASK.prompts, **options):
    encoder = tc.ResidualEncoder(model, layer, **options)
    probe = tc.FourierProbe([10], alphas=[1.0])
    return make_pipeline(encoder, *steps, probe, memory=str(cache_directory)).fit(prompts, TOTAL)


def assert_fitted_on_current_activations(pipeline, prompts=TASK.prompts):
    expected = clone(pipeline).set_params(memory=None).fit(prompts, TOTAL)
    assert_allclose(pipeline[-1].coef_, expected[-1].coef_, atol=1e-6)


@parametrize_models("llama", "gpt2", "native rotary")
def test_residual_encoder_memory_hits_for_equal_model_and_prompts(model, tmp_path, recorded_layers):
    first_model, second_model = build_tiny_model(model.family), build_tiny_model(model.family)
    pipelines = [
        fit_with_memory(instance, tmp_path) for instance in (first_model, first_model, second_model)
    ]
    assert recorded_layers == [2]
    assert pipelines[1][0].model is first_model
    assert pipelines[2][0].model is second_model
    assert_allclose(pipelines[2].predict(TASK.prompts), pipelines[0].predict(TASK.prompts))
    assert_fitted_on_current_activations(pipelines[2])


def test_residual_encoder_memory_does_not_store_model(model, tmp_path):
    fit_with_memory(model, tmp_path)
    (output_path,) = tmp_path.rglob("output.pkl")
    activation_bytes = 4 * len(TASK) * model.cfg.d_model
    assert output_path.stat().st_size < 2 * activation_bytes + 8192


@pytest.mark.parametrize(
    "options",
    [
        {"layer": 1},
        {"site": "mlp_out"},
        {"position": -2},
        {"prepend_bos": False},
        {"prompts": TASK.prompts[::-1]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_residual_encoder_memory_misses_for_other_arguments(
    model, tmp_path, recorded_layers, options
):
    fit_with_memory(model, tmp_path)
    pipeline = fit_with_memory(model, tmp_path, **options)
    assert len(recorded_layers) == 2
    assert_fitted_on_current_activations(pipeline, options.get("prompts", TASK.prompts))


def test_residual_encoder_memory_misses_after_model_changes(model, tmp_path, recorded_layers):
    model = build_tiny_model(model.family)
    fit_with_memory(model, tmp_path)
    model.blocks[1].mlp.W_out.data[5, 7] += 1
    fit_with_memory(model, tmp_path)
    model.cfg.default_prepend_bos = not model.cfg.default_prepend_bos
    fit_with_memory(model, tmp_path)
    model.tokenizer.add_tokens(["unused token"])
    pipeline = fit_with_memory(model, tmp_path)
    assert len(recorded_layers) == 4
    assert_fitted_on_current_activations(pipeline)


def test_residual_encoder_memory_distinguishes_attached_edits(model, tmp_path, recorded_layers):
    probe = fit_with_memory(model, tmp_path, layer=1)[-1]
    fit_with_memory(model, tmp_path)
    for shift in (1, 2):
        recorded_layers.clear()
        with model.hooks(tc.edit_hooks(model, tc.FourierEdit(probe, by=shift), 1)):
            fit_with_memory(model, tmp_path)
            pipeline = fit_with_memory(model, tmp_path)
            assert recorded_layers == [2]
            assert_fitted_on_current_activations(pipeline)


EDIT_SETTINGS = {"scale": 1.0}


def scale_by_global(activation, hook=None):
    return activation * EDIT_SETTINGS["scale"]


@pytest.mark.parametrize("is_edit", [True, False], ids=["edit", "hook"])
def test_residual_encoder_memory_never_reuses_rows_under_user_code(
    model, tmp_path, monkeypatch, is_edit
):
    hooks = [("blocks.1.hook_resid_post", scale_by_global)]
    with model.hooks(tc.edit_hooks(model, scale_by_global, 1) if is_edit else hooks):
        for scale in (2.0, 3.0):
            monkeypatch.setitem(EDIT_SETTINGS, "scale", scale)
            with pytest.warns(TLCyclicWarning, match="`memory` cannot reuse"):
                pipeline = fit_with_memory(model, tmp_path)
            assert_fitted_on_current_activations(pipeline)


@pytest.mark.parametrize("steps", [[], [StandardScaler()]], ids=["raw", "scaled"])
def test_residual_encoder_memory_keeps_provenance(model, tmp_path, recorded_layers, steps):
    fit_with_memory(model, tmp_path, *steps)
    REGISTRY.clear()  # as in a new process
    provenance = tc.FourierEdit(fit_with_memory(model, tmp_path, *steps), by=1).provenance
    assert recorded_layers == [2]
    assert [location.layer for location in provenance.locations] == [2]
    assert_allclose(provenance.prompts, np.unique(tc.record(model, TASK, 2).prompt_keys), rtol=0)


def test_residual_encoder_memory_records_each_training_fold_once_in_search(
    model, tmp_path, recorded_layers
):
    pipeline = make_pipeline(tc.ResidualEncoder(model, 2), tc.RidgeProbe())
    grid = {"ridgeprobe__alphas": [[0.1], [1.0], [10.0]]}
    expected = GridSearchCV(pipeline, grid, cv=2, refit=False).fit(TASK.prompts, TOTAL)
    recorded_layers.clear()
    pipeline.set_params(memory=str(tmp_path))
    search = GridSearchCV(pipeline, grid, cv=2, refit=False).fit(TASK.prompts, TOTAL)
    assert len(recorded_layers) == 2 + 2 * 3  # the training folds, and each candidate's test folds
    expected_scores = expected.cv_results_["mean_test_score"]
    assert_allclose(search.cv_results_["mean_test_score"], expected_scores)
    scores = cross_val_score(
        pipeline.set_params(ridgeprobe__alphas=[0.1]), TASK.prompts, TOTAL, cv=2
    )
    assert scores.mean() == pytest.approx(expected_scores[0])


def test_residual_encoder_pickle_outside_memory_contains_model(model, tmp_path):
    encoder = fit_with_memory(model, tmp_path)[0]
    assert copy.copy(encoder).model is model
    if not is_bridge(model):
        restored = pickle.loads(pickle.dumps(encoder))
        assert restored.model is not model
        assert torch.equal(restored.model.W_E, model.W_E)
