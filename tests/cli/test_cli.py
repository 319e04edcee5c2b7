"""The command line: options, errors and the files that a command writes."""

import json
import re
import shlex
import subprocess
import sys
from itertools import product
from shutil import copytree
from unittest.mock import patch

import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import tl_cyclic as tc
from tl_cyclic.cli import app
from tl_cyclic.cli.options import parse_layers
from tl_cyclic.io import MANIFEST
from tl_cyclic.report import get_file_names


@pytest.fixture(autouse=True)
def skip_figure_rendering(monkeypatch):
    """Rendering takes most of a command's time, and the report tests cover it."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def run_cli(*arguments, command="fourier"):
    return CliRunner().invoke(app, [command, *map(str, arguments)])


def test_fourier_report_is_self_contained_and_reproducible(model_directory, tmp_path):
    result = run_cli(
        "--model", model_directory, "--out", tmp_path / "new/out", "--prompts", 100, "--seed", 3
    )
    assert result.stdout.startswith("The model cannot do this task")
    table = tmp_path / "new/out/steering.csv"
    html = table.with_name("report.html").read_text("utf-8")
    expected_table = table.read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', html)
    assert len(sources) >= 10
    assert all(source.startswith("data:") for source in sources)

    table.unlink()
    command = re.search("<pre>tl-cyclic fourier (.*)</pre>", html)[1].replace("&#39;", "'")
    assert run_cli(*shlex.split(command)).exit_code == 0
    assert table.read_text() == expected_table


@pytest.mark.parametrize("task", ["addition-tens", "weekdays", "hours"])
def test_fourier_accepts_builtin_tasks(model_directory, tmp_path, task):
    result = run_cli("--model", model_directory, "--out", tmp_path, "--task", task, "--prompts", 40)
    assert result.exit_code == 0, result.output
    if "Nothing was steered" not in (tmp_path / "report.html").read_text("utf-8"):
        methods = pd.read_csv(tmp_path / "steering.csv")["method"]
        assert methods.tolist() == ["pattern", "readout", "unit_readout", "placebo"]
    assert pd.read_csv(tmp_path / "spectrum.csv")["power"].between(0, 1).all()


def test_command_failure_prints_one_line_and_keeps_files(model_directory, tmp_path):
    user_file = tmp_path / "notes.html"
    user_file.write_text("mine")
    for arguments, message in [
        (["--model", tmp_path / "missing", "--out", tmp_path], "If the model is gated"),
        (["--model", model_directory, "--out", user_file], "Cannot write a report"),
        (["--model", model_directory, "--out", tmp_path, "--period", 5], "Add period 10"),
        (["--model", model_directory, "--out", tmp_path, "--layers", 9], "layer.* 9"),
        (["--model", model_directory, "--out", tmp_path, "--device", "gpu"], "'gpu'"),
        (["--task", "days.toml", "--out", tmp_path], "neither a file nor one of"),
    ]:
        result = run_cli(*arguments)
        assert result.exit_code == 1
        assert re.fullmatch(f"Error: .*{message}.*", result.stderr.splitlines()[-1])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_commands_accept_user_files(model_directory, tmp_path):
    files = {
        "task.toml": 'labels = ["N", "NE", "E", "S"]\ntemplates = "{start} and {offset}:"',
        "task.csv": "Prompt;Answer;Value\n"
        + "".join(f"p{n};{'abc'[n % 3]};{n}\n" for n in range(40)),
        "texts.txt": "On 12 May\nIn 1999\nNo digits\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    shared_options = [
        "--model",
        model_directory,
        "--out",
        tmp_path,
        "--layers",
        "1-2",
        "--dtype",
        "bfloat16",
    ]
    result_types = {"fourier": tc.FourierStudy, "walk": tc.Walk, "pairs": tc.PairComparison}
    for command, name in [*product(["fourier", "walk"], list(files)[:2]), ("pairs", "texts.txt")]:
        option = "--texts" if command == "pairs" else "--task"
        result = run_cli(
            option, tmp_path / name, *shared_options, "--device", "cpu", command=command
        )
        assert result.exit_code == 0, result.output
        assert type(tc.load(tmp_path / "result.safetensors")) is result_types[command]
        if command == "walk":
            assert set(pd.read_csv(tmp_path / "walk.csv")["layer"]) == {1, 2}
    report_files = {*get_file_names("pairs"), MANIFEST}
    assert {path.name for path in tmp_path.iterdir()} == report_files | set(files)
    assert "unchanged or not minimal: 1." in (tmp_path / "report.html").read_text("utf-8")
    result = run_cli("--task", tmp_path / "task.csv", *shared_options, command="mechanism")
    assert result.stderr.splitlines()[-1].startswith("Error: The model cannot do this task")


@pytest.mark.parametrize(
    "arguments", [["--layers", "9-7"], ["--layers", "-1--3"], ["--dtype", "int8"], ["--typo"]]
)
def test_usage_error_exits_with_status_2(arguments):
    assert run_cli(*arguments).exit_code == 2


def test_help_imports_no_slow_library():
    script = (
        "import sys; from tl_cyclic.cli import app; app(['walk', '--help'], standalone_mode=False);"
        "sys.exit(str({'torch', 'pandas', 'sklearn', 'numpy'} & set(sys.modules) or '') or None)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--device" in result.stdout


def test_remote_code_requires_flag(model_directory, tmp_path):
    remote = copytree(model_directory, tmp_path / "remote")
    marker_file = tmp_path / "ran"
    config = json.loads((remote / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}
    (remote / "config.json").write_text(json.dumps(config))
    (remote / "own.py").write_text(f"open({str(marker_file)!r}, 'w').close()")
    result = run_cli("--model", remote, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "--trust-remote-code" in result.stderr
    assert not marker_file.exists()
    run_cli("--model", remote, "--out", tmp_path / "out", "--trust-remote-code")
    assert marker_file.exists()


@pytest.mark.pretrained
@pytest.mark.slow
def test_fourier_finds_and_steers_base_ten_in_pretrained_model(tmp_path):
    result = run_cli("--prompts", 400, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    spectrum = pd.read_csv(tmp_path / "spectrum.csv").query("variable == 'total'")
    r2 = spectrum.pivot(index="layer", columns="period", values="r2")
    best = r2.loc[r2[[2, 5, 10]].mean(axis=1).idxmax()]
    assert best[[2, 5, 10]].min() >= 0.9
    assert best[[3, 4, 6, 7]].max() <= 0.1
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "at periods 2, 2.5, 10/3, 5 and 10, makes" in html
    assert "The same probes were applied to another task. The features are read" in html
    assert "They are needed" in html
    assert (
        pd.read_csv(tmp_path / "spectrum_new_offsets.csv", index_col="period")["r2"][
            [2, 5, 10]
        ].min()
        > 0.8
    )
    steering = pd.read_csv(tmp_path / "steering.csv", index_col="method")
    assert steering["top1"]["pattern"] >= 0.98
    assert steering["layer"]["pattern"] < 31  # an edit of the last layer acts on the logits
    assert steering["rows"]["pattern"] == 10
    assert steering["ratio"]["pattern"] >= 30
    assert steering["top1"]["placebo"] <= 0.15


def test_command_never_replaces_or_deletes_user_files(model_directory, tmp_path):
    table = "prompt,answer,value\n" + "".join(f"p{n},{'abc'[n % 3]},{n}\n" for n in range(40))
    user_files = {"prompts.csv": table, "transfer.csv": "my notes"}
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    result = run_cli(
        "--model", "never loaded", "--task", tmp_path / "prompts.csv", "--out", tmp_path
    )
    assert "prompts.csv: it is not in the manifest" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == user_files

    task = (tmp_path / "prompts.csv").rename(tmp_path / "task.csv")
    shared_options = ["--model", model_directory, "--out", tmp_path, "--layers", 1]
    assert run_cli(*shared_options, "--task", task).exit_code == 0
    assert (tmp_path / "transfer.csv").read_text() == "my notes"
    assert "this run's input" in run_cli(*shared_options, "--task", tmp_path / "prompts.csv").stderr
    (tmp_path / "helix.csv").write_text("edited")
    assert "helix.csv: it is not in the manifest" in run_cli(*shared_options, "--task", task).stderr
    assert run_cli(*shared_options, command="pairs").exit_code == 0
    assert (tmp_path / "helix.csv").read_text() == "edited"
    assert not (tmp_path / "steering.csv").exists()


@pytest.mark.parametrize("command", ["fourier", "walk", "mechanism"])
def test_chat_variable_reaches_template(model_directory, tmp_path, command):
    model = copytree(model_directory, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{{ raise_exception([flag, count, strftime_now('%B')] | tojson) }}{{ messages[0].content }}"
    )
    arguments = ["--model", model, "--out", tmp_path / "out"]
    for assignment in ["flag=False", "count=2", "date=2025-03-01"]:
        arguments += ["--chat-variable", assignment]
    assert '[false, 2, "March"]' in run_cli(*arguments, command=command).output
    assert "NAME=VALUE" in run_cli("--chat-variable", "flag", command=command).output


def test_version_prints_package_version():
    assert run_cli(command="--version").stdout == f"tl-cyclic {tc.__version__}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("-1", [3]), ("-3--2", [1, 2]), ("0,-1,3", [0, 3]), ("1--1", [1, 2, 3]), ("-9", [-9])],
)
def test_parse_layers_counts_negative_layers_from_end(text, expected):
    assert parse_layers(text, layer_count=4) == expected


def test_parse_layers_rejects_empty_range():
    with pytest.raises(tc.InvalidValueError, match="empty range"):
        parse_layers("3--2", layer_count=4)


@pytest.mark.parametrize(
    ("command", "function", "position", "expected_position"),
    [
        ("fourier", "fourier.command.fourier_study", "-2", -2),
        ("walk", "walk.command.walk", "start", "start"),
        ("mechanism", "mechanism.command.mechanism_study", "0", 0),
        ("discover", "discovery.command.discover", None, None),
    ],
)
def test_site_position_and_layers_reach_study(
    model_directory, tmp_path, command, function, position, expected_position
):
    arguments = [
        "--model",
        model_directory,
        "--out",
        tmp_path,
        "--site",
        "mlp_out",
        "--layers",
        "-1",
    ]
    if position is not None:
        arguments += ["--position", position]
    with patch(f"tl_cyclic.studies.{function}", side_effect=tc.TLCyclicError) as study:
        run_cli(*arguments, command=command)
    keywords = study.call_args.kwargs
    assert keywords["site"] == "mlp_out"
    assert keywords.get("position") == expected_position
    assert keywords["layer" if command == "walk" else "layers"] == [3]


@pytest.mark.parametrize(
    ("flags", "expected"), [(["--progress"], [True]), (["--no-progress"], [False]), ([], [])]
)
def test_progress_option_sets_progress_bars(tmp_path, flags, expected):
    with patch("tl_cyclic.cli.context.set_progress_bars") as set_progress_bars:
        run_cli("--weights", tmp_path / "missing", "--out", tmp_path, *flags, command="modular")
    assert [call.args[0] for call in set_progress_bars.call_args_list] == expected


@pytest.mark.parametrize(
    ("error", "is_bug"),
    [
        (tc.InvalidTypeError("invalid input"), False),
        (PermissionError(13, "Permission denied", "my model/config.json"), False),
        (PermissionError(13, "Permission denied", "unrelated.json"), True),
        (ValueError("operands could not be broadcast"), True),
    ],
)
def test_command_context_reports_unexpected_errors_as_bugs(tmp_path, monkeypatch, error, is_bug):
    monkeypatch.delenv("TL_CYCLIC_DEBUG", raising=False)
    arguments = ["--model", "my model", "--out", tmp_path]
    with patch("tl_cyclic.cli.context.load_model", side_effect=error):
        result = run_cli(*arguments)
        assert result.exit_code == 1
        if is_bug:
            assert re.search(r"is a bug.*TL_CYCLIC_DEBUG=1", result.stderr)
        else:
            assert result.stderr == f"Error: {error}\n"
        monkeypatch.setenv("TL_CYCLIC_DEBUG", "1")
        assert run_cli(*arguments).exception is error
