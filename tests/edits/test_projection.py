import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tl_cyclic.edits import Add, Project
from tl_cyclic.errors import InvalidValueError, ProvenanceError

WIDTH = 12


def sample_rows(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.normal(size=(row_count, WIDTH)) * np.geomspace(3, 0.3, WIDTH) + 1)


def compute_squared_change(edit, rows):
    return float((edit(rows) - rows).square().sum(1).mean())


@pytest.mark.parametrize("has_center", [False, True])
def test_project_equals_least_squares_for_dependent_columns_of_any_scale(has_center):
    rows = sample_rows()
    columns = sample_rows(2, seed=1).T
    center = sample_rows(1, seed=2)[0] if has_center else torch.zeros(WIDTH).double()
    basis = torch.column_stack(
        [1e-9 * columns[:, 0], 0 * center, columns[:, 1], -3 * columns[:, 1]]
    )
    edit = Project(basis, center if has_center else None)
    expected = rows + (columns @ torch.linalg.lstsq(columns, (center - rows).T).solution).T
    assert edit.rank == 2
    torch.testing.assert_close(edit(rows), expected)


def test_project_of_rank_zero_is_identity():
    rows = sample_rows()
    assert torch.equal(Project(np.zeros((WIDTH, 0)))(rows), rows)


def test_project_leaves_rows_beyond_max_distance_unchanged():
    rows = torch.tensor([[3.0, 4.0], [3.0, 400.0]])
    assert Project([[1], [0]], [1, 1], max_distance=10)(rows).tolist() == [[1, 4], [3, 400]]


def test_project_and_add_pass_gradients():
    rows, basis, center = sample_rows(3), torch.eye(WIDTH).double()[:, :2], sample_rows(1)[0]
    inputs = [value.clone().requires_grad_() for value in (rows, basis, center)]
    assert torch.autograd.gradcheck(lambda x, b, c: Add(c)(Project(b, c)(x)), inputs)


@pytest.mark.parametrize("edit", [Add(np.ones(WIDTH)), Project(np.ones((WIDTH, 1)))])
def test_project_and_add_keep_dtype_and_device_and_check_width(edit):
    rows = sample_rows()
    assert edit(rows.bfloat16()).dtype == torch.bfloat16
    assert edit(rows.to("meta")).is_meta
    placebo_change = compute_squared_change(tc.Placebo(edit), rows)
    assert placebo_change == pytest.approx(compute_squared_change(edit, rows))
    with pytest.raises(ProvenanceError, match=r"width 12.*width 5"):
        edit(rows[:, :5])


def test_add_selects_vector_by_prompt_index():
    edit = Add([[1, 0], [0, 2]])
    assert edit(torch.zeros(3, 2), np.array([1, 1, 0])).tolist() == [[0, 2], [0, 2], [1, 0]]
    with pytest.raises(InvalidValueError, match="2 vectors for 3 prompts"):
        edit(torch.zeros(3, 2))


def test_project_and_add_save_and_load(tmp_path):
    rows = sample_rows()
    edits = [Add(rows[0]), Project(rows[:2].T), Project(rows[:2].T, rows[3], max_distance=7.0)]
    tc.save(edits, tmp_path / "edits.safetensors")
    for loaded, edit in zip(tc.load(tmp_path / "edits.safetensors"), edits, strict=True):
        assert torch.equal(loaded(rows), edit(rows))


@pytest.mark.parametrize("center", [None, sample_rows().mean(0), sample_rows(1, seed=5)[0]])
@pytest.mark.parametrize("uses_moments", [False, True])
def test_sample_controls_match_squared_change_about_center(center, uses_moments):
    rows = sample_rows()
    edit = Project(sample_rows(2, seed=1).T.flip(0), center)
    moments = {"mean": rows.mean(0), "covariance": rows.T.cov(correction=0)}
    controls = edit.sample_controls(count=3, **(moments if uses_moments else {"rows": rows}))
    assert len({float(control.basis[0, 0]) for control in controls}) == 3
    for control in controls:
        expected = compute_squared_change(edit, rows)
        assert compute_squared_change(control, rows) == pytest.approx(expected, rel=1e-2)
        assert (control.basis.T @ edit.basis).abs().max() < 1e-8


def test_sample_controls_ignore_rows_beyond_max_distance():
    rows = sample_rows()
    rows[0, 3] = 1e4
    edit = Project(torch.eye(WIDTH)[:, 2:3], max_distance=50)
    [control] = edit.sample_controls(rows, 1)
    expected = compute_squared_change(edit, rows)
    assert compute_squared_change(control, rows) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Add([np.nan]), "`vector` must be finite"),
        (lambda: Add(1.0), "`vector` must have the shape"),
        (lambda: Project(np.ones(3)), r"`basis` must be \[width, rank\]"),
        (lambda: Project([[np.inf]]), "`basis` must be finite"),
        (lambda: Project(np.ones((1, 3)), np.ones(3)), r"`center` must have the shape \[1\]"),
        (lambda: Project([[1]], max_distance=0), "`max_distance` must be positive"),
        (lambda: Project([[1]]).sample_controls(covariance=[[1]]), "either `rows`"),
    ],
)
def test_project_and_add_reject_invalid_arguments(build, message):
    with pytest.raises(InvalidValueError, match=message):
        build()
