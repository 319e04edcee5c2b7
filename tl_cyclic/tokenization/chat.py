"""Render conversations reproducibly with a model's chat template."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from inspect import signature
from typing import Any

from jinja2 import Environment, TemplateError

from tl_cyclic.errors import InvalidTypeError, InvalidValueError
from tl_cyclic.models import Model, get_tokenizer_lock
from tl_cyclic.tasks import (
    ASSISTANT,
    USER,
    ChatOption,
    Conversation,
    Task,
    as_conversation,
    attach_variables,
    is_conversation,
    parse_chat_option,
    split_variables,
    to_messages,
)

from .tokens import to_prompt_list

# Every date has a month. This is the default of Llama 3.1's template, so all templates agree on it.
# July is far from the year's boundary and is no ordinary word, unlike May or March, and 26 is not
# the number of a weekday, a month or an hour.
DEFAULT_DATE = date(2024, 7, 26)

_SLOT_MARKER = "\ue000"  # from the private-use area, so that no template has it
# transformers passes only plain data to a template, so a macro has to replace its clock.
_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}{% if format not in formatted_dates %}"
    "{{ raise_exception('The date format ' ~ format ~ ' is not a literal in the template.') }}"
    "{% endif %}{{ formatted_dates[format] }}{% endmacro %}\n"
)
_RESERVED_NAMES = {"messages", "conversations", "strftime_now", "formatted_dates"}
_THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|><|START_RESPONSE|>",
    "<|channel>thought": "<channel|>",
}


def to_chat_prompts(prompts: Any, chat: ChatOption) -> Any:
    """Apply a call's `chat` argument: convert a task or texts to conversations unless it is off."""
    variables = parse_chat_option(chat)
    if variables is None:
        return prompts
    if isinstance(prompts, Task):
        return prompts.as_chat(variables=variables)
    conversations = []
    for index, prompt in enumerate(to_prompt_list(prompts)):
        if not isinstance(prompt, str) and not is_conversation(prompt):
            raise InvalidTypeError(
                f"`chat` requires texts or lists of messages, not token ids; got {prompt!r:.60}."
            )
        turns = [(USER, prompt)] if isinstance(prompt, str) else prompt
        conversation = as_conversation(turns, f"Prompt {index}")
        conversations.append(to_messages(attach_variables(conversation, variables)))
    return conversations


