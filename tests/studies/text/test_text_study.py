"""The text study recovers the known mechanism of a handcrafted model."""

import string
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.handcrafted_models import build_zeroed_model, get_token_id
from tests.model_factories import WIDTH
from tl_cyclic.cli import app
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.studies.text import readouts
from tl_cyclic.studies.text.documents import load_python_topics, read_documents

# CHARACTERS[value, variant]. A line ends after a character of the largest value.
CHARACTERS = np.array(list((string.ascii_letters + string.digits).replace("t", "")[:60]))
CHARACTERS = CHARACTERS.reshape(6, 10)
VALUES = {character: value for value, row in enumerate(CHARACTERS) for character in row}
MASSIVE_CHARACTER = "#"
LABEL = "<b>$value$</b>"
CONFIG = tc.studies.TextConfig(scan_rows=600, candidate_count=2, test_tokens=400)


@torch.no_grad()
def build_line_breaker(template, is_used):
    """Build a model whose layer 2 computes the value, in coordinate 1, from its signed root.

    The line break's logit reads coordinate 1 if `is_used`, and otherwise a distractor.
    """
    model = build_zeroed_model(template)
    distractors = torch.randn(10, WIDTH - 3, generator=torch.Generator().manual_seed(0))
    distractors /= distractors.norm(dim=1, keepdim=True)
    model.W_E[:, 2] = 8
    for (value, variant), character in np.ndenumerate(CHARACTERS):
        embedding = model.W_E[get_token_id(model, character)]
        embedding[0] = (-1) ** variant * (value / 5) ** 0.5
        embedding[3:] = 2 * distractors[variant]
    model.W_E[get_token_id(model, MASSIVE_CHARACTER), :2] = torch.tensor([0, 500])
    mlp = model.blocks[2].mlp
    mlp.W_gate[0, :2] = torch.tensor([10, -10])
    mlp.W_in[0, :2] = torch.tensor([1, -1])
    mlp.W_out[:2, 1] = 0.4
    # Without `is_used` the logit has no offset, which the final norm would couple to the value.
    weights = {1: 10, 2: -1} if is_used else {3: 3}
    for coordinate, weight in weights.items():
        model.W_U[coordinate, get_token_id(model, "\n")] = weight
    return model


def label_documents(model, document_count=40):
    rng = np.random.default_rng(0)
    texts = [
        "".join(
            rng.choice(CHARACTERS[value]) + "\n" * int(value == 5)
            for value in rng.integers(6, size=50)
        )
        for _ in range(document_count)
    ]
    texts = [text + MASSIVE_CHARACTER * (index % 4 == 0) for index, text in enumerate(texts)]
    values = VALUES | {MASSIVE_CHARACTER: 0}
    return tc.label_tokens(
        model,
        {f"<i>{index}": text for index, text in enumerate(texts)},
        source=np.arange(document_count) // 2,
        **{LABEL: lambda text, start, end: values.get(text[start:end])},
    )


def get_verdicts(study):
    return study.verdicts().set_index("question")["verdict"].to_dict()


def test_text_study_finds_used_variable_and_reports_it(model, tmp_path):
    line_breaker = build_line_breaker(model, is_used=True)
    tokens = label_documents(line_breaker)
    study = tc.studies.text_study(line_breaker, tokens, LABEL, groups="source", config=CONFIG)
    verdicts = get_verdicts(study)
    assert (verdicts["Readable"], verdicts["Used"]) == ("at layer 2", "yes")
    assert verdicts["Specific"] == "yes"
    assert (study.table["scan_r2"] > 0.9).tolist() == [False, False, True, True]
    r2 = study.scores.set_index("predictor")["r2"]
    assert r2["position"] < 0.05 < 0.95 < r2[["ridge", "curve", "token"]].min()
    assert study.edit.basis[1].norm() > 0.99
    assert np.ptp(study.losses["variance"]) < 1e-3
    massive_row = tc.record(line_breaker, [MASSIVE_CHARACTER], 2)[2]
    assert torch.equal(study.edit(massive_row), massive_row)

    # The sample has every training row, so its complement is the held-out documents.
    is_training = tokens.table["document"].isin(study.predictions["document"])
    assert tokens.table.assign(split=is_training).groupby("source")["split"].nunique().max() == 1
    is_massive = tokens.table["token"] == MASSIVE_CHARACTER
    assert study.counts["massive_rows"] == (is_massive & is_training).sum() > 0
    targets = tokens[~is_training & (tokens.table["next_token"] == "\n")]
    clean, ablated = tc.compute_loss(line_breaker, targets, [None, study.edit], layer=2)
    assert study.losses["rows"][0] == len(targets)
    assert study.losses["increase"][0] == pytest.approx(float((ablated - clean).mean()), abs=1e-4)

    html = tc.report.write(study, tmp_path).read_text("utf-8")
    assert LABEL not in html
    assert "&lt;b&gt;$value$" in html
    loaded = tc.load(tmp_path / "result.safetensors")
    assert loaded.findings() == study.findings()
    assert loaded.settings["thresholds"]["min_loss_increase"] == CONFIG.min_loss_increase


