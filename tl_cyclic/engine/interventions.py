"""`intervene`: run many edits on many prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_cyclic.edits import Edit, Intervention, Position, Site, as_intervention
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model
from tl_cyclic.tasks import ChatOption
from tl_cyclic.tokenization import NextTokenScorer, Prompts, to_chat_prompts

from .job import Job
from .runner import InterventionOutput, PrefillOutput
from .scheduler import execute_job, ignore_output

MAX_RESULT_BYTES = 8 * 2**30
MAX_EDITS = 1_000_000

OptionalEdit = Intervention | Edit | None


def intervene(
    model: Model,
    prompts: Prompts,
    edits: Iterable[OptionalEdit] | OptionalEdit,
    *,
    layer: int | None = None,
    site: Site | None = None,
    position: Position | None = None,
    tokens: Sequence[int] | None = None,
    answers: Sequence[str] | None = None,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Float[Tensor, "edit prompt token"]:
    """Run each edit on each prompt, and return log-probabilities under the full softmax.

    The result equals that of a separate forward pass for each prompt. The clean run is shared, so
    an edit recomputes only the tokens and layers that it changes.

    Args:
        model: A TransformerLens model. Any hooks that are attached to it apply.
        prompts: Texts, unpadded lists of token ids, or a `Task`.
        edits: The edits, each run separately: an Intervention, a bare edit, or None for no edit.
        layer, site, position: The hook site of the bare edits, as in `Intervention`; by default the
            last token of "resid_post". Without `layer`, a fitted edit acts at the one layer and
            site of its provenance. If there are no bare edits, any of these that is passed must
            equal each Intervention's own.
        tokens: The vocabulary ids to return. By default, all.
        answers: The texts to score instead of `tokens`, whole and exactly as they follow the
            prompt. The probability of each excludes the other answers that extend it.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to add BOS; by default as the model does. It is never added twice.

    Example:
        >>> edits = [None, lambda rows: rows * 0]
        >>> tc.intervene(model, ["Monday, Tuesday,"], edits, layer=6, answers=[" Wednesday"]).shape
        torch.Size([2, 1, 1])
    """
    job = Job.from_prompts(model, to_chat_prompts(prompts, chat), prepend_bos)
    if answers is None:
        job = job.with_readout(NextTokenScorer(model, tokens))
    elif tokens is not None:
        raise InvalidValueError("Pass either `tokens` or `answers`; got both.")
    elif isinstance(answers, str) or not all(isinstance(answer, str) for answer in answers):
        raise InvalidValueError(f"`answers` must be a list of texts; got {answers!r:.60}.")
    else:
        job = job.with_answers([tuple(answers)] * len(job.prompts))

    shape = (len(job.prompts), job.readouts[0].size)
    interventions = as_interventions(job, edits, *shape, layer, site, position)
    return collect_log_probs(job.with_interventions(interventions), "Intervening")


def as_interventions(
    job: Job,
    edits: Iterable[OptionalEdit] | OptionalEdit,
    row_count: int,
    column_count: int,
    layer: int | None = None,
    site: Site | None = None,
    position: Position | None = None,
    default_position: Position | None = None,
) -> Iterator[Intervention | None]:
    """Validate a caller's `edits`, each of which returns `row_count` × `column_count` values."""
    edit_list: list[Any] = []
    for edit in edits if isinstance(edits, Iterable) and not callable(edits) else [edits]:
        edit_list.append(edit)
        check_result_size(len(edit_list), row_count, column_count)  # `edits` may be endless
    if not edit_list:
        raise InvalidValueError("`edits` has no edits. Pass [None] for the unedited model.")
    has_bare_edits = not all(isinstance(edit, Intervention | None) for edit in edit_list)
    if has_bare_edits and position is None:
        position = default_position
    return (
        edit
        if edit is None or (has_bare_edits and isinstance(edit, Intervention))
        else as_intervention(edit, layer, site, position, layer_count=job.model.cfg.n_layers)
        for edit in edit_list
    )


def check_result_size(edit_count: int, prompt_count: int, column_count: int) -> None:
    """Raise if a float32 result of this shape exceeds `MAX_RESULT_BYTES` or `MAX_EDITS`."""
    byte_count = 4 * edit_count * prompt_count * column_count
    if byte_count > MAX_RESULT_BYTES:
        raise InvalidValueError(
            f"The result would take {byte_count / 2**30:,.0f} GiB or more, for {edit_count:,} "
            f"edits × {prompt_count:,} runs × {column_count:,} values; the limit is "
            f"{MAX_RESULT_BYTES // 2**30} GiB. Run fewer at once, or select fewer outputs, as "
            "with `tokens` or `answers` in `intervene`."
        )
    if edit_count > MAX_EDITS:
        raise InvalidValueError(
            f"At most {MAX_EDITS:,} edits are run in one call; got {edit_count:,} or more."
        )


def collect_log_probs(
    job: Job,
    description: str,
    on_clean: Callable[[PrefillOutput], None] = ignore_output,
    on_scores: Callable[[InterventionOutput], None] = ignore_output,
) -> Float[Tensor, "plan prompt column"]:
    """Run `job` with `execute_job`, and return all of its log-probabilities."""
    shape = (len(job.plans), len(job.prompts), job.readouts[0].size)
    check_result_size(*shape)
    log_probs = torch.empty(shape, dtype=torch.float32, device="cpu")

    def store_output(output: InterventionOutput) -> None:
        log_probs[output.plan_indices, output.prompt_indices] = output.log_probs
        on_scores(output)

    execute_job(job, description, on_clean=on_clean, on_scores=store_output)
    return log_probs
