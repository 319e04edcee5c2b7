"""An edit that is built from a pipeline sets the values that the pipeline itself predicts."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import tl_cyclic as tc

VALUES = np.arange(60) % 10
FEATURES = np.c_[np.cos(VALUES * np.pi / 5), np.sin(VALUES * np.pi / 5)]
RNG = np.random.default_rng(0)
X = FEATURES @ RNG.normal(0, 2, (2, 8)) + RNG.normal(3, 0.05, (60, 8))

ESTIMATORS = {
    "probe": (lambda: tc.FourierProbe([10]), tc.FourierEdit),
    "manifold": (tc.CyclicManifold, tc.ManifoldEdit),
}


def fit_and_edit(steps, estimator, rows):
    """Return the fitted pipeline, and `X` shifted by 3 through it."""
    build_estimator, edit_class = ESTIMATORS[estimator]
    pipeline = make_pipeline(*steps, build_estimator()).fit(rows, VALUES)
    return pipeline, edit_class(pipeline, by=3)(torch.tensor(X))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    "step_class", [StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler, PCA]
)
def test_pipeline_with_in_place_step_steers(step_class, estimator):
    pipeline, edited = fit_and_edit([step_class(copy=False)], estimator, X.copy())
    assert_allclose(edited, fit_and_edit([step_class()], estimator, X)[1], atol=1e-6)
    assert_array_equal(pipeline.predict(edited.numpy()), (VALUES + 3) % 10)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "steps",
    [[StandardScaler()], [MinMaxScaler(copy=False)], [StandardScaler(), PCA(4, svd_solver="full")]],
    ids=["standard", "in_place", "pca"],
)
def test_pipeline_fitted_on_tensors_steers(steps, dtype, estimator, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with config_context(array_api_dispatch=True):
        pipeline, edited = fit_and_edit(steps, estimator, torch.tensor(X, dtype=dtype))
        assert_array_equal(pipeline.predict(edited.to(dtype, copy=True)), (VALUES + 3) % 10)
    assert isinstance(pipeline[0].scale_, torch.Tensor)
    edit_without_dispatch = ESTIMATORS[estimator][1](pipeline, by=3)
    assert_allclose(edit_without_dispatch(torch.tensor(X)), edited)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_pipeline_fitted_on_dataframe_steers(estimator):
    frame = pd.DataFrame(X).add_prefix("unit_")
    steps = [StandardScaler().set_output(transform="pandas"), PCA(4)]
    pipeline, edited = fit_and_edit(steps, estimator, frame)
    predicted = pipeline.predict(pd.DataFrame(edited.numpy(), columns=frame.columns))
    assert_array_equal(predicted, (VALUES + 3) % 10)
