"""Datasets with known structure: cycles, tasks and minimal pairs, built in or read from files."""

lazy from .builtin import (
    HOURS,
    MONTHS,
    WEEKDAYS,
    addition,
    hours,
    month_sequence,
    months,
    weekday_phrasings,
    weekday_sequence,
    weekdays,
)
lazy from .chat import (
    ASSISTANT,
    USER,
    ChatOption,
    Conversation,
    as_conversation,
    attach_variables,
    is_conversation,
    to_messages,
    parse_chat_option,
    split_variables,
)
lazy from .cycle import Cycle, build_label_pattern
lazy from .files import TABLE_SUFFIXES, read_table, read_text, read_texts
lazy from .labellers import DocumentLabeller, count_line_characters, match_labels, match_pattern
lazy from .modular import modular_addition, modular_arithmetic, read_operands
lazy from .pairs import MinimalPairs, minimal_pairs, sample_texts, mark_duplicate_pairs
lazy from .task import Indices, Task
lazy from .task_files import read_task
lazy from .token_table import TOKEN_COLUMNS, Corpus, TokenTable
lazy from .transforms import replace_digits, replace_labels, strip_digits
lazy from .two_cycles import CONTEXT_SLOT, cross_cycles, weekday_month_sequence
lazy from .words import (
    CONTEXTS,
    SLOT,
    get_context_prefixes,
    read_contexts,
    read_word_sequence,
    read_words,
    get_default_word_lists,
)

# The public API. The other imported names are internal to tl_cyclic.
__all__ = [
    "HOURS",
    "MONTHS",
    "WEEKDAYS",
    "Cycle",
    "Task",
    "addition",
    "count_line_characters",
    "cross_cycles",
    "hours",
    "match_labels",
    "match_pattern",
    "modular_addition",
    "modular_arithmetic",
    "month_sequence",
    "months",
    "read_task",
    "read_texts",
    "read_words",
    "replace_digits",
    "replace_labels",
    "sample_texts",
    "strip_digits",
    "weekday_month_sequence",
    "weekday_phrasings",
    "weekday_sequence",
    "weekdays",
]
__dir__ = __all__.copy
