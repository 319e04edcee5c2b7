"""Reports in a real browser, with labels that HTML, a plot or a spreadsheet could misparse."""

import csv
import re
from functools import cache
from shutil import which

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import tl_cyclic as tc
from tests.handcrafted_models import build_letter_reader, build_letter_task
from tests.model_factories import build_tiny_model, is_bridge
from tests.toy_models import TASK as SUMS
from tests.toy_models import build_pizza_model, build_pizza_weights
from tl_cyclic.cli import app
from tl_cyclic.report import format_verdicts, get_file_names
from tl_cyclic.results import Verdict, tabulate_verdicts
from tl_cyclic.studies.scoring import LOW_ACCURACY_NOTICE

MARKUP_TEXT = "=<script>alert(1)</script><img src=x>"
LABELS = ["=1+1", "<script>", "$x$", "$^^$"]
TASK = tc.Task.from_cycle(tc.Cycle(LABELS), MARKUP_TEXT + "{start} {offset}:", offsets=range(1, 13))
FAMILY = "llama"


@pytest.fixture(scope="module")
def browser():
    path = which("chromium") or which("google-chrome")
    if not path:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@cache
def build_study(name):
    """Run a study once, with `MARKUP_TEXT` in its inputs where it accepts text."""
    model = build_tiny_model(FAMILY)
    if name == "fourier":
        return tc.studies.fourier_study(model, TASK)
    if name == "walk":
        return tc.walk(model, TASK, steps=3)
    if name == "discover":
        return tc.studies.discover(
            model, [*LABELS, "a", "b"], contexts=[MARKUP_TEXT + " {word}"], layers=2
        )
    if name == "mechanism":
        return tc.studies.mechanism_study(
            build_letter_reader(model), build_letter_task(MARKUP_TEXT), steps=20
        )
    if name == "pairs":
        texts = [f"{MARKUP_TEXT} {index}" for index in range(8)]
        pairs = tc.minimal_pairs(texts, tc.strip_digits, 2 * LABELS)
        return tc.compare_pairs(model, pairs, tc.Neurons(0))
    checkpoints = {MARKUP_TEXT: build_pizza_weights()}
    return tc.studies.modular_study(build_pizza_model(), SUMS, checkpoints=checkpoints)


@pytest.fixture(scope="module")
def published_run(model_directory, tmp_path_factory):
    """The stdout and output directory of one `tl-cyclic published`."""
    output_directory = tmp_path_factory.mktemp("published")
    options = ["--model", str(model_directory), "--out", str(output_directory), "--prompts", "60"]
    return CliRunner().invoke(app, ["published", *options]).stdout, output_directory


def test_published_command_answers_in_first_rows(published_run):
    stdout, output_directory = published_run
    verdicts = pd.read_csv(output_directory / "verdicts.csv")[:3]
    for question in verdicts["question"]:
        assert re.search(f"^{re.escape(question)} +cannot tell", stdout, re.MULTILINE)
    figures = pd.read_csv(output_directory / "figures.csv")
    assert {"protocol", "task", "measure", "yours", "published", "published_model"} <= set(figures)
    assert figures["yours"].notna().all()


def test_published_report_is_self_contained(browser, published_run):
    _, output_directory = published_run
    text = check_report(browser, output_directory / "report.html", "published")
    assert "tl-cyclic published" in text


@pytest.mark.parametrize("name", ["fourier", "walk", "discover", "mechanism", "pairs", "modular"])
def test_write_escapes_text_and_is_self_contained(browser, name, tmp_path):
    command = MARKUP_TEXT if name in ("fourier", "discover", "modular") else ""
    page_path = tc.report.write(build_study(name), tmp_path, command)
    assert MARKUP_TEXT in check_report(browser, page_path, name)


