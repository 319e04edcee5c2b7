"""Train a small model that groks modular arithmetic."""

from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy

from tl_cyclic.errors import InvalidValueError
from tl_cyclic.models import Model, Weights, toy_model
from tl_cyclic.progress import create_progress_bar
from tl_cyclic.tasks import Task, modular_addition

from .grid import OperandGrid

STEPS = 4000
MAX_STEPS = 1_000_000
_DEFAULT_MODULUS = 47
_TRAIN_FRACTION = 0.4
_CHECKPOINT_INTERVAL_COUNT = 40
_MODEL_CONFIG = {
    "n_layers": 1,
    "d_model": 64,
    "d_head": 16,
    "d_mlp": 256,
    "act_fn": "relu",
    "normalization_type": None,
    "initializer_range": 0.1,
}


class TrainedToy(NamedTuple):
    """The result of `train_toy`.

    Attributes:
        model: The model after the last step.
        task: Every operand pair.
        train: The training pairs.
        checkpoints: The state dicts at evenly spaced steps, keyed by step.
    """

    model: Model
    task: Task
    train: Task
    checkpoints: dict[int, Weights]


@torch.inference_mode(False)
@torch.enable_grad()
def train_toy(task: Task | None = None, *, steps: int = STEPS, seed: int = 0) -> TrainedToy:
    """Train a one-layer transformer on 40% of a task's pairs, by full-batch AdamW on the CPU.

    With the defaults it first memorizes its training pairs and then generalizes, in about a minute.

    Args:
        task: A task from `tasks.modular_arithmetic`. The default is addition modulo 47.
        steps: The number of optimizer steps. A few hundred give a model that has only memorized.
        seed: The seed of the initial weights and of the split.

    Example:
        >>> toy = tc.studies.train_toy(tc.tasks.modular_addition(7), steps=2)
        >>> len(toy.train), list(toy.checkpoints)
        (19, [0, 1, 2])

    References:
        Nanda et al. 2023, Progress measures for grokking (arXiv 2301.05217).
    """
    if not 0 <= steps <= MAX_STEPS:
        raise InvalidValueError(f"`steps` must be from 0 to {MAX_STEPS:,}; got {steps:,}.")
    task = modular_addition(_DEFAULT_MODULUS) if task is None else task
    label_ids = OperandGrid(task).label_ids
    train = task.split(1 - _TRAIN_FRACTION, seed=seed)[0]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        tokens = torch.tensor(train.prompts)
        answers = torch.tensor(train.table["answer"].tolist())
        sizes = {
            "n_ctx": tokens.shape[1],
            "d_vocab": max(map(max, task.prompts)) + 1,
            "d_vocab_out": max(label_ids) + 1,
        }
        model = toy_model(_MODEL_CONFIG | sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=1.25, betas=(0.9, 0.98))
    checkpoint_steps = {
        round(steps * index / _CHECKPOINT_INTERVAL_COUNT)
        for index in range(_CHECKPOINT_INTERVAL_COUNT + 1)
    }
    checkpoints: dict[int, Weights] = {}
    with create_progress_bar("Training", steps, "step") as progress:
        for step in range(steps + 1):
            if step in checkpoint_steps:
                checkpoints[step] = {
                    name: tensor.clone() for name, tensor in model.state_dict().items()
                }
            if step < steps:
                # In float32 a memorized pair's loss rounds to zero, which causes loss spikes.
                cross_entropy(model(tokens)[:, -1].double(), answers).backward()
                optimizer.step()
                optimizer.zero_grad()
                progress.update()
    return TrainedToy(model, task, train, checkpoints)
