"""Check the training of a toy model."""

import torch
from torch.nn.functional import cross_entropy

import tl_cyclic as tc


def test_train_toy_lowers_training_loss():
    task = tc.tasks.modular_addition(7)
    losses = []
    for steps in (1, 60):
        toy = tc.studies.train_toy(task, steps=steps)
        answers = torch.tensor(toy.train.answer_indices)
        losses.append(cross_entropy(tc.lens.logits(toy.model, toy.train.prompts), answers))
    assert losses[1] < losses[0] / 2