def test_write_opens_with_notice_and_verdicts(browser, tmp_path, monkeypatch):
    verdicts = [Verdict(MARKUP_TEXT, 0.5, -0.25, 0.75, 0.1, "@yes", "<b>Detail"), Verdict("other")]
    monkeypatch.setattr(tc.Walk, "verdicts", lambda _: tabulate_verdicts(verdicts))
    study = build_study("walk")
    lines = check_report(browser, tc.report.write(study, tmp_path), "walk").splitlines()
    lines = [line.replace(" \t", "\t") for line in lines if line.strip()]
    assert lines[1:7] == [
        LOW_ACCURACY_NOTICE,
        "Question\tVerdict\tStatistic [95% interval]\tControl",
        f"{MARKUP_TEXT}\t@yes\t0.50 [-0.25, 0.75]\t0.10",
        "<b>Detail",
        "other\tcannot tell\t–\t–",
        "All findings",
    ]
    assert study.findings()[0] not in lines  # collapsed
    assert {"seed\t0", f"prompts\t{study.settings['prompts']}"} <= set(lines)
    assert {"True order", "Shuffled order"} <= set(lines)
    row = pd.read_csv(tmp_path / "verdicts.csv").iloc[0].tolist()
    assert row == [f"'{MARKUP_TEXT}", 0.5, -0.25, 0.75, 0.1, "'@yes", "<b>Detail"]
    notice, header, first_row, detail, _ = format_verdicts(study).splitlines()
    assert (notice, detail) == (LOW_ACCURACY_NOTICE, "    <b>Detail")
    assert first_row.index("0.50 [-0.25, 0.75]") == header.index("statistic")


def test_write_rejects_result_without_report(tmp_path):
    with pytest.raises(tc.InvalidTypeError, match=r"no report for a Cycle.*FourierStudy"):
        tc.report.write(tc.tasks.WEEKDAYS, tmp_path)


def check_report(browser, page_path, command_name):
    """Assert that a report shows every figure with no request or script, and return its text."""
    url = page_path.as_uri()
    page = browser.new_page()
    events = []
    page.on(
        "request", lambda request: request.url.startswith("data:") or events.append(request.url)
    )
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: (events.append("dialog"), dialog.dismiss()))
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(url)
    assert events == [url]
    assert page.locator("script").count() == 0
    images = page.eval_on_selector_all("img", "all => all.map(img => [img.naturalWidth, img.alt])")
    assert len(images) >= 2
    assert all(width > 200 and alt for width, alt in images)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for table in page_path.parent.glob("*.csv"):
        assert table.name in get_file_names(command_name)
        cells = pd.read_csv(table, dtype=str, keep_default_na=False).stack()
        assert not cells.str.lstrip().str.startswith("=").any(), table.name
    return page.inner_text("body")


@pytest.mark.parametrize(
    ("suffix", "position", "site", "expected"),
    [
        ("", -1, "resid_post", "the resid_post activation at the last token"),
        ("=", -2, "mlp_out", "the mlp_out activation at position -2"),
        ("=", -3, "resid_post", "the activation at one token of each prompt"),
    ],
    ids=["last token", "earlier token", "no probe"],
)
def test_fourier_report_names_site_and_position(suffix, position, site, expected, tmp_path):
    model = build_letter_reader(build_tiny_model(FAMILY))
    attention = model.blocks[0].attn  # Weak attention gives each prompt a distinct activation.
    with torch.no_grad():
        model.W_E[:, 8:] += torch.randn_like(model.W_E[:, 8:]) / 100
        for weights in (attention.W_V if is_bridge(model) else attention._W_V, attention.W_O):
            weights.normal_(std=0.01)
    letters = build_letter_task()
    table = letters.table.assign(prompt=letters.table["prompt"] + suffix)
    task = tc.Task(table, cycle=letters.cycle)
    options = {"layers": [1], "periods": [5], "swept": [5], "site": site, "position": position}
    study = tc.studies.fourier_study(model, task, **options)
    html = tc.report.write(study, tmp_path).read_text("utf-8")
    assert f"cosine and sine from {expected}." in html
    assert ("last token" in html) == (position == -1)


def test_plots_and_notebooks_show_labels_literally(model, tmp_path):
    walk = build_study("walk")
    accuracy = tc.accuracy(model, TASK)
    ring = walk.manifolds[2]
    for draw in (walk.plot_ring, ring.plot_cosines, lambda ax: accuracy.plot(ax, by="answer")):
        figure = Figure()
        draw(ax=figure.subplots())
        figure.savefig(tmp_path / "plot.pdf")  # "$^^$" would not parse as mathematics
        figure.savefig(tmp_path / "plot.svg")
        assert re.search(r"<!-- +\$x\$ -->", (tmp_path / "plot.svg").read_text("utf-8"))
    assert "&lt;script&gt;" in accuracy._repr_html_()
    assert "<script>" not in accuracy._repr_html_()


def test_write_quotes_carriage_return_in_csv(model, tmp_path):
    texts = ["a 1\r=2+2", "b 2"]
    tc.report.write(
        tc.compare_pairs(model, tc.minimal_pairs(texts, tc.strip_digits), tc.Neurons(0)), tmp_path
    )
    with (tmp_path / "pairs.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["original", *texts]
