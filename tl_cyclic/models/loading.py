"""Load a model by name, for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any
lazy from unittest.mock import patch

import torch
from transformer_lens.model_bridge import ArchitectureAdapter, TransformerBridge
lazy from transformers import AutoProcessor

from tl_cyclic.errors import InvalidValueError

from .interface import Model

_patch_lock = Lock()


def load_model(
    name: str, *, device: str | None = None, dtype: str = "float32", trust_remote_code: bool = False
) -> Model:
    """Load a pretrained model as a `TransformerBridge`. It never installs a package.

    Args:
        name: A Hugging Face repository name or a local directory.
        device: A torch device, or "auto" to shard the model across all devices. None selects the
            best available device.
        dtype: The name of a torch dtype.
        trust_remote_code: Whether to run code from the model's repository.
    """
    options: dict[str, Any] = {
        "dtype": getattr(torch, dtype),
        "trust_remote_code": trust_remote_code,
    }
    if device == "auto":
        options["device_map"] = "auto"
    elif device is None and torch.cuda.is_available():
        options["device"] = f"cuda:{torch.cuda.current_device()}"
    else:
        _check_device(device)
        options["device"] = device
    try:
        with _patch_lock, _skip_image_processor():
            return TransformerBridge.boot_transformers(name, **options)
    except OSError as error:
        raise InvalidValueError(
            f"Could not load the model {name!r}. Check the name and your connection. If the model "
            "is gated, accept its terms on huggingface.co and run `hf auth login`. "
            f"The cause: {_get_first_line(error)}"
        ) from error
    except (ImportError, ValueError, KeyError) as error:
        if "trust_remote_code" in str(error):
            raise InvalidValueError(
                f"The model {name!r} requires custom code. To run it, pass --trust-remote-code."
            ) from error
        raise InvalidValueError(
            f"TransformerLens cannot load the model {name!r}: {_get_first_line(error)}"
        ) from error


@contextmanager
def _skip_image_processor() -> Iterator[None]:
    """Load a multimodal checkpoint without its image processor, which text does not need.

    The processor requires torchvision. Without that, TransformerLens refuses some architectures,
    and for the others it runs `pip install torchvision` when the processor fails to load.
    """
    check_libraries = ArchitectureAdapter._check_required_libraries

    def check_text_libraries(adapter: ArchitectureAdapter) -> None:
        adapter.required_libraries = sorted(set(adapter.required_libraries) - {"torchvision"})
        check_libraries(adapter)

    with (
        patch.object(AutoProcessor, "from_pretrained", return_value=None),
        patch.object(ArchitectureAdapter, "_check_required_libraries", check_text_libraries),
    ):
        yield


def _check_device(device: str | None) -> None:
    """Raise unless torch can allocate a tensor on `device`."""
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InvalidValueError(
            f"The device {device!r} cannot be used: {_get_first_line(error)}"
        ) from error


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
