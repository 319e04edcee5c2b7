"""Run each page's examples from top to bottom, and check the results that its text states."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import jupytext
import pytest
import torch
from numpy.testing import assert_allclose
from typer.main import get_command
from typer.testing import CliRunner

import tl_cyclic as tc
from tl_cyclic.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
QUICK_PAGES = {"add-the-hooks.md", "curves.md", "formats.md", "toys.md"}
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
HARMONICS_OF_TEN = [2, 2.5, 10 / 3, 5, 10]


def check_readme(page):
    assert page.audit.table.set_index("question")["verdict"]["shape"] == "ring"
    assert page.periods == HARMONICS_OF_TEN


def check_add_the_hooks(page):
    assert page.order.verdict == "ring"
    assert [text.split()[-1] for text in page.completions.values()] == ["Saturday", "Thursday"]


def check_your_own_circle(page):
    assert page.order.verdict == page.walk.verdict == "ring"
    assert page.report.is_file()


def check_grokking(page):
    assert page.study.measures["test_accuracy"] > 0.9
    assert page.shares["attn_out"]["sum"][0] < 0.1 < page.shares["mlp_out"]["sum"][0]


def check_audit(page):
    assert page.audit.table["verdict"].tolist()[:2] == ["decodable", "ring"]
    assert page.year_audit.table["verdict"][1] == "line"


def check_curves(page):
    assert page.probe.n_reliable_dimensions_ == page.streamed.n_reliable_dimensions_ == 2
    assert page.probe.score(page.edited, page.hours[~page.train] + 6) > 0.95


def check_cycles(page):
    assert page.geometry.table["share"].sum() == pytest.approx(1)
    table = page.result.table.set_index(["steered", "scored"])
    assert_allclose(table["accuracy"], [0.54, 0.93, 0.69, 0.85], atol=0.02)
    assert_allclose(table["rewritten"][1:3], [0.14, 0.43], atol=0.02)
    assert page.similarity.verdicts()["verdict"].tolist() == ["agree", "agree"]


def check_formats(page):
    assert tc.storage.describe("probe.safetensors")["layers"] == [0]
    refitted = tc.FourierProbe().fit(page.acts[0], range(200))
    assert_allclose(page.probe.coef_, refitted.coef_)


def check_fourier(page):
    top1 = page.result.table.set_index("method")["top1"]
    assert top1["pattern"] > 0.9
    assert top1["placebo"].max() < 0.2
    expected = (torch.tensor(page.test.table["total"].to_numpy()) + 3) % 10
    assert (page.log_probs[0].argmax(dim=1) == expected).float().mean() > 0.8


def check_hooks(page):
    assert page.heads.shape == (len(page.days), 64)
    with page.model.hooks(fwd_hooks=page.hooks):
        expected = tc.record(page.model, page.prompts, 11)[11]
    assert_allclose(page.recorder.activations[11], expected, atol=1e-2)


def check_mechanism(page):
    ablations = page.neurons.ablations.set_index("ablation")
    assert page.subspace.accuracy >= 0.95
    assert page.subspace.scores["random"] < 0.15
    assert ablations["accuracy"]["none"] > 0.95
    assert ablations["accuracy"]["zero"] <= 0.3
    assert ablations["random_lowest"]["zero"] > 0.9
    assert len(page.neurons.table) <= 50
    assert "L9H1" in page.parts.confirmed


def check_orders(page):
    week = list(tc.tasks.WEEKDAYS.labels)
    indices = [week.index(day) for day in page.task.cycle.labels]
    steps = {(second - first) % 7 for first, second in pairwise(indices)}
    assert steps in ({1}, {6})


def check_pairs(page):
    neuron = page.result.table.set_index("unit").loc["L0N908"]
    assert (neuron["firings_original"], neuron["firings_transformed"]) == (561, 0)
    assert round(page.counts.table["ratio"].item()) == 1453


def check_probes(page):
    steering = tc.steering_matrix(page.model, page.task, page.probe, layer=9)
    assert (steering.n_prompts, steering.n_left_out) == (7, 28)
    assert page.search.best_score_ > 0.5


def check_running(page):
    assert page.log_probs.shape == (3, len(page.starts[4]), 2)
    assert page.edited.shape == (2, len(page.starts[4]), 768)
    assert page.features.shape == (35, 1024)
    assert_allclose(tc.load("results/sums")[4], page.acts[4])


def check_spectra(page):
    assert {2, 5, 10} <= set(page.spectrum.present(29))
    assert not page.spectrum.present(22)


def check_text(page):
    assert page.losses.shape[0] == 5
    assert page.losses.isfinite().all()
    assert page.scores[1].statistic > 0.3
    predictions = page.streamed_curve.predict(page.activations)
    assert_allclose(predictions, page.curve.predict(page.activations), atol=0.5)


def check_tasks(page):
    assert page.result.overall > 0.9
    assert len(page.seasons) == 8
    for name in ("notes", "notes-fourier", "seasons"):
        assert Path("results", name, "report.html").is_file()


def check_toys(page):
    assert len(page.task) == 59**2
    assert not tc.studies.modular_study(page.model, page.task).frequencies


def check_walk(page):
    paths = page.result.table.query("prompts == 'all'").set_index("method")
    assert page.result.verdict == "ring"
    assert paths["coverage"]["project"] > 0.9 > 0.2 > paths["coverage"]["linear"]
    assert paths["jumps"]["project"] < 0.1 < 0.9 < paths["jumps"]["linear"]


def read_page(name):
    return PAGES[name].read_text("utf-8")


def parse_commands(code):
    lines = (line for line in code.splitlines() if line.startswith("tl-cyclic "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def list_example_pages():
    names = (name for name in PAGES if "```python" in read_page(name))
    return [
        pytest.param(name, marks=[] if name in QUICK_PAGES else [pytest.mark.slow])
        for name in names
    ]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", list_example_pages())
def test_page_examples_give_stated_results(name, tmp_path, monkeypatch):
    """A page with Python examples needs a function `check_<page>` in this module."""
    check_results = globals()[f"check_{Path(name).stem.lower().replace('-', '_')}"]
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, title, code in CODE_BLOCK.findall(read_page(name)):
        if title:
            Path(title).write_text(code, "utf-8")
        elif language == "python":
            exec(compile(code, name, "exec"), variables)
        elif any(tmp_path.iterdir()):  # commands on built-in tasks take minutes
            for arguments in parse_commands(code):
                result = CliRunner().invoke(app, arguments)
                assert result.exit_code == 0, result.output
    check_results(SimpleNamespace(**variables))


@pytest.mark.parametrize("name", PAGES)
def test_page_commands_parse_and_links_resolve(name):
    for command, *arguments in parse_commands(read_page(name)):
        if not command.startswith("--"):
            get_command(app).commands[command].make_context(command, arguments)
    prose = CODE_BLOCK.sub("", read_page(name))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda path: path.stem
)
def test_tutorial_notebook_has_tested_code(path):
    notebook = jupytext.read(path)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert cells == [code.rstrip() for *_, code in CODE_BLOCK.findall(read_page(path.name))]
    assert notebook.metadata.kernelspec.language == "python"


def test_api_page_lists_every_public_name():
    packages = [tc, tc.tasks, tc.studies, tc.edits, tc.lens, tc.probes, tc.report, tc.storage]
    public_names = {name for package in packages for name in package.__all__}
    assert not public_names - set(re.findall(r"`(\w+)", read_page("api.md")))
