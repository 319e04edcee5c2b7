"""`RemovePeriods` and `KeepPeriods` mean-ablate the selected readouts or their complement."""

import numpy as np
import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader, build_letter_task
from tests.synthetic_data import make_fourier_data
from tl_cyclic.edits import KeepPeriods, RemovePeriods


def test_remove_periods_and_keep_periods_ablate_readouts_with_rank_matched_placebo(tmp_path):
    X, values, _ = make_fourier_data()
    probe = tc.FourierProbe((2, 5, 10)).fit(X, values)
    rows = torch.tensor(X)
    readouts = probe.transform(X)
    is_five = probe.features_.period_index == 1
    for edit_class, is_preserved in ((RemovePeriods, ~is_five), (KeepPeriods, is_five)):
        edit = edit_class(probe, [5])
        expected = np.where(is_preserved, readouts, readouts.mean(axis=0))
        np.testing.assert_allclose(probe.transform(edit(rows)), expected, atol=1e-8)
        placebo = edit.placebo(3)
        tc.save(placebo, tmp_path / "edit")
        assert torch.equal(tc.load(tmp_path / "edit")(rows), placebo(rows))
        projection = (
            rows - placebo(rows) if edit_class is RemovePeriods else placebo(rows) - rows.mean(0)
        )
        assert torch.linalg.matrix_rank(projection, rtol=1e-5) == 2
    with pytest.raises(ValueError, match="no period 7"):
        RemovePeriods(probe, [7])


def test_remove_periods_and_keep_periods_show_necessity_and_sufficiency(model):
    reader = build_letter_reader(model)
    task = build_letter_task()
    probe = tc.FourierProbe([5]).fit(tc.record(reader, task, 2)[2], task.table["total"])

    def compute_accuracy(edit):
        with reader.hooks(tc.edit_hooks(reader, edit, 2)):
            return tc.accuracy(reader, task).overall

    assert (
        compute_accuracy(KeepPeriods(probe))
        == compute_accuracy(RemovePeriods(probe).placebo())
        == 1
    )
    assert compute_accuracy(RemovePeriods(probe)) < 0.6
