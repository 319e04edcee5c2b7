"""Test the audit on circuits whose verdicts are known by construction, and against plain hooks."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.interpolate import CubicSpline
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.handcrafted_models import build_zeroed_model
from tests.handcrafted_rings import (
    CUES,
    EXPECTED_VERDICTS,
    RING_LAYER,
    audit_ring_circuit,
    write_ring_circuit,
)
from tests.model_factories import build_tiny_model
from tl_cyclic.cli import app
from tl_cyclic.studies import AuditConfig, audit_manifold
from tl_cyclic.studies.audit.command import _load_subject, _read_covariates

QUESTIONS = ["decodability", "shape", "continuity", "occupancy", "ownership", "use"]
LETTERS = tc.Cycle(list("ABCDEFG"))


@pytest.fixture(scope="module")
def ring_model():
    return build_zeroed_model(SimpleNamespace(family="llama"))


def get_row(audit, question):
    return audit.table.set_index("question").loc[question]


def audit_question(model, task, question, layer=RING_LAYER, **options):
    return get_row(audit_manifold(model, task, layer, questions=question, **options), question)


def make_cue_texts(labels, sample_shifts):
    """Return 30 mentions of each label, after cues whose mean sets the "copied" circuit's angle."""
    return [
        "".join(CUES[(index + shift) % len(labels)] for shift in sample_shifts()) + label
        for index, label in enumerate(labels)
        for _ in range(30)
    ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("circuit", EXPECTED_VERDICTS)
def test_audit_manifold_identifies_circuit(ring_model, circuit, seed):
    audit = audit_ring_circuit(ring_model, circuit, seed)
    expected = EXPECTED_VERDICTS[circuit]
    assert {question: get_row(audit, question)["verdict"] for question in expected} == expected


@pytest.mark.slow
def test_audit_manifold_reports_saves_and_plots(ring_model, tmp_path):
    task = write_ring_circuit(ring_model, "rotation", 1)
    texts = make_cue_texts(task.labels, lambda: [0])
    config = AuditConfig(target_count=1)
    audit = audit_manifold(ring_model, task, 2, texts=texts, covariates="cue", config=config)
    assert audit.table["question"].tolist() == QUESTIONS
    assert audit.table["verdict"].tolist()[:2] == ["decodable", "ring"]
    assert audit.table.eval("low <= statistic <= high").all()
    assert set(audit.controls["question"]) == set(QUESTIONS)
    assert audit.settings["thresholds"]["target_count"] == 1
    page = tc.report.write(audit, tmp_path).read_text("utf-8")
    assert "continuum" in page
    loaded = tc.load(tmp_path / "result.safetensors")
    for name in ("table", "controls", "gains", "mentions", "harmonics"):
        assert_frame_equal(getattr(loaded, name), getattr(audit, name))
    titles = [panel.get_title() for panel in loaded.plot().figure.axes[1:]]
    assert titles == (audit.table["question"] + ": " + audit.table["verdict"]).tolist()


def test_audit_manifold_gains_match_plain_hooks(model):
    task = tc.Task.from_cycle(LETTERS, "x{start}+=", space=False)
    audit = audit_manifold(model, task, questions="continuity", edit_layer=1, read_layer=2)
    tokens = model.to_tokens(task.prompts)
    edit_name = "blocks.1.hook_resid_post"
    read_name = "blocks.2.hook_resid_post"
    with torch.no_grad():
        centroids = model.run_with_cache(tokens)[1][edit_name][:, -3].numpy()
        spline = CubicSpline(range(8), np.vstack([centroids, centroids[:1]]), bc_type="periodic")
        inputs = spline(np.arange(7) + np.linspace(-0.5, 0.5, 7)[:, None])
        outputs = []
        for points in torch.tensor(inputs):

            def replace_label(rows, hook, points=points):
                rows[:, -3] = points
                return rows

            with model.hooks(fwd_hooks=[(edit_name, replace_label)]):
                outputs.append(model.run_with_cache(tokens)[1][read_name][:, -1].numpy())
    output_steps, input_steps = (
        np.linalg.norm(np.diff(path, axis=0), axis=-1) for path in (outputs, inputs)
    )
    expected = (output_steps / input_steps).mean(axis=1)
    gains = audit.gains.query("path == 'true order'")["gain"]
    assert_allclose(gains, np.roll(expected, 3), rtol=1e-3)
    expected_ratio = expected[[0, 5]].sum() / expected[[2, 3]].sum()
    assert_allclose(get_row(audit, "continuity")["statistic"], expected_ratio, rtol=1e-3)


def test_audit_manifold_linear_copy_of_orthogonal_code_is_no_continuum(ring_model):
    task = write_ring_circuit(ring_model, "copied", 0)
    row = audit_question(ring_model, task, "continuity")
    assert row["statistic"] == pytest.approx(1, abs=0.1)
    assert row["verdict"] == "cannot tell"


def test_audit_manifold_continuity_in_bfloat16():
    model = build_zeroed_model(SimpleNamespace(family="llama")).to(torch.bfloat16)
    task = write_ring_circuit(model, "rotation", 1)
    assert audit_question(model, task, "continuity")["verdict"] == "continuum"
    with torch.no_grad():
        model.blocks[2].attn.W_O.mul_(0.01)
    row = audit_question(model, task, "continuity")
    assert row["verdict"] == "cannot tell"
    assert "rounding error in torch.bfloat16" in row["detail"]


@pytest.mark.parametrize("expected", ["unoccupied", "occupied", "cannot tell"])
def test_audit_manifold_separates_occupancy_from_noise(ring_model, expected):
    task = write_ring_circuit(ring_model, "copied", 1)
    rng = np.random.default_rng(0)
    sample_shifts = {
        "unoccupied": lambda: [0] * 12,
        "occupied": lambda: rng.choice([-1, 1]) * (np.arange(12) < rng.integers(7)),
        "cannot tell": lambda: [0] * 6 + rng.integers(len(task.labels), size=6).tolist(),
    }[expected]
    texts = make_cue_texts(task.labels, sample_shifts)
    row = audit_question(ring_model, task, "occupancy", texts=texts)
    assert row["verdict"] == expected
    assert (row["statistic"] > 0.2) == (expected != "unoccupied")


def test_audit_manifold_accepts_covariates_by_label(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 0)
    angles = 2 * np.pi * np.arange(len(task.labels)) / len(task.labels)
    table = pd.DataFrame({"temperature": 15 + 10 * np.cos(angles - 1)})
    reversed_table = table.set_axis(task.labels).iloc[::-1]
    for covariates in (table, reversed_table, table.to_dict("list"), reversed_table.to_dict()):
        row = audit_question(ring_model, task, "ownership", covariates=covariates)
        assert row["verdict"] == "inherited"
        assert row["statistic"] < 0.02
    # A cosine with half of its variance in the first harmonic explains half of one axis.
    mixed = {"mixed": np.cos(angles) + np.cos(3 * angles)}
    row = audit_question(ring_model, task, "ownership", covariates=mixed)
    assert row["statistic"] == pytest.approx(0.5, abs=0.03)
    row = audit_question(ring_model, task, "ownership", covariates={"other": np.cos(3 * angles)})
    assert row["verdict"] == "owned"
    row = audit_question(ring_model, task, "ownership", covariates={"name": task.labels})
    assert row["verdict"] == "cannot tell"


def test_audit_manifold_confounded_covariate_is_undecided(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 1)
    # Without this template, the cues and the labels form disconnected groups.
    table = task.table.assign(test_only=task.table["template"] == 3)
    row = audit_question(
        ring_model, tc.Task(table, cycle=task.cycle), "ownership", covariates="cue"
    )
    assert row["verdict"] == "cannot tell"
    assert "vary too little" in row["detail"]


def test_audit_manifold_scans_token_ids(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 1)
    label_ids = ring_model.to_tokens(list(task.labels))[:, -1].numpy()
    table = task.table.drop(columns="start_char").assign(
        prompt=ring_model.to_tokens(task.prompts).tolist(),
        answer=label_ids[task.answer_indices],
        start_token=3,
    )
    id_task = tc.Task(table, cycle=tc.Cycle(label_ids, origin=0))
    row = audit_question(ring_model, id_task, "continuity")
    assert row["verdict"] == "continuum"
    assert_allclose(row["statistic"], audit_question(ring_model, task, "continuity")["statistic"])


def test_audit_manifold_rejects_ring_that_prompts_impose(ring_model):
    write_ring_circuit(ring_model, "copied", 0)  # the labels have orthogonal codes and no order
    templates = [f"{digit}{{start-2}},{{start-1}},{{start}}," for digit in range(3)]
    task = tc.Task.from_cycle(tc.Cycle(list("ABCDEFGHIJKL")), templates)
    audit = audit_manifold(ring_model, task, RING_LAYER, questions="shape")
    assert audit.manifold.verdict() == "ring"
    assert get_row(audit, "shape")["verdict"] == "cannot tell"


def test_audit_manifold_steers_line(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 0)
    cycle = tc.Cycle(task.labels[:7], origin=0, wraps=False)
    line = tc.Task(task.table.query("start < 6"), cycle=cycle)
    audit = audit_manifold(ring_model, line, RING_LAYER, questions=["use", "continuity"])
    effects = audit.harmonics.set_index(["harmonics", "edit", "subspace"])["effect"]
    assert effects["all", "steered", "harmonics"] > 0.95
    assert effects["all", "steered", "random planes"] < 0.1
    assert get_row(audit, "continuity")["verdict"] == "continuum"


def test_audit_manifold_cannot_tell_use_where_no_edit_reaches_the_answer(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 0)
    row = audit_question(ring_model, task, "use", layer=-1, position="start")
    assert row["verdict"] == "cannot tell"
    assert "no later layer" in row["detail"]


@pytest.mark.parametrize("seed", range(3))
def test_audit_manifold_never_calls_a_mostly_explained_shape_owned(ring_model, seed):
    task = write_ring_circuit(ring_model, "rotation", seed)
    rng = np.random.default_rng(seed)
    for column_count in range(1, len(task.labels) - 1):
        covariates = pd.DataFrame(rng.normal(size=(len(task.labels), column_count)))
        row = audit_question(ring_model, task, "ownership", covariates=covariates)
        assert row["verdict"] != "owned" or row["statistic"] >= 0.5


def test_audit_manifold_matches_covariates_by_their_label_column(ring_model):
    task = write_ring_circuit(ring_model, "rotation", 0)
    sizes = np.random.default_rng(0).normal(size=len(task.labels))
    table = pd.DataFrame({"label": task.labels, "size": sizes})[::-1].reset_index(drop=True)
    actual = audit_question(ring_model, task, "ownership", covariates=table)
    assert actual.equals(audit_question(ring_model, task, "ownership", covariates={"size": sizes}))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("A;1\nA;2", "line 3: the label 'A' is repeated"),
        ("A;1\nB;n/a", "line 3: size must be a number"),
        ("A;1\nB;", "line 3: size must be a number"),
        ("A;0,5\nB;1,5", "line 2: size must be a number"),
        ("A;big\nB;", "line 3: size must be a category"),
    ],
)
def test_audit_command_rejects_ambiguous_covariates(rows, message, tmp_path):
    (tmp_path / "sizes.csv").write_text(f"label;size\n{rows}")
    with pytest.raises(ValueError, match=message):
        _read_covariates(tmp_path / "sizes.csv")


