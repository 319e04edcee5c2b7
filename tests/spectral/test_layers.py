"""Negative layers as arguments of the results' methods."""

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal

import tl_cyclic as tc
from tests.synthetic_data import make_fourier_data
from tl_cyclic.activations import Activations
from tl_cyclic.provenance import ModelFingerprint


@pytest.fixture(scope="module")
def recording():
    """Return noise at the first of four layers, and planted periods at the last."""
    X, values, _ = make_fourier_data()
    source = ModelFingerprint(
        "synthetic", 4, X.shape[1], False, False, (), False, "resid_post", False
    )
    noise = np.random.default_rng(1).normal(size=X.shape)
    layers = {0: torch.tensor(noise).float(), source.n_layers - 1: torch.tensor(X).float()}
    return Activations(source, layers), values


def test_spectrum_counts_negative_layers_from_the_end_of_the_model(recording):
    activations, values = recording
    depth = activations.source.n_layers
    spectrum = tc.sweep(activations, values)["value"]
    assert spectrum.present(-1) == [2, 5, 10]
    assert spectrum.present(-depth) == []
    assert spectrum.finding(-1) == spectrum.finding(depth - 1)
    assert f"layer {depth - 1}" in spectrum.plot(layer=-1).get_xlabel()
    with pytest.raises(ValueError, match=f"got -2, which counts from the end of {depth} layers"):
        spectrum.notes(-2)


def test_power_spectrum_counts_negative_layers_from_the_end_of_the_model(recording):
    result = tc.power_spectrum(*recording)
    assert_frame_equal(result.strongest(layer=-1), result.strongest())
    assert_frame_equal(result.units(-recording[0].source.n_layers), result.units(0))


def test_spectrum_rejects_a_negative_layer_if_the_model_depth_is_unknown():
    X, values, _ = make_fourier_data()
    with pytest.raises(ValueError, match=r"one of \[3\], got -1.*model's depth"):
        tc.sweep({3: X}, values, [10]).present(-1)
