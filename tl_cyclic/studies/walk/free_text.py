"""Steer generation, applying the edit only where the model is about to generate a label."""

import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd
import torch

from tl_cyclic import plots
from tl_cyclic.edits import Edit, Intervention, ManifoldEdit, Site, as_intervention
from tl_cyclic.engine import CachedPrefill, Continuation, Job
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model, assume_fixed_structure, eval_mode
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings
from tl_cyclic.stats import Estimate, estimate_proportion
from tl_cyclic.studies.scoring import StudyContext, format_estimate
from tl_cyclic.tasks import ChatOption, Cycle, Task, build_label_pattern
from tl_cyclic.tokenization import Prompts, Tokens, encode_texts, get_stop_token_ids

_BATCH_SIZE = 64  # prompts


@dataclass(frozen=True, eq=False, repr=False)
class SteeredText(Result):
    """The result of `steer_text`.

    Attributes:
        table: One row per application of the edit, with the index of the `prompt`, the `step` among
            its new tokens, the `label` that the model was about to generate, and the label that was
            `written` instead, if any.
        texts, tokens: The continuation of each prompt, as text and as token ids.
        labels: The labels of the gate.
        source: The fingerprint of the model and the site.
    """

    table: pd.DataFrame
    texts: list[str]
    tokens: list[list[int]]
    labels: tuple[str, ...]
    source: ModelFingerprint

    @property
    def rewrite_rate(self) -> Estimate:
        """The fraction of edits that wrote another label, with its 95% interval over prompts."""
        written = self.table["written"]
        is_rewritten = written.notna() & (written != self.table["label"])
        return estimate_proportion(is_rewritten, self.table["prompt"])

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the row-normalized counts of each unedited label against each generated label."""
        counts = pd.crosstab(self.table["label"], self.table["written"].fillna(""))
        fractions = counts.div(counts.sum(axis=1), axis=0)
        fractions = fractions.reindex(index=self.labels, columns=self.labels).fillna(0)
        return plots.plot_rewrites(fractions, ax)

    def summary(self) -> str:
        token_count = sum(map(len, self.tokens))
        text = f"edit applied at {len(self.table):,} of {token_count:,} new tokens"
        rate = self.rewrite_rate
        if len(self.table):
            text += f"; rewrite rate {format_estimate(*rate)}"
        if not np.isnan(rate.low):
            text += ", 95% interval over prompts"
        return f"SteeredText({text})"


@attach_settings
@assume_fixed_structure
def steer_text(
    model: Model,
    prompts: Prompts,
    edit: Edit | Intervention,
    *,
    gate: Task | Cycle | Iterable[str],
    layer: int | None = None,
    site: Site | None = None,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> SteeredText:
    """Continue each prompt, and apply the edit only where the model is about to generate a label.

    The unedited model generates a few lookahead tokens. If they start with a label, as a whole
    word, that label is regenerated under the edit, and the unedited model continues from there.

    Args:
        model: A TransformerLens model.
        prompts: Texts, unpadded lists of token ids, or a `Task`.
        edit: The edit of the token before the label. A `ManifoldEdit` starts from that label,
            because in free text an activation's angle estimates the label poorly.
        gate: The labels that trigger the edit, in the cycle's order. With a `Cycle` or a `Task`,
            the cycle's aliases also trigger it.
        layer, site: The location of a bare edit. A negative `layer` counts from the end. If
            `layer` is omitted, both default to where the edit's probe or manifold was fitted.
            Otherwise `site` defaults to "resid_post". With an `Intervention`, each must be omitted
            or match it.
        max_new_tokens: The number of tokens to generate. A partly generated label is completed.
        temperature: The sampling temperature. At 0, decoding is greedy.
        seed: The seed of the sampling.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> activations = tc.record(model, task, 9)[9]
        >>> ring = tc.CyclicManifold(labels=task.labels).fit(activations, task.answer_labels)
        >>> edit = tc.ManifoldEdit(ring, by=2)
        >>> prompts = ["Saturday, Sunday, Monday,"]
        >>> tc.steer_text(model, prompts, edit, gate=task, max_new_tokens=1).texts
        [' Thursday']
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    prompts = context.apply_chat_template(prompts)
    if isinstance(gate, Task):
        gate = gate.cycle or gate.labels
    cycle = gate if isinstance(gate, Cycle) else Cycle(gate)
    job = context.build_job(prompts)
    intervention = as_intervention(edit, layer, site, layer_count=job.model.cfg.n_layers)
    for part in intervention.parts:
        if not np.array_equal(part.position, -1):
            raise InvalidValueError(
                "`gate` selects the token to edit, so the Intervention must have the default "
                f"position=-1; got position={part.position!r:.60}."
            )
    if max_new_tokens < 1:
        raise InvalidValueError(f"`max_new_tokens` must be at least 1; got {max_new_tokens}.")
    if not temperature >= 0:
        raise InvalidValueError(f"`temperature` must be at least 0; got {temperature}.")
    job = job.with_interventions(
        intervention.with_edits(partial(_set_start_label, label, cycle.labels))
        for label in cycle.labels
    )
    config = _DecodingConfig.from_cycle(model, cycle, max_new_tokens)
    decoders = [_GatedDecoder(job, index, config) for index in range(len(job.prompts))]
    job = job.with_generation(max_new_tokens + config.lookahead_length)

    generator = torch.Generator("cpu").manual_seed(seed)
    with eval_mode(job.model):
        for batch in batched(decoders, _BATCH_SIZE, strict=False):
            _decode_batch(job, batch, temperature, generator)

    events = [event for decoder in decoders for event in decoder.events]
    return SteeredText(
        table=pd.DataFrame(events, columns=["prompt", "step", "label", "written"]),
        texts=[decoder.decode(decoder.prompt_tokens, decoder.new_tokens) for decoder in decoders],
        tokens=[list(decoder.new_tokens) for decoder in decoders],
        labels=cycle.labels,
        source=job.prompts.get_model_fingerprint(intervention.parts[0].site),
    )


