"""Properties of every built-in edit, with every method and option."""

from itertools import product

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tl_cyclic.edits import ABLATIONS, MANIFOLD_METHODS
from tl_cyclic.edits.fourier import METHODS as FOURIER_METHODS

WIDTH = 8
GENERATOR = np.random.default_rng(0)
LABELS = np.arange(70) % 7
ANGLES = 2 * np.pi * LABELS / 7
FEATURES = np.column_stack([np.cos(ANGLES), np.sin(ANGLES), 0.3 * np.cos(2 * ANGLES)])
ACTIVATIONS = FEATURES @ GENERATOR.normal(size=(3, WIDTH))
ACTIVATIONS += 0.1 * GENERATOR.normal(size=ACTIVATIONS.shape)
# The last row projects onto the end of the open curve.
ROWS = np.vstack([ACTIVATIONS[[2, 5]], 1.4 * ACTIVATIONS[0] - 0.4 * ACTIVATIONS[1]])


def build_manifold_edits():
    manifolds = {
        "closed": tc.CyclicManifold(period=7),
        "open": tc.CyclicManifold(closed=False),
        "reduced": tc.CyclicManifold(period=7, n_components=4),
    }
    moves = [
        {"by": 2},
        {"by": [-1.5, 3, 1], "fraction": 0.4},
        {"to": 4},
        {"to": [6, 1, 3], "fraction": [0.3, 0.6, 0.9]},
        {"to": 4, "start": 1, "fraction": 0.5},
    ]
    for name, manifold in manifolds.items():
        manifold.fit(ACTIVATIONS, LABELS)
        for method, move in product(MANIFOLD_METHODS, moves):
            if (name, method) != ("open", "rotate"):
                yield tc.ManifoldEdit(manifold, method=method, **move)


def build_edits():
    probe = tc.FourierProbe([7]).fit(ACTIVATIONS, LABELS)
    moves = [{"to": 3}, {"by": 2}, {"to": [1, 2, 3]}, {"by": [1, 2, 3], "strength": 2}]
    for method, move in product(FOURIER_METHODS, moves):
        yield tc.FourierEdit(probe, method=method, **move)
    for edit_class, seed in product([tc.edits.RemovePeriods, tc.edits.KeepPeriods], [None, 0]):
        yield edit_class(probe, seed=seed)
    for how in ABLATIONS:
        yield tc.edits.Ablation([0, 3], how, mean=ACTIVATIONS.mean(axis=0))
    basis = np.linalg.qr(ACTIVATIONS[:2].T).Q
    for subspace, sources in product([basis, None], [ACTIVATIONS[9], ACTIVATIONS[7:10]]):
        yield tc.edits.Swap(subspace, sources)
    for vector in (ACTIVATIONS[9], ACTIVATIONS[7:10]):
        yield tc.edits.Add(vector)
    for center in (None, ACTIVATIONS[9]):
        yield tc.edits.Project(ACTIVATIONS[:2].T, center)
    curve = tc.CurveProbe(period=7).fit(ACTIVATIONS, LABELS)
    yield tc.ManifoldEdit(curve, by=[1.5, 2, 3])
    manifold_edits = list(build_manifold_edits())
    yield from manifold_edits
    yield tc.Placebo(tc.FourierEdit(probe, to=[1, 2, 3]))
    yield tc.Placebo(tc.ManifoldEdit(manifold_edits[0].manifold, by=2))


EDITS = list(build_edits())
all_edits = pytest.mark.parametrize("edit", EDITS, ids=repr)


def test_edit_list_has_every_public_edit_class():
    public = [getattr(package, name) for package in (tc, tc.edits) for name in package.__all__]
    classes = {value for value in public if isinstance(value, type)}
    edit_classes = {
        value
        for value in classes - {tc.PromptEdit}
        if any("__call__" in vars(base) for base in value.__mro__)
    }
    assert edit_classes == set(map(type, EDITS))


@all_edits
def test_edit_gradient_matches_finite_differences(edit):
    rows = torch.tensor(ROWS, requires_grad=True)
    assert torch.autograd.gradcheck(edit, rows, atol=1e-6, rtol=1e-4)
    assert torch.equal(edit(rows).detach(), edit(rows.detach()))


@pytest.mark.parametrize("method", ["project", "keep_offset", "rotate"])
def test_manifold_edit_second_derivative_matches_finite_differences(method):
    manifold = tc.CyclicManifold(period=7).fit(ACTIVATIONS, LABELS)
    edit = tc.ManifoldEdit(manifold, by=2, method=method)
    torch.manual_seed(0)
    assert torch.autograd.gradgradcheck(edit, torch.tensor(ROWS, requires_grad=True))


@all_edits
def test_edit_accepts_numpy_rows(edit):
    reversed_view = ROWS[::-1]
    assert torch.equal(edit(reversed_view), edit(torch.tensor(reversed_view.copy())))
    integers = (10 * ROWS).astype(int)
    assert torch.equal(edit(integers), edit(torch.tensor(integers).float()))
