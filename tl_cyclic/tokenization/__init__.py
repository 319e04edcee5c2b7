"""Tokenization of prompts and answers: chat templates, padding, positions and answer scoring."""

from .answers import (
    AnswerScorer,
    MAX_ANSWERS,
    NextTokenScorer,
    Scorer,
    PrefixLogProbs,
    PrefixArgmaxIds,
    build_answer_scorers,
)
from .boundaries import has_single_digit_tokens
from .chat import to_chat_prompts
from .forward_context import ForwardContext
from .padding import infer_attention_mask, resolve_attention_mask, strip_padding
from .positions import (
    ALL_POSITIONS,
    Mask,
    TablePositions,
    TokenPositions,
    as_position_indices,
    check_one_token,
    is_all_positions,
    resolve_positions,
    describe_position,
)
from .token_labels import label_tokens
from .tokenized import TokenizedPrompts
from .tokens import (
    Prompts,
    Tokens,
    check_context_length,
    check_token_ids,
    encode_texts,
    get_stop_token_ids,
    decode_token,
)
from .windows import WindowedPrompts, compute_document_keys
