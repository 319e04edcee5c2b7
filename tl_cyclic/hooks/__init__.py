"""Plain TransformerLens hooks for the user's own forward passes."""

from .per_prompt_edits import reject_per_prompt_edits
from .user_hooks import Recorder, edit_hooks
