"""`Recorder` and `edit_hooks` in the user's forward and `generate` calls."""

import pytest
import torch

import tl_cyclic as tc
from tests.engine.test_equality import build_intervention
from tests.model_factories import (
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

pytestmark = parametrize_models("gpt2", "llama")
PROMPTS = ["ab", "cdefgi"]  # 3 and 7 tokens, with BOS
OFFSET = 8 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(1))
PROBE = tc.FourierProbe().fit(*make_fourier_data(width=WIDTH)[:2])


def add_offset(rows):
    return rows + OFFSET


def negate(rows):
    return -rows


def pad_prompts(model, side):
    """Return the tokens and attention mask of `PROMPTS`, padded on `side`."""
    tokens = torch.full((2, 7), SPECIAL_TOKEN_ID)
    mask = torch.zeros(2, 7, dtype=torch.long)
    for row, prompt in enumerate(PROMPTS):
        token_ids = model.to_tokens(prompt)[0]
        columns = slice(len(token_ids)) if side == "right" else slice(-len(token_ids), None)
        tokens[row, columns] = token_ids
        mask[row, columns] = 1
    return tokens, mask


def build_final_state_hook(final_states):
    """Return a hook that appends the last token's final residual to `final_states`."""
    return "blocks.3.hook_resid_post", lambda activation, hook: final_states.append(
        activation[:, -1]
    )


def generate_tokens(model, prompt, hooks, token_count=3, **options):
    """Return the greedy tokens, and the final residual that predicted each one."""
    tokens = prompt if isinstance(prompt, list) else model.to_tokens(prompt)
    final_states = []
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, **options}
    with model.hooks(fwd_hooks=[*hooks, build_final_state_hook(final_states)]):
        output = model.generate(tokens, max_new_tokens=token_count, return_type="tokens", **options)
    return output[:, -token_count:], torch.stack(final_states, dim=1)


@torch.no_grad()
def generate_reference(model, prompt, positions, token_count=3):
    """Decode greedily with no KV cache, adding `OFFSET` at the `positions` that exist so far."""
    tokens = model.to_tokens(prompt)
    final_states = []

    def hook(activation, hook):
        columns = [position for position in positions if position < activation.shape[1]]
        activation[:, columns] += OFFSET
        return activation

    for _ in range(token_count):
        hooks = [("blocks.1.hook_resid_post", hook), build_final_state_hook(final_states)]
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens[:, -token_count:], torch.stack(final_states, dim=1)


def assert_same_generation(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1], expected[1])


@pytest.mark.parametrize("position", [-1, 1, [-2, 4]], ids=str)
@pytest.mark.parametrize(
    "input_format", ["texts", "tokens", "left texts", "left mask", "right mask"]
)
def test_edit_hooks_and_recorder_match_single_prompts_in_a_padded_batch(
    model, input_format, position, monkeypatch
):
    side = "left" if "left" in input_format else "right"
    tokens, mask = pad_prompts(model, side)
    if input_format == "left texts":
        monkeypatch.setattr(model.tokenizer, "padding_side", "left")
    options = {"attention_mask": mask} if "mask" in input_format else {}
    recorder = tc.Recorder(model, [1, 3], position=position)
    hooks = tc.edit_hooks(model, tc.FourierEdit(PROBE, to=[3, 8]), layer=1, position=position)
    logits = model.run_with_hooks(
        PROMPTS if "texts" in input_format else tokens,
        fwd_hooks=[*hooks, *recorder.hooks],
        **options,
    )
    positions = position if isinstance(position, list) else [position, position]
    for row, target in enumerate([3, 8]):
        edit = tc.FourierEdit(PROBE, to=target)
        edits = [(edit, 1, "resid_post", positions[row])]
        expected = compute_reference_log_probs(model, PROMPTS[row], edits)[0]
        assert_close(logits[row, mask[row].nonzero().max()].log_softmax(-1), expected, 1e-5)
        clean = compute_reference_activation(model, PROMPTS[row], 1, position=positions[row])
        assert_close(recorder.activations[1][row], edit(clean[None])[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_edit_hooks_and_recorder_skip_padding_at_all_positions(model, side):
    tokens, mask = pad_prompts(model, side)
    recorder = tc.Recorder(model, 2, site="neurons", position="all")
    hooks = tc.edit_hooks(model, add_offset, layer=1, position="all")
    model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=[*hooks, *recorder.hooks])
    with model.hooks(
        fwd_hooks=[("blocks.1.hook_resid_post", lambda activation, hook: add_offset(activation))]
    ):
        short, long = (
            compute_reference_activation(model, prompt, 2, "neurons", slice(None))
            for prompt in PROMPTS
        )
    assert_close(recorder.activations[2][0, :3], short)
    assert recorder.activations[2][0, 3:].isnan().all()
    assert_close(recorder.activations[2][1], long)


def test_edit_hooks_compose_in_run_with_cache_and_propagate_gradients(model):
    vector = OFFSET.clone().requires_grad_()
    edits = [
        (lambda rows: rows + vector, 0, "resid_pre", 1),
        (negate, 1, "neurons", -1),
        (negate, 2, "mlp_out", -1),
    ]
    with model.hooks(fwd_hooks=tc.edit_hooks(model, build_intervention(edits))):
        logits, _ = model.run_with_cache(PROMPTS)
    actual = logits[0, 2].log_softmax(-1)
    expected = compute_reference_log_probs(model, PROMPTS[0], edits)[0]
    assert_close(actual, expected, 1e-5)
    assert_close(
        *(torch.autograd.grad(log_probs[7], vector)[0] for log_probs in (actual, expected))
    )


@pytest.mark.parametrize("use_cache", [True, False], ids=["cache", "no cache"])
@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({}, [6]),
        ({"position": 2}, [2]),
        ({"generated": True}, [6, 7, 8, 9, 10]),
        ({"position": "all"}, range(11)),
    ],
    ids=["last", "2", "generated", "all"],
)
def test_edit_hooks_steer_the_requested_positions_in_generate(model, use_cache, options, positions):
    hooks = tc.edit_hooks(model, add_offset, layer=1, **options)
    for token_count in (5, 3, 1):  # the same hooks each time
        actual = generate_tokens(model, PROMPTS[1], hooks, token_count, use_past_kv_cache=use_cache)
        assert_same_generation(
            actual, generate_reference(model, PROMPTS[1], positions, token_count)
        )
        assert not torch.allclose(
            actual[1], generate_reference(model, PROMPTS[1], [], token_count)[1], atol=0.01
        )


