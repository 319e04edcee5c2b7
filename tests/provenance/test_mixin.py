"""An estimator shows its provenance in its repr, and a user can state it."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr

import tl_cyclic as tc
from tests.model_factories import N_LAYERS, WIDTH
from tests.synthetic_data import make_fourier_data
from tl_cyclic.errors import ProvenanceError, TLCyclicError

X, VALUES, _ = make_fourier_data([5], n_rows=60, width=WIDTH)
LABELS = VALUES % 5
PROBE = tc.FourierProbe([5]).fit(X, LABELS)
TASK = tc.tasks.addition(range(4))
TOTALS = TASK.table["total"].to_numpy()
all_estimators = pytest.mark.parametrize(
    "estimator", [tc.RidgeProbe(), tc.FourierProbe([5]), tc.CyclicManifold()], ids=str
)


@all_estimators
def test_provenance_mixin_repr_shows_recorded_location(model, estimator):
    rows = tc.record(model, TASK, 2, site="mlp_out")[2]
    fitted = clone(estimator).fit(rows, TOTALS % 5)
    location = f"{model.cfg.model_name}, mlp_out of layer 2, the last token"
    assert repr(fitted) == f"{estimator!r} <fitted on {location}>"
    assert "fitted on" not in repr(estimator)
    for unlocated in (clone(fitted), fitted.anywhere(), clone(estimator).fit(X, LABELS)):
        assert repr(unlocated) == repr(estimator)


def test_provenance_mixin_repr_abbreviates_many_locations(model):
    rows = torch.cat(list(tc.record(model, TASK).values()))
    text = repr(tc.RidgeProbe().fit(rows, np.tile(TOTALS, N_LAYERS)))
    assert text.count("resid_post of layer") == 3
    assert text.endswith(f"; and {N_LAYERS - 3} more>")


def test_provenance_mixin_leaves_pipeline_repr_unchanged(model):
    pipeline = make_pipeline(tc.FourierProbe([5])).fit(tc.record(model, TASK, 2)[2], TOTALS)
    assert repr(pipeline) == "Pipeline(steps=[('fourierprobe', FourierProbe(periods=[5]))])"
    assert "FourierProbe" in estimator_html_repr(pipeline)


@all_estimators
def test_with_provenance_returns_copy_restricted_to_location(model, estimator):
    fitted = clone(estimator).fit(X, LABELS)
    located = fitted.with_provenance(model, -2)
    layer = N_LAYERS - 2
    assert fitted.provenance_.locations == ()
    assert f"resid_post of layer {layer}, the last token" in repr(located)
    assert_array_equal(located.predict(X), fitted.predict(X))
    activations = tc.record(model, TASK, [0, layer])
    located.predict(activations[layer])
    with pytest.raises(ProvenanceError, match="not resid_post of layer 0"):
        located.predict(activations[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "mlp_out"}, "mlp_out of layer 2, not resid_post of layer 2"),
        ({"position": 1}, "the position 1, not the last token"),
        ({"position": "offset"}, "the position 'offset', not the last token"),
        ({"has_bos": False}, "prompts without BOS"),
    ],
)
def test_with_provenance_options_restrict_edits(model, options, message):
    edit = tc.FourierEdit(PROBE.with_provenance(model, 2, **options), by=1)
    with pytest.raises(ProvenanceError, match=message):
        tc.intervene(model, TASK, edit, layer=2)


def test_with_provenance_accepts_every_token_for_all_positions(model):
    edit = tc.FourierEdit(PROBE.with_provenance(model, 2, position="all"), by=1)
    tc.intervene(model, TASK, [tc.Intervention(edit, 2, position=index) for index in (1, -1)])


def test_with_provenance_survives_save_and_pickle(model, tmp_path):
    probe = PROBE.with_provenance(model, np.int64(1), site="mlp_out", position=np.int64(2))
    tc.save(probe, tmp_path / "probe.safetensors")
    for loaded in (tc.load(tmp_path / "probe.safetensors"), pickle.loads(pickle.dumps(probe))):
        assert loaded.provenance_.locations == probe.provenance_.locations
        assert "mlp_out of layer 1, the position 2" in repr(loaded)


def test_with_provenance_survives_pipeline_folding(model):
    pipeline = make_pipeline(StandardScaler(), tc.FourierProbe([5])).fit(X, LABELS)
    located = make_pipeline(pipeline[0], pipeline[1].with_provenance(model, 2))
    edit = tc.FourierEdit(located, by=1)
    tc.intervene(model, TASK, edit, layer=2)
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        tc.edit_hooks(model, edit, 1)


def test_with_provenance_overrides_recorded_location_only_after_anywhere(model):
    probe = tc.RidgeProbe().fit(tc.record(model, TASK, 2)[2], TOTALS)
    with pytest.raises(ProvenanceError, match="not resid_post of layer 1"):
        probe.with_provenance(model, 1)
    relocated = probe.anywhere().with_provenance(model, 1)
    assert relocated.provenance_.locations[0].layer == 1
    assert_array_equal(relocated.provenance_.prompts, probe.provenance_.prompts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "neurons"}, f"width {WIDTH}, but site='neurons' has width"),
        ({"layer": N_LAYERS}, "layer"),
        ({"layer": -N_LAYERS - 1}, "layer"),
        ({"site": "resid"}, "resid"),
        ({"position": [1, 2]}, "`position` must be"),
        ({"has_bos": "yes"}, "`has_bos` must be"),
    ],
)
def test_with_provenance_rejects_invalid_arguments(model, options, message):
    with pytest.raises(TLCyclicError, match=message):
        PROBE.with_provenance(model, **{"layer": 1} | options)


def test_with_provenance_rejects_unfitted_estimator(model):
    with pytest.raises(NotFittedError):
        tc.FourierProbe().with_provenance(model, 1)