def test_text_study_reports_readable_but_unused_variable_in_several_passes(model, monkeypatch):
    monkeypatch.setattr(readouts, "MAX_SUM_BYTES", 1)
    line_breaker = build_line_breaker(model, is_used=False)
    tokens = label_documents(line_breaker)
    with patch.object(readouts, "stream_sums", wraps=readouts.stream_sums) as stream_sums:
        verdicts = get_verdicts(tc.studies.text_study(line_breaker, tokens, LABEL, config=CONFIG))
    assert (verdicts["Readable"], verdicts["Used"]) == ("at layer 2", "no")
    assert [len(call.args[4]) for call in stream_sums.call_args_list] == [1] * 6


def test_text_study_rejects_random_and_positional_labels(model):
    tokens = label_documents(model)
    tokens.table["noise"] = np.random.default_rng(0).integers(20, size=len(tokens))
    noise = get_verdicts(tc.studies.text_study(model, tokens, "noise", layers=1))
    assert noise["Readable"] == "no"
    assert noise["Used"] != "yes"
    study = tc.studies.text_study(model, tokens, "position", period=7, layers=1)
    assert study.scores.set_index("predictor")["r2"]["position"] > 0.95
    assert get_verdicts(study)["Readable"] in ("no", "not beyond position")


def test_text_study_cannot_tell_use_without_targets_or_curve(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    tokens = label_documents(model, 12).query("next_token != '\\n'")
    study = tc.studies.text_study(model, tokens, LABEL, layers=0)
    assert get_verdicts(study)["Used"] == "cannot tell"
    assert "no target" in study.verdicts()["detail"][2]
    monkeypatch.setattr(tc.CurveProbe, "components_", np.empty((0, WIDTH)))
    study = tc.studies.text_study(model, tokens, LABEL, layers=0)
    assert "no reliable dimension" in tc.report.write(study, tmp_path).read_text("utf-8")
    assert tc.load(tmp_path / "result.safetensors").findings() == study.findings()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": "position < 0"}, "rows='position < 0' selects none"),
        ({"targets": "size > 1"}, "`targets` must be a condition on the columns"),
        ({"targets": "position + 1"}, "`targets` must be true or false"),
        ({"groups": "author"}, "`groups` must be one of the columns"),
        ({"groups": "source"}, "4 or more `groups`.* in 3"),
    ],
)
def test_text_study_rejects_invalid_arguments(model, arguments, message):
    with pytest.raises(InvalidValueError, match=message):
        tc.studies.text_study(model, label_documents(model, 6), LABEL, **arguments)


def test_load_python_topics_wraps_prose_without_repeating_it():
    documents = load_python_topics(150)
    lines = documents["text"].str.split("\n").explode()
    assert lines.str.len().max() == 150
    assert lines.duplicated().mean() < 0.01
    assert documents["source"].nunique() > 40


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_read_documents_keeps_line_breaks(tmp_path, newline):
    path = tmp_path / "texts.txt"
    path.write_text("a b\nc\n\nd\ne\n\na b\nc\n", newline=newline)
    assert read_documents(path, None, True)["text"].tolist() == ["a b\nc", "d\ne"]
    assert read_documents(path, 3, True)["text"].tolist() == ["a b\nc", "d e"]
    path.write_text("\n".join(map(str, range(22))), newline=newline)
    assert read_documents(path, None, True)["text"][1] == "20\n21"
    assert len(read_documents(path, None, False)) == 22
    assert read_documents(path, 19, True)["text"][0].startswith("0 1 2 3 4 5 6 7 8 9\n10")
    path.write_text("one\n\ntwo", newline=newline)
    with pytest.raises(InvalidValueError, match="has a line break"):
        read_documents(path, None, True)


def test_read_documents_strips_sources_and_rejects_empty_ones(tmp_path):
    path = tmp_path / "texts.csv"
    path.write_text("text,source\none,A\ntwo,A \n")
    assert read_documents(path, None, False)["source"].tolist() == ["A", "A"]
    path.write_text("text,source\none,A\ntwo,\n")
    with pytest.raises(InvalidValueError, match="source is empty for the text 'two'"):
        read_documents(path, None, False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param(["--width", "30"], {*range(20, 31)}, marks=pytest.mark.slow),
        (["--pattern", r"gate (\d)", "--rows", "number < 5"], {*range(5)}),
        (["--cycle", "weekdays"], {*range(7)}),
        (["--pattern", "("], "not a regular expression"),
        (["--pattern", "gate"], "could not convert"),
        (["--cycle", "months"], "No text has a match"),
    ],
)
def test_text_command_selects_variable(model_directory, tmp_path, monkeypatch, options, expected):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    days = tc.tasks.WEEKDAYS.labels
    texts = [
        " ".join(f"Use gate {n % 9} on {days[n % 7]}." for n in range(start, start + 4))
        for start in range(16)
    ]
    table = pd.DataFrame({"text": texts, "source": np.arange(16) // 2})
    table.to_csv(tmp_path / "texts.csv", index=False)
    paths = {"--model": model_directory, "--texts": tmp_path / "texts.csv", "--out": tmp_path / "o"}
    arguments = [str(item) for pair in paths.items() for item in pair]
    result = CliRunner().invoke(app, ["text", *arguments, "--layers", "0", *options])
    if isinstance(expected, str):
        assert result.exit_code == 1
        assert expected in result.output
        return
    assert result.exit_code == 0, result.output
    predictions = pd.read_csv(tmp_path / "o/predictions.csv")
    assert set(predictions["label"]) == expected
    assert predictions.groupby(predictions["document"] // 2)["fold"].nunique().max() == 1