def _set_start_label(label: str, gate_labels: tuple[str, ...], edit: Edit) -> Edit:
    """Return a `ManifoldEdit` with its start set to `label`, or any other edit unchanged."""
    if not isinstance(edit, ManifoldEdit):
        return edit
    manifold = edit.manifold
    if manifold.labels is None:
        if len(gate_labels) != len(manifold.classes_):
            raise InvalidValueError(
                f"`gate` must have as many labels as the manifold, {len(manifold.classes_)}; "
                f"got {len(gate_labels)}."
            )
        return edit.with_start(manifold.classes_[gate_labels.index(label)])
    if label in set(manifold.labels) - set(manifold.classes_):
        return torch.clone  # The label is at an end of a range, outside the fitted manifold.
    return edit.with_start(label)


def _decode_batch(
    job: Job, decoders: Sequence[_GatedDecoder], temperature: float, generator: torch.Generator
) -> None:
    """Run `decoders` to completion, serving all pending requests with one forward pass per step."""
    prefill = CachedPrefill(job, [decoder.prompt_index for decoder in decoders])
    coroutines = [decoder.generate() for decoder in decoders]
    requests = {coroutine: next(coroutine) for coroutine in coroutines}
    while True:
        pending = {coroutine: request for coroutine, request in requests.items() if request}
        if not pending:
            return
        logits = prefill.compute_next_logits(job, list(pending.values())).float().cpu()
        if logits.isnan().any():
            raise InvalidValueError("The logits contain NaN. Check the edit and the model.")
        if temperature:
            probabilities = (logits / temperature).softmax(dim=-1)
            token_ids = probabilities.multinomial(1, generator=generator)[:, 0]
        else:
            token_ids = logits.argmax(dim=-1)
        requests = {
            coroutine: coroutine.send(token_id)
            for coroutine, token_id in zip(pending, token_ids.tolist(), strict=True)
        }


