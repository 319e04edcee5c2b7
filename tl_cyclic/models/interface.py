"""Types and accessors that are the same for every TransformerLens model class."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_cyclic.preprocessing import is_cuda_tensor

from .structure_cache import cache_structure

Model = Any  # TransformerLens's model classes share a hook API, but no base class
Activation = Float[Tensor, "batch position width"]
Logits = Float[Tensor, "row vocabulary"]


def unwrap_compiled_model(model: Model) -> Model:
    """Return the model inside a `torch.compile` wrapper, or `model` itself."""
    return getattr(model, "_orig_mod", model)


@cache_structure
def list_modules(model: Model) -> list[nn.Module]:
    """Return the modules of `model`, including those of a bridge's `original_model`."""
    return list_submodules([model, getattr(model, "original_model", None)])


def list_submodules(roots: Iterable[nn.Module | None]) -> list[nn.Module]:
    """Return `roots` and their descendants. `Module.modules` is slower, since it builds names."""
    visited: dict[Any, None] = dict.fromkeys([None, *roots])
    level = list(visited)[1:]
    while level:
        count = len(visited)
        children = filter(None, map(attrgetter("_modules"), level))
        visited |= dict.fromkeys(chain.from_iterable(map(dict.values, children)))
        level = list(visited)[count:]
    return list(visited)[1:]


def filter_modules(model: Model, *attributes: str) -> list[nn.Module]:
    """Return the modules of `model` on whose instance any of `attributes` has a true value."""
    modules = list_modules(model)
    columns = (map(dict.get, _list_namespaces(model), repeat(name)) for name in attributes)
    return list(dict.fromkeys(chain.from_iterable(compress(modules, flags) for flags in columns)))


@cache_structure
def _list_namespaces(model: Model) -> list[dict[str, Any]]:
    return list(map(vars, list_modules(model)))


@cache_structure
def get_hook_points(model: Model) -> Mapping[str, Any]:
    """Return `model.hook_dict`, which a bridge rebuilds on every access."""
    return model.hook_dict


def get_input_device(model: Model) -> torch.device:
    """Return the device for token ids: the CPU if the embeddings are offloaded."""
    device = torch.device(model.cfg.device)
    return torch.device("cpu") if device.type == "meta" else device


def get_solver_device(model: Model) -> str | None:
    """Return the model's device if fits should run there, which requires float64."""
    device = get_input_device(model)
    return str(device) if is_cuda_tensor(torch.empty(0, device=device)) else None


@contextmanager
def materialize_weights(module: nn.Module) -> Iterator[None]:
    """Load the offloaded weights of `module` and its submodules for the duration of the block."""
    with ExitStack() as stack:
        for submodule in module.modules():
            stack.enter_context(align_module_device(submodule))
        yield


@torch.no_grad()
def get_unembedding(
    model: Model, tokens: Int[Tensor, " token"]
) -> tuple[Float[Tensor, "token width"], Float[Tensor, " token"]]:
    """Return the unembedding weights and biases of `tokens`."""
    with materialize_weights(model.unembed):
        return model.W_U.T[tokens], model.b_U[tokens]
