"""The `tl-cyclic modular` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.options import OutputDirectoryOption, Progress, Seed
from tl_cyclic.errors import InvalidValueError
lazy from tl_cyclic.models import read_toy, read_weights
lazy from tl_cyclic.tasks import modular_addition, read_operands

lazy from . import (
    STEPS,
    TrainedToy,
    infer_addition_task,
    modular_study,
    sort_checkpoints,
    train_toy,
)


def run_command(
    context: typer.Context,
    weights: Annotated[
        Path | None, typer.Option(help="A safetensors file. By default a small model is trained.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Its JSON config. By default the one next to it.")
    ] = None,
    checkpoint: Annotated[
        list[Path] | None, typer.Option(help="An earlier file of weights; repeat for more.")
    ] = None,
    train: Annotated[
        Path | None, typer.Option(help="A table of its training pairs, with columns a and b.")
    ] = None,
    modulus: Annotated[
        int | None, typer.Option(min=2, help="By default the model's own, or 47 for training.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps. By default 4,000; 200 only memorize.")
    ] = None,
    out: OutputDirectoryOption = Path("results/modular"),
    seed: Seed = 0,
    progress: Progress = None,
) -> None:
    """Find the circuit with which a toy model does modular addition, and track its grokking."""
    with command_context(context) as command:
        has_conflict = steps if weights else config or checkpoint or train
        if has_conflict:
            raise InvalidValueError(
                "Give --config, --checkpoint and --train with --weights, and --steps without it."
            )
        command.finish_setup()
        if weights:
            toy = _load_toy(weights, config, checkpoint or [], train, modulus)
        else:
            task = modular_addition(modulus) if modulus else None
            toy = train_toy(task, steps=steps or STEPS, seed=seed)
        study = modular_study(
            toy.model, toy.task, train=toy.train, checkpoints=toy.checkpoints, seed=seed
        )
        command.write_report(study)


def _load_toy(
    weights_path: Path,
    config_path: Path | None,
    checkpoint_paths: list[Path],
    train_path: Path | None,
    modulus: int | None,
) -> TrainedToy:
    """Load a model and its training pairs, and defer the reading of each checkpoint."""
    steps_and_paths = sort_checkpoints(checkpoint_paths)
    model = read_toy(weights_path, config_path)
    task = infer_addition_task(model, modulus)
    checkpoints: Any = ((step, read_weights(path)) for step, path in steps_and_paths)
    train_task: Any = train_path and read_operands(train_path, task)
    return TrainedToy(model, task, train_task, checkpoints)