@pytest.mark.parametrize("use_cache", [True, False], ids=["cache", "no cache"])
@pytest.mark.parametrize("position", [-1, 1])
def test_edit_hooks_match_single_prompts_in_ragged_generation(model, use_cache, position):
    hooks = tc.edit_hooks(model, add_offset, layer=1, position=position)
    references = [
        generate_reference(model, prompt, [position % (len(prompt) + 1)]) for prompt in PROMPTS
    ]
    actual = generate_tokens(model, PROMPTS, hooks, use_past_kv_cache=use_cache)
    assert_same_generation(actual, [torch.cat(part) for part in zip(*references, strict=True)])


@pytest.mark.parametrize("use_cache", [True, False], ids=["cache", "no cache"])
def test_recorder_keeps_generated_tokens_only_on_request(model, use_cache):
    prompt_recorder = tc.Recorder(model, 2)
    full_recorder = tc.Recorder(model, 2, generated=True)
    new_tokens, _ = generate_tokens(
        model, "ab", [*prompt_recorder.hooks, *full_recorder.hooks], use_past_kv_cache=use_cache
    )
    token_ids = [*model.to_tokens("ab")[0].tolist(), *new_tokens[0, :-1].tolist()]
    expected = tc.record(model, [token_ids], 2, position="all")[2][:, 2:]
    assert_close(full_recorder.activations[2], expected)
    assert_close(prompt_recorder.activations[2], expected[:, 0])


def test_edit_hooks_distinguish_a_longer_prompt_from_a_decoding_step(model):
    recorder = tc.Recorder(model, 1)
    with model.hooks(fwd_hooks=[*tc.edit_hooks(model, add_offset, layer=1), *recorder.hooks]):
        recordings = []
        for prompt in ("The quick", "The quick!", "The quick brown"):
            model(prompt)
            recordings.append((prompt, recorder.activations[1]))
    for prompt, activations in recordings:
        assert_close(activations, add_offset(compute_reference_activation(model, prompt, 1))[None])


def test_recorder_counts_a_cached_prefix_in_positions(model):
    if not is_bridge(model):
        pytest.skip("HookedTransformer always pairs its cache with a mask")
    tokens = model.to_tokens(PROMPTS[1])
    recorder = tc.Recorder(model, 1, position=5)
    cache = model.original_model(tokens[:, :4], use_cache=True).past_key_values
    model.run_with_hooks(tokens[:, 4:], past_key_values=cache, fwd_hooks=recorder.hooks)
    assert_close(
        recorder.activations[1][0], compute_reference_activation(model, PROMPTS[1], 1, position=5)
    )


