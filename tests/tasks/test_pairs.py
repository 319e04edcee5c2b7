"""Minimal pairs and the transforms that produce them."""

import pytest

import tl_cyclic as tc
from tl_cyclic.errors import TLCyclicWarning


def test_strip_digits_and_replace_digits_handle_any_script():
    assert tc.strip_digits("a1 ٣ ७ \uff15 x² ① Ⅳ.") == "a    x  Ⅳ."
    text = "19 ٣٤ ७"
    replaced = tc.tasks.replace_digits()(text)
    assert [ord(char) // 16 for char in replaced] == [ord(char) // 16 for char in text]
    assert all(old != new for old, new in zip(text, replaced, strict=True) if old != " ")
    assert replaced == tc.tasks.replace_digits()(text) != tc.tasks.replace_digits(seed=1)(text)


def test_replace_labels_replaces_whole_words_simultaneously():
    text = "Maybe in May, June or December"
    assert tc.tasks.replace_labels(tc.tasks.MONTHS)(text) == "Maybe in June, July or January"
    pairs = tc.minimal_pairs([text], tc.tasks.replace_labels(tc.tasks.MONTHS, by="time"))
    assert pairs.table["transformed"][0] == "Maybe in time, time or time"
    assert pairs.problems.empty


def test_minimal_pairs_reports_unchanged_and_nonminimal_pairs():
    with pytest.warns(TLCyclicWarning, match="2 of 3 pairs will be left out"):
        pairs = tc.minimal_pairs(
            ["a 12", "b 3 cat", "none"], ["a ", "b  dog", "none"], varies=r"\d"
        )
    assert pairs.problems["problem"].to_dict() == {
        1: "something else differs too: 'cat' against 'dog'",
        2: "the versions are the same",
    }
    assert pairs.table["density"][0] == 0.5
    assert tc.minimal_pairs(["ABcd"], str.lower).table["density"][0] == 0.5


def test_sample_texts_form_minimal_pairs_in_five_categories():
    pairs = tc.minimal_pairs(tc.tasks.sample_texts(), tc.strip_digits)
    assert pairs.table["category"].value_counts().tolist() == [20] * 5
    assert pairs.problems.empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], str), "no texts"),
        ((["a"], len), "must be a string; got 1"),
        ((["a"], ["b"], ["x", "y"]), "2 categories"),
    ],
)
def test_minimal_pairs_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tc.minimal_pairs(*arguments)
