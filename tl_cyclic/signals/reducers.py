"""Reduce the firings of taps during the forward pass, without storing activations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from jaxtyping import Shaped
from torch import Tensor

from tl_cyclic.edits import disable_autocast
from tl_cyclic.engine import BatchTokens, Job, PrefillOutput, execute_job
from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Hook, StopForward

from .taps import Tap

# Maps a batch's tokens to the function that reduces one tap's firings on its flattened rows.
type Reducer[Reduced] = Callable[[BatchTokens], Callable[[Shaped[Tensor, "row unit"]], Reduced]]


def reduce_activations[Reduced](
    job: Job,
    taps: Sequence[Tap],
    reducer: Reducer[Reduced],
    on_reduced: Callable[[Tap, Reduced], None],
) -> None:
    """Pass each tap's reduced firings to `on_reduced`. A forward pass stops at its last tap."""

    def dispatch_outputs(output: PrefillOutput) -> None:
        for tap_index, reduced in output.reduced_outputs:
            on_reduced(taps[tap_index], reduced)

    job = replace(job, reducer=_TapReducer(taps, reducer))
    execute_job(job, "Counting", on_clean=dispatch_outputs)


class _TapReducer:
    """An `ActivationReducer` that outputs `(tap_index, reduced)` for each tap and batch."""

    def __init__(self, taps: Sequence[Tap], reducer: Reducer) -> None:
        self.taps = taps
        self.reducer = reducer
        self.is_tokenwise = all(tap.is_tokenwise for tap in taps)

    def build_hooks(self, batch: BatchTokens, reduced_outputs: list) -> list[Hook]:
        reduce_firings = self.reducer(batch)
        final_output_count = len(reduced_outputs) + len(self.taps)
        row_count = prod(batch.shape)

        def reduce_hook(tap_index: int, activation: Tensor) -> None:
            with disable_autocast(activation):
                firings = self.taps[tap_index].fire(activation)
                if firings.shape[:2] != batch.shape and firings.shape[:-1] != (row_count,):
                    raise InvalidValueError(
                        f"`signal` must return the shape [batch, position, …] = [{batch.shape[0]}, "
                        f"{batch.shape[1]}, …]; got {list(firings.shape)}."
                    )
                reduced_outputs.append((tap_index, reduce_firings(firings.reshape(row_count, -1))))
            if len(reduced_outputs) == final_output_count:
                raise StopForward

        return [(tap.hook, partial(reduce_hook, index)) for index, tap in enumerate(self.taps)]
