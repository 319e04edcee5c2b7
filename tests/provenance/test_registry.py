"""Recorded rows keep their provenance through conversions, files and scalers."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

import tl_cyclic as tc
from tl_cyclic.activations import Activations
from tl_cyclic.errors import ProvenanceError
from tl_cyclic.provenance import REGISTRY

TASK = tc.tasks.addition(range(8))
TOTALS = TASK.table["total"].to_numpy()
TRAIN_INDICES = np.random.default_rng(0).permutation(len(TASK))[:48]


@pytest.fixture(autouse=True)
def clear_registry():
    REGISTRY.clear()


def build_probe():
    return tc.FourierProbe([10], alphas=[1.0])


def assert_training_provenance(provenance, prompt_keys):
    assert [location.layer for location in provenance.locations] == [2]
    assert_array_equal(
        np.flatnonzero(np.isin(prompt_keys, provenance.prompts).any(1)), np.sort(TRAIN_INDICES)
    )


def record_training_rows(model, **options):
    """Return a copy of some rows of layer 2 and all prompt keys, and release the recording."""
    activations = tc.record(model, TASK, [1, 2, 3], **options)
    return dict(activations)[2][TRAIN_INDICES], activations.prompt_keys


CONVERSIONS = {
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "bfloat16_to_numpy": lambda rows: rows.bfloat16().float().cpu().numpy(),
    "numpy_float16": lambda rows: rows.numpy().astype(np.float16),
    "float16_dataframe": lambda rows: pd.DataFrame(rows.half().numpy()),
    "nullable_dataframe": lambda rows: pd.DataFrame(rows.numpy()).convert_dtypes(),
    "fortran_order": lambda rows: np.asfortranarray(rows.numpy()),
    "mixed_concatenation": lambda rows: torch.cat([rows[:20], rows[20:].half()]),
    "list_of_rows": list,
    "requires_grad": torch.Tensor.requires_grad_,
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_provenance_survives_conversion(model, conversion):
    rows, prompt_keys = record_training_rows(model)
    probe = build_probe().fit(CONVERSIONS[conversion](rows), TOTALS[TRAIN_INDICES])
    assert_training_provenance(probe.provenance_, prompt_keys)
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        probe.predict(CONVERSIONS[conversion](tc.record(model, TASK, 1)[1]))


def test_provenance_survives_csv_file(model, tmp_path):
    rows, prompt_keys = record_training_rows(model)
    pd.DataFrame(rows.numpy()).to_csv(tmp_path / "rows.csv", index=False)
    probe = build_probe().fit(pd.read_csv(tmp_path / "rows.csv"), TOTALS[TRAIN_INDICES])
    assert_training_provenance(probe.provenance_, prompt_keys)


def test_provenance_survives_save_and_load(model, tmp_path):
    tc.save(tc.record(model, TASK, 2), tmp_path / "rows.safetensors")
    REGISTRY.clear()
    activations = tc.load(tmp_path / "rows.safetensors")
    probe = build_probe().fit(activations[2][TRAIN_INDICES].half(), TOTALS[TRAIN_INDICES])
    assert_training_provenance(probe.provenance_, activations.prompt_keys)


def fit_pipeline_provenance(step, rows):
    pipeline = make_pipeline(step, build_probe()).fit(rows, TOTALS[TRAIN_INDICES])
    return tc.FourierEdit(pipeline, by=1).provenance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "scaler", [StandardScaler(copy=False), MinMaxScaler(), RobustScaler()], ids=str
)
def test_scaler_provenance_outlives_recording(model, scaler, dtype):
    rows, prompt_keys = record_training_rows(model)
    provenance = fit_pipeline_provenance(scaler, rows.to(dtype).float().numpy())
    assert_training_provenance(provenance, prompt_keys)


@pytest.mark.parametrize("step", [StandardScaler(), PCA(10)], ids=str)
def test_pipeline_provenance_from_disk_recording(model, tmp_path, step):
    rows, prompt_keys = record_training_rows(model, folder=tmp_path)
    assert_training_provenance(fit_pipeline_provenance(step, rows.numpy()), prompt_keys)


def test_pipeline_provenance_is_unknown_after_files_are_deleted(model, tmp_path):
    rows, _ = record_training_rows(model, folder=tmp_path)
    (tmp_path / "layer_2.npy").unlink()
    assert fit_pipeline_provenance(PCA(10), rows.numpy()).locations == ()


def test_pca_provenance_needs_only_a_view_of_recording(model):
    activations = tc.record(model, TASK, 2)
    prompt_keys = activations.prompt_keys
    view = activations[2].numpy()
    del activations
    rows = view[TRAIN_INDICES]
    assert_training_provenance(fit_pipeline_provenance(PCA(10), rows), prompt_keys)
    del view  # the registry must not keep the recording in memory
    assert fit_pipeline_provenance(PCA(10), rows).locations == ()


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
@pytest.mark.parametrize(
    "estimator", [tc.RidgeProbe(), tc.FourierProbe(), tc.CyclicManifold()], ids=str
)
def test_estimator_rejects_one_row_from_other_layer(model, estimator, method):
    activations = tc.record(model, TASK, [1, 2])
    labels = TOTALS % 5
    call = getattr(estimator.fit(activations[2], labels), method)
    arguments = [labels] if method == "score" else []
    rows = activations[2].clone()
    rows[-1] += 1  # a row that was never recorded is accepted
    call(rows, *arguments)
    rows[40] = activations[1][40]
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        call(rows, *arguments)


def test_registry_does_not_match_sparse_rows_by_zeros(model):
    recording = tc.record(model, TASK, [1, 2])
    layers = {layer: (rows - rows.quantile(0.97)).relu() for layer, rows in recording.items()}
    layers[1][0] = 0
    layers[2][TRAIN_INDICES[0]] = 0
    activations = Activations(recording.source, layers, recording.token, recording.prompt_keys)
    rows = dict(activations)[2][TRAIN_INDICES].numpy()
    probe = build_probe().fit(rows, TOTALS[TRAIN_INDICES])
    assert [location.layer for location in probe.provenance_.locations] == [2]
    probe.predict(activations[1][:1])
    provenance = fit_pipeline_provenance(StandardScaler(), rows)
    assert [location.layer for location in provenance.locations] == [2]
    assert np.isin(recording.prompt_keys, provenance.prompts).any(1)[TRAIN_INDICES].all()


@pytest.mark.parametrize("dtype", [bool, int, np.float32])
@pytest.mark.parametrize("encoding", ["firing", "one_hot"])
def test_detect_scaling_ignores_indicator_features(encoding, dtype):
    firing = np.random.default_rng(0).random((len(TOTALS), 15)) < 0.5
    X = (firing if encoding == "firing" else np.eye(15)[TOTALS]).astype(dtype)
    provenance = build_probe().fit(X, TOTALS).provenance_
    assert (provenance.is_rescaled, provenance.max_row_norm) == (False, None)
    assert build_probe().fit(StandardScaler().fit_transform(X), TOTALS).provenance_.is_rescaled


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_detect_scaling_handles_constant_columns_and_casts(dtype):
    X = np.random.default_rng(0).normal(3, 2, (len(TOTALS), 60))
    X[:, :40] = 0
    for rows, expected in ((X, False), (StandardScaler().fit_transform(X), True)):
        probe = build_probe().fit(torch.tensor(rows).to(dtype), TOTALS)
        assert probe.provenance_.is_rescaled == expected