def test_audit_command_reads_files_as_they_are_typed(tmp_path):
    path = tmp_path / "input.csv"
    path.write_text("Label,kind\nA ,Yes\nB,yes \n")
    assert _read_covariates(path) == {"kind": {"A": "yes", "B": "yes"}}
    path.write_text("word\nN\nE\nS\nW\nN")
    assert _load_subject(None, None, path, False).labels == ("N", "E", "S", "W")
    path.write_text("word\nJ\nF\nM\nA\nM")
    with pytest.raises(ValueError, match="'M' is repeated"):
        _load_subject(None, None, path, False)


def test_audit_manifold_names_missing_inputs(model):
    task = tc.Task.from_cycle(LETTERS, "x{start}+=")
    table = audit_manifold(model, task).table.set_index("question")
    causes = {"decodability": "2 templates", "occupancy": "`texts`", "ownership": "`covariates`"}
    for question, cause in (causes | {"use": "2 templates"}).items():
        assert table["verdict"][question] == "cannot tell"
        assert cause in table["detail"][question]
    row = audit_question(model, task, "occupancy", texts="B A")
    assert "at least 5 times" in row["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ABC"}, "`task` must be"),
        ({"questions": ["size"]}, "`questions` must be"),
        ({"questions": "shape", "texts": ["A"]}, "`texts` needs 'occupancy'"),
        ({"covariates": "season"}, "got 'season'"),
        ({"covariates": {"size": [1, 2]}}, "each of 7 labels"),
        ({"covariates": {"size": {"A": 1}}}, "no finite value for 'B'"),
        ({"edit_layer": 2, "read_layer": 1}, "`read_layer` must be after"),
        ({"position": "all"}, "one token"),
        ({"chat": True}, "`chat` needs a task"),
        ({"questions": "shape", "edit_layer": 1}, "`edit_layer` needs 'continuity'"),
        ({"seed": -1}, "`seed` must be"),
        ({"max_prompts": 0}, "`max_prompts`"),
    ],
)
def test_audit_manifold_rejects_invalid_arguments(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit_manifold(model, **{"task": LETTERS} | options)


@pytest.mark.parametrize("options", [{"target_count": 1.5}, {"max_even_ratio": 3}])
def test_audit_config_rejects_invalid_values(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AuditConfig(**options)


def test_audit_manifold_applies_chat_template_to_multi_token_labels():
    model = build_tiny_model("llama", max_position_embeddings=512)
    model.tokenizer.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}!"
    cycle = tc.Cycle(["ab", "cd", "ef", "gh"], wraps=False)
    options = {"questions": "continuity", "config": AuditConfig(context_count=1)}
    task = tc.Task.from_cycle(cycle, "Say {start} again:", offsets=[0])
    plain = audit_manifold(model, task, **options)
    chat = audit_manifold(model, task, chat=True, **options)
    assert chat.task.is_chat
    assert chat.gains["gain"].gt(0).all()
    assert not np.allclose(chat.gains["gain"], plain.gains["gain"])


@pytest.mark.slow
def test_audit_command_reads_words_texts_and_covariates(model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = [str(year) for year in range(1961, 1967)]
    (tmp_path / "words.txt").write_text("\n".join(labels))
    (tmp_path / "texts.txt").write_text(
        "\n".join("In " + " ".join(labels) + "." * n for n in range(5))
    )
    rows = [f"{label},{index % 3}.5" for index, label in enumerate(labels)]
    (tmp_path / "sizes.csv").write_text("\n".join(["label,size", *rows]))
    options = "--words words.txt --line --texts texts.txt --covariates sizes.csv --out out"
    result = CliRunner().invoke(app, ["audit", "--model", str(model_directory), *options.split()])
    assert result.exit_code == 0, result.output
    audit = tc.load("out/result.safetensors")
    assert audit.task.cycle == tc.Cycle(labels, wraps=False)
    assert len(audit.mentions) == 30
    assert 0 < get_row(audit, "ownership")["statistic"] <= 1


@pytest.mark.pretrained
@pytest.mark.parametrize("cycle", [tc.tasks.WEEKDAYS, tc.tasks.MONTHS], ids=["days", "months"])
def test_audit_manifold_finds_calendar_rings(gpt2, cycle):
    assert audit_question(gpt2, cycle, "shape", layer=None)["verdict"] == "ring"
