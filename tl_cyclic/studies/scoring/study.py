"""Measure a model's accuracy on a task."""

from tl_cyclic.models import Model
from tl_cyclic.settings import attach_settings
from tl_cyclic.tasks import ChatOption, Task

from .accuracy import Accuracy, build_accuracy
from .context import StudyContext
from .trials import Trials


@attach_settings
def accuracy(
    model: Model, task: Task, *, chat: ChatOption = False, prepend_bos: bool | None = None
) -> Accuracy:
    """Score every label after every prompt of a task, and compare the argmax with the answer.

    Args:
        model: A TransformerLens model.
        task: The prompts and labels. A label of several tokens is scored as a whole.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> tc.accuracy(model, tc.tasks.weekday_sequence()).is_able
        True
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat)
    task = context.resolve_leading_space(context.apply_chat_template(task))
    job = context.build_scoring_job(task).with_interventions([None])
    return build_accuracy(task, Trials(job, task.answer_indices).run("Scoring"))
