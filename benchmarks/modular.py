"""Benchmark `modular_study` on a mod-113 model against a cache and dense Fourier matrices."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import RidgeCV
from torch import Tensor

import tl_cyclic as tc
from tl_cyclic.models import Model

from .harness import BenchmarkResult, compare_speed
from .workloads import BenchmarkConfig

P = 113  # the modulus
KEY_FREQUENCIES = [14, 35, 41, 42, 52]
D_MLP = 512
SIZES = {"n_layers": 1, "d_model": 128, "d_head": 32, "d_mlp": D_MLP, "n_ctx": 3, "d_vocab": P + 1}
METRICS = ["train_loss", "test_loss", "restricted_loss", "excluded_loss", "distance_irrelevance"]
_NEURON_HOOK = "blocks.0.mlp.hook_post"
_RESID_HOOK = "blocks.0.hook_resid_post"


def compute_fourier_features(
    frequencies: Tensor | list[int], values: Tensor
) -> Float[Tensor, "value 2*frequency"]:
    """Return the cosine and sine of `values` at each frequency, modulo `P`."""
    angles = 2 * torch.pi * torch.outer(values, torch.as_tensor(frequencies)).double() / P
    return torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)


@torch.no_grad()
def build_analytic_model() -> Model:
    """Construct weights with the published shape and frequencies. Training would take an hour."""
    torch.manual_seed(0)
    model = tc.lens.toy_model(
        SIZES | {"d_vocab_out": P, "act_fn": "relu", "normalization_type": None}
    )
    for weight in model.parameters():
        weight.normal_(std=1e-3)
    block = model.blocks[0]
    features = compute_fourier_features(KEY_FREQUENCIES, torch.arange(P)).float()
    model.W_E[:P, :10] = features
    model.W_U[20:30] = 10 * features.T
    block.attn.W_V[0, :10, :10] = torch.eye(10)
    block.attn.W_O[0, :10, 10:20] = torch.eye(10)
    phases = torch.arange(100) * P / 100
    input_weights = compute_fourier_features([1], phases).T
    output_weights = compute_fourier_features([2], phases) / 10
    for index in range(len(KEY_FREQUENCIES)):
        neurons = slice(100 * index, 100 * index + 100)
        block.mlp.W_in[10 + 2 * index : 12 + 2 * index, neurons] = input_weights
        block.mlp.W_out[neurons, 20 + 2 * index : 22 + 2 * index] = output_weights
    return model


def benchmark_modular_study(config: BenchmarkConfig) -> Iterator[BenchmarkResult]:
    """Time the progress metrics of each checkpoint, and the steering of the final model."""
    model = build_analytic_model()
    task = tc.tasks.modular_addition(P, equals=P)
    train = task.split(0.7)[0]
    checkpoint = {name: weight.clone() for name, weight in model.state_dict().items()}
    tokens = torch.tensor(task.prompts)
    answers = torch.tensor(task.table["answer"].tolist())
    is_train = torch.tensor(task.table["prompt"].isin(train.prompts).tolist())
    all_features = compute_fourier_features(torch.arange(1, 57), torch.arange(P))
    basis = torch.hstack([torch.ones(P, 1), all_features]).float()
    basis = basis / basis.norm(dim=0)
    key_basis = compute_fourier_features(KEY_FREQUENCIES, answers)
    key_basis /= key_basis.norm(dim=0)
    distance_order = ((tokens[:, 0] - tokens[:, 1]) % P).argsort()

    def compute_power(activations: Tensor) -> Tensor:
        grid = (activations - activations.mean(0)).view(P, -1)
        return (basis.T @ (basis.T @ grid).view(P, P, -1)).square()

    def compute_loss(logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return torch.nn.functional.cross_entropy(logits[rows].double(), answers[rows])

    @torch.no_grad()
    def compute_metrics() -> list[float]:
        """Return `METRICS`, and the fraction of neurons that are tuned to one frequency."""
        model.load_state_dict(checkpoint)
        logits, cache = model.run_with_cache(tokens, names_filter=_NEURON_HOOK)
        logits = logits[:, -1]
        power = compute_power(cache[_NEURON_HOOK][:, -1])
        terms = torch.tensor([[0, 2 * k - 1, 2 * k] for k in range(1, 57)])
        frequency_power = power[terms[:, :, None], terms[:, None]].sum((1, 2))
        top_fractions = frequency_power.amax(0) / power.sum((0, 1))
        compute_power(logits).sum(2)  # the study needs this to select the key frequencies
        key_logits = key_basis @ (key_basis.T @ logits.double())
        answer_logits = logits[range(P * P), answers]
        std_by_distance = answer_logits[distance_order].view(P, P).std(1, correction=0)
        metrics = [
            compute_loss(logits, is_train),
            compute_loss(logits, ~is_train),
            compute_loss(key_logits + logits.mean(0)),
            compute_loss(logits - key_logits, is_train),
            std_by_distance.mean() / answer_logits.std(correction=0),
            (top_fractions > 0.85).sum() / D_MLP,
        ]
        return [float(metric) for metric in metrics]

    @torch.no_grad()
    def steer_with_hooks() -> None:
        """Fit a probe, then run one forward pass for each target and one for its placebo."""
        _, cache = model.run_with_cache(tokens[::13], names_filter=_RESID_HOOK)
        activations = cache[_RESID_HOOK][:, -1]
        features = compute_fourier_features(KEY_FREQUENCIES, answers[::13]).float()
        targets = compute_fourier_features(KEY_FREQUENCIES, torch.arange(P)).float()
        probe = RidgeCV().fit(activations, features)
        patterns = torch.linalg.lstsq(features, activations).solution

        def apply_edit(target: Tensor, is_placebo: bool, resid: Tensor, hook: object) -> None:
            delta = (target - torch.tensor(probe.predict(resid[:, -1])).float()) @ patterns
            resid[:, -1] += torch.randn_like(delta) * delta.std() if is_placebo else delta

        for target, is_placebo in product(targets, (False, True)):
            hooks = [(_RESID_HOOK, partial(apply_edit, target, is_placebo))]
            model.run_with_hooks(tokens[1::913], fwd_hooks=hooks)[:, -1].softmax(dim=1)

    def run_study(checkpoint_count: int) -> np.ndarray:
        checkpoints = [checkpoint] * checkpoint_count
        table = tc.studies.modular_study(model, task, train=train, checkpoints=checkpoints).progress
        return np.c_[table[METRICS], table["tuned_neurons"] / D_MLP]

    def run_baseline(checkpoint_count: int) -> list[list[float]]:
        steer_with_hooks()
        compute_metrics()  # the final model
        return [compute_metrics() for _ in range(checkpoint_count)]

    for checkpoint_count in config.select([10], [1, 40], check=[2]):
        noun = "checkpoint" if checkpoint_count == 1 else "checkpoints"
        yield from compare_speed(
            f"modular_study, a mod-113 model and {checkpoint_count} {noun}",
            partial(run_study, checkpoint_count),
            {"run_with_cache and dense matrices": partial(run_baseline, checkpoint_count)},
            repeats=config.repeats,
            tolerance=1e-3,
        )
