"""A lower bound on the time of a recording: its prefix tree's FLOPs at the peak FLOP rate."""

from functools import cache
from itertools import pairwise

import torch

from tl_cyclic.models import Model, get_input_device, is_gated
from tl_cyclic.tokenization.tokens import tokenize

from .baselines import get_common_prefix, select_matmul_backend
from .harness import measure_time


@cache
def measure_peak_flop_rate(model: Model) -> float:
    """Return the FLOP/s of large square matrix multiplications, with the faster backend."""
    device = get_input_device(model)
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=model.cfg.dtype, device=device)

    def multiply_twice() -> float:
        outputs = [torch.nn.functional.linear(matrix, matrix) for _ in range(2)]
        return outputs[-1][0, 0].item()

    times = [measure_time(multiply_twice)[0] for _ in range(6)]
    with select_matmul_backend(model):
        times += [measure_time(multiply_twice)[0] for _ in range(6)]
    return 4 * size**3 / min(times)


def count_tree_flops(model: Model, prompts: list[str], layer: int) -> float:
    """Count the FLOPs of recording `layer` on the prefix tree of `prompts`.

    A token attends only to its ancestors, and only the recorded tokens need the last MLP.
    """
    sequences = sorted(set(tokenize(model, prompts, None)))
    # Each sequence adds a node for each of its prefixes that the previous sequence lacks.
    prefix_lengths = [
        range(len(get_common_prefix(pair)) + 1, len(pair[1]) + 1)
        for pair in pairwise([(), *sequences])
    ]
    node_count = sum(map(len, prefix_lengths))
    cfg = model.cfg
    kv_head_count = cfg.n_key_value_heads or cfg.n_heads
    projection_weights = 2 * cfg.d_model * cfg.d_head * (cfg.n_heads + kv_head_count)
    mlp_weights = cfg.d_model * cfg.d_mlp * (3 if is_gated(model, layer) else 2)
    score_macs = 2 * cfg.n_heads * cfg.d_head * sum(map(sum, prefix_lengths))
    attention_macs = (layer + 1) * (projection_weights * node_count + score_macs)
    mlp_macs = mlp_weights * (layer * node_count + len(sequences))
    return 2 * (attention_macs + mlp_macs)
