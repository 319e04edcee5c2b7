"""Chat prompts, against `apply_chat_template` and plain forward passes."""

import json
from itertools import cycle

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_model
from tl_cyclic.models import load_model
from tl_cyclic.tokenization import TokenizedPrompts

TEMPLATES = {
    "llama": (
        "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]\n\n{{ m.content | trim }}|"
        "{% endfor %}{% if add_generation_prompt %}[a]\n\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
        "({{ 'm' if m.role == 'assistant' else 'u' }}\n{{ m.content | trim }})\n"
        "{% endfor %}{% if add_generation_prompt %}(m\n{% endif %}"
    ),
    "qwen": (
        "{% if messages[0].role != 'system' %}<s\nB C>\n{% endif %}"
        "{% for m in messages %}<{{ m.role[0] }}\n{{ m.content }}>\n"
        "{% endfor %}{% if add_generation_prompt %}<a\n{% endif %}"
    ),
}
CYCLE = tc.Cycle(list("ABCDE"))
TASK = tc.Task.from_cycle(
    CYCLE, " {start}+{offset}?", offsets=[1, 2], spelling="digits", shots=[("B", 2)]
)


@pytest.fixture(params=TEMPLATES)
def chat_model(model, request):
    model = build_tiny_model(model.family)
    model.tokenizer.chat_template = TEMPLATES[request.param]
    return model


def get_template_ids(tokenizer, turns):
    has_prefill = turns[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not has_prefill, "continue_final_message": has_prefill}
    return tuple(tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"])


def build_messages(*contents):
    roles = cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


def test_tokenized_prompts_matches_chat_template_and_resolves_slots(chat_model):
    task = TASK.as_chat()
    assert task.prompts[0] == build_messages(" B+2?", "D", " A+1?")
    prompts = TokenizedPrompts(chat_model, task)
    tokenizer = chat_model.tokenizer
    assert prompts.tokens == [get_template_ids(tokenizer, turns) for turns in task.prompts]
    assert prompts.tokens[0].count(tokenizer.bos_token_id) == ("bos" in tokenizer.chat_template)
    for slot, column in {"start": "start_label", "offset": "offset"}.items():
        positions = prompts.resolve_positions(slot).start_positions
        slot_texts = [
            tokenizer.decode(ids[position]).strip()
            for ids, position in zip(prompts.tokens, positions, strict=True)
        ]
        assert slot_texts == task.table[column].astype(str).tolist()
        assert (prompts.lengths - positions < 13).all()  # in the question, not in the example


def test_record_and_accuracy_match_forward_pass_for_every_chat_input(chat_model):
    text_task = tc.Task.from_cycle(CYCLE, "{start} then")
    ids = torch.tensor([get_template_ids(chat_model.tokenizer, build_messages("A then"))])
    with torch.no_grad():
        logits, cache = chat_model.run_with_cache(ids, attention_mask=torch.ones_like(ids))
    table = pd.DataFrame({"prompt": [build_messages("A then")], "answer": ["B"]})
    for prompts, chat in [
        (text_task, True),
        ("A then", True),
        (build_messages("A then"), False),
        (tc.Task(table), False),
    ]:
        assert_close(
            tc.record(chat_model, prompts, 1, chat=chat)[1][0],
            cache["blocks.1.hook_resid_post"][0, -1],
        )
    result = tc.accuracy(chat_model, tc.Task(table, cycle=CYCLE))
    expected = logits[0, -1].softmax(0)[chat_model.tokenizer.encode("B", add_special_tokens=False)]
    assert result.table["probability"][0] == pytest.approx(float(expected), rel=1e-3)


def run_chat_studies(model):
    walk_task = tc.Task.from_cycle(CYCLE, ["{start},", "{start};"])
    return [
        tc.walk(model, walk_task, steps=2, chat=True),
        tc.studies.fourier_study(model, TASK, chat=True),
    ]


@pytest.mark.parametrize("chat_model", ["llama", "qwen"], indirect=True)
def test_walk_and_fourier_study_accept_chat(chat_model):
    walk, fourier = run_chat_studies(chat_model)
    assert walk.task.is_chat
    assert fourier.unedited.task.is_chat


# Reports show messages, not rendered text, so one template is enough.
@pytest.mark.parametrize("chat_model", ["gemma"], indirect=True)
def test_report_write_renders_chat_prompts(chat_model, tmp_path):
    for study in run_chat_studies(chat_model):
        assert "<b>assistant:</b>" in tc.report.write(study, tmp_path).read_text("utf-8")
        assert json.loads(pd.read_csv(tmp_path / "prompts.csv")["prompt"][0])[0]["role"] == "user"


def test_as_chat_prefills_higher_digits():
    task = tc.tasks.addition([10], place="units", shots=1).as_chat("Add.")
    assert task.prompts == [
        [{"role": "system", "content": "Add."}, *build_messages("12+15=", "27", "10+10=", "2")]
    ]
    assert task.get_slot_character_indices("start") == [len("Add.12+15=2710") - 1]


def test_read_task_accepts_prompt_or_messages_column(tmp_path):
    rows = [
        {"prompt": build_messages("A?"), "answer": "B"},
        {"Messages": build_messages("B?", "C")},
    ]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = tc.tasks.read_task(tmp_path / "task.jsonl")
    assert (task.prompts, task.table["answer"].tolist()) == (
        [build_messages("A?"), build_messages("B?")],
        ["B", "C"],
    )
    (tmp_path / "task.jsonl").write_text(json.dumps({"prompt": [{"role": "user"}], "answer": "B"}))
    with pytest.raises(ValueError, match="row 1: the prompt must be a list of messages"):
        tc.tasks.read_task(tmp_path / "task.jsonl")


def test_chat_rejects_missing_template_role_markers_and_unsupported_roles(model):
    with pytest.raises(ValueError, match="has no chat template"):
        tc.record(model, "a", 0, chat=True)
    with pytest.raises(ValueError, match="pass chat=True"):
        tc.Task.from_cycle(CYCLE, "<|im_start|>user\n{start}", shots=1)
    chat_model = build_tiny_model(model.family)
    chat_model.tokenizer.chat_template = TEMPLATES["gemma"]
    with pytest.raises(ValueError, match=r"rejects the roles system, user.*No system"):
        tc.record(chat_model, TASK.as_chat("Hi"), 0)


@pytest.mark.pretrained
def test_tokenized_prompts_matches_pretrained_chat_template():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = load_model(name)
    task = tc.tasks.addition(place="units", chat=True).sample(5)
    tokenizer = AutoTokenizer.from_pretrained(name)
    assert TokenizedPrompts(model, task).tokens == [
        get_template_ids(tokenizer, turns) for turns in task.prompts
    ]
