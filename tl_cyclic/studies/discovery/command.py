"""The `tl-cyclic discover` command."""

from pathlib import Path
from typing import Annotated

import typer

from tl_cyclic.cli.context import command_context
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
    SiteOption,
    build_layers_option,
    parse_layers,
)
lazy from tl_cyclic.tasks import CONTEXTS, read_contexts, read_words

lazy from . import discover, validate_words


def run_command(
    context: typer.Context,
    model: ModelName = GPT2,
    words: Annotated[
        Path | None, typer.Option(help="A file of words, in any order. By default built-in lists.")
    ] = None,
    contexts: Annotated[
        Path | None,
        typer.Option(help="A file of contexts with {word}. By default six neutral ones."),
    ] = None,
    out: OutputDirectoryOption = Path("results/discover"),
    layers: Annotated[str | None, build_layers_option("all")] = None,
    site: SiteOption = "resid_post",
    seed: Seed = 0,
    progress: Progress = None,
    device: Device = None,
    dtype: Dtype = DtypeName.float32,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Test whether some words lie on a ring or a line, and infer their order."""
    with command_context(context) as command:
        word_lists = {words.stem: validate_words(read_words(words))} if words else None
        templates = read_contexts(contexts) if contexts else CONTEXTS
        loaded_model = command.load_model()
        study = discover(
            loaded_model,
            word_lists,
            contexts=templates,
            layers=parse_layers(layers, loaded_model.cfg.n_layers),
            site=site,
            seed=seed,
        )
        command.write_report(study)
