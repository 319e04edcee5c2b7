"""Random control subspaces are orthogonal to a basis, and hold the same variance."""

import numpy as np
import pytest

from tl_cyclic.edits import sample_matched_bases


def measure_variance(activations, basis):
    return (activations @ basis).var(axis=0).sum()


@pytest.mark.parametrize("row_count", [20, 300])
@pytest.mark.parametrize("columns", [[0, 1], [3, 9], [30, 31]])
def test_sample_matched_bases_match_variance(row_count, columns):
    rng = np.random.default_rng(0)
    activations = 50 + rng.normal(size=(row_count, 40)) * np.arange(1, 41) ** -0.4
    basis = np.eye(40)[:, columns]
    controls = sample_matched_bases(activations, basis, 3, rng)
    for control in controls:
        joint = np.hstack([basis, control])
        assert np.allclose(joint.T @ joint, np.eye(joint.shape[1]))
        expected = measure_variance(activations, basis)
        assert measure_variance(activations, control) == pytest.approx(expected, rel=1e-2)
    assert not np.allclose(*(control @ control.T for control in controls[:2]))


def test_sample_matched_bases_span_remainder_of_dominant_basis():
    rng = np.random.default_rng(0)
    activations = rng.normal(size=(50, 6)) * [100, 1, 1, 1, 1, 1]
    (control,) = sample_matched_bases(activations, np.eye(6)[:, :1], 1, rng)
    assert np.allclose(control @ control.T, np.diag([0, 1, 1, 1, 1, 1]))


def test_sample_matched_bases_are_empty_without_variance():
    (control,) = sample_matched_bases(
        np.ones((1, 4)), np.eye(4)[:, :1], 1, np.random.default_rng(0)
    )
    assert control.shape == (4, 0)
