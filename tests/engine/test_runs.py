"""The cost, side effects and input validation of `record` and `intervene`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

import tl_cyclic as tc
from tests.model_factories import (
    CONTEXT_LENGTH,
    N_LAYERS,
    SPECIAL_TOKEN_ID,
    WIDTH,
    assert_close,
    build_tiny_model,
    compute_reference_activation,
    compute_reference_log_probs,
    is_bridge,
    parametrize_models,
)
from tests.synthetic_data import make_fourier_data
from tl_cyclic.engine import Job, parity_check, scheduler
from tl_cyclic.engine.budget import TokenBudget
from tl_cyclic.engine.prefix_tree_runner import PrefixTreeRunner
from tl_cyclic.models import introspection

PROMPTS = [f"1+2=3\n{left}+{right}=" for left in (4, 56) for right in (7, 8, 90)]
parametrize_runners = parametrize_models("llama", "bloom")


def negate(rows):
    return -rows


@pytest.fixture
def count_input_tokens(monkeypatch):
    """Return a function that logs a module's input token counts, with prefix caching enabled."""
    monkeypatch.setattr(
        introspection, "TRUSTED_MODULE_PACKAGES", introspection.TRUSTED_MODULE_PACKAGES | {"tests"}
    )
    monkeypatch.setattr(parity_check, "check_logit_parity", lambda *_: True)

    def attach_counter(module):
        sizes = []
        forward = module.forward

        def count_and_forward(hidden, *args, **kwargs):
            sizes.append(hidden.shape[:-1].numel())
            return forward(hidden, *args, **kwargs)

        monkeypatch.setitem(vars(module), "forward", count_and_forward)
        return sizes

    return attach_counter


def count_prefixes(model, prompts):
    rows = [tuple(model.to_tokens(prompt)[0].tolist()) for prompt in prompts]
    return len({row[: index + 1] for row in rows for index in range(len(row))})


def test_record_runs_each_prefix_once_and_stops_after_the_last_layer(model, count_input_tokens):
    mlp = model.blocks[1].mlp
    inside_mlp = mlp.out if is_bridge(model) else mlp.hook_post
    below, last_mlp, above = map(count_input_tokens, [model.blocks[0], inside_mlp, model.blocks[2]])
    tc.record(model, PROMPTS * 2, [1])
    assert (below, last_mlp, above) == ([count_prefixes(model, PROMPTS)], [len(PROMPTS)], [])


def test_intervene_reruns_only_edited_tokens_above_the_edited_layer(model, count_input_tokens):
    edited_block, above, unembed = map(
        count_input_tokens, [model.blocks[1], model.blocks[2], model.unembed]
    )
    tc.intervene(model, PROMPTS, [negate] * 5, layer=1)
    clean_count = count_prefixes(model, PROMPTS)
    edited_count = 5 * len(PROMPTS)
    assert (edited_block, above, unembed) == (
        [clean_count],
        [clean_count, edited_count],
        [edited_count],
    )


@parametrize_runners
def test_intervene_bounds_the_batch_size_for_many_prompts(model, count_input_tokens):
    prompts = tc.tasks.addition().sample(3000).prompts
    sizes = count_input_tokens(model.blocks[2])
    tc.intervene(model, prompts, [negate] * 2, layer=1, tokens=[5])
    assert max(sizes) <= 2100
    job = Job.from_prompts(model, prompts * 3)
    chunks = scheduler.schedule_batches(job, TokenBudget.from_job(job))
    assert max(len(chunk) for _, chunk in chunks) <= 2048


def test_prefix_tree_runner_resumes_repeatedly_with_gradients(model):
    vector = torch.zeros(WIDTH, requires_grad=True)
    job = Job.from_prompts(model, PROMPTS).with_interventions(
        [tc.Intervention(lambda rows: rows + vector, 1, position=-2)]
    )
    runner = PrefixTreeRunner(job, range(len(PROMPTS)), TokenBudget.from_job(job))
    edits = [(lambda rows: rows + vector, 1, "resid_post", -2)]
    loss = sum(compute_reference_log_probs(model, prompt, edits)[0, 7] for prompt in PROMPTS)
    (expected,) = torch.autograd.grad(loss, vector)
    for _ in range(2):
        loss = sum(output.log_probs[:, 7].sum() for output in runner.run_interventions(job))
        assert_close(torch.autograd.grad(loss, vector)[0], expected)


