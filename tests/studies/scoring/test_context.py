"""The study context, and the rules for `layer` and `layers`."""

from dataclasses import replace

import pandas as pd
import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import N_LAYERS
from tl_cyclic.models import merge_layer_arguments
from tl_cyclic.provenance import Provenance
from tl_cyclic.studies.scoring import StudyContext, infer_layer

TASK = tc.Task.from_cycle(tc.Cycle(list("abc")), ["{start}:", "x {start},"])


@pytest.mark.parametrize("prepend_bos", [True, False])
def test_study_context_score_and_record_matches_separate_calls(model, prepend_bos):
    context = StudyContext(model, prepend_bos=prepend_bos)
    accuracy, activations = context.score_and_record(TASK, [1], "mlp_out", -2)
    expected = tc.record(model, TASK, 1, site="mlp_out", position=-2, prepend_bos=prepend_bos)
    torch.testing.assert_close(activations[1], expected[1])
    torch.testing.assert_close(context.record(TASK, 1, "mlp_out", -2)[1], expected[1])
    expected_table = tc.accuracy(model, TASK, prepend_bos=prepend_bos).table
    pd.testing.assert_frame_equal(accuracy.table, expected_table)


def test_study_context_resolves_negative_layers(model):
    context = StudyContext(model)
    assert context.resolve_layers([-1, 0, N_LAYERS - 1]) == [N_LAYERS - 1, 0]
    assert context.resolve_layer(-N_LAYERS) == 0
    with pytest.raises(ValueError, match=str(-N_LAYERS - 1)):
        context.resolve_layer(-N_LAYERS - 1)
    with pytest.raises(TypeError, match="`layer` must be an int"):
        context.resolve_layer(None)


def test_merge_layer_arguments_accepts_one_keyword():
    assert merge_layer_arguments(0, None) == 0
    assert merge_layer_arguments(None, [1, 2]) == [1, 2]
    assert merge_layer_arguments(None, None) is None
    with pytest.raises(ValueError, match=r"not both; got layer=0 and layers=\[0\]"):
        merge_layer_arguments(0, [0])


def test_infer_layer_prefers_location_at_requested_site(model):
    probe = tc.FourierProbe([3]).fit(tc.record(model, TASK, 1)[1], TASK.answer_indices)
    output = probe.provenance_.locations[0]
    next_input = replace(output, layer=2, source=replace(output.source, site="resid_pre"))
    provenance = Provenance((output, next_input))
    assert infer_layer(provenance, "resid_post") == 1
    assert infer_layer(provenance, "resid_pre") == 2
    with pytest.raises(ValueError, match=r"`layer` is required.*layers \[1, 2\]"):
        infer_layer(provenance, "mlp_out")
    with pytest.raises(ValueError, match=r"`layer` is required.*layers \[\]"):
        infer_layer(Provenance(), "resid_post")
