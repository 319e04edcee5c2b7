"""Answer scoring, against the chain rule over plain forward passes."""

import pytest
import torch

import tl_cyclic as tc
from tests.model_factories import compute_reference_answer_log_prob, parametrize_models
from tl_cyclic.tokenization import AnswerScorer

PROMPTS = ["Play", "Head due"]


def compute_probabilities(model, answers):
    actual = tc.intervene(model, PROMPTS, [None], answers=answers)[0].double().exp()
    reference = [
        [compute_reference_answer_log_prob(model, text, answer) for answer in answers]
        for text in PROMPTS
    ]
    return actual, torch.tensor(reference).double().exp()


@parametrize_models("llama", "bloom")
def test_intervene_excludes_extensions_from_answer_probability(model):
    actual, reference = compute_probabilities(model, [" C", " C#", " C##", " Cb", " D"])
    c, sharp, double_sharp, flat, d = reference.T
    expected = torch.stack([c - sharp - flat, sharp - double_sharp, double_sharp, flat, d], dim=1)
    torch.testing.assert_close(actual, expected, rtol=3e-5, atol=0)
    assert ((c - actual[:, 0]) / c > 1e-4).all()


def test_intervene_distinguishes_answers_with_same_first_token(model):
    actual, reference = compute_probabilities(model, [" northeast", " northwest", " nothing"])
    torch.testing.assert_close(actual, reference, rtol=1e-4, atol=0)


def test_intervene_rejects_answer_that_joins_prompt(model):
    with pytest.raises(ValueError, match="joins the end of the prompt 'Play ' to the answer 'C'"):
        tc.intervene(model, ["Play", "Play "], [None], answers=["D", "C"])


def test_answer_scorer_selects_longest_greedy_answer():
    scorer = AnswerScorer([(1,), (1, 2), (3, 4)])
    assert scorer.answer_prefixes == [(), (1,), (3,)]
    argmax_ids = torch.tensor([[1, 9, 4], [1, 2, 4], [3, 2, 4], [3, 2, 9], [9, 2, 4]])
    assert scorer.score(-torch.ones(5, 3, 4), argmax_ids)[1].tolist() == [0, 1, 2, -1, -1]


def test_intervene_tokens_select_columns_of_full_softmax(model):
    all_log_probs = tc.intervene(model, PROMPTS, [None])
    assert torch.equal(
        tc.intervene(model, PROMPTS, [None], tokens=[9, 3, 9]), all_log_probs[..., [9, 3, 9]]
    )
