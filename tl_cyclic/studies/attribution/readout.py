"""The linear readout that is attributed: a probe, a manifold, a subspace or the label logits."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_cyclic.edits import ActivationMatrix, HookSite, Site, disable_autocast, normalize_site
from tl_cyclic.engine import Job
from tl_cyclic.errors import DecompositionError, InvalidValueError
from tl_cyclic.geometry import CyclicManifold
from tl_cyclic.models import FrozenNorm, Model, get_hook_name, get_unembedding
from tl_cyclic.pipelines import resolve_estimator
from tl_cyclic.probes import FourierProbe, RidgeProbe
from tl_cyclic.provenance import EARLIER_TOKEN, Provenance
from tl_cyclic.sites import parse_head_indices
from tl_cyclic.studies.subspaces import Subspace
from tl_cyclic.tasks import Task
from tl_cyclic.tokenization import AnswerScorer, check_one_token

_MIN_RELATIVE_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Readout:
    """A projection of the activation at one hook site onto some directions.

    Attributes:
        periods: For a Fourier probe, each direction's period. Each period has separate shares.
        final_norm: For logits, the model's final norm, which is folded into `directions`.
        label_features: For logits, the index in `directions` of each prompt's labels.
    """

    directions: Float[Tensor, "feature width"]
    hook_site: HookSite
    periods: Float[np.ndarray, " feature"] | None = None
    final_norm: FrozenNorm | None = None
    label_features: Int[np.ndarray, "prompt label"] | None = None

    def postprocess(
        self, projections: Float[Tensor, "prompt *part feature"], activations: ActivationMatrix
    ) -> Float[np.ndarray, "prompt *part output"]:
        """Convert projections to an array. Logits are also scaled, and centered over the labels."""
        if self.label_features is None:
            return projections.numpy()
        shape = (len(projections), *[1] * (projections.ndim - 2), -1)
        scales = self.final_norm.compute_scale(activations).view(shape) if self.final_norm else 1
        scaled = (projections / scales).numpy()
        logits = np.take_along_axis(scaled, self.label_features.reshape(shape), axis=-1)
        return logits - logits.mean(axis=-1, keepdims=True)

    def evaluate(self, activations: ActivationMatrix) -> Float[np.ndarray, "prompt output"]:
        """Return the readout of each row of `activations`."""
        with disable_autocast(activations):
            return self.postprocess(activations @ self.directions.T, activations)


def build_probe_readout(
    job: Job, probe: Any, layer: int | None, site: Site | None, position: int | str | None
) -> Readout:
    """Build the readout of a probe, manifold or subspace. Its provenance supplies the defaults."""
    periods = None
    if isinstance(probe, Subspace):
        weights = probe.basis.T.numpy()
        provenance = Provenance((probe.location,))
        site = site or probe.site
        position = probe.position if position is None else position
    else:
        probe = resolve_estimator(probe, cast(Any, (FourierProbe, RidgeProbe, CyclicManifold)))
        weights = probe.axes_ if isinstance(probe, CyclicManifold) else np.atleast_2d(probe.coef_)
        provenance = probe.provenance_
        if isinstance(probe, FourierProbe):
            periods = probe.features_.periods[probe.features_.period_index]
    hook_site = _infer_hook_site(provenance, layer, site, position)
    site = hook_site.site
    check_one_token(hook_site.position, "A readout")
    get_hook_name(job.model, hook_site.layer, site)  # validates the site
    location = job.prompts.get_location(hook_site.layer, site, hook_site.position)
    provenance.check_in_model(location, "The probe")
    if (
        normalize_site(site) in ("neurons", "heads")
        or not isinstance(site, str)
        or parse_head_indices(site)
    ):
        raise DecompositionError(
            f"`site` must be the residual stream or an output that is added to it; got {site}."
        )
    directions = torch.tensor(weights, dtype=torch.float32, device="cpu")
    if directions.shape[1] != job.model.cfg.d_model:
        raise InvalidValueError(
            f"`probe` must have the model's width, {job.model.cfg.d_model}; "
            f"got {directions.shape[1]}."
        )
    return Readout(directions, hook_site, periods)


def _infer_hook_site(
    provenance: Provenance, layer: int | None, site: Site | None, position: int | str | None
) -> HookSite:
    """Fill each argument that is None from `provenance`, or else from the defaults."""
    locations = [location for location in provenance.locations if layer in (None, location.layer)]
    if len({location.layer for location in locations}) == 1:
        location = locations[-1]
        layer = location.layer
        site = site or location.source.site
        if position is None and location.token != EARLIER_TOKEN:
            position = location.token
    if layer is None:
        raise InvalidValueError(
            "The provenance of `probe` does not identify one layer; got layer=None. Pass `layer`."
        )
    return HookSite(layer, site or "resid_post", -1 if position is None else position)


def _get_final_hook_site(model: Model) -> HookSite:
    return HookSite(model.cfg.n_layers - 1, "resid_post", -1)


def check_logit_location(
    model: Model, layer: int | None, site: Site | None, position: int | str | None
) -> None:
    """Reject a location other than the final residual stream, which the logits are read from."""
    final = _get_final_hook_site(model)
    if (
        layer not in (None, final.layer)
        or site not in (None, final.site)
        or position not in (None, final.position)
    ):
        raise InvalidValueError(
            f"Logits are read from resid_post of layer {final.layer} at the last token, and any "
            f"other location needs a probe; got {layer=}, {site=}, {position=} and probe=None."
        )


def build_logit_readout(job: Job, task: Task) -> Readout:
    """Build the readout of the logit of each label's first token. `job` must score `task`."""
    if task.cycle is None or "start" not in task.table or task.labels != task.cycle.labels:
        raise InvalidValueError(
            "With probe=None, offsets are counted on a cycle from the label in the prompt, so "
            "`task` needs a cycle and a `start` column, as from `Task.from_cycle`."
        )
    for edit in job.attached_edits or ():
        if edit.hook.startswith("ln_final"):
            raise DecompositionError(
                f"`model` has an edit attached at {edit.hook}, so its logits are not linear in "
                "the residual stream. Pass a `probe`, or edit the last layer's resid_post."
            )
    scorers = cast(list[AnswerScorer], job.readouts)
    first_tokens = np.array([scorer.first_tokens[: len(task.labels)] for scorer in scorers])
    if any(len(set(row)) < len(row) for row in np.unique(first_tokens, axis=0).tolist()):
        raise InvalidValueError(
            "Some of task.labels begin with the same token, so the next-token logits do not "
            "distinguish them. Fit a probe or a manifold to the labels, and pass it as `probe`."
        )
    model = job.model
    token_ids, label_features = np.unique(first_tokens, return_inverse=True)
    directions = get_unembedding(model, torch.from_numpy(token_ids))[0].to("cpu", torch.float32)
    final_norm = FrozenNorm.from_module(model, getattr(model, "ln_final", None))
    if final_norm:
        directions = final_norm.fold_into_directions(directions)
    return Readout(
        directions,
        _get_final_hook_site(model),
        final_norm=final_norm,
        label_features=label_features.reshape(first_tokens.shape),
    )


def compute_shares(
    parts: Float[np.ndarray, "prompt part feature"], whole: Float[np.ndarray, "prompt feature"]
) -> Float[np.ndarray, " part"]:
    """Return each part's covariance with `whole`, divided by the variance of `whole`."""
    centered = whole - whole.mean(axis=0, dtype=np.float64)
    variance = np.square(centered).sum()
    if not variance > _MIN_RELATIVE_VARIANCE * np.square(whole).sum():
        raise DecompositionError(
            "The readout is the same on every prompt, so it has no variance to attribute."
        )
    return np.einsum("pcf,pf->c", parts, centered) / variance
