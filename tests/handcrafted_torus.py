"""A tiny model with handcrafted weights that holds two cycles in one vector, and its tasks."""

import torch

import tl_cyclic as tc
from tests.handcrafted_models import build_zeroed_model, get_token_id
from tests.model_factories import is_bridge
from tests.synthetic_data import compute_circle_features

CYCLES = {"lower": tc.Cycle(list("abcde")), "upper": tc.Cycle(list("PQRSTUV"))}
TEMPLATE_COUNT = 3
_EMBEDDING_COLUMNS = slice(0, 4)
_BIAS_COLUMN = 4
_MARKER_COLUMN = 5
_TORUS_COLUMNS = slice(8, 16)
_OUTPUT_COLUMNS = slice(16, 20)
_SLOWEST_ROTARY_COLUMN = 3


def build_torus_tasks(template_count=TEMPLATE_COUNT, questions=None):
    """Build the tasks that ask for each letter of a prompt such as "0aP=?"."""
    templates = [f"{digit}{{lower}}{{upper}}=" for digit in range(template_count)]
    questions = {"lower": "?", "upper": "!"} if questions is None else questions
    tasks = tc.tasks.cross_cycles(CYCLES, templates, questions=questions)
    return {name: task.with_space(False) for name, task in tasks.items()}


def sample_torus_planes(seed=0):
    """Return two random planes that are not orthogonal, as rows `[4, 8]`."""
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)) / 8**0.5


@torch.no_grad()
def build_torus_model(template, *, entanglement=0.0, seed=0):
    """Build a model whose layer 0 writes both cycles on the token "=", and layer 2 reads them.

    With `entanglement`, the answer for "upper" also depends on the plane of "lower".
    """
    model = build_zeroed_model(template)
    generator = torch.Generator().manual_seed(seed)
    model.W_E[:, _BIAS_COLUMN] = 1
    model.W_E[get_token_id(model, "="), _MARKER_COLUMN] = 1
    for digit in "0123456789":
        noise = 0.05 * torch.randn(4, generator=generator)
        model.W_E[get_token_id(model, digit), _EMBEDDING_COLUMNS] = noise
    for index, cycle in enumerate(CYCLES.values()):
        points = torch.zeros(cycle.period, 4)
        circle = compute_circle_features(range(cycle.period), [cycle.period])
        points[:, 2 * index : 2 * index + 2] = torch.tensor(circle)
        for label, point in zip(cycle.labels, points, strict=True):
            model.W_E[get_token_id(model, label), _EMBEDDING_COLUMNS] = point
            model.W_U[_OUTPUT_COLUMNS, get_token_id(model, label)] = 4 * point

    planes = sample_torus_planes(seed)
    writer, reader = (model.blocks[layer].attn for layer in (0, 2))
    prefix = "" if is_bridge(model) else "_"
    getattr(writer, f"{prefix}W_V")[0, _EMBEDDING_COLUMNS, :4] = torch.eye(4)
    writer.W_O[0, :4, _TORUS_COLUMNS] = planes
    reader.W_Q[0, _BIAS_COLUMN, _SLOWEST_ROTARY_COLUMN] = 5
    getattr(reader, f"{prefix}W_K")[0, _MARKER_COLUMN, _SLOWEST_ROTARY_COLUMN] = 5
    getattr(reader, f"{prefix}W_V")[0, _TORUS_COLUMNS, :4] = torch.linalg.pinv(planes)
    mixing = torch.eye(4)
    mixing[:2, 2:] = entanglement * torch.eye(2)
    reader.W_O[0, :4, _OUTPUT_COLUMNS] = mixing
    return model
