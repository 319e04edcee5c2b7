"""The result of decomposing a readout among a model's components."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_cyclic import plots
from tl_cyclic.edits import Position
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.provenance import ModelFingerprint
from tl_cyclic.results import Result, join_with_and
from tl_cyclic.signals import HOOKS, parse_component_name
from tl_cyclic.tasks import Task

from .effects import LEADING, RANDOM
from .offsets import MIN_RELATIVE_EFFECT, ROLE_FDR
from .readout import compute_shares

_N_SUMMARY_COMPONENTS = 4
_N_DISPLAY_ROWS = 12
_N_PLOTTED_PROFILES = 6
_MIN_ABLATION_EFFECT = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """The result of `attribute`.

    Attributes:
        table: One row for each `component` and, with a Fourier probe, each `period`. A period's
            `share`s sum to 1. The components are "embed", heads such as "L9H1", MLPs such as
            "L9MLP", recurrent or convolutional mixers such as "L9MIXER", per-layer embeddings such
            as "L9PLE", attention with no hook on its heads such as "L9ATTN", the attention
            "biases", and "hooks" for what hooks on the model add. With no
            probe, `peak` is the offset with the largest effect, `peak_effect` and `effect_at_0`
            are in logits, and `role` describes the effect on the prompt's label, if that is
            significant. After `confirm`, `ablated` and `patched` are total effects, over all
            periods.
        parts: Each component's part of each feature, `[prompt, component, feature]`.
        whole: The readout, without the probe's intercept. The parts sum to it.
        layer, site, position: The location of the readout. `layer` is 0-based.
        task: The prompts that the shares were computed over.
        profiles: With no probe, each component's effect on the logits, by offset.
        effects: After `confirm`, one row for each component of the leading and the random `group`,
            and one for each whole group. `direct` is the share. `ablated` is the share of the
            readout that mean ablation removes, and `accuracy_lost` the drop in accuracy. `patched`
            is how far the readout moves toward that of another prompt when the output is patched
            in from there. `_low` and `_high` bound 95% intervals.
        tokens: For each traced head, the `share` of its direct share that comes from each `token`:
            a slot, the "first" token, or an index from the end. `text` is the most frequent text
            there. What an edit adds to the head's output has the token "hooks".
        source: The fingerprint of the model and the site.
    """

    default_thresholds: ClassVar = {
        "min_ablation_effect": _MIN_ABLATION_EFFECT,
        "min_role_effect": MIN_RELATIVE_EFFECT,
        "role_fdr": ROLE_FDR,
    }

    table: pd.DataFrame
    parts: Float[np.ndarray, "prompt component feature"]
    whole: Float[np.ndarray, "prompt feature"]
    layer: int
    site: str
    position: Position
    task: Task
    profiles: pd.DataFrame | None
    effects: pd.DataFrame | None
    tokens: pd.DataFrame | None
    source: ModelFingerprint

    @property
    def shares(self) -> pd.Series:
        """Each component's share of the whole readout, over all periods."""
        return pd.Series(compute_shares(self.parts, self.whole), self.table["component"].unique())

    def leading(self, n: int | None = 5) -> list[str]:
        """Return the names of the `n` components with the largest shares."""
        return self.shares.sort_values(ascending=False, kind="stable").index[:n].tolist()

    @property
    def confirmed(self) -> list[str]:
        """The leading components that mean ablation confirms.

        The lower bound of the effect exceeds both 5% of the readout and the median effect of the
        random components.
        """
        if self.effects is None:
            return []
        rows = self.effects[self.effects["component"].isin(self.table["component"])]
        control_effect = rows["ablated"][rows["group"] == RANDOM].median()
        threshold = np.fmax(_MIN_ABLATION_EFFECT, control_effect)
        is_confirmed = (rows["group"] == LEADING) & (rows["ablated_low"] > threshold)
        return rows["component"][is_confirmed].tolist()

    def plot(self, ax: plots.Axes | None = None, *, period: float | None = None) -> plots.Axes:
        """Plot the shares by layer and head, for one `period` or over all of them."""
        if period is None:
            table = self.table.drop_duplicates("component").assign(share=self.shares.to_numpy())
            return plots.plot_components(table, ax)
        periods = self.table.get("period", pd.Series(np.nan, self.table.index))
        table = self.table[np.isclose(periods, period, rtol=1e-3)]
        if table.empty:
            raise InvalidValueError(
                f"`period` must be one of {periods.dropna().unique().tolist()}; got {period}."
            )
        return plots.plot_components(table, ax)

    def plot_profiles(
        self, ax: plots.Axes | None = None, *, components: Sequence[str] | None = None
    ) -> plots.Axes:
        """Plot the offset profiles of `components`; by default, of the six largest effects."""
        if self.profiles is None:
            raise InvalidValueError("`profiles` is None. Call `attribute` with probe=None.")
        largest = self.profiles.abs().max(axis=1).nlargest(_N_PLOTTED_PROFILES).index
        return plots.plot_profiles(self.profiles.loc[list(components or largest)], ax)

    def plot_effects(self, ax: plots.Axes | None = None) -> plots.Axes:
        """Plot direct and total effects side by side."""
        if self.effects is None:
            raise InvalidValueError("`effects` is None. Call `attribute` with `confirm` above 0.")
        return plots.plot_effects(self.effects, ax)

    def findings(self) -> list[str]:
        """Return the result in sentences."""
        shares = self.shares
        leading = ", ".join(
            f"{name} ({shares[name]:.0%})" for name in self.leading(_N_SUMMARY_COMPONENTS)
        )
        if self.profiles is None:
            subject = f"the readout at layer {self.layer}"
        else:
            subject = "the labels' logits"
        lines = [f"The largest direct shares of {subject} are those of {leading}."]
        lines += self._describe_roles()
        if self.effects is None:
            lines.append("A direct effect need not be causal. `confirm=5` tests it by ablation.")
        else:
            lines.append(self.describe_ablations())
        return lines + self.describe_traced_heads()

    def describe_ablations(self) -> str:
        """Return sentences on the mean ablations and their control."""
        groups = cast(pd.DataFrame, self.effects).groupby("group", sort=False).last()
        groups = groups[["ablated", "accuracy_lost"]].round(2) + 0  # adding 0 converts -0.0 to 0.0
        control = "no other components remain as a control"
        if RANDOM in groups.index:
            random_effect, random_drop = groups.loc[RANDOM]
            control = (
                f"for as many random components, {random_effect:.0%} and "
                f"{100 * random_drop:.0f} points"
            )
        effect, accuracy_drop = groups.loc[LEADING]
        return (
            f"On held-out prompts, joint mean ablation of the leading components removes "
            f"{effect:.0%} of the readout and {100 * accuracy_drop:.0f} points of accuracy; "
            f"{control}. Confirmed individually: {', '.join(self.confirmed) or 'none'}."
        )

    def get_heads_reading_from(self, token: str) -> list[str]:
        """Return the traced heads whose largest contribution comes from `token`."""
        return [row.component for row in self._get_top_token_rows() if row.token == token]

    def describe_traced_heads(self) -> list[str]:
        """Return a sentence on each traced head's top token, and one on untraced components."""
        lines = [
            f"{row.component} takes {row.share:.0%} of its direct effect from "
            f"{_describe_token(row.token, row.text)}."
            for row in self._get_top_token_rows()
        ]
        untraced = self.list_untraced()
        if untraced:
            lines.append(
                f"No source token is identified for {join_with_and(untraced)}: tracing requires a "
                "head whose output is a sum over its attention pattern."
            )
        return lines

    def list_untraced(self) -> list[str]:
        """Return the confirmed components that mix tokens, but could not be traced to them."""
        traced = set() if self.tokens is None else set(self.tokens["component"])
        components = filter(None, map(parse_component_name, self.confirmed))
        names = (component.name for component in components if component.mixes_tokens)
        return [name for name in names if name not in traced]

    def summary(self) -> str:
        """Return the findings, one to a line."""
        return "\n".join(self.findings())

    def _get_top_token_rows(self) -> list[Any]:
        """Return the row of `tokens` with the largest share, for each traced head."""
        if self.tokens is None:
            return []
        return list(self.tokens.dropna().groupby("component", sort=False).head(1).itertuples())

    def _describe_roles(self) -> list[str]:
        """Return a sentence for each role, with its components in order of effect size."""
        if self.profiles is None:
            return []
        effect_sizes = self.profiles.abs().max(axis=1).to_numpy()
        rows = self.table.iloc[np.argsort(-effect_sizes)].query("role != ''")
        rows = rows.assign(role=rows["role"].str.split(" and ")).explode("role")
        names_by_role = rows.groupby("role", sort=False)["component"].agg(", ".join)
        if names_by_role.empty:
            return ["No component consistently moves, copies or suppresses the prompt's label."]
        return [
            f"Given a label, each of these {role}: {names}."
            for role, names in names_by_role.items()
        ]

    def _get_display_table(self) -> pd.DataFrame:
        rows = self.table.sort_values("share", ascending=False, key=abs)[:_N_DISPLAY_ROWS]
        return rows.drop(columns=["layer", "head"])


def _describe_token(token: str, text: str) -> str:
    """Return a noun phrase for a row of `Attribution.tokens`."""
    if token == HOOKS:
        return "an edit of its output"
    if token == "-1":
        name = "the last token"
    elif token.startswith("-"):
        name = f"token {token[1:]} from the end"
    else:
        name = f"the {token} token"
    return f"{name} (most often {text!r})"
