"""Built-in tasks, `Task` and `Cycle`."""

import calendar

import pandas as pd
import pytest

import tl_cyclic as tc


def get_row(task, start, offset):
    return task.table.set_index(["start", "offset"]).loc[start, offset]


@pytest.mark.parametrize(
    ("task", "prompt_count", "operands", "prompt", "answer"),
    [
        (tc.tasks.addition(), 10_000, (58, 100), "58+100=", "158"),
        (
            tc.tasks.months(),
            12 * 24,
            (11, 21),
            "Q: What month is twenty-one months after November?\nA:",
            " August",
        ),
        (
            tc.tasks.weekdays(spelling="digits"),
            7 * 14,
            (7, 10),
            "Q: What day is 10 days after Sunday?\nA:",
            " Wednesday",
        ),
        (
            tc.tasks.hours(),
            24 * 48,
            (15, 40),
            "Q: In 24-hour time, it is now 15:00. What time will it be in forty hours?\n"
            "A: In 24-hour time, it will be ",
            "07",
        ),
        (tc.tasks.addition(place="units"), 1598, (38, 49), "12+15=27\n43+21=64\n38+49=8", "7"),
        (tc.tasks.addition([3, 60], place="tens", shots=0), 3, (60, 60), "60+60=1", "2"),
        (tc.tasks.addition([3, 60], place="units", shots=0), 4, (3, 3), "3+3=", "6"),
    ],
)
def test_builtin_tasks_match_published_prompts(task, prompt_count, operands, prompt, answer):
    assert len(task) == prompt_count
    assert get_row(task, *operands)[["prompt", "answer", "total"]].tolist() == [
        prompt,
        answer,
        sum(operands),
    ]


def test_months_origin_changes_only_numbers():
    one_based = tc.tasks.months().table
    zero_based = tc.tasks.months(origin=0).table
    assert one_based["answer"].tolist() == [
        f" {calendar.month_name[(total - 1) % 12 + 1]}" for total in one_based["total"]
    ]
    assert one_based[["prompt", "answer"]].equals(zero_based[["prompt", "answer"]])
    assert (one_based["total"] == zero_based["total"] + 1).all()


def test_weekdays_prepends_shots_and_excludes_them_from_rows():
    task = tc.tasks.weekdays(shots=[(1, 3)])
    example = "Q: What day is three days after Monday?\nA: Thursday\n"
    assert all(prompt.startswith(example) for prompt in task.prompts)
    assert task.table.query("start == 1 and offset == 3").empty
    sampled_task = tc.tasks.weekdays(shots=3)
    assert len(sampled_task) == 98 - 3
    assert {prompt.count("Q:") for prompt in sampled_task.prompts} == {4}


def test_from_cycle_infers_leading_space():
    templates = [
        "{start}+{offset} is",
        "{start}+{offset}=",
        "{start}+{offset} is ",
        "{start}{offset}是",
    ]
    task = tc.Task.from_cycle(tc.Cycle(["C", "C#"]), templates, offsets=[1])
    assert task.table.query("start == 1")["answer"].tolist() == [" C#", "C#", "C#", "C#"]
    assert task.choices[1:3] == [(" C", " C#"), ("C", "C#")]


def test_task_split_preserves_rows_and_labels_and_groups_duplicates():
    task = tc.Task(pd.concat([tc.tasks.addition(range(8)).table] * 2))
    train, test = task.split()
    assert sorted(train.prompts + test.prompts) == sorted(task.prompts)
    assert not set(train.prompts) & set(test.prompts)
    assert test.labels == task.labels
    assert task.split()[1].prompts == test.prompts != task.split(seed=1)[1].prompts
    train, test = task.split(by="offset")
    assert not set(train.table["offset"]) & set(test.table["offset"])


def test_task_copies_table_with_extra_columns():
    table = pd.DataFrame({"prompt": ["a", "b"], "answer": [" x", " y"], "custom": [1, 2]}, [5, 9])
    task = tc.Task(table)
    task.table.loc[0, "custom"] = 0
    assert task.labels == ("x", "y")
    assert table["custom"].to_dict() == {5: 1, 9: 2}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tc.Task(pd.DataFrame({"prompt": [], "answer": []})), "no prompts"),
        (lambda: tc.Task(pd.DataFrame({"prompt": ["a"]})), "'answer' column"),
        (lambda: tc.Task(pd.DataFrame({"prompt": ["a"], "answer": [7]})), "non-empty string"),
        (lambda: tc.Cycle(["a", "b", "a"]), "repeated"),
        (lambda: tc.Task.from_cycle(tc.tasks.MONTHS, "{start} {n}"), "needs the slot"),
        (lambda: tc.tasks.months([100]), "spelling='digits'"),
        (lambda: tc.tasks.addition(range(10**6)), "at most"),
        (lambda: tc.tasks.addition(place="ones"), "`place` must be one of"),
        (lambda: tc.tasks.addition(place="hundreds"), "No sum"),
        (lambda: tc.tasks.months().split(by="template"), "only one value"),
    ],
)
def test_task_builders_reject_invalid_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_weekday_phrasings_marks_framings_test_only():
    table = tc.tasks.weekday_phrasings().table.set_index("prompt")
    assert table.groupby("test_only")["template"].nunique().tolist() == [5, 2]
    assert table["test_only"].value_counts().tolist() == [5 * 7 * 7, 2 * 7]
    for prompt, answer in {
        "Q: It is Saturday. What day will it be in three days?\nA:": " Tuesday",
        "Q: Yesterday was Sunday. What day is it today?\nA: Today is": " Monday",
        "Q: Tomorrow is Monday. What day is it today?\nA: Today is": " Sunday",
    }.items():
        assert table["answer"][prompt] == answer


@pytest.mark.parametrize(
    "marker",
    [
        "<|im_start|>user",
        "<|im_user|>",
        "<\uff5cUser\uff5c>",
        "<\uff5cAssistant\uff5c>",
        "<|start|>user",
        "<|channel|>final",
        "<|start_header_id|>",
        "<|header_start|>",
        "<|eot_id|>",
        "<<SYS>>",
        "<start_of_turn>",
        "<|turn>user",
        "[INST]",
        "[/INST]",
        "<|assistant|>",
        "<|start_of_role|>",
        "<|START_OF_TURN_TOKEN|>",
        "<|CHATBOT_TOKEN|>",
        "[|user|]",
        "<seed:bos>user",
        "<extra_id_1>User",
    ],
)
def test_from_cycle_rejects_role_marker_with_shots(marker):
    with pytest.raises(ValueError, match="pass chat=True"):
        tc.Task.from_cycle(tc.tasks.WEEKDAYS, marker + "After {start}?", shots=1)


@pytest.mark.parametrize("text", ["User: ", "<|endoftext|>", "<user>", "[inst]", "<|x|>"])
def test_from_cycle_accepts_other_markup_with_shots(text):
    assert len(tc.Task.from_cycle(tc.tasks.WEEKDAYS, text + "After {start}?", shots=1)) == 6