@dataclass(frozen=True)
class _DecodingConfig:
    """The gate and the stopping criteria that all prompts share."""

    labels: tuple[str, ...]  # in the order of the job's intervention plans
    label_pattern: re.Pattern[str]
    labels_by_spelling: dict[str, str]
    lookahead_length: int
    max_new_tokens: int
    stop_token_ids: set[int]

    @classmethod
    def from_cycle(cls, model: Model, cycle: Cycle, max_new_tokens: int) -> _DecodingConfig:
        spellings = cycle.spellings
        encoded = encode_texts(model, [*spellings, *(f" {text}" for text in spellings)])
        return cls(
            labels=cycle.labels,
            label_pattern=re.compile(f" ?({build_label_pattern(spellings).pattern})"),
            labels_by_spelling=spellings,
            # The token after the longest label shows whether the word ends there.
            lookahead_length=max(map(len, encoded)) + 1,
            max_new_tokens=max_new_tokens,
            stop_token_ids=get_stop_token_ids(model),
        )


class _GatedDecoder:
    """The decoding state of one prompt.

    Attributes:
        new_tokens: The tokens generated so far.
        events: One row of `SteeredText.table` per application of the edit.
    """

    def __init__(self, job: Job, prompt_index: int, config: _DecodingConfig) -> None:
        self.prompt_index = prompt_index
        self.prompt_tokens = job.prompts.tokens[prompt_index]
        self.config = config
        self.tokenizer = job.model.tokenizer
        self.new_tokens: Tokens = ()
        self.events: list[tuple[int, int, str, str | None]] = []

    def generate(self) -> Generator[Continuation | None, int]:
        """Yield a request for each token and receive its id. Yield None when finished."""
        config = self.config
        lookahead: Tokens = ()
        while len(self.new_tokens) < config.max_new_tokens and not self._has_ended(self.new_tokens):
            prefix = self.prompt_tokens + self.new_tokens
            lookahead, label, token_count = yield from self._look_ahead(prefix, lookahead, None)
            if label:
                plan_index = config.labels.index(label)
                lookahead, edited_label, token_count = yield from self._look_ahead(
                    prefix, (), plan_index
                )
                self.events.append((self.prompt_index, len(self.new_tokens), label, edited_label))
            self.new_tokens += lookahead[:token_count]
            lookahead = () if label else lookahead[1:]
        yield None

    def decode(self, prefix: Tokens, tokens: Tokens) -> str:
        """Decode `tokens` after `prefix`, without which a tokenizer can drop a leading space."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        return decode(prefix[-4:] + tokens)[len(decode(prefix[-4:])) :]

    def _look_ahead(
        self, prefix: Tokens, lookahead: Tokens, plan_index: int | None
    ) -> Generator[Continuation, int, tuple[Tokens, str | None, int]]:
        """Extend `lookahead` while it may start with a label, and return it with `_match_label`.

        The plan, if any, edits the last token of `prefix`.
        """
        while not lookahead or self._may_start_with_label(prefix, lookahead):
            if len(lookahead) >= self.config.lookahead_length or self._has_ended(lookahead):
                return lookahead, *self._match_label(prefix, lookahead)
            token_id = yield Continuation(
                self.prompt_index, prefix + lookahead, plan_index, len(prefix) - 1
            )
            lookahead += (token_id,)
        return lookahead, None, 1

    def _may_start_with_label(self, prefix: Tokens, lookahead: Tokens) -> bool:
        # The tokens may end inside a character, which decodes as the replacement character.
        text = self.decode(prefix, lookahead).rstrip("\ufffd").lstrip(" ")
        spellings = (spelling.lstrip(" ") for spelling in self.config.labels_by_spelling)
        return any(spelling.startswith(text) or text.startswith(spelling) for spelling in spellings)

    def _match_label(self, prefix: Tokens, lookahead: Tokens) -> tuple[str | None, int]:
        """Return the label that `lookahead` starts with, if any, and the token count to emit."""
        previous_character = self.tokenizer.decode(prefix[-2:])[-1:]
        text = previous_character + self.decode(prefix, lookahead)
        match = self.config.label_pattern.match(text, len(previous_character))
        if not match:
            return None, 1
        token_count = next(
            length
            for length in range(len(lookahead) + 1)
            if self.decode(prefix, lookahead[:length]).startswith(match[0])
        )
        return self.config.labels_by_spelling[match[1]], token_count

    def _has_ended(self, tokens: Tokens) -> bool:
        return not self.config.stop_token_ids.isdisjoint(tokens[-1:])
