"""Test whether two tasks encode their answers in the same subspace."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tl_cyclic import plots
from tl_cyclic.edits import Swap, compute_union_basis, sample_random_basis
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import Model, check_model_fingerprint
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext, Trials
from tl_cyclic.studies.targets import get_label_indices, get_totals
from tl_cyclic.tasks import Task

from .interchange import N_TEST_PAIRS, bind_edit
from .subspace_result import Subspace


@dataclass(frozen=True, eq=False, repr=False)
class CrossPatch(Result):
    """The result of `patch_across`.

    Attributes:
        table: One row for each subspace that was `swapped` (the union, each task's subspace, and
            the controls), with its `rank` and interchange `accuracy`.
        n_pairs: The number of pairs of prompts behind each accuracy.
        source: The fingerprint of the model and the site.
    """

    table: pd.DataFrame
    n_pairs: int
    source: ModelFingerprint

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot each subspace's interchange accuracy as a bar."""
        accuracies = self.table.set_index("swapped")[["accuracy"]]
        return plots.plot_bars(accuracies, "interchange accuracy", ax)

    def summary(self) -> str:
        """Return the number of pairs, in one line."""
        return f"CrossPatch({self.n_pairs} pairs of held-out prompts)"


@attach_settings
def patch_across(model: Model, source: Subspace, into: Subspace, *, seed: int = 0) -> CrossPatch:
    """Test whether two tasks encode their answers in the same subspace, by swapping between them.

    The union of their subspaces is swapped from one task's test prompts into the other's. A prompt
    should then give its task's answer for the total that it received: `7+10=` swapped into a
    months prompt should give May.

    Args:
        model: A TransformerLens model.
        source: The result of `find_subspace` for the task that supplies the activations.
        into: The result for the task that is edited. Both must be subspaces of the answer, at the
            same layer and site.
        seed: The seed of the pairs and the random subspace.

    Example:
        >>> options = {"layer": -1, "rank": 8, "steps": 0}
        >>> days = tc.find_subspace(model, tc.tasks.weekday_sequence(), **options)
        >>> months = tc.find_subspace(model, tc.tasks.month_sequence(), **options)
        >>> tc.studies.patch_across(model, days, months).table["rank"].tolist()
        [16, 8, 8, 16, 768, 0]

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    reject_per_prompt_edits(model, "`patch_across` runs the test prompts of two subspaces")
    source_key = (source.variable, source.layer, source.site)
    target_key = (into.variable, into.layer, into.site)
    if source_key != target_key or into.variable != "answer":
        raise InvalidValueError(
            "`source` and `into` must be subspaces of the answer at the same layer and site; got "
            f"(variable, layer, site) = {source_key} and {target_key}."
        )
    for subspace in (source, into):
        check_model_fingerprint(subspace.source, model, "The subspace")
    context = StudyContext(model, prepend_bos=into.source.bos, seed=seed)
    test = into.test
    full_table = pd.concat([into.train.table, test.table])
    full_task = Task(full_table, labels=test.labels, cycle=test.cycle)
    expected = get_label_indices(full_task, get_totals(source.test))
    source_pool = np.flatnonzero(expected >= 0)
    if not source_pool.size:
        raise InvalidValueError(
            "The task of `into` has no answer for any total in the task of `source`."
        )
    rng = context.create_rng()
    base_indices = rng.integers(len(test), size=N_TEST_PAIRS)
    source_indices = rng.choice(source_pool, N_TEST_PAIRS)
    source_context = replace(context, prepend_bos=source.source.bos)
    recorded = source_context.record(source.test, source.layer, source.site, source.position)
    sources = recorded[source.layer][source_indices.tolist()]
    union = compute_union_basis(source.basis, into.basis)
    width, union_rank = union.shape
    bases = {
        "union": union,
        "the source's": source.basis,
        "the target's": into.basis,
        "random": sample_random_basis(width, union_rank, rng),
        "whole vector": None,
        "no edit": union[:, :0],
    }
    swaps = [bind_edit(Swap(basis, sources), into.hook_site) for basis in bases.values()]
    job = context.build_scoring_job(test.take(base_indices)).with_interventions(swaps)
    accuracies = Trials(job, expected[source_indices]).run("Patching").correct.mean(axis=1)
    ranks = [width if basis is None else basis.shape[1] for basis in bases.values()]
    table = pd.DataFrame({"swapped": list(bases), "rank": ranks, "accuracy": accuracies})
    return CrossPatch(table, N_TEST_PAIRS, into.source)
