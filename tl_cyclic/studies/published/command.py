"""The `tl-cyclic published` command."""

from pathlib import Path
from typing import Annotated

import typer

from tl_cyclic.cli.context import command_context
from tl_cyclic.cli.options import (
    Device,
    Dtype,
    DtypeName,
    ModelName,
    OutputDirectoryOption,
    Progress,
    RemoteCode,
    Seed,
)
lazy from tl_cyclic.models import resolve_layers

lazy from . import published_study


def run_command(
    context: typer.Context,
    model: ModelName = "meta-llama/Llama-3.1-8B",
    out: OutputDirectoryOption = Path("results/published"),
    layer: Annotated[
        int | None,
        typer.Option(help="By default the earliest that steers validation prompts well."),
    ] = None,
    prompts: Annotated[
        int, typer.Option(min=60, help="The maximum number of prompts for each task.")
    ] = 10_000,
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Test whether months, weekdays and hours are computed with addition's base-10 features."""
    with command_context(context) as command:
        loaded_model = command.load_model()
        if layer is not None:
            (layer,) = resolve_layers(loaded_model, layer)
        study = published_study(loaded_model, layer=layer, max_prompts=prompts, seed=seed)
        command.write_report(study, layer=study.layer)
