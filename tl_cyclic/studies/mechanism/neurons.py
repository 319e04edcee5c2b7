"""Find the neurons that write to a subspace, and measure the accuracy with them ablated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_cyclic import plots
from tl_cyclic.edits import ABLATIONS, Ablation, AblationMethod, Intervention, disable_autocast
from tl_cyclic.errors import InvalidTypeError, InvalidValueError, NoNeuronsError
from tl_cyclic.hooks import reject_per_prompt_edits
from tl_cyclic.models import (
    Layers,
    Model,
    check_model_fingerprint,
    get_mlp_output_weights,
    get_upstream_mlp_layers,
    is_gated,
)
from tl_cyclic.probes import FourierProbe, compute_plane_coordinates, format_period
from tl_cyclic.provenance import ActivationLocation, ModelFingerprint, Provenance
from tl_cyclic.results import Result
from tl_cyclic.settings import attach_settings
from tl_cyclic.studies.scoring import StudyContext
from tl_cyclic.studies.subspaces import Subspace, resolve_site_layers

from .neuron_periods import PLANE_P_VALUE, assign_periods, fit_subspace_probe, get_variable_column
from .neuron_selection import (
    MIN_DROP_FRACTION,
    NeuronsByLayer,
    build_zero_ablation,
    find_minimal_ablation_set,
    get_log_spaced_sizes,
    group_by_layer,
    rank_neurons,
)
from .subspace_prompts import add_intervals, compute_accuracies, use_test_prompts, use_train_prompts

_N_RANDOM_SETS = 3
_MAX_RECORDED_PROMPTS = 400
_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class NeuronSet(Result):
    """The result of `find_neurons`.

    Attributes:
        table: One row for each `layer` and `neuron`, in order of effect, with its direct share of
            the subspace as `effect`, and its write `score`. If the variable has periods, `period`
            is the one whose plane alone holds the largest `share` of the neuron's output weights,
            and `residue` is the value that the neuron writes there when it fires. Those two are
            NaN if the share is within chance.
        ablations: One row for each `ablation`, with the held-out `accuracy`. `random` and
            `random_lowest` are the mean and the minimum accuracy for random sets of as many neurons
            in each layer. They are NaN if a layer has too few other neurons for such a set.
        curve: The held-out `accuracy` with the top `n` of the ranking zeroed, and with as many
            `random` neurons zeroed. In both tables, `low` and `high` bound a 95% interval of
            `accuracy`.
        threshold: The write score that the neurons exceed, if they were selected by one.
        position: The token at which the neurons were read and ablated.
        tuning: Each neuron's mean activation, with a row for each value of the variable that has
            enough prompts. A gated neuron's sign is set so that it fires above zero.
        probe: The probe that defines the neurons' periods, or None if there are no periods.
        planes: The cosine and sine that each neuron writes, `[neuron, period, 2]`.
        means: Every neuron's mean activation on the training prompts, by layer.
        source: The fingerprint of the model and the site.
    """

    default_thresholds: ClassVar = {
        "min_drop_fraction": MIN_DROP_FRACTION,
        "plane_p_value": PLANE_P_VALUE,
    }

    table: pd.DataFrame
    ablations: pd.DataFrame
    curve: pd.DataFrame | None
    threshold: float | None
    position: int | str
    tuning: pd.DataFrame
    probe: FourierProbe | None
    planes: Float[np.ndarray, "neuron period 2"]
    means: dict[int, Float[Tensor, " neuron"]]
    source: ModelFingerprint

    def ablation(self, how: AblationMethod = "zero") -> Intervention:
        """Return an intervention that ablates all these neurons; `how` is as in `Ablation`."""
        return self._build_ablation(how, group_by_layer(self.table))

    def _build_ablation(self, how: AblationMethod, neurons: NeuronsByLayer) -> Intervention:
        ablations = []
        for layer, indices in neurons.items():
            provenance = Provenance((ActivationLocation(self.source, layer),))
            edit = Ablation(indices, how, mean=self.means[layer], provenance=provenance)
            ablations.append(Intervention(edit, layer, site="neurons", position=self.position))
        return reduce(add, ablations)

    def plot(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the held-out accuracy under each ablation, with its random control."""
        accuracies = self.ablations.set_index("ablation")[["accuracy", "random"]]
        accuracies.columns = [f"these {len(self.table)} neurons", "as many random neurons"]
        return plots.plot_bars(accuracies.dropna(axis=1), "held-out accuracy", ax)

    def plot_curve(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot the held-out accuracy against the number of zeroed neurons."""
        if self.curve is None:
            raise InvalidValueError(
                "`curve` is None, because this result was saved without one. "
                "Run `find_neurons` again."
            )
        return plots.plot_removal(self.curve, len(self.table), ax)

    def plot_tuning(self, ax: plots.Axes | None = None, *, n: int = 24) -> plots.Axes:
        """Plot the tuning curves of the `n` neurons that vary most, by period and residue."""
        rows = self.table.iloc[np.argsort(-self.tuning.var().to_numpy())[:n]]
        if self.probe is None:
            rows = rows.sort_values("layer")
            period_names = None
        else:
            rows = rows.sort_values(["period", "residue"])
            period_names = rows["period"].map(format_period, na_action="ignore")
        return plots.plot_tuning(self.tuning.iloc[:, rows.index], period_names, ax)

    def plot_plane(self, period: float, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot each neuron's output weights on the plane of `period`."""
        if self.probe is None:
            raise InvalidValueError(
                f"Cannot plot period={period}: the subspace's variable has no periods."
            )
        index = self.probe.features_.get_period_index(period)
        period = self.probe.features_.periods[index]
        mask = (self.table["period"] == period).to_numpy()
        return plots.plot_writes(self.planes[:, index], mask, period, format_period(period), ax)

    def describe_control(self) -> str:
        """Return a clause on the accuracy with as many random neurons zeroed."""
        accuracy = self.ablations.set_index("ablation")["random"]["zero"]
        if np.isnan(accuracy):
            return "too few neurons remain for a random control, so specificity is untested"
        return f"zeroing as many random neurons leaves {accuracy:.1%}"

    def summary(self) -> str:
        """Return the set's size, its layers and the effect of zero ablation, in one line."""
        layers = self.table["layer"]
        clean, ablated = self.ablations.set_index("ablation")["accuracy"][["none", "zero"]]
        return (
            f"NeuronSet({len(self.table)} in layers {layers.min()} to {layers.max()}; zeroing them "
            f"takes accuracy from {clean:.2f} to {ablated:.2f}; {self.describe_control()})"
        )


@attach_settings
def find_neurons(
    model: Model,
    subspace: Subspace,
    *,
    layers: Layers = None,
    threshold: float | None = None,
    probe: FourierProbe | None = None,
    seed: int = 0,
) -> NeuronSet:
    """Find the MLP neurons that write to a subspace, and ablate them on its test prompts.

    The neurons are ranked by their effect on the subspace. The result is the smallest top-k set
    whose zero ablation gives 90% of the maximum drop in validation accuracy.

    Args:
        model: A TransformerLens model.
        subspace: The result of `find_subspace`.
        layers: The layers to search; by default, all whose MLP is upstream of the subspace.
            Negative layers count from the end.
        threshold: If set, the result is instead every neuron whose write score `‖Rᵀw‖/‖w‖` exceeds
            it, where `w` is the neuron's output weights and `R` is the basis.
        probe: The probe whose planes give each neuron a period. By default one is fitted to the
            subspace's variable, at the periods that a sweep detects on the training prompts.
        seed: The seed of the random sets of neurons, and of the sample of training prompts.

    Example:
        >>> task = tc.tasks.weekday_sequence()
        >>> subspace = tc.find_subspace(model, task, layer=-1, rank=8, steps=0)
        >>> neurons = tc.find_neurons(model, subspace, layers=-1, threshold=0.2)
        >>> neurons.ablations["ablation"].tolist()
        ['none', 'zero', 'mean', 'flip', 'keep_only']

    References:
        Feucht et al. 2026, Arithmetic in the Wild (arXiv 2605.01148).
    """
    if not isinstance(subspace, Subspace):
        raise InvalidTypeError(
            f"`subspace` must be the result of `find_subspace`; got a {type(subspace).__name__}. "
            "To give each neuron a period, pass a probe as `probe=`."
        )
    check_model_fingerprint(subspace.source, model, "The subspace")
    reject_per_prompt_edits(
        model, "`find_neurons`, unlike `mechanism_study`, has only the subspace's split of the task"
    )
    if probe is not None:
        probe = subspace.resolve_probe(probe)
    context = StudyContext(model, prepend_bos=subspace.source.bos, seed=seed)
    return select_neurons(context, subspace, layers=layers, threshold=threshold, probe=probe)


def select_neurons(
    context: StudyContext,
    subspace: Subspace,
    *,
    layers: Layers = None,
    threshold: float | None = None,
    probe: FourierProbe | None = None,
) -> NeuronSet:
    """Run `find_neurons` on a validated `subspace` and `probe`."""
    model = context.model
    upstream_layers = get_upstream_mlp_layers(subspace.layer, subspace.site)
    if not upstream_layers:
        raise NoNeuronsError(f"No MLP writes to {subspace.site} of layer {subspace.layer}.")
    layers = resolve_site_layers(model, upstream_layers if layers is None else layers, "neurons")
    train_rows, validation_rows = subspace.train.split_rows(_VALIDATION_FRACTION, seed=context.seed)
    train_rows = context.create_rng().permutation(train_rows)[:_MAX_RECORDED_PROMPTS]
    with use_train_prompts(subspace, train_rows) as train:
        recorded = context.record(train, sorted(layers), "neurons", subspace.position)
    with disable_autocast(subspace.basis):
        ranking = rank_neurons(model, subspace, recorded, train_rows, threshold)
    table = ranking
    if threshold is None:
        with use_train_prompts(subspace, validation_rows) as validation:
            table = find_minimal_ablation_set(context, validation, ranking, subspace.position)

    activations = pd.DataFrame(
        {
            f"{layer}.{neuron}": recorded[layer][:, neuron].numpy()
            for layer, neuron in zip(table["layer"], table["neuron"], strict=True)
        }
    )
    # A gated neuron can fire below zero, so orient it by the sign of its third moment.
    is_gated_neuron = np.array([is_gated(model, layer) for layer in table["layer"]])
    signs = np.where(is_gated_neuron & ((activations**3).mean() < 0), -1, 1)
    activations = activations * signs
    output_weights = _gather_output_weights(model, table) * signs[:, None]
    if probe is None:
        probe = fit_subspace_probe(subspace, context.seed)
    planes = np.zeros((len(table), 0, 2))
    if probe is not None:
        planes = compute_plane_coordinates(output_weights, probe)
        table = table.join(assign_periods(output_weights, planes, probe))

    by_value = activations.groupby(train.table[get_variable_column(subspace)])
    neurons = NeuronSet(
        table=table,
        ablations=pd.DataFrame(),
        curve=None,
        threshold=threshold,
        position=subspace.position,
        tuning=by_value.mean()[by_value.size() >= by_value.size().median() / 2],
        probe=probe,
        planes=planes,
        means={layer: recorded[layer].mean(dim=0) for layer in ranking["layer"].unique().tolist()},
        source=recorded.source,
    )
    return _evaluate_ablations(context, subspace, neurons, ranking)


def _gather_output_weights(model: Model, table: pd.DataFrame) -> Float[np.ndarray, "neuron width"]:
    """Return the output weights of the neurons in `table`, in its order."""
    weights = {
        layer: get_mlp_output_weights(model, layer)[indices].numpy()
        for layer, indices in group_by_layer(table).items()
    }
    locations = zip(table["layer"], table.groupby("layer").cumcount(), strict=True)
    return np.stack([weights[layer][index] for layer, index in locations])


def _sample_control_set(
    neurons: Mapping[int, list[int]], layer_widths: Mapping[int, int], rng: np.random.Generator
) -> NeuronsByLayer | None:
    """Sample as many other neurons in each layer, or return None if a layer has too few."""
    pools = {layer: np.setdiff1d(range(layer_widths[layer]), neurons[layer]) for layer in neurons}
    if any(len(pools[layer]) < len(neurons[layer]) for layer in neurons):
        return None
    return {layer: rng.permutation(pools[layer])[: len(neurons[layer])] for layer in neurons}


def _evaluate_ablations(
    context: StudyContext, subspace: Subspace, neurons: NeuronSet, ranking: pd.DataFrame
) -> NeuronSet:
    """Return `neurons` with `ablations` and `curve`, measured on the subspace's test prompts."""
    rng = context.create_rng()
    layer_widths = {layer: len(means) for layer, means in neurons.means.items()}
    selected = group_by_layer(neurons.table)
    control_sets = [_sample_control_set(selected, layer_widths, rng) for _ in range(_N_RANDOM_SETS)]
    neuron_sets = [selected, *filter(None, control_sets)]
    # The keys are (ablation method, set index) for `ablations`, and (column, size) for `curve`.
    interventions: dict[tuple[str, int], Intervention] = {
        (how, index): neurons._build_ablation(how, neuron_set)
        for how in ABLATIONS
        for index, neuron_set in enumerate(neuron_sets)
    }
    max_size = min(4 * len(neurons.table), len(ranking))
    sizes = sorted({len(neurons.table), *get_log_spaced_sizes(max_size, 1)})
    for size in sizes:
        top_set = group_by_layer(ranking[:size])
        interventions["accuracy", size] = build_zero_ablation(top_set, neurons.position)
        control_set = _sample_control_set(top_set, layer_widths, rng)
        if control_set:
            interventions["random", size] = build_zero_ablation(control_set, neurons.position)
    with use_test_prompts(subspace) as test:
        clean, *ablated = compute_accuracies(context, test, [None, *interventions.values()])

    accuracies = pd.Series(ablated, pd.MultiIndex.from_tuples(interventions)).unstack()
    by_method = accuracies.loc[list(ABLATIONS)].reindex(columns=range(len(neuron_sets)))
    by_method = pd.concat([pd.DataFrame(clean, ["none"], by_method.columns), by_method])
    controls = by_method.drop(columns=0)
    ablations = {
        "accuracy": by_method[0],
        "random": controls.mean(axis=1),
        "random_lowest": controls.min(axis=1),
    }
    curve = accuracies.reindex(index=["accuracy", "random"], columns=sizes).T
    return replace(
        neurons,
        ablations=add_intervals(pd.DataFrame(ablations).reset_index(names="ablation"), len(test)),
        curve=add_intervals(curve.reset_index(names="n"), len(test)),
    )
