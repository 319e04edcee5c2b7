"""Check that layer arguments mean the same in every public call."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.model_factories import N_LAYERS, WIDTH, parametrize_bridges

TASK = tc.Task.from_cycle(tc.Cycle(list("abcde")), ["{start}:", "{start};", "{start},"])


def test_save_resolves_negative_layer(model, tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, WIDTH))
    probe = tc.RidgeProbe().fit(rows, rows[:, 0])
    path = tmp_path / "probe.safetensors"
    tc.save(probe, path, source=model, layer=-1)
    assert [location.layer for location in tc.load(path).provenance_.locations] == [N_LAYERS - 1]
    for layer in (N_LAYERS, -N_LAYERS - 1):
        with pytest.raises(ValueError, match=f"got layer={layer}"):
            tc.save(probe, path, source=model, layer=layer)
    with pytest.raises(ValueError, match="needs `source`"):
        tc.save(probe, path, layer=-1)


@pytest.mark.parametrize("layers", ["-1", True])
def test_record_rejects_layer_that_is_not_an_integer(model, layers):
    with pytest.raises(TypeError, match=repr(layers)):
        tc.record(model, "a", layers)


@parametrize_bridges("llama")
def test_neurons_and_experts_accept_layers_keyword(model):
    assert tc.Experts(layers=[-1]) == tc.Experts([-1])
    rates = tc.studies.firing_rates(model, ["a"], tc.Neurons(layers=[-1]))
    assert {name.partition("N")[0] for name in rates.index} == {f"L{N_LAYERS - 1}"}
    with pytest.raises(ValueError, match="not both"):
        tc.Neurons(0, layers=[1])


def test_steering_matrix_and_transfer_infer_site(model):
    train, test = TASK.split(by="template")
    rows = tc.record(model, train, 2, site="mlp_out")[2]
    probe = tc.FourierProbe([5], alphas=[1e-3]).fit(rows, train.table["total"])
    hook_site = {"layer": 2, "site": "mlp_out"}
    expected = tc.steering_matrix(model, test, probe, **hook_site).table
    assert_frame_equal(tc.steering_matrix(model, test, probe).table, expected)
    expected = tc.transfer(model, probe, test, **hook_site).table
    assert_frame_equal(tc.transfer(model, probe, test).table, expected)
