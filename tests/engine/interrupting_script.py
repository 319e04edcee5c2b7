"""Interrupt `record` at 300 random moments, and print how often hooks were left on the model."""

import signal
import sys
from contextlib import suppress

import numpy as np

import tl_cyclic as tc
from tests.model_factories import build_tiny_model

PROMPTS = ["ab", "cdefgi"]


def count_hooks(modules):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)


def count_hook_leaks(model):
    """Return the number of interrupts after which `model` had more hooks than before."""
    modules = list(model.modules())
    tc.record(model, PROMPTS)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    leak_count = 0
    for delay in np.random.default_rng(0).uniform(0.001, 0.02, 300):
        hook_count = count_hooks(modules)
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(30):  # bounded, because an interrupt in a finalizer is dropped
                tc.record(model, PROMPTS)
            signal.setitimer(signal.ITIMER_REAL, 0)
        if count_hooks(modules) > hook_count:
            leak_count += 1
    return leak_count


if __name__ == "__main__":
    print(count_hook_leaks(build_tiny_model(sys.argv[1])))