def test_recorder_accepts_a_final_eos_in_text_and_rejects_ambiguous_padding(model):
    texts = ["ab<s>", "cdefg<s>"]
    recorder = tc.Recorder(model, 1)
    expected = torch.stack([compute_reference_activation(model, text, 1) for text in texts])
    model.run_with_hooks(texts, fwd_hooks=recorder.hooks)
    assert_close(recorder.activations[1], expected)
    with pytest.raises(ValueError, match=r"Cannot tell where each prompt ends.*positions"):
        model.run_with_hooks(model.to_tokens(texts), fwd_hooks=recorder.hooks)
    explicit = tc.Recorder(model, 1, position=[3, 6])
    model.run_with_hooks(model.to_tokens(texts), fwd_hooks=explicit.hooks)
    assert_close(explicit.activations[1], expected)


def test_edit_hooks_resolve_prompts_and_answers_inside_intervene(model):
    prompts = ["zz", "cdefgi", "ab", "zz"]
    answers = ["12", "345"]
    edit = tc.Intervention(tc.FourierEdit(PROBE, to=[1, 2, 3, 4]), 1, position=[-1, 2, -1, 1])
    with model.hooks(fwd_hooks=tc.edit_hooks(model, edit)):
        actual = tc.intervene(model, prompts, None, answers=answers)
    assert_close(actual, tc.intervene(model, prompts, edit, answers=answers), 1e-5)


@pytest.mark.parametrize("processed", [False, True])
def test_edit_hooks_apply_once_with_add_hook(model, processed):
    model = build_tiny_model(model.family)
    if processed and is_bridge(model):
        model.enable_compatibility_mode(disable_warnings=True)
    expected = compute_reference_log_probs(model, "ab", [(add_offset, 1, "resid_post", -1)])
    for name, function in tc.edit_hooks(model, add_offset, layer=1):
        model.add_hook(name, function)
    assert_close(model("ab")[:, -1].log_softmax(-1), expected, 1e-5)


def test_edit_hooks_steer_a_bfloat16_model(model):
    model = build_tiny_model(model.family).to(torch.bfloat16)
    task = tc.tasks.addition(range(12))
    probe = tc.FourierProbe(alphas=[1e-3]).fit(tc.record(model, task, 1)[1], task.table["total"])
    recorder = tc.Recorder(model, 1)
    hooks = tc.edit_hooks(model, tc.FourierEdit(probe, to=7, strength=2), layer=1)
    logits = model.run_with_hooks(task.prompts[:9], fwd_hooks=[*hooks, *recorder.hooks])
    assert logits.dtype == torch.bfloat16
    assert probe.predict(recorder.activations[1]).tolist() == [7] * 9


def test_edit_hooks_and_recorder_reject_invalid_input(model):
    def run_model(hooks):
        model.run_with_hooks(PROMPTS, fwd_hooks=hooks)

    for invalid_call, message in [
        (lambda: tc.Recorder(model, 1, site="resid_psot"), "site is a FeatureSpace or one of"),
        (
            lambda: tc.edit_hooks(model, add_offset, 1, site="mlp"),
            "site is a FeatureSpace or one of",
        ),
        (lambda: tc.edit_hooks(model, add_offset, 9), "no layer 9"),
        (lambda: tc.edit_hooks(model, add_offset), "Pass `layer`"),
        (lambda: tc.edit_hooks(model, add_offset, 1, position="start"), "Task itself"),
        (lambda: tc.edit_hooks(model, tc.Intervention(add_offset, 1), 2), "its own layer"),
        (lambda: tc.Recorder(model).activations, "Nothing is recorded"),
        (
            lambda: run_model(tc.edit_hooks(model, add_offset, 1, position=5)),
            "no position 5 in prompt 0",
        ),
        (
            lambda: run_model(tc.edit_hooks(model, tc.FourierEdit(PROBE, to=[1] * 3), 1)),
            "2 prompts",
        ),
        (
            lambda: run_model(tc.edit_hooks(build_tiny_model(model.family), add_offset, 1)),
            "made for",
        ),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            invalid_call()


def test_recorder_warns_about_left_padding_without_a_mask(model):
    with pytest.warns(UserWarning, match="padded on the left"):
        model.run_with_hooks(pad_prompts(model, "left")[0], fwd_hooks=tc.Recorder(model, 1).hooks)


def test_recorder_has_no_activations_after_a_bulk_call(model):
    recorder = tc.Recorder(model, 1)
    with model.hooks(fwd_hooks=recorder.hooks):
        tc.record(model, PROMPTS)
    with pytest.raises(RuntimeError, match="skips bulk calls"):
        _ = recorder.activations
