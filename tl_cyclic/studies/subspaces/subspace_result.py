"""The result of Distributed Alignment Search."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic import plots
from tl_cyclic.edits import Basis, HookSite, Intervention, Site, Swap
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe, compute_plane_overlap
from tl_cyclic.provenance import LAST_TOKEN, ActivationLocation, ModelFingerprint, Provenance
from tl_cyclic.results import Result
from tl_cyclic.tasks import Task

from .interchange import Variable, bind_edit

RANK_TOLERANCE = 0.03  # a smaller rank is selected if its accuracy is within this of the best


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Result):
    """The result of `find_subspace`.

    Attributes:
        basis: The orthonormal columns that span the subspace, `[width, rank]`.
        layer, site, position: The location of the subspace. `layer` is 0-based.
        variable: The variable that the subspace encodes.
        table: One row for each `layer` and `rank` that was tried. The columns are the interchange
            accuracy on the test prompts of the learned subspace (`das`), of as many `principal`
            components, of a `random` subspace, of the `whole` activation and of `no_edit`.
            `validation` is the learned subspace's accuracy on the prompts that selected the row.
            `low` and `high` bound a 95% interval of `das`.
        train: The training and validation prompts.
        test: The held-out prompts.
        activations: The activations of `train` at the subspace's location.
        source: The fingerprint of the model and the site.
    """

    default_thresholds: ClassVar = {"rank_tolerance": RANK_TOLERANCE}

    basis: Basis
    layer: int
    position: int | str
    variable: Variable
    table: pd.DataFrame
    train: Task
    test: Task
    activations: Float[Tensor, "prompt width"]
    source: ModelFingerprint
    site: Site = "resid_post"

    @property
    def rank(self) -> int:
        """The number of dimensions in the subspace."""
        return self.basis.shape[1]

    @property
    def scores(self) -> pd.Series:
        """The selected row of `table`."""
        return self.table.set_index(["layer", "rank"]).loc[self.layer, self.rank]

    @property
    def accuracy(self) -> float:
        """The fraction of test pairs on which a swap makes the counterfactual label likeliest."""
        return float(self.scores["das"])

    @property
    def hook_site(self) -> HookSite:
        """The layer, site and position of the subspace."""
        return HookSite(self.layer, self.site, self.position)

    @property
    def location(self) -> ActivationLocation:
        """The model, site, layer and token of the subspace, for provenance checks."""
        token = LAST_TOKEN if self.position == LAST_TOKEN else None
        return ActivationLocation(self.source, self.layer, token)

    def swap(self, sources: Float[Tensor, "*prompt width"]) -> Intervention:
        """Return an intervention that swaps this subspace in from `sources`.

        Args:
            sources: One activation, or one for each prompt.
        """
        edit = Swap(self.basis, sources, provenance=Provenance((self.location,)))
        return bind_edit(edit, self.hook_site)

    def resolve_probe(self, probe: FourierProbe) -> FourierProbe:
        """Convert a probe or pipeline to a `FourierProbe`, and check it against `location`."""
        probe = resolve_estimator(probe, FourierProbe)
        probe.provenance_.check_in_model(self.location, "The probe")
        return probe

    def overlap(self, probe: FourierProbe) -> pd.DataFrame:
        """Return the fraction of each period's plane that lies in the subspace, with `chance`.

        Args:
            probe: The probe that defines the planes, fitted at the subspace's location.
        """
        return compute_plane_overlap(self.basis.numpy(), self.resolve_probe(probe))

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot accuracy by rank, with a line for each layer and the selected layer's controls."""
        return plots.plot_ranks(self.table, self.layer, ax)

    def summary(self) -> str:
        """Return the location, rank and interchange accuracy, in one line."""
        return (
            f"Subspace({self.variable} at layer {self.layer}, rank {self.rank}: interchange "
            f"accuracy {self.accuracy:.3f} on {len(self.test):,} held-out prompts)"
        )
