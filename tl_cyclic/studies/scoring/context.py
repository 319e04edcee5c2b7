"""The model and the options that every step of a study shares."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from typing import Any, cast

import numpy as np

from tl_cyclic.activations import Activations, Recording, record
from tl_cyclic.edits import Position, Site
from tl_cyclic.engine import Job
from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Layers, Model, check_model, get_solver_device, resolve_layers
from tl_cyclic.preprocessing import use_solver_device
from tl_cyclic.tasks import ChatOption, Task
from tl_cyclic.tokenization import Prompts, to_chat_prompts

from .accuracy import Accuracy, build_accuracy
from .spacing import resolve_leading_space
from .trials import Trials


def solve_on_model_device[F: Callable](study: F) -> F:
    """Decorate a study, whose first parameter is `model`, to sweep and fit on the model's GPU."""

    @wraps(study)
    def run_study(model: Model, *args: Any, **kwargs: Any) -> Any:
        check_model(model)
        with use_solver_device(get_solver_device(model)):
            return study(model, *args, **kwargs)

    return cast(F, run_study)


@dataclass(frozen=True, eq=False)
class StudyContext:
    """The model and the options of one call to a study.

    A public function builds one, calls `apply_chat_template` once on each input, and passes the
    context down. No other method applies `chat`.

    Attributes:
        model: A TransformerLens model.
        prepend_bos: Whether to prepend BOS. None follows the model's default.
        chat: True, or a dict of template variables, to apply the chat template.
        seed: The seed of every split, sample and random control.
    """

    model: Model
    _: KW_ONLY
    prepend_bos: bool | None = None
    chat: ChatOption = False
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.seed, int) and self.seed < 0:
            raise InvalidValueError(f"`seed` must be 0 or more; got {self.seed}.")

    def apply_chat_template[T](self, prompts: T) -> T:
        """Convert a task or texts to conversations if `chat` is set."""
        return to_chat_prompts(prompts, self.chat)

    def resolve_leading_space(self, task: Task) -> Task:
        """Return `task` with each unresolved leading space set to the model's preference."""
        return resolve_leading_space(self.model, task, self.prepend_bos)

    def resolve_layers(self, layers: Layers) -> list[int]:
        """Return distinct 0-based layers. Negative layers count from the end; None selects all."""
        check_model(self.model)
        return resolve_layers(self.model, layers)

    def resolve_layer(self, layer: int) -> int:
        """Return the 0-based index of one layer. A negative layer counts from the end."""
        if layer is None:
            raise InvalidTypeError("`layer` must be an int; got None.")
        return self.resolve_layers([layer])[0]

    def create_rng(self) -> np.random.Generator:
        """Return a new generator seeded with `seed`. Every call restarts the same stream."""
        return np.random.default_rng(self.seed)

    def build_job(self, prompts: Prompts) -> Job:
        """Build a job that reads the next-token distribution after each prompt."""
        return Job.from_prompts(self.model, prompts, self.prepend_bos)

    def build_scoring_job(self, task: Task) -> Job:
        """Build a job that scores each label of `task` after each of its prompts."""
        task = self.resolve_leading_space(task)
        if len(task.labels) < 2:
            raise InvalidValueError(
                f"`task` must have at least 2 labels; got only {task.labels[0]!r}. "
                "List the other possible answers in Task(table, labels=...)."
            )
        return self.build_job(task).with_answers(task.choices, tuple(task.spellings.values()))

    def record(
        self, prompts: Prompts, layers: Layers, site: Site = "resid_post", position: Position = -1
    ) -> Activations:
        """Record the activations of `prompts`, keyed by 0-based layer."""
        return record(
            self.model, prompts, layers, site=site, position=position, prepend_bos=self.prepend_bos
        )

    def score_and_record(
        self, task: Task, layers: Layers, site: Site = "resid_post", position: Position = -1
    ) -> tuple[Accuracy, Activations]:
        """Score `task` and record its activations in one run."""
        task = self.resolve_leading_space(task)
        job = self.build_scoring_job(task).with_recording(layers, site, position)
        job = job.with_interventions([None])
        recording = Recording(job)
        trials = Trials(job, task.answer_indices).run("Recording", on_clean=recording.add)
        return build_accuracy(task, trials), recording.to_activations()
