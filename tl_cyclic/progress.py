"""Progress bars, and the process-wide switch for them."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

from tl_cyclic.errors import InvalidTypeError

# While bars are enabled, `disable` is omitted, so that TQDM_DISABLE still applies.
_tqdm_overrides: dict[str, Any] = {}


def set_progress_bars(enabled: bool) -> None:
    """Enable or disable every progress bar of tl_cyclic, in all threads.

    Bars are enabled by default, and appear once a call has run for two seconds.

    Args:
        enabled: Whether later calls show progress bars.

    Example:
        >>> tc.set_progress_bars(False)
        >>> list(tc.record(model, "On Monday", layers=-1))
        [11]
        >>> tc.set_progress_bars(True)
    """
    if not isinstance(enabled, bool):
        raise InvalidTypeError(f"`enabled` must be True or False; got {enabled!r:.60}.")
    if enabled:
        _tqdm_overrides.clear()
    else:
        _tqdm_overrides["disable"] = True


def create_progress_bar(
    description: str, total: int, unit: str = "run", *, iterable: Iterable | None = None
) -> tqdm:
    """Return a transient progress bar that respects `set_progress_bars`."""
    return tqdm(
        iterable,
        total=total,
        desc=description,
        unit=unit,
        delay=2,
        mininterval=0.5,
        leave=False,
        **_tqdm_overrides,
    )
