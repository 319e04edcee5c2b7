"""The process-wide switch for progress bars."""

import pytest

from tl_cyclic.errors import InvalidTypeError
from tl_cyclic.progress import create_progress_bar, set_progress_bars


@pytest.mark.parametrize("enabled", [False, True])
def test_set_progress_bars_governs_new_bars(enabled, request):
    request.addfinalizer(lambda: set_progress_bars(True))
    set_progress_bars(not enabled)
    set_progress_bars(enabled)
    with create_progress_bar("Running", 1) as bar:
        assert bar.disable is not enabled


def test_set_progress_bars_rejects_a_string():
    with pytest.raises(InvalidTypeError, match="`enabled` must be True or False"):
        set_progress_bars("off")
