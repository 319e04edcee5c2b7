"""Token boundaries between a prompt and its answer."""

from types import SimpleNamespace

import pandas as pd
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import tl_cyclic as tc
from tests.model_factories import (
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_answer_log_prob,
)
from tl_cyclic.errors import TLCyclicWarning
from tl_cyclic.tokenization import TokenizedPrompts, encode_texts
from tl_cyclic.tokenization.boundaries import align_trailing_whitespace

pytestmark = pytest.mark.filterwarnings("ignore:.*joins a prompt's trailing whitespace")
NOTES = tc.Cycle(list("CDE"))  # the tiny tokenizer merges " C", but not " D" or " E"


@pytest.mark.parametrize("step", [1, -1])
def test_accuracy_scores_trailing_space_with_answer_in_every_template(model, step):
    task = tc.Task.from_cycle(NOTES, ["{start};", "{start}, "][::step], space=False)
    with pytest.warns(TLCyclicWarning, match="position -1 is the token before it"):
        table = tc.accuracy(model, task).table
    for row in table.itertuples():
        prompt = row.prompt.rstrip()
        answer = row.prompt.removeprefix(prompt) + row.answer
        expected = compute_reference_answer_log_prob(model, prompt, answer).exp().item()
        assert row.probability == pytest.approx(expected, rel=1e-3, abs=0)


def test_record_uses_aligned_tokens_and_slots(model):
    task = tc.Task.from_cycle(NOTES, "{start}, ")
    for position, text in [(-1, "C,"), ("start", "C")]:
        actual = tc.record(model, task, 1, position=position)[1][0]
        assert_close(actual, compute_reference_activation(model, text, 1))
    text_keys = TokenizedPrompts(model, task.prompts).keys.ravel()
    assert TokenizedPrompts(model, task).find_training_prompts(text_keys).all()


def test_tokenized_prompts_keeps_trailing_space_if_no_label_joins_it(model):
    task = tc.Task.from_cycle(tc.Cycle(list("DEF")), "{start}, ")
    assert TokenizedPrompts(model, task).tokens == TokenizedPrompts(model, task.prompts).tokens


def test_align_trailing_whitespace_splits_merged_line_breaks():
    backend = Tokenizer(BPE({"a": 0, "b": 1, "Ċ": 2, "ĊĊ": 3}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model = SimpleNamespace(tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend))
    assert encode_texts(model, ["a\n\n", "a\n\nb"]) == [(0, 3), (0, 2, 2, 1)]
    assert align_trailing_whitespace(model, ["a\n\n"], [(0, 3)], [("ba", "bb")]) == [(0, 2, 2)]


@pytest.mark.parametrize("prompts", [["a t", "a b"], ["a b", "a t"]])
def test_accuracy_rejects_prompt_that_ends_inside_token_in_any_row(model, prompts):
    task = tc.Task(pd.DataFrame({"prompt": prompts, "answer": ["h", "o"]}))
    with pytest.raises(ValueError, match="prompt 'a t' to the answer 'h'"):
        tc.accuracy(model, task)


def test_accuracy_accepts_join_in_unselected_spacing(model):
    task = tc.Task.from_cycle(tc.Cycle(["h", "o"]), "{start} t")
    assert tc.accuracy(model, task).table["answer"].tolist() == [" o", " h"]


@pytest.mark.parametrize("labels", ["CD", "DE"])
@pytest.mark.parametrize("jinja_filter", ["", "| trim"])
def test_accuracy_keeps_space_after_prefill(model, labels, jinja_filter):
    model = build_tiny_model(model.family)
    model.tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.content " + jinja_filter + " }}]{% endfor %}"
    )
    prompt = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "B, "}]
    task = tc.Task(pd.DataFrame({"prompt": [prompt], "answer": [labels[0]]}), labels=labels)
    # If no label joins the space, it is a token of the prompt.
    text = "[Go][B," if "C" in labels else "[Go][B, "
    answer = " C" if "C" in labels else "D"
    expected = compute_reference_answer_log_prob(model, text, answer).exp().item()
    actual = tc.accuracy(model, task).table["probability"][0]
    assert actual == pytest.approx(expected, rel=1e-3, abs=0)
