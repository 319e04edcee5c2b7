"""Input that exceeds a limit is rejected before the model runs."""

from itertools import count, repeat

import numpy as np
import pytest

import tl_cyclic as tc
from tests.synthetic_data import make_fourier_data
from tl_cyclic.engine import scheduler

LARGE_TASK = tc.Task.from_cycle(tc.Cycle(map(str, range(300))), ["{start},", "x {start},"])
DAYS = tc.tasks.weekdays()
PROBE = tc.FourierProbe().fit(*make_fourier_data()[:2])
OVERSIZED_CALLS = {
    "walk_steps": lambda model: tc.walk(model, LARGE_TASK, steps=1000, layer=range(4)),
    "intervene_edits": lambda model: tc.intervene(model, DAYS, repeat(None)),
    "steering_matrix_targets": lambda model: tc.steering_matrix(
        model, DAYS, PROBE, layer=1, targets=count()
    ),
    "find_subspace_rank": lambda model: tc.find_subspace(model, DAYS, rank=count(1)),
    "find_subspace_steps": lambda model: tc.find_subspace(model, DAYS, steps=10**9),
    "fourier_study_swept": lambda model: tc.studies.fourier_study(model, DAYS, swept=count(2)),
    "sweep_periods": lambda model: tc.sweep(np.eye(30), range(30), range(2, 10**9)),
    "weekdays_shots": lambda model: tc.tasks.weekdays(range(10**5), spelling="digits", shots=5000),
}


@pytest.mark.parametrize("name", OVERSIZED_CALLS)
def test_oversized_input_is_rejected_before_the_model_runs(model, name, monkeypatch):
    monkeypatch.delattr(scheduler, "create_runner")
    with pytest.raises(ValueError, match=r"limit|[Aa]t most|from \d to"):
        OVERSIZED_CALLS[name](model)
