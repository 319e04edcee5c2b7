"""Record the activations of many prompts, in memory or on disk."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_cyclic.edits import ActivationMatrix, HookSite, Intervention, Position, Site
from tl_cyclic.engine import (
    MAX_EDITS,
    CachedPrefill,
    EditedOutput,
    Job,
    PrefillOutput,
    can_shard_job,
    execute_job,
    propagate_errors,
    run_on_main_process,
)
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Layers, Model, assume_fixed_structure, get_solver_device
from tl_cyclic.tasks import ChatOption, TokenTable
from tl_cyclic.tokenization import Prompts, strip_padding, to_chat_prompts

from .container import Activations, allocate_nan_tensor
from .disk_recording import DiskRecording, open_recording
from .layout import RecordingLayout


class Recording:
    """An in-memory buffer that collects the activations of a job's clean runs in prompt order."""

    def __init__(self, job: Job) -> None:
        self._layout = RecordingLayout(job)
        hint = "Pass a `folder` to `record`, or record fewer layers"
        self._layout.check_capacity(psutil.virtual_memory().available, "memory", hint)
        self.layers = {
            layer: allocate_nan_tensor(*shape) for layer, shape in self._layout.shapes.items()
        }

    def add(self, output: PrefillOutput) -> None:
        """Copy the rows of a clean run into the buffer, for every plan that it has."""
        row_indices = self._layout.get_row_indices(output)
        for layer, rows in output.activations.items():
            self.layers[layer][..., *row_indices, :] = rows  # type: ignore[index]

    def add_edited(self, output: EditedOutput) -> None:
        """Overwrite the rows that edits have changed."""
        row_indices = self._layout.get_row_indices(output)
        for layer, rows in output.activations.items():
            self.layers[layer][row_indices] = rows

    def to_activations(self) -> Activations:
        """Return the buffer as `Activations`, without copying it."""
        layout = self._layout
        keys = layout.job.prompts.keys
        if layout.job.records_plans:
            keys = np.tile(keys, (len(layout.job.plans), 1))
        device = get_solver_device(layout.job.model)
        return Activations(layout.source, self.layers, layout.token, keys, device)


