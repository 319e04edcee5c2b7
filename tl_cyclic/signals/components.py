"""The components of the residual stream, and their names."""

import re
from math import prod
from typing import NamedTuple

from tl_cyclic.edits import HookSite, normalize_site
from tl_cyclic.models import BlockTerm, Model, TermKind, get_stream_multiplier, list_block_terms
from tl_cyclic.sites import Heads

EMBED = "embed"
BIASES = "biases"
HOOKS = "hooks"
# The suffix of each kind's name, and its noun phrase.
_LABELS: dict[TermKind, tuple[str, str]] = {
    "attention": ("ATTN", "the attention"),
    "mixer": ("MIXER", "the mixer"),
    "mlp": ("MLP", "the MLP"),
    "embedding": ("PLE", "the per-layer embedding"),
}
_KINDS_BY_SUFFIX = {suffix: kind for kind, (suffix, _) in _LABELS.items()}
_NAME_PATTERN = re.compile(rf"L(\d+)(?:H(\d+)|({'|'.join(_KINDS_BY_SUFFIX)}))")


class Component(NamedTuple):
    """One attention head, or one other module of a block."""

    layer: int
    kind: TermKind
    head: int | None = None

    @property
    def name(self) -> str:
        """A name such as "L9H1" or "L9MLP"."""
        suffix = f"H{self.head}" if self.kind == "heads" else _LABELS[self.kind][0]
        return f"L{self.layer}{suffix}"

    @property
    def mixes_tokens(self) -> bool:
        """Whether the component's output depends on earlier tokens' activations."""
        return self.kind in ("heads", "attention", "mixer")

    def list_sites(self, model: Model) -> list[str]:
        """Return the sites of the component's outputs. There are two if no hook has their sum."""
        if self.head is not None:
            return [Heads(self.head)]
        terms = list_block_terms(model, [self.layer])
        return [term.site for term in terms if term.kind == self.kind]


def parse_component_name(name: str) -> Component | None:
    """Return the component of a block that is called `name`, or None for any other name."""
    match = _NAME_PATTERN.fullmatch(name)
    if not match:
        return None
    if match[2] is None:
        return Component(int(match[1]), _KINDS_BY_SUFFIX[match[3]])
    return Component(int(match[1]), "heads", int(match[2]))


def describe_component(name: str) -> str:
    """Return a noun phrase for a component: "head 1 of layer 9" for "L9H1"."""
    component = parse_component_name(name)
    if component is None:
        return name
    noun = f"head {component.head}" if component.kind == "heads" else _LABELS[component.kind][1]
    return f"{noun} of layer {component.layer}"


def list_components(model: Model, term: BlockTerm) -> list[Component]:
    """Return the components that `term` belongs to: one for each head, or else only one."""
    heads = range(model.cfg.n_heads) if term.kind == "heads" else [None]
    return [Component(term.layer, term.kind, head) for head in heads]


def compute_stream_gains(model: Model, hook_site: HookSite) -> list[float]:
    """Return, by layer, the factor by which the blocks scale its outputs before `hook_site`."""
    site = normalize_site(hook_site.site)
    stop_layer = hook_site.layer + (site == "resid_post")
    multipliers = [get_stream_multiplier(model, layer) for layer in range(stop_layer)]
    return [prod(multipliers[layer:]) for layer in range(hook_site.layer + 1)]