class ChatRenderer:
    """A model's chat template, with a fixed date and with thinking off by default.

    Attributes:
        date_formats: The string literals that the template may pass to `strftime_now`.
    """

    def __init__(self, model: Model) -> None:
        if not getattr(model.tokenizer, "chat_template", None):
            raise InvalidValueError(
                f"{model.cfg.model_name} has no chat template. Use an instruct model, or plain "
                "prompts."
            )
        self._tokenizer = model.tokenizer
        self._model_name = model.cfg.model_name
        source = self._tokenizer.get_chat_template()
        self.date_formats = _find_date_formats(source)
        self._default_dates = self.format_dates(DEFAULT_DATE)

    def render_all(self, conversations: Iterable[Conversation]) -> dict[Conversation, str]:
        """Return the text of each distinct conversation, and reject variables with no effect."""
        texts = {}
        effective: dict[str, bool] = {}
        for conversation in dict.fromkeys(conversations):
            variables, turns = split_variables(conversation)
            text = self._render(turns, variables)
            for name in variables:
                if not effective.get(name):
                    effective[name] = self._has_effect(turns, variables, name, text)
            texts[conversation] = text
        ignored = [name for name, has_effect in effective.items() if not has_effect]
        if ignored:
            raise InvalidValueError(
                f"The template variables {ignored} have no effect on these prompts in the chat "
                f"template of {self._model_name}. Check them against `tokenizer.chat_template`."
            )
        return texts

    def find_character(self, conversation: Conversation, character_index: int) -> int:
        """Map an index in the concatenated contents to an index in the rendered text.

        A marker is rendered with the contents, because templates trim, merge and repeat messages.
        """
        variables, turns = split_variables(conversation)
        marked_turns = []
        end = character_index + 1
        for role, content in turns:
            is_marked = 0 < end <= len(content)
            marked = content[:end] + _SLOT_MARKER + content[end:] if is_marked else content
            marked_turns.append((role, marked))
            end -= len(content)
        index = self._render(tuple(marked_turns), variables).rfind(_SLOT_MARKER)
        if index < 0:
            raise InvalidValueError(
                f"The slot at character {character_index} is outside its prompt, or in a message "
                "that the chat template drops."
            )
        return index - 1

    def format_dates(self, day: date) -> dict[str, str]:
        """Return `day` in each of `date_formats`."""
        return {pattern: day.strftime(pattern) for pattern in self.date_formats}

    def apply_template(
        self, turns: Conversation, variables: Mapping[str, Any], formatted_dates: Mapping[str, str]
    ) -> str:
        """Call `apply_chat_template`, with `strftime_now` reading from `formatted_dates`."""
        has_prefill = turns[-1][0] == ASSISTANT
        source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        try:
            with get_tokenizer_lock(self._tokenizer):
                return self._tokenizer.apply_chat_template(
                    to_messages(turns),
                    chat_template=_CLOCK_MACRO + source if "strftime_now" in source else source,
                    tokenize=False,
                    add_generation_prompt=not has_prefill,
                    continue_final_message=has_prefill,
                    formatted_dates=formatted_dates,
                    **variables,
                )
        except TemplateError as error:
            roles = ", ".join(role for role, _ in turns)
            raise InvalidValueError(
                f"The model's chat template rejects the roles {roles}: {error}"
            ) from None

    def _render(self, turns: Conversation, variables: Mapping[str, Any]) -> str:
        if variables:
            self._check_names(variables)
        defaults: dict[str, object] = {"enable_thinking": variables.get("thinking") is True}
        formatted_dates = self._default_dates
        if "date" in variables:
            day = datetime.fromisoformat(variables["date"])
            defaults |= {"date_string": day.strftime("%d %b %Y")}  # Llama 3's name and format
            formatted_dates = self.format_dates(day)
        variables = {**defaults, **variables}
        text = self.apply_template(turns, variables, formatted_dates)
        role, content = turns[-1]
        if role == ASSISTANT:
            # The answer continues this message, so restore any whitespace that was trimmed.
            return text.rstrip() + get_trailing_whitespace(content)
        return text if variables["enable_thinking"] else _close_thinking_block(text)

    def _check_names(self, names: Iterable[str]) -> None:
        parameters = set(signature(self._tokenizer.apply_chat_template).parameters)
        reserved = _RESERVED_NAMES | parameters - {"tools", "documents"}
        invalid_names = sorted(reserved.intersection(names))
        if invalid_names:
            raise InvalidValueError(
                f"{invalid_names} cannot be template variables: the renderer reserves these names."
            )

    def _has_effect(
        self, turns: Conversation, variables: Mapping[str, Any], name: str, text: str
    ) -> bool:
        """Return whether the text depends on a variable, even if that has its default value."""
        other_variables = {key: value for key, value in variables.items() if key != name}
        changed = {**variables, name: _perturb_value(name, variables[name])}
        try:
            return any(self._render(turns, option) != text for option in (other_variables, changed))
        except ValueError, TypeError:  # the template validates the variable, so it reads it
            return True


def get_trailing_whitespace(text: str) -> str:
    return text[len(text.rstrip()) :]


def _find_date_formats(source: str) -> list[str]:
    if "strftime_now" not in source:
        return []
    tokens = Environment().lexer.tokenize(source)
    literals = (token.value for token in tokens if token.type == "string")
    return [literal for literal in dict.fromkeys(literals) if re.search(r"%-?[A-Za-z]", literal)]


def _close_thinking_block(text: str) -> str:
    """Close the reasoning block that a generation prompt ends in, if there is one."""
    if text.endswith("<|start|>assistant"):  # gpt-oss would open its analysis channel next
        return text + "<|channel|>final<|message|>"
    stripped = text.rstrip()
    for opening, closing in _THINKING_TAGS.items():
        if stripped.endswith(opening):
            # Qwen3 and DeepSeek-R1 write an empty block as "<think>\n\n</think>\n\n".
            has_line_breaks = opening == "<think>" and text != stripped
            return f"{stripped}\n\n{closing}\n\n" if has_line_breaks else text + closing
    return text


def _perturb_value(name: str, value: Any) -> Any:
    """Return a value that a template must distinguish from `value` if it reads the variable."""
    if name == "date":
        is_1999 = datetime.fromisoformat(value).year == 1999
        return DEFAULT_DATE.isoformat() if is_1999 else "1999-01-01"
    if isinstance(value, str):
        return value + "?"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return not value
    return value + 1
