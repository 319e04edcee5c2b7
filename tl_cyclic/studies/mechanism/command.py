"""The `tl-cyclic mechanism` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import load_task, select_addition_task
from tl_cyclic.cli.options import (
    SMOL_LM,
    Chat,
    ChatVariables,
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    Progress,
    RemoteCode,
    Seed,
    Shots,
    SiteOption,
    TaskOrAddition,
    build_layers_option,
    parse_chat_options,
    parse_layers,
    parse_position,
)

lazy from . import mechanism_study


def run_command(
    context: typer.Context,
    model: ModelName = SMOL_LM,
    task: TaskOrAddition = None,
    out: OutputDirectoryOption = Path("results/mechanism"),
    layers: Annotated[str | None, build_layers_option("all are scanned")] = None,
    site: SiteOption = "resid_post",
    position: Annotated[
        str | None,
        typer.Option(help="A token index or a template slot. By default the variable's token."),
    ] = None,
    variable: Annotated[
        Literal["answer", "start", "offset"], typer.Option(help="The variable to swap.")
    ] = "answer",
    rank: Annotated[
        list[int] | None, typer.Option(help="A rank to try; repeat for more. By default 1 to 16.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="The training steps at each layer.")] = 150,
    prompts: Annotated[int, typer.Option(min=20, help="The maximum number of prompts.")] = 800,
    shots: Shots = None,
    chat: Chat = False,
    chat_variable: ChatVariables = None,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Find the causal subspace of the answer, and the neurons that write to it."""
    with command_context(context) as command:
        user_task = task and load_task(task, shots)  # An invalid task fails before the model loads.
        loaded_model = command.load_model()
        task = task or select_addition_task(loaded_model)
        study = mechanism_study(
            loaded_model,
            (user_task or load_task(task, shots)).sample(prompts, seed=seed),
            variable=variable,
            layers=parse_layers(layers, loaded_model.cfg.n_layers),
            site=site,
            position=None if position is None else parse_position(position),
            rank=rank or None,
            chat=parse_chat_options(chat, chat_variable),
            steps=steps,
            seed=seed,
        )
        command.write_report(study, task=task)
