"""Models with no tokenizer, for addition modulo a small number."""

from functools import cache

import numpy as np
import torch

import tl_cyclic as tc

MODULUS = 23
KEY_HARMONICS = [7, 3]
CONFIG = {
    "n_layers": 1,
    "d_model": 16,
    "d_head": 8,
    "d_mlp": 64,
    "n_ctx": 3,
    "d_vocab": MODULUS + 1,
    "d_vocab_out": MODULUS,
    "act_fn": "relu",
    "normalization_type": None,
}
TASK = tc.tasks.modular_addition(MODULUS, equals=MODULUS)


def compute_fourier_features(harmonic, numbers):
    angles = 2 * np.pi * harmonic * torch.as_tensor(numbers) / MODULUS
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def build_pizza_weights():
    """Build a state dict that implements the pizza algorithm at `KEY_HARMONICS`.

    For each harmonic, one head averages the operands' points, and 32 neurons double their angle.
    """
    shapes = {
        "embed.W_E": (MODULUS + 1, 16),
        "pos_embed.W_pos": (3, 16),
        "unembed.W_U": (16, MODULUS),
        **{f"blocks.0.attn.W_{letter}": (2, 16, 8) for letter in "QKV"},
        "blocks.0.attn.W_O": (2, 8, 16),
        "blocks.0.mlp.W_in": (16, 64),
        "blocks.0.mlp.W_out": (64, 16),
    }
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    phases = torch.arange(32) * MODULUS / 32
    for head, harmonic in enumerate(KEY_HARMONICS):
        operand_plane, mean_plane, sum_plane = (
            slice(2 * head + offset, 2 * head + offset + 2) for offset in (0, 4, 8)
        )
        neurons = slice(32 * head, 32 * head + 32)
        circle = compute_fourier_features(harmonic, range(MODULUS))
        weights["embed.W_E"][:MODULUS, operand_plane] = circle
        weights["blocks.0.attn.W_V"][head, operand_plane, :2] = torch.eye(2)
        weights["blocks.0.attn.W_O"][head, :2, mean_plane] = torch.eye(2)
        weights["blocks.0.mlp.W_in"][mean_plane, neurons] = compute_fourier_features(1, phases).T
        weights["blocks.0.mlp.W_out"][neurons, sum_plane] = compute_fourier_features(2, phases)
        weights["unembed.W_U"][sum_plane] = (20 - 5 * head) * circle.T
    return weights


def build_pizza_model():
    return tc.lens.toy_model(CONFIG, build_pizza_weights())


@cache
def get_trained_toy():
    """Return a model and its training pairs: 85% of all, since fewer take too long to grok."""
    with torch.random.fork_rng():
        torch.manual_seed(4)  # from which both model classes learn two strong frequencies
        model = tc.lens.toy_model(CONFIG | {"d_model": 48, "d_mlp": 96, "initializer_range": 0.1})
    train = TASK.split(0.15)[0]
    tokens = torch.tensor(train.prompts)
    answers = torch.tensor(train.table["answer"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.98), weight_decay=2)
    # At a constant learning rate the loss spikes, so the accuracy would depend on the last step.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (800 - step) / 320))
    for _ in range(800):
        torch.nn.functional.cross_entropy(model(tokens)[:, -1], answers).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model, train
