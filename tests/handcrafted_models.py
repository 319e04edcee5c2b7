"""Tiny models with handcrafted weights, and the tasks that they solve.

Each builder takes `template`, a tiny model, and returns a new model of the same family.
"""

import pandas as pd
import torch

import tl_cyclic as tc
from tests.model_factories import WIDTH, build_tiny_model, is_bridge
from tests.synthetic_data import compute_circle_features

DIGITS = tc.Cycle(list("01234"), origin=0)
LETTERS = "abcdefghijklmnopqrst"
NEURONS = [3, 10, 17, 24, 31]  # of layer 1: neuron NEURONS[i] fires on every fifth letter from i
PLANE = torch.linalg.qr(torch.randn(WIDTH - 8, 2, generator=torch.Generator().manual_seed(0))).Q
PLANE = torch.vstack([torch.zeros(8, 2), PLANE])


@torch.no_grad()
def build_zeroed_model(template):
    """Build a model whose weights are zero, except for norm gains of one."""
    model = build_tiny_model(template.family)
    for name, parameter in model.named_parameters():
        is_gain = ("ln" in name or "norm" in name) and not name.endswith(("bias", ".b"))
        parameter.fill_(float(is_gain))
    return model


def get_token_id(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)[0]


def build_letter_task(prefix="", shift=0):
    """Build a task whose answer is the last letter's index modulo 5. `shift` offsets `total`."""
    rows = [
        (f"{prefix}{digit}{letter}", str(index % 5), index % 5 + shift)
        for digit in range(10)
        for index, letter in enumerate(LETTERS)
    ]
    return tc.Task(pd.DataFrame(rows, columns=["prompt", "answer", "total"]), cycle=DIGITS)


def _compute_circle_points():
    return torch.tensor(compute_circle_features(range(5), [5])).float()


@torch.no_grad()
def build_letter_reader(template):
    """Build a model in which `NEURONS` write a letter's value on `PLANE`.

    The unembedding reads only `PLANE`. A distractor, the letter's index divided by 5, has more
    variance and no causal effect.
    """
    model = build_zeroed_model(template)
    directions = _compute_circle_points() @ PLANE.T
    torch.manual_seed(0)
    model.W_E[:, 5] = 1
    for index, letter in enumerate(LETTERS):
        embedding = torch.tensor([0.3, 3 * (-1) ** (index // 5), 3 * (-1) ** (index // 10)])
        model.W_E[get_token_id(model, letter), [index % 5, 6, 7]] = embedding
    for block in model.blocks:
        block.mlp.W_out.copy_(torch.randn_like(block.mlp.W_out))
    mlp = model.blocks[1].mlp
    for value, neuron in enumerate(NEURONS):
        mlp.W_gate[value, neuron] = 10
        mlp.W_in[value, neuron] = 1.5
        mlp.W_out[neuron] = directions[value]
        model.W_U[:, get_token_id(model, str(value))] = 4 * directions[value]
    return model


@torch.no_grad()
def build_digit_router(template):
    """Build a model whose layer 0 routes digits to expert 0 and newlines to expert 1."""
    model = build_zeroed_model(template)
    model.W_E[:, 2] = 1
    model.W_E[[get_token_id(model, digit) for digit in "0123456789"], 0] = 1
    model.W_E[get_token_id(model, "\n"), 1] = 1
    mlp = model.blocks[0].mlp
    router = mlp.gate.weight if is_bridge(model) else mlp.W_gate.weight
    router[[0, 1], [0, 1]] = 2
    router[:2, 2] = -1
    return model


def build_moved_letter_task():
    """Build a task in which a letter encodes `start`, and `start + 1` follows two tokens later."""
    rows = [
        (f"{digit}{letter}+=", str((index + 1) % 5), index % 5, 1, index % 5 + 1, 1)
        for digit in range(10)
        for index, letter in enumerate(LETTERS)
    ]
    columns = ["prompt", "answer", "start", "offset", "total", "start_char"]
    return tc.Task(pd.DataFrame(rows, columns=columns), cycle=DIGITS)


@torch.no_grad()
def build_letter_mover(template):
    """Build a letter reader whose head 1 of layer 2 copies the value, plus one, to later tokens."""
    model = build_letter_reader(template)
    points = _compute_circle_points()
    rotation = torch.linalg.lstsq(points, points.roll(-1, 0)).solution
    attention = model.blocks[2].attn
    value_weights = attention.W_V if is_bridge(model) else attention._W_V
    value_weights[0, :, :2] = PLANE
    attention.W_O[1, :2] = 3 * rotation @ PLANE.T
    return model
