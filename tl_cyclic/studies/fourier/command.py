"""The `tl-cyclic fourier` command."""

from pathlib import Path
from typing import Annotated

import typer

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.inputs import DEFAULT_SHOTS, load_task, select_addition_task
from tl_cyclic.cli.options import (
    ADDITION_TASKS,
    CYCLE_TASKS,
    SMOL_LM,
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
    TaskOrAddition,
    build_layers_option,
    parse_chat_options,
    parse_layers,
    parse_position,
)
lazy from tl_cyclic.tasks import addition

lazy from . import fourier_study

_TRANSFER_TEMPLATE = "{start} plus {offset} equals"


def run_command(
    context: typer.Context,
    model: ModelName = SMOL_LM,
    task: TaskOrAddition = None,
    out: OutputDirectoryOption = Path("results/fourier"),
    layers: Annotated[str | None, build_layers_option("all")] = None,
    site: SiteOption = "resid_post",
    position: PositionOption = "-1",
    prompts: Annotated[int, typer.Option(min=8, help="The maximum number of prompts.")] = 800,
    shots: Shots = None,
    chat: Chat = False,
    chat_variable: ChatVariables = None,
    period: Annotated[
        list[float] | None,
        typer.Option(help="A period to steer with; repeat for more. By default those detected."),
    ] = None,
    max_period: Annotated[
        int, typer.Option(min=2, max=150, help="The largest integer period to list.")
    ] = 24,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Find the Fourier features of a sum, and steer the answer with them."""
    task_key = (task or "addition").lower()
    has_transfer = task_key in ADDITION_TASKS + CYCLE_TASKS
    excluded_tables = () if has_transfer else ("transfer", "transfer_steering", "transfer_removal")
    with command_context(context, excluded_tables) as command:
        user_task = task and load_task(task, shots)  # An invalid task fails before the model loads.
        loaded_model = command.load_model()
        task = task or select_addition_task(loaded_model)
        transfer_to = None
        transfer_from = None
        if task_key in ADDITION_TASKS:
            reworded_task = load_task(task, shots, template=_TRANSFER_TEMPLATE)
            transfer_to = reworded_task.sample(prompts // 4, seed=seed)
        elif task_key in CYCLE_TASKS:
            addition_task = addition(shots=DEFAULT_SHOTS if shots is None else shots)
            transfer_from = addition_task.sample(prompts, seed=seed)
        study = fourier_study(
            loaded_model,
            (user_task or load_task(task, shots)).sample(prompts, seed=seed),
            periods=period or None,
            layers=parse_layers(layers, loaded_model.cfg.n_layers),
            site=site,
            position=parse_position(position),
            swept=range(2, max_period + 1),
            transfer_to=transfer_to,
            transfer_from=transfer_from,
            chat=parse_chat_options(chat, chat_variable),
            seed=seed,
        )
        command.write_report(study, task=task)
