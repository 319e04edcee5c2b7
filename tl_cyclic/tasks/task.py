"""A table of prompts and their answers."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike
from sklearn.model_selection import GroupShuffleSplit

from tl_cyclic.errors import InvalidValueError

from .chat import (
    ChatOption,
    as_conversation,
    attach_variables,
    build_chat_table,
    get_prefill,
    is_conversation,
    parse_chat_option,
    to_messages,
)
from .cycle import Cycle
from .templates import Shots, Spelling, build_cycle_table, format_answer, parse_slots
from .token_ids import as_id_table, format_id_label, parse_id_labels

Indices = Int[np.ndarray, " prompt"]


class Task:
    """A table of prompts with known answers.

    Args:
        table: One row per prompt, with the text columns `prompt` and `answer` and any others. An
            answer is the exact text that follows the prompt, with any leading space. For a model
            with no tokenizer, each prompt is a list of token ids and each answer an id. For an
            instruct model, a prompt may be a list of messages with a "role" and a "content".
        labels: All the possible answers, without leading spaces. The default is the cycle's
            labels, or else the table's distinct answers. Subsets of the task keep them all. The
            label of a token id is its number as text, such as "8".
        cycle: The cycle that the answers belong to, if there is one.
        open_spaces: Whether an answer's leading space is unresolved, as one flag or one per row. A
            study then selects the spacing that the model prefers.
        chat: True or a dict of template variables, to apply the chat template. See `as_chat`.

    Example:
        >>> table = pd.DataFrame({"prompt": ["1, 2,", "2, 3,"], "answer": [" 3", " 4"]})
        >>> tc.Task(table).labels
        ('3', '4')
        >>> tc.Task(pd.DataFrame({"prompt": [[3, 5, 59]], "answer": [8]}), labels=range(59))
        Task(1 prompts, 59 labels: (3, 5, 59) → 8, …)
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        labels: Iterable[str | int] | None = None,
        cycle: Cycle | None = None,
        open_spaces: ArrayLike = False,
        chat: ChatOption = False,
    ) -> None:
        self.table = pd.DataFrame(table).reset_index(drop=True).copy()
        self.cycle = cycle
        if self.table.empty:
            raise InvalidValueError("The task has no prompts: `table` is empty.")
        missing_columns = {"prompt", "answer"} - set(self.table)
        if missing_columns:
            raise InvalidValueError(
                f"`table` must have a {max(missing_columns)!r} column; got {list(self.table)}."
            )
        if self.is_chat:
            self.table["prompt"] = [
                as_conversation(prompt, f"The prompt in row {row_index}")
                for row_index, prompt in enumerate(self.table["prompt"])
            ]
        elif self.is_text:
            _check_text(self.table, "prompt")
        else:
            self.table = as_id_table(self.table)
        if self.is_text:
            _check_text(self.table, "answer")
        ends_in_text = [not ending[-1].isspace() for ending in self.endings]
        self.open_spaces = np.asarray(open_spaces, dtype=bool) & ends_in_text
        if labels is None:
            labels = cycle.labels if cycle else self.answer_labels
        self.labels = tuple(dict.fromkeys(map(_to_label, labels)))
        if not self.is_text:
            parse_id_labels(self.spellings)
        unknown_labels = set(self.answer_labels) - set(self.labels)
        if unknown_labels:
            raise InvalidValueError(
                f"The answer {min(unknown_labels)!r} is not one of the task's `labels`."
            )
        variables = parse_chat_option(chat)
        if variables is not None:
            vars(self).update(vars(self.as_chat(variables=variables)))

    @classmethod
    def from_cycle(
        cls,
        cycle: Cycle,
        templates: str | Iterable[str],
        *,
        offsets: Iterable[int] | None = None,
        spelling: Spelling = "words",
        shots: Shots = 0,
        space: bool | None = None,
        chat: ChatOption = False,
    ) -> Task:
        """Build a task with a prompt for every template, start and offset.

        Args:
            cycle: The cycle whose labels are the starts and the answers.
            templates: Strings with the slot `{start}`, and optionally `{offset}` and the start's
                neighbors, such as `{start-1}`. A template with no `{offset}` asks for the next
                label or, if `offsets` has one value, for the label at that offset.
            offsets: The offsets to pair with every start. The default is 1 to twice the period, or
                the keys of `spelling` if that is a mapping.
            spelling: The format of offsets: "words" (twenty-one), "digits" (21), or a mapping from
                each offset to its text.
            shots: The number of few-shot examples before each prompt, or their (start, offset)
                pairs. The examples are excluded from the rows.
            space: Whether each answer has a leading space. By default a study selects the spacing
                that the model prefers. With `shots`, it is inferred from the end of the template
                instead, and the model follows the examples.
            chat: True or a dict of template variables, to apply the chat template. See `as_chat`.

        Example:
            >>> tc.Task.from_cycle(tc.tasks.WEEKDAYS, "The day after {start} is")
            Task(7 prompts, 7 labels: 'The day after Monday is' → ' Tuesday', …)
        """
        templates = [templates] if isinstance(templates, str) else list(templates)
        if offsets is None and any("offset" in parse_slots(template) for template in templates):
            offsets = spelling if isinstance(spelling, Mapping) else range(1, 2 * cycle.period + 1)
        offsets = [1] if offsets is None else offsets
        table = build_cycle_table(cycle, templates, offsets, spelling, shots, space)
        return cls(table, cycle=cycle, open_spaces=space is None and not shots, chat=chat)

    def as_chat(
        self, system: str | None = None, *, variables: Mapping[str, Any] | None = None
    ) -> Task:
        r"""Return the task as conversations, which are rendered with the model's chat template.

        Each few-shot example is a user turn and an assistant turn, and the question is the last
        user turn. A study selects the leading space of the answer that the model prefers.

        Args:
            system: A system message. By default there is only the template's own, if any.
            variables: Variables for the template, which override any that the task has. Two
                work with any template: `date`, which is 2024-07-26 by default, and
                `enable_thinking`, which is False. One that has no effect is an error.

        Example:
            >>> [turn["content"] for turn in tc.tasks.addition(shots=1).as_chat().prompts[0]]
            ['12+15=', '27', '1+1=']
        """
        if not self.is_text:
            raise InvalidValueError(
                "The task is made of token ids, so a chat template cannot be applied to it."
            )
        if self.is_chat and system:
            raise InvalidValueError(
                f"`system` must be None for a task that is already a chat; got {system!r:.60}. "
                "Put the system message in its prompts."
            )
        if self.is_chat and not variables:
            return self
        if self.is_chat:
            table = self.table
            is_space_unresolved = self.open_spaces
        else:
            table = build_chat_table(self.table, system)
            is_space_unresolved = np.array(
                [get_prefill(turns) is None for turns in table["prompt"]]
            )
        prompts = [attach_variables(turns, variables or {}) for turns in table["prompt"]]
        return Task(
            table.assign(prompt=prompts),
            labels=self.labels,
            cycle=self.cycle,
            open_spaces=is_space_unresolved,
        )

    @property
    def is_chat(self) -> bool:
        """Whether the prompts are conversations."""
        return is_conversation(self.table["prompt"].iloc[0])

    @property
    def is_text(self) -> bool:
        """Whether the prompts are texts or conversations, and not token ids."""
        return self.is_chat or pd.api.types.is_scalar(self.table["prompt"].iloc[0])

    @property
    def prompts(self) -> list[Any]:
        """Each prompt's text, list of messages or tuple of token ids, in the table's order."""
        cells = self.table["prompt"].tolist()
        return list(map(to_messages, cells)) if self.is_chat else cells

    @property
    def endings(self) -> list[str]:
        """The text that each answer follows. A colon represents the start of a new turn."""
        if self.is_chat:
            return [get_prefill(turns) or ":" for turns in self.table["prompt"]]
        return self.prompts if self.is_text else [" "] * len(self)

    @property
    def period(self) -> int | None:
        """The number of labels in the task's cycle, or None if it has no cycle that wraps."""
        return self.cycle.period if self.cycle and self.cycle.wraps else None

    @property
    def answer_labels(self) -> list[str]:
        """The label of each prompt's answer, with no leading space and with aliases resolved."""
        label_by_text = self.cycle.spellings if self.cycle else {}
        texts = map(_to_label, self.table["answer"].tolist())
        return [label_by_text.get(text, text) for text in texts]

    @property
    def spellings(self) -> dict[str, int]:
        """A mapping from each label, and then each alias, to its label's index in `labels`."""
        indices = {label: index for index, label in enumerate(self.labels)}
        spellings = self.cycle.spellings.items() if self.cycle else ()
        return indices | {text: indices[label] for text, label in spellings if label in indices}

    @property
    def answer_indices(self) -> Int[np.ndarray, " prompt"]:
        """The index in `labels` of each prompt's answer."""
        return pd.Index(self.labels).get_indexer(self.answer_labels)

    @property
    def choices(self) -> list[tuple]:
        """The candidate answers of each prompt: `spellings`, with its answer's leading space."""
        if not self.is_text:
            return [parse_id_labels(self.spellings)] * len(self)
        by_prefix = {space: tuple(space + label for label in self.spellings) for space in ("", " ")}
        return [by_prefix[_split_answer(answer)[0]] for answer in self.table["answer"]]

    @property
    def slots(self) -> list[str]:
        """The slots, such as "start", that every prompt has."""
        return self._find_slots(self.table.dropna(axis=1))

    def get_slot_character_indices(self, slot: str) -> list[int]:
        """Return the index of the last character of a slot, such as "start", in each prompt.

        The indices come from the table's column `{slot}_char`. In a conversation they refer to
        the concatenated contents. For token ids they are token indices, from `{slot}_token`.
        """
        slots = self._find_slots(self.table)
        if slot not in slots:
            raise InvalidValueError(f"The task has no slot {slot!r}; its slots are {slots}.")
        indices = self.table[slot + self._slot_suffix]
        if indices.isna().any():
            raise InvalidValueError(f"Some of the task's prompts have no slot {slot!r}.")
        return indices.astype(int).tolist()

    @property
    def _slot_suffix(self) -> str:
        return "_char" if self.is_text else "_token"

    def _find_slots(self, columns: Iterable) -> list[str]:
        suffix = self._slot_suffix
        return [name.removesuffix(suffix) for name in map(str, columns) if name.endswith(suffix)]

    def split(
        self, test_size: float = 0.2, *, by: str = "prompt", seed: int = 0
    ) -> tuple[Task, Task]:
        """Split the rows into a training task and a test task.

        Args:
            test_size: The fraction of the distinct values of `by` that goes to the test task.
            by: The column to group by. No value is in both tasks, so "offset" holds out offsets.
            seed: The random seed of the split.

        Example:
            >>> train, test = tc.tasks.weekday_sequence().split(by="template")
            >>> len(train), len(test)
            (28, 7)
        """
        train, test = self.split_rows(test_size, by=by, seed=seed)
        return self.take(train), self.take(test)

    def split_rows(
        self, test_size: float = 0.2, *, by: str = "prompt", seed: int = 0
    ) -> tuple[Indices, Indices]:
        """Return the indices of the rows that `split` takes."""
        if by not in self.table:
            raise InvalidValueError(
                f"`by` must be one of the columns {list(self.table)}; got {by!r}."
            )
        groups, group_values = pd.factorize(self.table[by])
        if len(group_values) < 2:
            raise InvalidValueError(f"Cannot split with by={by!r}: the column has only one value.")
        splitter = GroupShuffleSplit(1, test_size=test_size, random_state=seed)
        return next(splitter.split(groups, groups=groups))

    def sample(self, n: int, *, seed: int = 0) -> Task:
        """Return a task of `n` rows that `seed` draws at random, or of all if there are fewer."""
        return self.take(self.sample_rows(n, seed=seed))

    def sample_rows(self, n: int, *, seed: int = 0) -> Indices:
        """Return the indices of the rows that `sample` takes."""
        if n < 1:
            raise InvalidValueError(f"The sample size `n` must be at least one prompt; got {n}.")
        return np.sort(np.random.default_rng(seed).permutation(len(self))[:n])

    def take(self, rows: ArrayLike) -> Task:
        """Return a task of the given rows, which are either indices or a boolean mask."""
        indices = np.arange(len(self))[np.asarray(rows) if np.size(rows) else []]
        return Task(
            self.table.iloc[indices],
            labels=self.labels,
            cycle=self.cycle,
            open_spaces=self.open_spaces[indices],
        )

    def drop_duplicate_prompts(self) -> Task:
        """Return the task without the rows that repeat an earlier row's prompt and answer."""
        return self.take(self.get_distinct_rows())

    def get_distinct_rows(self) -> Indices:
        """Return the indices of the rows that `drop_duplicate_prompts` keeps."""
        return np.flatnonzero(~self.table.duplicated(["prompt", "answer"]))

    def with_space(self, space: ArrayLike) -> Task:
        """Return the task with a space before each answer if `space` is true, and none if not.

        `space` is one flag for all the rows, or a flag for each.
        """
        if not self.is_text:
            raise InvalidValueError("The task is made of token ids, so its answers have no spaces.")
        rows = zip(
            self.endings, self.table["answer"], np.broadcast_to(space, len(self)), strict=True
        )
        answers = [
            format_answer(ending, _split_answer(answer)[1], bool(has_space))
            for ending, answer, has_space in rows
        ]
        return Task(self.table.assign(answer=answers), labels=self.labels, cycle=self.cycle)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        prompt, answer = (self.table[name][:1].tolist()[0] for name in ("prompt", "answer"))
        return f"Task({len(self):,} prompts, {len(self.labels)} labels: {prompt!r} → {answer!r}, …)"


def _split_answer(answer: str) -> tuple[str, str]:
    """Return the leading space, if any, and the label."""
    return (" ", answer[1:]) if len(answer) > 1 and answer[0] == " " else ("", answer)


def _to_label(answer: Any) -> str:
    return _split_answer(answer)[1] if isinstance(answer, str) else format_id_label(answer)


def _check_text(table: pd.DataFrame, column: str) -> None:
    for row_index, text in enumerate(table[column]):
        if not isinstance(text, str) or not text:
            raise InvalidValueError(
                f"The {column} in row {row_index} must be a non-empty string; got {text!r}. "
                "It is not converted, because '7', ' 7' and '07' tokenize differently."
            )
