"""Dates, thinking blocks and template variables, and the identity of a conversation."""

from contextlib import contextmanager
from datetime import date, datetime
from unittest import mock

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_model
from tl_cyclic.provenance import FORMAT_2_KEY
from tl_cyclic.tokenization import TokenizedPrompts, to_chat_prompts

BODY = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
DATED_TEMPLATE = "{{ strftime_now('%d %B %Y') }}" + BODY
THINKING_TEMPLATE = BODY + "<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}"
DATE_STRING_TEMPLATE = (
    "{% if date_string is not defined %}{% set date_string = '26 Jul 2024' %}{% endif %}"
    "{{ date_string }}" + BODY
)
STYLE_TEMPLATE = "{{ style | default('plain') }}" + BODY
TASK = tc.Task.from_cycle(tc.Cycle(list("ABDEF")), ["{start},", "{start};"])


@pytest.fixture
def chat_model(model):
    return build_tiny_model(model.family)


@contextmanager
def patch_clock(day):
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2027, 1, day)
        yield


def render_prompt(model, template, chat):
    model.tokenizer.chat_template = template
    return TokenizedPrompts(model, to_chat_prompts("Q", chat)).inputs[0]


def test_chat_renderer_fixes_date_unless_overridden(chat_model):
    for template, chat, expected in [
        (DATED_TEMPLATE, True, "26 July 2024[Q]"),
        (DATED_TEMPLATE, {}, "26 July 2024[Q]"),
        (DATED_TEMPLATE, {"date": date(2024, 7, 26)}, "26 July 2024[Q]"),
        (DATED_TEMPLATE, {"date": "2025-03-01"}, "01 March 2025[Q]"),
        ("{{ strftime_now('%d') | int - 1 }}" + BODY, True, "25[Q]"),
        (DATE_STRING_TEMPLATE, True, "26 Jul 2024[Q]"),
        (DATE_STRING_TEMPLATE, {"date": "2025-03-01"}, "01 Mar 2025[Q]"),
        (DATE_STRING_TEMPLATE, {"date_string": "none"}, "none[Q]"),
        (STYLE_TEMPLATE, {"style": "plain"}, "plain[Q]"),
        ("\n" + BODY, True, "\n[Q]"),
        ("  " + BODY, True, "[Q]"),
    ]:
        assert render_prompt(chat_model, template, chat) == expected


def test_chat_renderer_closes_thinking_block_unless_enabled(chat_model):
    for template, opened, closed in [
        (THINKING_TEMPLATE, "<think>\n", "<think>\n\n</think>\n\n"),
        (BODY + "<think>{{ '\\n' }}", "<think>\n", "<think>\n\n</think>\n\n"),
        (BODY + "<think>", "<think>", "<think></think>"),
        (BODY + "<seed:think>", "<seed:think>", "<seed:think></seed:think>"),
        (
            BODY + "<|start|>assistant",
            "<|start|>assistant",
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ]:
        assert render_prompt(chat_model, template, True) == "[Q]" + closed
        assert render_prompt(chat_model, template, {"enable_thinking": False}) == "[Q]" + closed
        assert render_prompt(chat_model, template, {"enable_thinking": True}) == "[Q]" + opened
    template = BODY + "{{ '<think>' if thinking else '</think>' }}"
    assert render_prompt(chat_model, template, {"thinking": True}) == "[Q]<think>"


def test_chat_renderer_rejects_ignored_or_invalid_variables(chat_model):
    for chat, message in [
        ({"stile": "bold"}, r"\['stile'\] have no effect"),
        ({"date": "2025-03-01"}, "no effect"),
        ({"enable_thinking": True}, "no effect"),
        ({"enable_thinking": "false"}, "must be true or false"),
        ({"date": "March"}, "must be an ISO date"),
        ({"add_generation_prompt": False}, "reserves"),
        ({"style": print}, "must be JSON values"),
        ("style", "must be a bool or a dict"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            render_prompt(chat_model, STYLE_TEMPLATE, chat)


def test_as_chat_variables_persist_through_splits_files_and_studies(chat_model, tmp_path):
    chat_model.tokenizer.chat_template = STYLE_TEMPLATE
    task = TASK.as_chat(variables={"style": "bold"})
    tc.save(task.with_space(False).take([0]), tmp_path / "task.safetensors")
    (tmp_path / "task.toml").write_text(
        'labels = ["A", "B"]\ntemplates = "{start},"\nchat = {style = "bold"}'
    )
    for prompts in [
        task.prompts,
        tc.load(tmp_path / "task.safetensors"),
        tc.tasks.read_task(tmp_path / "task.toml"),
        tc.accuracy(chat_model, TASK.as_chat(variables={"style": 1}), chat={"style": "bold"}).task,
        tc.walk(chat_model, TASK, layer=1, steps=2, chat={"style": "bold"}).task,
    ]:
        assert TokenizedPrompts(chat_model, prompts).inputs[0] == "bold[A,]"
    assert_close(
        tc.record(chat_model, task, 1, position="start")[1][0],
        tc.record(chat_model, "bold[A", 1, prepend_bos=False)[1][0],
    )


def test_steering_matrix_holds_out_conversations_on_any_date(chat_model):
    chat_model.tokenizer.chat_template = DATED_TEMPLATE
    task = TASK.as_chat()
    train, test = task.split()
    probe = tc.FourierProbe([5]).fit(tc.record(chat_model, train, 1)[1], train.table["total"])
    result = tc.steering_matrix(chat_model, task, probe, layer=1, chat={"date": "2025-03-01"})
    assert (result.n_prompts, result.is_held_out) == (len(test), True)


def test_record_reuses_directory_on_another_day(chat_model, tmp_path):
    chat_model.tokenizer.chat_template = DATED_TEMPLATE
    with patch_clock(2):
        first = tc.record(chat_model, TASK, 1, chat=True, folder=tmp_path)[1].clone()
    with patch_clock(3):
        assert_close(tc.record(chat_model, TASK, 1, chat=True, folder=tmp_path)[1], first)


def compute_format_2_keys(tokenizer, conversations, day):
    with patch_clock(day):
        texts = tokenizer.apply_chat_template(
            conversations, tokenize=False, add_generation_prompt=True
        )
    ids = map(tuple, tokenizer(texts, add_special_tokens=False)["input_ids"])
    keys = [xxh3_64_intdigest(repr(value).encode()) for value in [*texts, *ids]]
    return np.array([*keys, FORMAT_2_KEY], dtype=np.uint64)


@pytest.mark.parametrize(
    "template", [BODY, THINKING_TEMPLATE, DATED_TEMPLATE], ids=["plain", "thinking", "dated"]
)
def test_find_training_prompts_recognizes_format_2_keys(chat_model, template):
    chat_model.tokenizer.chat_template = template
    task = TASK.as_chat()
    first = compute_format_2_keys(chat_model.tokenizer, task.prompts[:2], day=5)
    second = compute_format_2_keys(chat_model.tokenizer, task.prompts[2:4], day=7)
    is_seen = TokenizedPrompts(chat_model, task).find_training_prompts(np.union1d(first, second))
    assert np.flatnonzero(is_seen).tolist() == [0, 1, 2, 3]


def test_find_training_prompts_is_unknown_if_format_2_date_is_not_found(chat_model):
    chat_model.tokenizer.chat_template = DATED_TEMPLATE
    prompts = TokenizedPrompts(chat_model, TASK.as_chat())
    other_keys = np.array([1, 2], dtype=np.uint64)
    assert not prompts.find_training_prompts(other_keys).any()
    assert prompts.find_training_prompts(np.append(other_keys, FORMAT_2_KEY)) is None
