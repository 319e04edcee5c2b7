"""`discover`, its input files and its command."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.model_factories import compute_reference_activation
from tl_cyclic.cli import app
from tl_cyclic.tasks import get_default_word_lists, read_contexts

WORDS = ["a", "xy", "b c", "$d$", "<e>", "=f"]


@pytest.mark.parametrize("layers", [1, -3])
def test_discover_records_each_word_at_its_last_token(model, layers):
    contexts = ["go {word} on", "so, {WORD}"]
    result = tc.studies.discover(model, [*WORDS, " a "], contexts=contexts, layers=layers)
    order = result.orders["words"]
    activations = [
        [compute_reference_activation(model, f"{prefix} {word}", 1) for word in order.order]
        for prefix in ("go", "so,")
    ]
    np.testing.assert_allclose(order.manifold.centroids_, np.mean(activations, axis=0), atol=1e-4)
    assert sorted(order.order) == sorted(WORDS)
    assert result.table["layer"].tolist() == [1]
    assert result.settings["arguments"]["layers"] == layers


def test_discovery_verdicts_have_one_row_for_each_list(model):
    result = tc.studies.discover(model, {"six": WORDS, "four": WORDS[:4]}, layers=1)
    verdicts = result.verdicts().set_index("question")
    assert verdicts["verdict"].to_dict() == {"six": "unordered", "four": "cannot tell"}
    assert verdicts["statistic"]["six"] == result.orders["six"].p_value
    assert "The test needs 6 labels" in verdicts["detail"]["four"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("words.txt", "\ufeffred\r\n\r\n  New York \r\n1,000\r\nred\r\n"),
        ("words.txt", "1. red\n2. New York\n3. 1,000"),
        ("words", "red,\nNew York,\n1,000\n"),
        ("words.csv", 'My list\nWord;note\nred;x\nNew York;\n"1,000";y\n'),
        ("words.json", '["red", "New York", "1,000"]'),
    ],
)
def test_read_words_parses_each_format(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    assert tc.tasks.read_words(tmp_path / name) == ["red", "New York", "1,000"]


@pytest.mark.parametrize(
    ("text", "message"),
    [(" \n", "has no words"), ("a, b\nc, d", "one word a line"), ("a\nb\na", "labels, not 2")],
)
def test_discover_command_rejects_invalid_words_before_loading_the_model(tmp_path, text, message):
    path = tmp_path / "words.txt"
    path.write_text(text)
    options = ["--words", str(path), "--model", str(tmp_path), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, ["discover", *options])
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize("text", ["no slot", "{word} comes first"])
def test_read_contexts_requires_text_before_the_slot(tmp_path, text):
    (tmp_path / "contexts.txt").write_text(text)
    with pytest.raises(ValueError, match="needs some text and then"):
        read_contexts(tmp_path / "contexts.txt")


def test_discover_command_escapes_words_in_the_report(model_directory, tmp_path):
    path = tmp_path / "custom.txt"
    path.write_text("\n".join(WORDS))
    options = ["--words", path, "--model", model_directory, "--out", tmp_path]
    result = CliRunner().invoke(app, ["discover", *map(str, options)])
    assert result.exit_code == 0, result.output
    assert "&lt;e&gt;" in (tmp_path / "report.html").read_text("utf-8")
    assert "'=f" in pd.read_csv(tmp_path / "orders.csv")["label"].tolist()
    assert tc.load(tmp_path / "result.safetensors").orders["custom"].verdict == "unordered"


@pytest.mark.pretrained
def test_discover_finds_rings_and_a_line_in_gpt2(gpt2):
    expected = {"days": "ring", "months": "ring", "ordinals": "line", "metals": "unordered"}
    word_lists = get_default_word_lists()
    rng = np.random.default_rng(1)
    shuffled = {name: rng.permutation(word_lists[name]) for name in expected}
    orders = tc.studies.discover(gpt2, shuffled).orders
    assert {name: order.verdict for name, order in orders.items()} == expected
    for name in ("days", "months", "ordinals"):
        indices = [word_lists[name].index(word) for word in orders[name].order]
        assert set(np.diff(indices) % len(indices)) in ({1}, {len(indices) - 1})