@pytest.mark.parametrize("hook_api", ["transformer_lens", "torch"])
def test_record_and_intervene_apply_and_keep_third_party_hooks(model, hook_api):
    model = build_tiny_model(model.family)
    unhooked = tc.record(model, PROMPTS, [2])[2]

    def shift_last_token(activation, hook=None):
        activation[:, -1] += 5
        return activation

    if hook_api == "torch":
        model.blocks[1].register_forward_hook(lambda module, args, output: shift_last_token(output))
    else:
        model.add_hook("blocks.1.hook_resid_post", shift_last_token)
    recorded = tc.record(model, PROMPTS, [2])[2]
    edited = tc.intervene(model, PROMPTS, [negate], layer=2)[0]
    assert (recorded - unhooked).norm(dim=1).min() > 1
    assert_close(
        recorded, torch.stack([compute_reference_activation(model, text, 2) for text in PROMPTS])
    )
    edits = [(negate, 2, "resid_post", -1)]
    assert_close(
        edited, torch.cat([compute_reference_log_probs(model, text, edits) for text in PROMPTS])
    )


@parametrize_models("gpt2", "llama", "bloom")
@pytest.mark.parametrize("has_user_hook", [False, True])
def test_intervene_disables_dropout_and_restores_the_model_after_an_interrupt(model, has_user_hook):
    dropout = {"hidden_dropout": 0.5, "resid_pdrop": 0.5} if is_bridge(model) else {}
    model = build_tiny_model(model.family, **dropout)
    expected = tc.intervene(model, PROMPTS, [negate], layer=1)
    model.train()
    model.blocks[0].eval().requires_grad_(False)
    model.tokenizer.padding_side = "left"
    if has_user_hook:
        model.add_hook("blocks.1.hook_resid_post", lambda activation, hook: None)

    def get_model_state():
        modules = (model.original_model if is_bridge(model) else model).modules()
        return (
            [
                (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
                for module in modules
            ],
            [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
            (model.tokenizer.padding_side, model.tokenizer("a"), model.cfg.default_prepend_bos),
        )

    def interrupt(rows):
        raise KeyboardInterrupt

    before = get_model_state()
    assert_close(tc.intervene(model, PROMPTS, [negate], layer=1), expected, 1e-5)
    with pytest.raises(KeyboardInterrupt):
        tc.intervene(model, PROMPTS, [interrupt], layer=1)
    assert get_model_state() == before
    assert torch.is_grad_enabled()


@parametrize_runners
def test_intervene_isolates_in_place_edits(model):
    scores = tc.intervene(model, PROMPTS, [lambda rows: rows.neg_(), None, negate], layer=1)
    assert_close(scores[0], scores[2], 1e-6)
    assert_close(scores[1], tc.intervene(model, PROMPTS, [None])[0], 1e-5)


def test_record_and_intervene_upcast_bfloat16_to_float32(model):
    model = build_tiny_model(model.family).to(torch.bfloat16)
    input_dtypes = []
    recorded = tc.record(model, PROMPTS, 1)[1]
    tc.intervene(model, PROMPTS, lambda rows: input_dtypes.append(rows.dtype) or rows, layer=1)
    assert {recorded.dtype, *input_dtypes} == {torch.float32}
    expected = torch.stack([compute_reference_activation(model, text, 1) for text in PROMPTS])
    assert_close(recorded, expected.float(), 0.05)


@pytest.mark.parametrize("tokenizer_adds_bos", [False, True])
def test_record_prepends_bos_at_most_once(model, tokenizer_adds_bos):
    model = build_tiny_model(model.family)
    model.cfg.tokenizer_prepends_bos = tokenizer_adds_bos
    model.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A" if tokenizer_adds_bos else "$A", special_tokens=[("<s>", SPECIAL_TOKEN_ID)]
    )
    model.tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    chat = model.tokenizer.apply_chat_template([{"content": "ab"}], tokenize=False)
    token_ids = model.tokenizer.convert_tokens_to_ids(["a", "b"])
    with_bos, without_bos = tc.record(model, [[SPECIAL_TOKEN_ID, *token_ids], token_ids], 1)[1]
    assert not torch.allclose(with_bos, without_bos, atol=0.01)
    assert_close(tc.record(model, ["ab", chat], 1)[1], torch.stack([with_bos, with_bos]))
    assert_close(tc.record(model, "ab", 1, prepend_bos=False)[1][0], without_bos)
    model.cfg.default_prepend_bos = False
    assert_close(tc.record(model, "ab", 1)[1][0], without_bos)
    assert_close(tc.record(model, "ab", 1, prepend_bos=True)[1][0], with_bos)


def build_narrow_edit():
    return tc.FourierEdit(tc.FourierProbe().fit(*make_fourier_data(width=12)[:2]), to=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tc.record(model, []), "no prompts"),
        (lambda model: tc.intervene(model, [], [None]), "no prompts"),
        (
            lambda model: tc.record(model, PROMPTS, [N_LAYERS]),
            "no layer 4: the model has layers 0 to 3",
        ),
        (lambda model: tc.intervene(model, PROMPTS, [negate], layer=-5), "no layer -5"),
        (lambda model: tc.record(model, PROMPTS, []), "no layers"),
        (lambda model: tc.record(model, PROMPTS, site="resid"), "site is a FeatureSpace or one of"),
        (lambda model: tc.record(model, ["abc", "a"], position=2), "no position 2 in prompt 1"),
        (
            lambda model: tc.record(model, ["a", "x" * CONTEXT_LENGTH]),
            "Prompt 1 is 161 tokens long, past",
        ),
        (lambda model: tc.record(model, ["x" * 10**7]), "characters long, past"),
        (
            lambda model: tc.intervene(model, "x" * 158, None, answers=["abc"]),
            "with its answer, past",
        ),
        (lambda model: tc.record(model, [[1, 10**6]]), "outside the vocabulary"),
        (lambda model: tc.record(model, ["a", None]), "all texts.*prompt 1 is None"),
        (lambda model: tc.record(model, torch.ones(2, 3)), "tensor of ids"),
        (lambda model: tc.record(torch.nn.Linear(1, 1), PROMPTS), "TransformerLens model"),
        (lambda model: tc.intervene(model, PROMPTS, []), "no edits"),
        (lambda model: tc.intervene(model, PROMPTS, [negate]), "Pass `layer`"),
        (
            lambda model: tc.intervene(model, PROMPTS, build_narrow_edit(), layer=1),
            r"width 12.*width 32",
        ),
        (
            lambda model: tc.intervene(model, PROMPTS, lambda rows: rows[0], layer=1),
            "shaped like its input",
        ),
        (lambda model: tc.intervene(model, PROMPTS, lambda rows: rows * np.nan, layer=1), "NaN"),
        (lambda model: tc.intervene(model, PROMPTS, None, tokens=["a"]), "vocabulary ids"),
        (lambda model: tc.intervene(model, PROMPTS, None, answers=["a", "a"]), "same tokens"),
        (lambda model: tc.intervene(model, PROMPTS * 2000, [None] * 1000), "GiB"),
    ],
)
def test_record_and_intervene_reject_invalid_input(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_record_reports_the_layer_of_nan_activations(model):
    model = build_tiny_model(model.family)
    with torch.no_grad():
        model.blocks[2].mlp.W_out[0, 0] = torch.nan
    with pytest.raises(ValueError, match="layer 2 hold NaN"):
        tc.record(model, PROMPTS)


@parametrize_runners
def test_intervene_applies_or_rejects_a_callable_with_per_prompt_rows(model):
    prompts = ["cc", "aa", "bb"]
    activations = tc.record(model, prompts, 1)[1]
    assert_close(*tc.intervene(model, prompts, [None, lambda rows: activations], layer=1), 1e-5)
    with pytest.raises(ValueError, match="must be a PromptEdit"):
        tc.intervene(
            model, prompts * 2000, lambda rows: activations.repeat(2000, 1), layer=1, tokens=0
        )


def test_intervene_treats_an_iterable_module_as_one_edit(model):
    module = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    expected = tc.intervene(model, PROMPTS, lambda rows: rows.relu().tanh(), layer=1)
    assert_close(tc.intervene(model, PROMPTS, module, layer=1), expected, 1e-6)


def test_record_is_thread_safe(model):
    batches = [[f"{left}+{right}=" for right in range(50)] for left in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompts: tc.record(model, prompts, 3)[3], batches))
    for prompts, result in zip(batches, results, strict=True):
        assert_close(result, tc.record(model, prompts, 3)[3])


@parametrize_runners
def test_intervene_applies_a_callable_at_the_requested_position(model):
    actual = tc.intervene(model, PROMPTS, negate, layer=1, site="mlp_out", position=2)[0]
    edits = [(negate, 1, "mlp_out", 2)]
    assert_close(
        actual, torch.cat([compute_reference_log_probs(model, text, edits) for text in PROMPTS])
    )


def test_intervene_rejects_a_layer_that_conflicts_with_an_intervention(model):
    intervention = tc.Intervention(negate, 1)
    with pytest.raises(ValueError, match="its own layer"):
        tc.intervene(model, PROMPTS, [None, intervention], layer=3)
    mixed = tc.intervene(model, PROMPTS, [intervention, negate], layer=3)
    assert_close(mixed[:1], tc.intervene(model, PROMPTS, intervention, layer=1))
