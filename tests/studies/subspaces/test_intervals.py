"""The coverage of the interval of interchange accuracy."""

import numpy as np
import pytest

from tl_cyclic.studies.subspaces import estimate_interchange_accuracy


@pytest.mark.parametrize(("prompt_count", "pair_count"), [(30, 480), (200, 480), (300, 48)])
def test_estimate_interchange_accuracy_covers_when_pairs_share_prompts(prompt_count, pair_count):
    """A pair succeeds only if both prompts do, which is close to the largest variance."""
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        is_correct = rng.random(prompt_count) < 0.9
        bases = rng.integers(prompt_count, size=pair_count)
        sources = (bases + rng.integers(1, prompt_count, pair_count)) % prompt_count
        accuracy = (is_correct[bases] & is_correct[sources]).mean()
        _, low, high = estimate_interchange_accuracy(accuracy, pair_count, prompt_count)
        covered_count += low <= 0.81 <= high
    assert 180 <= covered_count < 200  # 190 are expected, with a standard deviation of 3
