"""The circuit around a subspace: the heads that move operands, its writers and its periods."""

import pandas as pd

from tl_cyclic.edits import KeepPeriods, RemovePeriods, use_prompt_subset
from tl_cyclic.probes import FourierProbe, RidgeProbe
from tl_cyclic.studies.attribution import Attribution, attribute
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.subspaces import InterchangeDataset, Subspace, bind_edit

from .subspace_prompts import add_intervals, compute_accuracies, use_test_prompts, use_train_prompts

_N_CONFIRMED = 4
_MAX_PROMPTS = 160
_MAX_CLASSES = 100


def attribute_subspace(context: StudyContext, subspace: Subspace) -> Attribution:
    """Attribute `subspace` to the heads and MLPs that write it."""
    sample = subspace.train.sample_rows(_MAX_PROMPTS, seed=context.seed)
    with use_train_prompts(subspace, sample) as task:
        return attribute(
            context.model,
            task,
            subspace,
            confirm=_N_CONFIRMED,
            seed=context.seed,
            prepend_bos=context.prepend_bos,
        )


def attribute_operands(
    context: StudyContext, dataset: InterchangeDataset, layer: int
) -> dict[str, Attribution]:
    """Find the heads and mixers that have moved each operand to the last token by `layer`.

    The probe predicts the operand's index on the cycle, or its value if the task has no cycle.
    """
    task = dataset.task
    prompts = dataset.job.prompts
    rows = dataset.split.train_and_validation
    activations = dataset.get_activations(layer, -1)[rows]
    attributions: dict[str, Attribution] = {}
    for operand in ("start", "offset"):
        if operand not in task.slots or operand not in task.table:
            continue
        values = task.table[operand].iloc[rows]
        if task.period and pd.api.types.is_integer_dtype(values):
            values = values % task.period
        one_hot = pd.get_dummies(values, dtype=float)
        is_last_token = (
            prompts.resolve_positions(operand).start_positions == prompts.lengths - 1
        ).any()
        if is_last_token or not 1 < one_hot.shape[1] <= _MAX_CLASSES:
            continue
        probe = RidgeProbe().fit(activations, one_hot.to_numpy())
        sample = rows[task.take(rows).sample_rows(_MAX_PROMPTS, seed=context.seed)]
        with use_prompt_subset(sample, len(task)):
            attributions[operand] = attribute(
                context.model,
                task.take(sample),
                probe,
                layer=layer,
                site=dataset.site,
                position=-1,
                confirm=_N_CONFIRMED,
                among="token_mixers",
                seed=context.seed,
                prepend_bos=context.prepend_bos,
            )
    return attributions


def ablate_periods(context: StudyContext, subspace: Subspace, probe: FourierProbe) -> pd.DataFrame:
    """Return the held-out accuracy with the probe's periods removed or kept, and with placebos."""
    edits = {"removed": RemovePeriods(probe), "kept alone": KeepPeriods(probe)}
    interventions = [
        bind_edit(variant, subspace.hook_site)
        for edit in edits.values()
        for variant in (edit, edit.placebo(context.seed))
    ]
    with use_test_prompts(subspace) as test:
        accuracies = compute_accuracies(context, test, [None, None, *interventions])
    table = pd.DataFrame(
        {"periods": ["none", *edits], "accuracy": accuracies[::2], "placebo": accuracies[1::2]}
    )
    return add_intervals(table, len(test))
