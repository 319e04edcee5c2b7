"""An explicit `layer`, `site` or `position` must equal that of an Intervention."""

import pytest
import torch

import tl_cyclic as tc

PROMPTS = ["one", "two"]
CALLS = {
    "intervene": lambda model, edit, **options: tc.intervene(model, PROMPTS, edit, **options),
    "edit_hooks": tc.edit_hooks,
    "steer_text": lambda model, edit, **options: tc.steer_text(
        model, PROMPTS, edit, gate=list("abc"), max_new_tokens=1, **options
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("name", "value"), [("layer", 0), ("site", "resid_post")])
def test_intervention_rejects_a_conflicting_layer_or_default_site(model, call, name, value):
    intervention = tc.Intervention(torch.neg, 2, site="mlp_out")
    with pytest.raises(ValueError, match=f"{name}={value!r} conflicts"):
        CALLS[call](model, intervention, **{name: value})


@pytest.mark.parametrize("call", ["intervene", "edit_hooks"])
@pytest.mark.parametrize("position", [0, "all", [1, 2]])
def test_intervention_rejects_a_conflicting_default_position(model, call, position):
    intervention = tc.Intervention(torch.neg, 2) + tc.Intervention(torch.neg, 2, position=position)
    with pytest.raises(ValueError, match="position=-1 conflicts"):
        CALLS[call](model, intervention, position=-1)


def test_intervene_accepts_arguments_equal_to_the_intervention(model):
    intervention = tc.Intervention(torch.neg, 2, site="mlp_out", position=[1, 2])
    options = {"layer": 2, "site": "hook_mlp_out", "position": (1, 2)}
    expected = tc.intervene(model, PROMPTS, intervention)
    assert torch.equal(tc.intervene(model, PROMPTS, intervention, **options), expected)
