"""`audit_manifold`: run the six questions, and collect their verdicts and controls."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pandas as pd

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Model, get_model_fingerprint
from tl_cyclic.results import Verdict, tabulate_verdicts
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, solve_on_model_device
from tl_cyclic.studies.walk import (
    build_copy_task,
    get_cycle,
    get_cycle_indices,
    get_default_label_layer,
)
from tl_cyclic.tasks import ChatOption, Cycle, Task
from tl_cyclic.tokenization import check_one_token

from .config import QUESTIONS, AuditConfig
from .context import AuditContext, Evidence, InsufficientDataError
from .continuity import audit_continuity
from .decodability import audit_decodability
from .occupancy import Texts, audit_occupancy
from .ownership import Covariates, audit_ownership, read_covariates
from .result import Audit
from .shape import audit_shape
from .use import audit_use

_ANSWER_DEPTH = 0.8
_DEFAULT_CONFIG = AuditConfig()
_QUESTION_BY_PARAMETER = {
    "texts": "occupancy",
    "covariates": "ownership",
    "edit_layer": "continuity",
    "read_layer": "continuity",
}


@attach_settings
@solve_on_model_device
def audit_manifold(
    model: Model,
    task: Task | Cycle | Sequence[str],
    layer: int | None = None,
    *,
    position: int | str | None = None,
    label: str | None = None,
    texts: Texts | None = None,
    covariates: Covariates | None = None,
    questions: str | Iterable[str] = QUESTIONS,
    edit_layer: int | None = None,
    read_layer: int = -1,
    max_prompts: int = 60,
    config: AuditConfig = _DEFAULT_CONFIG,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Audit:
    """Test a ring or a line for decodability, shape, continuity, occupancy, ownership and use.

    Each question has a control, and its verdict may be "cannot tell". All of them read the residual
    stream, and each row's `detail` states its layer and token.

    Args:
        model: A TransformerLens model.
        task: A task with a cycle. For a `Cycle`, or a list of labels that wraps, the model copies
            each label in five templates.
        layer: The audited layer. The default is at 80% of the depth for the answer, and at a third
            for any other `label`.
        position: The audited token. The default is a task's last, and otherwise the slot "start".
        label: The column that the manifold is fitted to, as in `walk`. The default is "start" at
            that slot, and otherwise "answer".
        texts: Documents that mention the labels, for occupancy. They get no chat template.
        covariates: For ownership, names of the task's columns, or a mapping from names to values
            by label: a list in the labels' order, or a mapping. A DataFrame has a row for each
            label, which its index or its column `label` names. Values that are not numbers are
            categories.
        questions: The questions to run. The others get the verdict "cannot tell".
        edit_layer: The layer at which continuity edits the label's token. The default is 2, or
            less in a model with under 12 layers.
        read_layer: The layer at which continuity reads the last token.
        max_prompts: The maximum number of prompts that continuity and use each edit.
        config: The thresholds and the sample sizes.
        seed: The seed of every sample and control.
        chat: True, or a dict of template variables, to apply the chat template to a task.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> audit = tc.studies.audit_manifold(model, tc.tasks.WEEKDAYS, questions="shape")
        >>> audit.table.set_index("question")["verdict"]["shape"]
        'ring'

    References:
        Gupta, Fruengel and Heimersheim 2026 (arXiv 2610.37796), on continuity and occupancy.
    """
    study = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    if chat and not isinstance(task, Task):
        raise InvalidValueError(
            "`chat` needs a task. A list of labels is copied in plain text, in any model."
        )
    if isinstance(texts, pd.DataFrame) and "text" in texts:
        texts = texts["text"]
    if position is None:
        position = -1 if isinstance(task, Task) else "start"
    check_one_token(position, "An audit")
    label = label or ("start" if position == "start" else "answer")
    task = study.apply_chat_template(_as_task(task)).drop_duplicate_prompts()
    get_cycle_indices(task, label)
    layer_count = model.cfg.n_layers
    if layer is None and label == "answer":
        layer = int(_ANSWER_DEPTH * layer_count)
    layer = study.resolve_layer(get_default_label_layer(layer_count) if layer is None else layer)
    questions = _resolve_questions(
        questions,
        texts=texts,
        covariates=covariates,
        edit_layer=edit_layer,
        read_layer=None if read_layer == -1 else read_layer,
    )
    edit_layer = study.resolve_layer(min(2, layer_count // 6) if edit_layer is None else edit_layer)
    read_layer = study.resolve_layer(read_layer)
    if "continuity" in questions and read_layer <= edit_layer and layer_count > 1:
        raise InvalidValueError(
            f"`read_layer` must be after edit_layer={edit_layer}; got {read_layer}."
        )
    if max_prompts < 1:
        raise InvalidValueError(f"`max_prompts` must be at least 1; got {max_prompts}.")
    audit = AuditContext(
        study=study,
        config=config,
        task=task,
        layer=layer,
        position=position,
        label=label,
        max_prompts=max_prompts,
    )
    covariate_table = read_covariates(audit, () if covariates is None else covariates)
    functions: dict[str, Callable[[AuditContext], Evidence]] = {
        "decodability": audit_decodability,
        "shape": audit_shape,
        "continuity": partial(audit_continuity, edit_layer=edit_layer, read_layer=read_layer),
        "occupancy": partial(audit_occupancy, texts=texts),
        "ownership": partial(audit_ownership, covariates=covariate_table),
        "use": audit_use,
    }
    evidence = {}
    for question, function in functions.items():
        try:
            if question not in questions:
                raise InsufficientDataError("Not in `questions`, so it was not run.")
            evidence[question] = function(audit)
        except InsufficientDataError as error:
            evidence[question] = Evidence(Verdict(question, detail=str(error)), {})
    controls = [
        (question, name, *map(float, estimate))
        for question, item in evidence.items()
        for name, estimate in item.controls.items()
    ]
    return Audit(
        table=tabulate_verdicts(item.verdict for item in evidence.values()),
        controls=pd.DataFrame(
            controls, columns=["question", "control", "statistic", "low", "high"]
        ),
        gains=evidence["continuity"].details,
        mentions=evidence["occupancy"].details,
        harmonics=evidence["use"].details,
        manifold=audit.manifold if evidence["shape"].controls else None,
        task=task,
        source=get_model_fingerprint(model),
    )


def _as_task(task: Task | Cycle | Sequence[str]) -> Task:
    """Return `task`, or the copy task of a cycle or a list of labels."""
    if isinstance(task, str | set | frozenset | pd.DataFrame) or not isinstance(
        task, Task | Cycle | Iterable
    ):
        raise InvalidTypeError(
            f"`task` must be a Task, a Cycle or an ordered list of labels; got {task!r:.60}."
        )
    if not isinstance(task, Task):
        task = build_copy_task(task if isinstance(task, Cycle) else Cycle(task))
    get_cycle(task)
    return task


def _resolve_questions(questions: str | Iterable[str], **inputs: object) -> list[str]:
    """Validate `questions`, and reject an input that none of them reads."""
    names = [questions] if isinstance(questions, str) else list(questions)
    if not names or not set(names) <= set(QUESTIONS):
        raise InvalidValueError(f"`questions` must be one or more of {QUESTIONS}; got {names}.")
    for parameter, question in _QUESTION_BY_PARAMETER.items():
        if inputs[parameter] is not None and question not in names:
            raise InvalidValueError(
                f"`{parameter}` needs {question!r} in `questions`; got {names}."
            )
    return names
