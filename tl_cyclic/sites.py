"""Site names, and the TransformerLens hook names that they stand for."""

import re
from numbers import Integral
from typing import Literal

from tl_cyclic.errors import InvalidValueError

SiteName = Literal[
    "embed",
    "resid_pre",
    "heads",
    "attn_out",
    "resid_mid",
    "mlp_norm",
    "mlp_in",
    "neurons",
    "mlp_out",
    "resid_post",
]
SITES: dict[str, str] = {
    "embed": "hook_embed",
    "resid_pre": "hook_resid_pre",
    "heads": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_norm": "ln2.hook_normalized",
    "mlp_in": "mlp.hook_in",
    "neurons": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
_BRIDGE_HOOK_SITES = {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.o.hook_in": "heads",
    "embed.hook_out": "embed",
}
_SITES_BY_HOOK = {hook: site for site, hook in SITES.items()} | _BRIDGE_HOOK_SITES
_BLOCK_HOOK_PATTERN = re.compile(r"blocks\.(\d+)\.(.+)")


class Heads(str):
    """A site: the concatenated outputs of some of a layer's attention heads, before `W_O`.

    The site "heads" is all of them.

    Args:
        heads: The head indices. With grouped-query attention, they index query heads.

    Example:
        >>> tc.record(model, "Monday, Tuesday,", 9, site=tc.Heads(1, 4))[9].shape
        torch.Size([1, 128])
        >>> ablation = tc.Intervention(torch.zeros_like, 9, site=tc.Heads(1))
    """

    def __new__(cls, *heads: int) -> Heads:
        is_valid = all(isinstance(head, Integral) and head >= 0 for head in heads)
        if not heads or not is_valid or len(set(heads)) < len(heads):
            raise InvalidValueError(
                f"`heads` must be one or more distinct indices from 0; got {heads!r:.60}."
            )
        return super().__new__(cls, f"heads {','.join(map(str, heads))}")

    def __getnewargs__(self) -> tuple:
        return tuple(parse_head_indices(self))


def parse_head_indices(site: object) -> list[int]:
    """Return the head indices of a `Heads` site, or an empty list for any other site."""
    match = isinstance(site, str) and re.fullmatch(r"heads (\d+(,\d+)*)", site)
    return list(map(int, match[1].split(","))) if match else []


def get_hook_site_name(name: str) -> str:
    """Return the site name of a hook, or else the hook's name without its block prefix."""
    match = _BLOCK_HOOK_PATTERN.fullmatch(name)
    local_name = match[2] if match else name
    return _SITES_BY_HOOK.get(local_name, local_name)


def get_hook_layer(name: object) -> int | None:
    """Return the layer in a full hook name, 0 for the embeddings, or None."""
    if not isinstance(name, str):
        return None
    match = _BLOCK_HOOK_PATTERN.fullmatch(name)
    if match:
        return int(match[1])
    return 0 if get_hook_site_name(name) == "embed" else None