@assume_fixed_structure
def record(
    model: Model,
    prompts: Prompts | TokenTable,
    layers: Layers = None,
    *,
    site: Site = "resid_post",
    position: Position = -1,
    edits: Iterable[Intervention | None] | Intervention | None = None,
    folder: str | Path | None = None,
    share: bool = False,
    attention_mask: ArrayLike | None = None,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Activations:
    """Record activations, as if each prompt had been run alone.

    Args:
        model: A TransformerLens model. Its attached hooks apply.
        prompts: Texts, a `Task`, lists of token ids, or a `[batch, position]` tensor of ids, whose
            padding is removed. A table from `label_tokens` gives a row for each of its rows.
        layers: The layers to record, by default all. Negative ones count from the end, and the
            result's keys are 0-based. The forward pass stops at the last recorded layer.
        site, position: The hook site in each layer, as in `Intervention`.
        edits: Interventions, each run separately, or None in the list for the unedited model. Each
            layer then has a first axis of edits. They resume from one clean run.
        folder: A directory to write the activations to. Each layer is then loaded on access.
            Repeating the call resumes an interrupted recording, and concurrent calls wait for the
            writer. A recording of other prompts, weights or edits raises a ValueError and is kept.
        share: Whether to shard the prompts across the processes of `torchrun` or `accelerate
            launch`. Every process must then make this call, and each receives the whole result.
        attention_mask: The mask of non-padding tokens in a tensor of ids. By default, it is
            inferred from the pad id, and it is required if that is ambiguous.
        chat: True, or a dict of template variables, applies the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS, by default as the model does. It is never added twice.

    Example:
        >>> activations = tc.record(model, ["On Monday", "In early March"], layers=[2, 4])
        >>> activations[4].shape
        torch.Size([2, 768])
    """
    with propagate_errors(share):
        if isinstance(prompts, TokenTable):
            _check_table_options(position, attention_mask, chat, prepend_bos)
            job = Job.from_table(model, prompts)
        else:
            prompts = to_chat_prompts(prompts, chat)
            if attention_mask is not None:
                prompts = strip_padding(model, prompts, attention_mask)
            job = Job.from_prompts(model, prompts, prepend_bos)
        job = job.with_recording(layers, site, position)
        if edits is not None:
            job = job.with_recorded_interventions(_as_recorded_edits(edits, folder, share))
        if folder is not None:
            return _record_to_disk(Path(folder), job, can_shard_job(job, share))
        recording = Recording(job)
        execute_job(
            job, "Recording", on_clean=recording.add, on_edited=recording.add_edited, share=share
        )
        return recording.to_activations()


@assume_fixed_structure
def stream_activations(
    model: Model,
    tokens: TokenTable,
    layers: Layers,
    consume: Callable[[Int[np.ndarray, " row"], dict[int, ActivationMatrix]], None],
    site: Site = "resid_post",
) -> None:
    """Call `consume(row_indices, activations_by_layer)` on each chunk of `tokens`, storing none."""
    job = Job.from_table(model, tokens).with_recording(layers, site)
    layout = RecordingLayout(job)

    def consume_output(output: PrefillOutput) -> None:
        consume(layout.get_row_indices(output)[0], output.activations)

    execute_job(job, "Streaming", on_clean=consume_output)


def _check_table_options(
    position: Position, attention_mask: object, chat: ChatOption, prepend_bos: bool | None
) -> None:
    """Raise if `record` received an option that a token table already determines."""
    is_passed = {
        "position": not np.array_equal(position, -1),
        "attention_mask": attention_mask is not None,
        "chat": chat is not False,
        "prepend_bos": prepend_bos is not None,
    }
    for name in filter(is_passed.get, is_passed):
        raise InvalidValueError(f"A token table determines its own tokens, so omit `{name}`.")


def _as_recorded_edits(edits: object, folder: object, share: bool) -> list[Intervention | None]:
    """Validate the argument `edits` of `record`."""
    if folder is not None or share:
        raise InvalidValueError("`edits` cannot be combined with `folder` or `share`.")
    edit_list: list[Any] = (
        list(islice(edits, MAX_EDITS + 1)) if isinstance(edits, Iterable) else [edits]
    )
    if not 0 < len(edit_list) <= MAX_EDITS:
        raise InvalidValueError(f"`edits` must have 1 to {MAX_EDITS:,} edits.")
    for edit in edit_list:
        if not isinstance(edit, Intervention | None):
            raise InvalidTypeError(
                f"Each of `edits` must be an Intervention(edit, layer) or None; got {edit!r:.60}."
            )
    return edit_list


def _record_to_disk(directory: Path, job: Job, is_sharded: bool) -> Activations:
    """Verify the rows stored in `directory`, and record the missing ones."""
    recording = DiskRecording(RecordingLayout(job), directory)
    run_job = partial(execute_job, job, share=is_sharded)

    def run_on_writer[Argument, Result](
        method: Callable[[Argument], Result], argument: Argument
    ) -> Result:
        return run_on_main_process(partial(method, argument)) if is_sharded else method(argument)

    with ExitStack() as locks:
        stored, missing = run_on_writer(recording.prepare, locks)
        run_job("Checking", on_clean=partial(run_on_writer, recording.check_rows), only=stored)
        run_job("Recording", on_clean=partial(run_on_writer, recording.add), only=missing)
        return open_recording(directory, get_solver_device(job.model))


def get_cached_activations(
    prefill: CachedPrefill, job: Job, hook_site: HookSite
) -> ActivationMatrix:
    """Return the activations at `hook_site`, which `prefill` has cached."""
    job = job.with_recording(hook_site.layer, hook_site.site, hook_site.position)
    recording = Recording(job)
    prefill.read_activations(job, recording.add)
    return recording.to_activations()[hook_site.layer]
