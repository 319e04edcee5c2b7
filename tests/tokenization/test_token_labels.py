"""`label_tokens` and the built-in labellers."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from tokenizers.processors import ByteLevel

import tl_cyclic as tc
from tests.model_factories import CONTEXT_LENGTH, assert_close, compute_reference_activation
from tl_cyclic.provenance import find_document_groups

COUNT = tc.tasks.count_line_characters


def make_text(seed, length=40):
    return "".join(random.Random(seed).choices(["a", "b", " ", "\n", "\r\n", "é", "😀"], k=length))


@pytest.mark.parametrize("seed", range(5))
def test_label_tokens_partitions_each_text_and_counts_its_lines(model, seed):
    documents = [make_text(seed), "", make_text(seed + 100, 9)]
    table = tc.label_tokens(model, documents, count=COUNT, end=lambda text, i, j: j).table
    for index, text in enumerate(documents):
        rows = table[table["document"] == index]
        assert "".join(rows["token"]) == text
        assert rows["next_token"][:-1].tolist() == rows["token"][1:].tolist()
        assert rows["next_token"][-1:].isna().all()
        expected = [len(text[:end].replace("\r", "\n").split("\n")[-1]) for end in rows["end"]]
        assert rows["count"].tolist() == expected
        if text:
            assert rows["position"].max() == model.to_tokens(text).shape[1] - 1


@pytest.mark.pretrained
def test_label_tokens_keeps_whitespace_that_the_tokenizer_trims(gpt2, monkeypatch):
    text = "one  two \n   three"
    expected = gpt2.to_str_tokens(text, prepend_bos=False)
    backend = gpt2.tokenizer.backend_tokenizer
    monkeypatch.setattr(backend, "post_processor", ByteLevel(trim_offsets=True))
    table = tc.label_tokens(gpt2, text, count=COUNT).table
    assert table["token"].tolist() == expected
    assert table["count"].iloc[-1] == len("   three")


def test_label_tokens_adds_bos_once(model):
    text = model.tokenizer.bos_token + "ab"
    table = tc.label_tokens(model, [text, "ab"], prepend_bos=True).table
    assert table["position"].tolist() == [1, 2, 1, 2]
    assert tc.label_tokens(model, "ab", prepend_bos=False).table["position"].tolist() == [0, 1]


def test_label_tokens_windows_a_document_longer_than_the_context(model):
    text = "".join(random.Random(0).choices("abcdefgh", k=3 * CONTEXT_LENGTH))
    tokens = tc.label_tokens(model, text, prepend_bos=True)
    assert "".join(tokens.table["token"]) == text
    activations = tc.record(model, tokens, 1)[1]
    assert activations.isfinite().all()
    first = compute_reference_activation(model, text[: CONTEXT_LENGTH - 1], 1)
    assert_close(activations[CONTEXT_LENGTH - 2], first)
    start = CONTEXT_LENGTH - 1 - CONTEXT_LENGTH // 8
    second = compute_reference_activation(model, text[start:CONTEXT_LENGTH], 1)
    assert_close(activations[CONTEXT_LENGTH - 1], second)


def test_match_pattern_labels_the_last_token_of_a_match(model):
    labeller = tc.tasks.match_pattern(r"(\d+)€|😀", len)
    table = tc.label_tokens(model, "12€ 😀 7", value=labeller).table.dropna(subset="value")
    assert table["token"].tolist() == ["2", "😀"]
    assert table["value"].tolist() == [2, 1]


def test_match_labels_matches_whole_words_and_aliases(model):
    cycle = tc.Cycle(["May", "June"], aliases={"June": "Jun"})
    table = tc.label_tokens(model, "Maybe may May, Jun", month=tc.tasks.match_labels(cycle)).table
    assert table["month"].dropna().to_dict() == {12: "May", 17: "June"}


@pytest.mark.parametrize(
    "column",
    [[5, 5, 7], np.array([5, 5, 7]), torch.tensor([5, 5, 7]), [[5, 5], [], [7]]],
)
def test_label_tokens_accepts_a_ready_column(model, column):
    table = tc.label_tokens(model, ["ab", "", "c"], value=column).table
    assert table["value"].tolist() == [5, 5, 7]


def test_label_tokens_repeats_a_value_for_each_document(model):
    table = tc.label_tokens(model, ["abc", "", "d"], source=["x", "y", "z"]).table
    assert table["source"].tolist() == ["x", "x", "x", "z"]


def test_label_tokens_keeps_rows_with_missing_labels(model):
    tokens = tc.label_tokens(model, "abc", value=lambda text, i, j: np.nan if i == 1 else i)
    minimum = 0  # noqa: F841 - the query reads it
    assert tokens.query("value >= @minimum").table["token"].tolist() == ["a", "c"]


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ({"good": "a", "bad": "b"}, {"x": lambda text, i, j: {"a": 1}[text]}, "document 'bad'"),
        (["a"], {"x": lambda text: 1}, r"x\(text, start, end\)"),
        (["a", None], {}, "Document 1 must be a text"),
        (["ab", "c"], {"x": [[1], [2]]}, "1 values for document 0"),
        (["a", "\ud800"], {}, "Document 1 has a lone surrogate"),
        (["ab", "c"], {"x": [1]}, "each of 3 tokens"),
        (["a"], {"token": COUNT}, "cannot be named 'token'"),
        (["a"], {"window": CONTEXT_LENGTH + 1}, "`window` must be"),
        (["a"], {"window": 8, "overlap": 8}, "`overlap` must be"),
        ([], {}, "is empty"),
        (pd.DataFrame({"text": ["a"]}), {}, "must be texts"),
    ],
)
def test_label_tokens_rejects_invalid_input(model, documents, options, message):
    with pytest.raises(tc.TLCyclicError, match=message):
        tc.label_tokens(model, documents, **options)


def test_record_rejects_an_empty_selection(model):
    with pytest.raises(ValueError, match="selects no token of its 2 documents"):
        tc.record(model, tc.label_tokens(model, ["a", "b"]).query("position > 9"))


@pytest.mark.pretrained
def test_record_rejects_the_table_of_another_tokenizer(model, gpt2):
    with pytest.raises(ValueError, match="another tokenizer"):
        tc.record(gpt2, tc.label_tokens(model, "abc"))


def test_token_table_saves_inside_an_intervention(model, tmp_path):
    tokens = tc.label_tokens(model, {"first": "one\ntwo", "second": "three"}, count=COUNT)
    edit = tc.Intervention(tc.edits.Ablation([0, 1]), 1, position=tokens.query("count == 2"))
    tc.save({"tokens": tokens, "edit": edit}, tmp_path / "edit.safetensors")
    loaded = tc.load(tmp_path / "edit.safetensors")
    pd.testing.assert_frame_equal(loaded["tokens"].table, tokens.table)
    expected = tc.compute_loss(model, tokens[:-6], edit)
    assert torch.equal(tc.compute_loss(model, loaded["tokens"][:-6], loaded["edit"]), expected)


def test_fits_hold_out_whole_documents_by_default(model):
    documents = [f"{index}{make_text(index, 12)}" for index in range(8)]
    tokens = tc.label_tokens(model, documents, value=np.arange(8) % 4)
    table = tokens.table
    X = tc.record(model, tokens, 2)[2]
    assert find_document_groups(X).tolist() == table["document"].tolist()
    assert find_document_groups(X[::2].numpy()).tolist() == table["document"][::2].tolist()
    assert find_document_groups(X.square()) is None
    options = {"periods": [4], "n_permutations": 0}
    default = tc.sweep(X, table["value"], **options).table
    grouped = tc.sweep(X, table["value"], groups=table["document"], **options).table
    pd.testing.assert_frame_equal(default, grouped)
    probe = tc.RidgeProbe().fit(X, table["value"])
    assert probe.alpha_ == tc.RidgeProbe().fit(X, table["value"], groups=table["document"]).alpha_
    assert probe.alpha_ > tc.RidgeProbe().fit(X, table["value"], groups=table.index).alpha_
    assert probe.provenance_.locations[0].layer == 2


def test_fits_hold_out_blocks_of_a_single_document(model):
    tokens = tc.label_tokens(model, "abcdefghij")[[0, 9, 2, 4, 6, 8, 1, 3, 5, 7]]
    X = tc.record(model, tokens, 2)[2]
    assert find_document_groups(X).tolist() == [0, 1, 2, 3, 4, 1, 0, 2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_fits_find_the_documents_of_selected_and_scaled_rows(model, seed):
    tokens = tc.label_tokens(model, [f"{index}{make_text(seed + index)}" for index in range(8)])
    rows = np.random.default_rng(seed).permutation(len(tokens))[: len(tokens) // 2]
    X = StandardScaler().fit_transform(tc.record(model, tokens, 2)[2][rows])
    expected = pd.factorize(tokens.table["document"].iloc[rows])[0]
    assert find_document_groups(X).tolist() == expected.tolist()


def test_accumulate_sums_keeps_identical_documents_in_one_fold(model):
    tokens = tc.label_tokens(model, ["abc", "defg", "hijkl"] * 2, source=list("uvwxyz"))
    for groups in ("document", "source"):
        sums = tc.studies.accumulate_sums(model, tokens, "position", 0, groups=groups)[0]
        assert sorted(sums.counts.sum(axis=1)) == [6, 8, 10]


def test_token_table_selects_rows_by_aligned_masks_only(model):
    tokens = tc.label_tokens(model, "abcd", count=COUNT)
    assert tokens[::-1][tokens.table["count"] > 2].table["token"].tolist() == ["d", "c"]
    assert not len(tokens[[]])
    with pytest.raises(ValueError, match="true or false"):
        tokens.query("count % 2")
    with pytest.raises(TypeError, match="For a column"):
        tokens["count"]
