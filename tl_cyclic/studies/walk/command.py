"""The `tl-cyclic walk` command."""

from pathlib import Path
from typing import Annotated

import typer

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import load_task
from tl_cyclic.cli.options import (
    GPT2,
    TASK_HELP,
    Chat,
    ChatVariables,
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    PositionOption,
    Progress,
    RemoteCode,
    Seed,
    Shots,
    SiteOption,
    build_layers_option,
    parse_chat_options,
    parse_layers,
    parse_position,
)

lazy from . import walk


def run_command(
    context: typer.Context,
    model: ModelName = GPT2,
    task: Annotated[str, typer.Option(help=TASK_HELP)] = "weekday-sequence",
    out: OutputDirectoryOption = Path("results/walk"),
    layers: Annotated[str | None, build_layers_option("four, from 60% to 90% of the depth")] = None,
    by: Annotated[
        int | None, typer.Option(help="The number of labels to move by. By default 3.")
    ] = None,
    label: Annotated[str, typer.Option(help="The column to fit the manifold to.")] = "answer",
    site: SiteOption = "resid_post",
    position: PositionOption = "-1",
    steps: Annotated[int, typer.Option(min=2, help="The number of points on each path.")] = 50,
    prompts: Annotated[
        int, typer.Option(min=1, help="The maximum number of prompts to steer.")
    ] = 40,
    shots: Shots = None,
    chat: Chat = False,
    chat_variable: ChatVariables = None,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Steer activations along a cycle's manifold, and measure whether the answer follows."""
    with command_context(context) as command:
        loaded_task = load_task(task, shots)
        loaded_model = command.load_model()
        study = walk(
            loaded_model,
            loaded_task,
            layer=parse_layers(layers, loaded_model.cfg.n_layers),
            by=by,
            label=label,
            site=site,
            position=parse_position(position),
            steps=steps,
            max_prompts=prompts,
            chat=parse_chat_options(chat, chat_variable),
            seed=seed,
        )
        command.write_report(study)
