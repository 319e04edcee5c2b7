"""The `tl-cyclic pairs` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tl_cyclic import tasks
from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import load_task
from tl_cyclic.cli.options import (
    GPT2,
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    Progress,
    RemoteCode,
    Seed,
    build_layers_option,
    parse_layers,
)
from tl_cyclic.errors import InvalidValueError
lazy from tl_cyclic.signals import Experts, Neurons, has_experts
lazy from tl_cyclic.tasks import MinimalPairs, minimal_pairs

lazy from . import compare_pairs


class TextTransform(StrEnum):
    """The values of `--transform`."""

    strip_digits = "strip-digits"
    replace_digits = "replace-digits"
    replace_labels = "replace-labels"


def run_command(
    context: typer.Context,
    model: ModelName = GPT2,
    texts: Annotated[
        Path | None,
        typer.Option(help="A text file or a table. By default a hundred model-written texts."),
    ] = None,
    out: OutputDirectoryOption = Path("results/pairs"),
    layers: Annotated[str | None, build_layers_option("all")] = None,
    transform: Annotated[
        TextTransform,
        typer.Option(help="Used unless the file has a `transformed` column.", case_sensitive=False),
    ] = TextTransform.strip_digits,
    task: Annotated[
        str, typer.Option(help="The task whose labels replace-labels replaces; a name or a file.")
    ] = "weekdays",
    threshold: Annotated[
        float, typer.Option(help="The activation above which a neuron fires.")
    ] = 0.5,
    margin: Annotated[
        float, typer.Option(min=1, help="The equivalence margin of the rate ratio.")
    ] = 1.5,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Find the experts, or in a dense model the neurons, that depend on digits or labels."""
    with command_context(context) as command:
        pairs = _load_pairs(texts, transform, task, seed)
        loaded_model = command.load_model()
        layer_indices = parse_layers(layers, loaded_model.cfg.n_layers)
        is_mixture = has_experts(loaded_model)
        signal = Experts(layer_indices) if is_mixture else Neurons(layer_indices, threshold)
        command.write_report(compare_pairs(loaded_model, pairs, signal, margin=margin))


def _load_pairs(
    path: Path | None, transform: TextTransform, task_name: str, seed: int
) -> MinimalPairs:
    """Pair each text with its `transformed` column, or else with the output of `transform`."""
    texts = tasks.sample_texts() if path is None else tasks.read_texts(path)
    if "transformed" in texts:
        return minimal_pairs(texts, texts["transformed"])
    if transform == TextTransform.strip_digits:
        return minimal_pairs(texts, tasks.strip_digits)
    if transform == TextTransform.replace_digits:
        return minimal_pairs(texts, tasks.replace_digits(seed))
    cycle = load_task(task_name, None).cycle
    if cycle is None:
        raise InvalidValueError(f"--task {task_name} has no cycle, so no labels to replace.")
    return minimal_pairs(texts, tasks.replace_labels(cycle))
