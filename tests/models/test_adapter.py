"""One adapter and one hook manager for each model, with no state shared between models."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import torch
from torch._dynamo import eval_frame

import tl_cyclic as tc
from tests.model_factories import assert_close, build_tiny_model
from tl_cyclic.models import eval_mode, get_adapter, get_hook_manager, get_tokenizer_lock
from tl_cyclic.models.adapter import GenericAdapter

PROMPTS = ["ab", "abc"]
TIMEOUT = 60  # in seconds; only a failing test waits this long


def test_get_adapter_returns_one_instance_for_a_model_and_its_compiled_wrapper(model):
    assert get_adapter(model) is get_adapter(model) is get_adapter(torch.compile(model))
    assert get_adapter(model) is not get_adapter(build_tiny_model(model.family))


def test_get_adapter_neither_modifies_nor_retains_the_model(model):
    model = build_tiny_model(model.family)
    attributes = set(vars(model))
    adapter = get_adapter(model)
    assert set(vars(model)) == attributes
    tc.intervene(model, PROMPTS, torch.neg, layer=1)
    model_ref = weakref.ref(model)
    del model
    gc.collect()
    assert model_ref() is None
    assert adapter.model is None


def test_get_adapter_falls_back_to_the_generic_adapter():
    module = torch.nn.Linear(1, 1)
    assert isinstance(get_adapter(module), GenericAdapter)
    assert "Linear" in get_adapter(module).get_unsupported_reason()


def test_hook_manager_lets_two_models_with_one_tokenizer_run_concurrently(model):
    other_model = build_tiny_model(model.family)
    other_model.tokenizer = model.tokenizer
    assert get_tokenizer_lock(model.tokenizer) is get_tokenizer_lock(other_model.tokenizer)
    expected = tc.intervene(model, PROMPTS, torch.neg, layer=1)
    started = Event()
    other_finished = Event()

    def negate_after_other(rows):
        started.set()
        assert other_finished.wait(TIMEOUT)
        return -rows

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(tc.intervene, model, PROMPTS, negate_after_other, layer=1)
        assert started.wait(TIMEOUT)
        assert not get_hook_manager(model).lock.acquire(blocking=False)
        tc.intervene(other_model, PROMPTS, torch.neg, layer=1)
        other_finished.set()
        assert_close(future.result(), expected)


def test_eval_mode_restores_the_compiler_stance_when_the_last_model_exits(model):
    other_model = build_tiny_model(model.family)
    first = eval_mode(model)
    first.__enter__()
    with eval_mode(other_model):
        first.__exit__(None, None, None)  # out of order, as with two threads
        assert eval_frame._stance.stance == "force_eager"
    assert eval_frame._stance.stance == "default"


def test_hook_manager_finishes_an_interrupted_cleanup_in_the_enclosing_scope():
    module = torch.nn.Linear(1, 1)
    manager = get_hook_manager(module)
    interrupts = [KeyboardInterrupt()]

    def interrupt_once():
        if interrupts:
            raise interrupts.pop()

    with suppress(KeyboardInterrupt), manager.lock, manager.open_scope(), manager.open_scope():
        manager.add_forward_hook(module, lambda *_: None)
        manager.register_cleanup(interrupt_once)
    assert not interrupts
    assert not module._forward_hooks
