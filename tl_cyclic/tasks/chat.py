"""Chat prompts. A table stores each conversation as a hashable tuple of (role, content) pairs.

A conversation that ends with a user message is followed by the generation prompt. A final assistant
message is a prefill, which the model continues. Template variables are stored as JSON in a first
message with the role `VARIABLES_ROLE`, so they stay with a prompt in every split, file and report.
"""

import json
import re
from collections.abc import Mapping
from datetime import date, datetime
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import pandas as pd

from tl_cyclic.errors import InvalidTypeError, InvalidValueError

Conversation = tuple[tuple[str, str], ...]
ChatOption = bool | Mapping[str, Any]
VARIABLES_ROLE = "template_variables"
USER = "user"
ASSISTANT = "assistant"
SYSTEM = "system"
# The character index at which each answer and each later question starts, separated by spaces.
TURN_STARTS_COLUMN = "turn_starts"
_ROLE_MARKER = re.compile(
    r"""
    # A delimited token that names a role or a turn: ChatML, Llama 3, Phi, Granite, GLM, Cohere,
    # Kimi, gpt-oss, Gemma 4, EXAONE, and DeepSeek with its full-width bars.
    [<\[] [|\uff5c] (?: [a-z]+ _ )*
    (?: im | header | role | turn | eot | message | channel
      | user | human | prompter | assistant | chatbot | bot | system | developer )
    (?: _ [a-z]+ )* [|\uff5c]? [>\]]
    | <\|(?: start | end )\|> | <turn\|>                 # gpt-oss, Phi, Gemma 4
    | <(?: start | end )_of_turn>                        # Gemma
    | (?-i: \[/?(?: INST | SYSTEM_PROMPT )\] | <<SYS>> ) # Mistral, Llama 2
    | (?: <seed:bos> | <extra_id_\d+> | <SPECIAL_\d+> | <role> | \]~b\] )
      (?: user | human | assistant | system )            # Seed, Nemotron, Ling, MiniMax
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_conversation(prompt: Any) -> bool:
    """Return whether `prompt` is a non-empty sequence that starts with a message."""
    is_sequence = isinstance(prompt, list | tuple) or getattr(prompt, "dtype", None) == "O"
    return is_sequence and len(prompt) > 0 and isinstance(prompt[0], Mapping | tuple)


def as_conversation(prompt: Any, name: str) -> Conversation:
    """Validate a list of messages, and return its (role, content) pairs. Errors cite `name`."""
    turns = []
    for message in prompt if is_conversation(prompt) else [None]:
        if isinstance(message, Mapping):
            fields = {
                str(key).lower(): value for key, value in message.items() if value is not None
            }
            has_valid_keys = set(fields) == {"role", "content"}
            message = (fields["role"], fields["content"]) if has_valid_keys else None
        if not isinstance(message, tuple) or list(map(type, message)) != [str, str]:
            raise InvalidValueError(
                f"{name} must be a list of messages, like the first prompt, each with exactly the "
                f'strings "role" and "content"; got {prompt!r:.80}.'
            )
        role, content = message
        turns.append((role.strip().lower(), content))
    if not turns[-1][1].strip():
        raise InvalidValueError(f"{name} ends in an empty message.")
    if any(role == VARIABLES_ROLE for role, _ in turns[1:] or turns):
        raise InvalidValueError(
            f"{name} must have its {VARIABLES_ROLE!r} message before all others."
        )
    return tuple(turns)


def get_prefill(conversation: Conversation) -> str | None:
    """Return the content of the last message if it is the assistant's, or else None."""
    role, content = conversation[-1]
    return content if role == ASSISTANT else None


def to_messages(conversation: Conversation) -> list[dict[str, str]]:
    """Convert (role, content) pairs to the message dicts that transformers takes."""
    return [{"role": role, "content": content} for role, content in conversation]


def parse_chat_option(chat: ChatOption | None) -> Mapping[str, Any] | None:
    """Return the template variables of a `chat` argument, or None if chat is off."""
    if isinstance(chat, Mapping):
        return chat
    if not isinstance(chat, int | np.bool_ | None):
        raise InvalidTypeError(
            f"`chat` must be a bool or a dict of template variables; got {chat!r:.60}."
        )
    return {} if chat else None


def attach_variables(conversation: Conversation, variables: Mapping[str, Any]) -> Conversation:
    """Return the conversation with `variables` added to, or replacing, its template variables."""
    if not variables:
        return conversation
    existing, turns = split_variables(conversation)
    merged = {**existing, **variables}
    if isinstance(merged.get("date"), date):
        merged["date"] = merged["date"].isoformat()
    _check_variables(merged)
    try:
        content = json.dumps(dict(sorted(merged.items())), ensure_ascii=False)
    except TypeError as error:
        raise InvalidTypeError(f"Template variables must be JSON values: {error}.") from None
    return ((VARIABLES_ROLE, content), *turns)


def split_variables(conversation: Conversation) -> tuple[dict[str, Any], Conversation]:
    """Return a conversation's template variables, and the turns that the template is given."""
    role, content = conversation[0]
    if role != VARIABLES_ROLE:
        return {}, conversation
    try:
        variables = json.loads(content)
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise InvalidValueError(
            f"A {VARIABLES_ROLE!r} message must contain a JSON object; got {content!r:.60}."
        )
    _check_variables(variables)
    return variables, conversation[1:]


def _check_variables(variables: Mapping[str, Any]) -> None:
    for name in variables:
        if not isinstance(name, str) or not name.isidentifier():
            raise InvalidValueError(
                f"A template variable's name must be an identifier; got {name!r}."
            )
    if not isinstance(variables.get("enable_thinking", False), bool):
        raise InvalidValueError(
            f"`enable_thinking` must be true or false; got {variables['enable_thinking']!r}."
        )
    if "date" in variables:
        try:
            datetime.fromisoformat(variables["date"])
        except TypeError, ValueError:
            raise InvalidValueError(
                f"`date` must be an ISO date such as '2025-03-31'; got {variables['date']!r}."
            ) from None


def check_not_templated(template: str) -> None:
    """Reject a few-shot prompt template that contains a chat template's role marker."""
    marker = _ROLE_MARKER.search(template)
    if marker:
        raise InvalidValueError(
            f"The template contains the role marker {marker[0]}, so `shots` would produce "
            "malformed turns. Write only the user's message, and pass chat=True."
        )


def build_chat_table(table: pd.DataFrame, system: str | None) -> pd.DataFrame:
    """Split each text prompt into turns. Slot indices then refer to the concatenated contents."""
    slot_columns = table.filter(regex="_char$").columns
    rows = []
    for text, answer, turn_starts, *text_indices in zip(
        table["prompt"],
        table["answer"],
        table.get(TURN_STARTS_COLUMN, pd.Series("", table.index)).fillna(""),
        *(table[column].astype(float) for column in slot_columns),
        strict=True,
    ):
        turns = [(SYSTEM, system)] if system else []
        chat_indices = list(text_indices)
        bounds = [0, *map(int, str(turn_starts).split()), len(text)]
        for role, (start, stop) in zip(cycle([USER, ASSISTANT]), pairwise(bounds)):
            shift = sum(len(content) for _, content in turns) - start
            for slot_index, text_index in enumerate(text_indices):
                if start <= text_index < stop:
                    chat_indices[slot_index] = text_index + shift
            content = text[start:stop] if role == USER else text[start:stop].strip()
            if content:
                turns.append((role, content))
        if turns[-1][0] != ASSISTANT:
            answer = answer.removeprefix(" ") or " "
        rows.append((tuple(turns), answer, *chat_indices))
    chat_columns = pd.DataFrame(rows, table.index, ["prompt", "answer", *slot_columns])
    dtypes = {column: int for column in slot_columns if chat_columns[column].notna().all()}
    table = table.drop(columns=TURN_STARTS_COLUMN, errors="ignore")
    return table.assign(**chat_columns.astype(dtypes))
