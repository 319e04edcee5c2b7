"""Decompose a linear readout into the parts of the embeddings, attention heads and MLPs."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic.edits import Site, normalize_site, use_prompt_subset
from tl_cyclic.errors import DecompositionError, InvalidValueError
from tl_cyclic.models import Model
from tl_cyclic.settings import attach_settings
from tl_cyclic.signals import Component, decompose_activations, parse_component_name
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.tasks import ChatOption, Task
from tl_cyclic.tokenization import NextTokenScorer

from .effects import LEADING, RANDOM, compute_total_effects
from .offsets import compute_offset_profiles
from .readout import (
    Readout,
    build_logit_readout,
    build_probe_readout,
    check_logit_location,
    compute_shares,
)
from .result import Attribution
from .tracing import parse_head_names, trace_heads

_TEST_FRACTION = 0.3
_MAX_ABLATION_PROMPTS = 200
_MAX_TRACE_PROMPTS = 32
_CANDIDATE_FILTERS: dict[str, Callable[[Component], bool]] = {
    "all": lambda component: True,
    "heads": lambda component: component.kind == "heads",
    "token_mixers": lambda component: component.mixes_tokens,
}


@attach_settings
def attribute(
    model: Model,
    task: Task,
    probe: Any = None,
    *,
    layer: int | None = None,
    site: Site | None = None,
    position: int | str | None = None,
    confirm: int = 0,
    among: Literal["all", "heads", "token_mixers"] = "all",
    trace: Iterable[str] | str = (),
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Attribution:
    """Decompose a probe's readout exactly among the embeddings, attention heads, mixers and MLPs.

    A component's share is the covariance of its part with the whole readout, divided by the
    readout's variance. That is a direct effect, from one pass. `confirm` adds total effects.

    Args:
        model: A TransformerLens model.
        task: The prompts to compute the shares over.
        probe: A fitted `FourierProbe`, `RidgeProbe` or `CyclicManifold`, or a subspace. With None,
            the logits of the task's labels are read, and each component gets an offset profile:
            its effect on a label, by that label's offset from the one in the prompt.
        layer, site, position: The location of the readout, at one token. The default is where the
            probe was fitted, or else the last token of `resid_post`. A negative layer counts from
            the end.
        confirm: The number of leading components to ablate and patch, with as many random ones as
            controls. This uses 30% of the prompts, which are then excluded from the shares.
            Confirmed heads are also traced.
        among: The candidates for `confirm`: "all" components, only "heads", or the "token_mixers",
            which are the heads and the recurrent or convolutional mixers.
        trace: The heads, such as "L9H1", whose part is split among the prompt's tokens.
        seed: The seed of the split, the random components and the bootstrap.
        chat: True, or a dict of template variables, to apply the chat template: see `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> probe = tc.FourierProbe([7]).fit(tc.record(model, task, 9)[9], task.table["total"])
        >>> tc.attribute(model, task, probe).leading(2)
        ['L9H1', 'L9MLP']

    References:
        Lan et al. 2023 (arXiv 2311.04131) describe GPT-2's successor head, 9.1.
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    if not isinstance(confirm, Integral) or confirm < 0:
        raise InvalidValueError(f"`confirm` must be a non-negative integer; got {confirm!r}.")
    if among not in _CANDIDATE_FILTERS:
        raise InvalidValueError(f"`among` must be in {list(_CANDIDATE_FILTERS)}; got {among!r}.")
    if layer is not None:
        layer = context.resolve_layer(layer)
    task = context.resolve_leading_space(task)
    train_indices = test_indices = task.get_distinct_rows()
    if confirm:
        train_rows, test_rows = task.take(train_indices).split_rows(_TEST_FRACTION, seed=seed)
        train_indices = train_indices[train_rows]
        test_indices = test_indices[test_rows]
    train = task.take(train_indices)
    if probe is None:
        job = context.build_scoring_job(train)
        check_logit_location(model, layer, site, position)
        readout = build_logit_readout(job, train)
    else:
        job = context.build_job(train)
        readout = build_probe_readout(job, probe, layer, site, position)
    hook_site = readout.hook_site
    traced_heads = [trace] if isinstance(trace, str) else list(trace)
    parse_head_names(model, traced_heads, hook_site.layer)  # validates before the model runs

    job = job.with_readout(NextTokenScorer(model))  # the answers' tokens need not run
    with use_prompt_subset(train_indices, len(task)):
        decomposition = decompose_activations(job, readout.directions, hook_site)
    parts = readout.postprocess(decomposition.parts, decomposition.activations)
    whole = readout.postprocess(decomposition.whole, decomposition.activations)
    table = _build_share_table(decomposition.names, parts, whole, readout.periods)
    profiles = None
    if probe is None:
        profiles, roles = compute_offset_profiles(parts, train)
        table = table.join(roles)
        profiles = profiles.set_axis(decomposition.names)
    result = Attribution(
        table=table,
        parts=parts,
        whole=whole,
        layer=hook_site.layer,
        site=normalize_site(hook_site.site),
        position=hook_site.position,
        task=train,
        profiles=profiles,
        effects=None,
        tokens=None,
        source=job.prompts.get_model_fingerprint(hook_site.site),
    )
    if confirm:
        rows = task.take(test_indices).sample_rows(_MAX_ABLATION_PROMPTS, seed=seed)
        test = task.take(test_indices[rows])
        groups = _select_groups(result, confirm, among, context.create_rng())
        test_readout = _adapt_readout(context, test, readout)
        with use_prompt_subset(test_indices[rows], len(task)):
            effects = compute_total_effects(context, test, test_readout, groups)
        result = _add_total_effects(result, effects, groups)
    # The study keeps its other results if it cannot trace heads that the caller did not name.
    tolerated_errors = () if traced_heads else (DecompositionError,)
    confirmed = filter(None, map(parse_component_name, result.confirmed))
    confirmed_heads = [component.name for component in confirmed if component.kind == "heads"]
    traced_heads += [name for name in confirmed_heads if name not in traced_heads]
    if traced_heads:
        rows = train.sample_rows(_MAX_TRACE_PROMPTS, seed=seed)
        sample = train.take(rows)
        component_parts = dict(zip(decomposition.names, parts[rows].swapaxes(0, 1), strict=True))
        with suppress(*tolerated_errors), use_prompt_subset(train_indices[rows], len(task)):
            tokens = trace_heads(
                context,
                sample,
                _adapt_readout(context, sample, readout),
                traced_heads,
                activations=decomposition.activations[rows],
                component_parts=component_parts,
            )
            result = replace(result, tokens=tokens)
    return result


def _adapt_readout(context: StudyContext, task: Task, readout: Readout) -> Readout:
    """Return `readout` for the prompts of `task`, whose labels may be other tokens."""
    if readout.label_features is None:
        return readout
    return build_logit_readout(context.build_scoring_job(task), task)


def _build_share_table(
    names: list[str],
    parts: Float[np.ndarray, "prompt component feature"],
    whole: Float[np.ndarray, "prompt feature"],
    periods: Float[np.ndarray, " feature"] | None,
) -> pd.DataFrame:
    """Return each component's layer, head and share; for each period, if there are `periods`."""
    components = list(map(parse_component_name, names))
    layers = pd.array([component and component.layer for component in components], dtype="Int64")
    heads = pd.array([component and component.head for component in components], dtype="Int64")
    table = pd.DataFrame({"component": names, "layer": layers, "head": heads})
    if periods is None:
        return table.assign(share=compute_shares(parts, whole))
    tables = []
    for period in np.unique(periods):
        mask = periods == period
        shares = compute_shares(parts[..., mask], whole[:, mask])
        tables.append(table.assign(period=period, share=shares))
    return pd.concat(tables, ignore_index=True)


def _select_groups(
    result: Attribution, count: int, among: str, rng: np.random.Generator
) -> dict[str, list[str]]:
    """Return the `count` leading components, and a random control for each.

    A control is of the same kind, such as a head for a head, as long as any remains.
    """
    components = filter(None, map(parse_component_name, result.leading(None)))
    candidates = filter(_CANDIDATE_FILTERS[among], components)
    kinds = {component.name: component.kind for component in candidates}
    ranked = list(kinds)
    if not ranked:
        raise DecompositionError(
            f"`confirm` has no candidates: with among={among!r}, no component writes to "
            f"{result.site} of layer {result.layer}."
        )
    leading = ranked[:count]
    pool = rng.permutation(ranked[count:]).tolist()
    controls = []
    for name in leading[: len(pool)]:
        control = next((other for other in pool if kinds[other] == kinds[name]), pool[0])
        pool.remove(control)
        controls.append(control)
    return {LEADING: leading, RANDOM: controls}


def _add_total_effects(
    result: Attribution, effects: pd.DataFrame, groups: Mapping[str, list[str]]
) -> Attribution:
    """Return `result` with total effects in its table, and direct shares in `effects`."""
    total_effects = effects.set_index("component")[["ablated", "patched"]]
    table = result.table.join(total_effects[~total_effects.index.duplicated()], on="component")
    shares = result.shares
    direct = shares.reindex(effects["component"]).to_numpy().copy()
    for group, names in groups.items():
        direct[np.isnan(direct) & (effects["group"] == group)] = shares[names].sum()
    effects.insert(2, "direct", direct)
    return replace(result, table=table, effects=effects)
