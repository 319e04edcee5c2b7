"""Move each prompt's activation along a cyclic manifold, and score the model's answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tl_cyclic.edits import (
    MANIFOLD_METHODS,
    ManifoldMethod,
    Site,
    get_site_layer,
    use_prompt_subset,
)
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.geometry import ORDERED_VERDICTS, count_labels_between
from tl_cyclic.models import Layers, Model, check_model, merge_layer_arguments
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import (
    StudyContext,
    check_task,
    solve_on_model_device,
)
from tl_cyclic.tasks import ChatOption, Cycle, Task

from .copy_prompts import fit_isolated_labels, has_label_sequences, qualify_verdict
from .folds import get_cycle, shuffle_cycle
from .result import Walk
from .runs import EmptyWalkError, WalkConfig, run_shuffled_paths, run_walk

MAX_STEPS = 1000
_SHUFFLED_ORDER_COUNT = 10
_DEFAULT_DEPTHS = (0.6, 0.7, 0.8, 0.9)


@attach_settings
@solve_on_model_device
def walk(
    model: Model,
    task: Task,
    *,
    layer: Layers = None,
    layers: Layers = None,
    by: int | None = None,
    methods: ManifoldMethod | Sequence[ManifoldMethod] | None = None,
    label: str = "answer",
    site: Site = "resid_post",
    position: int | str = -1,
    steps: int = 50,
    n_components: int | None = None,
    max_prompts: int = 500,
    seed: int = 0,
    chat: ChatOption = False,
    prepend_bos: bool | None = None,
) -> Walk:
    """Move each prompt's activation along a cycle, and measure whether the answer follows.

    Each prompt moves along a manifold that was fitted without it. Each template is held out in turn
    or, if there is only one, each fifth of the prompts. Prompts that are marked in the task's
    `test_only` column are never used for fitting. Duplicate prompts count once.

    A curve steers through any labels, so only a comparison with shuffled orders tests the order. At
    the best layer, a placebo repeats the walk in one shuffled order. For the verdict, each prompt
    is also walked in one of ten.

    Args:
        model: A TransformerLens model.
        task: A task with a cycle of at least three labels.
        layer, layers: One layer or several, under either keyword. Negative layers count from the
            end. The default is four layers, from 60% to 90% of the depth.
        by: The number of labels that each path advances. A path takes the shorter arc, and goes
            forward at exactly half a period. The default is 3, or half a period if that is less.
        methods: The methods of `ManifoldEdit` to compare, by default all.
        label: The column that the manifold is fitted to, such as "start" for the day in the prompt.
            It holds the cycle's labels or their numbers. For any column, the model's answer is
            expected to move by `by`.
        site, position: The site and the single token to read and edit, as in `Intervention`.
        steps: The number of points on each path, including both endpoints.
        n_components: The maximum number of principal components of the `CyclicManifold`.
        max_prompts: The maximum number of prompts to walk. All prompts are used for fitting.
        seed: The seed of the folds, the sample of prompts and the shuffled orders.
        chat: True, or a dict of template variables, to apply the chat template. See `Task.as_chat`.
        prepend_bos: Whether to prepend BOS. None follows the model's default.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> result = tc.walk(model, task, layer=9, methods="project", steps=4, max_prompts=2)
        >>> result.by, len(result.paths)
        (3, 2)

    References:
        Wurgaft et al. 2026, on manifold steering (arXiv 2605.05115).
    """
    context = StudyContext(model, prepend_bos=prepend_bos, chat=chat, seed=seed)
    task = context.apply_chat_template(task)
    check_model(model)
    check_task(task)
    cycle = get_cycle(task)
    by = _resolve_by(by, cycle)
    methods = _resolve_methods(methods, cycle)
    if not 2 <= steps <= MAX_STEPS:
        raise InvalidValueError(f"`steps` must be from 2 to {MAX_STEPS}; got {steps}.")
    if max_prompts < 1:
        raise InvalidValueError(f"`max_prompts` must be at least 1; got {max_prompts}.")
    if position == "all":
        raise InvalidValueError("`position` must select one token of each prompt; got 'all'.")
    layers = merge_layer_arguments(layer, layers)
    layers = context.resolve_layers(get_default_layers(model, site) if layers is None else layers)
    config = WalkConfig(
        by=by,
        label=label,
        site=site,
        position=position,
        steps=steps,
        n_components=n_components,
        max_prompts=max_prompts,
    )
    distinct_rows = task.get_distinct_rows()
    with use_prompt_subset(distinct_rows, len(task)):
        result = run_walk(context, config, task.take(distinct_rows), layers, methods)
        shuffled_tasks = shuffle_cycle(result.task, label, seed, _SHUFFLED_ORDER_COUNT)
        result = replace(
            result, shuffled_paths=run_shuffled_paths(context, config, result, shuffled_tasks)
        )
        with suppress(EmptyWalkError):
            placebo = run_walk(
                context, config, shuffled_tasks[0], [result.best_layer], [result.main_method]
            )
            selection_prompts = result.paths["prompt"][result.paths["chooses"]]
            placebo.paths["chooses"] = placebo.paths["prompt"].isin(selection_prompts)
            if not placebo.paths["chooses"].all():
                result = replace(result, placebo=placebo)
    if result.shapes["verdict"].isin(ORDERED_VERDICTS).any() and has_label_sequences(task):
        isolated = fit_isolated_labels(context, cycle)
        manifolds = [result.manifolds[layer] for layer in result.shapes["layer"]]
        verdicts = [str(qualify_verdict(item.verdict(), isolated)) for item in manifolds]
        result = replace(result, isolated=isolated, shapes=result.shapes.assign(verdict=verdicts))
    return result


def get_default_layers(model: Model, site: Site = "resid_post") -> list[int]:
    """Return the layer that `site` is bound to, or else those at 60% to 90% of the depth."""
    site_layer = get_site_layer(site)
    if site_layer is not None:
        return [site_layer]
    return sorted({int(model.cfg.n_layers * depth) for depth in _DEFAULT_DEPTHS})


def _resolve_by(by: int | None, cycle: Cycle) -> int:
    """Return the signed number of labels that `by` advances along the shorter arc."""
    if by is None:
        by = min(3, cycle.period // 2)
    distance = count_labels_between(np.array(0), np.array(by), cycle.period, cycle.wraps)
    if by != int(by) or not distance:
        raise InvalidValueError(f"`by` must be an integer that leads to another label; got {by}.")
    return int(distance)


def _resolve_methods(
    methods: ManifoldMethod | Sequence[ManifoldMethod] | None, cycle: Cycle
) -> list[ManifoldMethod]:
    """Return the distinct `methods`, by default all that `cycle` supports."""
    supported = [method for method in MANIFOLD_METHODS if cycle.wraps or method != "rotate"]
    if methods is None:
        return supported
    names = [methods] if isinstance(methods, str) else methods
    if not names or not set(names) <= set(supported):
        raise InvalidValueError(f"`methods` must be one or more of {supported}; got {methods!r}.")
    return list(dict.fromkeys(names))
