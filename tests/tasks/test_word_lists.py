"""Plain-text word lists, as users type or paste them."""

import json
import pprint

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tl_cyclic.tasks import read_words
from tl_cyclic.tasks.list_parsing import parse_word_list

DAYS = ["Monday", "Tuesday", "Friday"]
MONTHS = ["一月", "二月", "三月", "四月", "五月"]


@pytest.fixture
def read_list(tmp_path):
    def read_content(content):
        path = tmp_path / "words.txt"
        path.write_text(content, encoding="utf-8")
        return read_words(path)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        '"Monday",\n"Tuesday",\n"Friday"',
        "'Monday'\n'Tuesday'\n'Friday'",
        "“Monday”\n« Tuesday »\n„Friday“",
        '[" Monday", " Tuesday", " Friday"]',
        "days = (\n    'Monday', 'Tuesday',\n    'Friday',\n)",
        'const days = ["Monday", "Tuesday", "Friday"];',
        "np.array(['Monday', 'Tuesday', 'Friday'])",
        '```json\n["Monday",\n"Tuesday", "Friday"]\n```',
        "[Monday, Tuesday, Friday]",
        "Monday,Tuesday,Friday",
        "Monday\tTuesday\tFriday",
        "Monday; Tuesday;\nFriday",
        "Monday، Tuesday، Friday",
        "Monday\uff0c\nTuesday\uff0c\nFriday",
        "Days: Monday, Tuesday, Friday.",
        "Days:\nMonday\nTuesday\nFriday",
        "# Days\n\nMonday\nTuesday\nFriday",
        "Days:\n1. Monday\n2. Tuesday\n3. Friday",
        'Days, in order\n\n1) "Monday",\n2) "Tuesday",\n3) "Friday"',
        "Early:\n- Monday\n- Tuesday\nLate:\n- Friday",
        "1.Monday\n2.Tuesday\n3.Friday",
        "1、Monday\n2、Tuesday\n3、Friday",
        "(1)\tMonday\n(2)\tTuesday\n(3)\tFriday",
        "1. Monday, 2. Tuesday, 3. Friday",
        "\u200fMonday\nTuesday\u200b\nFriday\u00a0",
    ],
)
def test_read_words_removes_list_punctuation(read_list, content):
    assert read_list(content) == DAYS


@pytest.mark.parametrize(
    "content",
    [
        "一月\uff0c二月\uff0c三月\n四月\uff0c五月",
        "一月、二月\n三月、四月\n五月",
        "月份\uff1a一月、二月、三月、四月、五月。",
        "「一月」、「二月」、「三月」、「四月」、「五月」",
        json.dumps(MONTHS),
    ],
)
def test_read_words_splits_chinese_lists(read_list, content):
    assert read_list(content) == MONTHS


@pytest.mark.parametrize(
    "words",
    [
        ["1,000", "1,00,000", "2,5", "1.5", "-3", "1.", "12:30"],
        ["o'clock", "'tis", "dogs'", '5"', "rock 'n' roll", "C#", "#1", "\\alpha"],
        ["(", ",", ";", '"', "-", "、", ")"],
        ["[CLS]", "cat", "f(x)", "[SEP]"],
        ["Bayern", "1. FC Köln", "E. coli"],
        ["To:", "From:", "Subject:"],
        ["salt and pepper", "New York", "this or that"],
    ],
)
def test_read_words_keeps_punctuation_inside_words(read_list, words):
    assert read_list("\n".join(words)) == words


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"Paris, France"\n"Rome, Italy"', ["Paris, France", "Rome, Italy"]),
        ('"(a)"\n"(b)"', ["(a)", "(b)"]),
        ("1,2,3,4", ["1", "2", "3", "4"]),
        ("[100,200,300]", ["100", "200", "300"]),
        ("1,000, 2,000, 3,000", ["1,000", "2,000", "3,000"]),
        ("Jan., Feb., Mar.", ["Jan.", "Feb.", "Mar."]),
    ],
)
def test_read_words_distinguishes_separators_from_content(read_list, content, expected):
    assert read_list(content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Rome\n\nParis, France\nOslo", "line 3: 'Paris, France' has ',' inside"),
        ("باريس، فرنسا\nروما، إيطاليا", "line 1: .* has '،' inside"),  # noqa: RUF001
        ("Monday,Mon,1\nTuesday,Tue,2", "line 1: .*table row"),
        ("1. Monday\n2. Tuesday\nFriday", "line 3: 'Friday' has no number"),
        ("Monday\n2. Tuesday\n3. Friday", "line 1: 'Monday' has no number"),
        ('"Monday"\n"Tuesday\n"Friday"', "line 2: .*quote or bracket"),
        ('["Monday", "Tuesday",', "line 1: .*quote or bracket"),
        ('{"Monday": 1, "Tuesday": 2}', "line 1: .*quote or bracket"),
        ("['Monday' 'Tuesday' 'Friday']", "line 1: .*quote or bracket"),
        ("[Monday]\n[Tuesday]", "line 1: the brackets"),
        ("Monday, Tuesday and Friday", "line 1: 'Tuesday and Friday' .*conjunction"),
        ('"a"\n"\\gamma"', "line 2: .*invalid escape"),
    ],
)
def test_read_words_rejects_ambiguous_line(read_list, content, message):
    with pytest.raises(ValueError, match=r"words\.txt, " + message):
        read_list(content)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("aé月😀1,.:'\"[]()\\、-", min_size=1, max_size=8), min_size=2, max_size=12))
def test_parse_word_list_inverts_json_and_python_formatting(words):
    for text in (json.dumps(words), json.dumps(words, indent=2), pprint.pformat(words, width=30)):
        assert parse_word_list(text) == words
