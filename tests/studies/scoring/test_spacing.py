"""The space before an answer: the default, the model's preference, and the user's override."""

import pytest
import torch

import tl_cyclic as tc
from tests.handcrafted_models import build_zeroed_model, get_token_id
from tl_cyclic.models import load_model
from tl_cyclic.tasks.templates import format_answer

DIGITS = tc.Cycle(list("123"))


@pytest.mark.parametrize(
    "text",
    [
        "1 + 2 =| 3",
        "1+2=|3",
        "It costs $|5",
        "10:|30",
        "A:| 30",
        "A - B -| C",
        'He said "|May',
        '"May"| June',
    ],
)
def test_format_answer_infers_default_leading_space(text):
    prompt, answer = text.split("|")
    assert format_answer(prompt, answer.strip()) == answer


@torch.no_grad()
def build_spacing_model(reference_model):
    """Build a model that generates "1" after ":", and " 1" after ";"."""
    model = build_zeroed_model(reference_model)
    for dimension, (current, following) in enumerate([":1", "; ", " 1"]):
        model.W_E[get_token_id(model, current), dimension] = 1
        model.W_U[dimension, get_token_id(model, following)] = 3
    return model


def test_accuracy_resolves_space_per_template_unless_overridden(model, tmp_path):
    spacing_model = build_spacing_model(model)

    def resolve_answers(task):
        return tc.accuracy(spacing_model, task).table["answer"].tolist()

    templates = ["{start}x:", "{start}x;", "{start}x,"]
    task = tc.Task.from_cycle(DIGITS, templates)
    assert resolve_answers(task)[2::3] == ["1", " 1", " 1"]
    assert resolve_answers(task.take([2])) == ["1"]
    assert resolve_answers(tc.Task.from_cycle(DIGITS, templates, space=True))[2::3] == [" 1"] * 3
    assert resolve_answers(task.with_space(False))[2::3] == ["1"] * 3
    path = tmp_path / "task.csv"
    path.write_text("prompt,answer,space\na:,1,\nb;,2,\nc:, 3,\nd;,1,no")
    assert resolve_answers(tc.tasks.read_task(path)) == ["1", " 2", " 3", "1"]


@pytest.mark.pretrained
def test_accuracy_selects_spacing_that_pretrained_model_prefers():
    model = load_model("HuggingFaceTB/SmolLM2-360M-Instruct", device="cpu")

    def compute_label_mass(task):
        return tc.accuracy(model, task).table["mass"].mean()

    task = tc.tasks.addition(range(1, 5), template="{start} + {offset} =")
    wrong_default = tc.Task(task.with_space(False).table, labels=task.labels, open_spaces=True)
    mass_with_space = compute_label_mass(task.with_space(True))
    assert compute_label_mass(task) == pytest.approx(mass_with_space)
    assert compute_label_mass(wrong_default) == pytest.approx(mass_with_space)
    assert mass_with_space > 10 * compute_label_mass(task.with_space(False))
